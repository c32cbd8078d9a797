"""Run a step in stages, each on another back end, with the host's work between them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from typedopt.arrays import Array, Layout, describe
from typedopt.arrays.protocol import Shard
from typedopt.backends import along, interrupts, sharing
from typedopt.backends.calls import Recorder
from typedopt.backends.families import (
    Call,
    Family,
    Memory,
    Temporaries,
    make_calls,
    most_in_a_stack,
)
from typedopt.backends.job import Job, Place, Runner, Task
from typedopt.graph import node, stages
from typedopt.graph.node import Scope
from typedopt.graph.variant import Buffer, Variant

type Build = Callable[[Job], Runner]


class _Vector(NamedTuple):
    """Names a vector of scalar temporaries: one for the host, or one message between shards."""

    shard: Shard | None
    maximum: bool
    stage: int


# A vector, or a leaf's number with one of its temporaries.
type _Key = _Vector | tuple[int, Buffer]


def _variants(job: Job) -> list[Variant]:
    """List each task's variant. A shard's counts the whole leaf's size."""
    counting = {v: stages.counting_its_size(v) for v in {t.variant for t in job.tasks if t.shard}}
    return [counting[task.variant] if task.shard else task.variant for task in job.tasks]


def _reduces(job: Job) -> bool:
    """Tell whether a job has reductions over sharded leaves."""
    variants = {v for v, task in zip(_variants(job), job.tasks, strict=True) if task.shard}
    return any(each.op in node.LEAF_REDUCTIONS for v in variants for each in v.nodes())


def exchanges(job: Job) -> bool:
    """Tell whether a job needs anything of other processes."""
    return _reduces(job) or any(sharing.is_shared(job, task) for task in job.tasks)


def build(
    job: Job,
    backend: Build,
    keeps: Callable[[Job, Task], bool] | None = None,
    recorder: Recorder | None = None,
) -> Runner:
    """Return a runner for a job, in stages if it needs them.

    `keeps` tells whether the back end does a leaf's reductions along axes itself. `recorder` is
    its quicker way to call portable functions.
    """
    tasks = [
        along.on_host(t) if t.variant.has_axes and not (keeps and keeps(job, t)) else t
        for t in job.tasks
    ]
    job = attrs.evolve(job, tasks=tasks)
    if exchanges(job) or any(variant.calls for variant in job.variants()):
        return _Staged(job, backend, recorder)
    return backend(job)


class _Stage:
    """One stage's job. Its arrays are the whole job's, and then the temporaries that it uses."""

    def __init__(self, owner: _Staged, families: list[Family], index: int, *, last: bool) -> None:
        self.backend, job = owner.backend, owner.job
        keys: dict[_Key, int] = {}
        tasks, written = [], dict[int, None]()
        for number, (task, leaf) in enumerate(zip(job.tasks, owner.cuts, strict=True)):
            places, variant = dict(task.places), leaf[index].variant
            for buffer in variant.buffers:
                if buffer not in places:
                    key, entry = owner.entries.get((number, buffer), ((number, buffer), None))
                    places[buffer] = Place(
                        len(job.layouts) + keys.setdefault(key, len(keys)), entry
                    )
            written |= {places[buffer].array: None for buffer, _ in variant.outputs}
            tasks.append(attrs.evolve(task, variant=variant, places=places, shard=None))
        self.registers = [owner.register(key) for key in keys]
        self.layouts = [owner.layout(key) for key in keys]
        # Leaves that will share a call are written straight into their stack.
        self.allocators: list[tuple[list[int], Callable[[], Array]]] = []
        for family in () if last else families:
            for buffer, _ in family.stages[index].variant.outputs:
                if buffer.scope is Scope.ELEMENT:
                    like = owner.layout((family.numbers[0], buffer))
                    registers, most = family.registers(buffer), most_in_a_stack(like.shape)
                    for start in range(0, len(registers), most):
                        some = registers[start : start + most]
                        shape = (len(some), *like.shape) if len(some) > 1 else like.shape
                        layout = attrs.evolve(like, shape=shape).new(range(len(shape)))
                        self.allocators.append((some, like.library.allocator(layout)))
        outputs = [i for i in job.outputs if i not in owner.wholes] if last else list(written)
        optional = frozenset(range(len(job.layouts), len(job.layouts) + len(keys)))
        self.job = Job(tasks, job.layouts, outputs, job.fresh and last, optional)
        self.runner: Runner | None = None

    def run(self, arrays: tuple[Array, ...], memory: Memory) -> Sequence[Array] | None:
        for registers, allocate in self.allocators:
            if len(registers) > 1:
                memory.store(registers, allocate())
            else:
                memory.registers[registers[0]] = allocate()
        temporaries = tuple(map(memory.registers.__getitem__, self.registers))
        results = self.runner(arrays + temporaries) if self.runner else None
        if results is None:  # The layout of a function's result is known only once it has run.
            pairs = zip(temporaries, self.layouts, strict=True)
            layouts = [describe(array) or layout for array, layout in pairs]
            if not self.runner or layouts != self.layouts:
                job = attrs.evolve(self.job, layouts=[*self.job.layouts, *layouts])
                self.layouts, self.runner = layouts, self.backend(job)
                results = self.runner(arrays + temporaries)
        return results


class _Staged:
    def __init__(self, job: Job, backend: Build, recorder: Recorder | None) -> None:
        self.job, self.backend = job, backend
        variants = _variants(job)
        cut = stages.cut(tuple(dict.fromkeys(variants)), sharded=_reduces(job))
        self.cuts = [cut[variant] for variant in variants]
        self.clock = next(iter(job.tasks[-1].places.values())).array
        # Vectors are made before a call's arrays are checked, so they cannot be made like those.
        clock = job.layouts[self.clock]
        self.scalars, self.home = clock.library, clock.library.allocator(clock.new())()
        self.registers: dict[_Key, int] = {}
        self.vectors: dict[_Vector, int] = {}
        self.entries: dict[tuple[int, Buffer], tuple[_Vector, int]] = {}
        alike: dict[object, list[int]] = {}
        for number, (task, leaf) in enumerate(zip(job.tasks, self.cuts, strict=True)):
            if task.param is not None and (task.variant.calls or leaf[-1].wholes):
                of = job.layouts[task.param]
                spread = [job.divisions.get(place.array) for place in task.places.values()]
                key = (task.variant, of.library, of.device, of.shape, *filter(None, spread))
                alike.setdefault(key, []).append(number)
            for index, part in enumerate(leaf[:-1]):
                for buffer, _ in part.variant.outputs:
                    if buffer.scope is Scope.LEAF:
                        shard = task.shard if buffer in part.reductions else None
                        vector = _Vector(shard, bool(shard) and part.reductions[buffer], index)
                        self.entries[number, buffer] = (vector, self.vectors.get(vector, 0))
                        self.vectors[vector] = self.vectors.get(vector, 0) + 1
        self.lengths = [(self.register(vector), length) for vector, length in self.vectors.items()]
        on_device = clock.library.keeps_scalars(clock)
        temporaries = Temporaries(lambda *key: self.register(key), self.entry, on_device)
        families = [Family(job, each, self.cuts[each[0]], temporaries) for each in alike.values()]
        count = len(self.cuts[0])
        self.work = [
            (
                [
                    (v.shard, self.register(v), v.maximum)
                    for v in self.vectors
                    if v.stage == index and v.shard
                ],
                [Call(f, call, recorder) for f in families for call in f.stages[index].calls],
                [register for f in families for register in f.spent(index)],
            )
            for index in range(count - 1)
        ]
        wholes = [(f, *whole) for f in families for whole in f.stages[-1].wholes]
        self.wholes = dict.fromkeys(
            register for f, buffer, _ in wholes for register in f.registers(buffer)
        )
        self.new_wholes = [f.reader(value) for f, _, value in wholes]
        self.stages = [
            _Stage(self, families, index, last=index == count - 1) for index in range(count)
        ]

    def register(self, key: _Key) -> int:
        """Return a temporary's place in a call's memory."""
        return self.registers.setdefault(key, len(self.job.layouts) + len(self.registers))

    def entry(self, number: int, buffer: Buffer) -> tuple[int, int]:
        """Return the register of a scalar temporary's vector, and its place in that."""
        vector, entry = self.entries[number, buffer]
        return self.register(vector), entry

    def layout(self, key: _Key) -> Layout:
        """Return the layout in which a temporary is made."""
        shape: tuple[int, ...]
        if isinstance(key, _Vector):
            like, dtype, shape = self.clock, "float64", (self.vectors[key],)
        else:
            like, dtype = self.job.tasks[key[0]].param or 0, key[1].dtype
            shape = self.job.layouts[like].shape
        itemsize = np.dtype(dtype).itemsize
        layout = attrs.evolve(self.job.layouts[like], shape=shape, dtype=dtype, itemsize=itemsize)
        return layout.new(range(len(shape)))

    def __call__(self, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        registers = [*arrays, *[None] * len(self.registers)]
        for register, length in self.lengths:
            registers[register] = self.scalars.full(self.home, (length,), "float64", 0)
        memory = Memory(registers, self.scalars)
        for stage, (reductions, calls, spent) in zip(self.stages, self.work, strict=False):
            if stage.run(arrays, memory) is None:
                return None
            for shard, register, maximum in reductions:
                shard.reduce(registers[register], maximum=maximum)
            make_calls(calls, memory)
            for register in spent:
                registers[register] = None
        values = itertools.chain.from_iterable([read(memory) for read in self.new_wholes])
        wholes = dict(zip(self.wholes, values, strict=True))
        layouts = self.job.layouts
        assigns = bool(wholes) and not self.job.fresh
        with interrupts.deferred() if assigns else contextlib.nullcontext():
            results = self.stages[-1].run(arrays, memory)
            if results is None or not wholes:
                return results
            if assigns:
                for index, value in wholes.items():
                    if value is not arrays[index]:
                        layouts[index].library.assign(arrays[index], value)
                return results
        others = iter(results)
        return [
            layouts[i].library.result(wholes[i], arrays[i]) if i in wholes else next(others)
            for i in self.job.outputs
        ]
