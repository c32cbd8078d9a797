"""Tell loaded weights from projected ones, where no module's hooks can.

Version counters say which parameters were written between two steps. A projection undoes part of
a step, so it moves them no further than that step did. A few sampled elements measure both.
"""

from __future__ import annotations

import collections
import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from typedopt.adapters.torch import capture, private

_SAMPLE = 256
_MARGIN = 2.0
_FIRST_GUESS = 0.01  # The size of a step relative to the weights', until one has been seen.
_FULL_WATCH = 2  # For so many steps every parameter is sampled. Later, one and those edited.

type _Sample = torch.Tensor | bytes


class _History(NamedTuple):
    """Some elements before the last step, after it, and now."""

    before: torch.Tensor
    after: torch.Tensor
    now: torch.Tensor


class _Probe:
    """Some elements of a parameter: where they are, and their values around the last step."""

    __slots__ = ("_memory", "address", "after", "before", "view")

    def __init__(self, param: torch.Tensor) -> None:
        local = private.local_part(param).detach()
        each = max(2, round(_SAMPLE ** (1 / max(local.ndim, 1))))
        self.address = local.data_ptr()
        self.view = local[tuple(slice(None, None, n // each + 1) for n in local.shape)]
        # Copying a small tensor through torch would take a sixth of a small model's step.
        is_flat = self.view.is_cpu and self.view.is_contiguous() and not self.view.is_complex()
        size = self.view.nbytes if is_flat else 0
        self._memory = (ctypes.c_char * size).from_address(self.address) if size else None
        self.before: _Sample | None = None
        self.after = self.read()

    def read(self) -> _Sample:
        """Return the values now."""
        # The view keeps the storage alive, but sharing or resizing it moves the memory.
        if self._memory is not None and self.view.data_ptr() == self.address:
            return self._memory.raw
        return self.view.clone().flatten()


def _histories(probes: Iterable[_Probe]) -> list[_History]:
    """Sample some probes, and join the like ones: a projection writes every leaf in every step."""
    alike = collections.defaultdict[tuple[Any, ...], list[tuple[Any, ...]]](list)
    for probe in probes:
        samples = (probe.after if probe.before is None else probe.before, probe.after, probe.read())
        alike[probe.view.dtype, probe.view.device, *map(type, samples)].append(samples)
    return [
        _History(*[_joined(column, dtype) for column in zip(*rows, strict=True)])
        for (dtype, *_), rows in alike.items()
    ]


def _joined(samples: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
    if isinstance(samples[0], bytes):
        return torch.frombuffer(bytearray().join(samples), dtype=dtype)
    return torch.cat(list(samples))


def _can_probe(param: torch.Tensor) -> bool:
    local = private.local_part(param)
    return type(local) in (torch.Tensor, torch.nn.Parameter) and not local.is_meta


def _distance(pairs: Iterable[tuple[torch.Tensor, torch.Tensor | float]]) -> float:
    gaps = [(a - b).abs().float().nan_to_num(0, 0) for a, b in pairs]
    return math.hypot(*[float(torch.linalg.vector_norm(gap)) for gap in gaps])


class Sentry:
    """Watches some parameters from one step to the next."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        self._params = list(params)
        self._probes = {param: _Probe(param) for param in self._params if _can_probe(param)}
        self._edited: set[torch.Tensor] = set()
        self._jumps: list[float] = []  # The edits before the last steps, if each had one.
        self._steps = self._last_edit = 0
        self._regular = False  # Whether a step adds one to every version.
        self._stepping = False
        self._read_versions()

    def _read_versions(self) -> None:
        self._versions, self._offset = list(map(private.version_of, self._params)), 0
        self._total = sum(self._versions)

    def accept(self) -> None:
        """Take the parameters as they are now."""
        self._read_versions()
        for param, probe in list(self._probes.items()):
            if probe.address != private.local_part(param).data_ptr():
                self._probes[param] = _Probe(param)

    def written(self) -> tuple[list[torch.Tensor], bool]:
        """Return the parameters written since the last look, and whether that was a load."""
        if sum(map(private.version_of, self._params)) == self._total:
            return [], False
        pairs = zip(self._params, self._versions, strict=True)
        written = [p for p, then in pairs if private.version_of(p) != then + self._offset]
        if self._stepping:  # The step was interrupted, and it was the writer.
            written, self._stepping = [], False
        loaded = bool(written) and self._is_load(written)
        self._edited.update(written)
        self._probes |= {p: _Probe(p) for p in written if p not in self._probes and _can_probe(p)}
        self.accept()
        return written, loaded

    def _is_load(self, written: list[torch.Tensor]) -> bool:
        probes = [
            probe
            for param in written
            if (probe := self._probes.get(param))
            and probe.address == private.local_part(param).data_ptr()
        ]
        seen = _histories(probes)
        jump = _distance((each.now, each.after) for each in seen)
        size = _distance((each.after, 0.0) for each in seen)
        stride = _distance((each.after, each.before) for each in seen)
        if all(probe.before is None for probe in probes):
            stride = _FIRST_GUESS * size
        # What comes after every step, such as a decay by hand, is no load even if steps are short.
        jumps = self._jumps if self._last_edit >= self._steps - 1 else []
        usual = min(jumps) if len(jumps) == 2 else 0.0
        self._jumps, self._last_edit = [*jumps[-1:], jump], self._steps
        lost_nan = any((each.after.isnan() & ~each.now.isnan()).any() for each in seen)
        for probe in probes:
            probe.after = probe.read()
        rounding = max((torch.finfo(each.now.dtype).eps for each in seen), default=0) * size
        return not probes or lost_nan or jump > _MARGIN * max(stride, usual, rounding)

    def before_step(self) -> None:
        """Note that the next writer is a step."""
        self._stepping = True

    def after_step(self, *, wrote_all: bool = True) -> None:
        """Note what a step has left. It may have passed over parameters with no gradient."""
        if self._steps < _FULL_WATCH and capture.is_capturing():  # `_narrow` waits for the GPU.
            self._steps, self._probes = _FULL_WATCH, dict(list(self._probes.items())[-1:])
        for probe in self._probes.values():
            probe.before, probe.after = probe.after, probe.read()
        self._steps += 1
        if self._regular and wrote_all and self._steps > _FULL_WATCH:
            self._offset += 1
            self._total += len(self._params)
        else:
            expected = [version + self._offset + 1 for version in self._versions]
            self._read_versions()
            if self._steps <= _FULL_WATCH:
                self._regular = self._versions == expected
            if self._steps == _FULL_WATCH:
                self._narrow()
        self._stepping = False

    def _narrow(self) -> None:
        """Keep the edited parameters' probes, and one that can speak for a whole model."""
        moving = (
            param
            for param, probe in reversed(self._probes.items())
            if any((each.after != each.before).any() for each in _histories([probe]))
        )
        kept = self._edited | {next(moving, None)}
        self._probes = {param: probe for param, probe in self._probes.items() if param in kept}
