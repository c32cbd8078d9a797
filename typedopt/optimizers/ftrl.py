"""Follow the regularized leader."""

from __future__ import annotations

from typing import Annotated, final

import attrs

from typedopt import ops, rules
from typedopt.rules import Optimizer, P, Step, Tensor


@attrs.frozen(eq=False)
class FtrlState(rules.State[P, "Ftrl"]):
    """The sum of the squared gradients, n, and the linear term, z."""

    accumulator: P
    linear: P


@final
@attrs.frozen(kw_only=True)
class Ftrl(Optimizer):
    """McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013.

        σ = (√(n + g²) − √n)/lr
        n ← n + g²                   from initial_accumulator
        z ← z + g + 2·l2_shrinkage·θ − σ·θ
        θ ← (sign(z)·l1 − z)/((beta + √n)/lr + 2·l2)        or 0 if |z| ≤ l1

    θ is computed afresh from z, so its initial value is mostly forgotten: an element that has
    only seen zero gradients becomes 0. Nothing changes while `lr` is 0. The defaults and the
    factors of 2 are Keras'.

    Attributes:
        l1: The weight of the penalty |θ|, which makes elements exactly 0.
        l2: The weight of the penalty θ², counted once.
        l2_shrinkage: The weight of the penalty θ², counted in every step's loss.
        lr_power: If given, n^(−lr_power) takes the place of √n. This is far slower than a root.
    """

    lr: rules.NonNegative = 1e-3
    l1: rules.NonNegative = 0.0
    l2: rules.NonNegative = 0.0
    l2_shrinkage: rules.NonNegative = 0.0
    beta: rules.NonNegative = 0.0
    initial_accumulator: Annotated[float, rules.Interval(0)] = 0.1
    lr_power: Annotated[rules.Hyper, rules.Interval(high=0)] | None = None

    def init(self, params: P) -> FtrlState[P]:
        exact = rules.in_full_precision(params)  # The weights are computed from these two alone.
        return FtrlState(rules.full_like(exact, self.initial_accumulator), rules.zeros_like(exact))

    def rule(
        self, grad: Tensor, state: FtrlState[Tensor], param: Tensor, step: Step
    ) -> tuple[FtrlState[Tensor], Tensor]:
        lr, beta, l1 = step.values(self.lr, self.beta, self.l1)
        l2, shrinkage = step.values(self.l2, self.l2_shrinkage)
        power = 0.5 if self.lr_power is None else -step.values(self.lr_power)[0]
        idle = lr == 0
        inverse = 1 / ops.where(idle, 1, lr)
        n = state.accumulator + grad * grad
        sigma = (n**power - state.accumulator**power) * inverse
        z = state.linear + grad + (2 * shrinkage - sigma) * param
        curvature = (beta + n**power) * inverse + 2 * l2
        is_zero = (abs(z) <= l1) | (curvature == 0)
        leader = ops.where(is_zero, 0, (ops.where(z < 0, -l1, l1) - z) / curvature)
        new = FtrlState(ops.where(idle, state.accumulator, n), ops.where(idle, state.linear, z))
        # 0·g lets a NaN through, as a rate of 0 does in every other rule.
        # Written as a move, under which an infinite element, such as a masked logit, stays.
        return new, ops.where(idle, param + 0 * grad, param - param + leader)
