"""What schedules are made of: the way from one value to another, exact at both ends."""

from __future__ import annotations

import math
from typing import Annotated, Literal, TypeVar

from typedopt import ops
from typedopt.rules import Interval, Tensor

T = TypeVar("T", Tensor, float)

type Amount = Annotated[float, Interval(0)]
type Factor = Annotated[float, Interval(0, 1)]
type Shape = Literal["linear", "cosine", "sqrt"]


def progress(step: T, steps: T | float) -> T:
    """Return how much of a phase has passed, from 0 to 1. An empty one is over at once."""
    length = ops.where(steps > 0, steps, 1.0)
    return ops.where(step >= steps, 1.0, ops.maximum(step, 0.0) / length)


def mix(a: T | float, b: T | float, share: T) -> T:
    """Return the point that is `a` if `share` is 0, and `b` if it is 1."""
    return ops.where(share >= 1, b, a + (b - a) * share)


def ramp(start: T | float, end: T | float, step: T, steps: T | float, shape: Shape = "linear") -> T:
    """Go from `start` at step 0 to `end` at `steps`, and stay there."""
    done = progress(step, steps)
    if shape == "cosine":
        return mix(end, start, (1 + ops.cos(math.pi * done)) / 2)
    return mix(start, end, ops.sqrt(done) if shape == "sqrt" else done)
