"""Slots in 8 bits: a byte for each element, and one for each block of 32 neighbours in C order.

A value is first rounded to bfloat16, whose bits grow with its logarithm. Its byte is then its
*rank* among the numbers below its block's *top*, the power of 4 that bounds the block. There are
eight ranks to a binade, as in a float with a 3-bit fraction, and far below the top there are two.
So the error is relative to the value itself, and an outlier of 10**8 only coarsens its neighbours.

| A block with | Fine binades | Coarse ones | Below those |
|---|---|---|---|
| No negative value | 25 | 27 | The lowest rank, unless it is zero |
| A negative value | 9 | 27 | Zero |

The second kind spends a bit on the sign. A block's byte, its *scale*, holds its top and its kind,
so no rule has to say which of its slots are squares. What is not finite has a byte of its own,
counts for nothing in the scale, and reads as NaN. So do that element's other slots: a huge first
moment would otherwise set its block's scale, while the second, which has overflowed, did not.

The functions on integers are the format. Every back end runs them, on integers of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

from typedopt.graph import node
from typedopt.graph.node import Node, Scope
from typedopt.graph.variant import Buffer

LENGTH = 32
DTYPE = "uint8"
# The operations of the graph. `SCALE` has one value for each block.
TAINT, SCALE, ENCODE, DECODE = OPERATIONS = ("taint", "block_scale", "encode", "decode")

# In units of bfloat16's last place, of which a binade has 128.
_COARSE, _FINE = 64, 16  # The distance between two ranks.
HALFWAY = _COARSE // 2  # The noise that rounds to nearest.
_KNEE = 27 * 128  # The height, above rank 0, at which they become fine.
_DEPTH = _KNEE + 25 * 128  # From the top to rank 0, where there is no sign.
_LOWEST_TOP, _HIGHEST_TOP = _DEPTH + 512, 0x7F00  # No rank is then a denormal, or infinite.
_MAGNITUDE, _NAN = 0x7FFF, 0x7FC0
_SIGN, _NOT_FINITE = 128, 255  # Of a byte.


class _Integers(Protocol):
    """Signed integers of 16 bits or more. One for a block broadcasts over its elements."""

    def __add__(self, other: Self | int, /) -> Self: ...
    def __sub__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: int, /) -> Self: ...
    def __floordiv__(self, other: int, /) -> Self: ...
    def __and__(self, other: Self | int, /) -> Self: ...
    def __lt__(self, other: Any, /) -> Self: ...
    def __gt__(self, other: Any, /) -> Self: ...


N = TypeVar("N", bound=_Integers)


class Functions(Protocol[N]):
    """What a back end supplies beside the operators."""

    def where(self, test: N, a: N | int, b: N | int, /) -> N:
        """Choose."""

    def maximum(self, a: N, b: N | int, /) -> N:
        """Return the larger of two."""

    def minimum(self, a: N, b: N, /) -> N:
        """Return the smaller of two."""

    def largest(self, values: N, /) -> N:
        """Return each block's largest value. None is negative."""

    def any(self, test: N, /) -> N:
        """Return 1 for each block in which a condition holds somewhere, and 0 for the others."""


def tainted(xp: Functions[N], bits: N, *others: N) -> N:
    """Return bfloat16 values, with NaN wherever another slot's is not finite."""
    for each in others:
        bits = xp.where((each & _MAGNITUDE) > _HIGHEST_TOP, _NAN, bits)
    return bits


def scale_of(xp: Functions[N], bits: N) -> N:
    """Return the byte of each block of bfloat16 values, given as signed integers."""
    bits = xp.where((bits & _MAGNITUDE) > _HIGHEST_TOP, 0, bits)
    top = xp.maximum(xp.largest(bits & _MAGNITUDE), _LOWEST_TOP)
    return (top + 255) // 256 * 2 + xp.any(bits < 0)


def _bottom(scale: N) -> N:
    """Return the bits that rank 0 would have, if it were not zero."""
    return (scale & 254) * 128 + (scale & 1) * (_SIGN * _FINE) - _DEPTH


def encoded(xp: Functions[N], bits: N, scale: N, noise: N) -> N:
    """Return the bytes for values. The low six bits of the noise round them up or down."""
    size, ratio = bits & _MAGNITUDE, _COARSE // _FINE
    height = xp.maximum(size - _bottom(scale), 0)
    stretched = xp.maximum(height, height * ratio - _KNEE * (ratio - 1))  # Ranks are even in it.
    rank = (stretched + (noise & (_COARSE - 1))) // _COARSE
    lowest = (scale + 1) & 1  # For what is not zero: 1, or 0 in a block that has signs.
    rank = xp.maximum(rank, xp.minimum(size, lowest))
    return xp.where(size > _HIGHEST_TOP, _NOT_FINITE, xp.where(bits < 0, rank + _SIGN, rank))


def decoded(xp: Functions[N], codes: N, scale: N) -> N:
    """Return the bfloat16 bits that bytes stand for."""
    rank = codes & ((scale & 1) * -_SIGN + 255)
    sign = (codes - rank) * 256  # Moved up to bfloat16's.
    height = xp.minimum(rank * _COARSE, rank * _FINE + (_KNEE - _KNEE * _FINE // _COARSE))
    size = xp.where(rank < 1, 0, height + _bottom(scale))
    return xp.where(codes > _NOT_FINITE - 1, _NAN, size + sign)


def shape_of_scales(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return that for a leaf. It keeps the leading axes that no block crosses."""
    whole = [axis for axis in range(len(shape)) if math.prod(shape[axis:]) % LENGTH == 0]
    kept = max(whole, default=0)
    return (*shape[:kept], -(-math.prod(shape[kept:]) // LENGTH))


def read(codes: Buffer, scales: Buffer) -> Node:
    """Return a slot's value."""
    return node.make(DECODE, Scope.ELEMENT, codes.read(), scales.read())


def written(value: Node, others: Sequence[Node], noise: Node) -> tuple[Node, Node]:
    """Return the codes and the scales for a slot's value. It and the others are in bfloat16."""
    value = node.make(TAINT, Scope.ELEMENT, value, *others) if others else value
    scale = node.make(SCALE, Scope.ELEMENT, value)
    return node.make(ENCODE, Scope.ELEMENT, value, scale, noise), scale
