"""Adam and AdamW."""

from __future__ import annotations

from typing import Literal, TypeVar, final

import attrs

from typedopt import ops
from typedopt.rules import (
    Decay,
    NonNegative,
    Optimizer,
    Patterns,
    State,
    Step,
    Tensor,
    weight_decay,
    zeros_like,
)

P = TypeVar("P")


@attrs.frozen(eq=False)
class AdamState(State[P, "Adam"]):
    """The two moments, and with AMSGrad the largest second moment so far."""

    m: P
    v: P
    v_max: P | None = None


@attrs.frozen(eq=False)
class AdamWState(State[P, "AdamW"]):
    """The two moments, and with AMSGrad the largest second moment so far."""

    m: P
    v: P
    v_max: P | None = None


@final
@attrs.frozen(kw_only=True)
class Adam(Optimizer):
    """Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

        g ← g + weight_decay·θ
        m ← β1·m + (1 − β1)·g        m̂ = m/(1 − β1^t)
        v ← β2·v + (1 − β2)·g²       v̂ = v/(1 − β2^t)
        θ ← θ − lr·m̂/(√v̂ + eps)

    Attributes:
        amsgrad: Use the largest v so far in v̂ (Reddi, Kale and Kumar, 2018).
        eps_on: "corrected" adds eps to √v̂, as PyTorch and Optax do. "uncorrected" adds it to
            √v, as Keras and ONNX do.
        eps_root: Added to v̂ under the root, as Optax offers.
        amsgrad_on: "uncorrected" keeps the largest v, as PyTorch and Keras do. "corrected" keeps
            the largest v̂, as Optax does.
    """

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    amsgrad: bool = False
    eps_on: Literal["corrected", "uncorrected"] = "corrected"
    eps_root: NonNegative | None = None
    amsgrad_on: Literal["corrected", "uncorrected"] = "uncorrected"
    exclude_from_weight_decay: Patterns = ()

    def init(self, params: P) -> AdamState[P]:
        zeros = zeros_like(params)
        return AdamState(zeros, zeros, zeros if self.amsgrad else None)

    def rule(
        self, grad: Tensor, state: AdamState[Tensor], param: Tensor, step: Step
    ) -> tuple[AdamState[Tensor], Tensor]:
        moments, move = _adam(self, grad + weight_decay(self, step) * param, state, step)
        return AdamState(*moments), param - move


@final
@attrs.frozen(kw_only=True)
class AdamW(Optimizer):
    """Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    `Adam`, with the decay kept out of the moments:

        θ ← θ − lr·m̂/(√v̂ + eps) − lr·weight_decay·θ
    """

    lr: NonNegative = 1e-3
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 1e-2
    amsgrad: bool = False
    eps_on: Literal["corrected", "uncorrected"] = "corrected"
    eps_root: NonNegative | None = None
    amsgrad_on: Literal["corrected", "uncorrected"] = "uncorrected"
    exclude_from_weight_decay: Patterns = ()

    def init(self, params: P) -> AdamWState[P]:
        zeros = zeros_like(params)
        return AdamWState(zeros, zeros, zeros if self.amsgrad else None)

    def rule(
        self, grad: Tensor, state: AdamWState[Tensor], param: Tensor, step: Step
    ) -> tuple[AdamWState[Tensor], Tensor]:
        moments, move = _adam(self, grad, state, step)
        (lr,) = step.values(self.lr)
        return AdamWState(*moments), param - (move + lr * weight_decay(self, step) * param)


def _adam(
    adam: Adam | AdamW, grad: Tensor, state: AdamState[Tensor] | AdamWState[Tensor], step: Step
) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor]:
    """Return the new moments, and what to subtract from the parameter."""
    lr, beta1, beta2, eps = step.values(adam.lr, adam.beta1, adam.beta2, adam.eps)
    m = beta1 * state.m + (1 - beta1) * grad
    v = beta2 * state.v + (1 - beta2) * grad * grad
    square, v_max, correction = v, state.v_max, 1 - beta2**step.t
    if v_max is not None:
        unit = correction if adam.amsgrad_on == "corrected" else 1
        v_max = ops.maximum(v_max, v / unit)
        square = v_max * unit
    if adam.eps_root is not None:
        square += step.values(adam.eps_root)[0] * correction
    # Both corrections are folded into scalars, so that an element costs one division.
    rate = lr * ops.sqrt(correction) / (1 - beta1**step.t)
    eps = eps * ops.sqrt(correction) if adam.eps_on == "corrected" else eps
    return (m, v, v_max), rate * m / (ops.sqrt(square) + eps)
