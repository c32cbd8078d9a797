"""An optimizer's variables in a `.keras` or `.weights.h5` file.

Keras numbers them. Format 2 adds a header with a key for each number, so that the state of another
stack is never taken for this one's, and the training point if the model holds the other.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from typedopt.adapters.keras import carrying, tensors
from typedopt.adapters.keras.config import FORMAT, require_format
from typedopt.adapters.keras.naming import layers_by_label
from typedopt.adapters.keras.private import Store, child_store
from typedopt.adapters.keras.swapping import Aside
from typedopt.adapters.keras.variables import Variables
from typedopt.arrays import Array
from typedopt.checkpoint.keys import NEW_IN_FORMAT_2
from typedopt.checkpoint.roles import roles_to_config
from typedopt.errors import CheckpointError
from typedopt.stubs.keras import Variable

_HEADER = "typedopt"
# A `LossScaleOptimizer` saves its count, rate, streak and scale before its inner one's variables.
_SCALER_VARIABLES = 4
_SCALER = {"LossScale/streak": "2", "LossScale/factor": "3"}


class MisfitError(Exception):
    """A store holds no state for this stack and these variables."""


class Saved(NamedTuple):
    """Values for an optimizer's variables, and any training point that was aside."""

    values: list[tuple[Variable, Array]]
    aside: Aside | None


def _of_keras(every: Sequence[Variable], variables: Variables) -> dict[str, Variable]:
    """Name the variables of Keras' base class, which have only their order."""
    ours = set(map(id, variables.keyed().values()))
    return {f"keras{n}": each for n, each in enumerate(v for v in every if id(v) not in ours)}


def _shapes(variables: Variables) -> list[list[int]]:
    return [list(each.shape) for each in variables.given]


def _roles(variables: Variables) -> dict[str, list[list[int] | None]]:
    """List each layer's roles by leaf, since a variable may have another path next time."""
    labels = list(layers_by_label(variables.stack))
    return {
        labels[int(layer)]: [own.get(name) for name in variables.names]
        for layer, own in roles_to_config(variables.template.state).items()
    }


def _require_roles(saved: dict[str, list[list[int] | None]], variables: Variables) -> None:
    for label, roles in _roles(variables).items():
        for name, now, then in zip(variables.names, roles, saved.get(label, roles), strict=True):
            if now != then:
                raise MisfitError(
                    f"its {label.partition('.')[0]} gave {name!r} another role or other axes; "
                    "pass the `layout`, `batch_axes` and `adam_for` that it was saved with"
                )


def save(
    store: Store, every: Sequence[Variable], variables: Variables, aside: Aside | None
) -> None:
    """Write an optimizer's variables."""
    keyed = _of_keras(every, variables) | variables.keyed()
    header = {"format": FORMAT, "keys": list(keyed), "shapes": _shapes(variables)}
    header["roles"] = _roles(variables)
    for number, variable in enumerate(keyed.values()):
        store[str(number)] = tensors.to_host(variable).copy()
    if aside:
        header["aside"] = {"checksums": aside.checksums, "calls": aside.calls}
        for leaf, value in aside.weights.items():
            store[f"aside_{leaf}"] = value
    store[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)


def is_a_wrappers(store: Store, own: int) -> bool:
    """Tell whether a store is that of a Keras optimizer with so many scalars, around others."""
    keys, numbers = set(store.keys()), list(map(str, range(own)))
    is_numbered = _HEADER not in keys and len(keys) > own and keys.issuperset(numbers)
    return is_numbered and not any(np.shape(store[number]) for number in numbers)


def read(store: Store, every: Sequence[Variable], variables: Variables, *, scaler: bool) -> Saved:
    """Match a store with an optimizer's variables, and change nothing.

    The stack may have wrappers that the saved one lacked.

    Args:
        store: The store.
        every: All of the optimizer's variables.
        variables: Those of its stack.
        scaler: Whether it was saved within a `LossScaleOptimizer` that Keras has left out. An
            outermost `LossScale` then takes that one's scale.

    Raises:
        MisfitError: If they do not match.
    """
    theirs, scale = _of_keras(every, variables), {}
    if scaler and is_a_wrappers(store, _SCALER_VARIABLES):
        scale = {key: store[number] for key, number in _SCALER.items() if key in variables.fields}
        store = child_store(store, "inner_optimizer")
    if _HEADER in set(store.keys()):
        require_format(header := json.loads(bytes(store[_HEADER])))
    else:
        header = _header_of_format_1(store, theirs, variables, scaled=bool(scale))
    saved = {key: store[str(number)] for number, key in enumerate(header["keys"])}
    if header["shapes"] != _shapes(variables):
        raise MisfitError("it was saved for other trainable variables")
    _require_roles(header.get("roles", {}), variables)
    if {key for key in saved if key.startswith("keras")} != theirs.keys():
        raise MisfitError("it was saved with other options of Keras'")
    try:
        found = carrying.carried(saved, variables, drop=False, whole_layers=True) | scale
    except CheckpointError as error:
        raise MisfitError(f"it is of another stack: {str(error).partition(';')[0]}") from None
    for key, (*_, slot) in variables.fields.items():
        if slot.initial is not None:  # They are the stack's, such as bounds, and may be others now.
            found[key] = variables.initial(slot)
    keyed = theirs | variables.keyed()
    values = [(keyed[key], value) for key, value in found.items()]
    values += [(variable, saved[key]) for key, variable in theirs.items()]
    if any(np.shape(value) != tuple(variable.shape) for variable, value in values):
        raise MisfitError("its variables have other shapes")
    if "aside" not in header:
        return Saved(values, None)
    checksums = {int(leaf): each for leaf, each in header["aside"]["checksums"].items()}
    weights = {leaf: np.asarray(store[f"aside_{leaf}"]) for leaf in checksums}
    return Saved(values, Aside(weights, checksums, header["aside"]["calls"], kept=True))


def _header_of_format_1(
    store: Store, theirs: dict[str, Variable], variables: Variables, *, scaled: bool
) -> dict[str, Any]:
    """Return the header that fits a store which has none, if it is of this stack."""
    fields = {k: each for k, each in variables.fields.items() if each.name not in NEW_IN_FORMAT_2}
    # The outermost layer has the residuals, so a `LossScale` that was added has taken them over.
    keys = [k for k, each in fields.items() if not scaled or each.layer or each.name == "_residual"]
    if scaled:  # They follow its inner layer's clock.
        clock = next(k for k in keys if fields[k].name == "_clock")
        keys.insert(0, keys.pop(keys.index(clock)))
    expected = [*theirs.values(), *(variables.slots[fields[key].slot.position] for key in keys)]
    if len(store.keys()) != len(expected) or any(
        np.shape(store[str(number)]) != tuple(each.shape) for number, each in enumerate(expected)
    ):
        raise MisfitError(f"the file has {len(store.keys())} variables of another optimizer")
    return {"keys": [*theirs, *keys], "shapes": _shapes(variables)}
