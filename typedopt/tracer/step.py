"""What a rule knows about its step, and how a wrapper's rule calls another."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast, final, runtime_checkable

import attrs

from typedopt.errors import RuleError
from typedopt.graph import axes, context, edits, moves, node
from typedopt.graph.node import FALSE, TRUE, Node, Scope
from typedopt.graph.tensor import Tensor, condition, number, operand
from typedopt.graph.variant import SIZE, Buffer, hyperparameter
from typedopt.spec.hyper import Hyper
from typedopt.spec.layers import HasRate, Layer, inner_optimizers, layers, path
from typedopt.spec.patterns import matches_any
from typedopt.spec.roles import Role, Roles, recorded
from typedopt.spec.stack import WEIGHT
from typedopt.spec.state import AnyState, State, clock_of, inner_states, split, with_fields
from typedopt.tracer.roles import records

O = TypeVar("O", bound=Layer)
H = TypeVar("H", bound=Hashable)


class Facts(NamedTuple):
    """What a rule may ask about its leaf."""

    name: str
    shape: tuple[int, ...]


@runtime_checkable
class RatesByRole(Protocol):
    """An optimizer that gives some leaves another rate than its `lr`."""

    def leaf_rate(self, roles: Roles, step: Step) -> Tensor:
        """Return this leaf's rate, given the roles in the optimizer's state."""


@attrs.frozen
class Clock:
    """A layer's clock during a trace.

    Attributes:
        layer: The layer's number in the stack.
        step: The updates that it has applied.
        count: Those of them that reached this leaf.
        slots: Where each of the state's own slots is kept.
        followers: Those of them that follow edits of the weights.
        applied: Whether it has applied one in this call.
        moved: Whether that one reached this leaf.
        share: How much of an edit of the weights its slots are to follow, if its rule has said.
        magnifies: Whether that share may be above 1.
        wrote: Whether its slots took their new values.
        seed: The seed with which they are rounded.
    """

    layer: int
    step: Node
    count: Node
    slots: dict[str, Buffer]
    followers: frozenset[str] = frozenset()
    applied: Node = FALSE
    moved: Node = FALSE
    share: Node = node.ZERO
    magnifies: bool = False
    wrote: Node = FALSE
    seed: Node = node.ZERO

    def __getitem__(self, _: object) -> None:
        raise RuleError("inside a rule, use step.count, or step.applied(state), to read a clock")


@attrs.define
class Trace:
    """The record of tracing a stack on one leaf.

    Attributes:
        facts: The leaf.
        found: Its parameter before the step.
        inputs: For each input's name, its value and the condition that the call gave it.
        questions: What the rules asked about it. Leaves with the same answers share the trace.
        frames: Each call of a rule.
        grads: The gradient of each.
        afresh: Whether an optimizer computes a new parameter, and does not move the old one.
    """

    facts: Facts
    found: Node = node.ZERO
    inputs: Mapping[str, tuple[Node, Node]] = attrs.Factory(dict)
    questions: list[tuple[Callable[[Facts], Hashable], Hashable]] = attrs.Factory(list)
    frames: list[context.Frame] = attrs.Factory(list)
    grads: set[Node] = attrs.Factory(set)
    afresh: bool = False
    _calls: collections.Counter[int] = attrs.Factory(collections.Counter)
    _draws: Iterator[int] = attrs.Factory(itertools.count)

    def ask(self, question: Callable[[Facts], H]) -> H:
        """Answer a question about the leaf, and remember that it was asked."""
        answer = question(self.facts)
        self.questions.append((question, answer))
        return answer

    @contextlib.contextmanager
    def frame(self, clock: Clock, used: Node, present: Node) -> Iterator[None]:
        """Collect the reductions of one call of a rule."""
        self._calls[clock.layer] += 1
        site = (clock.layer, self._calls[clock.layer])
        ndim = functools.partial(self.ask, lambda facts: len(facts.shape))
        self.frames.append(context.Frame(site, used, present, ndim, clock.step, self._draws))
        token = context.active.set(self.frames[-1])
        try:
            yield
        finally:
            context.active.reset(token)


@attrs.frozen
class Call:
    """The circumstances in which a rule runs.

    Attributes:
        weight: How much the gradient counts in a mean over micro-batches.
        present: Whether the leaf has a gradient.
        listed: Which elements a sparse gradient lists, or None if that is no longer known.
        reached: Whether the wrappers around the rule let this call through.
        mask: Which elements they let it change.
        seed: The seed with which its narrow slots are rounded.
        decays: Those that wrappers leave to the rule, and whether each scales with its rate.
    """

    weight: Node
    present: Node
    listed: Node | None = TRUE
    reached: Node = TRUE
    mask: Node = TRUE
    seed: Node = node.ZERO
    decays: tuple[tuple[Node, bool], ...] = ()


@final
class Step:
    """The last argument of a rule."""

    def __init__(self, trace: Trace, clock: Clock, call: Call, *, averages: bool = False) -> None:
        self._trace = trace
        self._averages = averages
        self._clock = clock
        self._call = call
        self._decides = False
        self._share = node.ZERO, False

    @property
    def t(self) -> Tensor:
        """The number of this update for this leaf, from 1. Use it for bias correction."""
        return Tensor(self._clock.count) + 1

    @property
    def count(self) -> Tensor:
        """The number of updates applied before this one, the same for every leaf."""
        return Tensor(self._clock.step)

    @property
    def size(self) -> Tensor:
        """The number of elements of the leaf."""
        return Tensor(SIZE)

    @property
    def weight(self) -> Tensor:
        """The `weight` that the call was given, or 1."""
        return Tensor(self._call.weight)

    @property
    def present(self) -> Tensor:
        """The condition that the leaf has a gradient. If it has none, `grad` is zero."""
        return Tensor(self._call.present)

    @property
    def listed(self) -> Tensor:
        """The condition that an element is in a row that a sparse gradient lists, or is dense."""
        if self._call.listed is None:
            raise RuleError(_LAZY_ACCUMULATION)
        return Tensor(self._call.listed)

    def values(self, *hyperparameters: Hyper) -> tuple[Tensor, ...]:
        """Return this step's values of some of the optimizer's fields."""
        if any(map(callable, hyperparameters)):
            raise RuleError("a field that takes a schedule must be annotated as typedopt.Hyper")
        return tuple(Tensor(number(each)) for each in hyperparameters)

    def input(self, name: str) -> Tensor:
        """Return what the call gave for one of the optimizer's `inputs`, or else zero."""
        return Tensor(self._input(name)[0])

    def given(self, name: str) -> Tensor:
        """Return the condition that the call gave an input, for this leaf if it is a tree."""
        return Tensor(self._input(name)[1])

    def _input(self, name: str) -> tuple[Node, Node]:
        if name not in self._trace.inputs:
            raise RuleError(
                f"a rule reads the input {name!r}; list Input({name!r}) in its `inputs`"
            )
        if self._call.weight is not hyperparameter(WEIGHT):
            raise RuleError(
                f"inside Accumulate a rule would see only the last call's {name!r}; drop "
                "Accumulate, and add up the Grads with +"
            )
        return self._trace.inputs[name]

    def by_name(self, function: Callable[[str], H]) -> H:
        """Return a function of the leaf's name. Each distinct result gets its own kernel."""
        return self._trace.ask(lambda facts: function(facts.name))

    def by_shape(self, function: Callable[[tuple[int, ...]], H]) -> H:
        """Return a function of the leaf's shape. Each distinct result gets its own kernel."""
        return self._trace.ask(lambda facts: function(facts.shape))

    def by_role(self, roles: Roles, function: Callable[[str, tuple[int, ...], Role], H]) -> H:
        """Return a function of the leaf's name, shape and role. See `rules.roles_in`."""
        return self._trace.ask(lambda f: function(f.name, f.shape, roles.of(f.name)))

    def matches(self, patterns: Sequence[str]) -> bool:
        """Tell whether any of the patterns chooses the leaf."""
        return bool(patterns) and self._trace.ask(lambda f: matches_any(f.name, f.shape, patterns))

    def innermost(self, inner: Layer) -> Layer:
        """Return the optimizer inside `inner` that updates this leaf."""
        self.by_name(lambda name: tuple(map(id, path(inner, name, to_rate=True))))
        return path(inner, self._trace.facts.name, to_rate=True)[-1]

    def rate(self, inner: Layer, state: AnyState | None = None) -> Tensor:
        """Return this step's `lr` of the optimizer inside `inner` that updates this leaf.

        Give the inner state too, for a rate that depends on the leaf's role, as Muon's does.
        """
        owner = self.innermost(inner)
        if state is not None and isinstance(owner, RatesByRole):
            found, roles = records(state), dict[str, Role]()
            for index, layer in enumerate(layers(inner)):
                if layer is owner:  # It may serve several groups.
                    roles |= found[index].by_name
            return owner.leaf_rate(recorded(roles), self)
        if not isinstance(owner, HasRate):
            raise RuleError(
                f"a wrapper needs the rate of {type(owner).__name__}, which has no `lr`"
            )
        return self.values(owner.lr)[0]

    def outer_decay(self, rate: Tensor) -> Tensor | None:
        """Return the fraction by which wrappers want the parameter to decay, at a true rate.

        It is None unless the optimizer declares `applies_outer_decay`, and a wrapper has a decay.
        """
        decays = [Tensor(decay) * (rate if scaled else 1) for decay, scaled in self._call.decays]
        return functools.reduce(operator.add, decays) if decays else None

    def follow_edits(self, share: Tensor | float, *, magnifies: bool = False) -> None:
        """Say how the slots that `following` marks move if a user edits the new parameter.

        They move by `share` times the edit, as if the rule had made it. With a share of 1 − d, an
        average is one of projected weights. If the share may be above 1, say that it `magnifies`,
        read the slot with `offset`, and return it as the new parameter plus its new offset.
        """
        self._share = number(share), magnifies

    def offset(self, slot: Tensor, param: Tensor) -> Tensor:
        """Return `slot - param` for a slot that follows edits, without rounding the slot."""
        return Tensor(edits.offset(slot.node, param.node))

    def edited(self, state: State[Tensor, O], change: Tensor) -> State[Tensor, O]:
        """Return an inner state that has followed a change to the new parameter.

        A wrapper that projects calls this, so that an inner average is one of projected weights.
        """
        clock: Clock = clock_of(state)
        fields: dict[str, object] = {}
        for field in clock.followers:
            value = getattr(state, field)
            followed = Tensor(node.taken(value.node, clock.wrote)) + Tensor(clock.share) * change
            fields[field] = Tensor(node.where(clock.wrote, followed.node, value.node))
        for field, inner in split(state)[1].items():
            each = [self.edited(s, change) for s in (inner if type(inner) is tuple else [inner])]
            fields[field] = tuple(each) if type(inner) is tuple else each[0]
        return with_fields(state, **fields)

    def move(self, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """Return `new - old` for an inner update, in two parts: its step, and its decoupled decay.

        They are the inner rule's own terms, so nothing is lost to the parameter's rounding.
        """
        whole = moves.displacement(new.node, old.node)
        rest, decay = moves.without_decay(whole, old.node, self._trace.grads)
        return Tensor(rest), Tensor(decay)

    def applied(self, state: State[Tensor, O]) -> Tensor:
        """Return the condition that `update` applied an update in making this inner state."""
        return Tensor(clock_of(state).applied)

    def update(
        self,
        inner: O,
        grad: Tensor,
        state: State[Tensor, O],
        param: Tensor,
        *,
        when: Tensor | None = None,
        present: Tensor | None = None,
        weight: Tensor | None = None,
        only: Tensor | None = None,
        seed: Tensor | None = None,
        decay: tuple[Tensor, bool] | None = None,
    ) -> tuple[State[Tensor, O], Tensor]:
        """Run an inner optimizer's whole update.

        A wrapper's own slots and its own changes to the parameter take effect only if this
        applies an update to the leaf, so a wrapper needs no code for skipped calls or missing
        gradients. A wrapper that passes `when` sees every call, though, and the slots of one that
        has an `eval_rule` follow every update, also where the leaf has no gradient.

        Args:
            inner: The optimizer.
            grad: The gradient to give it.
            state: Its state.
            param: The parameter to give it.
            when: A condition, the same for every leaf, without which nothing inside changes.
            present: Whether the leaf has a gradient, for one gathered over several calls.
            weight: The weight to give it.
            only: A condition on elements, outside which its slots and the parameter stay.
            seed: A whole number, for rounding at random. Those of nested wrappers add up.
            decay: A weight decay for its `outer_decay`, and whether that scales with its rate.
        """
        call = self._call
        if when is not None:
            if when.node.scope > Scope.STEP:
                raise RuleError("`when` must be the same for every leaf; reduce it over the tree")
            self._decides = True
            call = attrs.evolve(call, reached=node.both(call.reached, condition(when)))
        if present is not None:
            if call.mask is not TRUE:
                raise RuleError(_LAZY_ACCUMULATION)
            listed = TRUE if call.listed is TRUE else None
            call = attrs.evolve(call, present=condition(present), listed=listed)
        if weight is not None:
            call = attrs.evolve(call, weight=number(weight))
        if only is not None:
            call = attrs.evolve(call, mask=node.both(call.mask, condition(only)))
        if seed is not None:
            call = attrs.evolve(call, seed=node.apply("add", call.seed, number(seed)))
        if decay is not None:
            call = attrs.evolve(call, decays=(*call.decays, (number(decay[0]), decay[1])))
        state, param = run_rule(self._trace, inner, grad, state, param, call)
        frame = context.frame()  # The leaf may have had its gradient in an earlier call.
        frame.present = node.either(frame.present, clock_of(state).moved)
        if self._averages:  # An outer wrapper's decay of a leaf that stays does not take effect.
            param = Tensor(node.where(clock_of(state).moved, param.node, self._trace.found))
        return state, param

    def evaluate(self, inner: O, state: State[Tensor, O], param: Tensor) -> Tensor:
        """Return the point that an inner optimizer would evaluate or ship."""
        return run_eval_rule(self._trace, inner, state, param, self._call)


_LAZY_ACCUMULATION = (
    "LazyRows and Accumulate cannot both handle a sparse gradient, since the rows listed in "
    "earlier calls are not kept; add up the Grads with + and drop Accumulate"
)


def run_rule(
    trace: Trace, optimizer: Layer, grad: Tensor, state: AnyState, param: Tensor, call: Call
) -> tuple[AnyState, Tensor]:
    """Trace one layer's rule, and make its results conditional on its being applied."""
    clock: Clock = clock_of(state)
    wraps = bool(inner_states(state))
    applied, moved = call.reached, node.both(call.reached, call.present)
    averages = wraps and optimizer.has_own_point
    step = Step(trace, clock, call, averages=averages)
    trace.grads.add(grad.node)
    with trace.frame(clock, applied if wraps else moved, call.present):
        result = cast("Any", optimizer).rule(grad, state, param, step)
    name = type(optimizer).__name__
    if not (isinstance(result, tuple) and len(result) == 2 and type(result[0]) is type(state)):
        raise RuleError(f"{name}.rule must return a {type(state).__name__} and the new parameter")
    new_state, new_param = result
    if call.mask is not TRUE and not wraps and not trace.frames[-1].elementwise:
        raise RuleError(
            f"LazyRows needs an elementwise rule, but {name} reduces over whole leaves; "
            "give the sparse leaves another optimizer with MultiOptimizer, or drop LazyRows"
        )
    if wraps:
        if call.mask is not TRUE and Scope.ELEMENT in [s.scope for s in clock.slots.values()]:
            raise RuleError(f"{name} must see every row of a leaf; put it outside LazyRows")
        inner = [clock_of(each) for each in inner_states(new_state)]
        if not inner or not all(isinstance(each, Clock) for each in inner):
            raise RuleError(f"{name}.rule must keep the inner state that step.update returns")
        applied = functools.reduce(node.either, [each.applied for each in inner])
        moved = functools.reduce(node.either, [each.moved for each in inner])
    decides, (share, magnifies) = step._decides, step._share  # noqa: SLF001
    counted = applied if averages else moved
    wrote = call.reached if decides else counted

    def gated(what: str, new: object, old: Tensor, scope: Scope, effective: Node) -> Tensor:
        if not isinstance(new, Tensor | float | int):
            raise RuleError(f"{name}.rule returned {new!r} for {what}, not a traced value")
        value = operand(new)
        if (value.scope is Scope.WHOLE) != (scope is Scope.WHOLE):
            raise RuleError(
                f"{name}.rule returned the wrong kind of value for {what}: a slot with its own "
                "shape takes, and is the only one to take, a result of ops.on_arrays for it"
            )
        if value.scope > scope:
            raise RuleError(
                f"{what} of {name} holds one value per {scope.name.lower()}, but its rule returned "
                f"one per {value.scope.name.lower()}; reduce it, or change the slot in `init`"
            )
        if scope is Scope.ELEMENT:
            value = node.where(call.mask, value, old.node)
        return Tensor(
            node.where(call.reached if scope is Scope.STEP else effective, value, old.node)
        )

    slots: dict[str, object] = {}
    for field, old in split(state)[0].items():
        new = getattr(new_state, field)
        if old is None and new is not None:
            raise RuleError(f"{name}.rule filled the slot {field!r}, which its `init` left as None")
        if old is not None:
            slot = clock.slots[field]
            value = gated(f"the slot {field!r}", new, old, slot.scope, wrote).node
            if slot.axes and not _is_reduced(value, slot.axes):
                raise RuleError(
                    f"the slot {field!r} of {name} is reduced along axes {sorted(slot.axes)}, but "
                    "its rule returned a value that varies along them"
                )
            slots[field] = Tensor(value)
    ticked = attrs.evolve(
        clock,
        step=(Tensor(clock.step) + Tensor(applied)).node,
        count=(Tensor(clock.count) + Tensor(counted)).node,
        applied=node.either(clock.applied, applied),
        moved=node.either(clock.moved, moved),
        share=share,
        magnifies=magnifies,
        wrote=node.either(clock.wrote, wrote),
        seed=call.seed,
    )
    new_param = gated(
        "the parameter", new_param, param, Scope.ELEMENT, call.reached if decides else moved
    )
    trace.afresh |= not wraps and not moves.is_moved(new_param.node, param.node)
    return with_fields(new_state, _clock=ticked, **slots), new_param


def _is_reduced(value: Node, along: axes.Axes) -> bool:
    return value.scope < Scope.ELEMENT or along <= axes.constant_axes([value])[value]


def inner_point(optimizer: Layer, state: AnyState, param: Tensor, step: Step) -> Tensor:
    """Return the point that the next layer on the leaf's route would evaluate, or `param`."""
    chosen = step.by_name(lambda name: id(optimizer.route(name)))
    for inner, its_state in zip(inner_optimizers(optimizer), inner_states(state), strict=True):
        if id(inner) == chosen:
            return step.evaluate(inner, its_state, param)
    return param


def run_eval_rule(
    trace: Trace, optimizer: Layer, state: AnyState, param: Tensor, call: Call
) -> Tensor:
    """Trace one layer's `eval_rule`. It has no say about a leaf that it has never updated."""
    clock: Clock = clock_of(state)
    step = Step(trace, clock, call)
    with trace.frame(clock, TRUE, TRUE):
        point = number(cast("Any", optimizer).eval_rule(state, param, step))
        otherwise = inner_point(optimizer, state, param, step) if optimizer.has_own_point else None
    has_seen = (Tensor(clock.count) > 0).node
    return Tensor(point if otherwise is None else node.where(has_seen, point, otherwise.node))
