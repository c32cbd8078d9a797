"""What a function given to `ops.on_arrays` computes with, whatever library its arrays are of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self, final

import numpy as np

from typedopt.backends.job import Job, Task
from typedopt.backends.libraries import Array, Library
from typedopt.errors import RuleError
from typedopt.graph.program import TRACED, Function


class Matrix(Protocol):
    """What the arrays of every library can do. They may have any number of axes."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    def __add__(self, other: Self | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...
    def __pow__(self, other: float, /) -> Self: ...
    def __matmul__(self, other: Self, /) -> Self: ...
    def __neg__(self) -> Self: ...


@final
class Algebra:
    """The rest of linear algebra, under NumPy's names."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def _apply(self, op: str, *args: object) -> Matrix:
        result: Matrix = self._library.apply(op, *args)
        return result

    def reshape(self, x: Matrix, shape: tuple[int, ...]) -> Matrix:
        """Give the elements, in C order, another shape. One length may be -1."""
        return self._apply("reshape", x, shape)

    def moveaxis(self, x: Matrix, source: int, destination: int) -> Matrix:
        """Move an axis to another place."""
        return self._apply("moveaxis", x, source, destination)

    def transpose(self, x: Matrix) -> Matrix:
        """Swap the last two axes."""
        return self._apply("swapaxes", x, -1, -2)

    def sum(self, x: Matrix, axis: int) -> Matrix:
        """Add up along an axis, which is dropped."""
        return self._apply("sum", x, axis)


def call(
    function: Function, job: Job, task: Task, like: Array, values: Sequence[Array]
) -> list[Array]:
    """Call a function for a leaf, given its parameter and the values of the traced arguments."""
    assert task.param is not None
    library, dtype = job.layouts[task.param].library, task.variant.dtype
    shapes = [
        job.layouts[task.places[slot].array if slot else task.param].shape
        for slot in function.results
    ]
    traced = (each if type(each) is float else library.cast(each, dtype, like) for each in values)
    arguments = [next(traced) if each is TRACED else each for each in function.arguments]
    with np.errstate(all="ignore"):
        results = function.body(Algebra(library), *arguments)
    name = getattr(function.body, "__name__", "the function given to on_arrays")
    if not isinstance(results, tuple) or len(results) != len(shapes):
        raise RuleError(f"{name} must return a tuple of arrays, one for each of `otherwise`")
    fitted = []
    for result, shape, slot in zip(results, shapes, function.results, strict=True):
        found = tuple(result.shape)
        pairs = zip(reversed(found), reversed(shape), strict=False)
        broadcasts = not slot and len(found) <= len(shape) and all(a in (1, b) for a, b in pairs)
        if found != shape and not broadcasts:
            raise RuleError(f"{name} returned an array of shape {found} where {shape} belongs")
        array = library.cast(result, dtype, like)
        fitted.append(array if found == shape else library.apply("broadcast_to", array, shape))
    return fitted
