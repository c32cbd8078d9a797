"""Store an inner state's moments in fewer bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, final

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from typedopt import trees
from typedopt.arrays import library_of
from typedopt.arrays.blocks import from_blocks, to_blocks
from typedopt.graph import blocks
from typedopt.graph.node import Scope
from typedopt.spec.slots import Slot, map_slots
from typedopt.spec.state import O, State, split, with_fields

P = TypeVar("P")


@final
@attrs.frozen(eq=False)
class Blocks(trees.Record):
    """One leaf of a slot in 8 bits. `numpy.asarray` gives its values, in float32."""

    codes: Any
    scales: Any

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        library = library_of(self.codes)
        assert library is not None
        return np.asarray(from_blocks(*map(library.to_numpy, (self.codes, self.scales))), dtype)


def in_full_precision(slots: P) -> P:
    """In an `init`: mark slots that `Quantized` must leave alone, since 5% of noise is too much."""
    return map_slots(lambda slot: attrs.evolve(slot, delicate=True), slots)


def _with_moments(state: State[P, O], narrowed: Callable[[Slot], object]) -> State[P, O]:
    """Replace the real, elementwise slots of the innermost optimizers, but for copies."""

    def visit(slot: Slot | None) -> object:
        is_moment = slot and slot.scope is Scope.ELEMENT and slot.fill is not None
        return narrowed(slot) if slot and is_moment and "float" in slot.dtype else slot

    def within(value: Any) -> object:
        return tuple(map(within, value)) if type(value) is tuple else _with_moments(value, narrowed)

    own, inner = split(state)
    if inner:
        return with_fields(state, **{field: within(value) for field, value in inner.items()})
    return with_fields(state, **{f: trees.map_leaves(visit, value) for f, value in own.items()})


def in_bfloat16(state: State[P, O]) -> State[P, O]:
    """In an `init`: an inner state whose innermost optimizers keep their slots in bfloat16.

    Copies of the parameters, scalars, complex slots and the slots of wrappers stay as they are.
    """
    return _with_moments(state, _halved)


def _halved(slot: Slot) -> Slot:
    return attrs.evolve(slot, dtype="bfloat16")


def in_8_bits(state: State[P, O], min_size: int) -> State[P, O]:
    """In an `init`: as `in_bfloat16`, but in `Blocks`, for leaves of at least so many elements.

    What holds weights or given values stays as it is too, and so do slots `in_full_precision`.
    """

    def narrowed(slot: Slot) -> Slot | Blocks:
        is_exact = slot.delicate or slot.remembers or slot.initial is not None
        if (
            is_exact
            or math.prod(slot.shape) < max(min_size, 2)
            or not math.isfinite(slot.fill or 0)
        ):
            return slot
        shape = blocks.shape_of_scales(slot.shape)
        if not _has_whole_blocks(slot, shape):
            return _halved(slot)
        code, scale = (each.item() for each in to_blocks(np.array([slot.fill], np.float32)))
        codes = attrs.evolve(slot, dtype=blocks.DTYPE, fill=code)
        scales = attrs.evolve(codes, scope=Scope.WHOLE, shape=shape, fill=scale, per_block=True)
        return Blocks(codes, scales)

    return _with_moments(state, narrowed)


def _has_whole_blocks(slot: Slot, scales: tuple[int, ...]) -> bool:
    """Tell whether processes that hold parts of a leaf can hold the like parts of its scales.

    For the first axis, which `fully_shard` cuts, that must not depend on how many they are.
    """
    last = len(scales) - 1
    return all(
        axis < last or (0 < axis == last and slot.shape[axis] % parts == scales[axis] % parts == 0)
        for axis, parts in slot.cuts
    )
