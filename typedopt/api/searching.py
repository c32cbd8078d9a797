"""Optimizers that evaluate the objective themselves, and one update of any optimizer on one."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, Literal, Never, Protocol, SupportsFloat, TypeVar, cast, final

from typedopt import trees
from typedopt.api.objective import CALLS, Objective, ValueAndGrad
from typedopt.api.optimizer import Optimizer
from typedopt.api.space import Space
from typedopt.errors import RuleError, TreeError
from typedopt.graph.tensor import Tensor
from typedopt.spec.grad import Grad
from typedopt.spec.hyper import fields_of
from typedopt.spec.inputs import declared
from typedopt.spec.layers import Layer, layers, path
from typedopt.spec.rebuilding import rebuilt, unchecked
from typedopt.spec.state import AnyState, StateOf, residual_of, state_layers
from typedopt.tracer.step import Step

P = TypeVar("P")
S = TypeVar("S")
O = TypeVar("O", bound=Optimizer)
P_co = TypeVar("P_co", covariant=True)

LOSS = "loss"  # The input that whoever calls the objective gives by itself.

type Stall = Literal["precision", "line_search", "non_finite"]
"""Why a run cannot go on."""


class Run(Protocol[P_co]):
    """An optimizer at work on an objective. An error in a step leaves it where it was."""

    @property
    def loss(self) -> float:
        """The loss at the current point."""

    def params(self) -> P_co:
        """Return the current point."""

    def state(self) -> AnyState:
        """Return the current state. The next step may overwrite it."""

    def is_level(self, tolerance: float) -> bool:
        """Tell whether no element of the current gradient is larger than this."""

    def advance(self) -> Stall | None:
        """Take a step, or say why there is none to take."""


class Searcher(Optimizer):
    """An optimizer that needs the objective at points of its own choice, so it has no rule.

    Attributes:
        iterations: The most steps that one `update_with` takes.
    """

    __slots__ = ()
    iterations: int

    @abc.abstractmethod
    def search(self, space: Space[P], state: AnyState | None, params: P) -> Run[P]:
        """Evaluate the objective at `params`, and return a run from there. Change no argument."""

    @final
    def value(self, name: str, count: int) -> float:
        """Return a field's value after so many steps, whether it is a number or a schedule."""
        value = getattr(self, name)
        if not callable(value):
            return float(value)
        (field,) = (each for each in fields_of(type(self)) if each.name == name)
        return field.number(value(count), f" at step {count} of its schedule")

    @final
    def rule(self, grad: Tensor, state: Never, param: Tensor, step: Step) -> tuple[object, Tensor]:
        """Refuse to be traced."""
        raise RuleError(
            f"{type(self).__name__} evaluates the objective itself, so it takes neither a "
            f"gradient nor a wrapper; {CALLS}"
        )


class Prober(Optimizer):
    """A wrapper whose rule needs the gradient at another point than the parameters.

    Attributes:
        probed: A field that is False but in the copy of a stack that is given such gradients.
    """

    __slots__ = ()
    probed: bool

    @abc.abstractmethod
    def probe(self, count: int) -> Optimizer:
        """Return an optimizer with no slots, whose update leads to that point after so many."""

    @final
    def require_probe(self) -> None:
        """In the rule: raise unless the gradient is from that point."""
        if not self.probed:
            raise RuleError(f"{type(self).__name__} takes a second gradient itself; {CALLS}")


def evaluates(layer: Layer) -> bool:
    """Tell whether a layer evaluates the objective itself."""
    return isinstance(layer, Searcher | Prober)


def probed(optimizer: O) -> O:
    """Return a stack whose `Prober`s trust their gradients. Without any, it is the same object."""

    def edit(_: int, layer: Layer) -> Layer:
        is_new = isinstance(layer, Prober) and not layer.probed
        return unchecked(layer, probed=True) if is_new else layer

    return rebuilt(optimizer, Layer, edit)


class Probes(Generic[O]):
    """Finds the point at which a stack needs its gradient.

    Attributes:
        optimizer: The stack to give that gradient to.
    """

    def __init__(self, optimizer: O) -> None:
        self.optimizer = probed(optimizer)
        every = enumerate(layers(self.optimizer))
        self._probers = {number: each for number, each in every if isinstance(each, Prober)}
        self._routed = any(each.routes_by_name for each in layers(optimizer))
        self._probes: dict[int, Optimizer] = {}
        self._states: dict[int, AnyState] = {}
        self._takes_loss = LOSS in declared(layers(optimizer))

    def reaching(self, layer: Layer, grads: Grad[P]) -> Grad[P]:
        """Return a gradient with None for the leaves that are frozen, or do not reach a layer."""
        if not self._routed:
            return grads
        structure, names, leaves = trees.flatten(grads.tree, "gradient")
        kept = [
            None
            if leaf is None or not any(x is layer for x in path(self.optimizer, name))
            else leaf
            for name, leaf in zip(names, leaves, strict=True)
        ]
        return Grad(trees.unflatten(grads.tree, structure, kept))

    def point(self, grads: Grad[P], state: AnyState, params: P) -> P:
        """Return that point in new arrays, given the gradient at `params`."""
        for number, probe, share in self._each(grads, state):
            params = self._run(number, probe, probe.update, share, params)[1]
        return params

    def move_inplace(self, grads: Grad[P], state: AnyState, params: P) -> None:
        """Move the parameters to that point."""
        for number, probe, share in self._each(grads, state):
            self._run(number, probe, probe.update_inplace, share, params)
            if residual_of(self._states[number]) is not None:  # It would sway the next probe.
                del self._states[number]

    def _each(self, grads: Grad[P], state: AnyState) -> Iterator[tuple[int, Optimizer, Grad[P]]]:
        states = list(itertools.islice(state_layers(state), max(self._probers, default=0) + 1))
        for number, prober in self._probers.items():
            probe = prober.probe(states[number].step)
            if probe != self._probes.get(number):  # The last one has found its plan already.
                self._probes[number] = probe
            yield number, self._probes[number], self.reaching(prober, grads)

    def _run(
        self, number: int, probe: Optimizer, update: Callable[..., S], grads: Grad[P], params: P
    ) -> S:
        if number in self._states:
            try:
                return update(grads, self._states[number], params)
            except TreeError:
                pass  # The parameters may be others than last time. If not, it recurs.
        self._states[number] = probe.init(params)
        return update(grads, self._states[number], params)

    def update(
        self,
        objective: Objective[P],
        found: tuple[SupportsFloat, Grad[P]],
        state: AnyState,
        params: P,
        inputs: Mapping[str, object],
    ) -> tuple[AnyState, P]:
        """Do as the stack's `update`, given the loss and the gradient at `params`."""
        loss, grads = (
            objective.evaluate(self.point(found[1], state, params)) if self._probers else found
        )
        if self._takes_loss:
            inputs = {LOSS: loss, **inputs}
        update: Callable[..., tuple[AnyState, P]] = self.optimizer.update
        return update(grads, state, params, **inputs)


def search(
    optimizer: Searcher, objective: Objective[P], state: AnyState | None, params: P
) -> Run[P]:
    """Check a searcher's arguments, and start its run."""
    space = Space(optimizer, objective, params)
    if state is not None:
        space.check(state)
    return optimizer.search(space, state, params)


def update_with(
    optimizer: O,
    value_and_grad: ValueAndGrad[P],
    state: StateOf[P, O, S],
    params: P,
    **inputs: object,
) -> tuple[S, P, SupportsFloat]:
    """Do as `optimizer.update`, but call the objective, as often as the optimizer needs.

    Args:
        optimizer: Any stack. `SAM` calls it twice, and `LBFGS` takes up to `iterations` steps.
        value_and_grad: Returns the loss and the `Grad` at given parameters, for one batch.
        state: The state, from `init` or from the last update.
        params: The parameters.
        **inputs: Passed on to `update`, such as `weight`. A stack that needs the `loss` gets it.

    Returns:
        The new state, the new parameters, and the loss at the old ones.
    """
    objective, old = Objective(value_and_grad), cast("AnyState", state)
    if not isinstance(optimizer, Searcher):
        found = objective.evaluate(params)
        new, params = Probes(optimizer).update(objective, found, old, params, inputs)
        return cast("S", new), params, found[0]
    if inputs:
        raise TypeError(f"{type(optimizer).__name__} takes no {min(inputs)!r}")
    run = search(optimizer, objective, old, params)
    loss = run.loss
    for _ in range(optimizer.iterations):
        if run.advance():
            break
    return cast("S", run.state()), run.params(), loss
