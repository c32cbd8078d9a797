"""AdamW in 16 bits, on torch tensors, beside torch's ways to the same accuracy."""

import functools
from collections.abc import Iterator

import torch

import typedopt as to
from benchmarks.contenders import pytorch
from benchmarks.harness import Options, Race, Run
from benchmarks.table import Table
from benchmarks.workloads import ADAMW, LARGE, Problem

ADAMW_FUSED = functools.partial(torch.optim.AdamW, fused=True, **ADAMW)


def _copies(arrays: dict, dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.tensor(leaf).to(dtype) for leaf in arrays.values()]


def _run(step: object, problem: Problem, params: list, grads: list) -> Run:
    def reload() -> None:
        for grad, values in zip(grads, problem.grads.values(), strict=True):
            grad.copy_(torch.from_numpy(values))

    return Run(step, lambda: (param.float() for param in params), reload=reload)


def _ours(optimizer: to.Optimizer, dtype: torch.dtype, problem: Problem) -> Run:
    params, grads = _copies(problem.params, dtype), _copies(problem.grads, dtype)
    state = optimizer.init(params)
    step = functools.partial(optimizer.update_inplace, to.Grad(grads), state, params)
    return _run(step, problem, params, grads)


def _master_weights(dtype: torch.dtype, problem: Problem) -> Run:
    """Copy the gradients up, step float32 weights, and copy those down, allocating nothing."""
    params, grads = _copies(problem.params, dtype), _copies(problem.grads, dtype)
    masters, wide_grads = [param.float() for param in params], [grad.float() for grad in grads]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = ADAMW_FUSED(masters)

    def step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return _run(step, problem, params, grads)


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for each way to save bytes."""
    plain, halved = to.AdamW(**ADAMW), to.HalfPrecisionState(to.AdamW(**ADAMW))
    yield Race(
        "float32 parameters, `HalfPrecisionState(AdamW)`",
        functools.partial(_ours, halved, torch.float32),
        {"torch fused": pytorch.eager(ADAMW_FUSED)},
        targets=dict.fromkeys(LARGE, 1.25),
        tolerance=0.02,  # The noise of rounding the moments.
    ).table(options, LARGE)
    for dtype, optimizer, name, target in [
        (torch.bfloat16, plain, "bfloat16 parameters, `AdamW`", 2),
        (torch.float16, plain, "float16 parameters, `AdamW`", None),
        (torch.bfloat16, halved, "bfloat16 parameters, `HalfPrecisionState(AdamW)`", None),
    ]:
        yield Race(
            name,
            functools.partial(_ours, optimizer, dtype),
            {"torch with master weights": functools.partial(_master_weights, dtype)},
            targets=dict.fromkeys(LARGE, target) if target else {},
            tolerance=0.02,
        ).table(options, LARGE)
