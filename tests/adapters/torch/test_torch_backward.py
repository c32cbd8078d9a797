"""Stepping during the backward pass gives the ordinary loop's bits."""

import functools
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_runs import assert_same, by_kind, through_a_file, train, weights

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer, backward

ADAMW = to.AdamW(lr=0.01)
STACKS = {
    "average": to.MovingAverage(to.ClipByNorm(ADAMW, 0.1)),
    "window": to.Lookahead(to.Accumulate(to.SGD(lr=lambda step: 0.1 / (1 + step)), 2), 2),
    "routes": to.MultiOptimizer({"table": to.ScheduleFreeAdamW(), "bias": to.Lion()}, to.Muon()),
    "halves": to.HalfPrecisionState(ADAMW),
    "bytes": to.Quantized(ADAMW, min_size=0),
}


@pytest.fixture(autouse=True)
def _matrices_are_large(monkeypatch):
    monkeypatch.setattr(backward, "SMALL", 64)


class Network(nn.Module):
    """It has a tied head, a layer that is used three times, and one that is seldom used."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(11, 8), nn.BatchNorm1d(8)
        self.shared, self.inner, self.seldom, self.unused = (nn.Linear(8, 8) for _ in range(4))
        self.reentrant = reentrant

    def block(self, x):
        return self.shared(self.inner(x).tanh()).tanh()

    def loss(self, number):
        tokens = torch.randint(11, (6,), generator=torch.Generator().manual_seed(number))
        x = self.norm(self.table(tokens))
        for _ in range(2):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        x = self.shared(self.seldom(x) if number % 3 == 2 else x)
        return nn.functional.cross_entropy(x @ self.table.weight.T, tokens.roll(1))


def start(stack=ADAMW, reentrant=None):
    model = Network(reentrant)
    return model, TorchOptimizer(model, stack, groups=by_kind(model, weight_decay=0.0))


def fit(run, steps, scheduler=None):
    return train(*run, steps, scheduler, Network.loss)


def assert_same_runs(ours, theirs):
    assert_same(ours[0].state_dict(), theirs[0].state_dict())
    assert_same(ours[1].state_dict()["state"], theirs[1].state_dict()["state"])


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_it_equals_the_ordinary_loop_through_a_resume_and_a_removal(stack, monkeypatch):
    if stack is STACKS["routes"]:  # Muon multiplies small matrices together, as they really are.
        monkeypatch.setattr(backward, "SMALL", 65)
    expected, first, second = (start(stack) for _ in range(3))
    fit(expected, range(9))
    first[1].step_in_backward()
    fit(first, range(3))
    with second[1].step_in_backward():
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(through_a_file(source.state_dict()))
        for number in range(3, 7):
            second[0].loss(number).backward()  # It needs neither `step` nor `zero_grad`.
            assert all(param.grad is None for param in second[0].parameters())
    fit(second, range(7, 9))
    assert_same_runs(second, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_a_scheduler_and_unfreezing(reentrant):
    runs = [start(reentrant=reentrant) for _ in range(2)]
    for run in runs:
        run[0].inner.requires_grad_(False)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(run[1], [0.01, 0.02], total_steps=9)
        if run is runs[0]:
            run[1].step_in_backward()
        fit(run, range(4), scheduler).requires_grad_()
        fit(run, range(4, 8), scheduler)
    assert_same_runs(*runs)


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_gradient_is_gone_before_the_pass_reaches_the_first_layer(reentrant):
    model, optimizer = run = start(reentrant=reentrant)
    optimizer.step_in_backward()
    before, seen = weights(fit(run, [0])), []

    def look(_):
        moved = not torch.equal(model.inner.weight, before["inner.weight"])
        seen.append((moved, model.inner.weight.grad))

    model.table.weight.register_hook(look)
    fit(run, [1])
    assert seen[-1] == (True, None)


def test_a_failed_pass_counts_as_a_step_for_what_it_reached():
    model, optimizer = run = start()
    optimizer.step_in_backward()
    with model.table.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        fit(run, [0])
    fit(run, [1])
    counts = [optimizer.state[layer.weight]["AdamW/_count"] for layer in (model.inner, model.table)]
    assert (optimizer.stack_state.step, *counts) == (2, 2, 1)


@pytest.mark.parametrize("stack", [to.ClipByGlobalNorm(ADAMW), to.SkipNonFinite(ADAMW)])
def test_a_reduction_over_all_gradients_is_refused(stack):
    with pytest.raises(to.TreeError, match="reduces over all"):
        start(stack)[1].step_in_backward()


def test_a_grad_scaler_is_refused_before_anything_changes():
    model, optimizer = start()
    optimizer.step_in_backward()
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(to.TreeError, match="GradScaler"):
        scaler.scale(model.loss(0)).backward()
    assert_same(model, Network())


@pytest.mark.parametrize(
    "clip",
    [
        functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=1.0),
        lambda params: torch.nn.utils.clip_grad_value_(params, clip_value=1.0),
    ],
)
def test_clipping_in_the_loop_is_refused(clip):
    (model, optimizer), other = start(), Network()
    with optimizer.step_in_backward():
        for each in (model, other):
            each.loss(0).backward()
        clip(other.parameters())
        assert max(p.grad.abs().max() for p in other.parameters() if p.grad is not None) <= 1
        torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)  # As Trainer logs the norm.
        with pytest.raises(to.TreeError, match="max_grad_norm=0"):
            clip(model.parameters())
    model.loss(1).backward()
    clip(model.parameters())


def test_adding_up_gradients_by_hand_is_refused():
    model, optimizer = start()
    optimizer.step_in_backward()
    for number in range(2):
        model.loss(number).backward()
    with pytest.raises(to.TreeError, match="put Accumulate in the stack"):
        optimizer.step()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.named_parameters()])
@pytest.mark.parametrize("name", ["average", "window", "routes"])
def test_a_dropped_model_is_freed_without_the_collector(name, form, in_backward):
    def references():
        model = Network()
        optimizer = TorchOptimizer(form(model), STACKS[name])
        if in_backward:
            optimizer.step_in_backward()
        fit((model, optimizer), range(3))
        with optimizer.eval_params():
            optimizer.load_state_dict(optimizer.state_dict())
        fit((model, optimizer), [3])
        slots = [v for v in optimizer.state[model.inner.weight].values() if torch.is_tensor(v)]
        return [weakref.ref(each) for each in (model, optimizer, model.inner.weight, *slots)]

    references()  # Compiling is allowed its cycles.
    gc.disable()
    try:
        assert [each() for each in references() if each() is not None] == []
    finally:
        gc.enable()


GROWTH = """
import re, torch, typedopt as to
from typedopt.adapters.torch import TorchOptimizer

def peak_after(width):
    model = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(16)])
    with TorchOptimizer(model, to.SGD()).step_in_backward():
        for _ in range(4):
            model(torch.ones(8, width)).sum().backward()
    return 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])

before = peak_after(256)
print((peak_after(1448) - before) / (16 * 1448**2))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of the peak")
def test_the_process_does_not_grow_by_its_gradients():
    bytes_for_each_parameter = float(subprocess.check_output([sys.executable, "-c", GROWTH]))
    assert 3 < bytes_for_each_parameter < 5.5  # The weights take 4, and all gradients 4 more.
