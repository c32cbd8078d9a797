"""What the optimizers that treat a leaf as matrices share."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeGuard, TypeVar

from typedopt import rules
from typedopt.rules import Algebra, Matrix, Optimizer, Role

T = TypeVar("T")

type Shape = tuple[int, ...]
type Layout = Literal["auto", "out_in", "in_out"]
type BatchAxes = int | tuple[tuple[str, int], ...]


class Matrices(NamedTuple):
    """A leaf's shape as that of its matrices: (*batch, inputs before, outputs, inputs after)."""

    batch: Shape
    before: int
    outputs: int
    after: int
    outputs_last: bool

    @property
    def inputs(self) -> int:
        """The number of inputs of each matrix."""
        return self.before * self.after

    @property
    def sides(self) -> tuple[int, int]:
        """The rows and the columns of each matrix."""
        return (self.inputs, self.outputs) if self.outputs_last else (self.outputs, self.inputs)

    def __str__(self) -> str:
        count = f"{math.prod(self.batch)} times " if self.batch else ""
        return f"{count}{self.inputs} in, {self.outputs} out"


def has_matrices(shape: Shape, role: Role) -> bool:
    """Tell whether a leaf has two axes or more beside those of its batch, and any elements."""
    return len(shape) >= role.batch_axes + 2 and 0 not in shape


def matrices_of(shape: Shape, role: Role) -> Matrices:
    """Read a leaf's shape, which may be of its library's own class."""
    return _matrices_of(tuple(shape), role)


@functools.lru_cache(maxsize=1024)
def _matrices_of(shape: Shape, role: Role) -> Matrices:
    batch, rest = shape[: role.batch_axes], shape[role.batch_axes :]
    start = role.output_axis % len(rest)
    stop = start + role.output_axes
    before, outputs, after = map(math.prod, (rest[:start], rest[start:stop], rest[stop:]))
    return Matrices(batch, before, outputs, after, stop >= len(rest))


def as_matrices(algebra: Algebra, leaves: Matrix, role: Role) -> Matrix:
    """Turn a stack of leaves into a stack of all their matrices."""
    each = matrices_of(leaves.shape[1:], role)
    count = leaves.shape[0] * math.prod(each.batch)
    if each.before > 1 and not each.outputs_last:
        parts = algebra.reshape(leaves, (count, each.before, each.outputs, each.after))
        leaves = algebra.moveaxis(parts, 2, 1)
    return algebra.reshape(leaves, (count, *each.sides))


def as_leaves(algebra: Algebra, matrices: Matrix, shape: Shape, role: Role) -> Matrix:
    """Undo `as_matrices`, given the shape of the stack of leaves."""
    each = matrices_of(shape[1:], role)
    if each.before > 1 and not each.outputs_last:
        parts = algebra.reshape(matrices, (-1, each.outputs, each.before, each.after))
        matrices = algebra.moveaxis(parts, 1, 2)
    return algebra.reshape(matrices, shape)


def laid_out(role: Role, name: str, shape: Shape, layout: Layout, batch: BatchAxes) -> Role:
    """Return a role with the axes that the options `layout` and `batch_axes` insist on."""
    if layout != "auto":
        role = Role(role.kind, 0, 0 if layout == "out_in" else -1)
    if isinstance(batch, int):
        return role._replace(batch_axes=batch) if len(shape) >= batch + 2 else role
    return role._replace(batch_axes=for_name(batch, name, role.batch_axes))


def for_name(pairs: Iterable[tuple[str, T]], name: str, default: T) -> T:
    """Return the value of the first pattern that is found in a name."""
    return next((value for pattern, value in pairs if re.search(pattern, name)), default)


def by_pattern(
    label: str, value: Any, is_valid: Callable[[Any], bool], example: str
) -> tuple[tuple[str, Any], ...]:
    """Return a mapping from patterns as pairs, which hash and which a config can hold."""
    try:
        pairs = tuple((pattern, frozen(each)) for pattern, each in dict(value).items())
    except (TypeError, ValueError):
        pairs = (("", None),)
    if not all(is_valid(each) for _, each in pairs):
        raise rules.HyperparameterError(f"{label} must be like {example}, but is {value!r}")
    rules.patterns(label, [pattern for pattern, _ in pairs])
    return pairs


def frozen(value: Any) -> Any:
    """Return a value with tuples for all its lists."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(frozen, value)) if is_list else value


def batch_axes(value: int | Mapping[str, int] | Iterable[tuple[str, int]]) -> BatchAxes:
    """Check the option of this name."""

    def is_count(each: object) -> TypeGuard[int]:
        return type(each) is int and each >= 0

    example = "1 or {'experts': 1}"
    return value if is_count(value) else by_pattern("batch_axes", value, is_count, example)


def require_positive_integer(optimizer: Optimizer, field: str) -> None:
    """Check a field that shapes the state or the rule, and so is no run-time number."""
    value = getattr(optimizer, field)
    if type(value) is not int or value < 1:
        name = f"{type(optimizer).__name__}.{field}"
        raise rules.HyperparameterError(
            f"{name} must be an integer of at least 1, but is {value!r}"
        )
