"""Carry slots into 8 bits and out of them, for a run that goes on under another stack."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

from typedopt.arrays import Array, Layout, describe
from typedopt.arrays.blocks import from_blocks, to_blocks
from typedopt.checkpoint.keys import SCALES
from typedopt.errors import CheckpointError
from typedopt.graph import blocks
from typedopt.graph.precision import residual_limit

RESIDUAL = "_residual"


def _field(key: str) -> str:
    return key.split("/")[1]


def _scales_key(key: str) -> str:
    layer, field, *leaf = key.split("/", 2)
    return "/".join([layer, field + SCALES, *leaf])


def goes_with_storage(key: str) -> bool:
    """Tell whether it depends only on how values are stored that a state has a key."""
    return _field(key) == RESIDUAL or _field(key).endswith(SCALES)


def needs_recoding(found: str, wanted: str) -> bool:
    """Tell whether a slot can go from one dtype to another, but not by a plain conversion."""
    pair = {found, wanted}
    has_reals = any("float" in each for each in pair)
    return pair == {"int8", "int16"} or (blocks.DTYPE in pair and has_reals)


def scales_of(saved: Mapping[str, Array], key: str) -> Array:
    """Return the scales that go with the saved codes of a slot."""
    if (scales := saved.get(_scales_key(key))) is None:
        raise CheckpointError(f"the state has {key!r} in 8 bits, but not its scales")
    return scales


def _values(array: Array) -> Array:
    return cast("Layout", describe(array)).library.to_numpy(array)


def recoded(
    saved: Mapping[str, Array], source: str, key: str, dtype: str
) -> Iterator[tuple[str, NDArray[np.generic]]]:
    """Yield the arrays that hold a saved one's values in a dtype, with their keys.

    Args:
        saved: A state's arrays, by "layer/field" or "layer/field/leaf".
        source: The key of one of them.
        key: Its key in the new state.
        dtype: Its dtype there.
    """
    values = _values(saved[source])
    if values.dtype.name == blocks.DTYPE != dtype:
        values = from_blocks(values, _values(scales_of(saved, source)))
    elif _field(key) == RESIDUAL:
        values = np.rint(values * (residual_limit(dtype) / residual_limit(values.dtype.name)))
    if dtype == blocks.DTYPE != values.dtype.name:
        yield from zip((key, _scales_key(key)), to_blocks(values), strict=True)
    else:
        yield key, values.astype(dtype, copy=False)
