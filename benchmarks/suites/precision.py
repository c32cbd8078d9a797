"""AdamW in 16 and 8 bits, on torch tensors, beside torch's ways to the same accuracy."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator

import torch

import typedopt as to
from benchmarks.contenders import pytorch
from benchmarks.harness import Contender, Options, Race, Run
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


def _in_8_bits(module: str) -> Contender:
    """Step another library's 8-bit AdamW."""
    return pytorch.eager(importlib.import_module(f"{module}.optim").AdamW8bit, **ADAMW)


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for each way to save bytes."""
    plain = to.AdamW(**ADAMW)
    halved, quantized = to.HalfPrecisionState(plain), to.Quantized(plain)
    for dtype, optimizer, name, target in [
        (torch.float32, halved, "HalfPrecisionState(AdamW)", 1.2),
        (torch.float32, quantized, "Quantized(AdamW)", 1.25),
        (torch.bfloat16, plain, "AdamW", 1.6),
        (torch.float16, plain, "AdamW", None),
        (torch.bfloat16, halved, "HalfPrecisionState(AdamW)", None),
        (torch.bfloat16, quantized, "Quantized(AdamW)", None),
        (
            torch.bfloat16,
            to.StochasticRounding(quantized),
            "StochasticRounding(Quantized(AdamW))",
            None,
        ),
    ]:
        peers = {"torch with master weights": functools.partial(_master_weights, dtype)}
        # Rounding at random adds noise. With no residual, that is as large as a few steps' move.
        is_noisy = isinstance(optimizer, to.StochasticRounding)
        yield Race(
            f"{str(dtype).removeprefix('torch.')} parameters, `{name}`",
            functools.partial(_ours, optimizer, dtype),
            {"torch fused": pytorch.eager(ADAMW_FUSED)} if dtype is torch.float32 else peers,
            targets=dict.fromkeys(LARGE, target) if target else {},
            tolerance=0.3 if is_noisy else 0.06 if optimizer is quantized else 0.02,
        ).table(options, LARGE)
    if installed := [*filter(importlib.util.find_spec, ("bitsandbytes", "torchao"))]:
        yield Race(
            "`Quantized(AdamW)` beside other 8-bit steps",
            functools.partial(_ours, quantized, torch.float32),
            {name: _in_8_bits(name) for name in installed},
            targets=dict.fromkeys(LARGE, 20),
            tolerance=0.15,
        ).table(options, ["5M"])
