"""Tell the host which functions are due, and with what numbers, without waiting for a device.

The host keeps a copy of the scalars that those depend on, and steps it as the device steps the
state. Whether a step is skipped it cannot know, so it keeps a copy for each possibility, and reads
the state only when they disagree, or when something else has written to it. What it finds goes to
the device among the hyperparameters, so that the two always take the same branch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt.arrays import NUMPY, Array, describe
from typedopt.arrays.protocol import Marks
from typedopt.backends import cuda, sharing
from typedopt.backends.job import HYPERPARAMETERS, Job, Place, Runner, Task
from typedopt.graph import node
from typedopt.graph.foresight import Foresight
from typedopt.graph.node import Node, Scope
from typedopt.graph.tensor import Tensor
from typedopt.graph.variant import PRESENT, Buffer, Variant, buffer_of, function_of, hyperparameter

# A row for each possibility, and a column for each scalar.
type Cases = NDArray[np.float64]

_MOST_CASES = 512


def build(job: Job, backend: Callable[[Job], Runner]) -> Runner:
    """Return a runner for a job, with a forecast if the host would have to wait without one."""
    alike: dict[Variant, list[int]] = {}
    for number, task in enumerate(job.tasks):
        if task.variant.calls:
            alike.setdefault(task.variant, []).append(number)
    marks = job.layouts[-1].library.marks()
    if not (alike and marks and cuda.reaches(job)):
        return backend(job)
    foresight, columns, kinds = Foresight(job.variants()), dict[Place, int](), []
    for numbers in alike.values():
        if wanted := foresight.foreseeable(v for n in numbers for v in _awaited(job, job.tasks[n])):
            kinds.append(_Kind(job, numbers, wanted, foresight, columns))
    return _Forecast(job, backend, kinds, list(columns), marks) if kinds else backend(job)


def _awaited(job: Job, task: Task) -> Iterator[Node]:
    """Yield what the host must have to make a task's calls."""
    shared = sharing.shared_functions(task, job.divisions)
    for call in task.variant.calls:
        function, (condition, *arguments) = function_of(call), call.args
        if not function.is_formula or function in shared:
            yield from node.conjuncts(condition)
        if not function.is_formula:
            yield from arguments


class _Kind:
    """The leaves of one variant. Its values have a row for each case and a column for each leaf."""

    def __init__(
        self,
        job: Job,
        numbers: list[int],
        wanted: list[Node],
        foresight: Foresight,
        columns: dict[Place, int],
    ) -> None:
        tasks = [job.tasks[number] for number in numbers]
        self.numbers, self.wanted, self._grads = numbers, wanted, [task.grad for task in tasks]
        sources, self._updates, self.chances = foresight.dependencies(tasks[0].variant, wanted)

        def column(task: Task, source: Node) -> int:
            if source.op == "read":
                buffer = buffer_of(source)
                place = task.places.get(buffer) or job.tasks[-1].places[buffer]
            else:
                place = Place(HYPERPARAMETERS, cast("int", source.payload))
            return columns.setdefault(place, len(columns))

        self._columns = {each: np.array([column(task, each) for task in tasks]) for each in sources}

    def _values(self, roots: list[Node], cases: Cases, known: dict[Node, Array]) -> list[Array]:
        def visit(each: Node, args: list[Array]) -> Array:
            return NUMPY.apply(each.op, *args) if args else node.value_of(each)

        known = known | {each: cases[:, columns] for each, columns in self._columns.items()}
        with np.errstate(all="ignore"):
            return node.fold(roots, visit, known)

    def given(self, arrays: tuple[Array, ...]) -> dict[Node, Array]:
        """Return what a call says itself."""
        return {PRESENT: np.array([g is not None and arrays[g] is not None for g in self._grads])}

    def found(self, cases: Cases, given: dict[Node, Array]) -> Cases:
        """Return each wanted value of each leaf, in each case."""
        found = np.empty((len(cases), len(self.wanted), len(self.numbers)))
        for at, value in enumerate(self._values(self.wanted, cases, given)):
            found[:, at] = value
        return found.reshape(len(cases), -1)

    def step(self, cases: Cases, known: dict[Node, Array], after: Cases) -> None:
        """Write the scalars that a step changes."""
        values = self._values(list(self._updates.values()), cases, known)
        for read, value in zip(self._updates, values, strict=True):
            after[:, self._columns[read]] = value


def _with_findings(job: Job, kinds: list[_Kind]) -> Job:
    """Return a job that reads the wanted values from entries after those of its hyperparameters."""
    entries = itertools.count(job.layouts[HYPERPARAMETERS].size)
    step_wide: dict[Node, Node] = {}
    own: dict[Variant, dict[Node, Node]] = {variant: {} for variant in job.variants()}
    places = [dict(task.places) for task in job.tasks]
    foreseen = [dict[Node, int]() for _ in job.tasks]
    for kind in kinds:
        for at, each in enumerate(kind.wanted):
            buffer = Buffer(f"foreseen{at}", Scope.LEAF, "float64")
            found = {number: next(entries) for number in kind.numbers}
            is_own, first = each.scope is Scope.LEAF, kind.numbers[0]
            read = buffer.read() if is_own else hyperparameter(found[first])
            new = (own[job.tasks[first].variant] if is_own else step_wide).setdefault(
                each, (Tensor(read) != 0).node if each.boolean else read
            )
            exported = node.where(new, node.ONE, node.ZERO) if new.boolean else new
            for number, entry in found.items():
                places[number][buffer] = Place(HYPERPARAMETERS, entry)
                foreseen[number][exported] = entry
    variants = {v: v.rewritten(node.with_args, step_wide | known) for v, known in own.items()}
    tasks = [
        attrs.evolve(task, variant=variants[task.variant], places=places[n], foreseen=foreseen[n])
        for n, task in enumerate(job.tasks)
    ]
    layouts = [NUMPY.describe(np.zeros(next(entries))), *job.layouts[HYPERPARAMETERS + 1 :]]
    return attrs.evolve(job, tasks=tasks, layouts=layouts)


@attrs.frozen(eq=False)
class _Copy:
    """What the scalars at some places may be. It marks the arrays that hold them."""

    places: list[Place]
    cases: Cases


class _Forecast:
    """A runner."""

    def __init__(
        self,
        job: Job,
        backend: Callable[[Job], Runner],
        kinds: list[_Kind],
        places: list[Place],
        marks: Marks,
    ) -> None:
        self._job, self._kinds, self._places, self._marks = job, kinds, places, marks
        self._run = backend(_with_findings(job, kinds))
        self._given = [n for n, place in enumerate(places) if place.array == HYPERPARAMETERS]
        self._entries = [places[column].entry for column in self._given]
        self._held = list(dict.fromkeys(p.array for p in places if p.array != HYPERPARAMETERS))
        self._outputs = {index: at for at, index in enumerate(job.outputs) if job.fresh}
        self._chances = list(dict.fromkeys(each for kind in kinds for each in kind.chances))

    def __call__(self, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        held, values = {index: arrays[index] for index in self._held}, arrays[HYPERPARAMETERS]
        givens = [kind.given(arrays) for kind in self._kinds]

        def findings(cases: Cases) -> Cases:
            cases[:, self._given] = values[self._entries]
            pairs = zip(self._kinds, givens, strict=True)
            return np.concatenate([kind.found(cases, given) for kind, given in pairs], 1)

        cases = self._recalled(held)
        waits = cases is None or not _agree(found := findings(cases))
        if cases is None or waits:
            if any(describe(each) != self._job.layouts[index] for index, each in held.items()):
                return None
            found = findings(cases := self._read(held))
        results = self._run((np.concatenate([values, found[0]]), *arrays[HYPERPARAMETERS + 1 :]))
        if results is not None and len(cases) * 2 ** len(self._chances) <= _MOST_CASES:
            held |= {index: results[self._outputs[index]] for index in held.keys() & self._outputs}
            # Otherwise the next step would be in the same doubt, with more work to wait for.
            after = self._read(held) if waits and self._chances else self._stepped(cases, givens)
            copy = _Copy(self._places, after)
            for index, each in held.items():
                self._marks.put(each, (copy, index))
        return results

    def _read(self, held: dict[int, Array]) -> Cases:
        """Wait for the state's scalars."""
        found = {index: self._job.layouts[index].library.to_numpy(x) for index, x in held.items()}
        row = [found[i].flat[entry or 0] if i in found else 0 for i, entry in self._places]
        return np.array([row], np.float64)

    def _recalled(self, held: dict[int, Array]) -> Cases | None:
        """Return the copy that this runner left with all these arrays, each in its place."""
        match marks := list(map(self._marks.get, held.values())):
            case [(_Copy() as copy, _), *_] if copy.places is self._places:
                return copy.cases.copy() if marks == [(copy, index) for index in held] else None
        return None

    def _stepped(self, cases: Cases, givens: list[dict[Node, Array]]) -> Cases:
        """Return the distinct cases that a step may lead to."""
        cases = np.repeat(cases, 2 ** len(self._chances), 0)
        numbers, after = np.arange(len(cases))[:, None], cases.copy()
        outcomes = {each: numbers >> bit & 1 == 1 for bit, each in enumerate(self._chances)}
        for kind, given in zip(self._kinds, givens, strict=True):
            kind.step(cases, given | outcomes, after)
        return np.array(list({row.tobytes(): row for row in after}.values()))


def _agree(findings: Cases) -> bool:
    return bool((findings[1:] == findings[0]).all())
