"""`TorchOptimizer.step` beside torch's fused AdamW, alone and inside a training step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch

import typedopt as to
from benchmarks.contenders import pytorch
from benchmarks.harness import Contender, Options, Race, Run
from benchmarks.suites import stack
from benchmarks.table import Table
from benchmarks.workloads import ADAMW, Problem, targets
from typedopt.adapters.torch import TorchOptimizer

OURS = functools.partial(TorchOptimizer, optimizer=to.AdamW(**ADAMW))
FUSED = functools.partial(torch.optim.AdamW, fused=True, **ADAMW)
TARGETS = targets(2.5, 2, 6, 1.1, 1)
BATCH = 32

Loop = Callable[[torch.optim.Optimizer, list[torch.Tensor]], Callable[[], object]]


def _scheduled(optimizer: torch.optim.Optimizer, _: list[torch.Tensor]) -> Callable[[], object]:
    """Write a new rate and beta before each step, as OneCycleLR does, but without its own time."""
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # Any scheduler wraps `step`.
    [group] = optimizer.param_groups

    def step() -> None:
        group["lr"] = 3e-2 - group["lr"]
        group["betas"] = (1.75 - group["betas"][0], *group["betas"][1:])
        optimizer.step()

    return step


def _moving(optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> Callable[[], object]:
    """Give every gradient a new tensor, as `backward` does. Both sides pay for making them."""
    grads = [param.grad for param in params]

    def step() -> None:
        for param, grad in zip(params, torch._foreach_mul(grads, 1.0), strict=True):
            param.grad = grad
        optimizer.step()

    return step


def _training(optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> Callable[[], object]:
    """Multiply a batch by each matrix, add up a loss, and take a scheduled step."""
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(BATCH, len(p), generator=generator) for p in params if p.ndim == 2]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000, ADAMW["lr"] / 2)

    def step() -> None:
        optimizer.zero_grad()
        inputs = iter(batches)
        outputs = [next(inputs) @ param if param.ndim == 2 else param for param in params]
        torch.stack([(each - 1).square().mean() for each in outputs]).sum().backward()
        optimizer.step()
        scheduler.step()

    return step


def _looping(factory: pytorch.Factory, loop: Loop) -> Contender:
    def start(problem: Problem) -> Run:
        params = pytorch.parameters(problem)
        return Run(loop(factory(params), params), lambda: [param.detach() for param in params])

    return start


def _stacked(problem: Problem) -> Run:
    params = pytorch.parameters(problem)
    optimizer = TorchOptimizer(params, stack.STACK)

    def result() -> list[torch.Tensor]:
        with optimizer.eval_params():
            average = [param.detach().clone() for param in params]
        return [param.detach() for param in params] + average

    return Run(optimizer.step, result)


def tables(options: Options) -> Iterator[Table]:
    """Yield the tables of the step alone, and then that of a whole training step."""
    plain = Race(
        "AdamW, `TorchOptimizer.step`",
        pytorch.eager(OURS),
        {"torch fused": pytorch.eager(FUSED)},
        targets=TARGETS,
    )
    yield plain.table(options)
    yield Race(
        "Clip + AdamW + moving average, `TorchOptimizer.step`",
        _stacked,
        {"torch foreach + fused": stack.TORCH},
        targets=targets(5, 4, 10, 2, 1.6),
    ).table(options)
    for title, loop, goals in [
        ("a new rate and beta at each step", _scheduled, TARGETS),
        ("new gradient tensors at each step, and the time to fill them", _moving, None),
        ("a whole training step, with forward, backward and a scheduler", _training, None),
    ]:
        yield dataclasses.replace(
            plain,
            title=f"AdamW, {title}",
            ours=_looping(OURS, loop),
            peers={"torch fused": _looping(FUSED, loop)},
            targets=goals or dict.fromkeys(TARGETS, 1.0),
        ).table(options, TARGETS)
