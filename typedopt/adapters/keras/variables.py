"""Keras variables as a tree of parameters, and more of them as its state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import attrs
import numpy as np

from typedopt import trees
from typedopt.adapters.keras import private, tensors
from typedopt.adapters.keras.loads import Loads
from typedopt.api.optimizer import Optimizer
from typedopt.arrays import Array, Layout, describe
from typedopt.arrays.symbolic import is_symbolic
from typedopt.backends import interrupts
from typedopt.checkpoint.keys import NEW_IN_FORMAT_2, layer_keys, stored_field
from typedopt.spec.conventions import roles_by_convention
from typedopt.spec.inventory import survey
from typedopt.spec.layers import inner_optimizers, layers
from typedopt.spec.roles import Role
from typedopt.spec.slots import Slot
from typedopt.spec.state import (
    COUNTS,
    STEP,
    AnyState,
    clock_of,
    residual_of,
    shares_of,
    split,
    state_layers,
)
from typedopt.stubs.keras import Variable, keras
from typedopt.tracer.template import template_of

Tree = tuple[Array, ...]
Assign = Callable[[Variable, Array], object]


@functools.lru_cache(maxsize=256)
def _tree_class(names: tuple[str, ...]) -> type[Tree]:
    """Return a named tuple whose fields are variables' paths, which may repeat.

    A dict would be sorted by name, and Keras numbers its layers anew in each process.
    """
    return type("Variables", (tuple,), {"_fields": names, "__slots__": ()})


class Field(NamedTuple):
    """One of a state's arrays, with the number of its layer and the name of its field."""

    layer: int
    name: str
    slot: Slot


def _in_file_order(template: AnyState) -> list[Field]:
    """List a state's arrays. Format 1 and `tf.train.Checkpoint` go by position, so this is fixed.

    It goes by layer from the outermost, then by the field's name, then by variable. The fields
    that format 1 lacked come last.
    """
    found = []
    for number, layer in enumerate(state_layers(template)):
        fields = {"_clock": clock_of(layer), "_residual": residual_of(layer), **split(layer)[0]}
        fields["_share"] = shares_of(layer)
        for name in sorted(fields):
            slots = filter(None, trees.flatten(fields[name]).leaves)
            found += [Field(number, stored_field(name, slot), slot) for slot in slots]
    return sorted(found, key=lambda each: each.name in NEW_IN_FORMAT_2)


class Variables:
    """The variables that a stack trains, and those that hold its state.

    Attributes:
        stack: The stack.
        given: The model's.
        weights: The same, with None for each that Keras overwrites with its gradient.
        trained: Those that the stack does not freeze, by leaf.
        names: The leaves' names.
        has_own_point: Whether the stack has a point to evaluate other than the weights.
        tree: The class of the trees of parameters and of gradients.
        fields: The state's arrays, by a key in which a leaf has its number.
        slots: Their variables, by position among the state's leaves.
        loads: What watches the weights, if the state remembers them.
    """

    def __init__(
        self,
        stack: Optimizer,
        weights: Sequence[Variable],
        names: Sequence[str],
        recorded: Callable[[int], Mapping[str, Role]],
    ) -> None:
        self.stack, self.given, self.names = stack, list(weights), list(names)
        self.weights = [
            None if isinstance(v, Variable) and v.overwrite_with_gradient else v for v in weights
        ]
        self.has_own_point = any(each.has_own_point for each in layers(stack))
        self.tree = _tree_class(tuple(names))
        # No value is read, since Keras may build inside a trace.
        stand_ins = [
            None if v is None else np.broadcast_to(np.zeros((), tensors.dtype_of(v)), (*v.shape,))
            for v in self.weights
        ]
        inventory = survey(self.tree(stand_ins))
        told = functools.partial(roles_by_convention, inventory, outputs_last=True)
        self.template = template_of(stack, attrs.evolve(inventory, told=told, recorded=recorded))
        self.trained = {leaf: weights[leaf] for leaf in clock_of(self.template.state).counted}
        keys = layer_keys(stack, self.template, survey(stand_ins))
        self.fields = {_key(keys, each): each for each in _in_file_order(self.template.state)}
        self.slots: dict[int, Variable] = {}
        remembers = any(each.slot.remembers for each in self.fields.values())
        self.loads = Loads(self.trained) if remembers else None
        self._every: list[Variable] = []
        self._tensors: list[Array] = []
        self._trees: tuple[AnyState, Tree] | None = None

    def allocate(self, add_variable: Callable[..., Variable]) -> None:
        """Make the state's variables."""
        for number, field, slot in self.fields.values():
            name, layout = f"layer{number}_{field.lstrip('_')}", None
            owner = None if slot.leaf is None else self.weights[slot.leaf]
            if owner is not None and tuple(owner.shape) == slot.shape:
                # A distribution may go by the name, so only a slot that fits it has the owner's.
                name = f"{tensors.path_of(owner).replace('/', '_')}_{name}"
                layout = private.layout_of(owner)
            elif owner is not None:
                name = f"{name}_{slot.leaf}"
            self.slots[slot.position] = add_variable(
                slot.shape, _initializer(slot, owner), _storage(slot), layout=layout, name=name
            )
        self._every = [*(v for v in self.weights if v is not None), *self.slots.values()]
        if self.loads:
            self.loads.allocate(add_variable)

    def share(self, old: Variables) -> bool:
        """Take another stack's variables in place of new ones, if they fit. Say if they do."""
        has_values = any(each.slot.initial is not None for each in self.fields.values())
        if has_values or self.fields != old.fields:
            return False
        self.slots, self.loads, self._every = old.slots, old.loads, old._every
        return True

    def keyed(self) -> dict[str, Variable]:
        """Return all the variables that `allocate` made."""
        state = {key: self.slots[each.slot.position] for key, each in self.fields.items()}
        return state | (self.loads.variables if self.loads else {})

    def step(self, layer: int) -> Array:
        """Return the number of updates that one of the state's layers has applied."""
        clock = clock_of(list(state_layers(self.template.state))[layer])
        return tensors.read(self.slots[clock.position])[STEP]

    def params(self) -> Tree:
        """Return the parameters, made of the variables' current values."""
        return self.tree(None if v is None else tensors.read(v) for v in self.weights)

    def state(self, loaded: Array = None) -> AnyState:
        """Return the state, restarted for the leaves that a vector from `loads` marks."""
        values = {at: tensors.read(variable) for at, variable in self.slots.items()}
        values |= self._restarted(loaded)
        return self.template.filled(map(values.get, range(len(self.template.flat.leaves))))

    def initial(self, slot: Slot) -> Array:
        """Return what a slot starts at."""
        owner = None if slot.leaf is None else self.weights[slot.leaf]
        return _initializer(slot, owner)(slot.shape, _storage(slot))

    def _restarted(self, loaded: Array) -> dict[int, Array]:
        """Do as `restart` does, by position, but for leaves that a trace may choose."""
        if loaded is None or not (is_symbolic(loaded) or keras.ops.any(loaded)):
            return {}
        rows, each_row, new = cast("Loads", self.loads).rows, tensors.entries(loaded), {}

        def reset(slot: Slot, where: Array, start: Array) -> None:
            kept = tensors.read(self.slots[slot.position])
            new[slot.position] = keras.ops.where(where, start, kept)

        for *_, slot in self.fields.values():
            if slot.remembers:
                reset(slot, each_row[rows[cast("int", slot.leaf)]], self.initial(slot))
        for layer, own in zip(layers(self.stack), state_layers(self.template.state), strict=True):
            if layer.has_own_point and inner_optimizers(layer):
                clock = clock_of(own)
                entries = [0] * COUNTS + [rows[leaf] for leaf in clock.counted]
                is_count = keras.ops.convert_to_tensor(np.arange(len(entries)) >= COUNTS)
                reset(clock, keras.ops.take(loaded, entries) & is_count, self.initial(clock))
        return new

    def restart(self, loaded: Array) -> bool:
        """Write that state into the variables, outside a trace. Tell whether anything changed."""
        new = self._restarted(loaded)
        with interrupts.deferred():
            for position, value in new.items():
                self.slots[position].assign(value)
        return bool(new)

    def catch_up(self) -> None:
        """Let the weights that were loaded since the last step stand."""
        if self.loads and self.restart(self.loads.found()):
            self.loads.accept()

    def live(self) -> tuple[AnyState, Tree]:
        """Return the state and the parameters, as the torch tensors inside the variables."""
        current = list(map(private.tensor_in, self._every))
        if self._trees is None or not all(map(operator.is_, current, self._tensors)):
            self._trees, self._tensors = (self.state(), self.params()), current
        return self._trees

    def changes(self, state: AnyState, params: Tree) -> Iterator[tuple[Variable, Array]]:
        """Pair each variable that a step may change with its value in a step's result."""
        leaves = trees.flatten(state).leaves
        for position, variable in self.slots.items():
            yield variable, leaves[position]
        for leaf, variable in self.trained.items():
            yield variable, params[leaf]


def _key(layers: Sequence[str], field: Field) -> str:
    """Name an array by its layer, its field and the leaves for which it has values."""
    leaves = field.slot.counted or ([] if field.slot.leaf is None else [field.slot.leaf])
    return "/".join([layers[field.layer], field.name, *map(str, leaves)])


def _storage(slot: Slot) -> str:
    probe = cast("Layout", describe(keras.ops.zeros(())))
    return probe.library.storage(slot.dtype, probe.device)


def _initializer(slot: Slot, owner: Variable | None) -> Callable[..., Array]:
    def initial(shape: tuple[int, ...], dtype: str) -> Array:
        if slot.initial is not None:
            return keras.ops.convert_to_tensor(slot.initial.copy(), dtype)
        if slot.fill is not None:
            return keras.ops.full(shape, np.array(slot.fill, dtype).item(), dtype)
        value = tensors.read(owner)
        return cast("Layout", describe(value)).library.copy(value, dtype)

    return initial
