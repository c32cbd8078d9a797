"""Gradient clipping. None of these hides a NaN."""

from __future__ import annotations

from typing import Annotated, Generic, final

import attrs

from typedopt import ops, rules
from typedopt.rules import O, Optimizer, P, Step, Tensor

# An infinite limit clips nothing, and leaves the norm to be logged.
type _Limit = Annotated[rules.Hyper, rules.Interval(0, open_low=True, finite=False)]


@attrs.frozen(eq=False)
class ClipByGlobalNormState(rules.WrapperState[P, "ClipByGlobalNorm[O]", O], Generic[P, O]):
    """The norm that the last gradient had."""

    last_norm: Tensor

    @property
    def grad_norm(self) -> float:
        """The norm of the last gradient that reached this layer, before clipping."""
        return self._read(self.last_norm, float)


@final
@attrs.frozen
class ClipByGlobalNorm(Optimizer, Generic[O]):
    """Scales the whole gradient by min(1, max_norm/(‖g‖ + eps)), with one norm over all leaves.

    The default `eps` is PyTorch's. Keras and Optax have `eps=0`.
    """

    inner: O
    max_norm: _Limit = 1.0
    eps: rules.NonNegative = attrs.field(default=1e-6, kw_only=True)

    def init(self, params: P) -> ClipByGlobalNormState[P, O]:
        return ClipByGlobalNormState(self.inner.init(params), rules.scalar())

    def rule(
        self, grad: Tensor, state: ClipByGlobalNormState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[ClipByGlobalNormState[Tensor, O], Tensor]:
        norm = ops.global_norm(grad)
        clipped = grad * _shrinkage(self, norm, step)
        inner, param = step.update(self.inner, clipped, state.wrapped, param)
        return ClipByGlobalNormState(inner, norm), param


@attrs.frozen(eq=False)
class ClipByNormState(rules.WrapperState[P, "ClipByNorm[O]", O], Generic[P, O]):
    """The norm that each leaf's gradient had, before clipping, in its last update."""

    grad_norm: P


@final
@attrs.frozen
class ClipByNorm(Optimizer, Generic[O]):
    """Scales each leaf's gradient by min(1, max_norm/(‖g‖ + eps)), with that leaf's own norm."""

    inner: O
    max_norm: _Limit = 1.0
    eps: rules.NonNegative = attrs.field(default=1e-6, kw_only=True)

    def init(self, params: P) -> ClipByNormState[P, O]:
        return ClipByNormState(self.inner.init(params), rules.scalars_like(params))

    def rule(
        self, grad: Tensor, state: ClipByNormState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[ClipByNormState[Tensor, O], Tensor]:
        norm = ops.norm(grad)
        clipped = grad * _shrinkage(self, norm, step)
        inner, param = step.update(self.inner, clipped, state.wrapped, param)
        return ClipByNormState(inner, norm), param


@attrs.frozen(eq=False)
class ClipByValueState(rules.WrapperState[P, "ClipByValue[O]", O], Generic[P, O]):
    """Nothing but the inner state."""


@final
@attrs.frozen
class ClipByValue(Optimizer, Generic[O]):
    """Limits each element of the gradient to the interval from −max_value to max_value."""

    inner: O
    max_value: _Limit

    def init(self, params: P) -> ClipByValueState[P, O]:
        return ClipByValueState(self.inner.init(params))

    def rule(
        self, grad: Tensor, state: ClipByValueState[Tensor, O], param: Tensor, step: Step
    ) -> tuple[ClipByValueState[Tensor, O], Tensor]:
        (limit,) = step.values(self.max_value)
        inner, param = step.update(self.inner, ops.clip(grad, -limit, limit), state.wrapped, param)
        return ClipByValueState(inner), param


def _shrinkage(clip: ClipByGlobalNorm[O] | ClipByNorm[O], norm: Tensor, step: Step) -> Tensor:
    max_norm, eps = step.values(clip.max_norm, clip.eps)
    return ops.minimum(1, max_norm / (norm + eps))
