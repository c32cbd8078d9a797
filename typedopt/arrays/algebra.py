"""What a function given to `ops.on_arrays` computes with, whatever library its arrays are of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar, cast, final

import attrs
import numpy as np

from typedopt.arrays import NUMPY, Array, Library

F = TypeVar("F", bound=Callable[..., object])

ON_STACKS, PORTABLE = "typedopt_on_stacks", "typedopt_portable"

# A symmetric product is made in bands of rows. Narrower or more ones cost more than they save.
_NARROWEST_BAND, _MOST_BANDS = 128, 6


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
        self._library, self._xp, self._dtype = library, library.xp, dtype

    @staticmethod
    def on_stacks(function: F) -> F:
        """Decorate a function whose arrays and results all have an extra first axis, of leaves.

        Small leaves with equal shapes and equal numbers as arguments then share one call.
        """
        setattr(function, ON_STACKS, True)
        return function

    @staticmethod
    def portable(function: F) -> F:
        """Decorate a function as `on_stacks` does, if it uses nothing but `Algebra` and `Matrix`.

        It must have no effects either. On a CPU it may then be called only once, on stand-ins,
        and its sums and products be replayed by compiled code.
        """
        setattr(function, PORTABLE, True)
        return Algebra.on_stacks(function)

    def reshape(self, x: Matrix, shape: tuple[int, ...]) -> Matrix:
        """Give the elements, in C order, another shape. One length may be -1."""
        return x if tuple(x.shape) == shape else self._xp.reshape(x, shape)

    def moveaxis(self, x: Matrix, source: int, destination: int) -> Matrix:
        """Move an axis to another place."""
        return self._xp.moveaxis(x, source, destination)

    def transpose(self, x: Matrix) -> Matrix:
        """Swap the last two axes."""
        return self._xp.swapaxes(x, -1, -2)

    def concatenate(self, arrays: Sequence[Matrix], axis: int) -> Matrix:
        """Join arrays along an axis."""
        xp: Array = self._xp
        return cast("Matrix", xp.concatenate(arrays, axis))

    def symmetric_product(self, a: Matrix, b: Matrix) -> Matrix:
        """Return `a @ b`, given that it is symmetric. A CPU leaves out most of the lower half."""
        size, depth = a.shape[-2:]
        if size < 2 * _NARROWEST_BAND or depth < 2 * _NARROWEST_BAND:
            return a @ b
        layout = self._library.describe(a)
        bands = min(size // (_NARROWEST_BAND * 4 // min(layout.itemsize, 4)), _MOST_BANDS)
        if bands < 2 or layout.device != "cpu" or not layout.raw:
            return a @ b
        xp: Array = self._xp
        empty = self._library.describe(a[..., :0, :] @ b)  # NumPy's product of bfloat16 is wider.
        shape = (*a.shape[:-1], size)
        product = self._library.allocator(attrs.evolve(empty, shape=shape).new(range(len(shape))))()
        width = 16 * -(-size // (16 * bands))
        for start in range(0, size, width):
            band, below = slice(start, start + width), slice(start + width, None)
            xp.matmul(a[..., band, :], b[..., start:], out=product[..., band, start:])
            product[..., below, band] = self.transpose(product[..., band, below])
        return cast("Matrix", product)

    def norms(self, x: Matrix) -> Matrix:
        """Return each matrix's Euclidean norm, with two axes of length 1. No square overflows."""
        wide = self._library.cast(x, "float64", x)
        norms = self.sum(self.sum_squares(wide, -1), -1)[..., None, None] ** 0.5
        return cast("Matrix", self._library.cast(norms, self._dtype, x))

    def sum(self, x: Matrix, axis: int) -> Matrix:
        """Add up along an axis, which is dropped."""
        return self._xp.sum(x, axis)

    def sum_squares(self, x: Matrix, axis: int) -> Matrix:
        """Add up the squares along an axis, which is dropped."""
        if self._library is not NUMPY:  # Only NumPy's einsum is quicker than a temporary.
            return self.sum(x * x, axis)
        axes = list(range(len(x.shape)))
        kept = [each for each in axes if each != axes[axis]]
        array: Array = x
        return cast("Matrix", np.einsum(array, axes, array, axes, kept))

    def at_least(self, x: Matrix, low: float) -> Matrix:
        """Raise the elements that are below a number to it."""
        return self._xp.clip(x, low, None)

    def argsort(self, x: Matrix) -> Matrix:
        """Return the indices that put the last axis in ascending order."""
        return self._xp.argsort(x)

    def take_along_axis(self, x: Matrix, indices: Matrix, axis: int) -> Matrix:
        """Pick elements along an axis. The indices have as many axes as `x`, and broadcast."""
        return self._xp.take_along_axis(x, indices, axis)

    def identity(self, like: Matrix) -> Matrix:
        """Return one identity matrix with the dtype, the device and the width of a matrix."""
        row = like[(0,) * (len(like.shape) - 1)]
        return self._xp.diag(self._xp.ones_like(row))

    def bfloat16(self, x: Matrix) -> Matrix:
        """Round to bfloat16, for quicker products. NumPy and CuPy multiply in float32."""
        library = self._library
        narrow = library.cast(x, "bfloat16", x)
        result: Matrix = (
            narrow if library.multiplies_bfloat16 else library.cast(narrow, "float32", x)
        )
        return result

    def orthonormalized(self, x: Matrix) -> Matrix:
        """Return the Q of a QR decomposition."""
        return self._xp.qr(x)[0]

    def eigenvectors(self, x: Matrix) -> Matrix:
        """Return a symmetric matrix's eigenvectors as columns, by ascending eigenvalue.

        They are all NaN if an element is not finite, where the libraries would raise an error.
        """
        finite = self._xp.where(self._xp.isfinite(x), x, self._xp.zeros_like(x))
        # In float32, LAPACK fails to converge on some matrices of low rank.
        vectors = self._xp.eigh(self._library.cast(finite, "float64", x))[1]
        result: Matrix = self._library.cast(vectors, self._dtype, x)
        return result + self.sum(self.sum(0 * x, -1), -1)[..., None, None]
