"""The array back end for libraries that compile: as few operations as the step allows.

The host folds the hyperparameters, and what the leaves' counts decide, such as bias corrections,
is computed for all leaves of a kind at once, as vectors.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import attrs
import numpy as np

from typedopt.arrays import NUMPY, Array, Layout, Library
from typedopt.arrays.symbolic import Symbolic
from typedopt.backends.array.evaluation import Evaluation, clock_in
from typedopt.backends.job import HYPERPARAMETERS, Job, Runner, Task
from typedopt.graph import context, folding, node, precision
from typedopt.graph.folding import Folding
from typedopt.graph.node import ZERO, Node, Scope
from typedopt.graph.storage import widened
from typedopt.graph.variant import SALT, SIZE, Buffer, Variant, buffer_of

type _Roots = tuple[tuple[Node, str], ...]  # Each with the dtype that it is wanted in.

_MAX_FOLDINGS = 16  # For each job.


class _Numbers(NamedTuple):
    """The host's results in both forms, and the hyperparameters that are traced, by index."""

    real: Array
    integer: Array
    traced: Mapping[int, Array]


def build(job: Job) -> Runner | None:
    """Return a function from a job's arrays to its outputs, if its clocks can be traced."""
    library = job.layouts[clock_in(job)].library
    if not isinstance(library, Symbolic):
        return None
    if any(layout.library is not library for layout in job.layouts[HYPERPARAMETERS + 1 :]):
        return functools.partial(_mixed, job, library)
    steps: list[tuple[object, Folding, Callable[..., list[Array]]]] = []

    def run(arrays: tuple[Array, ...]) -> Sequence[Array]:
        values = arrays[HYPERPARAMETERS].tolist()
        traced = {i: each for i, each in enumerate(values) if not isinstance(each, int | float)}
        present = [task.grad is not None and arrays[task.grad] is not None for task in job.tasks]
        key = (present, list(traced))
        for known, folded, step in steps:
            if known == key and (numbers := folded.numbers(values)) is not None:
                integers = [int(each) if folding.is_integer(each) else 0 for each in numbers]
                given = _Numbers(np.array(numbers, float), np.array(integers, np.int32), traced)
                return step((given, *arrays[HYPERPARAMETERS + 1 :]))
        kinds = [(task.variant, has) for task, has in zip(job.tasks, present, strict=True)]
        folded = Folding(dict.fromkeys(kinds), values, set(traced))
        pairs = zip(job.tasks, kinds, strict=True)
        lean = attrs.evolve(
            job, tasks=[attrs.evolve(t, variant=folded.variants[k]) for t, k in pairs]
        )
        step = functools.partial(_step, lean, folded.on_integers)
        step = library.compiled_step(step, job.outputs)
        steps[:] = [(key, folded, step), *steps[: _MAX_FOLDINGS - 1]]
        return run(arrays)

    return run


def _step(job: Job, on_integers: set[Node], arrays: tuple[Array, ...]) -> list[Array]:
    return _Lean(job, arrays, on_integers).outputs()


def _mixed(job: Job, library: Symbolic, arrays: tuple[Array, ...]) -> list[Array] | None:
    if any(map(library.is_symbolic, (*arrays, *arrays[HYPERPARAMETERS]))):
        return None  # The host's arrays must be brought over first.
    return Evaluation(job, arrays, NUMPY).outputs()


class _Kind:
    """The leaves that have one variant.

    Attributes:
        members: Each one's place in the vectors, by the number of its task.
        together: The scalars of a leaf that need none of its elements.
        values: Those of them that are computed, as vectors.
    """

    def __init__(self, variant: Variant) -> None:
        self.members: dict[int, int] = {}
        self.together: set[Node] = set()
        self.values: dict[Hashable, Array] = {}
        for each in variant.nodes():
            simple = all(arg.scope < Scope.LEAF or arg in self.together for arg in each.args)
            if each.scope is Scope.LEAF and simple and each.op not in node.LEAF_REDUCTIONS:
                self.together.add(each)
        self._scalars: dict[_Roots, list[Node]] = {}

    def scalars_in(self, roots: _Roots) -> list[Node]:
        """List what some values are computed from that is not computed for each leaf apart."""

        def is_given(each: Node) -> bool:
            return each.scope is Scope.STEP or each in self.together

        if roots not in self._scalars:
            nodes = node.in_order([each for each, _ in roots], lambda each: not is_given(each))
            self._scalars[roots] = list(filter(is_given, nodes))
        return self._scalars[roots]


class _Lean(Evaluation):
    """One trace of a folded job. Each value, and each conversion of one, is computed once."""

    scalars: Symbolic

    def __init__(self, job: Job, arrays: tuple[Array, ...], on_integers: set[Node]) -> None:
        super().__init__(job, arrays)
        self.on_integers = on_integers
        self.indices = functools.cache(self.scalars.indices)
        self.functions: dict[Hashable, Callable[..., list[Array]]] = {}
        kinds = {variant: _Kind(variant) for variant in job.variants()}
        self.kinds = [kinds[task.variant] for task in job.tasks]
        for number, kind in enumerate(self.kinds):
            kind.members[number] = len(kind.members)

    def outputs(self) -> list[Array]:
        whole: dict[int, Array] = {}
        parts: dict[int, dict[tuple[int, ...], Array]] = {}
        for number, (task, kind) in enumerate(zip(self.job.tasks, self.kinds, strict=True)):
            own = [(b, value) for b, value in task.variant.outputs if task.places[b].entry is None]
            values = self.values(number, tuple((value, widened(b.dtype)) for b, value in own))
            for (buffer, _), new in zip(own, values, strict=True):
                index = task.places[buffer].array
                whole[index] = self.scalars.result(new, self.arrays[index])
            for buffer, value in () if kind.members[number] else task.variant.outputs:
                index, entry = task.places[buffer]
                if entry is not None:
                    entries = self.entries(kind, buffer)
                    parts.setdefault(index, {})[entries] = self.vector(kind, value, buffer.dtype)
        whole |= {index: self.clock(index, changed) for index, changed in parts.items()}
        return [whole[index] for index in self.job.outputs]

    def entries(self, kind: _Kind, buffer: Buffer) -> tuple[int, ...]:
        """Return where in a clock some leaves' counts are."""
        return tuple(cast("int", self.job.tasks[n].places[buffer].entry) for n in kind.members)

    def vector(self, kind: _Kind, each: Node, dtype: str) -> Array:
        """Return a scalar for each leaf of a kind."""
        if each.scope is Scope.LEAF and each not in kind.together:
            return self.scalars.xp.stack([self.value(n, each, dtype) for n in kind.members])
        value = self.converted(next(iter(kind.members)), each, dtype)
        return self.scalars.xp.broadcast_to(value, (len(kind.members),))

    def clock(self, index: int, changed: Mapping[tuple[int, ...], Array]) -> Array:
        """Put the parts of a clock together. Those that are not given stay as they are."""
        old, parts = self.arrays[index], dict(sorted(changed.items(), key=lambda part: part[0]))
        if rest := tuple(sorted(set(range(old.shape[0])).difference(*parts))):
            parts[rest] = self.take(old, rest)
        joined = self.scalars.xp.concatenate(list(parts.values()))
        return self.take(joined, np.argsort(np.concatenate(list(parts))).tolist())

    def take(self, vector: Array, entries: Sequence[int]) -> Array:
        """Return some entries of a vector, as a slice if they follow each other."""
        first, end = entries[0], entries[0] + len(entries)
        if list(entries) != list(range(first, end)):
            return self.scalars.xp.take(vector, np.array(entries, np.int32))
        return vector if len(entries) == vector.shape[0] else vector[first:end]

    def store(self, number: int, each: Node) -> dict[Hashable, Array]:
        """Return where a node's value and its conversions are kept."""
        kind = self.kinds[number]
        if each in kind.together:
            return kind.values
        known = self.shared if each.scope < Scope.LEAF else self.per_leaf[number]
        return cast("dict[Hashable, Array]", known)

    def raw(self, number: int, root: Node) -> Array:
        """Return a node's value in its own dtype. If its leaves go together, that is a vector."""

        def visit(each: Node, _: object) -> Array:
            self.store(number, each)[each] = value = self.computed(number, each)
            return value

        store = self.store(number, root)
        if root not in store:
            kept: list[Any] = [self.per_leaf[number], self.kinds[number].values, self.shared]
            node.fold([root], visit, ChainMap({}, *kept))
        return store[root]

    def converted(self, number: int, root: Node, dtype: str) -> Array:
        """Do as `raw`, in a given dtype."""
        store = self.store(number, root)
        if (root, dtype) not in store:
            store[root, dtype] = self.scalars.cast(self.raw(number, root), dtype, self.home)
        return store[root, dtype]

    def values(self, number: int, roots: _Roots) -> list[Array]:
        """Return some values for one leaf. Many leaves that are alike share one trace of them."""
        task, kind = self.job.tasks[number], self.kinds[number]
        entries = None if task.variant.calls else self.indices(len(kind.members))
        if entries is None or task.param is None:
            return [self.value(number, *root) for root in roots]
        places = (task.places[b] for b in task.variant.buffers if b.scope >= Scope.ELEMENT)
        indices = [task.param, *(place.array for place in places)]
        given = kind.scalars_in(roots)
        key = (kind, roots, task.sparse, *(self.job.layouts[index] for index in indices))
        if key not in self.functions:
            step = _LeafStep(self.job, self.on_integers, number, indices, given, roots)
            self.functions[key] = self.scalars.once(step.values)
        return self.functions[key](
            [self.arrays[index] for index in indices],
            [self.raw(number, each) for each in given],
            entries[kind.members[number]],
        )

    def value(self, number: int, each: Node, dtype: str) -> Array:
        """Return a node's value for one leaf."""
        kind, dtype = self.kinds[number], "bool" if each.boolean else dtype
        value = self.converted(number, each, dtype)
        if each not in kind.together:
            return value
        if (each, dtype, "apart") not in kind.values:
            kind.values[each, dtype, "apart"] = self.scalars.xp.unstack(value)
        return kind.values[each, dtype, "apart"][kind.members[number]]

    def computed(self, number: int, each: Node) -> Array:
        """Return a node's value, once its arguments have theirs."""
        task, kind = self.job.tasks[number], self.kinds[number]
        if each in kind.together and not each.args:
            return self.sources(kind, each)
        if each.op == node.RESULT:
            return self.compute(task, each, [self.per_leaf[number][each.args[0]]])
        if each.scope >= Scope.ELEMENT or each.op in node.LEAF_REDUCTIONS:
            dtype = task.variant.dtype
        else:
            dtype = "int64" if each in self.on_integers else "float64"
        get = self.converted if each in kind.together else self.value
        args = [get(number, arg, "bool" if arg.boolean else dtype) for arg in each.args]
        value = self.compute(task, each, args)
        if each.op == "sqrt" and (squared := self.squared(number, each.args[0])):
            return self.scalars.in_range(value, squared)
        return value

    def squared(self, number: int, total: Node) -> list[Array]:
        """Return the arrays whose squares a value adds up, or none if it is another value."""
        terms = [(number, total)]
        if total.op == "tree_sum":
            every = ((n, *pair) for n, t in enumerate(self.job.tasks) for pair in t.variant.terms)
            terms = [(n, term) for n, each, term in every if each is total and term is not ZERO]
        if any(t.op != "sum_squares" or t.args[0].scope is not Scope.ELEMENT for _, t in terms):
            return []
        return [self.value(n, term.args[0], "float64") for n, term in terms]

    def sources(self, kind: _Kind, each: Node) -> Array:
        """Return what a node without arguments is for each leaf of a kind."""
        tasks = [self.job.tasks[number] for number in kind.members]
        if each is SALT:
            return np.array([task.salt for task in tasks])
        if each is SIZE:
            return np.array([self.job.layouts[task.param or 0].as_real().size for task in tasks])
        buffer = buffer_of(each)
        index, entry = tasks[0].places[buffer]
        if entry is not None:
            return self.take(self.arrays[index], self.entries(kind, buffer))
        return self.scalars.xp.stack([self.arrays[t.places[buffer].array] for t in tasks])

    def source(self, task: Task, each: Node) -> Array:
        numbers: _Numbers = self.arrays[HYPERPARAMETERS]
        if each.op == "constant":
            return node.value_of(each)
        if each.op == "hyperparameter":
            return numbers.traced[cast("int", each.payload)]
        if each.op in (folding.REAL, folding.INTEGER):
            return getattr(numbers, each.op)[each.payload]
        if each.scope is Scope.STEP:
            index, entry = task.places[buffer_of(each)]
            return self.arrays[index] if entry is None else self.arrays[index][entry]
        return super().source(task, each)

    def total(self, total: Node) -> Array:
        terms: list[Array] = []
        for number, task in enumerate(self.job.tasks):
            if own := tuple((t, "float64") for each, t in task.variant.terms if each is total):
                terms += self.values(number, own)
        stacked = self.scalars.xp.stack(terms or [self.scalar(context.neutral(total.op))])
        return (self.scalars.xp.max if node.is_max(total.op) else self.scalars.xp.sum)(stacked)

    def positions(self, library: Library, like: Array, layout: Layout, bit: int) -> Array:
        # An int32 product that wraps around is still right modulo 2**32.
        products = self.scalars.xp.arange(layout.size) * precision.POSITION_FACTOR
        return library.xp.reshape(
            self.scalars.xp.remainder(products // 2**bit, 2**16), layout.shape
        )


@attrs.frozen(eq=False)
class _LeafStep:
    """Some values of one task's leaf, as a function of its arrays and of the scalars `given`."""

    job: Job
    on_integers: set[Node]
    number: int
    indices: list[int]
    given: list[Node]
    roots: _Roots

    def values(self, arrays: list[Array], scalars: list[Array], entry: Array) -> list[Array]:
        """Compute them. The leaf has that entry in each scalar that is a vector."""
        own = dict(zip(self.indices, arrays, strict=True))
        lean = _Lean(self.job, tuple(map(own.get, range(len(self.job.layouts)))), self.on_integers)
        together, lean.kinds[self.number].together = lean.kinds[self.number].together, set()
        for each, value in zip(self.given, scalars, strict=True):
            lean.store(self.number, each)[each] = value[entry] if each in together else value
        return [lean.value(self.number, *root) for root in self.roots]
