"""Where plans are kept: on a rack that their states hold, and that parameters find by a key.

No cache decides how long a plan lives. Only the racks that were made last outlive their states,
since some loops make a new state again and again.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Hashable

from typedopt import trees
from typedopt.arrays import describe
from typedopt.engine.analysis import Gradient, Mode
from typedopt.engine.plan import Plan
from typedopt.spec.state import Planned

MAX_PLANS = 64  # On one rack, for each mode.
CROWD = 8  # Trying so many in turn takes as long as copying the gradients would.
_MOST_STRUCTURES = 8  # That one state holds racks for.
_SPARE_RACKS = 64  # For each structure.

# Gives a state its racks, though it is frozen.
hand_on: Callable[[object, dict[Index, Rack]], None] = vars(Planned)["_plans"].__set__


class Index:
    """Finds the racks of one structure of optimizer that are still in use. Each holds it."""

    def __init__(self) -> None:
        self.racks: weakref.WeakValueDictionary[Hashable, Rack] = weakref.WeakValueDictionary()


class Rack(list[tuple[Plan, ...]]):
    """For each mode, the plans for parameters of one structure and layout, the last used first.

    They differ in their gradients' layouts, or serve threads that step at the same time. Threads
    replace the tuples and never change them, so the worst a race does is lose a plan.

    Attributes:
        gradients: What the last plan for a step expected of each leaf's gradient.
    """

    def __init__(self, index: Index) -> None:
        super().__init__(() for _ in Mode)
        self.found_in = index
        self.gradients: dict[int, Gradient] = {}

    def promote(self, mode: Mode, plan: Plan) -> None:
        """Put a plan first."""
        others = [each for each in self[mode] if each is not plan]
        self[mode] = (plan, *others[: MAX_PLANS - 1])


class Store:
    """What the engines of one structure share.

    Attributes:
        last: The rack that was last looked up. It is the guess for a state that holds none.
    """

    def __init__(self, key: Hashable) -> None:
        self.index = _indexes.setdefault(key, Index())
        self.last = Rack(self.index)
        self._spare: collections.deque[Rack] = collections.deque(maxlen=_SPARE_RACKS)

    def rack(self, params: object) -> Rack:
        """Return the rack for some parameters."""
        structure, _, leaves = trees.flatten(params)
        key: tuple[object, ...] = (structure, *[describe(leaf) or type(leaf) for leaf in leaves])
        new = Rack(self.index)
        self.last = rack = self.index.racks.setdefault(key, new)
        if rack is new:
            self._spare.append(rack)
        return rack


_indexes: weakref.WeakValueDictionary[Hashable, Index] = weakref.WeakValueDictionary()
_in_use: weakref.WeakValueDictionary[Hashable, Store] = weakref.WeakValueDictionary()
_lasting = functools.lru_cache(maxsize=256)(Store)


def store_for(key: Hashable, *, transient: bool) -> Store:
    """Return a structure's store. That of a transient one goes with the last engine that has it."""
    return _in_use.setdefault(key, Store(key)) if transient else _lasting(key)


def hold(state: object, rack: Rack) -> dict[Index, Rack]:
    """Let a state hold a rack, and return all that it holds."""
    others = list(getattr(state, "_plans", {}).items())[1 - _MOST_STRUCTURES :]
    held = dict([*others, (rack.found_in, rack)])
    hand_on(state, held)
    return held


def forget() -> None:
    """Let engines that are made from now on start without plans."""
    _lasting.cache_clear()
    _in_use.clear()
    _indexes.clear()
