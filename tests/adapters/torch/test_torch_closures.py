"""L-BFGS and SAM in torch's own loops."""

import copy
import io
from pathlib import Path

import gloo
import pytest
import pytorch_optimizer
import torch
from torch import nn

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer

pytestmark = pytest.mark.slow

X = torch.linspace(-1, 3, 40, dtype=torch.float64)[:, None]
SAM = to.SAM(to.SGD(lr=0.1, momentum=0.9), 0.1)
LOSS_TAKERS = [to.LBFGS(iterations=4), to.Polyak()]


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double()


def closure_of(model, optimizer, x=X):
    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        return loss

    return closure


def train(model, optimizer, steps, x=X):
    return [optimizer.step(closure_of(model, optimizer, x)).item() for _ in range(steps)]


def assert_same(first, second, tolerance=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def test_lbfgs_fits_as_well_as_torchs():
    ours, theirs = network(), network()
    ours[0].bias.requires_grad = theirs[0].bias.requires_grad = False
    losses = train(ours, TorchOptimizer(ours, to.LBFGS()), 6)
    outside = torch.optim.LBFGS(theirs.parameters(), 1, 20, 100, 0, 0, 10, "strong_wolfe")
    expected = train(theirs, outside, 6)
    assert losses[0] == expected[0]
    assert losses[-1] < min(1e-4, 3 * expected[-1])
    assert torch.equal(ours[0].bias, theirs[0].bias)


def test_sam_follows_pytorch_optimizer_under_a_scheduler_of_rho():
    ours, theirs = network(), network()
    optimizer = TorchOptimizer(ours.parameters(), SAM, rho=0.2)
    outside = pytorch_optimizer.SAM(theirs.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    for step in range(100):
        optimizer.param_groups[0]["rho"] = outside.param_groups[0]["rho"] = 0.1 / (1 + step)
        train(ours, optimizer, 1)
        closure_of(theirs, outside)()
        outside.step(closure_of(theirs, outside))
    assert_same(ours, theirs, 1e-6)


def test_running_statistics_and_an_average_never_see_sams_second_point():
    ours, plain = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8))
    optimizer = TorchOptimizer(ours, to.MovingAverage(SAM, 0.5))
    train(ours, optimizer, 1)
    plain(X)
    assert torch.equal(ours[1].running_var, plain[1].running_var)
    assert ours[1].num_batches_tracked == 1
    optimizer = TorchOptimizer(plain.parameters(), to.MovingAverage(SAM, 0.5))
    average = plain[0].weight.clone()
    for _ in range(5):
        train(plain, optimizer, 1)
        average = (average + plain[0].weight) / 2
    with optimizer.eval_params():
        torch.testing.assert_close(plain[0].weight, average)


@pytest.mark.parametrize("stack", [to.LBFGS(iterations=7), to.Lookahead(SAM, 2)])
def test_a_run_resumes_exactly(stack):
    model = network()
    optimizer = TorchOptimizer(model, stack)
    train(model, optimizer, 3)
    file, resumed = io.BytesIO(), copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file)
    second = TorchOptimizer(resumed, stack)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert train(model, optimizer, 2) == train(resumed, second, 2)
    assert_same(model, resumed)
    assert second.stack_state.step == 5 * getattr(stack, "iterations", 1)


@pytest.mark.parametrize("stack", [to.LBFGS(), SAM])
def test_an_error_in_the_closure_leaves_the_weights_as_they_were(stack):
    model = network()
    optimizer, calls = TorchOptimizer(model, stack), [1]

    def once():
        calls.pop()
        return closure_of(model, optimizer)()

    with pytest.raises(IndexError):
        optimizer.step(once)
    with pytest.raises(TypeError, match=r"call step\(closure\)"):
        optimizer.step()
    with pytest.raises(to.TreeError, match="needs a closure"):
        optimizer.step_in_backward()
    assert_same(model, network())
    assert optimizer.stack_state.step == 0


def test_lbfgs_refuses_what_it_would_ignore():
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    with pytest.raises(to.HyperparameterError, match=r"groups differ in LBFGS\.lr"):
        train(model, TorchOptimizer(groups, to.LBFGS()), 1)
    with pytest.raises(TypeError, match="needs the loss"):
        TorchOptimizer(model, to.LBFGS()).step(lambda: model(X).sum().backward())


def test_a_scheduler_sets_the_rate_of_a_grafts_magnitude():
    model = network()
    optimizer = TorchOptimizer(model, to.Graft(to.Adam(), to.SGD(lr=0.1)))
    assert optimizer.param_groups[0]["lr"] == 0.1
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    train(model, optimizer, 1)
    moved = (model[0].weight - network()[0].weight).norm()
    torch.testing.assert_close(moved, 0.05 * model[0].weight.grad.norm())


def test_ranks_average_their_losses_as_they_do_their_gradients(tmp_path):
    gloo.launch(Path(__file__).with_name("closure_ranks.py"), tmp_path, 2)
    models = [network() for _ in LOSS_TAKERS]
    for model, stack in zip(models, LOSS_TAKERS, strict=True):
        train(model, TorchOptimizer(model, stack), 2)
    for found in gloo.outcomes(tmp_path, "trained"):
        torch.testing.assert_close(found, [model.state_dict() for model in models])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stack", [to.LBFGS(), SAM])
def test_lightning_runs_the_closure_as_a_plain_loop_does(stack):
    import lightning  # noqa: PLC0415

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return (self.model(batch) - batch.sin()).square().mean()

        def configure_optimizers(self):
            return TorchOptimizer(self, stack)

    task, plain = Task(), network()
    lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(task, iter([X] * 3))
    train(plain, TorchOptimizer(plain, stack), 3)
    assert_same(task.model, plain, 1e-9)
