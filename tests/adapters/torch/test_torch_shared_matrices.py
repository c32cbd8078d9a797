"""Gloo ranks on loopback share out the matrices, and give the result of one process."""

import functools

import gloo
import matrix_ranks as ranks
import pytest
import torch
from matrix_ranks import AFTER, BEFORE, STACKS, core, fit, network, start

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
each_size = pytest.mark.parametrize("size", [2, 3])


@functools.cache
def alone(kind):
    return fit(*start(network(), kind), range(6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two ranks save halfway, and three go on from there."""
    folder = tmp_path_factory.mktemp("ranks")
    for kind in ranks.ON_EXPERTS:
        ranks.relay(kind, folder, 1)
    for size in (2, 3, 4):
        gloo.launch(ranks.__file__, folder, size)
    return folder


def results(folder, size, job):
    found = gloo.outcomes(folder, job, size)
    for each in found:
        assert not isinstance(each, str), each
    return found


def assert_equal(found, expected):
    torch.testing.assert_close(list(found), [expected] * len(found), rtol=1e-7, atol=1e-7)


@each_size
@pytest.mark.parametrize("prefix", ["", "ddp "])
@pytest.mark.parametrize("kind", STACKS)
def test_ranks_equal_one_process(folder, size, prefix, kind):
    assert_equal([weights for weights, _ in results(folder, size, prefix + kind)], alone(kind))


@pytest.mark.parametrize("kind", STACKS)
def test_one_process_resumes_what_two_saved(folder, kind):
    assert_equal([fit(*ranks.load(*start(network(), kind), folder / kind), AFTER)], alone(kind))


@pytest.mark.parametrize(("size", "prefix"), [(2, ""), (3, ""), (2, "ddp "), (3, "ddp ")])
@pytest.mark.parametrize("kind", ["Muon", "SOAP", "Gram"])
def test_each_rank_does_its_share_of_what_one_process_does(folder, size, prefix, kind):
    """The network has eight matrices."""
    run = start(network(), kind)
    done, steps = (BEFORE, AFTER) if (size, prefix) == (3, "") else ((), range(6))
    fit(*run, done)
    _, whole = ranks.counted(lambda: fit(*run, steps))
    counts = [each["calls"] for _, each in results(folder, size, prefix + kind)]
    assert counts == [whole["calls"] * n / 8 for n in {2: [4, 4], 3: [3, 3, 2]}[size]]


@pytest.mark.parametrize(
    ("size", "job", "steps", "calls", "exchanges"),
    [
        (2, "Muon", 6, [4, 4], 2),
        (3, "Muon", 3, [3, 3, 2], 2),
        (2, "ddp Muon", 6, [4, 4], 1),
        (3, "ddp Muon", 6, [3, 3, 2], 1),
        (2, "Adafactor", 6, [4, 4], 2),
        (3, "Adafactor", 3, [3, 3, 2], 2),
        (2, "ddp Adafactor", 6, [0, 0], 0),
    ],
)
def test_all_matrices_travel_together(folder, size, job, steps, calls, exchanges):
    counts = [(each["calls"], each["exchanges"]) for _, each in results(folder, size, job)]
    assert counts == [(steps * each, steps * exchanges) for each in calls]


@each_size
@pytest.mark.parametrize("kind", ranks.ON_EXPERTS)
def test_experts_stay_where_they_are_and_resume_at_another_size(folder, size, kind):
    weights, counts = zip(*results(folder, size, f"experts {kind}"), strict=True)
    assert_equal(weights, ranks.fit_experts(*ranks.experts(kind), range(2 * size)))
    # In each of two steps, Adafactor takes the RMS of all parameters, and then of all updates.
    sums = 2 * 2 * (kind == "Adafactor")
    assert [(each["exchanges"], each["sums"]) for each in counts] == [(0, sums)] * size


@each_size
def test_means_along_rows_that_are_not_split_need_no_message(folder, size):
    weights, counts = zip(*results(folder, size, "rows"), strict=True)
    assert_equal(weights, core(ranks.ON_EXPERTS["AdamMini"], ranks.ROWS))
    assert [(each["exchanges"], each["sums"]) for each in counts] == [(0, 0)] * size


@each_size
def test_a_users_rule_on_any_placement(folder, size):
    assert_equal(results(folder, size, "users"), core(ranks.Gram(), ranks.MIXED))


@each_size
def test_portions(folder, size):
    weights, counts = zip(*results(folder, size, "portions"), strict=True)
    assert_equal(weights, core(ranks.IN_PORTIONS, ranks.MIXED))
    assert sum(each["calls"] for each in counts) == 7


def test_a_mesh_of_two_axes(folder):
    assert_equal(results(folder, 4, "grid"), core(ranks.FUSED, ranks.GRID))


@each_size
def test_nobody_waits_for_a_rank_that_has_run_out_of_batches(folder, size):
    assert results(folder, size, "joined") == [1, 2, 3][:size]
