"""Optimizers with the interface of `torch.optim`."""

import dataclasses
import importlib
import importlib.util
import shutil
from collections.abc import Callable

import torch

from benchmarks.harness import Contender, Run
from benchmarks.workloads import Problem

Factory = Callable[..., torch.optim.Optimizer]

# The time to compile grows with the number of leaves.
_MOST_COMPILED_LEAVES = 200


def parameters(problem: Problem) -> list[torch.Tensor]:
    """Return copies of the parameters in PyTorch's own memory, with the shared gradients."""
    params = [torch.tensor(leaf, requires_grad=True) for leaf in problem.params.values()]
    for param, grad in zip(params, problem.grads.values(), strict=True):
        param.grad = torch.from_numpy(grad)
    return params


def eager(factory: Factory, **hyper: object) -> Contender:
    """Step `factory(params, **hyper)`."""

    def start(problem: Problem) -> Run:
        params = parameters(problem)
        return Run(factory(params, **hyper).step, lambda: [param.detach() for param in params])

    return start


def compiled(factory: Factory, **hyper: object) -> Contender:
    """Step under `torch.compile`, which needs a C++ compiler."""

    def start(problem: Problem) -> Run | None:
        if len(problem.params) > _MOST_COMPILED_LEAVES or not shutil.which("c++"):
            return None
        torch.compiler.reset()  # After a few recompilations it would fall back to eager mode.
        run = eager(factory, **hyper)(problem)
        return dataclasses.replace(run, step=torch.compile(run.step))

    return start


def deepspeed_adamw(**hyper: object) -> Contender:
    """Step DeepSpeed's CPUAdam, if it is installed."""

    def start(problem: Problem) -> Run | None:
        if not importlib.util.find_spec("deepspeed"):
            return None
        factory = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        return eager(factory, adamw_mode=True, **hyper)(problem)

    return start


def clipped_and_averaged(
    factory: Factory, max_norm: float, decay: float, **hyper: object
) -> Contender:
    """Clip by the global norm, step, and update a moving average, with the foreach kernels."""

    def start(problem: Problem) -> Run:
        params = parameters(problem)
        values = [param.detach() for param in params]
        average = [value.clone() for value in values]
        optimizer = factory(params, **hyper)
        update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)

        def reload() -> None:  # Clipping overwrites the gradients, so they cannot be shared.
            for param, grad in zip(params, problem.grads.values(), strict=True):
                param.grad = torch.tensor(grad)

        def step() -> None:
            torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=True)
            optimizer.step()
            update_average(average, values, None)

        return Run(step, lambda: values + average, reload=reload)

    return start
