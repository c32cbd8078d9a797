"""Share matrix work out between processes: who works on each leaf, and what is sent for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import cast

import attrs

from typedopt.arrays import Array, Layout
from typedopt.arrays.division import Division, Message, Region, Team, copied
from typedopt.backends import along
from typedopt.backends.job import Job, Task
from typedopt.graph.node import RESULT, Node, Scope
from typedopt.graph.variant import Buffer, Function, buffer_of, function_of


def whole_shape(job: Job, index: int) -> tuple[int, ...]:
    """Return the shape of the array of which a job has this process's part."""
    return (job.divisions.get(index) or job.layouts[index]).shape


def by_cost(job: Job) -> list[int]:
    """List the tasks that call functions, the costliest first, alike on every process."""

    def cost(number: int) -> tuple[int, tuple[int, ...]]:
        shape = whole_shape(job, job.tasks[number].param or 0)
        return -_cost(shape), shape

    return sorted((n for n, task in enumerate(job.tasks) if task.variant.calls), key=cost)


def _cost(shape: tuple[int, ...]) -> int:
    """Estimate the work on a matrix: its elements times its shorter side."""
    size, longest = math.prod(shape), max((*shape, 1))
    return size * min(longest, size // longest)


def shared_out(job: Job, team: Team | None) -> Job:
    """Give each leaf that several processes hold to the one that has the least work so far.

    Args:
        job: A job.
        team: Processes that all have the same copy of its plain arrays, if there are any.
    """
    if not team and not job.divisions:
        return job
    # A reduction along axes is worth no message, unless it needs the other shards.
    tasks = [along.on_host(t) if t.shard and t.variant.has_axes else t for t in job.tasks]
    job, loads = attrs.evolve(job, tasks=tasks), dict[Team, list[int]]()
    alone = {task.param for task in tasks if not task.variant.calls}
    divisions = {index: each for index, each in job.divisions.items() if index not in alone}
    for number in by_cost(job):
        param = tasks[number].param or 0
        if team:
            divisions.setdefault(param, copied(team, job.layouts[param].shape))
        if shared_functions(tasks[number], divisions):
            division = divisions[param]
            load = loads.setdefault(division.team, [0] * division.team.size)
            owner = load.index(min(load))
            load[owner] += _cost(division.shape)
            tasks[number] = attrs.evolve(tasks[number], owner=owner)
    return attrs.evolve(job, tasks=tasks, divisions=divisions)


def shared_functions(task: Task, divisions: Mapping[int, Division]) -> set[Function]:
    """Return those of a task's functions that one process calls for its team.

    Each process calls any other on its own part. The leaf is then split only along axes that the
    function keeps apart, and the slots that it takes or gives are split in the same way.
    """
    if not (leaf := divisions.get(task.param or 0)):
        return set()
    cuts = leaf.cuts

    def is_local(call: Node) -> bool:
        function = function_of(call)
        slots = [_slot_of(each) for each in call.args if each.scope is Scope.WHOLE]
        found = (divisions.get(task.places[b].array) for b in (*slots, *function.results) if b)
        is_apart = cuts.keys().isdisjoint(along.mixed_axes(function, len(leaf.shape)))
        return is_apart and all(each and each.cuts == cuts for each in found)

    return {function_of(c) for c in task.variant.calls if not (cuts and is_local(c))}


def _slot_of(whole: Node) -> Buffer | None:
    while whole.op == "where":
        whole = whole.args[2]
    if whole.op == RESULT:
        return function_of(whole.args[0]).results[cast("int", whole.payload)]
    return buffer_of(whole)


def is_shared(job: Job, task: Task) -> bool:
    """Tell whether a task calls functions on a leaf that several processes hold."""
    return task.param in job.divisions and bool(task.variant.calls)


class Post:
    """Messages that travel together. The arrays that it returns are filled in by `deliver`."""

    def __init__(self) -> None:
        self._messages: dict[Team, tuple[list[Message], list[Message]]] = {}

    def deliver(self) -> None:
        """Send and receive."""
        for team, messages in self._messages.items():
            team.exchange(*messages)

    def gathered(self, transfer: Transfer, part: Array, owner: int) -> Array:
        """Return the whole array to its owner, and None to the others."""
        division, rank = transfer.division, transfer.rank
        outgoing, incoming = self._messages.setdefault(division.team, ([], []))
        # Of several copies of a region, the owner takes its own or else the last.
        holders = {r: holder for holder, r in enumerate(division.regions)}
        holders[division.regions[owner]] = owner
        if division.regions[owner] == division.whole:
            return part if rank == owner else None
        if rank != owner:
            outgoing += [(owner, transfer.cast(part))] if rank in holders.values() else []
            return None
        whole = transfer.new_whole()
        for region, holder in holders.items():
            if holder == owner:
                transfer.library.assign(whole[_index(region)], part)
            else:
                incoming.append((holder, whole[_index(region)]))
        return whole

    def scattered(self, transfer: Transfer, whole: Array, owner: int) -> Array:
        """Return this process's part of an array that only its owner has."""
        division, part = transfer.division, transfer.new_part()
        outgoing, incoming = self._messages.setdefault(division.team, ([], []))
        if transfer.rank != owner:
            incoming.append((owner, part))
            return part
        for rank, region in enumerate(division.regions):
            if rank == owner:
                transfer.library.assign(part, whole[_index(region)])
            else:
                outgoing.append((rank, whole[_index(region)]))
        return part


class Transfer:
    """How one argument or result of a call travels, in a layout's library, device and dtype."""

    def __init__(self, division: Division, like: Layout) -> None:
        self.division, self.rank, self.library = division, division.team.rank, like.library

        def allocator(shape: tuple[int, ...]) -> Callable[[], Array]:
            layout = attrs.evolve(like, shape=shape)
            return self.library.allocator(layout.new(range(len(shape))))

        self.dtype = like.dtype
        self.new_whole = allocator(division.shape)
        self.new_part = allocator(tuple(map(len, division.regions[self.rank])))

    def cast(self, part: Array) -> Array:
        """Return an array in the dtype in which it is sent."""
        return self.library.cast(part, self.dtype, part)


def _index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in region)
