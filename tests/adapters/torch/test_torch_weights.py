"""The model that is evaluated, saved and loaded is the right one."""

import copy
import pickle
import signal
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import swa_utils
from torch_runs import assert_same, batch, mlp, one, push, through_a_file, train, weights

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer
from typedopt.adapters.torch.fingerprints import fingerprint

SGD = to.SGD(lr=0.1)
AVERAGE, FREE = to.MovingAverage(SGD, 0.9), to.ScheduleFreeSGD(lr=0.1)
REMEMBERING = [AVERAGE, FREE, to.Lookahead(SGD), to.SWA(SGD, 0, 1), to.Prodigy(), to.NIGT(lr=0.01)]
TARGET = torch.tensor([2.0, -1.0], dtype=torch.float64)

forms = pytest.mark.parametrize("form", ["module", "parameters"])


def stacks(*chosen):
    return pytest.mark.parametrize("stack", chosen, ids=lambda each: type(each).__name__)


def optimizer_of(model, stack, form="module"):
    return TorchOptimizer(model if form == "module" else model.parameters(), stack)


def normalized(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def point_of(model, optimizer):
    with optimizer.eval_params():
        return snapshot(model)


def bowl(count=1):
    return nn.ParameterList([torch.zeros(2).double() for _ in range(count)])


def descend(model, optimizer, steps, after=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((param - TARGET).square().sum() / 2 for param in model).backward()
        optimizer.step()
        with torch.no_grad():
            after()


def test_eval_and_train_may_be_repeated():
    param, optimizer = one(FREE)
    push(param, optimizer, 1, 1)
    for switch, expected in [(optimizer.eval, 0.85), (optimizer.train, 0.845)] * 2:
        for _ in range(2):
            switch()
            assert param.item() == pytest.approx(expected)
    optimizer.eval()
    with optimizer.eval_params():
        pass
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        optimizer.step()


def test_a_stack_with_no_point_of_its_own_needs_no_train():
    param, optimizer = one(SGD)
    optimizer.eval()
    assert push(param, optimizer, 1) == pytest.approx([0.9])


def test_groups_beside_a_module_take_its_names():
    model, twin = mlp(), mlp()
    stack = to.AdamW(lr=0.1, weight_decay=1, exclude_from_weight_decay=["bias"])
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].weight}]
    optimizer = TorchOptimizer(model, stack, groups=groups)
    optimizer.add_param_group({"params": [model[2].bias]})
    theirs = [
        {"params": param, "lr": 0.01 if "0" in name else 0.1, "weight_decay": "weight" in name}
        for name, param in twin.named_parameters()
    ]
    train(twin, torch.optim.AdamW(theirs), range(3))
    assert_same(train(model, optimizer, range(3)), twin, 1e-12)
    with pytest.raises(ValueError, match="not the module's"):
        optimizer.add_param_group({"params": twin[0].bias})
    with pytest.raises(TypeError, match="beside a module"):
        TorchOptimizer(model.parameters(), stack, groups=[])


@stacks(AVERAGE, to.MovingAverage(to.MultiOptimizer({"weight$": SGD, "bias$": SGD}), 0.9))
def test_buffers_and_frozen_layers_are_averaged_as_torch_averages_them(stack):
    model = normalized()
    optimizer = TorchOptimizer(model, stack)
    ema = swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=ema, use_buffers=True)
    first = optimizer.register_step_pre_hook(lambda *_: averaged.update_parameters(model))
    for number in range(30):
        model[0].requires_grad_(number < 10)
        averaged.update_parameters(train(model, optimizer, [number]))
        first.remove()  # Both start from the model as the first update finds it.
    found, expected = point_of(model, optimizer), averaged.module.state_dict()
    expected["1.num_batches_tracked"] = torch.tensor(30)
    assert_same(found, expected, 1e-12)


@stacks(AVERAGE, FREE)
def test_buffers_come_back_with_the_training_weights(stack):
    model = normalized()
    optimizer = TorchOptimizer(model, stack)
    before = snapshot(train(model, optimizer, range(5)))
    with optimizer.eval_params():
        swa_utils.update_bn([batch(9)], model)
    assert_same(snapshot(model), before)


def test_two_optimizers_of_one_module_share_out_its_buffers():
    model = nn.Sequential(normalized(), nn.Linear(3, 4).double(), normalized())
    parts = [[{"params": part.parameters()}] for part in (model[:2], model[2])]
    first, second = (TorchOptimizer(model, AVERAGE, groups=groups) for groups in parts)
    first.register_step_post_hook(lambda *_: second.step())
    before = snapshot(train(model, first, range(3)))
    for switch in (first.eval, second.eval, first.train, second.train):
        switch()
    assert_same(snapshot(model), before)


def test_buffers_may_be_replaced_converted_or_resized():
    model = normalized(torch.float32)
    model.register_buffer("queue", torch.zeros(1))
    model.register_buffer("level", torch.zeros(()))
    optimizer = TorchOptimizer(model, to.MovingAverage(SGD, 0.5))
    for number in range(3):
        model.queue, model.level = torch.ones(number + 1), torch.tensor(4.0 * number)
        train(model.double() if number == 2 else model, optimizer, [number])
    found = point_of(model, optimizer)
    assert (found["queue"].tolist(), found["level"].item()) == ([1, 1, 1], 5)


@forms
@pytest.mark.parametrize("steps", [1, 6])
@stacks(*REMEMBERING)
def test_loaded_weights_stand(stack, steps, form):
    model = bowl(3)
    optimizer = optimizer_of(model, stack, form)
    descend(model, optimizer, steps)
    solution = dict.fromkeys("012", TARGET)
    model.load_state_dict(solution)
    assert_same(point_of(model, optimizer), solution)
    descend(model, optimizer, 10)
    drift = 0.1 if isinstance(stack, to.NIGT | to.Prodigy) else 1e-9  # Their momentum stays.
    for found in (snapshot(model), point_of(model, optimizer)):
        assert_same(found, solution, drift)


@forms
def test_a_load_of_one_layer_leaves_the_others_averages(form):
    model = mlp()
    optimizer = optimizer_of(model, AVERAGE, form)
    before = point_of(train(model, optimizer, range(5)), optimizer)
    model[0].load_state_dict({"weight": torch.ones(7, 4), "bias": torch.ones(7)})
    optimizer.param_groups[0]["lr"] = 0.0
    after = point_of(train(model, optimizer, [5]), optimizer)
    assert after["0.weight"].eq(1).all()
    assert_same(after["2.bias"], 0.9 * before["2.bias"] + 0.1 * model[2].bias.detach(), 1e-12)


@forms
def test_weights_that_are_loaded_and_loaded_back_change_nothing(form):
    model, twin = mlp(), mlp()
    optimizer = optimizer_of(model, FREE, form)
    backup = snapshot(train(model, optimizer, range(5)))
    for loaded in (twin.state_dict(), backup):
        model.load_state_dict(loaded)
    train(twin, optimizer_of(twin, FREE), range(8))
    assert_same(train(model, optimizer, range(5, 8)), twin)


@forms
@stacks(AVERAGE, FREE)
def test_weights_loaded_while_evaluating_stand(stack, form):
    model = bowl()
    optimizer = optimizer_of(model, stack, form)
    descend(model, optimizer, 5)
    with optimizer.eval_params():
        model.load_state_dict({"0": TARGET})
        optimizer.eval()
        assert torch.equal(model[0], TARGET)
    assert torch.equal(model[0], TARGET)
    descend(model, optimizer, 5)
    assert_same(point_of(model, optimizer)["0"], TARGET, 1e-12)


@pytest.mark.parametrize("order", [1, -1], ids=["load first", "convert first"])
@pytest.mark.parametrize("evaluating", [False, True])
def test_loaded_weights_stand_through_a_change_of_dtype(evaluating, order):
    model = bowl()
    optimizer = optimizer_of(model, AVERAGE)
    descend(model, optimizer, 5)
    if evaluating:
        optimizer.eval()
    for change in [lambda: model.load_state_dict({"0": TARGET}), model.float][::order]:
        change()
    optimizer.train()
    for found in (snapshot(model), point_of(model, optimizer)):
        assert found["0"].tolist() == TARGET.tolist()


@forms
@stacks(AVERAGE, FREE)
def test_a_projection_is_no_load(stack, form):
    model = bowl()
    optimizer = optimizer_of(model, stack, form)
    descend(model, optimizer, 400, lambda: model[0].clamp_(-0.25, 1))
    params = torch.zeros(2).double()
    state = stack.init(params)
    for _ in range(400):
        stack.update_inplace(to.Grad(params - TARGET), state, params)
        params.clamp_(-0.25, 1)
    point = point_of(model, optimizer)["0"]
    assert_same(point, stack.eval_params(state, params))
    assert point.tolist() == pytest.approx([1, -0.25], abs=0.05)


def test_without_a_module_a_load_is_seen_amid_projections():
    model = bowl()
    optimizer = optimizer_of(model, AVERAGE, "parameters")
    descend(model, optimizer, 3, lambda: model[0].clamp_(-0.2, 3))
    model.load_state_dict({"0": TARGET})
    descend(model, optimizer, 1)
    assert_same(point_of(model, optimizer)["0"], TARGET)


@forms
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("moment", ["training", "evaluating", "optimizer only"])
@pytest.mark.parametrize(
    ("stack", "dtype"), [(AVERAGE, torch.float64), (FREE, torch.float64), (AVERAGE, torch.bfloat16)]
)
def test_a_checkpoint_from_any_moment_resumes_exactly(stack, dtype, moment, order, form):
    def start():
        model = normalized(dtype)
        return model, optimizer_of(model, stack, form)

    model, optimizer = first = start()
    saved = [through_a_file(each.state_dict()) for each in (train(*first, range(5)), optimizer)]
    with optimizer.eval_params():
        point = snapshot(model)
        if moment != "training":
            saved[1] = through_a_file(optimizer.state_dict())
        if moment == "evaluating":
            saved[0] = point
    second = start()
    for target, state in [*zip(second, saved, strict=True)][::order]:
        target.load_state_dict(state)
        second[1].load_state_dict(second[1].state_dict())  # As Accelerate's `prepare` does.
    assert_same(point_of(*second), point)
    for each in (first, second):
        train(*each, range(5, 9))
    assert_same(snapshot(second[0]), snapshot(model))
    assert_same(point_of(*second), point_of(*first))


@forms
@pytest.mark.parametrize("order", [1, -1])
def test_a_running_optimizer_can_go_back_to_a_checkpoint(order, form):
    model = mlp()
    optimizer = optimizer_of(model, FREE, form)
    train(model, optimizer, range(5))
    with optimizer.eval_params():
        saved = [(each, through_a_file(each.state_dict())) for each in (model, optimizer)]
    results = []
    for _ in range(3):
        for target, state in saved[::order]:
            target.load_state_dict(state)
        results.append(weights(train(model, optimizer, range(5, 8))))
    twin = mlp()
    train(twin, optimizer_of(twin, FREE), range(8))
    for each in results:
        assert_same(each, twin)


@forms
def test_other_weights_stand_beside_a_loaded_state(form):
    model, other = bowl(), bowl()
    descend(model, optimizer := optimizer_of(model, FREE), 3)
    resumed = optimizer_of(other, FREE, form)
    with optimizer.eval_params():
        resumed.load_state_dict(optimizer.state_dict())
    other.load_state_dict({"0": TARGET})
    descend(other, resumed, 3)
    assert_same(point_of(other, resumed)["0"], TARGET)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("weights_of", ["that run", "another"])
@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_checkpoint_knows_its_weights_in_another_dtype(dtype, evaluating, weights_of, order):
    model, other = mlp().float(), mlp().to(dtype)
    train(model, optimizer := optimizer_of(model, AVERAGE), range(5))
    trained, point = snapshot(model), point_of(model, optimizer)
    if evaluating:
        optimizer.eval()
    saved = [through_a_file(each.state_dict()) for each in (model, optimizer)]
    if weights_of == "another":
        saved[0] = trained = point = snapshot(other)
    resumed = optimizer_of(other, AVERAGE)
    for target, state in [*zip((other, resumed), saved, strict=True)][::order]:
        target.load_state_dict(state)
    assert_same(snapshot(other), {name: each.to(dtype) for name, each in trained.items()})
    point = {name: each.to(dtype) for name, each in point.items()}
    assert_same(point_of(other, resumed), point, max(1e-6, 2 * torch.finfo(dtype).eps))


@forms
def test_what_another_optimizer_trains_after_eval_stands(form):
    model = bowl()
    descend(model, first := optimizer_of(model, FREE, form), 3)
    first.eval()
    descend(model, torch.optim.SGD(model.parameters(), lr=1), 1)
    first.train()
    descend(model, first, 1)
    assert_same(point_of(model, first)["0"], TARGET, 1e-12)


def test_a_backward_pass_after_eval_or_training_inside_the_context_is_passing():
    model = bowl()
    descend(model, first := optimizer_of(model, FREE), 3)
    before = snapshot(model)
    first.eval()
    model[0].sum().backward()
    first.train()
    with first.eval_params():
        descend(model, torch.optim.SGD(model.parameters(), lr=1), 1)
    assert_same(snapshot(model), before)


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_an_interrupt_inside_no_grad_leaves_gradients_on(method, monkeypatch):
    def interrupted(*_):
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    param, optimizer = one(to.SAM(AVERAGE))
    optimizer.step(lambda: param.sum().backward())
    for work in (optimizer.eval, lambda: optimizer.step(lambda: param.sum().backward())):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(torch.no_grad, method, interrupted)
            work()
        assert torch.is_grad_enabled()
        optimizer.train()


def test_a_gradient_taken_at_a_loaded_evaluation_point_is_refused():
    param, optimizer = one(FREE)
    push(param, optimizer, 1, 1)
    other, resumed = one(FREE)
    with optimizer.eval_params():
        resumed.load_state_dict(optimizer.state_dict())
        other.detach().copy_(param.detach())
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\) once"):
        push(other, resumed, 1)
    resumed.train()
    assert push(other, resumed, 1) == push(param, optimizer, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_format_1_average_is_kept_in_either_order(order):
    """By that format's rules, the average is the slot itself."""
    model = bowl()
    optimizer = TorchOptimizer(model, AVERAGE)
    entry = {"_format": 1, "_started": 1, "MovingAverage/average": torch.ones(2).double()}
    for layer in ("MovingAverage", "MovingAverage.SGD"):
        entry |= {f"{layer}/{key}": torch.tensor(1) for key in ("_step", "_applied", "_count")}
    saved = {"state": {0: entry}, "param_groups": [{"params": [0]}]}
    for target, state in [(model, {"0": TARGET}), (optimizer, saved)][::order]:
        target.load_state_dict(state)
    descend(model, optimizer, 1)
    assert_same(point_of(model, optimizer)["0"], 0.9 + 0.1 * TARGET, 1e-12)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("evaluating", [False, True])
@stacks(AVERAGE, to.AdamW())
def test_a_distributed_checkpoint_from_any_moment_resumes(stack, evaluating, flat, tmp_path):
    def start():
        model = normalized()
        model.bias = nn.Parameter(torch.ones(1).double())  # Its first gradient comes late.
        return model, TorchOptimizer(model, stack)

    def loss(model, number):
        return model(batch(number)).square().mean() + (model.bias.sum() if number > 4 else 0)

    def states(run):
        return dict(zip("mo", get_state_dict(*run, options=options), strict=True))

    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    first, second = start(), start()
    train(*first, range(3), loss=loss)
    if evaluating:
        first[1].eval()
    dcp.save(states(first), checkpoint_id=tmp_path)
    first[1].train()
    dcp.load(loaded := states(second), checkpoint_id=tmp_path)
    set_state_dict(
        *second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    for each in (first, second):
        train(*each, range(3, 8), loss=loss)
    assert_same(snapshot(second[0]), snapshot(first[0]))
    assert_same(point_of(*second), point_of(*first))


def test_a_format_1_muon_keeps_its_routing_through_a_partial_load():
    """The new optimizer took the last layer for a head. Its role and `v` were then not loaded."""
    model = mlp()
    train(model, old := TorchOptimizer(model, to.Muon(adam_for=())), [0])
    new = TorchOptimizer(model, to.Muon())
    saved = through_a_file(new.state_dict())
    assert "Muon/v" in saved["state"][2]
    for number, entry in old.state_dict()["state"].items():
        saved["state"][number] |= {k: v for k, v in entry.items() if "_role" not in k}
        saved["state"][number]["_format"] = 1
    new.load_state_dict(saved)
    assert "Muon/v" not in new.state[model[2].weight]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_while_evaluating_continues(clone):
    model = normalized()
    optimizer = TorchOptimizer(model, AVERAGE)
    train(model, optimizer, range(3))
    with optimizer.eval_params():
        twin, its_optimizer = clone((model, optimizer))
    its_optimizer.train()
    for each in ((model, optimizer), (twin, its_optimizer)):
        train(*each, range(3, 6))
    assert_same(point_of(twin, its_optimizer), point_of(model, optimizer))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_averaged_like_a_plain_one():
    scripted = torch.jit._script.script(normalized())  # The latest torch no longer exports it.
    runs = [(m, TorchOptimizer(m, AVERAGE)) for m in (normalized(), scripted)]
    for run in runs:
        train(*run, range(3))
    assert_same(point_of(*runs[1]), point_of(*runs[0]), 1e-12)


def test_a_pickled_model_does_not_need_this_library():
    model = mlp()
    train(model, optimizer := TorchOptimizer(model, AVERAGE), [0])
    pickled = pickle.dumps(model)
    assert b"typedopt" not in pickled
    pickle.loads(pickled).load_state_dict(point_of(model, optimizer))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("work", ["evaluating", "first gradient"])
@pytest.mark.usefixtures("no_collector")
def test_an_interrupt_loses_nothing(work):
    class InterruptError(Exception):
        pass

    def interrupt(*_):
        if armed.is_set():
            raise InterruptError

    model, armed, hits = bowl(12), threading.Event(), 0
    optimizer = TorchOptimizer(model, to.MovingAverage(to.SGD(lr=0, momentum=0.5)))
    if work == "first gradient":
        optimizer = TorchOptimizer(model, to.SGD(lr=0, momentum=1.0 - 2**-30))
    descend(model, optimizer, 2, lambda: model[0].add_(1))
    point_of(model, optimizer)  # It compiles.
    before = weights(model)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for number in range(1, 150):
            if work == "first gradient":
                del optimizer.state[model[1]]
            try:
                armed.set()
                signal.setitimer(signal.ITIMER_REAL, number * 2e-5)
                if work == "first gradient":
                    optimizer.step()
                else:
                    with optimizer.eval_params():
                        pass  # A copy would be interrupted within torch's own `no_grad`.
                armed.clear()
            except InterruptError:
                hits += 1
            armed.clear()
            assert torch.is_grad_enabled()
            assert_same(model, before)
            if work == "first gradient":
                optimizer.step()
                assert (
                    optimizer.state[model[2]]["SGD/_count"] == optimizer.stack_state.step > number
                )
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert hits


@pytest.mark.parametrize("length", [0, 5, 200_001])
def test_a_fingerprint_ends_in_the_sum_of_the_bits(length):
    values = torch.randn(length, generator=torch.Generator().manual_seed(0))
    assert fingerprint(values) % 2**40 == sum(values.view(torch.int32).tolist()) % (2**40 - 87)
