"""Take a step: check the arrays, compute every scalar, and only then write."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from typedopt.arrays import Array
from typedopt.arrays.torch import LIBRARY, dtype_named, inference_mode, shared_tensor
from typedopt.backends import interrupts
from typedopt.backends.foreach import lists, rewriting
from typedopt.backends.foreach.bundles import Bundle, bundled
from typedopt.backends.foreach.routines import Routine
from typedopt.backends.foreach.scalars import Device, Scalars
from typedopt.backends.foreach.sweeps import SparseSweep, Sweep
from typedopt.backends.guard import Guard
from typedopt.backends.job import HYPERPARAMETERS, Job, Task
from typedopt.graph import context, node
from typedopt.graph.folding import Folding
from typedopt.graph.node import Node, Scope
from typedopt.graph.passes import Timing
from typedopt.graph.variant import GRAD, Buffer, Variant, hyperparameter

_MOST_FOLDINGS = 16
_MOST_ARRANGEMENTS = 16
# Up to so many groups of leaves have operations of their own, in which their numbers are the
# host's. The numbers of more go to the device as vectors.
_MOST_GROUPS = 4

type _Kind = tuple[Variant, bool]  # And whether the leaf has a gradient.


def _own_values(task: Task) -> tuple[tuple[Node, Node], ...]:
    """Pair each value that a leaf has from its group with the hyperparameter that it is."""
    return tuple(
        (buffer.read(), hyperparameter(place.entry or 0))
        for buffer, place in task.places.items()
        if place.array == HYPERPARAMETERS
    )


def _on_device(values: Sequence[object]) -> set[int]:
    return {entry for entry, each in enumerate(values) if isinstance(each, Tensor)}


def _kinds(job: Job) -> list[tuple[_Kind, _Kind]]:
    """Return each task's kind without a gradient, and with one."""
    groups = list(map(_own_values, job.tasks))
    few = len(set(groups) - {()}) <= _MOST_GROUPS

    @functools.cache
    def kinds(variant: Variant, values: tuple[tuple[Node, Node], ...]) -> tuple[_Kind, _Kind]:
        zeros = {buffer.read(): node.ZERO for buffer in variant.buffers if buffer.name == GRAD}
        without = rewriting.prepared(variant, dict(values) | zeros)
        return (without, False), (rewriting.prepared(variant, dict(values)), True)

    return [kinds(t.variant, own if few else ()) for t, own in zip(job.tasks, groups, strict=True)]


class _Lowered:
    """A kind's routines, for one folding.

    Attributes:
        reducing: For each of its reductions, the routine of all that are due at the same time.
        storing: The routine that writes its elements, if any change.
        bundles: Those of each routine.
    """

    def __init__(self, job: Job, variant: Variant, members: list[int], time: Timing) -> None:
        self.variant = variant
        due: dict[int, dict[Buffer | Node, Node]] = {}
        for each in variant.nodes():
            if each.op in node.LEAF_REDUCTIONS:
                due.setdefault(time(each).sweeps, {})[each] = each.args[0]
        routines = [(sinks, Routine(sinks, variant.dtype)) for sinks in due.values()]
        self.reducing = {each: routine for sinks, routine in routines for each in sinks}
        stores: dict[Buffer | Node, Node] = {
            buffer: value
            for buffer, value in variant.outputs
            if buffer.scope is Scope.ELEMENT and value is not buffer.read()
        }
        self.storing = Routine(stores, variant.dtype) if stores else None
        every = filter(None, {*self.reducing.values(), self.storing})
        self.bundles = {routine: bundled(job, members, routine) for routine in every}


class _Selection(NamedTuple):
    """Some tasks' values of some nodes, as entries of those values when they are joined."""

    nodes: list[Node]
    entries: tuple[int, ...]


def _selection(wanted: Iterable[tuple[Node, int] | int], tasks: int, start: int = 0) -> _Selection:
    """Select a node's value for a task, or an entry of something that comes before the nodes."""
    starts: dict[Node, int] = {}
    entries = []
    for each in wanted:
        if isinstance(each, int):
            entries.append(each)
            continue
        value, number = each
        is_vector = value.scope is Scope.LEAF
        if value not in starts:
            starts[value], start = start, start + (tasks if is_vector else 1)
        entries.append(starts[value] + number * is_vector)
    return _Selection(list(starts), tuple(entries))


class _Writes(NamedTuple):
    """The new values of the arrays of scalars that have one dtype."""

    arrays: list[int]
    selection: _Selection
    keeps_some: bool


class _Arrangement:
    """What a step does for one choice of the leaves that have a gradient."""

    def __init__(self, job: Job, lowered: Sequence[_Lowered]) -> None:
        self.sweeps = {
            (kind, routine): [
                (bundle, members)
                for bundle in bundles
                if (members := [n for n in bundle.members if lowered[n] is kind])
            ]
            for kind in dict.fromkeys(lowered)
            for routine, bundles in kind.bundles.items()
        }
        self.storing = {r: work for (kind, r), work in self.sweeps.items() if r is kind.storing}
        self.room = max((b.room for work in self.storing.values() for b, _ in work), default=0)
        terms: dict[Node, list[tuple[Node, int]]] = {}
        new: dict[int, dict[int, tuple[Node, int]]] = {}
        for number, (task, kind) in enumerate(zip(job.tasks, lowered, strict=True)):
            for total, term in kind.variant.terms:
                terms.setdefault(total, []).append((term, number))
            for buffer, value in kind.variant.outputs:
                if buffer.scope < Scope.ELEMENT:
                    index, entry = task.places[buffer]
                    new.setdefault(index, {})[entry or 0] = (value, number)
        self.terms = {total: _selection(each, len(lowered)) for total, each in terms.items()}
        self.writes = []
        for dtype in dict.fromkeys(job.layouts[index].dtype for index in new):
            arrays = [index for index in new if job.layouts[index].dtype == dtype]
            values = [new[i].get(entry) for i in arrays for entry in range(job.layouts[i].size)]
            wanted = [value or position for position, value in enumerate(values)]
            keeps = None in values
            selection = _selection(wanted, len(lowered), len(values) * keeps)
            self.writes.append(_Writes(arrays, selection, keeps))


class _Folded:
    """A job, for hyperparameters like some given ones."""

    def __init__(
        self, device: Device, kinds: list[tuple[_Kind, _Kind]], values: list[float]
    ) -> None:
        job, self.unknown = device.job, _on_device(values)
        members: dict[_Kind, list[int]] = {}
        for number, pair in enumerate(kinds):
            for kind in pair:
                members.setdefault(kind, []).append(number)
        self.folding = Folding(members, values, self.unknown)
        variants = dict(self.folding.variants)
        for kind, variant in variants.items():
            if dtype_named(variant.dtype).itemsize < device.wide.itemsize:
                variants[kind] = rewriting.checking_by_norms(variant)
        time = Timing(list(variants.values()))
        lowered = {kind: _Lowered(job, variants[kind], members[kind], time) for kind in members}
        pairs = [(lowered[without], lowered[having]) for without, having in kinds]

        @functools.lru_cache(_MOST_ARRANGEMENTS)
        def arranged(present: tuple[bool, ...]) -> _Arrangement:
            return _Arrangement(job, [pair[has] for pair, has in zip(pairs, present, strict=True)])

        self.arranged = arranged


class _Call(Scalars):
    """One step. It works in place."""

    def __init__(
        self, device: Device, arrays: Sequence[Array], folded: _Folded, numbers: list[float]
    ) -> None:
        super().__init__(device, arrays, numbers, folded.folding.on_integers)
        self.tasks = device.job.tasks
        present = [task.grad is not None and arrays[task.grad] is not None for task in self.tasks]
        self.arrangement = folded.arranged(tuple(present))
        self.swept: set[Routine] = set()
        self.partial: dict[Node, dict[int, Tensor]] = {}

    def run(self) -> None:
        arrangement = self.arrangement
        for routine in arrangement.storing:
            for each in routine.scalars:
                self.value(each)
        copies = list(map(self.new_scalars, arrangement.writes))
        # If memory is short, this fails before anything is written. Torch then reuses the block.
        torch.empty(arrangement.room, dtype=torch.uint8, device=self.device.device)
        with interrupts.deferred():
            for routine, work in arrangement.storing.items():
                for bundle, members in work:
                    self.sweep(routine, bundle, members)
            for old, new in copies:
                lists.run("copy", old, new, in_place=True)

    def sweep(
        self, routine: Routine, bundle: Bundle, members: list[int]
    ) -> dict[Node, Sequence[Tensor]]:
        kind = SparseSweep if self.tasks[members[0]].sparse else Sweep
        return kind(self, routine, bundle, members).run()

    def new_scalars(self, writes: _Writes) -> tuple[list[Tensor], list[Tensor]]:
        old = [shared_tensor(self.arrays[index]) for index in writes.arrays]
        sources = [lists.flatten(old)] if writes.keeps_some else []
        sources += [self.tensor(each, old[0].dtype) for each in writes.selection.nodes]
        return old, list(lists.unflatten(self.picked(sources, writes.selection.entries), old))

    def reduction(self, each: Node) -> Tensor:
        largest, wide = node.is_max(each.op), self.device.wide
        if each.op in node.TREE_REDUCTIONS:
            nodes, entries = self.arrangement.terms[each]
            terms = self.picked([self.tensor(term, wide) for term in nodes], entries)
            return terms.max() if largest else terms.sum()
        for (kind, routine), work in self.arrangement.sweeps.items():
            if kind.reducing.get(each) is routine and routine not in self.swept:
                self.swept.add(routine)
                for bundle, members in work:
                    for reduced, results in self.sweep(routine, bundle, members).items():
                        self.collect(reduced, members, results)
        found = self.partial.get(each, {})
        dtype = next((value.dtype for value in found.values()), wide)
        neutral = self.device.constant(context.neutral(each.op), dtype)
        return torch.stack([found.get(number, neutral) for number in range(len(self.tasks))])

    def collect(self, each: Node, members: list[int], results: Sequence[Tensor]) -> None:
        """Keep some leaves' reductions. A very large leaf has one for each of its parts."""
        found = self.partial.setdefault(each, {})
        combine = torch.maximum if node.is_max(each.op) else torch.add
        for number, value in zip(members, results, strict=True):
            found[number] = combine(found[number], value) if number in found else value


class Step:
    """A runner. It never waits for the device, and holds nothing of a call once that is over."""

    def __init__(self, job: Job) -> None:
        self._job, self._guard, self._kinds = job, Guard(job), _kinds(job)
        self._device = Device(job)
        self._foldings: tuple[_Folded, ...] = ()

    def __call__(self, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        """Enqueue a step."""
        endangered = self._guard.check(arrays)
        if endangered is None:
            return None
        if self._device.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "without typedopt's kernels a step cannot be captured in a CUDA graph, since a "
                "replay would not see new rates; take the step after the graph"
            )
        job, working = self._job, list(arrays)
        with inference_mode(), torch.no_grad():
            for index, copy in self._copies(arrays, job.outputs if job.fresh else endangered):
                working[index] = copy
        with inference_mode(enabled=True):
            _Call(self._device, working, *self._folded(arrays[HYPERPARAMETERS].tolist())).run()
        return [working[index] for index in job.outputs] if job.fresh else ()

    def _copies(self, arrays: Sequence[Array], indices: Iterable[int]) -> list[tuple[int, Array]]:
        copies, alike = [], dict[str, list[int]]()
        for index in indices:
            layout = self._job.layouts[index]
            if layout.library is LIBRARY and "complex" not in layout.dtype:
                alike.setdefault(layout.dtype, []).append(index)
            else:
                copies.append((index, layout.library.copy(arrays[index])))
        for each in alike.values():
            copies += zip(each, lists.run("multiply", [arrays[i] for i in each], 1), strict=True)
        return copies

    def _folded(self, values: list[float]) -> tuple[_Folded, list[float]]:
        unknown = _on_device(values)
        for folded in self._foldings:
            numbers = folded.folding.numbers(values) if folded.unknown == unknown else None
            if numbers is not None:
                return folded, numbers
        folded = _Folded(self._device, self._kinds, values)
        self._foldings = (folded, *self._foldings[: _MOST_FOLDINGS - 1])
        return self._folded(values)
