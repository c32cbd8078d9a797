"""Run a step in stages, each on another back end, with the host's work between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from typedopt.backends import algebra
from typedopt.backends.job import Job, Place, Runner, Shard, Task
from typedopt.backends.libraries import Array, Layout, describe
from typedopt.graph import node, program, stages
from typedopt.graph.node import Node, Scope
from typedopt.graph.program import Buffer, Variant

Build: TypeAlias = Callable[[Job], Runner]


class _Vector(NamedTuple):
    """Names a vector of scalar temporaries: one for the host, or one message between shards."""

    shard: Shard | None
    maximum: bool
    stage: int


# A vector, or a leaf's number with one of its temporaries.
_Key: TypeAlias = _Vector | tuple[int, Buffer]


def _variant(task: Task) -> Variant:
    return stages.counting_its_size(task.variant) if task.shard else task.variant


def exchanges(job: Job) -> bool:
    """Tell whether a job has reductions over sharded leaves."""
    variants = {_variant(task) for task in job.tasks if task.shard}
    return any(each.op in node.LEAF_REDUCTIONS for v in variants for each in v.nodes())


def build(job: Job, backend: Build) -> Runner:
    """Return a runner for a job, in stages if it needs them."""
    if exchanges(job) or any(variant.calls for variant in job.variants()):
        return _Staged(job, backend)
    return backend(job)


class _Stage:
    """One stage's job. Its arrays are the whole job's, and then the temporaries that it uses."""

    def __init__(self, owner: _Staged, index: int, *, last: bool) -> None:
        self.backend, job = owner.backend, owner.job
        self.parts = [leaf[index] for leaf in owner.cuts]
        self.keys: dict[_Key, int] = {}
        self.layouts: list[Layout] = []
        tasks, written = [], dict[int, None]()
        for number, (task, part) in enumerate(zip(job.tasks, self.parts, strict=True)):
            places = dict(task.places)
            for buffer in part.variant.buffers:
                if buffer not in places:
                    key, entry = owner.entries.get((number, buffer), ((number, buffer), None))
                    if key not in self.keys:
                        self.keys[key] = len(job.layouts) + len(self.keys)
                        self.layouts.append(owner.layout(key))
                    places[buffer] = Place(self.keys[key], entry)
            written |= {places[buffer].array: None for buffer, _ in part.variant.outputs}
            tasks.append(attrs.evolve(task, variant=part.variant, places=places, shard=None))
        self.allocators = {
            key: layout.library.allocator(layout)
            for (key, index), layout in zip(self.keys.items(), self.layouts, strict=True)
            if index in written and not isinstance(key, _Vector)
        }
        outputs = [i for i in job.outputs if i not in owner.wholes] if last else list(written)
        optional = frozenset(self.keys.values())
        self.job = Job(tasks, job.layouts, outputs, job.fresh and last, optional)
        self.runner: Runner | None = None

    def run(self, arrays: tuple[Array, ...], made: dict[_Key, Array]) -> Sequence[Array] | None:
        made |= {key: allocate() for key, allocate in self.allocators.items()}
        temporaries = tuple([made.get(key) for key in self.keys])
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
    def __init__(self, job: Job, backend: Build) -> None:
        self.job, self.backend = job, backend
        cut = stages.cut(tuple(dict.fromkeys(map(_variant, job.tasks))))
        self.cuts = [cut[_variant(task)] for task in job.tasks]
        self.clock = next(iter(job.tasks[-1].places.values())).array
        self.wholes = {
            task.places[buffer].array: (number, value)
            for number, (task, leaf) in enumerate(zip(job.tasks, self.cuts, strict=True))
            for buffer, value in leaf[-1].wholes
        }
        self.vectors: dict[_Vector, int] = {}
        self.entries: dict[tuple[int, Buffer], tuple[_Vector, int]] = {}
        for number, (task, leaf) in enumerate(zip(job.tasks, self.cuts, strict=True)):
            for index, part in enumerate(leaf[:-1]):
                for buffer, _ in part.variant.outputs:
                    if buffer.scope is Scope.LEAF:
                        shard = task.shard if buffer in part.reductions else None
                        vector = _Vector(shard, bool(shard) and part.reductions[buffer], index)
                        self.entries[number, buffer] = (vector, self.vectors.get(vector, 0))
                        self.vectors[vector] = self.vectors.get(vector, 0) + 1
        count = len(self.cuts[0])
        self.stages = [_Stage(self, index, last=index == count - 1) for index in range(count)]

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
        host = _Host(self, arrays)
        for index, stage in enumerate(self.stages[:-1]):
            if stage.run(arrays, host.made) is None:
                return None
            for vector in self.vectors:
                if vector.shard and vector.stage == index:
                    vector.shard.reduce(host.made[vector], maximum=vector.maximum)
            for number, part in enumerate(stage.parts):
                for each in part.calls:
                    host.call(number, each)
                for buffer, _ in part.variant.outputs if part.calls else ():
                    host.made.pop((number, buffer), None)
        wholes = {index: host.value(*source) for index, source in self.wholes.items()}
        results = self.stages[-1].run(arrays, host.made)
        if results is None or not wholes:
            return results
        layouts = self.job.layouts
        if not self.job.fresh:
            for index, value in wholes.items():
                if value is not arrays[index]:
                    layouts[index].library.assign(arrays[index], value)
            return results
        others = iter(results)
        return [
            layouts[i].library.result(wholes[i], arrays[i]) if i in wholes else next(others)
            for i in self.job.outputs
        ]


class _Host:
    """One call's temporaries, and the work on them that no kernel does."""

    def __init__(self, owner: _Staged, arrays: tuple[Array, ...]) -> None:
        self.owner, self.arrays = owner, arrays
        self.scalars = owner.job.layouts[owner.clock].library
        self.made: dict[_Key, Array] = {
            vector: self.scalars.full(arrays[owner.clock], (length,), "float64", 0)
            for vector, length in owner.vectors.items()
        }
        self.fetched: dict[_Vector, list[float]] = {}
        self.inputs = set(map(id, arrays))

    def value(self, number: int, each: Node) -> Array:
        while each.op == "where":
            test, a, b = each.args
            each = a if self.value(number, test) else b
        buffer, task = program.buffer_of(each), self.owner.job.tasks[number]
        if buffer.scope is Scope.LEAF:
            vector, entry = self.owner.entries[number, buffer]
            if vector not in self.fetched:
                self.fetched[vector] = self.scalars.to_numpy(self.made[vector]).tolist()
            return self.fetched[vector][entry]
        if buffer not in task.places:
            return self.made[number, buffer]
        return self.arrays[task.places[buffer].array]

    def call(self, number: int, call: stages.HostCall) -> None:
        if not self.value(number, call.condition):
            return
        job, task = self.owner.job, self.owner.job.tasks[number]
        assert task.param is not None
        like, library = self.arrays[task.param], job.layouts[task.param].library
        values = [self.value(number, each) for each in call.arguments]
        results = algebra.call(call.function, job, task, like, values)
        inputs = [v for v in values if id(v) in self.inputs]
        for buffer, result in zip(call.results, results, strict=True):
            # The last stage overwrites the step's inputs, so a result must not be a view of one.
            is_view = any(library.may_share(result, each) for each in inputs)
            self.made[number, buffer] = library.copy(result) if is_view else result
