"""What a step asks of a device with no kernels. The meta device has no values to wait for."""

import gc
import weakref

import pytest
import torch
from catalog import name_of
from multi_tensor import REACHED, Recorder
from test_rules import Formula

import typedopt as to
from benchmarks.suites.multi_tensor import Meter
from benchmarks.workloads import WORKLOADS
from typedopt import ops
from typedopt.adapters.torch import TorchOptimizer
from typedopt.backends.foreach import bundles
from typedopt.spec.inventory import survey
from typedopt.spec.stack import Stack
from typedopt.tracer.variants import dense_variants

GPT2 = [*WORKLOADS["124M"], (1024, 768), (768,), (768,)]
STACK = to.MovingAverage(
    to.LossScale(to.ClipByGlobalNorm(to.AdamW(lr=to.schedules.Cosine(1.0, steps=9))))
)


def assorted(count):
    return [(n + 1, 3) if n % 2 else (n + 1,) for n in range(count)]


def second_step(optimizer, shapes, mode, dtype=torch.float32, update=to.Optimizer.update_inplace):
    def tree():
        empty = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        return {f"second{n}": each for n, each in enumerate(empty)}

    params, grads = tree(), to.Grad(tree())
    state = optimizer.init(params)
    update(optimizer, grads, state, params)
    with mode:
        update(optimizer, grads, state, params)
    return mode


def works_on_matrices(optimizer):
    inventory = survey({"second": torch.ones(2, 3), "other": torch.ones(2, 3)})
    variants = dense_variants(Stack(optimizer), inventory)[1].values()
    return any(each.calls or each.has_axes for each in variants)


@pytest.mark.parametrize("shapes", [GPT2, assorted(4), assorted(300)], ids=len)
def test_adamw_takes_at_most_sixty_operations(shapes):
    meter = second_step(to.AdamW(), shapes, Meter())
    assert 10 < meter.operations <= 60


def test_adamw_needs_fewer_temporaries_than_torch_which_takes_the_parameters_size():
    assert 0 < second_step(to.AdamW(), GPT2, Meter()).peak < 0.55 * 124e6 * 4


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (STACK, torch.float32),
        (to.HalfPrecisionState(to.AdamW()), torch.bfloat16),
        (to.GradientNoise(to.SGD()), torch.float32),
    ],
)
def test_temporaries_are_bounded_however_large_a_leaf(optimizer, dtype):
    meter = second_step(optimizer, [(40_000, 2048), *[(200, 1000)] * 40], Meter(), dtype)
    assert bundles.BUDGET / 4 < meter.peak < 1.3 * bundles.BUDGET


@pytest.mark.parametrize(
    "optimizer", [each for each in [*REACHED, STACK] if not works_on_matrices(each)], ids=name_of
)
def test_more_leaves_take_no_more_operations_and_torch_has_a_kernel_for_each(optimizer):
    few, more = (second_step(optimizer, assorted(n), Recorder()) for n in (4, 9))
    assert len(few.calls) == len(more.calls)
    assert {each.device.type for each in more.tensors()} == {"meta"}
    for function, args, _ in more.calls:
        if function.name().startswith("aten::_foreach"):
            lists = [e for e in args if isinstance(e, list) and isinstance(e[0], torch.Tensor)]
            for together in zip(*lists, strict=True):
                assert len({(each.shape, each.stride()) for each in together}) == 1, function
            assert len({each.dtype for each in lists[0]}) == 1, function


@pytest.mark.parametrize("update", [to.Optimizer.update, to.Optimizer.update_inplace])
def test_nor_do_more_16_bit_leaves(update):
    optimizer = to.HalfPrecisionState(to.AdamW())
    meters = [second_step(optimizer, assorted(n), Meter(), torch.bfloat16, update) for n in (4, 9)]
    assert meters[0].operations == meters[1].operations


def test_nor_do_more_groups_or_gradients_that_come_and_go():
    def operations(count):
        params = [
            torch.empty(shape, device="meta", requires_grad=True) for shape in assorted(count)
        ]
        groups = [{"params": [each], "lr": 1 / (n + 2)} for n, each in enumerate(params)]
        optimizer = TorchOptimizer(groups, to.AdamW())
        for absent in (None, 0, 1):
            for number, each in enumerate(params):
                each.grad = None if number % 2 == absent else torch.empty_like(each)
            with Meter() as meter:
                optimizer.step()
        return meter.operations

    assert operations(10) == operations(20)


def by_rows(grad, param, step, lr):
    return param - grad / ops.sqrt(lr * ops.mean(grad * grad, -1) + 1e-8)


@pytest.mark.parametrize(
    "optimizer",
    [
        to.Muon(),
        to.Muon(neuron_beta=0.9),
        Formula(by_rows),
        to.AdamMini(),
        to.Adafactor(),
        to.Accumulate(to.SkipNonFinite(to.Adafactor()), 2),
    ],
    ids=name_of,
)
def test_no_number_goes_to_or_from_the_host_since_a_cuda_graph_could_not_replay_that(optimizer):
    recorder = second_step(optimizer, [(4, 3), (4, 3), (2, 5)], Recorder())
    assert {each.device.type for each in recorder.tensors()} == {"meta"}


def test_a_step_keeps_none_of_its_arrays():
    def tree():
        return {name: torch.empty(3, device="meta") for name in "ab"}

    optimizer = to.LAMB()
    state, params = optimizer.init(tree()), tree()
    optimizer.update_inplace(to.Grad(tree()), state, tree())
    gone = weakref.ref(params["a"])
    gc.disable()
    try:
        optimizer.update_inplace(to.Grad(tree()), state, params)
        del params
        assert gone() is None
    finally:
        gc.enable()
