"""Ordinary things that torch.optim allows, with torch.optim's results."""

import copy
import pickle
import random

import attrs
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch_runs import assert_same, batch, by_kind, loss_of, mlp, one, push, through_a_file, train

import typedopt as to
from typedopt import rules
from typedopt.adapters.torch import TorchOptimizer
from typedopt.engine import dispatch


def tensors_in(entries):
    return [
        value for entry in entries.values() for value in entry.values() if torch.is_tensor(value)
    ]


class Run:
    """A model and its optimizer, with the edits that users make."""

    def __init__(self, make):
        self.make, self.model = make, mlp()
        self.optimizer = make(list(self.model.parameters())[:2])
        self.saved = self.held = None

    def step(self, number):
        self.model.zero_grad()
        if any(param.requires_grad for param in self.model.parameters()):
            loss_of(self.model, number).backward()
        self.optimizer.step()

    def move_state(self, _):
        for value in tensors_in(self.optimizer.state):
            value.data = value.data.clone()

    def replace_state(self, _):
        for entry in self.optimizer.state.values():
            entry |= {key: value.clone() for key, value in entry.items() if torch.is_tensor(value)}

    def share_state(self, _):
        for value in tensors_in(self.optimizer.state):
            if not value.is_shared():
                value.set_(value.clone())

    def hold_a_state_dict(self, _):
        self.held = self.optimizer.state_dict()

    def move_that_state_dict(self, _):
        for value in tensors_in(self.held["state"]) if self.held else ():
            value.data = value.data.clone()

    def forget_one(self, number):
        self.optimizer.state.pop(list(self.model.parameters())[number % 4], None)

    def freeze(self, number):
        param = list(self.model.parameters())[number % 4]
        param.requires_grad_(not param.requires_grad)

    def add_a_group(self, _):
        if (count := len(self.optimizer.param_groups)) < 3:
            param = list(self.model.parameters())[count + 1]
            self.optimizer.add_param_group({"params": [param], "lr": 0.01 * count})

    def set_a_rate(self, number):
        self.optimizer.param_groups[-1]["lr"] = number % 5 / 100

    def save(self, _):
        self.saved = through_a_file([self.model.state_dict(), self.optimizer.state_dict()])

    def load(self, _):
        if self.saved and len(self.saved[1]["param_groups"]) == len(self.optimizer.param_groups):
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

    def resume(self, _):
        saved = through_a_file(self.optimizer.state_dict())
        self.optimizer = self.make([{"params": g["params"]} for g in self.optimizer.param_groups])
        self.optimizer.load_state_dict(saved)

    def deepcopy(self, _):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def pickle(self, _):
        self.model, self.optimizer = pickle.loads(pickle.dumps((self.model, self.optimizer)))


EDITS = [name for name in vars(Run) if not name.startswith("_")]


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_leave_it_equal_to_torch(seed):
    ours = Run(lambda params: TorchOptimizer(params, to.AdamW(lr=0.02)))
    theirs = Run(lambda params: optim.AdamW(params, lr=0.02))
    chance, done = random.Random(seed), []
    for _ in range(80):
        done.append((chance.choice(EDITS + ["step"] * 8), chance.randrange(100)))
        for run in (ours, theirs):
            getattr(run, done[-1][0])(done[-1][1])
        torch.testing.assert_close(
            *(run.model.state_dict() for run in (ours, theirs)), rtol=0, atol=1e-11, msg=str(done)
        )
    found = ours.optimizer.state_dict()["state"]
    for number, entry in theirs.optimizer.state_dict()["state"].items():
        assert found[number]["AdamW/_count"] == entry["step"]
        assert_same(found[number]["AdamW/m"], entry["exp_avg"], 1e-11)


@pytest.mark.parametrize("through", ["state", "state dict", "old state dict"])
def test_state_that_is_given_new_storage_is_followed(through):
    runs = [one(to.Prodigy(d0=1e-2)) for _ in range(2)]
    for run in runs:
        push(*run, 1)
    optimizer = runs[0][1]
    entries = optimizer.state if through == "state" else optimizer.state_dict()["state"]
    for run in runs * (through == "old state dict"):
        push(*run, 1)
    for value in tensors_in(entries):
        value.data = value.data.clone()
    for run in runs:
        push(*run, *[1] * 9)
    assert_same(*(optimizer.state_dict()["state"] for _, optimizer in runs))


@attrs.frozen(eq=False)
class BothState(rules.State):
    first: rules.State
    second: rules.State


@attrs.frozen
class Both(to.Optimizer):
    first: to.Optimizer
    second: to.Optimizer

    def init(self, params):
        return BothState(self.first.init(params), self.second.init(params))

    def rule(self, grad, state, param, step):
        first, param = step.update(self.first, grad, state.first, param)
        second, param = step.update(self.second, grad, state.second, param)
        return BothState(first, second), param


def test_two_optimizers_of_one_class_each_keep_their_momentum():
    stack = Both(to.SGD(lr=0.1, momentum=0.5), to.SGD(lr=0.01, momentum=0.9))
    param, optimizer = one(stack)
    push(param, optimizer, 1, 1)
    resumed = TorchOptimizer([param], stack)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = 1 - 0.1 * (1 + 1.5 + 1.75) - 0.01 * (1 + 1.9 + 2.71)
    assert push(param, resumed, 1) == pytest.approx([expected])


@pytest.mark.parametrize("stack", [to.AdamW(lr=0.1), to.MovingAverage(to.AdamW(lr=0.1))])
def test_lazy_modules(stack):
    def start(make):
        model = nn.ModuleList([nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)]).double()
        return model, make(model)

    def loss(model, number):
        torch.manual_seed(0)
        return (model[1](model[0](batch(number)).tanh()) - 1).pow(4).mean()

    theirs = train(*start(lambda m: optim.AdamW(m.parameters(), 0.1)), range(6), loss=loss)
    first, second = (start(lambda m: TorchOptimizer(m, stack)) for _ in range(2))
    assert first[1].state_dict()["state"] == {}
    train(*first, range(3), loss=loss)
    second[1].load_state_dict(through_a_file(first[1].state_dict()))
    second[0][:2].load_state_dict(first[0][:2].state_dict())
    for run in (first, second):
        assert_same(train(*run, range(3, 6), loss=loss)[:2], theirs[:2], 1e-10)
        run[1].eval()
    assert_same(first[0][:2].state_dict(), second[0][:2].state_dict())


def test_a_wrapper_may_keep_keys_of_its_own_in_the_state(monkeypatch):
    def run(make):
        model = mlp()
        optimizer = make(model.parameters())
        for number in range(6):
            optimizer.state["rounds"] = number
            for param in model.parameters():
                entry = optimizer.state[param]
                entry["slow"] = (entry.get("slow", 0) + param.detach()) / 2 if number else 0
                if not number and isinstance(optimizer, optim.Adam):
                    entry.clear()  # torch fills only an empty entry.
            train(model, optimizer, [number])
            if number == 3:
                saved, optimizer = through_a_file(optimizer.state_dict()), make(model.parameters())
                optimizer.load_state_dict(saved)
                assert optimizer.state["rounds"] == 3
            if number == 4 and isinstance(optimizer, TorchOptimizer):
                monkeypatch.setattr(optimizer._driver, "rebuild", None)
        return [(param.detach(), optimizer.state[param]["slow"]) for param in model.parameters()]

    assert_same(run(lambda params: TorchOptimizer(params, to.Adam())), run(optim.Adam), 1e-12)


class Boxed(torch.Tensor):
    """It has no more operations than torch's SGD and AdamW ask of it."""

    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, _, args, kwargs=None):
        name = function.overloadpacket.__name__
        if name not in ("detach", "zeros_like", "mul_", "add_", "addcdiv_"):
            raise NotImplementedError(name)
        result = function(*(a.inner if type(a) is cls else a for a in args), **kwargs or {})
        return cls(result) if name == "detach" else args[0] if name.endswith("_") else result


def test_a_tensor_subclass_with_few_operations():
    found = []
    for make in (lambda p: TorchOptimizer(p, to.AdamW(lr=0.1)), lambda p: optim.AdamW(p, 0.1)):
        param = nn.Parameter(Boxed(torch.ones(3).double()))
        optimizer = make([param])
        for number in range(3):
            param.grad = batch(number)[0, :3]
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        found.append(param.inner)
    assert_same(*found, 1e-12)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda g: optim.AdamW(g, 0.01, (0.8, 0.9)), to.AdamW()),
        (lambda g: optim.Adam(g, amsgrad=True), to.Adam(amsgrad=True)),
        (lambda g: optim.SGD(g, 0.1, 0.9, nesterov=True), to.SGD(momentum=0.5, nesterov=True)),
        (lambda g: optim.RMSprop(g, alpha=0.9, centered=True), to.RMSprop(centered=True)),
        (lambda g: optim.ASGD(g, 0.1, alpha=0.5, t0=1), to.ASGD(t0=1)),
        (optim.Adagrad, to.SkipNonFinite(to.MovingAverage(to.Adagrad()))),
    ],
)
@pytest.mark.parametrize("steps", [0, 4])
def test_a_state_dict_of_torchs_continues(theirs, ours, steps):
    model, twin = mlp(), mlp()
    existing = theirs(by_kind(twin, weight_decay=0.1))
    model.load_state_dict(train(twin, existing, range(steps)).state_dict())
    optimizer = TorchOptimizer(model, ours, groups=by_kind(model))
    optimizer.load_state_dict(through_a_file(existing.state_dict()))
    assert_same(train(model, optimizer, range(4, 8)), train(twin, existing, range(4, 8)), 1e-7)


def test_wrappers_come_freely_and_state_goes_only_when_asked():
    sgd = to.SGD(lr=0.1, momentum=0.5)
    param, plain = one(sgd)
    push(param, plain, 1)
    wrapped = TorchOptimizer([param], to.MovingAverage(to.ClipByValue(sgd, 2), 0.5))
    wrapped.load_state_dict(plain.state_dict())
    assert push(param, wrapped, 9) == pytest.approx([0.65])
    with wrapped.eval_params():
        assert (param.item(), wrapped.stack_state.step) == (pytest.approx(0.775), 2)
        saved, weight = through_a_file(wrapped.state_dict()), param.item()
    param.detach().fill_(weight)
    with pytest.raises(to.CheckpointError, match=r"MovingAverage/average.*drop=True"):
        plain.load_state_dict(saved)
    plain.load_state_dict(saved, drop=True)
    assert push(param, plain, 0) == pytest.approx([0.525])


def test_a_new_wrapper_keeps_its_decay_and_a_schedule_its_progress():
    plateau = to.schedules.ReduceOnPlateau(1.0, patience=0)
    param, optimizer = one(to.SGD(lr=plateau.observe(1).observe(2)))
    push(param, optimizer, 1)
    wrapped = TorchOptimizer([param], to.DecoupledWeightDecay(to.SGD(lr=plateau), 0.5))
    wrapped.load_state_dict(optimizer.state_dict())
    assert push(param, wrapped, 0) == pytest.approx([0.9 * 0.95])


def test_an_unknown_option_of_torchs_is_refused():
    existing = optim.Muon([mlp()[0].weight])
    existing.param_groups[0]["adjust_lr_fn"] = "spectral_unclamped"
    assert TorchOptimizer.from_torch(existing).stack.scale == "spectral"
    existing.param_groups[0]["adjust_lr_fn"] = "newer"
    with pytest.raises(to.HyperparameterError, match="'newer' has no counterpart"):
        TorchOptimizer.from_torch(existing)
    existing = optim.AdamW(mlp().parameters())
    existing.defaults["cautious"] = existing.param_groups[0]["cautious"] = True
    with pytest.raises(to.HyperparameterError, match="'cautious'"):
        TorchOptimizer.from_torch(existing)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [(0, {"use_muon": False}, "takes Muon"), (1, {"use_muon": True}, "takes AdamW"),
     (1, {"eps": 0.1}, "set adam_eps"), (1, {"use_muon": False}, None), (0, {"eps": 0.1}, None)],
)  # fmt: skip
def test_what_muon_would_ignore_is_refused(key, values, message):
    model = mlp()
    optimizer = TorchOptimizer(model, to.Muon(adam_for=()), groups=by_kind(model))
    train(model, optimizer, [0])
    optimizer.param_groups[key].update(values)
    if message:
        with pytest.raises(to.HyperparameterError, match=message):
            optimizer.step()
    else:
        optimizer.step()
    assert optimizer._driver.state.step == 1 + (not message)


def test_omegaconf_gives_the_stack_and_the_groups_values():
    config = OmegaConf.create({"stack": to.to_config(to.Adam()), "bias": {"betas": [0.5, 0.6]}})
    model, twin = mlp(), mlp()
    optimizer = TorchOptimizer(model, config.stack, groups=by_kind(model, **config.bias))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(twin, optim.Adam(by_kind(twin, betas=(0.5, 0.6))), range(3))
    assert_same(train(model, optimizer, range(3)), twin, 1e-12)


@pytest.mark.parametrize("way", ["torch's scheduler", "the stack's schedule", "already in lr"])
def test_lr_scale_multiplies_the_rate_once(way):
    def rate(step):
        return 0.1 / (1 + step)

    model, twin = mlp(), mlp()
    stack = to.AdamW(lr=rate if way == "the stack's schedule" else 0.1)
    optimizer = TorchOptimizer(model, stack, groups=by_kind(model, lr_scale=0.25))
    theirs = optim.AdamW(by_kind(twin))
    for number in range(4):
        for mine, group in zip(optimizer.param_groups, theirs.param_groups, strict=True):
            group["lr"] = rate(number) * mine.get("lr_scale", 1)
            if way != "the stack's schedule":  # timm's schedulers apply the scale themselves.
                mine["lr"] = group["lr"] if way == "already in lr" else rate(number)
        assert_same(train(model, optimizer, [number]), train(twin, theirs, [number]), 1e-12)
    with pytest.raises(to.HyperparameterError, match="lr_scale must"):
        optimizer.add_param_group({"params": [("x", nn.Parameter(torch.ones(1)))], "lr_scale": -1})


@pytest.mark.parametrize("number", [float, np.float64])
@pytest.mark.parametrize("multiplies", [False, True], ids=["torch's way", "timm's way"])
def test_one_lr_scale_for_all_counts_once_also_after_resuming(multiplies, number):
    def start():
        optimizer = TorchOptimizer([{"params": [param], "lr_scale": 0.25}], to.SGD(lr=1.0))
        schedule(optimizer, 1)
        return optimizer

    def schedule(optimizer, rate):
        (group,) = optimizer.param_groups
        group["lr"] = float(rate) if not multiplies else number(rate) * group["lr_scale"]
        assert group["lr"] * group["lr_scale"] < rate  # As a logger might.

    param = nn.Parameter(torch.zeros(1))
    optimizer = start()
    schedule(optimizer, 2)
    assert push(param, optimizer, 1) == [-0.5]
    optimizer.param_groups[0]["lr"] = float(optimizer.param_groups[0]["lr"]) / 2
    resumed = start()
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert push(param, resumed, 1) == [-0.75]
    assert push(*copy.deepcopy((param, resumed)), 1) == [-1]


def test_rates_that_were_given_scaled_are_not_scaled_again():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    groups = [
        {"params": [p], "lr": s, "lr_scale": s} for p, s in zip(params, (0.25, 0.5), strict=True)
    ]
    assert push(params[0], TorchOptimizer(groups, to.SGD(lr=1.0)), 1) == [-0.25]


def test_describe_shows_the_groups_values_and_muons_choices():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    groups = by_kind(model, weight_decay=0.0, lr_scale=0.5)
    table = to.describe(TorchOptimizer(model, to.Muon(lr=0.02, weight_decay=0.1), groups=groups))
    rows = {row.split()[0]: " ".join(row.split()) for row in table.splitlines()}
    assert "(AdamW) 0.02 0.1" in rows["0.weight"]
    assert "(4 in, 4 out) 0.02 0.1" in rows["1.weight"]
    assert "(AdamW) 0.01 none" in rows["1.bias"]


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match=r"'Bias' matches no parameter.*0\.bias"):
        TorchOptimizer(mlp(), to.AdamW(exclude_from_weight_decay=["Bias"]))


def test_late_first_gradients_soon_stop_costing_a_new_state(monkeypatch):
    def start(make):
        params = [nn.Parameter(torch.ones(size).double()) for size in range(1, 31)]
        return params, make(params)

    ours, theirs = start(lambda p: TorchOptimizer(p, to.AdamW())), start(optim.AdamW)
    for number in range(20):
        if number == 4:
            monkeypatch.setattr(dispatch, "Analysis", None)
        for params, optimizer in (ours, theirs):
            optimizer.zero_grad()
            sum(param.sin().sum() for param in params[number : number + 2]).backward()
            optimizer.step()
    assert_same(ours[0], theirs[0], 1e-12)
    assert ours[1].state_dict()["state"].keys() == theirs[1].state_dict()["state"].keys()
