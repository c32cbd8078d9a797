"""State dicts, and taking over from one of torch's optimizers."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch_runs import assert_same, by_kind, mlp, one, push, through_a_file, train

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer

IN_8_BITS = functools.partial(to.Quantized, min_size=0)
MOMENTUM = to.SGD(lr=0.1, momentum=0.9)


@pytest.mark.parametrize("way", ["load", "assign"])
def test_bounds_are_those_of_the_new_stack(way):
    param = nn.Parameter(torch.zeros(2))
    old, new = (to.ProjectToBox(to.SGD(lr=1.0), high=each) for each in ([1, 2], [3, 4]))
    optimizer = TorchOptimizer([param], old)
    param.grad = torch.full((2,), -9.0)
    optimizer.step()
    if way == "load":
        saved, optimizer = through_a_file(optimizer.state_dict()), TorchOptimizer([param], new)
        optimizer.load_state_dict(saved)
    else:
        optimizer.stack = new
    optimizer.step()
    assert (param.tolist(), optimizer.stack_state.step) == ([3, 4], 2)


def test_format_1_still_loads():
    """It was saved after gradients of 1, 1 and 1, with a parameter that began at 1."""
    param = nn.Parameter(torch.full((2,), 0.9))
    stack = to.Accumulate(to.SGD(lr=0.5, momentum=0.9), 2)
    optimizer = TorchOptimizer([("w", param)], stack)
    optimizer.load_state_dict(torch.load(Path(__file__).with_name("format-1.pt")))
    param.grad = torch.full_like(param, 3)
    optimizer.step()
    assert param.tolist() == pytest.approx([0.9 - 0.1 * (0.9 + 2)] * 2)


def test_restoring_before_the_first_step_copies_the_state():
    param, optimizer = one(MOMENTUM)
    push(param, optimizer, 1)
    resumed = TorchOptimizer([param], MOMENTUM)
    resumed.load_state_dict(optimizer.state_dict())
    assert push(param, resumed, 1) == pytest.approx([0.71])
    assert optimizer.state[param]["SGD/momentum"] == 1


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_state_and_groups_are_matched_by_name(prefix):
    a, b = (nn.Parameter(torch.ones(())) for _ in range(2))
    a.grad, b.grad = torch.tensor(1.0), torch.tensor(-1.0)
    groups = [{"params": [(f"{prefix}a", a)], "lr": 0.5}, {"params": [(f"{prefix}b", b)]}]
    optimizer = TorchOptimizer(groups, MOMENTUM)
    optimizer.step()
    resumed = TorchOptimizer([{"params": [("b", b)]}, {"params": [("a", a)]}], MOMENTUM)
    resumed.load_state_dict(optimizer.state_dict())
    assert [resumed.state[param]["SGD/momentum"] for param in (a, b)] == [1, -1]
    assert [group["lr"] for group in resumed.param_groups] == [0.1, 0.5]
    with pytest.raises(to.CheckpointError, match=r"saved in groups \[0, 1\]"):
        TorchOptimizer([("a", a), ("b", b)], MOMENTUM).load_state_dict(optimizer.state_dict())


def test_loading_keeps_dtypes():
    param, optimizer = one(MOMENTUM, torch.bfloat16)
    push(param, optimizer, 1)
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0] |= {"SGD/momentum": torch.tensor(1.001), "SGD/_count": torch.tensor(257)}
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize(
    "wrap", [to.MovingAverage, to.HalfPrecisionState, to.StochasticRounding, IN_8_BITS]
)
def test_resuming_is_exact_in_every_dtype(dtype, wrap):
    def start():
        torch.manual_seed(0)
        model = nn.Linear(4, 3, dtype=dtype)
        return model, TorchOptimizer(model.named_parameters(), wrap(to.AdamW()))

    first, second = start(), start()
    train(*first, range(5))
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    assert_same(train(*second, range(20)), train(*first, range(20)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_goes_on_in_8_bits_and_back(dtype):
    model, stack = mlp(dtype), to.AdamW(lr=0.01)
    plain, small, back = (TorchOptimizer(model, s) for s in (stack, IN_8_BITS(stack), stack))
    train(model, plain, range(5))
    small.load_state_dict(through_a_file(plain.state_dict()))
    back.load_state_dict(through_a_file(small.state_dict()))
    weight = model[0].weight
    assert small.state[weight]["Quantized.AdamW/v"].dtype == torch.uint8
    for key, near in (("m", 1e-4), ("v", 0), ("_residual", 130), ("_count", 0)):
        if key != "_residual" or dtype == torch.bfloat16:
            found, expected = (each.state[weight][f"AdamW/{key}"] for each in (back, plain))
            torch.testing.assert_close(found, expected, rtol=0.07, atol=near)


def test_torchs_own_run_goes_on_in_8_bits():
    model = mlp(torch.float32)
    train(model, theirs := torch.optim.AdamW(model.parameters(), 0.01), range(5))
    twin = copy.deepcopy(model)
    ours = TorchOptimizer(twin, IN_8_BITS(to.AdamW()))
    ours.load_state_dict(theirs.state_dict())
    assert_same(train(twin, ours, [5]), train(model, theirs, [5]), 1e-3)


def test_codes_without_their_scales_are_refused():
    model = mlp(torch.float32)
    train(model, optimizer := TorchOptimizer(model, IN_8_BITS(to.AdamW())), range(2))
    saved = optimizer.state_dict()
    del saved["state"][0]["Quantized.AdamW/v_block_scales"]
    for stack in (to.AdamW(), IN_8_BITS(to.AdamW())):
        with pytest.raises(to.CheckpointError, match="not its scales"):
            TorchOptimizer(model, stack).load_state_dict(saved)


def test_the_layout_may_change_across_a_checkpoint():
    torch.manual_seed(0)
    first, grad = nn.Conv2d(2, 3, 2, bias=False), torch.randn(3, 2, 2, 2)
    optimizer = TorchOptimizer(first.parameters(), MOMENTUM)
    first.weight.grad = grad
    optimizer.step()
    second = copy.deepcopy(first).to(memory_format=torch.channels_last)
    resumed = TorchOptimizer(second.parameters(), MOMENTUM)
    resumed.load_state_dict(optimizer.state_dict())
    second.weight.grad = grad
    optimizer.step()
    resumed.step()
    assert_same(second, first)
    assert resumed.state[second.weight]["SGD/momentum"].stride() == second.weight.stride()


def test_weights_loaded_after_a_look_at_the_fresh_state_are_the_start():
    param, optimizer = one(to.ScheduleFreeSGD(lr=0.1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state
    param.detach().fill_(2)
    assert push(param, optimizer, 1, 1) == pytest.approx([1.9, 1.845])


def other(make):
    def replace(saved):
        model = mlp()
        train(model, optimizer := make(model.named_parameters()), [0])
        saved |= optimizer.state_dict()

    return replace


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][3].update({"Adam/m": torch.ones(2)}), r"'2\.bias' is .* \(2,\)"),
        (lambda s: s["state"][3].update({"Adam/m": torch.ones(3).long()}), "int64"),
        (lambda s: s["state"][3].update({"Adam/m": [1, 2, 3]}), "not a dense tensor"),
        (lambda s: s["state"][3].pop("Adam/v"), "lacks slot 'Adam/v'"),
        (lambda s: s["state"][3].update({"Adam/_step": torch.tensor(9)}), "differs from the other"),
        (lambda s: s["state"][3].update(_format=3), "upgrade typedopt"),
        (lambda s: s["param_groups"][0].update(lr=-1), "Adam.lr"),
        (lambda s: s["param_groups"][0].update(param_names=[*"abcd"]), r"lacks parameter '0\.bias"),
        (lambda s: s.update(param_groups=[{"params": [0]}]), r"have \[1\] parameters"),
        (lambda s: s.pop("state"), "has 'state'"),
        (other(optim.Adamax), "not one of torch.optim.Adam, judging by 'exp_inf'"),
        (other(optim.AdamW), "decoupled_weight_decay is not the stack's"),
        (other(functools.partial(optim.Adam, amsgrad=True)), "amsgrad is not the stack's"),
        (other(lambda params: TorchOptimizer(params, to.AdamW())), "unknown slot 'AdamW/"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    model, twin = mlp(), mlp()
    optimizer = TorchOptimizer(model.named_parameters(), to.Adam())
    train(model, optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    damage(saved)
    train(model, optimizer, [1])
    with pytest.raises(to.TypedoptError, match=message):
        optimizer.load_state_dict(saved)
    train(twin, TorchOptimizer(twin.named_parameters(), to.Adam()), range(3))
    assert_same(train(model, optimizer, [2]), twin)


def test_hooks_on_state_dicts():
    param, optimizer = one(MOMENTUM)
    seen = []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inside": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inside"])
    optimizer.register_load_state_dict_post_hook(seen.append)
    push(param, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (seen, push(param, optimizer, 1)) == ([optimizer], pytest.approx([0.71]))


DECAY = {"weight_decay": 0.1}
SHARED = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, **DECAY}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.Adam, {"betas": (0.8, 0.99), "amsgrad": True, **DECAY}),
    (optim.Adam, {"decoupled_weight_decay": True, **DECAY}),
    (optim.AdamW, {"fused": True}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.01}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    (optim.Adadelta, DECAY),
    (optim.Adamax, DECAY),
    (optim.NAdam, {"decoupled_weight_decay": True, **DECAY}),
    (optim.RAdam, DECAY),
    (optim.Rprop, {"etas": (0.4, 1.5), "step_sizes": (1e-3, 0.1)}),
    (optim.Adafactor, DECAY),
    (optim.Adafactor, {"eps": (1e-5, 0.01), "d": 2.0}),
]


@pytest.fixture
def _float64():
    """torch keeps some scalars, such as NAdam's product, in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_takes_over(model, make, switch=7, tolerance=1e-9, **options):
    def run(convert):
        mine = copy.deepcopy(model)
        optimizer = make(mine)
        decay = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.95)
        scheduler = decay(optimizer) if switch else None
        train(mine, optimizer, range(switch), scheduler, **options)
        optimizer = convert(optimizer)
        scheduler = scheduler or decay(optimizer)
        scheduler.optimizer = optimizer
        return train(mine, optimizer, range(switch, 20), scheduler, **options)

    assert_same(run(TorchOptimizer.from_torch), run(lambda same: same), tolerance)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("switch", [0, 7])
@pytest.mark.parametrize(("kind", "options"), SHARED)
def test_from_torch_continues_the_run(kind, options, switch):
    assert_takes_over(mlp(), lambda m: kind(by_kind(m, lr=0.003), lr=0.01, **options), switch)


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_from_torch_with_momentum_in_one_group(kind):
    assert_takes_over(mlp(), lambda m: kind(by_kind(m, momentum=0.5)))


@pytest.mark.parametrize(("kind", "options"), [SHARED[8], SHARED[13]])
def test_from_torch_with_complex_parameters(kind, options):
    torch.manual_seed(0)
    model = nn.Linear(4, 3, dtype=torch.complex128)
    assert_takes_over(model, lambda m: kind(m.parameters(), **options))


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_from_torch_muon_agrees_as_far_as_bfloat16_does(adjust):
    def make(model):
        return optim.Muon([model[0].weight, model[2].weight], lr=0.02, adjust_lr_fn=adjust)

    assert_takes_over(mlp(torch.float32), make, tolerance=1e-2)


def test_from_torch_sparse_adam():
    def loss(table, number):
        return table(torch.tensor([number % 5, 1, 1])).square().sum()

    torch.manual_seed(0)
    table = nn.Embedding(5, 2, sparse=True).double()
    assert_takes_over(table, lambda m: optim.SparseAdam(m.parameters(), lr=0.1), loss=loss)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.LBFGS(m.parameters()), "LBFGS has no counterpart"),
        (lambda m: type("Mine", (optim.SGD,), {})(m.parameters()), "Mine has no counterpart"),
        (lambda m: optim.Adam(m.parameters(), maximize=True), "negate the loss"),
        (lambda m: optim.Adam(m.parameters(), differentiable=True), "differentiable"),
        (lambda m: optim.Adam(by_kind(m, amsgrad=True)), "differ in amsgrad"),
        (lambda m: optim.Adam(by_kind(m, decoupled_weight_decay=True)), "differ in decoupled"),
        (lambda m: optim.Adafactor([m[0].float().bias, m[2].bias]), "each parameter's dtype"),
    ],
)
def test_from_torch_refuses_what_it_cannot_reproduce(make, message):
    with pytest.raises(to.HyperparameterError, match=message):
        TorchOptimizer.from_torch(make(mlp()))
