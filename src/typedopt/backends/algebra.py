"""What a function given to `ops.on_arrays` computes with, whatever library its arrays are of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar, final

import numpy as np

from typedopt.backends.job import Job, Task
from typedopt.backends.libraries import NUMPY, Array, Library
from typedopt.errors import RuleError
from typedopt.graph.program import TRACED, Function

F = TypeVar("F", bound=Callable[..., object])

_ON_STACKS = "typedopt_on_stacks"


class Matrix(Protocol):
    """What the arrays of every library can do. They may have any number of axes."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    def __getitem__(self, index: object, /) -> Self: ...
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
    """The rest of linear algebra. A matrix is the last two axes of an array."""

    def __init__(self, library: Library, dtype: str) -> None:
        self._library, self._dtype = library, dtype

    @staticmethod
    def on_stacks(function: F) -> F:
        """Decorate a function whose arrays and results all have an extra first axis, of leaves.

        Small leaves with equal shapes and equal numbers as arguments then share one call.
        """
        setattr(function, _ON_STACKS, True)
        return function

    def _apply(self, op: str, *args: object) -> Matrix:
        result: Matrix = self._library.apply(op, *args)
        return result

    def reshape(self, x: Matrix, shape: tuple[int, ...]) -> Matrix:
        """Give the elements, in C order, another shape. One length may be -1."""
        return x if x.shape == shape else self._apply("reshape", x, shape)

    def moveaxis(self, x: Matrix, source: int, destination: int) -> Matrix:
        """Move an axis to another place."""
        return self._apply("moveaxis", x, source, destination)

    def transpose(self, x: Matrix) -> Matrix:
        """Swap the last two axes."""
        return self._apply("swapaxes", x, -1, -2)

    def sum(self, x: Matrix, axis: int) -> Matrix:
        """Add up along an axis, which is dropped."""
        return self._apply("sum", x, axis)

    def sum_squares(self, x: Matrix, axis: int) -> Matrix:
        """Add up the squares along an axis, which is dropped."""
        if self._library is not NUMPY:  # Only NumPy's einsum is quicker than a temporary.
            return self.sum(x * x, axis)
        axes = list(range(len(x.shape)))
        return self._apply("einsum", x, axes, x, axes, [a for a in axes if a != axes[axis]])

    def at_least(self, x: Matrix, low: float) -> Matrix:
        """Raise the elements that are below a number to it."""
        return self._apply("clip", x, low, None)

    def argsort(self, x: Matrix) -> Matrix:
        """Return the indices that put the last axis in ascending order."""
        return self._apply("argsort", x)

    def take_along_axis(self, x: Matrix, indices: Matrix, axis: int) -> Matrix:
        """Pick elements along an axis. The indices have as many axes as `x`, and broadcast."""
        return self._apply("take_along_axis", x, indices, axis)

    def identity(self, like: Matrix) -> Matrix:
        """Return one identity matrix with the dtype, the device and the width of a matrix."""
        row = like[(0,) * (len(like.shape) - 1)]
        return self._apply("diag", self._apply("ones_like", row))

    def bfloat16(self, x: Matrix) -> Matrix:
        """Round to bfloat16, for quicker products. NumPy still multiplies in float32."""
        result: Matrix = self._library.cast(x, "bfloat16", x)
        return result

    def orthonormalized(self, x: Matrix) -> Matrix:
        """Return the Q of a QR decomposition."""
        return self._apply("linalg.qr", x)[0]

    def eigenvectors(self, x: Matrix) -> Matrix:
        """Return a symmetric matrix's eigenvectors as columns, by ascending eigenvalue.

        They are all NaN if an element is not finite, where the libraries would raise an error.
        """
        finite = self._apply("where", self._apply("isfinite", x), x, self._apply("zeros_like", x))
        # In float32, LAPACK fails to converge on some matrices of low rank.
        vectors = self._apply("linalg.eigh", self._library.cast(finite, "float64", x))[1]
        result: Matrix = self._library.cast(vectors, self._dtype, x)
        return result + self.sum(self.sum(0 * x, -1), -1)[..., None, None]


class Caller:
    """Calls a function for leaves that are like one task's, and checks its results."""

    def __init__(self, function: Function, job: Job, task: Task) -> None:
        assert task.param is not None
        self.function, self.on_stacks = function, hasattr(function.body, _ON_STACKS)
        self.library, self.dtype = job.layouts[task.param].library, task.variant.dtype
        self.algebra = Algebra(self.library, self.dtype)
        self.shapes = [
            job.layouts[task.places[slot].array if slot else task.param].shape
            for slot in function.results
        ]

    def one(self, like: Array, values: Sequence[Array]) -> list[Array]:
        """Return a leaf's results, given its parameter and the values of the traced arguments."""
        if not self.on_stacks:
            return self._results(like, values, ())
        stacks = [each if type(each) is float else each[None] for each in values]
        return [result[0, ...] for result in self._results(like, stacks, (1,))]

    def many(self, like: Array, columns: Sequence[Sequence[Array]]) -> list[Array]:
        """Return stacks of results, given each argument of some leaves whose numbers are equal."""
        stacks = [
            column[0] if type(column[0]) is float else self.library.apply("stack", column)
            for column in columns
        ]
        return self._results(like, stacks, (len(columns[0]),))

    def _results(self, like: Array, values: Sequence[Array], stack: tuple[int, ...]) -> list[Array]:
        function, library, dtype = self.function, self.library, self.dtype
        traced = (v if type(v) is float else library.cast(v, dtype, like) for v in values)
        arguments = [next(traced) if each is TRACED else each for each in function.arguments]
        with np.errstate(all="ignore"), library.exactly(like):
            results = function.body(self.algebra, *arguments)
        if not isinstance(results, tuple) or len(results) != len(self.shapes):
            raise self._error("must return a tuple of arrays, one for each of `otherwise`")
        fitted = []
        for result, own, slot in zip(results, self.shapes, function.results, strict=True):
            array, found, shape = library.cast(result, dtype, like), result.shape, stack + own
            if found != shape:
                pairs = zip(reversed(found), reversed(shape), strict=False)
                if slot or len(found) > len(shape) or any(a not in (1, b) for a, b in pairs):
                    raise self._error(
                        f"returned an array of shape {tuple(found)} where {shape} belongs"
                    )
                array = library.apply("broadcast_to", array, shape)
            fitted.append(array)
        return fitted

    def _error(self, fault: str) -> RuleError:
        name = getattr(self.function.body, "__name__", "the function given to on_arrays")
        return RuleError(f"{name} {fault}")


def call(
    function: Function, job: Job, task: Task, like: Array, values: Sequence[Array]
) -> list[Array]:
    """Call a function for a leaf, given its parameter and the values of the traced arguments."""
    return Caller(function, job, task).one(like, values)
