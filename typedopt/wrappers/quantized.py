"""Slots in a quarter of the memory."""

from __future__ import annotations

from typing import Annotated, Generic, final

import attrs

from typedopt import rules
from typedopt.rules import O, Optimizer, P, Step, Tensor


@attrs.frozen(eq=False)
class QuantizedState(rules.WrapperState[P, "Quantized[O]", O], Generic[P, O]):
    """Nothing but the inner state, whose moments are `Blocks`."""


@final
@attrs.frozen
class Quantized(Optimizer, Generic[O]):
    """Stores the inner optimizer's moments in 8 bits, with a scale for each block of 32.

    They are small floats, rounded up or down at random as in `HalfPrecisionState`, and each step
    computes in float32. The residual of a 16-bit parameter shrinks to 8 bits too.

    Attributes:
        inner: The optimizer.
        min_size: A leaf with fewer elements keeps full precision.
        seed: That of the rounding.
    """

    inner: O
    min_size: int = attrs.field(default=4096, kw_only=True)
    seed: Annotated[int, rules.Interval(0, 2**32 - 1)] = attrs.field(default=0, kw_only=True)

    def validate(self) -> None:
        if type(self.min_size) is not int or self.min_size < 0:
            raise rules.HyperparameterError(
                f"Quantized.min_size must be an integer of at least 0, but is {self.min_size!r}"
            )

    def residual_bits(self, size: int) -> int:
        return 8 if size >= self.min_size else 16

    def init(self, params: P) -> QuantizedState[P, O]:
        return QuantizedState(rules.in_8_bits(self.inner.init(params), self.min_size))

    def rule(
        self, grad: Tensor, state: QuantizedState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[QuantizedState[Tensor, O], Tensor]:
        (seed,) = step.values(self.seed)
        inner, param = step.update(self.inner, grad, state.wrapped, param, seed=seed)
        return QuantizedState(inner), param
