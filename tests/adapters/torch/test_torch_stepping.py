"""Steps through the adapter, beside torch.optim and beside the core."""

import copy
import functools
import pickle
import runpy
import subprocess
import sys

import catalog
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch_runs import (
    assert_same,
    by_kind,
    loss_of,
    mlp,
    one,
    push,
    through_a_file,
    train,
    weights,
)

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer
from typedopt.backends.kernels import loader

SGD = to.SGD(lr=0.1)


@pytest.mark.parametrize("stack", catalog.EVERYTHING, ids=catalog.name_of)
def test_every_optimizer_equals_the_core_through_a_resume(stack):
    first, core = mlp(), mlp()
    optimizer = TorchOptimizer(first.named_parameters(), stack)
    train(first, optimizer, range(3))
    resumed = mlp()
    second = TorchOptimizer(resumed.named_parameters(), stack)
    second.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.load_state_dict(first.state_dict())
    train(resumed, second, range(3, 5))
    second.zero_grad()
    loss_of(resumed, 5).backward(inputs=[resumed[2].weight])
    second.step()
    train(resumed, second, range(6, 8))

    params = dict(core.named_parameters())
    state = stack.init(params)
    for number in range(8):
        grads = torch.autograd.grad(loss_of(core, number), list(params.values()))
        grads = [None, None, grads[2], None] if number == 5 else grads
        stack.update_inplace(to.Grad(dict(zip(params, grads, strict=True))), state, params)
    assert_same(resumed, core)
    with second.eval_params():
        assert_same(resumed, stack.eval_params(state, params))
    assert_same(resumed, core)


class Language(nn.Module):
    """A transformer whose head is tied to its table."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight

    def loss(self, number):
        tokens = torch.randint(11, (4, 6), generator=torch.Generator().manual_seed(number))
        logits = self.head(self.layer(self.table(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


class Vision(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
        super().__init__(*layers, nn.Linear(36, 3))
        self.to(memory_format=torch.channels_last)

    def loss(self, number):
        images = torch.randn(6, 2, 5, 5, generator=torch.Generator().manual_seed(number))
        return nn.functional.cross_entropy(self(images.double()), images[:, 0, 0, :3].argmax(1))


@pytest.mark.parametrize("kind", [Language, Vision])
def test_100_steps_agree_with_torch_through_a_scheduler_and_a_resume(kind):
    def start(make):
        torch.manual_seed(0)
        model = kind().double()
        optimizer = make(by_kind(model, weight_decay=0.0))
        return model, optimizer, schedulers.OneCycleLR(optimizer, [0.01, 0.03], total_steps=101)

    def run(model, optimizer, scheduler, steps):
        return train(model, optimizer, steps, scheduler, kind.loss)

    ours = functools.partial(TorchOptimizer, optimizer=to.AdamW(weight_decay=0.1, eps=1e-6))
    first, second = start(ours), start(ours)
    run(*first, range(40))
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    expected = run(*start(lambda g: torch.optim.AdamW(g, weight_decay=0.1, eps=1e-6)), range(100))
    assert_same(run(*second, range(40, 100)), expected, 1e-9)
    assert_same(run(*first, range(40, 100)), second[0])


SCHEDULERS = {
    "Lambda": lambda o: schedulers.LambdaLR(o, lambda n: min(n / 4, 1) * (n != 9)),
    "Multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "Step": lambda o: schedulers.StepLR(o, 3),
    "MultiStep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "Constant": schedulers.ConstantLR,
    "Linear": schedulers.LinearLR,
    "Exponential": lambda o: schedulers.ExponentialLR(o, 0.8),
    "Polynomial": schedulers.PolynomialLR,
    "Cosine": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "Restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "Cyclic": lambda o: schedulers.CyclicLR(o, 0.0, [0.1, 0.2], 3, base_momentum=[0.5, 0.6]),
    "OneCycle": lambda o: schedulers.OneCycleLR(o, 0.1, 13),
    "Sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [4]
    ),
    "Chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 2)]
    ),
    "SWA": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
    "Plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("inner", "peer"),
    [
        (to.Adam(lr=0.05), functools.partial(torch.optim.Adam, lr=0.05)),
        (to.SGD(lr=0.05, momentum=0.5), functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5)),
    ],
    ids=["Adam", "SGD"],
)
def test_schedulers_reach_the_innermost_optimizer(name, inner, peer):
    def run(make):
        model = mlp()
        optimizer = make(by_kind(model, lr=0.02))
        scheduler = SCHEDULERS[name](optimizer)
        if name == "Plateau":
            scheduler.step = functools.partial(scheduler.step, 1.0)
        return train(model, optimizer, range(12), scheduler)

    stack = to.MovingAverage(to.SkipNonFinite(inner))
    assert_same(run(lambda groups: TorchOptimizer(groups, stack)), run(peer), 1e-12)


def test_scheduling_checks_and_compiles_nothing_again(monkeypatch):
    model = mlp()
    optimizer = TorchOptimizer(by_kind(model, lr=0.02), to.AdamW())
    train(model, optimizer, [0])
    monkeypatch.setattr(loader, "kernel", None)
    monkeypatch.setattr(optimizer._driver, "check", None)
    for number in range(1, 101):
        for group in optimizer.param_groups:
            group.update(lr=group["lr"] * 0.99, betas=(1 / (1 + number), 0.9), weight_decay=number)
        train(model, optimizer, [number])
    assert optimizer.stack_state.step == 101


def test_a_rate_reaches_a_wrapped_optimizer():
    param, optimizer = one(to.LossScale(to.SWA(SGD), initial_scale=1))
    push(param, optimizer, 1)
    optimizer.param_groups[0]["lr"] = 0.05
    assert push(param, optimizer, 1) == pytest.approx([0.85])


def test_accumulation_under_a_grad_scaler_and_a_scheduler_keeps_one_clock():
    param, optimizer = one(to.Accumulate(SGD, 2), torch.float32)
    scaler, scheduler = torch.amp.GradScaler("cpu"), schedulers.ExponentialLR(optimizer, 0.1)
    for grad in [1, torch.inf, 3, torch.inf, 5, 7]:
        optimizer.zero_grad()
        scaler.scale(param * grad).backward()
        scaler.step(optimizer)
        scaler.update()
        if optimizer.stack_state.step > scheduler.last_epoch:
            scheduler.step()
    assert param.item() == pytest.approx(1 - 0.1 * 2 - 0.01 * 6)
    assert scaler.get_scale() == 2**14


def test_micro_batches_can_be_weighted():
    param, optimizer = one(to.Accumulate(SGD, 2))
    push(param, optimizer, 1, weight=3)
    assert push(param, optimizer, 5, weight=1) == pytest.approx([0.8])
    with pytest.raises(to.HyperparameterError, match="no layer uses `weight`"):
        push(*one(SGD), 1, weight=2)


def test_a_loss_is_scaled_from_the_first_step():
    param, optimizer = one(to.LossScale(SGD))
    to.scale_loss(param * 1, optimizer.stack_state).backward()
    optimizer.step()
    assert (param.grad.item(), param.item()) == pytest.approx((2**15, 0.9))


def test_a_closure_runs_with_gradients_on():
    param, optimizer = one(SGD)

    def closure():
        (loss := 2 * param).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 2
    assert param.item() == pytest.approx(0.8)


class Subclass(TorchOptimizer):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [TorchOptimizer, Subclass])
def test_hooks_fire_once_around_a_step(kind):
    param, seen = one(SGD)[0], []
    optimizer = kind([param], SGD)
    hooks = sys.modules["torch.optim.optimizer"]
    for register, expected in [
        (optimizer.register_step_pre_hook, 1.0),
        (optimizer.register_step_post_hook, 0.8),
        (hooks.register_optimizer_step_pre_hook, 0.8),
        (hooks.register_optimizer_step_post_hook, 0.6),
    ]:
        with register(lambda *_: seen.append(param.item())):
            push(param, optimizer, 1)
        assert [seen.pop(), *seen] == pytest.approx([expected])


def test_a_hook_can_replace_the_arguments():
    param, optimizer = one(SGD)
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": param.backward}))
    optimizer.step()
    assert param.item() == pytest.approx(0.9)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_a_step():
    with torch.profiler.profile() as profile:
        push(*one(SGD), 1)
    assert "Optimizer.step#TorchOptimizer.step" in {event.name for event in profile.events()}


@pytest.mark.slow
def test_a_step_inside_compiled_code():
    model, stack = mlp(), to.Adam(lr=0.05)
    optimizer = TorchOptimizer(model.parameters(), stack)

    @torch.compile(backend="aot_eager")
    def step(scale):
        for param in model.parameters():
            param.grad.mul_(scale)
        optimizer.step()
        return model[0].bias * 1

    for number in range(3):
        optimizer.zero_grad()
        (2 * loss_of(model, number)).backward()
        assert torch.equal(step(0.5), model[0].bias)
    expected = mlp()
    assert_same(model, train(expected, TorchOptimizer(expected.parameters(), stack), range(3)))


def test_a_stale_graph_is_noticed():
    param, optimizer = one(SGD)
    loss = param * param
    push(param, optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_listed_twice_steps_once():
    param = one(SGD)[0]
    assert push(param, TorchOptimizer([param, param], SGD), 1) == pytest.approx([0.9])
    assert push(param, TorchOptimizer([("a", param), ("b", param)], SGD), 1) == pytest.approx([0.8])


def test_any_layout_of_parameter_and_gradient():
    base = torch.zeros(6)
    param = nn.Parameter(base[::2])
    param.grad = torch.ones(1).expand(3)
    TorchOptimizer([param], to.Adam(lr=0.1)).step()
    assert base.tolist() == pytest.approx([-0.1, 0] * 3)
    assert param.grad.tolist() == [1] * 3


def test_sparse_gradients_come_and_go():
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    optimizer = TorchOptimizer(table.parameters(), to.Adagrad(lr=0.1))
    for grad in [
        torch.tensor([[0.0], [1], [0]]),
        torch.autograd.grad(table(torch.tensor([0, 0])), table.weight, torch.tensor([[1.0], [2]]))[
            0
        ],
        torch.tensor([[0.0], [0], [2]]).to_sparse(),
    ]:
        table.weight.grad = grad
        optimizer.step()
    assert optimizer.state[table.weight]["Adagrad/accumulator"].flatten().tolist() == [9, 1, 4]
    assert table.weight.flatten().tolist() == pytest.approx([-0.1] * 3)


def test_low_precision_and_complex_parameters():
    assert push(*one(to.SGD(lr=1e-3), torch.bfloat16), *[1] * 100)[-1] == 0.8984375
    assert push(*one(to.Adam(), torch.float16), 0) == [1]
    assert push(*one(to.Adam(lr=0.1), torch.bfloat16), 1, 1, 1)[-1] == pytest.approx(0.7, rel=2**-8)
    assert push(*one(to.Adam(lr=0.1), torch.complex64), 3 + 4j) == pytest.approx([0.9 - 0.1j])


def test_a_gradient_may_be_wider_than_its_parameter():
    param, optimizer = one(to.SGD(lr=0.5), torch.bfloat16)
    param.grad_dtype = torch.float32
    param.backward()
    optimizer.step()
    assert (param.grad.dtype, param.item()) == (torch.float32, 0.5)


def test_the_model_may_be_converted_at_any_time():
    model = nn.ParameterList([torch.ones(3)])
    optimizer = TorchOptimizer(model.parameters(), to.SGD(lr=1 / 8, momentum=0.5))
    expected, momentum = 1, 0
    for dtype in [torch.float64, torch.bfloat16, torch.float16, torch.float32]:
        model.to(dtype).share_memory()
        model[0].grad = torch.ones_like(model[0])
        optimizer.step()
        momentum = momentum / 2 + 1
        expected -= momentum / 8
        assert model[0].tolist() == [expected] * 3
    model[0].data = torch.ones(4)
    with pytest.raises(to.CheckpointError, match=r"shape \(3,\) where float32 of shape \(4,\)"):
        optimizer.step()


def test_a_device_with_no_kernel_takes_the_array_back_end():
    model = mlp()
    optimizer = TorchOptimizer(model.parameters(), to.SGD(momentum=0.9))
    train(model, optimizer, [0])
    for param in model.parameters():
        param.grad = None
        torch.utils.swap_tensors(param, nn.Parameter(param.to("meta")))
        param.grad = torch.empty_like(param)
    optimizer.step()
    assert optimizer.state[param]["SGD/momentum"].is_meta


def test_eval_params_is_undone_after_an_exception():
    param, optimizer = one(to.ScheduleFreeSGD(lr=0.1))
    *_, training = push(param, optimizer, 1, 1)
    assert training == pytest.approx(0.845)
    with pytest.raises(RuntimeError, match="inside eval_params"), optimizer.eval_params():  # noqa: PT012
        with optimizer.eval_params():
            assert param.item() == pytest.approx(0.85)
        optimizer.step()
    assert param.item() == training


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_copy_continues_on_its_own(clone, steps):
    model = mlp()
    stack = to.Lookahead(to.Adam(lr=to.schedules.Cosine(0.1, steps=9)), sync_period=2)
    optimizer = TorchOptimizer(by_kind(model, eps=0.1), stack)
    train(model, optimizer, range(steps))
    twin, its_optimizer = clone((model, optimizer))
    before = weights(model)
    train(twin, its_optimizer, range(3))
    assert_same(model, before)
    assert_same(train(model, optimizer, range(3)), twin)
    assert its_optimizer.param_groups[0]["lr"] == stack.inner.lr(steps + 3)


def test_without_torch_the_error_names_the_install_command():
    code = "import sys; sys.modules['torch'] = None; import typedopt.adapters.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install torch" in done.stderr


def test_an_old_torch_gets_one_clear_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.10 or later, not 2\.9\.1"):
        runpy.run_path(sys.modules["typedopt.adapters.torch"].__file__)
