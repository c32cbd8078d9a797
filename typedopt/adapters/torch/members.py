"""Which parameters and buffers are leaves of the state."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch.nn.parameter import is_lazy

from typedopt.adapters.torch import private
from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.adapters.torch.model import Buffer
from typedopt.backends.families import most_in_a_stack
from typedopt.graph.storage import FLOATS

_PATIENCE = 3  # After so many steps with late first gradients, every parameter gets its slots.
_SMALL = 2**14  # Slots for so many elements cost less than making the state again would.


class Members:
    """Chooses leaves so that unused parameters cost no state, and late ones little time.

    Attributes:
        everyone: Whether every trainable parameter has an entry, as a distributed checkpoint needs.
        eager: Whether each has its slots before its first gradient.
    """

    def __init__(self) -> None:
        self.everyone = self.eager = False
        self._late_steps = 0
        self._late_shapes: set[torch.Size] = set()
        self._shapes: dict[str, torch.Size | None] = {}

    def note_late(self, params: Collection[torch.Tensor]) -> None:
        """Note that some parameters have had their first gradient after the first step."""
        self._late_steps += 1
        self.eager |= self._late_steps >= _PATIENCE
        self._late_shapes |= {param.shape for param in params}

    def choose(
        self, checked: CheckedGroups, needed: set[str], *, started: bool
    ) -> tuple[dict[str, torch.Tensor], set[str]]:
        """Return the parameters that have slots, and the names of those that show no entry yet.

        Those are small, or like the ones that came late, as experts are. Each would otherwise cost
        a new state.
        """
        floats = {
            name: param
            for name, param in checked.params.items()
            if not is_lazy(param) and (param.is_floating_point() or param.is_complex())
        }
        trainable = {name for name, param in floats.items() if param.requires_grad}
        chosen = (needed & floats.keys()) | (trainable if self.everyone or not started else set())
        # Every optimizer's clock runs from the first call, so each needs a leaf, however small.
        unserved = {checked.routes[name] for name in floats} - {checked.routes[n] for n in chosen}
        for route in unserved:
            names = (name for name in floats if checked.routes[name] is route)
            chosen.add(min(names, key=lambda name: (floats[name].numel(), name)))
        spare = {
            name
            for name in trainable - chosen
            if self.eager or floats[name].shape in self._late_shapes or _is_small(floats[name])
        }
        return {n: param for n, param in floats.items() if n in chosen or n in spare}, spare

    def buffers(self, checked: CheckedGroups, buffers: Mapping[str, Buffer]) -> dict[str, str]:
        """Return the names of the buffers that an average can follow, by their leaves' names."""
        chosen = {}
        taken = {_storage(p) for p in checked.params.values() if buffers and not is_lazy(p)}
        for leaf, name in checked.buffers.items():
            tensor = buffers[name].tensor()
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
                continue
            if self._shapes.setdefault(name, tensor.shape) != tensor.shape:
                self._shapes[name] = None  # It is a cache or a queue, and has no average.
            elif (
                str(tensor.dtype).removeprefix("torch.") in FLOATS
                and tensor.device == buffers[name].owner.device
                and 0 not in tensor.stride()
                and not tensor.is_inference()
                and _storage(tensor) not in taken
            ):
                taken.add(_storage(tensor))
                chosen[leaf] = name
        return chosen


def _is_small(param: torch.Tensor) -> bool:
    # The rounding of matrices that are stacked depends on how many like them are leaves.
    return param.numel() <= _SMALL or most_in_a_stack(tuple(param.shape)) > 1


def _storage(tensor: torch.Tensor) -> int:
    local = private.local_part(tensor)
    return local.data_ptr() if type(local) in (torch.Tensor, torch.nn.Parameter) else id(tensor)
