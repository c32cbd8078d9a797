"""Store an inner state's moments in fewer bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeGuard, TypeVar, cast, final

import attrs
import numpy as np

from typedopt import trees
from typedopt.arrays import Array, Layout, describe
from typedopt.arrays.blocks import Codec, to_blocks
from typedopt.graph import blocks
from typedopt.graph.node import Scope
from typedopt.spec.slots import Slot, map_slots
from typedopt.spec.state import O, State, split, with_fields

P = TypeVar("P")


@final
@attrs.frozen(eq=False)
class Blocks(trees.Record, Generic[P]):
    """What a state has in the place of a moment that is stored in 8 bits. See `dequantized`.

    Attributes:
        codes: A byte for each element, or the plain values of a leaf that has no blocks.
        scales: A byte for each block, or None for such a leaf.
    """

    codes: P
    scales: P


def _decoded(codes: Array, scales: Array) -> Array:
    if scales is None:
        return codes
    layout = cast("Layout", describe(codes))
    if spread := layout.spread:
        parts = spread.unwrap(codes), spread.of_shape(tuple(scales.shape)).unwrap(scales)
        return spread.wrap(_decoded(*parts), codes)
    return Codec(layout.library, codes, layout.shape).decode(codes, scales)


def dequantized(moment: P) -> P:
    """Return a moment of a state as a tree of floats, whether or not `Quantized` has packed it.

    Type checkers see a packed moment as a tree too, so read it only through this function.
    """
    if not isinstance(moment, Blocks):
        return moment
    structure, _, codes = trees.flatten(moment.codes)
    values = map(_decoded, codes, trees.flatten(moment.scales).leaves)
    return cast("P", trees.unflatten(moment.codes, structure, values))


def in_full_precision(slots: P) -> P:
    """In an `init`: mark slots that `Quantized` must leave alone, since 5% of noise is too much."""
    return map_slots(lambda slot: attrs.evolve(slot, delicate=True), slots)


def _is_moment(slot: Slot | None) -> TypeGuard[Slot]:
    """Tell whether a slot is real and elementwise, and no copy of the parameter."""
    if slot is None or slot.fill is None:
        return False
    return slot.scope is Scope.ELEMENT and "float" in slot.dtype


def _with_moments(state: State[P, O], narrowed: Callable[[P], object]) -> State[P, O]:
    """Replace each field of the innermost optimizers that holds moments."""

    def within(value: Any) -> object:
        return tuple(map(within, value)) if type(value) is tuple else _with_moments(value, narrowed)

    own, inner = split(state)
    if inner:
        return with_fields(state, **{field: within(value) for field, value in inner.items()})
    chosen = [f for f, value in own.items() if any(map(_is_moment, trees.flatten(value).leaves))]
    return with_fields(state, **{field: narrowed(own[field]) for field in chosen})


def _halved(slot: Slot) -> Slot:
    return attrs.evolve(slot, dtype="bfloat16") if _is_moment(slot) else slot


def in_bfloat16(state: State[P, O]) -> State[P, O]:
    """In an `init`: an inner state whose innermost optimizers keep their slots in bfloat16.

    Copies of the parameters, scalars, complex slots and the slots of wrappers stay as they are.
    """
    return _with_moments(state, functools.partial(map_slots, _halved))


def in_8_bits(state: State[P, O], min_size: int) -> State[P, O]:
    """In an `init`: as `in_bfloat16`, but in `Blocks`, for leaves of at least so many elements.

    What holds weights or given values stays as it is too, and so do slots `in_full_precision`.
    """

    def parts(slot: Slot) -> tuple[Slot, Slot | None]:
        is_exact = slot.delicate or slot.remembers or slot.initial is not None
        is_small = math.prod(slot.shape) < max(min_size, 2)
        if is_exact or is_small or not (_is_moment(slot) and math.isfinite(slot.fill or 0)):
            return slot, None
        shape = blocks.shape_of_scales(slot.shape)
        if not _has_whole_blocks(slot, shape):
            return _halved(slot), None
        code, scale = _bytes_for(slot.fill)
        codes = attrs.evolve(slot, dtype=blocks.DTYPE, fill=code)
        return codes, attrs.evolve(
            codes, scope=Scope.WHOLE, shape=shape, fill=scale, per_block=True
        )

    def narrowed(slots: P) -> Blocks[P]:
        if isinstance(slots, Blocks):  # A wrapper further in has decided.
            return slots
        codes = map_slots(lambda slot: parts(slot)[0], slots)
        return Blocks(codes, map_slots(lambda slot: parts(slot)[1], slots))

    return _with_moments(state, narrowed)


@functools.lru_cache(maxsize=16)
def _bytes_for(fill: float) -> list[int]:
    return [each.item() for each in to_blocks(np.array([fill], np.float32))]


def _has_whole_blocks(slot: Slot, scales: tuple[int, ...]) -> bool:
    """Tell whether processes that hold parts of a leaf can hold the like parts of its scales.

    For the first axis, which `fully_shard` cuts, that must not depend on how many they are.
    """
    last = len(scales) - 1
    return all(
        axis < last or (0 < axis == last and slot.shape[axis] % parts == scales[axis] % parts == 0)
        for axis, parts in slot.cuts
    )
