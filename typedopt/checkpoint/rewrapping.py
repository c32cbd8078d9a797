"""Go on with a run under a stack that has other wrappers."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import TypeVar, cast, overload

from typedopt.api.optimizer import Concrete, Optimizer
from typedopt.arrays import Layout, describe
from typedopt.checkpoint.arrays import state_from_arrays, state_to_arrays
from typedopt.checkpoint.recoding import RESIDUAL, goes_with_storage, recoded
from typedopt.errors import CheckpointError
from typedopt.spec.state import State

P = TypeVar("P")
S = TypeVar("S")
N = TypeVar("N", bound=Optimizer)
O = TypeVar("O", bound=Optimizer)

_CLOCK = ("_step", "_applied", "_count")


def _identities(keys: Iterable[str]) -> dict[str, object]:
    """Tell layers apart by their class, their group, and how many like them are further in."""
    seen = collections.Counter[object]()
    found: dict[str, object] = {}
    for layer in sorted({key.partition("/")[0] for key in keys}, key=len, reverse=True):
        *above, kind = layer.split(".")
        alike = (kind, *filter(str.isdecimal, above))
        seen[alike] += 1
        found[layer] = (alike, seen[alike])
    return found


def carried_keys(saved: Collection[str], wanted: Collection[str], *, drop: bool) -> dict[str, str]:
    """Return the saved key from which each wanted one takes its value. The others start afresh.

    Args:
        saved: The keys of a state, each "layer/field" or "layer/field/leaf".
        wanted: Those of the state of another stack.
        drop: Whether saved slots may be left behind.
    """
    layers = {identity: layer for layer, identity in _identities(saved).items()}
    sources = {layer: layers.get(identity) for layer, identity in _identities(wanted).items()}
    for layer in [each for each, source in sources.items() if source is None]:
        # A layer that is the only one of its class may have moved into a group, or out of one.
        alike = [
            [each for each in side if each.rpartition(".")[2] == layer.rpartition(".")[2]]
            for side in (layers.values(), sources)
        ]
        sources[layer] = alike[0][0] if len(alike[0]) == len(alike[1]) == 1 else None
    outermost = min(layers.values(), key=len, default="")
    found = {}
    for key in wanted:
        layer, _, rest = key.partition("/")
        field = rest.partition("/")[0]
        # A new layer joins the one clock, but has not seen any leaf.
        shared = field == RESIDUAL or (field in _CLOCK[:2] and not sources[layer])
        if (source := f"{outermost if shared else sources[layer]}/{rest}") in saved:
            found[key] = source
    left = {"/".join(key.split("/")[:2]) for key in {*saved}.difference(found.values())}
    if not drop and (
        lost := sorted(
            slot for slot in left if not (slot.endswith(_CLOCK) or goes_with_storage(slot))
        )
    ):
        raise CheckpointError(
            f"the new stack has no place for {', '.join(map(repr, lost[:3]))}; "
            "pass drop=True to go on without"
        )
    return found


@overload
def carry_over(
    old: O, state: State[P, O], new: Concrete[P, S], params: P, *, drop: bool = False
) -> S: ...
@overload
def carry_over(
    old: O, state: State[P, O], new: N, params: P, *, drop: bool = False
) -> State[P, N]: ...
def carry_over(old: O, state: State[P, O], new: object, params: P, *, drop: bool = False) -> object:
    """Return a state for a stack with wrappers added or removed, in new arrays.

    Each layer that both stacks have keeps its state. A new one starts at the next update.

    Args:
        old: The stack so far.
        state: Its state.
        new: The stack to go on with.
        params: The parameters.
        drop: Whether to allow losing state, such as an average that the new stack lacks.
    """
    saved, stack = state_to_arrays(old, state, params), cast("Optimizer", new)
    arrays = state_to_arrays(stack, stack.init(params), params)
    for key, source in carried_keys(saved, arrays, drop=drop).items():
        arrays.update(recoded(saved, source, key, cast("Layout", describe(arrays[key])).dtype))
    return state_from_arrays(stack, arrays, params)
