"""Parameter groups: their own values, one stack, and what is refused."""

import pytest
import torch
from torch import nn
from torch_runs import assert_same, by_kind, mlp, one, push, through_a_file, train, weights

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer
from typedopt.backends.kernels import loader
from typedopt.engine.dispatch import Engine

SGD = to.SGD(lr=0.1)


def ones(*grads):
    params = [nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else torch.full_like(param, grad)
    return params


def test_global_clipping_and_finite_checks_span_the_groups():
    a, b = ones(3, 4)
    stack = to.SkipNonFinite(to.ClipByGlobalNorm(to.SGD(lr=1), 1, eps=0))
    optimizer = TorchOptimizer([{"params": a}, {"params": b, "lr": 0.5}], stack)
    optimizer.step()
    b.grad.fill_(torch.nan)
    optimizer.step()
    assert (a.item(), b.item()) == pytest.approx((0.4, 0.6))


def test_prodigy_has_one_estimate_for_all_groups():
    grouped, whole = mlp(), mlp()
    stack = to.Prodigy(d0=1e-3, weight_decay=0.1)
    train(grouped, TorchOptimizer(by_kind(grouped, weight_decay=0), stack), range(20))
    stack = to.replace(stack, exclude_from_weight_decay=["bias"])
    assert_same(
        grouped, train(whole, TorchOptimizer(whole.named_parameters(), stack), range(20)), 1e-12
    )
    with pytest.raises(to.HyperparameterError, match=r"differ in Prodigy\.d_coef"):
        train(whole, TorchOptimizer(by_kind(whole, d_coef=2), stack), [0])


def test_groups_that_take_turns_at_a_rate_of_zero_keep_their_state():
    a, b = ones(1, 1)
    optimizer = TorchOptimizer([{"params": a, "lr": 0.0}, {"params": b}], SGD)
    optimizer.step()
    assert a.item() == 1
    state = optimizer.stack_state
    for rates in [(0.5, 0.0), (0.0, 0.25), (0.0, 0.0)]:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        optimizer.step()
    assert (a.item(), b.item()) == (0.5, 0.65)
    assert optimizer.stack_state is state


def test_a_groups_decay_goes_to_the_layer_that_decays():
    a, b = ones(0, 0)
    groups = [{"params": a}, {"params": b, "weight_decay": 0.2, "lr": 0.5}]
    TorchOptimizer(groups, to.DecoupledWeightDecay(to.Adam(lr=0.1), 0.1)).step()
    assert (a.item(), b.item()) == pytest.approx((0.99, 0.9))


@pytest.mark.parametrize("backend", ["kernels", "array"])
def test_many_groups_share_one_kernel(monkeypatch, backend):
    sources, kernel = set(), loader.kernel
    monkeypatch.setattr(
        loader, "kernel", lambda text, *a, **k: sources.add(text) or kernel(text, *a, **k)
    )
    params = ones(*[1] * 12)
    optimizer = TorchOptimizer([{"params": p, "lr": n / 16} for n, p in enumerate(params)], SGD)
    if backend == "array":
        optimizer._driver.engine = Engine(SGD, to.backends.array.build)
    optimizer.step()
    assert [param.item() for param in params] == [1 - n / 16 for n in range(12)]
    assert len(sources) <= 2  # The other is for the clock.


def test_groups_that_agreed_can_part():
    a, b = ones(1, 1)
    optimizer = TorchOptimizer([{"params": a}, {"params": b}], SGD)
    for rates in [(0.1, 0.1), (0.2, 0.2), (0.2, 0.1), (0, 0.1)]:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        optimizer.step()
    assert (a.item(), b.item()) == pytest.approx((0.5, 0.5))


def test_momentum_can_start_and_stop():
    param, optimizer = one(SGD)
    for momentum, expected in [(0, 0.9), (0.5, 0.8), (0.5, 0.65), (0, 0.55)]:
        optimizer.param_groups[0]["momentum"] = momentum
        assert push(param, optimizer, 1) == pytest.approx([expected])
        optimizer.load_state_dict(optimizer.state_dict())


def test_decay_that_leaves_zero_reaches_unlisted_rows():
    table, other = nn.Parameter(torch.ones(2, 1)), nn.Parameter(torch.ones(1))
    groups = [{"params": table}, {"params": other, "weight_decay": 0.5}]
    optimizer = TorchOptimizer(groups, SGD)
    table.grad = torch.tensor([[1.0], [0]]).to_sparse(1)
    optimizer.step()
    groups[0]["weight_decay"] = 1
    optimizer.step()
    assert table.flatten().tolist() == pytest.approx([0.71, 0.9])


def test_tensors_and_lists_are_read_again_after_a_change_in_place():
    def run(make):
        model = mlp()
        optimizer = make(model.parameters(), lr=torch.tensor(0.1).double(), betas=(0.9, 0.99))
        optimizer.param_groups[0]["betas"] = betas = [0.9, 0.99]
        for number in range(4):
            train(model, optimizer, [number])
            optimizer.param_groups[0]["lr"].mul_(0.5)
            betas[0] -= 0.1
        return model

    ours = run(lambda params, **values: TorchOptimizer(params, to.Adam(), **values))
    assert_same(ours, run(torch.optim.Adam), 1e-12)


@pytest.mark.parametrize(
    ("stack", "change", "message"),
    [
        (to.Rprop(), {"weight_decay": 0.1}, "weight_decay=0.1, which Rprop would ignore"),
        (SGD, {"maximize": True}, "maximize=True, which SGD would ignore"),
        (SGD, {"nesterov": True}, "MultiOptimizer"),
        (to.Adam(), {"beta1": 0.5}, "a group can set .*betas"),
        (to.Adam(), {"betas": (0.5, 1.0)}, r"Adam.beta2 must be in \[0, 1\)"),
        (to.Adam(), {"betas": 0.5}, "must be a pair"),
        (to.Adam(), {"betas": (0.9, 0.999, 0.5)}, "must be a pair"),
        (to.Adagrad(), {"initial_accumulator": 1.0}, "would ignore"),
        (SGD, {"lr": -1.0}, "SGD.lr must be .* in parameter group 0"),
        (SGD, {"lr": torch.nan}, "SGD.lr must be finite"),
        (SGD, {"lr": "0.1"}, "must be a number"),
        (to.SGD(lr=lambda _: 0.1), {"lr": 0.1}, "the stack has a schedule"),
        (to.DecoupledWeightDecay(to.AdamW(), 0.1), {"weight_decay": 0.0}, "exactly one layer"),
    ],
)
def test_what_a_step_would_not_do_is_refused(stack, change, message):
    param, optimizer = one(stack)
    with pytest.raises(to.HyperparameterError, match=message):
        TorchOptimizer([{"params": param, **change}], stack)
    with pytest.raises(to.HyperparameterError, match=message.replace("group 0", "group 1")):
        optimizer.add_param_group({"params": ones(1), **change})
    [group] = optimizer.param_groups
    [before] = push(param, optimizer, 1)
    group.update(change)
    for _ in range(2):
        with pytest.raises(to.HyperparameterError, match=message):
            optimizer.step()
    assert param.item() == before


def test_harmless_keys_are_kept():
    [param] = ones(1)
    group = {"params": param, "name": "head", "weight_decay": 0.0, "maximize": False}
    assert push(param, TorchOptimizer([group], to.Rprop(lr=0.1)), 1) == pytest.approx([0.9])


@pytest.mark.parametrize(
    "stack",
    [to.AdamW(exclude_from_weight_decay=["bias"]), to.MultiOptimizer({"0": SGD}, to.Frozen())],
)
def test_patterns_need_names(stack):
    with pytest.raises(to.TreeError, match="named_parameters"):
        TorchOptimizer(mlp().parameters(), stack)


def test_other_mistakes_in_construction():
    with pytest.raises(to.TreeError, match=r"two parameters are named '0\.weight'"):
        TorchOptimizer([*mlp().named_parameters(), *mlp().named_parameters()], SGD)
    with pytest.raises(TypeError, match="from_torch"):
        TorchOptimizer(ones(1), torch.optim.SGD(ones(1)))
    with pytest.raises(TypeError, match="'learning_rate'"):
        TorchOptimizer(ones(1), SGD, learning_rate=0.1)


def test_each_optimizer_of_a_multi_optimizer_gets_its_own_group():
    ours, theirs = mlp(), mlp()
    stack = to.MultiOptimizer({r"0\.bias": to.Frozen(), "weight": to.Adam(lr=0.02)}, SGD)
    optimizer = TorchOptimizer(ours.named_parameters(), stack)
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 0.1]
    train(ours, optimizer, range(5), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    adam = torch.optim.Adam([theirs[0].weight, theirs[2].weight], 0.02)
    sgd = torch.optim.SGD([theirs[2].bias], 0.1)
    adam.register_step_post_hook(lambda *_: (sgd.step(), sgd.zero_grad()))
    for number in range(5):
        train(theirs, adam, [number])
        for each in (adam, sgd):
            each.param_groups[0]["lr"] /= 2
    assert_same(ours, theirs, 1e-12)


def test_a_schedule_in_the_stack_can_be_read_replaced_and_resumed():
    plateau = to.schedules.ReduceOnPlateau(0.1, patience=0)
    param, optimizer = one(to.SGD(lr=plateau))
    push(param, optimizer, 1)
    optimizer.stack = to.replace(optimizer.stack, lr=plateau.observe(1).observe(2))
    resumed = TorchOptimizer([param], to.SGD(lr=plateau))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.param_groups[0]["lr"] == pytest.approx(0.01)
    assert push(param, resumed, 1) == pytest.approx([0.89])
    resumed.stack = to.replace(resumed.stack, lr=0.5)
    assert push(param, resumed, 1) == pytest.approx([0.39])


def test_frozen_and_unused_parameters_have_no_state_until_they_are_trained():
    def run(make):
        model = mlp()
        model[0].weight.requires_grad_(False)
        unused = nn.Parameter(torch.ones(3))
        optimizer = make([model[0].weight, *model[2].parameters(), unused])
        optimizer.load_state_dict(optimizer.state_dict())  # As accelerate does.
        train(model, optimizer, range(3))
        assert set(optimizer.state) == set(model[2].parameters())
        model.requires_grad_()
        train(model, optimizer, range(3, 6))
        model.zero_grad()
        optimizer.add_param_group({"params": [model[0].bias], "lr": 0.01})
        return train(model, optimizer, range(6, 9))

    ours = run(lambda params: TorchOptimizer(params, to.AdamW(lr=0.05)))
    assert_same(ours, run(lambda params: torch.optim.AdamW(params, lr=0.05)), 1e-12)


def test_an_optimizer_whose_leaves_start_late_keeps_the_clock():
    a, b = ones(1, None)
    stack = to.MultiOptimizer({"a": SGD, "b": to.SGD(lr=lambda step: 0.1 * step)})
    optimizer = TorchOptimizer([("a", a), ("b", b)], stack)
    push(a, optimizer, 1, 1)
    assert push(b, optimizer, 1) == pytest.approx([0.8])


def test_an_empty_group_may_come_before_or_after_named_ones():
    model = mlp()
    groups = [{"params": []}, {"params": model.named_parameters()}, {"params": []}]
    optimizer = TorchOptimizer(groups, to.SGD(lr=0.1, exclude_from_weight_decay=["bias"]))
    train(model, optimizer, range(3), torch.optim.lr_scheduler.StepLR(optimizer, 9))
    optimizer.load_state_dict(optimizer.state_dict())
    expected = mlp()
    assert_same(
        model,
        weights(train(expected, torch.optim.SGD(expected.parameters(), 0.1), range(3))),
        1e-12,
    )


def test_a_parameter_and_its_state_can_be_swapped_by_hand():
    old = nn.Parameter(torch.ones(2))
    optimizer = TorchOptimizer([old], to.SGD(lr=0.1, momentum=0.5))
    old.grad = torch.tensor([1.0, 2])
    optimizer.step()
    new, entry = nn.Parameter(torch.ones(1)), optimizer.state.pop(old)
    optimizer.param_groups[0]["params"][0] = new
    optimizer.state[new] = entry | {"SGD/momentum": entry["SGD/momentum"][1:]}
    assert push(new, optimizer, 1) == pytest.approx([0.8])
    optimizer.state.clear()
    assert push(new, optimizer, 1) == pytest.approx([0.7])
