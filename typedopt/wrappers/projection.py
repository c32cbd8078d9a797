"""Projection onto a box or a ball after each update."""

from __future__ import annotations

import math
from typing import Annotated, Generic, final

import attrs
import numpy as np

from typedopt import ops, rules
from typedopt.rules import O, Optimizer, P, Step, Tensor
from typedopt.wrappers import leaf_values as leaves
from typedopt.wrappers.leaf_values import Given, LeafValues

type _Bound = Annotated[rules.Hyper, rules.Interval(finite=False)]


@attrs.frozen(eq=False)
class ProjectToBoxState(rules.WrapperState[P, "ProjectToBox[O]", O], Generic[P, O]):
    """The bounds that are arrays, with None for the other leaves. They never change."""

    low: P
    high: P


@final
@attrs.frozen(init=False)
class ProjectToBox(Optimizer, Generic[O]):
    """Clips each element of the parameters to the interval from `low` to `high`, after an update.

    A bound is a number, a schedule, an array that broadcasts to every leaf, or a mapping from
    patterns to numbers and arrays, such as `low={"scale$": 0}`.

    Attributes:
        leaf_lows: Where a `low` that is an array or a mapping is kept. It leaves `low` at -inf.
        leaf_highs: The same for `high`.
    """

    inner: O
    low: _Bound = -math.inf
    high: _Bound = math.inf
    leaf_lows: LeafValues = attrs.field(default=(), metadata=rules.BY_PATTERN)
    leaf_highs: LeafValues = attrs.field(default=(), metadata=rules.BY_PATTERN)

    def __init__(
        self,
        inner: O,
        low: rules.Hyper | Given = -math.inf,
        high: rules.Hyper | Given = math.inf,
        *,
        leaf_lows: Given | LeafValues = (),
        leaf_highs: Given | LeafValues = (),
    ) -> None:
        low, leaf_lows = _sorted_out("low", low, leaf_lows, -math.inf)
        high, leaf_highs = _sorted_out("high", high, leaf_highs, math.inf)
        self.__attrs_init__(inner, low, high, leaf_lows, leaf_highs)

    def validate(self) -> None:
        if isinstance(self.low, float) and isinstance(self.high, float):
            _require_room(self.low, self.high, "")

    def init(self, params: P) -> ProjectToBoxState[P, O]:
        lows = leaves.slots_for(self.leaf_lows, params, -math.inf)
        highs = leaves.slots_for(self.leaf_highs, params, math.inf)
        for name in rules.shapes_in(params) if self.leaf_lows or self.leaf_highs else ():
            low = leaves.array_of(self.leaf_lows, name, _constant(self.low, -math.inf))
            high = leaves.array_of(self.leaf_highs, name, _constant(self.high, math.inf))
            _require_room(low, high, f" for {name!r}")
        return ProjectToBoxState(self.inner.init(params), lows, highs)

    def rule(
        self, grad: Tensor, state: ProjectToBoxState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[ProjectToBoxState[Tensor, O], Tensor]:
        low, high = step.values(self.low, self.high)
        low = ops.maximum(low, leaves.traced(self.leaf_lows, state.low, low, step))
        high = ops.minimum(high, leaves.traced(self.leaf_highs, state.high, high, step))
        inner, new = step.update(self.inner, grad, state.wrapped, param)
        # Choices, so that an outer wrapper still gets the exact move of the other elements.
        inside = ops.where(new < low, low, ops.where(new > high, high, new))
        return ProjectToBoxState(step.edited(inner, inside - new), state.low, state.high), inside


def _sorted_out(
    name: str, bound: rules.Hyper | Given, by_leaf: object, default: float
) -> tuple[rules.Hyper, LeafValues]:
    """Return the bound for all leaves, and those for some."""
    if isinstance(bound, int | float) or getattr(bound, "shape", None) == () or callable(bound):
        return bound, leaves.leaf_values(f"ProjectToBox.leaf_{name}s", by_leaf, default)  # type: ignore[return-value]
    return default, leaves.leaf_values(f"ProjectToBox.{name}", bound, default)


def _constant(bound: rules.Hyper, default: float) -> float:
    return bound if isinstance(bound, float) else default


def _require_room(low: float | np.ndarray, high: float | np.ndarray, where: str) -> None:
    if np.any((low > high) | (low == math.inf) | (high == -math.inf)):
        raise rules.HyperparameterError(
            f"ProjectToBox has no point from low to high{where}: they are {low} and {high}"
        )


@attrs.frozen(eq=False)
class ProjectToBallState(rules.WrapperState[P, "ProjectToBall[O]", O], Generic[P, O]):
    """The center where that is an array, with None for the other leaves. It never changes."""

    center: P


def _center(given: Given | LeafValues) -> LeafValues:
    return leaves.leaf_values("ProjectToBall.center", given, 0.0)


@final
@attrs.frozen
class ProjectToBall(Optimizer, Generic[O]):
    """Moves the parameters to the nearest point within `radius` of a center, after an update.

        θ ← c + (θ − c)·min(1, radius/‖θ − c‖)

    Attributes:
        center: c, which is 0 unless given: a number, an array that broadcasts to every leaf, or a
            mapping from patterns to those.
        per_leaf: Give each leaf a ball of its own. Otherwise the norm is over all the leaves that
            have a gradient.
    """

    inner: O
    radius: rules.Positive = 1.0
    center: LeafValues = attrs.field(
        default=(), kw_only=True, converter=_center, metadata=rules.BY_PATTERN
    )
    per_leaf: bool = attrs.field(default=False, kw_only=True)

    def init(self, params: P) -> ProjectToBallState[P, O]:
        return ProjectToBallState(self.inner.init(params), leaves.slots_for(self.center, params, 0))

    def rule(
        self, grad: Tensor, state: ProjectToBallState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[ProjectToBallState[Tensor, O], Tensor]:
        radius, zero = step.values(self.radius, 0.0)
        center = leaves.traced(self.center, state.center, zero, step)
        inner, new = step.update(self.inner, grad, state.wrapped, param)
        distance = (ops.norm if self.per_leaf else ops.global_norm)(new - center)
        on_surface = center + radius / ops.maximum(distance, radius) * (new - center)
        inside = ops.where(distance > radius, on_surface, new)
        return ProjectToBallState(step.edited(inner, inside - new), state.center), inside
