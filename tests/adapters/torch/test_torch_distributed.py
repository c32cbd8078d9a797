"""Two gloo ranks on loopback give the result of one process, or refuse."""

import math

import gloo
import pytest
import torch
import torch_ranks as ranks
from torch_ranks import AFTER, BEFORE, ELEMENTWISE, GLOBAL, STACKS, fit, network, start, whole

from typedopt.adapters.torch import TorchOptimizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage"),
]

LAYOUTS = [{}, {"flatten_optimizer_state_dict": True}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = start(network(), GLOBAL)
    fit(*run, BEFORE)
    for options in LAYOUTS:
        ranks.save(*run, folder / f"one{len(options)}", **options)
    torch.save([each.state_dict() for each in run], folder / "full.pt")
    fit(*(run := ranks.in_8_bits()), BEFORE)
    ranks.save(*run, folder / "one in 8 bits")
    gloo.launch(ranks.__file__, folder, 2)
    return folder


def assert_ranks_have(folder, job, expected, tolerance=1e-11):
    for found in gloo.outcomes(folder, job):
        assert not isinstance(found, str), found
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def alone(stack):
    return whole(fit(*start(network(), stack), range(10)))


@pytest.mark.parametrize(
    ("job", "stack"),
    [
        *STACKS.items(),
        ("zero", ELEMENTWISE),
        ("in backward", ranks.PER_LEAF),
        *(
            (job, GLOBAL)
            for job in [
                "ddp",
                "hybrid",
                "copies",
                "reshard0",
                "reshard1",
                "full state",
                "evaluating",
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_ranks_equal_one_process(folder, job, stack):
    assert_ranks_have(folder, job, alone(stack))


@pytest.mark.parametrize("options", LAYOUTS)
def test_one_process_resumes_what_two_saved(folder, options):
    resumed = ranks.load(*start(network(), GLOBAL), folder / f"two{len(options)}", **options)
    torch.testing.assert_close(whole(fit(*resumed, AFTER)), alone(GLOBAL), rtol=1e-11, atol=1e-11)


def test_one_process_resumes_what_two_saved_while_evaluating(folder):
    resumed = ranks.load(*start(network(), GLOBAL), folder / "evaluating")
    torch.testing.assert_close(whole(fit(*resumed, AFTER)), alone(GLOBAL), rtol=1e-11, atol=1e-11)


def test_moments_in_8_bits_move_between_world_sizes(folder):
    loaded = [ranks.load(*ranks.in_8_bits(), folder / f"{n} in 8 bits") for n in ("two", "one")]
    expected = [ranks.moments(*run) for run in loaded]
    assert [tuple(each.shape) for each in expected[0]] == [(5, 64), (5, 2)] * 2
    assert_ranks_have(folder, "8 bits", expected, 0)


def test_shards_that_would_cut_blocks_keep_bfloat16(folder):
    assert (
        gloo.outcomes(folder, "8 bits, cut")
        == [([True, True, False, False], [[-4]] * 4 + [[3]] * 4)] * 2
    )


def test_asking_for_a_fresh_state_dict_takes_no_step():
    run = start(network(), GLOBAL)
    ranks.get_state_dict(*run)
    torch.testing.assert_close(whole(fit(*run, range(10))), alone(GLOBAL), rtol=0, atol=0)


def test_every_rank_skips_a_step_that_overflows_on_one(folder):
    expected = ranks.poisoned(*start(network(), GLOBAL))
    assert expected[1] == len(BEFORE) - 1
    assert_ranks_have(folder, "poisoned", expected)


def test_a_sharded_model_sees_the_evaluation_point_and_then_the_training_one(folder):
    assert_ranks_have(folder, "evaluated", ranks.evaluated(*start(network(), GLOBAL)))


def test_flat_parameters_take_an_elementwise_stack(folder):
    model = network()
    fit(model, TorchOptimizer(model.parameters(), ELEMENTWISE), BEFORE)
    assert_ranks_have(folder, "fsdp1", whole(model))


def test_the_core_takes_any_mix_of_placements(folder):
    assert_ranks_have(folder, "core", ranks.core(ranks.CORE), 1e-6)


def test_a_maximum_over_shards_keeps_a_nan(folder):
    assert_ranks_have(folder, "largest", [3.0, math.nan, math.nan])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("zero clipping", "each rank sees only some parameters"),
        ("zero evaluation", "evaluation point of only some"),
        ("ddp in backward", "each rank's own gradients"),
        ("fsdp1 axes", "flattens the parameters"),
        ("no_sync", "computed inside no_sync()"),
        ("zero patterns", "ZeroRedundancyOptimizer drops them"),
        ("fsdp1 8 bits", "cannot save the scales"),
        ("fsdp1 norms", "flattens the parameters"),
        ("fsdp1 shapes", "flattens the parameters"),
        ("fsdp1 names", "flattens the parameters"),
        ("partial", "only a term of a sum"),
        ("other placement", "redistribute it to match"),
        ("plain gradient", "is not distributed, but its parameter is placed as"),
        ("stale graph", "modified by an inplace operation"),
    ],
)
def test_what_would_be_wrong_is_refused(folder, job, message):
    for found in gloo.outcomes(folder, job):
        assert message in found.splitlines()[-1], found
