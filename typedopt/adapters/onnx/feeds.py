"""The named arrays that an exported step takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from typedopt import trees
from typedopt.api.optimizer import Optimizer
from typedopt.arrays import Array, library_of
from typedopt.checkpoint.arrays import state_from_arrays, state_to_arrays
from typedopt.checkpoint.keys import require_distinct_names
from typedopt.errors import TreeError
from typedopt.spec.grad import Grad
from typedopt.spec.inventory import Inventory, gradient_layout, summary, survey
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.state import State, TrainState

P = TypeVar("P")
O = TypeVar("O", bound=Optimizer)
type Feeds = dict[str, NDArray[np.generic]]

PARAMS, STATE, GRADS = "params/", "state/", "grads/"


def leaf_names(inventory: Inventory, prefix: str) -> dict[int, str]:
    """Name the feed of each floating-point leaf. The other leaves have none."""
    require_distinct_names(inventory)
    return {leaf: prefix + inventory.flat.names[leaf] for leaf in inventory.layouts}


def to_feeds(optimizer: O, state: State[P, O], params: P) -> Feeds:
    """Copy the parameters and the state into feeds, in the order of an exported step's outputs."""
    inventory = survey(params)
    arrays = {
        name: inventory.flat.leaves[leaf] for leaf, name in leaf_names(inventory, PARAMS).items()
    }
    arrays |= {STATE + key: each for key, each in state_to_arrays(optimizer, state, params).items()}
    return {name: np.array(_numpy(name, each), order="C") for name, each in arrays.items()}


def grad_feeds(grads: Grad[P], params: P) -> Feeds:
    """Return the feeds of a gradient, in its parameters' dtypes. They may share its memory."""
    if not isinstance(cast("object", grads), Grad):
        raise TypeError(f"got {summary(grads)} where the gradient belongs; wrap it as Grad(tree)")
    inventory = survey(params)
    cure = "a gradient has the structure of the parameters"
    leaves = trees.leaves_like(
        inventory.flat.structure, grads.tree, "gradient", cure, optional=True
    )
    feeds = {}
    for leaf, name in leaf_names(inventory, GRADS).items():
        if leaves[leaf] is None or isinstance(leaves[leaf], RowsLeaf):
            raise TreeError(f"{name!r} is missing or sparse; an exported step takes dense arrays")
        layout = inventory.layouts[leaf]
        gradient_layout(leaves[leaf], layout, inventory.flat.names[leaf])
        feeds[name] = _numpy(name, leaves[leaf]).astype(layout.dtype, copy=False)
    return feeds


def from_feeds(
    optimizer: O, feeds: Mapping[str, NDArray[np.generic]], params: P
) -> TrainState[P, O]:
    """Copy feeds back into a state and parameters. `params` is a template, and is not changed."""
    inventory = survey(params)
    leaves = list(inventory.flat.leaves)
    for leaf, name in leaf_names(inventory, PARAMS).items():
        layout, values = inventory.layouts[leaf], _numpy(name, feeds.get(name))
        if (values.shape, values.dtype.name) != (layout.shape, layout.dtype):
            raise TreeError(
                f"{name!r} is {values.dtype.name} of shape {values.shape}, but the template has "
                f"{layout.dtype} of shape {layout.shape}; pass the parameters that were exported"
            )
        leaves[leaf] = layout.library.from_numpy(values, leaves[leaf])
    arrays = {name.removeprefix(STATE): feeds[name] for name in feeds if name.startswith(STATE)}
    state = state_from_arrays(optimizer, arrays, params)
    return TrainState(state, trees.unflatten(params, inventory.flat.structure, leaves))


def _numpy(name: str, array: Array) -> NDArray[np.generic]:
    library = library_of(array)
    if library is None:
        raise TreeError(f"{name!r} is {summary(array)}; pass an array")
    return library.to_numpy(array)
