"""The user's function from parameters to a loss and a gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, SupportsFloat, TypeVar

from typedopt.arrays import library_of
from typedopt.spec.grad import Grad
from typedopt.spec.inventory import summary

P = TypeVar("P")

type ValueAndGrad[P] = Callable[[P], tuple[SupportsFloat, Grad[P]]]

CALLS = (
    "call typedopt.minimize(optimizer, value_and_grad, params), or for one update "
    "typedopt.update_with(optimizer, value_and_grad, state, params); "
    "in PyTorch, pass a closure to step"
)


class OutOfEvaluationsError(Exception):
    """Ends a run from within a step. It never reaches the user."""


class Objective(Generic[P]):
    """Calls the function, checks what it returns, and counts the calls up to a limit."""

    def __init__(self, function: ValueAndGrad[P], limit: float = math.inf) -> None:
        self._function, self._limit = function, limit
        self.evaluations = 0

    def evaluate(self, params: P) -> tuple[SupportsFloat, Grad[P]]:
        """Return the loss as it came, and the gradient."""
        if self.evaluations >= self._limit:
            raise OutOfEvaluationsError
        self.evaluations += 1
        result = self._function(params)
        try:
            loss, grads = result
        except (TypeError, ValueError):
            raise _wrong_result(summary(result)) from None
        if type(grads) is not Grad:
            raise _wrong_result(f"{summary(grads)} in the gradient's place")
        return loss, grads


def _wrong_result(found: str) -> TypeError:
    return TypeError(f"value_and_grad must return (loss, Grad(tree)), but returned {found}")


def as_float(loss: object) -> float:
    """Return a loss of any array library as a number."""
    if isinstance(loss, float):
        return float(loss)
    library = library_of(loss)
    value = library.to_numpy(loss) if library else None
    if value is None or value.size != 1 or value.dtype.kind == "c":
        shape = "" if value is None else f" with shape {value.shape}"
        raise TypeError(f"the loss must be one real number, but is {summary(loss)}{shape}")
    return float(value.reshape(()))
