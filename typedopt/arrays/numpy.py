"""NumPy arrays, and plain numbers, which a step treats as NumPy arrays with no axes."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from typedopt.arrays.functions import Array, Namespace
from typedopt.arrays.protocol import Header, Layout, Library

_LINE = 64  # The bytes in a cache line. NumPy aligns to only 16.
_WORTH_ALIGNING = 2**17
_HEADER = operator.attrgetter("shape", "strides", "dtype", "flags.writeable")


def _address(array: Array) -> int:
    """Read the first field of NumPy's public C struct. `array.ctypes` takes a microsecond."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _aligned(layout: Layout, dtype: np.dtype[np.generic]) -> Array:
    block = np.empty(layout.span[1] + _LINE, np.uint8)
    return np.ndarray(layout.shape, dtype, block, -_address(block) % _LINE, layout.strides)


@functools.cache
def _name(dtype: np.dtype[np.generic]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


@functools.lru_cache(maxsize=4096)  # Like leaves then share what a layout works out.
def _layout(
    kind: type,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[np.generic],
    writable: bool,
    *,
    masked: bool,
) -> Layout:
    name = "masked " * masked + _name(dtype)
    return Layout(NUMPY, kind, shape, strides, name, dtype.itemsize, writable)


@functools.cache
def _type_numbers(name: str) -> int:
    """Pack the numbers of a dtype's two C types, such as `long` and `long long`, into one."""
    dtype = np.dtype(name)
    twins = [each.num for each in map(np.dtype, np.typecodes["All"]) if each == dtype]
    return min(twins, default=dtype.num) << 16 | max(twins, default=dtype.num)


def _power(a: Array, b: Array) -> Array:
    """Do as C's `pow`. `np.power` takes a root for a scalar 0.5, which differs at -inf."""
    return np.float_power(a, b).astype(np.result_type(a, b))


class NumPy(Library):
    """`numpy.ndarray`."""

    name = "NumPy array"
    types: tuple[type, ...] = (np.ndarray,)
    xp = Namespace(
        np,
        max=functools.partial(np.max, initial=-np.inf),
        power=_power,
        qr=np.linalg.qr,
        eigh=np.linalg.eigh,
    )

    def describe(self, array: Array) -> Layout:
        kind: type = type(array)  # mypy does not take a `type[Any]` to be hashable.
        return _layout(kind, *_HEADER(array), masked=hasattr(array, "mask"))

    def locator(self, layout: Layout) -> Callable[[Array], int | None]:
        if layout.kind is not np.ndarray:
            return super().locator(layout)
        header = (layout.shape, layout.strides, np.dtype(layout.dtype), layout.writable)
        return lambda array: (
            _address(array) if type(array) is np.ndarray and _HEADER(array) == header else None
        )

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def header(self, layout: Layout) -> Header | None:
        return Header(0, _type_numbers(layout.dtype), 0, 1)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: complex) -> Array:
        in_c_order = len(shape) < 2 or (type(like) is np.ndarray and like.flags.c_contiguous)
        array = (
            np.empty(shape, dtype) if in_c_order else np.empty_like(like, dtype, "K", False, shape)
        )
        array.fill(value)
        return array

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        return np.array(array, dtype)

    def allocator(self, layout: Layout) -> Callable[[], Array]:
        dtype = np.dtype(layout.dtype)
        if layout.span[1] >= _WORTH_ALIGNING:
            return functools.partial(_aligned, layout, dtype)
        if layout == layout.packed(range(len(layout.shape))):
            return functools.partial(np.empty, layout.shape, dtype)
        return lambda: np.ndarray(layout.shape, dtype, strides=layout.strides)

    def to_numpy(self, array: Array) -> NDArray[np.generic]:
        return np.asarray(array)

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        array = np.empty_like(like, values.dtype, subok=False, shape=values.shape)
        array[...] = values
        return array

    def cast(self, value: Array, dtype: str, like: Array) -> Array:
        return np.asarray(value, dtype)

    def as_real(self, array: Array) -> Array:
        return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array

    def result(self, value: Array, like: Array) -> Array:
        array = np.empty_like(like, subok=False)
        if np.iscomplexobj(like):
            array.real, array.imag = np.moveaxis(np.broadcast_to(value, (*like.shape, 2)), -1, 0)
        else:
            array[...] = value
        return array

    def assign(self, array: Array, value: Array) -> None:
        array[...] = value

    def add_rows(self, array: Array, indices: Array, values: Array) -> Array:
        np.add.at(array, indices, values)
        return array


class Numbers(NumPy):
    """Python's and NumPy's scalars. They cannot be changed in place."""

    name = "number"
    types = (int, float, complex, np.number, np.bool_, ml_dtypes.bfloat16)
    mutable = False
    is_number = True

    @property
    def home(self) -> Library:
        return NUMPY

    def describe(self, array: Array) -> Layout:
        dtype = np.dtype("int64") if type(array) is int else np.asarray(array).dtype
        return Layout(self, type(array), (), (), _name(dtype), dtype.itemsize, writable=False)

    def address(self, array: Array) -> int:
        return 0

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: complex) -> Array:
        return self.from_numpy(np.full(shape, value, dtype), like)

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        return self.from_numpy(np.asarray(array, dtype), array)

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        if values.ndim:
            return np.array(values)
        return type(like)(values[()]) if values.dtype == np.asarray(like).dtype else values[()]


NUMPY = NumPy()
NUMBERS = Numbers()
