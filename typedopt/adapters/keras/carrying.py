"""Give one stack's variables the values of another's, which may have had other wrappers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from typedopt.adapters.keras import tensors
from typedopt.adapters.keras.variables import Variables
from typedopt.arrays import Array
from typedopt.checkpoint.keys import NEW_IN_FORMAT_2
from typedopt.checkpoint.recoding import recoded
from typedopt.checkpoint.rewrapping import carried_keys
from typedopt.errors import CheckpointError


def _entries(key: str) -> list[str] | None:
    """Return the keys that checkpoints have for the entries of a clock or of a vector of shares."""
    layer, field, *leaves = key.split("/")
    if field == "_clock":
        return [f"{layer}/_step", f"{layer}/_applied", *(f"{layer}/_count/{n}" for n in leaves)]
    return [f"{layer}/_share/{leaf}" for leaf in leaves] if field == "_share" else None


def carried(
    saved: Mapping[str, Array], new: Variables, *, drop: bool, whole_layers: bool = False
) -> dict[str, Array]:
    """Return a value for each of a stack's variables: a saved one, or else its initial one.

    Args:
        saved: NumPy arrays, under the keys of `Variables.keyed`.
        new: The variables to go on with. They are only read.
        drop: Whether saved slots may be left behind.
        whole_layers: Whether to refuse a layer that would be filled only in part.
    """
    flat: dict[str, Array] = {}
    for key in filter(lambda each: "/" in each, saved):
        entries = _entries(key)
        flat |= (
            {key: saved[key]} if entries is None else dict(zip(entries, saved[key], strict=True))
        )
    wanted = {key: _entries(key) for key in new.fields}
    every = [each for key, entries in wanted.items() for each in entries or [key]]
    sources = carried_keys(flat, every, drop=drop)
    values: dict[str, Array] = {}
    for key, entries in wanted.items():
        if entries is None and key in sources:
            values.update(recoded(flat, sources[key], key, new.fields[key].slot.dtype))
    continued = {key.partition("/")[0] for key in sources if "/_count/" in key}
    for key in every if whole_layers else ():
        layer, field, *_ = key.split("/")
        is_given = key in sources or key in values  # Scales come of converting their slot.
        if not is_given and layer in continued and field not in NEW_IN_FORMAT_2:
            raise CheckpointError(f"nothing was saved for {key!r}")
    for key, entries in wanted.items():
        if entries is not None:
            values[key] = np.array([flat[sources[e]] if e in sources else 0 for e in entries])
        elif key not in values:
            values[key] = new.initial(new.fields[key].slot)
    return values | (new.loads.carried(saved) if new.loads else {})


def carried_over(old: Variables, new: Variables, *, drop: bool) -> dict[str, Array]:
    """Do so from live variables. Values that the new stack brings, such as bounds, win."""
    saved = {key: tensors.to_host(each).copy() for key, each in old.keyed().items()}
    values = carried(saved, new, drop=drop)
    before = [each for *_, each in old.fields.values()]
    for key, (*_, slot) in new.fields.items():
        alike = [e.initial for e in before if e.leaf == slot.leaf and e.initial is not None]
        if slot.initial is not None and not any(np.array_equal(e, slot.initial) for e in alike):
            values[key] = new.initial(slot)
    return values
