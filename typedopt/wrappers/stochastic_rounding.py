"""16-bit parameters without a residual."""

from __future__ import annotations

from typing import Annotated, Generic, final

import attrs

from typedopt import rules
from typedopt.rules import O, Optimizer, P, Step, Tensor


@attrs.frozen(eq=False)
class StochasticRoundingState(rules.WrapperState[P, "StochasticRounding[O]", O], Generic[P, O]):
    """Nothing but the inner state."""


@final
@attrs.frozen
class StochasticRounding(Optimizer, Generic[O]):
    """Rounds 16-bit parameters up or down at random, and keeps no residual for them.

    The odds make each error zero on average, so small updates still add up, with some noise. The
    random bits are those of `HalfPrecisionState`, and so the same in every replica of a model.
    """

    inner: O
    seed: Annotated[int, rules.Interval(0, 2**32 - 1)] = 0

    def residual_bits(self, size: int) -> int:
        return 0

    def init(self, params: P) -> StochasticRoundingState[P, O]:
        return StochasticRoundingState(self.inner.init(params))

    def rule(
        self, grad: Tensor, state: StochasticRoundingState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[StochasticRoundingState[Tensor, O], Tensor]:
        (seed,) = step.values(self.seed)
        inner, param = step.update(self.inner, grad, state.wrapped, param, seed=seed)
        return StochasticRoundingState(inner), param
