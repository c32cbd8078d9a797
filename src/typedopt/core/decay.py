"""Weight decay, as the optimizers that have it share it."""

from __future__ import annotations

from typing import Literal, Protocol

from typedopt.core.hyper import Hyper, Patterns
from typedopt.core.step import Step
from typedopt.graph.tensor import Tensor


class _Decays(Protocol):
    @property
    def weight_decay(self) -> Hyper: ...
    @property
    def exclude_from_weight_decay(self) -> Patterns: ...


class _DecaysEitherWay(_Decays, Protocol):
    @property
    def lr(self) -> Hyper: ...
    @property
    def weight_decay_kind(self) -> Literal["l2", "decoupled"]: ...


def weight_decay(optimizer: _Decays, step: Step) -> Tensor:
    """Return the leaf's decay coefficient: `weight_decay`, or 0 if the leaf is excluded."""
    excluded = step.matches(optimizer.exclude_from_weight_decay)
    return step.values(0.0 if excluded else optimizer.weight_decay)[0]


def decayed(
    optimizer: _DecaysEitherWay, grad: Tensor, param: Tensor, step: Step
) -> tuple[Tensor, Tensor]:
    """Return the gradient and the parameter after the decay that `weight_decay_kind` names."""
    (lr,) = step.values(optimizer.lr)
    decay = weight_decay(optimizer, step)
    if optimizer.weight_decay_kind == "l2":
        return grad + decay * param, param
    return grad, param - lr * decay * param
