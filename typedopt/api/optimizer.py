"""The base class of every optimizer and wrapper."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Never, Protocol, Self, SupportsFloat, TypeVar, final, overload

from typedopt.backends import array
from typedopt.engine.analysis import Mode
from typedopt.engine.dispatch import Engine
from typedopt.engine.starting import public_init
from typedopt.graph.tensor import Tensor
from typedopt.spec.grad import Grad
from typedopt.spec.layers import Layer
from typedopt.spec.stack import Numbers
from typedopt.spec.state import Inits, State, StateOf, TrainState
from typedopt.tracer.step import Step, inner_point

P = TypeVar("P")
S = TypeVar("S")
K = TypeVar("K")
V = TypeVar("V")
P_contra = TypeVar("P_contra", contravariant=True)
S_co = TypeVar("S_co", covariant=True)
O = TypeVar("O", bound="Optimizer")

type Given[P] = SupportsFloat | Grad[P] | Grad[None] | None

# Looking up an enum's member takes a tenth of a microsecond.
_INPLACE, _PURE, _EVAL = Mode.INPLACE, Mode.PURE, Mode.EVAL


class Optimizer(Layer, abc.ABC):
    """An update rule and its hyperparameters. It is immutable, and keeps no state.

    A subclass is an `attrs.frozen` class that defines `init` and `rule`. A field that holds
    another optimizer makes it a wrapper.
    """

    __slots__ = ()
    _engine: Engine

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.has_own_point = cls.has_own_point or "eval_rule" in vars(cls)
        # attrs makes each class twice, the second time from the first one's attributes.
        own = vars(cls).get("init")
        if own and not hasattr(own, "wraps_own_init"):
            wrapped = public_init(own)
            vars(wrapped)["wraps_own_init"] = True
            setattr(cls, "init", wrapped)  # noqa: B010

    @abc.abstractmethod
    def init(self: O, params: P) -> State[P, O]:
        """Return the state before the first update.

        An implementation is given placeholders for the parameters. It makes its slots with
        `zeros_like`, `full_like`, `scalars_like` and `scalar`; `params` itself stands for a copy.
        """

    @abc.abstractmethod
    def rule(self, grad: Tensor, state: Never, param: Tensor, step: Step) -> tuple[object, Tensor]:
        """Return one leaf's new state and parameter. It must be pure: it is traced, not run.

        An implementation declares `state` as its own state class, with `Tensor` for `P`. To
        call another optimizer's rule, use `step.update`.
        """

    def eval_rule(self, state: Never, param: Tensor, step: Step) -> Tensor:
        """Return one leaf's point to evaluate: by default the inner optimizer's, or `param`."""
        return inner_point(self, state, param, step)

    # The later overloads admit None for a leaf's gradient, where a type can say so.
    @overload
    def update(
        self,
        grads: Grad[P],
        state: StateOf[P, Self, S],
        params: P,
        *,
        weight: float | None = None,
        **inputs: Given[P],
    ) -> tuple[S, P]: ...
    @overload
    def update(
        self,
        grads: Grad[dict[K, V | None]],
        state: StateOf[dict[K, V], Self, S],
        params: dict[K, V],
        *,
        weight: float | None = None,
        **inputs: Given[dict[K, V | None]],
    ) -> tuple[S, dict[K, V]]: ...
    @overload
    def update(
        self,
        grads: Grad[list[V | None]],
        state: StateOf[list[V], Self, S],
        params: list[V],
        *,
        weight: float | None = None,
        **inputs: Given[list[V | None]],
    ) -> tuple[S, list[V]]: ...
    @final
    def update(
        self,
        grads: Grad[Any],
        state: StateOf[P, Self, S],
        params: P,
        *,
        weight: float | None = None,
        **inputs: Given[Any],
    ) -> tuple[S, P]:
        """Return the new state and parameters. They share no memory with the arguments.

        Args:
            grads: The gradient at `params`.
            state: The state, from `init` or from the last update.
            params: The parameters.
            weight: How much this micro-batch counts in the mean that `Accumulate` takes.
            **inputs: What the stack's layers declare: a number such as `loss`, or a `Grad`.
        """
        try:
            engine = self._engine
        except AttributeError:
            engine = self._start()
        tree, numbers = engine.stack.bundled(grads, weight, inputs) if inputs else (grads, weight)
        result: tuple[S, P] = engine.run(_PURE, tree, state, params, numbers)
        return result

    @overload
    def update_inplace(
        self,
        grads: Grad[P],
        state: State[P, Self],
        params: P,
        *,
        weight: float | None = None,
        **inputs: Given[P],
    ) -> None: ...
    @overload
    def update_inplace(
        self,
        grads: Grad[dict[K, V | None]],
        state: State[dict[K, V], Self],
        params: dict[K, V],
        *,
        weight: float | None = None,
        **inputs: Given[dict[K, V | None]],
    ) -> None: ...
    @overload
    def update_inplace(
        self,
        grads: Grad[list[V | None]],
        state: State[list[V], Self],
        params: list[V],
        *,
        weight: float | None = None,
        **inputs: Given[list[V | None]],
    ) -> None: ...
    @final
    def update_inplace(
        self,
        grads: Grad[Any],
        state: State[P, Self],
        params: P,
        *,
        weight: float | None = None,
        **inputs: Given[Any],
    ) -> None:
        """Do as `update`, bit for bit, but overwrite the arrays of `state` and `params`."""
        try:
            engine = self._engine
        except AttributeError:
            engine = self._start()
        tree, numbers = engine.stack.bundled(grads, weight, inputs) if inputs else (grads, weight)
        engine.run(_INPLACE, tree, state, params, numbers)

    @final
    def eval_params(self, state: State[P, Self], params: P) -> P:
        """Return the point to evaluate or ship, such as an average, in new arrays."""
        engine: Engine = getattr(self, "_engine", None) or self._start()
        result: P = engine.run(_EVAL, None, state, params, None)[0]
        return result

    @final
    def iterate(
        self, params: P, grad_fn: Callable[[P], Grad[P]], *, state: State[P, Self] | None = None
    ) -> Iterator[TrainState[P, Self]]:
        """Yield the starting point, and then the result of each update, without end.

        Args:
            params: The parameters to start from. They are not changed.
            grad_fn: Returns the gradient at given parameters. It is called only on demand.
            state: The state to resume from.
        """
        current = self.init(params) if state is None else state
        while True:
            yield TrainState(current, params)
            current, params = self.update(grad_fn(params), current, params)

    def _start(self) -> Engine:
        object.__setattr__(self, "_engine", Engine(self))
        return self._engine


class _Counts(Protocol):
    @property
    def step(self) -> int: ...


class Concrete(Inits[P_contra, S_co], Protocol):
    """An optimizer of a known class, which `Optimizer` and a type variable do not match."""

    def rule(self, grad: Tensor, state: Never, param: Tensor, step: Step) -> tuple[_Counts, Tensor]:
        """Return a state, where `Optimizer.rule` promises only an object."""


def inherit_plans(new: Optimizer, old: Optimizer, numbers: Mapping[int, Numbers] | None) -> None:
    """Start an optimizer's successor, which with `numbers` differs from it in those alone."""
    engine: Engine | None = getattr(old, "_engine", None)
    if numbers is not None:
        engine = engine or old._start()  # noqa: SLF001
        object.__setattr__(
            new, "_engine", engine.with_stack(engine.stack.with_numbers(new, numbers))
        )
    elif engine and engine.stack.transient:  # No cache would keep its plans.
        new._start()  # noqa: SLF001


def reference_update(
    optimizer: O,
    grads: Grad[P],
    state: StateOf[P, O, S],
    params: P,
    *,
    weight: float | None = None,
    **inputs: Given[P],
) -> tuple[S, P]:
    """Do as `optimizer.update`, one array operation at a time, just as the rules wrote them."""
    engine = Engine(optimizer, array.build)
    tree, numbers = engine.stack.bundled(grads, weight, inputs) if inputs else (grads, weight)
    result: tuple[S, P] = engine.run(Mode.LITERAL, tree, state, params, numbers)
    return result
