"""Matrix rules on a GPU: which steps wait for it, and that those which do not are right."""

import contextlib
import copy
import sys

import attrs
import numpy as np
import pytest
import torch
from stepping import assert_close, train
from test_cuda_steps import random

import typedopt as to
from typedopt import ops, rules
from typedopt.adapters.torch import TorchOptimizer
from typedopt.engine import portions

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")


@attrs.frozen(eq=False)
class Empty(rules.State):
    pass


@attrs.frozen
class Scaled(to.Optimizer):
    """A user's rule, whose function takes a number that follows from a schedule and a count."""

    lr: rules.NonNegative

    def init(self, params):
        return Empty()

    def rule(self, grad, state, param, step):
        (lr,) = step.values(self.lr)
        return state, param - ops.on_arrays(scaled, grad, lr / step.t)[0]


def scaled(_, grad, number):
    return (number * grad,)


SHAPES = [(4, 4), (4, 4), (5, 5), (3,)]
SOAP = to.SOAP(lr=to.schedules.Cosine(0.1, steps=20), precondition_frequency=4)
MUON = to.Accumulate(to.ClipByGlobalNorm(to.Muon(lr=0.1)), 3)
has_gpu = torch.cuda.is_available()


def draw(seed):
    return [each.astype(np.float64) for each in random(SHAPES, seed)]


@contextlib.contextmanager
def no_waiting():
    if has_gpu:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        machine = sys.modules["fake_driver"].MACHINE
        before = machine.waits
        yield
        assert machine.waits == before


@pytest.mark.parametrize(
    ("optimizer", "waiting"),
    [
        # Bases are refreshed in a leaf's steps 4 and 8, where a real GPU's QR may wait.
        (SOAP, {0, 4, 8, 9} if has_gpu else {0}),
        (MUON, {0}),
        (Scaled(to.schedules.Cosine(0.1, steps=20)), {0}),
        # In these, what is due depends on whether a step was skipped since the host last looked.
        (to.SkipNonFinite(SOAP), {0, 4, 5, 6, 9}),
        (to.SkipNonFinite(MUON), {0, 2, 4, 6, 9}),
    ],
    ids=["SOAP", "Accumulate", "own rule", "skipped SOAP", "skipped Accumulate"],
)
def test_only_a_step_that_may_be_due_waits(torch_gpu, monkeypatch, optimizer, waiting):
    monkeypatch.setattr(portions, "_SMALLEST", 1)
    grads, params = [draw(seed) for seed in range(1, 13)], torch_gpu.put(draw(0))
    if isinstance(optimizer, to.SkipNonFinite):
        grads[2][3][0] = np.inf
    else:
        grads[5][1] = None
    state = optimizer.init(params)
    for step, each in enumerate(torch_gpu.put(grads)):
        with contextlib.nullcontext() if step in waiting else no_waiting():
            optimizer.update_inplace(to.Grad(each), state, params)
    assert_close(torch_gpu.get(params), on_numpy(optimizer, grads), 1e-7)


def on_numpy(optimizer, grads):
    return train(optimizer, draw(0), grads)[1]


def test_an_old_state_can_be_stepped_again(torch_gpu):
    grads, params = [draw(seed) for seed in range(1, 6)], torch_gpu.put(draw(0))
    runs = [(MUON.init(params), params)]
    for step, each in enumerate(map(to.Grad, torch_gpu.put(grads))):
        with no_waiting() if step else contextlib.nullcontext():
            runs.append(MUON.update(each, *runs[-1]))
        MUON.update(each, *runs[0])
    assert_close(torch_gpu.get(runs[-1][1]), on_numpy(MUON, grads), 1e-7)


@pytest.mark.parametrize("how", ["copy_", "data", "load_state_dict"])
def test_a_state_that_is_overwritten_is_read_again(torch_gpu, how):
    """The groups' numbers do not make a step wait either."""
    grads = [draw(seed) for seed in range(1, 7)]
    params = [torch.nn.Parameter(each) for each in torch_gpu.put(draw(0))]
    named = list(zip("abcd", params, strict=True))
    groups = [{"params": named[:2]}, {"params": named[2:], "weight_decay": 0.1 + 1e-12}]
    optimizer = TorchOptimizer(groups, MUON)

    def step(values):
        for param, grad in zip(params, values, strict=True):
            param.grad = grad
        optimizer.step()

    first, *others = torch_gpu.put(grads)
    step(first)
    tensors = [each for entry in optimizer.state.values() for each in entry.values()]
    saved = [(each, each.clone()) for each in tensors if torch.is_tensor(each)]
    stored = copy.deepcopy(optimizer.state_dict())
    step(first)
    if how == "load_state_dict":
        optimizer.load_state_dict(stored)
    else:
        for tensor, old in saved:
            (tensor.data if how == "data" else tensor).copy_(old)
    step(others[0])
    with no_waiting():
        for each in others[1:]:
            step(each)
    assert_close(torch_gpu.get(params), on_numpy(MUON, grads), 1e-7)


@pytest.mark.skipif(has_gpu, reason="a failed capture may leave the GPU unusable")
def test_a_capture_does_not_freeze_a_forecast(torch_gpu):
    params, grads = torch_gpu.put(draw(0)), to.Grad(torch_gpu.put(draw(1)))
    state = MUON.init(params)
    MUON.update_inplace(grads, state, params)
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        torch_gpu.capture(lambda: MUON.update_inplace(grads, state, params))
