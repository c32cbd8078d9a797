"""Find the plan that fits a call, or make one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from typedopt.arrays.division import Team
from typedopt.backends import sharing
from typedopt.backends.job import Job, Runner
from typedopt.engine import forecast, portions, racks, transfers
from typedopt.engine.analysis import Analysis, Mode
from typedopt.engine.choice import fastest
from typedopt.engine.listing import as_tree
from typedopt.engine.plan import write_plan
from typedopt.engine.racks import MAX_PLANS, Rack, hand_on
from typedopt.engine.racks import forget as forget_plans
from typedopt.errors import TreeError
from typedopt.spec.layers import Layer
from typedopt.spec.stack import Numbers, Stack

__all__ = ["MAX_PLANS", "Engine", "fastest", "forget_plans"]

_EVAL = Mode.EVAL


class Engine:
    """Runs one optimizer. Optimizers that differ only in their values share its plans."""

    __slots__ = ("build", "index", "stack", "store", "team")

    def __init__(self, optimizer: Layer, build: Callable[[Job], Runner] = fastest) -> None:
        self.build = build
        self.team: Team | None = None
        self.restack(Stack(optimizer))

    def restack(self, stack: Stack[Layer]) -> None:
        """Run another stack from now on."""
        store = racks.store_for((stack.key, self.build, self.team), transient=stack.transient)
        self.stack, self.store, self.index = stack, store, store.index

    def with_stack(self, stack: Stack[Layer]) -> Engine:
        """Return an engine like this one, for a stack with the same key."""
        new = object.__new__(Engine)
        new.build, new.team, new.store, new.index = self.build, self.team, self.store, self.index
        new.stack = stack
        return new

    def share_with(self, team: Team | None) -> None:
        """Share out matrix work from now on, between processes that all have the same arguments."""
        self.team = team
        self.restack(self.stack)

    def run(
        self, mode: Mode, grads: object, state: Any, params: object, weight: float | Numbers | None
    ) -> Any:
        """Make a call. The result is a tuple of the new trees, or True if there are none."""
        stack = self.stack
        values = stack.values if weight is None else stack.weighted(weight)
        try:
            held = state._plans  # noqa: SLF001
            plan = held[self.index][mode][0]
        except (AttributeError, LookupError):
            result = None
        else:
            result = plan(grads, state, params, stack, values)
            if result is True:
                return result
        if result is None:
            result, rack = self._search(mode, (grads, state, params, stack, values))
            held = racks.hold(state, rack)
        if result is not True and mode is not _EVAL:
            hand_on(result[0], held)
        return result

    def _search(self, mode: Mode, call: tuple[Any, ...]) -> tuple[Any, Rack]:
        """Make a call that does not fit the plan that its state last had."""
        grads, state, params, stack, values = call
        own = getattr(state, "_plans", {}).get(self.index)
        guess = own or self.store.last
        if (result := _try(guess, mode, call, skip=own is not None)) is not None:
            return result, guess
        rack = self.store.rack(params)
        if rack is not guess and (result := _try(rack, mode, call)) is not None:
            return result, rack
        try:
            crowded = len(rack[mode]) >= racks.CROWD
            analysis = Analysis(stack, mode, grads, state, params, rack.gradients, crowded=crowded)
        except TreeError:
            if not (
                transfer := transfers.needed(stack, mode, as_tree(grads, params), state, params)
            ):
                raise
            result, rack = self._search(mode, (*transfer.arguments, stack, values))
            return transfer.back(result), rack
        job = sharing.shared_out(analysis.job, self.team)
        in_portions = functools.partial(portions.build, backend=self.build)
        run = self.build(job) if mode is Mode.LITERAL else forecast.build(job, in_portions)
        plan = write_plan(analysis, run, grads, state)
        if (result := plan(*call)) is None:
            raise TreeError(
                "the arguments changed during the call; do not share them between threads"
            )
        rack.promote(mode, plan)
        if mode is not _EVAL:
            rack.gradients = analysis.gradients
        return result, rack


def _try(rack: Rack, mode: Mode, call: tuple[Any, ...], *, skip: bool = False) -> Any:
    """Try a rack's plans in turn, or all but the first."""
    for number, plan in enumerate(rack[mode][skip:], skip):
        if (result := plan(*call)) is not None:
            if number:
                rack.promote(mode, plan)
            return result
    return None
