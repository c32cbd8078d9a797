"""Write floating-point arithmetic as LLVM code with Python's operators, in either precision."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from typedopt.backends.kernels.native.primitives import Ir, call_named
from typedopt.stubs.numba import ir

type Number = Real | float | Fraction


def _arithmetic(name: str, *, swapped: bool = False) -> Callable[[Real, Number], Real]:
    def method(self: Real, other: Number) -> Real:
        operands = [self.value, self.like(other).value]
        emit = operator.methodcaller(name, *(operands[::-1] if swapped else operands))
        return Real(self.builder, emit(self.builder))

    return method


class Real:
    """A float32 or a float64. A Python number beside it is rounded to its precision.

    Attributes:
        digits: The bits of its significand, with the implicit one.
        bias: That of its exponent, which is also the largest.
        integer: The integer type that is as wide.
    """

    def __init__(self, builder: Ir, value: Ir) -> None:
        self.builder, self.value = builder, value
        self.info = np.finfo(np.float32 if value.type == ir.FloatType() else np.float64)
        self.digits, self.bias = self.info.nmant + 1, self.info.maxexp - 1
        self.integer = ir.IntType(self.info.bits)

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", swapped=True)
    __truediv__ = _arithmetic("fdiv")

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return self.intrinsic("fabs")

    def __lt__(self, other: Number) -> Ir:
        return self.builder.fcmp_ordered("<", self.value, self.like(other).value)

    def __gt__(self, other: Number) -> Ir:
        return self.like(other) < self

    def equals(self, other: Number) -> Ir:
        """Compare. NaN equals nothing."""
        return self.builder.fcmp_ordered("==", self.value, self.like(other).value)

    def like(self, other: Number) -> Real:
        """Return a number in this precision."""
        if isinstance(other, Real):
            return other
        return Real(self.builder, self.value.type(float(other)))

    def unless(self, test: Ir, other: Number) -> Real:
        """Return the other number where a test holds, and this one elsewhere."""
        return Real(self.builder, self.builder.select(test, self.like(other).value, self.value))

    def clamped(self, limit: float) -> Real:
        """Limit the magnitude. NaN stays."""
        return self.unless(self > limit, limit).unless(self < -limit, -limit)

    def intrinsic(self, name: str, *others: Number) -> Real:
        """Apply one of LLVM's functions for which a GPU has an instruction."""
        kind, values = self.value.type, [self.like(each).value for each in (self, *others)]
        name = f"llvm.{name}.{kind.intrinsic_name}"
        return Real(self.builder, call_named(self.builder, name, kind, *values))

    def fma(self, factor: Number, term: Number) -> Real:
        """Multiply and add, with one rounding."""
        return self.intrinsic("fma", factor, term)

    def polynomial(self, coefficients: Sequence[Fraction]) -> Real:
        """Evaluate a polynomial, given from its constant term on."""
        total = self.like(coefficients[-1])
        for each in reversed(coefficients[:-1]):
            total = total.fma(self, each)
        return total

    def bits(self) -> Ir:
        """View it as an integer."""
        return self.builder.bitcast(self.value, self.integer)

    def from_bits(self, bits: Ir) -> Real:
        """View an integer as a number of this precision."""
        return Real(self.builder, self.builder.bitcast(bits, self.value.type))

    def from_integer(self, integer: Ir) -> Real:
        """Convert a signed integer to this precision."""
        return Real(self.builder, self.builder.sitofp(integer, self.value.type))

    def pair(self, exact: Fraction) -> Pair:
        """Return a constant in twice this precision."""
        high = float(self.info.dtype.type(float(exact)))
        return Pair(self.like(high), self.like(exact - Fraction(high)))


class Pair(NamedTuple):
    """A number in about twice the precision: the sum of a `Real` and a much smaller one."""

    high: Real
    low: Real

    def rounded(self) -> Real:
        """Return the nearest `Real`."""
        return self.high + self.low

    def plus(self, other: Pair) -> Pair:
        """Add."""
        total = exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def times(self, other: Pair) -> Pair:
        """Multiply."""
        high, low = exact_product(self.high, other.high)
        return Pair(high, self.high.fma(other.low, self.low.fma(other.high, low)))

    def over(self, other: Pair) -> Pair:
        """Divide."""
        inverse = self.high.like(1) / other.high
        high = self.high * inverse
        remainder = (-high).fma(other.low, (-high).fma(other.high, self.high) + self.low)
        return Pair(high, remainder * inverse)


def exact_sum(a: Real, b: Number) -> Pair:
    """Add with no error, by Knuth's two-sum."""
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def exact_product(a: Real, b: Real) -> Pair:
    """Multiply with no error."""
    product = a * b
    return Pair(product, a.fma(b, -product))
