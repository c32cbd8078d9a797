"""Adadelta."""

from __future__ import annotations

from typing import TypeVar, final

import attrs

from typedopt import ops
from typedopt.rules import (
    Fraction,
    NonNegative,
    Optimizer,
    Patterns,
    Positive,
    State,
    Step,
    Tensor,
    weight_decay,
    zeros_like,
)

P = TypeVar("P")


@attrs.frozen(eq=False)
class AdadeltaState(State[P, "Adadelta"]):
    """The mean squares of the gradients, v, and of the steps, u."""

    v: P
    u: P


@final
@attrs.frozen(kw_only=True)
class Adadelta(Optimizer):
    """Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

        g ← g + weight_decay·θ
        v ← ρ·v + (1 − ρ)·g²
        Δ = g·√(u + eps)/√(v + eps)
        u ← ρ·u + (1 − ρ)·Δ²
        θ ← θ − lr·Δ

    The paper has no rate, which is `lr=1`. The size of the first steps is set by `eps`.
    """

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    eps: Positive = 1e-6
    weight_decay: NonNegative = 0.0
    exclude_from_weight_decay: Patterns = ()

    def init(self, params: P) -> AdadeltaState[P]:
        return AdadeltaState(zeros_like(params), zeros_like(params))

    def rule(
        self, grad: Tensor, state: AdadeltaState[Tensor], param: Tensor, step: Step
    ) -> tuple[AdadeltaState[Tensor], Tensor]:
        lr, rho, eps = step.values(self.lr, self.rho, self.eps)
        grad = grad + weight_decay(self, step) * param
        v = rho * state.v + (1 - rho) * grad * grad
        delta = grad * ops.sqrt((state.u + eps) / (v + eps))
        return AdadeltaState(v, rho * state.u + (1 - rho) * delta * delta), param - lr * delta
