"""Torch's operations on lists of tensors, all of which have private names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from typedopt.backends.foreach import rewriting

type Function = Callable[..., Sequence[Tensor]]

# Copy tensors into one vector, in C order; and view a vector as tensors like some others.
flatten: Callable[[Sequence[Tensor]], Tensor] = _flatten_dense_tensors
unflatten: Function = _unflatten_dense_tensors

# Torch's names, where they are not the graph's.
_SPELLINGS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "power": "pow",
    rewriting.ADD_SCALED: "add",
    rewriting.ADD_PRODUCT: "addcmul",
    rewriting.ADD_QUOTIENT: "addcdiv",
}
# With any other, torch would wait for the device, to read such a scalar as a number.
TAKE_A_DEVICE_SCALAR = ("add", "multiply", "divide")


@functools.cache
def function(op: str, *, in_place: bool = False) -> Function | None:
    """Return an operation for lists, if torch has it."""
    name = f"_foreach_{_SPELLINGS.get(op, op)}{'_' if in_place else ''}"
    return cast("Function | None", vars(torch).get(name))


def run(op: str, *args: object, in_place: bool = False, **options: object) -> Sequence[Tensor]:
    """Run an operation that torch has for lists."""
    return cast("Function", function(op, in_place=in_place))(*args, **options)


def reduced(op: str, tensors: Sequence[Tensor], wide: torch.dtype) -> Sequence[Tensor]:
    """Return one of the graph's reductions of each tensor. Lists have norms, but no sums."""
    if op == "max":
        return run("max", tensors)
    if op == "sum_squares":
        norms = run("norm", tensors, 2, dtype=wide)
        return run("multiply", norms, norms)
    above, below = (run("norm", run(s, tensors, 0), 1, dtype=wide) for s in ("maximum", "minimum"))
    return run("subtract", above, below)
