"""Adam and AdamW."""

from __future__ import annotations

from typing import Literal, final

import attrs

from typedopt import ops, rules
from typedopt.rules import Optimizer, P, Step, Tensor

type Moments = tuple[Tensor, Tensor, Tensor | None]


def adam(
    settings: Adam | AdamW, g: Tensor, state: AdamState[Tensor] | AdamWState[Tensor], step: Step
) -> tuple[Moments, Tensor]:
    """Return the new moments, and what to subtract from the parameter."""
    lr, beta1, beta2, eps = step.values(settings.lr, settings.beta1, settings.beta2, settings.eps)
    # As at the end of the paper's section 2, the corrections go into the rate.
    rate = lr * ops.sqrt(1 - beta2**step.t) / (1 - beta1**step.t)

    m = beta1 * state.m + (1 - beta1) * g
    v = beta2 * state.v + (1 - beta2) * g * g
    square, eps, v_max = _options(settings, v, eps, state.v_max, step)
    return (m, v, v_max), rate * m / (ops.sqrt(square) + eps)


@attrs.frozen(eq=False)
class AdamState(rules.State[P, "Adam"]):
    """The two moments, and with AMSGrad the largest second moment so far."""

    m: P
    v: P
    v_max: P | None = None


@attrs.frozen(eq=False)
class AdamWState(rules.State[P, "AdamW"]):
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

    lr: rules.NonNegative = 1e-3
    beta1: rules.Decay = 0.9
    beta2: rules.Decay = 0.999
    eps: rules.NonNegative = 1e-8
    weight_decay: rules.NonNegative = 0.0
    amsgrad: bool = False
    eps_on: Literal["corrected", "uncorrected"] = "corrected"
    eps_root: rules.NonNegative | None = None
    amsgrad_on: Literal["corrected", "uncorrected"] = "uncorrected"
    exclude_from_weight_decay: rules.Patterns = ()

    def init(self, params: P) -> AdamState[P]:
        zeros = rules.zeros_like(params)
        return AdamState(zeros, zeros, zeros if self.amsgrad else None)

    def rule(
        self, grad: Tensor, state: AdamState[Tensor], param: Tensor, step: Step
    ) -> tuple[AdamState[Tensor], Tensor]:
        moments, move = adam(self, grad + rules.weight_decay(self, step) * param, state, step)
        return AdamState(*moments), param - move


@final
@attrs.frozen(kw_only=True)
class AdamW(Optimizer):
    """Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    `Adam`, with the decay kept out of the moments:

        θ ← θ − lr·m̂/(√v̂ + eps) − lr·weight_decay·θ
    """

    lr: rules.NonNegative = 1e-3
    beta1: rules.Decay = 0.9
    beta2: rules.Decay = 0.999
    eps: rules.NonNegative = 1e-8
    weight_decay: rules.NonNegative = 1e-2
    amsgrad: bool = False
    eps_on: Literal["corrected", "uncorrected"] = "corrected"
    eps_root: rules.NonNegative | None = None
    amsgrad_on: Literal["corrected", "uncorrected"] = "uncorrected"
    exclude_from_weight_decay: rules.Patterns = ()

    def init(self, params: P) -> AdamWState[P]:
        zeros = rules.zeros_like(params)
        return AdamWState(zeros, zeros, zeros if self.amsgrad else None)

    def rule(
        self, grad: Tensor, state: AdamWState[Tensor], param: Tensor, step: Step
    ) -> tuple[AdamWState[Tensor], Tensor]:
        moments, move = adam(self, grad, state, step)
        (lr,) = step.values(self.lr)
        return AdamWState(*moments), param - (move + lr * rules.weight_decay(self, step) * param)


def _options(
    settings: Adam | AdamW, v: Tensor, eps: Tensor, v_max: Tensor | None, step: Step
) -> Moments:
    """Return what stands for v and for eps in the denominator, and AMSGrad's new maximum."""
    correction = 1 - step.values(settings.beta2)[0] ** step.t
    if v_max is not None:
        unit = correction if settings.amsgrad_on == "corrected" else 1
        v_max = ops.maximum(v_max, v / unit)
        v = v_max * unit
    if settings.eps_root is not None:
        v += step.values(settings.eps_root)[0] * correction
    return v, eps * ops.sqrt(correction) if settings.eps_on == "corrected" else eps, v_max
