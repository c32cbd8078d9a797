"""The operations that are defined on integers: random bits, and the 8-bit format."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from typedopt.backends.kernels.native import halves
from typedopt.backends.kernels.native.primitives import Ir, converted, splat, vector_like
from typedopt.graph import blocks, noise
from typedopt.stubs.numba import ir

_INDEX, _SHORT, _SINGLE = ir.IntType(32), ir.IntType(16), ir.FloatType()


def _operator(name: str, *first: str) -> Callable[[_Words, _Words | int], _Words]:
    def method(self: _Words, other: _Words | int) -> _Words:
        return _Words(self.builder, getattr(self.builder, name)(*first, *self.beside(other)))

    return method


@attrs.frozen(eq=False)
class _Words:
    """A vector of integers, or a single one, whose operators emit instructions."""

    builder: Ir
    value: Ir

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("udiv")
    __and__ = _operator("and_")
    __xor__ = _operator("xor")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp_signed", "<")
    __gt__ = _operator("icmp_signed", ">")

    def beside(self, other: _Words | int) -> list[Ir]:
        """Return its value and another's, both as vectors if either is one."""
        kind = self.value.type
        item = getattr(kind, "element", kind)
        pair = [self.value, item(other) if isinstance(other, int) else other.value]
        count = max(getattr(each.type, "count", 0) for each in pair)
        return [
            splat(self.builder, each, count) if count and each.type == item else each
            for each in pair
        ]


def scramble(builder: Ir, *values: Ir) -> Ir:
    """Emit `noise.SCRAMBLE`."""
    words = [_Words(builder, builder.fptosi(each, vector_like(each, _INDEX))) for each in values]
    return builder.sitofp(noise.scrambled(words, _Words.__rshift__).value, values[0].type)


def rounding_noise(builder: Ir, position: Ir, key: Ir) -> Ir:
    """Emit `precision.NOISE`. LLVM drops the conversions, here and in what takes the result."""
    shorts = [builder.fptoui(each, vector_like(each, _SHORT)) for each in (position, key)]
    return builder.uitofp(builder.add(*shorts), position.type)


@attrs.frozen
class Codec:
    """Emits `blocks.OPERATIONS`, on vectors that each lie within a block.

    Attributes:
        builder: Where the instructions go.
        item: The integer type that the processor is quickest in.
        reduce: Emits a block's largest value, or "any" of its conditions, as a scalar.
        within: Emits the vocabulary's function of that name.
    """

    builder: Ir
    item: Ir
    reduce: Callable[[Ir, Ir], Ir]
    within: Callable[..., Ir]

    def taint(self, *values: Ir) -> Ir:
        """Emit `blocks.TAINT`."""
        return self._values(blocks.tainted(self, *map(self._bits, values)), values[0])

    def block_scale(self, values: Ir, index: Ir, stop: Ir) -> Ir:
        """Emit `blocks.SCALE`, for values that start at an index and count only before `stop`."""
        bits = self._bits(values).value
        inside = self.within(self.builder, bits, index, stop, self.item(0))
        scale = blocks.scale_of(self, _Words(self.builder, inside)).value
        return splat(self.builder, self._real(scale, values.type.element), values.type.count)

    def encode(self, values: Ir, scale: Ir, noise: Ir) -> Ir:
        """Emit `blocks.ENCODE`."""
        codes = blocks.encoded(self, self._bits(values), self._first(scale), self._whole(noise))
        return self._real(codes.value, values.type)

    def decode(self, codes: Ir, scale: Ir) -> Ir:
        """Emit `blocks.DECODE`."""
        return self._values(blocks.decoded(self, self._whole(codes), self._first(scale)), codes)

    def _values(self, bits: _Words, like: Ir) -> Ir:
        shorts = self.builder.trunc(bits.value, vector_like(like, _SHORT))
        return converted(
            self.builder, halves.from_bfloat16(self.builder, shorts), like.type.element
        )

    def _bits(self, values: Ir) -> _Words:
        bits = halves.to_bfloat16(self.builder, converted(self.builder, values, _SINGLE))
        return _Words(self.builder, self.builder.sext(bits, vector_like(bits, self.item)))

    def _whole(self, reals: Ir) -> _Words:
        return _Words(self.builder, self.builder.fptoui(reals, vector_like(reals, self.item)))

    def _first(self, reals: Ir) -> _Words:
        first = self.builder.extract_element(reals, _INDEX(0))
        return _Words(self.builder, self.builder.fptoui(first, self.item))

    def _real(self, small: Ir, kind: Ir) -> Ir:
        byte = vector_like(small, ir.IntType(8)) if small.type != self.item else ir.IntType(8)
        return self.builder.uitofp(self.builder.trunc(small, byte), kind)

    def where(self, test: _Words, a: _Words | int, b: _Words | int) -> _Words:
        """Choose."""
        zeros = _Words(self.builder, vector_like(test.value, self.item)(None))
        choices = [zeros.beside(each)[1] for each in (a, b)]
        return _Words(self.builder, self.builder.select(test.value, *choices))

    def maximum(self, a: _Words, b: _Words | int) -> _Words:
        """Return the larger of two."""
        return self._extreme(">", *a.beside(b))

    def minimum(self, a: _Words, b: _Words) -> _Words:
        """Return the smaller of two."""
        return self._extreme("<", *a.beside(b))

    def _extreme(self, order: str, a: Ir, b: Ir) -> _Words:
        builder = self.builder
        return _Words(builder, builder.select(builder.icmp_signed(order, a, b), a, b))

    def largest(self, values: _Words) -> _Words:
        """Return the block's largest value."""
        return _Words(self.builder, self.reduce(self.builder, values.value))

    def any(self, test: _Words) -> _Words:
        """Return 1 if a condition holds somewhere in the block, or else 0."""
        return _Words(self.builder, self.builder.zext(self.largest(test).value, self.item))
