"""What the libraries that trace and compile whole functions have in common."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from typedopt.arrays import library_of, library_of_type
from typedopt.arrays.functions import Array, SymbolicFunctions
from typedopt.arrays.protocol import Header, Layout, Library
from typedopt.graph.storage import STORAGE, real_part

F = TypeVar("F", bound=Callable[..., object])


def is_symbolic(value: object) -> bool:
    """Tell whether a value is an array whose elements are not known yet."""
    library = library_of(value)
    return isinstance(library, Symbolic) and library.is_symbolic(value)


def tracing(values: Iterable[object]) -> Symbolic | None:
    """Return the library that is tracing some of the values, if any is."""
    listed = list(values)
    for library in map(library_of_type, set(map(type, listed))):
        if isinstance(library, Symbolic) and any(map(library.is_symbolic, listed)):
            return library
    return None


def known(value: object) -> object:
    """Return an array of a tracing library as NumPy's if it can be read, and all else as it is."""
    library = library_of(value)
    readable = isinstance(library, Symbolic) and not library.is_symbolic(value)
    return library.to_numpy(value) if library and readable else value


class Symbolic(Library):
    """Immutable arrays with no address, which may stand for values that come later.

    An array and its tracer have one layout, so a plan serves both and holds on to neither.
    """

    xp: SymbolicFunctions
    mutable = False

    @abc.abstractmethod
    def is_symbolic(self, array: Array) -> bool:
        """Tell whether an array's elements are not known yet."""

    @abc.abstractmethod
    def compiled(self, function: F) -> F:
        """Return a function of trees of arrays in the form in which the library best runs it."""

    def compiled_step(self, function: F, places: Sequence[int]) -> F:
        """Compile a function of a tuple, whose results take the place of the arrays at `places`."""
        return self.compiled(function)

    def indices(self, length: int) -> Sequence[Array] | None:
        """Return the indices of so many leaves of a kind, if those are best traced only once."""
        return None

    def once(self, function: F) -> F:
        """Return a function that is traced once for all arguments of the same types."""
        return function

    @abc.abstractmethod
    def shortened(self, array: Array, exponent: int, fraction: int) -> Array:
        """Round normal float32 values to fewer bits, in a way that no compiler will skip."""

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - A library lives as long as the process.
    def layout(self, shape: tuple[int, ...], dtype: str, itemsize: int) -> Layout:
        """Return the layout of any array of this shape and dtype."""
        strides = (0,) * len(shape)
        return Layout(
            self, self.types[0], shape, strides, dtype, itemsize, False, "a device", False
        )

    def keeps_scalars(self, layout: Layout) -> bool:
        return True

    def address(self, array: Array) -> int:
        return 0

    def header(self, layout: Layout) -> Header | None:
        return None

    def allocator(self, layout: Layout) -> Callable[[], Array]:
        return lambda: self.full(None, layout.shape, layout.dtype, 0)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def number(self, scalar: Array) -> Array:
        return scalar

    def rounded(self, array: Array, dtype: str) -> Array:
        # XLA may drop a conversion to 16 bits and back, which would leave every residual zero.
        array = self.cast(array, "float32", array)
        normal = self.shortened(array, STORAGE[dtype].exponent, STORAGE[dtype].fraction)
        if dtype == "bfloat16":
            return normal
        subnormal = self.xp.round(array * 2.0**24) * 2.0**-24
        return self.apply("where", abs(array) < 2.0**-14, subnormal, normal)

    def norm(self, arrays: Sequence[Array]) -> Array:
        """Return the Euclidean norm of some arrays together, which may also be the host's."""

        def of_all(arrays: Sequence[Array]) -> Array:
            wide = [self.cast(self.as_real(each), "float64", each) for each in arrays]
            return self.in_range(self._norm(wide), wide)

        ours = [
            a if library_of(a) is self else self.from_numpy(np.asarray(a), None) for a in arrays
        ]
        return self.compiled(of_all)(ours)

    def _norm(self, arrays: Iterable[Array]) -> Array:
        return self.apply("sqrt", sum(self.xp.sum(self.apply("multiply", a, a)) for a in arrays))

    def in_range(self, norm: Array, arrays: Sequence[Array]) -> Array:
        """Return the arrays' norm, taken again at another scale if float32 lost its square."""
        if self.describe(norm).dtype == "float64":
            return norm

        def again() -> list[Array]:
            scale = self.apply("where", norm < 1, 2.0**90, 2.0**-90)
            return [self._norm(each * scale for each in arrays) / scale]

        is_lost = (norm < 2.0**-40) | (norm > 2.0**63)
        found = self.branch(is_lost, again)
        return self.apply("where", is_lost, found[0], norm) if found else norm

    def as_real(self, array: Array) -> Array:
        if real_part(dtype := self.describe(array).dtype) == dtype:
            return array
        return self.xp.stack([self.xp.real(array), self.xp.imag(array)], -1)

    def result(self, value: Array, like: Array) -> Array:
        layout = self.describe(like)
        real = layout.as_real()
        value = self.xp.broadcast_to(self.copy(value, real.dtype), real.shape)
        return value if real is layout else self.xp.complex(value[..., 0], value[..., 1])

    def assign(self, array: Array, value: Array) -> NoReturn:
        raise TypeError(f"a {self.name} cannot be overwritten")

    def add_rows(self, array: Array, indices: Array, values: Array) -> Array:
        layout = self.describe(array)
        values = self.cast(values, layout.dtype, array)
        if self.is_symbolic(indices):  # No error can be raised, and a dropped row would be silent.
            outside = self.xp.any((indices < 0) | (indices >= layout.shape[0]))
            nan, zero = (self.cast(each, layout.dtype, array) for each in (math.nan, 0.0))
            array = array + self.apply("where", outside, nan, zero)
            indices = self.xp.clip(indices, 0, layout.shape[0] - 1)
        return self.xp.add_at(array, indices, values)
