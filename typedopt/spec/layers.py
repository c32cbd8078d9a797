"""The layers of a stack: what each may declare, and how to walk them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol, runtime_checkable

from typedopt.spec.hyper import Configured, Hyper, Patterns, fields_of
from typedopt.spec.inputs import Input
from typedopt.spec.roles import Role


class Layer(Configured):
    """An optimizer or a wrapper, as the modules that `Optimizer` is built on see it.

    Attributes:
        applies_outer_decay: Whether its rule applies `step.outer_decay`, since it would go wrong if
            a wrapper shrank the parameter by `lr` times the decay.
        inputs: What its rule takes from each call, beside the gradient.
        has_own_point: Whether it has its own `eval_rule`.
        routes_by_name: Whether `route` depends on the name.
    """

    __slots__ = ("_engine", "_starter")
    applies_outer_decay: ClassVar[bool] = False
    inputs: ClassVar[tuple[Input, ...]] = ()
    has_own_point: ClassVar[bool] = False
    routes_by_name: ClassVar[bool] = False

    def route(self, name: str) -> Layer | None:
        """Return where a leaf goes next: to an inner optimizer, to `self`, or None if frozen."""
        return next(iter(inner_optimizers(self)), self)

    def rate_route(self, name: str) -> Layer | None:
        """Do as `route`, but toward the optimizer whose rate sets the length of the leaf's move."""
        return self.route(name)


@runtime_checkable
class HasRate(Protocol):
    """A layer whose `lr` wrappers, groups and frameworks may read and set."""

    @property
    def lr(self) -> Hyper:
        """The learning rate."""


@runtime_checkable
class HasDecay(Protocol):
    """A layer whose `weight_decay` groups may set, and which frameworks must not repeat."""

    @property
    def weight_decay(self) -> Hyper:
        """The coefficient."""


@runtime_checkable
class ExcludesFromDecay(HasDecay, Protocol):
    """Such a layer, if it spares some leaves."""

    @property
    def exclude_from_weight_decay(self) -> Patterns:
        """Those leaves."""


@runtime_checkable
class Remarks(Protocol):
    """A layer that treats leaves differently, and tells `describe` how."""

    def remark(self, name: str, shape: tuple[int, ...], role: Role) -> str:
        """Say in a few words what is done with a leaf, or nothing."""


@runtime_checkable
class NarrowsResidual(Protocol):
    """A layer that keeps less of what rounding drops from a 16-bit parameter."""

    def residual_bits(self, size: int) -> int:
        """Return 16, 8 or 0, for a leaf of so many elements. Of several, the least counts."""


def _within(values: Iterable[object], found: list[Layer]) -> list[Layer]:
    for value in values:
        if isinstance(value, Layer):
            found.append(value)
        elif isinstance(value, tuple):
            _within(value, found)
    return found


def holds_layers(value: object) -> bool:
    """Tell whether a field's value is an optimizer, or has one in tuples."""
    return bool(_within([value], []))


def inner_optimizers(optimizer: Layer) -> list[Layer]:
    """List the optimizers directly inside one."""
    fields = fields_of(type(optimizer))
    return _within([getattr(optimizer, each.name) for each in fields if not each.interval], [])


def layers(optimizer: Layer) -> Iterator[Layer]:
    """Yield an optimizer and all those inside it, outermost first."""
    yield optimizer
    for inner in inner_optimizers(optimizer):
        yield from layers(inner)


def path(optimizer: Layer, name: str, *, to_rate: bool = False) -> list[Layer]:
    """List the layers that a leaf passes through, outermost first. A frozen leaf has none."""
    visited = [optimizer]
    while (
        inner := (visited[-1].rate_route if to_rate else visited[-1].route)(name)
    ) is not visited[-1]:
        if inner is None:
            return []
        visited.append(inner)
    return visited
