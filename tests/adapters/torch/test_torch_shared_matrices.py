"""Gloo ranks on loopback share out the matrices, and give the result of one process."""

import functools

import matrix_ranks as ranks
import pytest
import torch
from matrix_ranks import AFTER, STACKS, core, fit, network, start
from processes import run_together

import typedopt as to

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
each_size = pytest.mark.parametrize("size", [2, 3])


@functools.cache
def alone(kind):
    return fit(*start(network(), kind), range(6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two ranks save halfway, and three go on from there."""
    folder = tmp_path_factory.mktemp("ranks")
    for size in (2, 3, 4):
        run_together(folder, *([ranks.__file__, folder, size, rank] for rank in range(size)))
    return folder


def results(folder, size, job):
    found = [torch.load(folder / f"{rank}of{size}.pt")[job] for rank in range(size)]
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


@pytest.mark.parametrize(
    ("size", "job", "steps", "matrices", "exchanges"),
    [
        (2, "Muon", 6, [3 + 1, 3 + 1], 2),
        (3, "Muon", 3, [2 + 1, 2 + 1, 2], 2),
        (2, "ddp Muon", 6, [3 + 1, 3 + 1], 1),
        (3, "ddp Muon", 6, [2 + 1, 2 + 1, 2], 1),
    ],
)
def test_each_rank_does_its_share_in_few_messages(folder, size, job, steps, matrices, exchanges):
    counts = [each for _, each in results(folder, size, job)]
    assert counts == [[steps * each, steps * exchanges] for each in matrices]


@each_size
def test_experts_that_are_sharded_by_expert_stay_where_they_are(folder, size):
    weights, counts = zip(*results(folder, size, "experts"), strict=True)
    assert_equal(weights, core(to.Muon(lr=0.1), ranks.EXPERTS))
    assert counts == {2: ([6, 0], [6, 0]), 3: ([6, 0], [6, 0], [0, 0])}[size]


@each_size
def test_a_users_rule_on_any_placement(folder, size):
    assert_equal(results(folder, size, "users"), core(ranks.Gram(), ranks.MIXED))


@each_size
def test_portions(folder, size):
    weights, counts = zip(*results(folder, size, "portions"), strict=True)
    assert_equal(weights, core(ranks.IN_PORTIONS, ranks.MIXED))
    assert sum(matrices for matrices, _ in counts) == 7


def test_a_mesh_of_two_axes(folder):
    assert_equal(results(folder, 4, "grid"), core(ranks.FUSED, ranks.GRID))


@each_size
def test_nobody_waits_for_a_rank_that_has_run_out_of_batches(folder, size):
    assert results(folder, size, "joined") == [1, 2, 3][:size]
