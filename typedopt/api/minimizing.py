"""Run any optimizer on an objective until it converges or meets a limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, final

import attrs

from typedopt import trees
from typedopt.api.objective import Objective, OutOfEvaluationsError, ValueAndGrad, as_float
from typedopt.api.optimizer import Optimizer
from typedopt.api.searching import Probes, Run, Searcher, Stall, search
from typedopt.arrays import library_of
from typedopt.spec.grad import is_inert
from typedopt.spec.hyper import Field, Interval
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.state import AnyState, State

P = TypeVar("P")
O = TypeVar("O", bound=Optimizer)

type Reason = (
    Literal["tolerance", "loss_tolerance", "max_steps", "max_evaluations", "callback"] | Stall
)

_TOLERANCE = 1e-5


@final
@attrs.frozen(eq=False)
class Result(Generic[P, O]):
    """Where `minimize` stopped, and why.

    Attributes:
        reason: The name of the argument that ended the run, or else one of three. "precision":
            rounding hides any further progress. "line_search": no lower loss was found, though
            the gradient promised one. "non_finite": the loss or the gradient was not finite.
        converged: Whether a tolerance was met.
        loss: The loss at `params`.
        steps: The steps that this run took.
        evaluations: The calls of the objective that it made.
        params: The last point, or after a non-finite loss the best.
        state: The state that goes with it.
    """

    reason: Reason
    converged: bool
    loss: float
    steps: int
    evaluations: int
    params: P
    state: State[P, O] = attrs.field(repr=False)


@final
@attrs.frozen(eq=False)
class Progress(Generic[P, O]):
    """What a callback is told after a step. The attributes are as in `Result`."""

    loss: float
    steps: int
    evaluations: int
    params: P
    _current: list[Run[P]] = attrs.field(repr=False)

    def state(self) -> State[P, O]:
        """Return a copy of the state, as for a checkpoint. Call it within the callback."""
        if not self._current:
            raise RuntimeError("the run has moved on; call state() within the callback")
        return self._current[0].state().copy()


class _Descent(Generic[P]):
    """The `Run` of an optimizer that has a rule."""

    def __init__(
        self, optimizer: Optimizer, objective: Objective[P], state: AnyState | None, params: P
    ) -> None:
        self._probes, self._objective = Probes(optimizer), objective
        self._at = (optimizer.init(params) if state is None else state), params
        loss, self._grads = objective.evaluate(params)
        self.loss = as_float(loss)
        self._best = self.loss, self._at
        self._sizes = self._measure()

    def params(self) -> P:
        return self._at[1]

    def state(self) -> AnyState:
        return self._at[0]

    def _measure(self) -> list[float]:
        """Return the largest element of each gradient that reaches a rule."""
        grads = self._probes.reaching(self._probes.optimizer, self._grads)
        leaves = trees.flatten(grads.tree, "gradient").leaves
        arrays = (x.coalesced() if isinstance(x, RowsLeaf) else x for x in leaves)
        return [_largest(each) for each in arrays if not is_inert(each)]

    def is_level(self, tolerance: float) -> bool:
        return all(size <= tolerance for size in self._sizes)

    def advance(self) -> Stall | None:
        at = self._probes.update(self._objective, (self.loss, self._grads), *self._at, {})
        value, grads = self._objective.evaluate(at[1])
        # The loss can be blind to a parameter that a bad gradient has spoilt.
        spoilt = any(map(math.isnan, self._sizes)) and at[0].applied
        if not math.isfinite(loss := as_float(value)) or spoilt:
            self.loss, self._at = self._best
            return "non_finite"
        self.loss, self._at, self._grads = loss, at, grads
        self._sizes = self._measure()
        if loss <= self._best[0]:
            self._best = loss, at
        return None


def _largest(array: object) -> float:
    library = library_of(array)
    return as_float(library.xp.max(library.apply("abs", array))) if library else math.inf


def minimize(
    optimizer: O,
    value_and_grad: ValueAndGrad[P],
    params: P,
    *,
    state: State[P, O] | None = None,
    tolerance: float | None = None,
    loss_tolerance: float | None = None,
    max_steps: int = 10_000,
    max_evaluations: int | None = None,
    callback: Callable[[Progress[P, O]], bool | None] | None = None,
) -> Result[P, O]:
    """Lower a loss until the gradient vanishes, or something else ends the run.

    Args:
        optimizer: `LBFGS`, or any stack.
        value_and_grad: Returns the loss and the `Grad` at given parameters, and leaves them as
            they are.
        params: The starting point. It is not changed.
        state: The state to resume from. It is not changed.
        tolerance: The run has converged when no element of the gradient is larger. None stands
            for 1e-5, or as near to that as rounding allows.
        loss_tolerance: It has also converged when an update changes the loss by no more than this
            share of it. Use it with a projection or a decay, where the gradient does not vanish.
        max_steps: The most steps to take.
        max_evaluations: The most calls of `value_and_grad` to make.
        callback: Called after each step. If it returns True, the run ends.
    """
    level = _TOLERANCE if tolerance is None else _checked("tolerance", tolerance, float, 0)
    if loss_tolerance is not None:
        _checked("loss_tolerance", loss_tolerance, float, 0)
    _checked("max_steps", max_steps, int, 0)
    objective = Objective(
        value_and_grad,
        math.inf
        if max_evaluations is None
        else _checked("max_evaluations", max_evaluations, int, 1),
    )
    run: Run[P]
    if isinstance(optimizer, Searcher):
        run = search(optimizer, objective, state, params)
    else:
        run = _Descent(optimizer, objective, state, params)

    steps, begun, reason = 0, False, _start(run, level)
    while not reason and steps < max_steps:
        before = run.loss
        try:
            reason = run.advance()
        except OutOfEvaluationsError:
            reason = "max_evaluations"
        if reason:
            break
        steps += 1
        if callback and _tell(callback, run, steps, objective.evaluations):
            reason = "callback"
        if loss_tolerance is not None:
            change = abs(run.loss - before)
            begun |= change > 0  # The first steps of a warm-up move nothing.
            if begun and change <= loss_tolerance * abs(before) and run.state().applied:
                reason = "loss_tolerance"
        if run.is_level(level):
            reason = "tolerance"
    met = reason in ("tolerance", "loss_tolerance") or (reason, tolerance) == ("precision", None)
    return Result(
        reason or "max_steps",
        met,
        run.loss,
        steps,
        objective.evaluations,
        run.params(),
        run.state(),
    )


def _checked(name: str, value: float, kind: type, least: int) -> float:
    return Field(name, name, (kind,), Interval(least)).number(value)


def _start(run: Run[P], tolerance: float) -> Reason | None:
    if not math.isfinite(run.loss):
        return "non_finite"
    return "tolerance" if run.is_level(tolerance) else None


def _tell(
    callback: Callable[[Progress[P, O]], bool | None], run: Run[P], steps: int, evaluations: int
) -> bool:
    current = [run]
    try:
        return bool(callback(Progress(run.loss, steps, evaluations, run.params(), current)))
    finally:
        current.clear()
