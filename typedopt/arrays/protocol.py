"""What typedopt needs from an array library."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt.arrays.division import Division
from typedopt.arrays.functions import Array, Functions
from typedopt.graph.storage import real_part


class Shard(Protocol):
    """The processes that each hold a part of a leaf. Equal ones share their messages."""

    @property
    def index(self) -> int:
        """The number of this process among them."""

    def reduce(self, vector: Array, *, maximum: bool) -> None:
        """Replace a float64 vector by its sum, or its maximum, over the processes."""

    def __hash__(self) -> int: ...


class Spread(Protocol):
    """How an array is spread over processes. Equal ones give a process the same elements."""

    @property
    def partial(self) -> bool:
        """Whether the parts are terms that have yet to be added up."""

    @property
    def shard(self) -> Shard | None:
        """The processes that hold the other elements, unless this one has them all."""

    @property
    def division(self) -> Division | None:
        """Which elements each process holds, if there are several and that is known."""

    @property
    def cuts(self) -> tuple[tuple[int, int], ...]:
        """Each axis that is divided, with the number of its parts."""

    def of_shape(self, shape: tuple[int, ...]) -> Spread:
        """Return how an array of another shape is spread, if it is cut along the same axes."""

    def unwrap(self, array: object) -> Array:
        """Return this process's part, None for None, and False for anything spread otherwise."""

    def wrap(self, part: Array, like: Array) -> Array:
        """Return an array like another, given this process's part."""

    def resized(self, like: Array, shape: tuple[int, ...], kept: frozenset[int]) -> Array:
        """Return an array of another shape, if `like` is cut only along `kept` axes, or `like`."""


class Marks(Protocol):
    """Objects that are kept with arrays, until anything may have written to those."""

    def put(self, array: Array, mark: object) -> None:
        """Mark an array, if that can be done."""

    def get(self, array: Array) -> object:
        """Return an array's mark, or None."""


@attrs.frozen(slots=False, cache_hash=True)
class Layout:
    """Everything about an array but its address and its values.

    Attributes:
        strides: In bytes.
        raw: Whether its values are simply what lies at its address.
        spread: How it is spread over processes, if it is.
        part: In that case, the layout of this process's part.
    """

    library: Library
    kind: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int
    writable: bool = True
    device: str = "cpu"
    raw: bool = True
    spread: Spread | None = None
    part: Layout | None = None

    @property
    def local(self) -> Layout:
        """The layout of what this process holds."""
        return self.part or self

    @functools.cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        """Whether it holds floating-point numbers, of a supported kind or not."""
        return "float" in self.dtype or "complex" in self.dtype

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """The range of bytes that the elements lie in, relative to the first element."""
        reaches = [s * (n - 1) for s, n in zip(self.strides, self.shape, strict=True)]
        if not self.size:
            return 0, 0
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The axes, from the slowest in memory to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def packed(self, order: Sequence[int] | None = None) -> Layout:
        """Return the layout of a new array like this one, with no gaps."""
        strides = [0] * len(self.shape)
        stride = self.itemsize
        for axis in reversed(self.order if order is None else order):
            strides[axis] = stride
            stride *= max(self.shape[axis], 1)
        part = self.part and self.part.packed(order)
        return attrs.evolve(self, strides=tuple(strides), writable=True, part=part)

    def new(self, order: Sequence[int] | None = None) -> Layout:
        """Like `packed`, and of the library's own class rather than a subclass."""
        return attrs.evolve(self.packed(order), kind=self.library.types[0])

    def as_real(self) -> Layout:
        """View a complex array as pairs of reals."""
        real = real_part(self.dtype)
        if real == self.dtype:
            return self
        half = self.itemsize // 2
        return attrs.evolve(
            self,
            shape=(*self.shape, 2),
            strides=(*self.strides, half),
            dtype=real,
            itemsize=half,
        )


class Header(NamedTuple):
    """How compiled code reads an array's header, and the codes that it must find there.

    Attributes:
        export: The address of a function that fills in a DLTensor, or 0 for NumPy's own struct.
        stride_unit: The number of bytes that a stride of 1 stands for.
    """

    export: int
    dtype: int
    device: int
    stride_unit: int


class Library(abc.ABC):
    """An array library.

    Attributes:
        name: What error messages call one of its arrays.
        types: The classes of its arrays.
        xp: Its functions, with one for each of the graph's `OPERATIONS`, under NumPy's names.
        mutable: Whether they can be changed in place.
        is_number: Whether they are plain numbers, which a step converts to NumPy arrays.
        multiplies_bfloat16: Whether `@` is right for stacks of such matrices.
    """

    name: str
    types: tuple[type, ...]
    xp: Functions
    mutable = True
    is_number = False
    multiplies_bfloat16 = True

    @property
    def home(self) -> Library:
        """The library that a step computes with."""
        return self

    def storage(self, dtype: str, device: str) -> str:
        """Return the dtype that the library keeps on a device when it is asked for this one."""
        return dtype

    def keeps_scalars(self, layout: Layout) -> bool:
        """Tell whether a state's clocks and shared scalars go beside such a leaf, or in NumPy."""
        return False

    def doubt(self, layout: Layout) -> Callable[[Array], bool] | None:
        """Return a test for not being `raw`, if an array with such a header needs one."""
        return None

    def observer(self) -> Callable[[tuple[Array, ...]], object] | None:
        """Return a function to be told which arrays a kernel wrote, if the library must know."""
        return None

    def marks(self) -> Marks | None:
        """Return a way to learn that nothing has written to an array, if the library has one."""
        return None

    def successor(self) -> Callable[[Array, Array], Array] | None:
        """Return a function that gives a new parameter an old one's attributes, if it has any."""
        return None

    def openmp(self) -> str | None:
        """Return the path of a binary that links the OpenMP threads which the library runs on."""
        return None

    def locator(self, layout: Layout) -> Callable[[Array], int | None]:
        """Return a quick function that gives an array's `address`, or None for another layout."""
        return lambda array: (
            self.address(array)
            if type(array) is layout.kind and self.describe(array) == layout
            else None
        )

    @abc.abstractmethod
    def describe(self, array: Array) -> Layout:
        """Return an array's layout."""

    @abc.abstractmethod
    def address(self, array: Array) -> int:
        """Return the address of the first element, or 0 if the memory is hidden."""

    @abc.abstractmethod
    def header(self, layout: Layout) -> Header | None:
        """Say how kernels can reach such an array, or return None if they cannot."""

    @abc.abstractmethod
    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: complex) -> Array:
        """Make an array on the device of `like` and, if the shapes agree, in its memory order."""

    @abc.abstractmethod
    def copy(self, array: Array, dtype: str | None = None) -> Array:
        """Copy an array, keeping its memory order."""

    @abc.abstractmethod
    def allocator(self, layout: Layout) -> Callable[[], Array]:
        """Return a quick way to make uninitialised arrays of a packed layout."""

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> NDArray[np.generic]:
        """Return the values as a NumPy array, which may share their memory."""

    @abc.abstractmethod
    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        """Copy values to the device of `like` and, if the shapes agree, into its memory order."""

    # What the array back end computes with.

    def apply(self, op: str, *args: Array) -> Array:
        """Run one of the graph's `OPERATIONS`."""
        return getattr(self.xp, op)(*args)

    @abc.abstractmethod
    def cast(self, value: Array, dtype: str, like: Array) -> Array:
        """Convert an array or a Python number to a real dtype, on the device of `like`."""

    def number(self, scalar: Array) -> Array:
        """Return a scalar as a Python float, unless its value is not known yet."""
        return float(scalar)

    def branch(self, test: Array, compute: Callable[[], list[Array]]) -> list[Array] | None:
        """Compute some arrays if a scalar condition holds. Otherwise any values will do."""
        return compute() if test else None

    def exactly(self, like: Array) -> contextlib.AbstractContextManager[object]:
        """Return a context in which operations keep their dtypes, and use an array's device."""
        return contextlib.nullcontext()

    def rounded(self, array: Array, dtype: str) -> Array:
        """Round float32 values to the nearest that a 16-bit dtype has."""
        return self.cast(self.cast(array, dtype, array), "float32", array)

    def viewed(self, array: Array, dtype: str) -> Array:
        """Return an array's bits as another dtype of the same size."""
        return array.view(dtype)

    @abc.abstractmethod
    def as_real(self, array: Array) -> Array:
        """Return a complex array as pairs of reals, and a real one as it is."""

    @abc.abstractmethod
    def result(self, value: Array, like: Array) -> Array:
        """Make a new array like `like` from real values that broadcast to `as_real(like)`."""

    @abc.abstractmethod
    def assign(self, array: Array, value: Array) -> None:
        """Overwrite an array with another of the same shape."""

    @abc.abstractmethod
    def add_rows(self, array: Array, indices: Array, values: Array) -> Array:
        """Add rows to an array of our own, once for each time that an index occurs."""
