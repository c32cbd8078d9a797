"""Schedule-Free SGD and AdamW."""

from __future__ import annotations

from typing import Annotated, ClassVar, final

import attrs

from typedopt import ops, rules
from typedopt.rules import Optimizer, P, Step, Tensor

type _Weight = Annotated[rules.Hyper, rules.Interval(0, 1, open_low=True)]


@attrs.frozen(eq=False)
class ScheduleFreeSGDState(rules.State[P, "ScheduleFreeSGD"]):
    """The point that descends, and some scalars for each leaf.

    Attributes:
        z: The point. Between steps the array holds one near x, from which z follows an edit of y.
        beta: The β with which the parameters were last mixed, from which x is recovered.
        lr_max: The largest rate so far.
        weight_sum: The sum of the weights in the average.
        moved_at: The count of updates when the leaf last had a gradient, or -1 if unknown.
    """

    z: P
    beta: P
    lr_max: P
    weight_sum: P
    moved_at: P


@attrs.frozen(eq=False)
class ScheduleFreeAdamWState(rules.State[P, "ScheduleFreeAdamW"]):
    """What `ScheduleFreeSGDState` holds, and the second moment."""

    z: P
    beta: P
    lr_max: P
    weight_sum: P
    moved_at: P
    v: P


@final
@attrs.frozen(kw_only=True)
class ScheduleFreeSGD(Optimizer):
    """Defazio et al., "The Road Less Scheduled", 2024.

        γ = lr·min(1, t/warmup_steps)
        z ← z − γ·(g + weight_decay·y)
        x ← (1 − c)·x + c·z          c = w/Σw, and w = (the largest γ so far)^weight_lr_power
        y ← β·x + (1 − β)·z

    The parameters hold y, where gradients are taken. `eval_params` gives the average x, so there
    is no mode to switch. While a leaf has no gradient, its average takes in y.
    """

    applies_outer_decay: ClassVar[bool] = True

    lr: rules.NonNegative = 1.0
    beta: _Weight = 0.9
    weight_decay: rules.NonNegative = 0.0
    warmup_steps: rules.Count = 0
    weight_lr_power: rules.NonNegative = 2.0
    exclude_from_weight_decay: rules.Patterns = ()

    def init(self, params: P) -> ScheduleFreeSGDState[P]:
        return ScheduleFreeSGDState(*_start(params))

    def rule(
        self, grad: Tensor, state: ScheduleFreeSGDState[Tensor], param: Tensor, step: Step
    ) -> tuple[ScheduleFreeSGDState[Tensor], Tensor]:
        slots, param = _descend(self, self.beta, grad, state, param, step)
        return ScheduleFreeSGDState(*slots), param

    def eval_rule(self, state: ScheduleFreeSGDState[Tensor], param: Tensor, step: Step) -> Tensor:
        return _average(state, param, step)


@final
@attrs.frozen(kw_only=True)
class ScheduleFreeAdamW(Optimizer):
    """Defazio et al., "The Road Less Scheduled", 2024.

    `ScheduleFreeSGD`, with β1 for β and Adam's scaling of the gradient:

        v ← β2·v + (1 − β2)·g²       v̂ = v/(1 − β2^t)
        z ← z − γ·(g/(√v̂ + eps) + weight_decay·y)

    Attributes:
        weight_lr_power: 0 gives every step the same weight in x, as Keras does.
    """

    applies_outer_decay: ClassVar[bool] = True

    lr: rules.NonNegative = 2.5e-3
    beta1: _Weight = 0.9
    beta2: rules.Decay = 0.999
    eps: rules.NonNegative = 1e-8
    weight_decay: rules.NonNegative = 0.0
    warmup_steps: rules.Count = 0
    weight_lr_power: rules.NonNegative = 2.0
    exclude_from_weight_decay: rules.Patterns = ()

    def init(self, params: P) -> ScheduleFreeAdamWState[P]:
        return ScheduleFreeAdamWState(*_start(params), rules.zeros_like(params))

    def rule(
        self, grad: Tensor, state: ScheduleFreeAdamWState[Tensor], param: Tensor, step: Step
    ) -> tuple[ScheduleFreeAdamWState[Tensor], Tensor]:
        beta2, eps = step.values(self.beta2, self.eps)
        v = beta2 * state.v + (1 - beta2) * grad * grad
        root = ops.sqrt(1 - beta2**step.t)
        scaled = root * grad / (ops.sqrt(v) + eps * root)
        slots, param = _descend(self, self.beta1, scaled, state, param, step)
        return ScheduleFreeAdamWState(*slots, v), param

    def eval_rule(self, state: ScheduleFreeAdamWState[Tensor], param: Tensor, step: Step) -> Tensor:
        return _average(state, param, step)


type _EitherState = ScheduleFreeSGDState[Tensor] | ScheduleFreeAdamWState[Tensor]


def _start(params: P) -> tuple[P, P, P, P, P]:
    """Return the slots that both states have."""
    beta, zeros, unknown = (rules.scalars_like(params, value) for value in (1, 0, -1))
    return rules.following(params), beta, zeros, zeros, unknown


def _average(state: _EitherState, y: Tensor, step: Step) -> Tensor:
    """Return x, with a copy of y for each update since the leaf last had a gradient."""
    missed, taken = step.count - state.moved_at, step.t - 1
    weight = ops.where((state.moved_at >= 0) & (missed > 0), taken / (taken + missed), 1)
    return y + weight * (1 / state.beta - 1) * (y - state.z)


def _descend(
    optimizer: ScheduleFreeSGD | ScheduleFreeAdamW,
    mix: rules.Hyper,
    direction: Tensor,
    state: _EitherState,
    y: Tensor,
    step: Step,
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]:
    """Move z against a direction. Return the slots that both states have, and the new y."""
    lr, beta = step.values(optimizer.lr, mix)
    warmup, power = step.values(optimizer.warmup_steps, optimizer.weight_lr_power)
    rate = lr * (step.t / ops.maximum(step.t, warmup))
    lr_max = ops.maximum(state.lr_max, rate)
    total = state.weight_sum + lr_max**power
    c = ops.where(total == 0, 0, lr_max**power / total)
    move = rate * (direction + rules.weight_decay(optimizer, step) * y)
    if (outer := step.outer_decay(rate)) is not None:
        move += outer * y
    # x is eliminated. `kept` is the share of the old x in the new y.
    kept = beta * (1 - c)
    lead = step.offset(state.z, y)
    pull = (1 - kept / state.beta) * lead
    y += pull - (1 - kept) * move
    # An edit of y counts as part of the move, or z would run away under a projection.
    step.follow_edits(ops.where(beta < 1, 1 / (1 - kept), 0), magnifies=True)
    return (y + (lead - pull - kept * move), beta, lr_max, total, step.count + 1), y
