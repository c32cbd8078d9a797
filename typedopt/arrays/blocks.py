"""The 8-bit format of `graph/blocks.py`, in an array library's own operations."""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt.arrays.functions import Array
from typedopt.arrays.numpy import NUMPY
from typedopt.arrays.protocol import Library
from typedopt.graph import blocks

_INTEGERS = "int32"


@attrs.frozen
class Codec:
    """Does `blocks.OPERATIONS` on the slots of one leaf.

    Attributes:
        library: The leaf's.
        like: An array on its device.
        shape: Its shape.
    """

    library: Library
    like: Array
    shape: tuple[int, ...]

    def taint(self, *values: Array) -> Array:
        """Return the first of some slots' values, with NaN where another's is not finite."""
        return self._values(blocks.tainted(self, *map(self._bits, values)))

    def block_scale(self, values: Array) -> Array:
        """Return the scales for values that bfloat16 can hold."""
        scales = blocks.scale_of(self, self._bits(values))
        return self.library.xp.reshape(scales, blocks.shape_of_scales(self.shape))

    def encode(self, values: Array, scales: Array, noise: Array) -> Array:
        """Return the codes for such values."""
        noise = self._split(self._integers(noise))
        return self._joined(blocks.encoded(self, self._bits(values), self._column(scales), noise))

    def decode(self, codes: Array, scales: Array) -> Array:
        """Return float32 values."""
        bits = blocks.decoded(self, self._split(self._integers(codes)), self._column(scales))
        return self._values(bits)

    def _values(self, bits: Array) -> Array:
        return self._joined(self.library.viewed(bits * 2**16, "float32"))

    def _integers(self, value: Array) -> Array:
        return self.library.cast(value, _INTEGERS, self.like)

    def _bits(self, values: Array) -> Array:
        singles = self.library.cast(values, "float32", self.like)
        return self._split(self.library.viewed(singles, _INTEGERS) // 2**16)

    def _column(self, scales: Array) -> Array:
        return self._integers(scales)[..., None]

    def _split(self, integers: Array) -> Array:
        """Put each block along a last axis. Zeros fill up the last."""
        xp, size = self.library.xp, math.prod(self.shape)
        integers = xp.broadcast_to(integers, self.shape)
        if missing := -size % blocks.LENGTH:
            zeros = xp.broadcast_to(self._integers(0), (missing,))
            integers = xp.concatenate([xp.reshape(integers, (size,)), zeros])
        return xp.reshape(integers, (*blocks.shape_of_scales(self.shape), blocks.LENGTH))

    def _joined(self, split: Array) -> Array:
        xp, size = self.library.xp, math.prod(self.shape)
        whole = xp.reshape(split, (-1,))[:size] if size % blocks.LENGTH else split
        return xp.reshape(whole, self.shape)

    def where(self, test: Array, a: Array, b: Array) -> Array:
        return self.library.apply("where", test, self._integers(a), self._integers(b))

    def maximum(self, a: Array, b: Array) -> Array:
        return self.library.apply("maximum", a, self._integers(b))

    def minimum(self, a: Array, b: Array) -> Array:
        return self.library.apply("minimum", a, b)

    def largest(self, values: Array) -> Array:
        return self.library.xp.amax(values, -1)[..., None]

    def any(self, test: Array) -> Array:
        return self.largest(self._integers(test))


def to_blocks(values: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the codes and the scales that come nearest to some values."""
    codec, nearest = Codec(NUMPY, values, values.shape), NUMPY.rounded(values, "bfloat16")
    scales = codec.block_scale(nearest)
    return codec.encode(nearest, scales, blocks.HALFWAY).astype(np.uint8), scales.astype(np.uint8)


def from_blocks(codes: NDArray[Any], scales: NDArray[Any]) -> NDArray[np.float32]:
    """Return the values that codes and scales stand for."""
    values: NDArray[np.float32] = Codec(NUMPY, codes, codes.shape).decode(codes, scales)
    return values
