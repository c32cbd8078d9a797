"""Evaluate a job's graph one operation at a time, with the leaves' own library."""

from __future__ import annotations

import functools
from collections import ChainMap

import numpy as np

from typedopt.arrays import NUMPY, Array, Layout, Library, library_of
from typedopt.arrays.blocks import Codec
from typedopt.arrays.rows import Rows
from typedopt.backends.along import reduce
from typedopt.backends.calls import Caller
from typedopt.backends.job import HYPERPARAMETERS, Job, Place, Task
from typedopt.graph import blocks, context, node, noise, precision
from typedopt.graph.axes import along_of
from typedopt.graph.node import Node, Scope
from typedopt.graph.variant import LISTED, PRESENT, SALT, SIZE, Buffer, buffer_of, function_of


def clock_in(job: Job) -> int:
    """Return the index of one of a job's clocks. The last task has nothing but scalars."""
    return next(iter(job.tasks[-1].places.values())).array


def _cast(library: Library, value: Array, dtype: str, like: Array) -> Array:
    """Convert a value that may be another library's, as a scalar is in a tree that mixes them."""
    owner = library_of(value)
    if owner and owner.home not in (NUMPY, library):
        value = owner.to_numpy(value)
    return library.cast(value, dtype, like)


def _dither(library: Library, value: Array, noise: Array) -> Array:
    """Choose between the two nearest bfloat16 values without looking at any bits."""
    where = functools.partial(library.apply, "where")
    nearest = library.rounded(value, "bfloat16")
    # This is between 0.625 and 1.25 times the distance to the next value.
    nudge = nearest * (1.25 * 2.0**-8)
    went_up = abs(nearest) > abs(value)
    other = library.rounded(where(went_up, nearest - nudge, nearest + nudge), "bfloat16")
    smaller, larger = where(went_up, other, nearest), where(went_up, nearest, other)
    dropped = library.apply("divide", value - smaller, larger - smaller) * 2.0**16
    return where(dropped + noise >= 2.0**16, larger, smaller)


def _shifted(words: Array, bits: int) -> Array:
    """Shift int32 values right, filling with zeros. TensorFlow has no `>>`."""
    return words // 2**bits % 2 ** (32 - bits)


class Evaluation:
    """One call. Scalars are kept once computed, and arrays only while their leaf needs them."""

    def __init__(self, job: Job, arrays: tuple[Array, ...], scalars: Library | None = None) -> None:
        """Scalars are computed where the clocks are, unless another library is given."""
        self.job = job
        self.arrays = arrays
        self.shared: dict[Node, Array] = {}
        self.per_leaf: list[dict[Node, Array]] = [{} for _ in job.tasks]
        clock = clock_in(job)
        self.home, self.scalars = arrays[clock], scalars or job.layouts[clock].library

    def outputs(self) -> list[Array]:
        """Return the new value of each of the job's outputs."""
        whole: dict[int, Array] = {}
        entries: dict[int, dict[int, Array]] = {}
        for number, task in enumerate(self.job.tasks):
            values = self.evaluate(number, [value for _, value in task.variant.outputs])
            for (buffer, _), value in zip(task.variant.outputs, values, strict=True):
                index, entry = task.places[buffer]
                if entry is None:
                    like, library = self.arrays[index], self.job.layouts[index].library
                    whole[index] = library.result(_cast(library, value, buffer.dtype, like), like)
                else:
                    entries.setdefault(index, {})[entry] = value
        for index, changed in entries.items():
            old = self.arrays[index]
            values = [self.scalar(changed.get(entry, old[entry])) for entry in range(len(old))]
            stacked = self.scalars.xp.stack(values)
            whole[index] = self.job.layouts[index].library.result(stacked, old)
        return [whole[index] for index in self.job.outputs]

    def scalar(self, value: Array, dtype: str = "float64") -> Array:
        """Convert a value to a scalar of the step."""
        return _cast(self.scalars, value, dtype, self.home)

    def evaluate(self, number: int, roots: list[Node]) -> list[Array]:
        """Return the values of some nodes for the task with this number."""

        def visit(each: Node, args: list[Array]) -> Array:
            value = self.compute(self.job.tasks[number], each, args)
            if each.scope < Scope.ELEMENT:
                (self.per_leaf[number] if each.scope is Scope.LEAF else self.shared)[each] = value
            return value

        return node.fold(roots, visit, ChainMap({}, self.per_leaf[number], self.shared))

    def compute(self, task: Task, each: Node, args: list[Array]) -> Array:
        """Return one node's value, given those of its arguments."""
        if each.op in node.TREE_REDUCTIONS:
            return self.total(each)
        if not each.args:
            return self.source(task, each)
        if each.op == node.CALL:
            return self.call(task, each, args)
        if each.op == node.RESULT:
            return args[0][each.payload] if args[0] else 0.0
        if each.scope < Scope.ELEMENT and each.op not in node.LEAF_REDUCTIONS:
            return self.scalars.apply(each.op, *args)
        assert task.param is not None
        like, library = self.arrays[task.param], self.job.layouts[task.param].library
        args = [
            _cast(library, value, "bool" if arg.boolean else task.variant.dtype, like)
            for arg, value in zip(each.args, args, strict=True)
        ]
        if each.op in blocks.OPERATIONS:
            codec = Codec(library, like, self.job.layouts[task.param].shape)
            return library.cast(getattr(codec, each.op)(*args), task.variant.dtype, like)
        if each.op == precision.NOISE:
            total = args[0] + args[1]
            return library.apply("where", total < 2.0**16, total, total - 2.0**16)
        if each.op == node.ALONG:
            along, shape = along_of(each), self.job.layouts[task.param].shape
            operand = args[0] if along.of_reduced else library.xp.broadcast_to(args[0], shape)
            return reduce(library, task.variant.dtype, along, operand)
        if each.op == noise.SCRAMBLE:
            words = [library.cast(arg, "int32", like) for arg in args]
            return library.cast(noise.scrambled(words, _shifted), task.variant.dtype, like)
        if each.op in precision.ROUNDINGS:
            return library.rounded(args[0], precision.ROUNDINGS[each.op])
        if each.op == precision.DITHER:
            value, offset = (library.cast(arg, "float32", like) for arg in args)
            return _dither(library, value, offset)
        if each.scope >= Scope.ELEMENT:
            return library.apply(each.op, *args)
        shape = self.job.layouts[task.param].as_real().shape
        wide = library.xp.broadcast_to(library.cast(args[0], "float64", like), shape)
        if each.op == "sum_squares":
            wide = library.apply("multiply", wide, wide)
        return self.scalar(library.xp.max(wide) if each.op == "max" else library.xp.sum(wide))

    def call(self, task: Task, call: Node, args: list[Array]) -> list[Array] | None:
        """Call a function on whole arrays, if its condition holds."""
        assert task.param is not None
        like, layout = self.arrays[task.param], self.job.layouts[task.param]

        def argument(each: Node, value: Array) -> Array:
            if each.scope is Scope.ELEMENT:
                return layout.library.xp.broadcast_to(value, layout.shape)
            return value if each.scope is Scope.WHOLE else self.scalars.number(value)

        values = list(map(argument, call.args[1:], args[1:]))

        def results() -> list[Array]:
            return Caller(function_of(call), self.job, task).one(like, values)

        return results() if call.args[0] is node.TRUE else self.scalars.branch(args[0], results)

    def total(self, total: Node) -> Array:
        """Reduce over the tree."""
        value = self.scalar(context.neutral(total.op))
        combine = "maximum" if total.op == "tree_max" else "add"
        for number, task in enumerate(self.job.tasks):
            terms = [term for each, term in task.variant.terms if each is total]
            for term in self.evaluate(number, terms):
                value = self.scalars.apply(combine, value, term)
        return value

    def source(self, task: Task, each: Node) -> Array:
        """Return the value of a node that has no arguments."""
        if each.op == "constant":
            return self.scalar(node.value_of(each), "bool" if each.boolean else "float64")
        if each.op == "hyperparameter":
            return self.scalar(self.arrays[HYPERPARAMETERS][each.payload])
        if each is PRESENT:
            return self.scalar(task.grad is not None and self.arrays[task.grad] is not None, "bool")
        if each is SALT:
            return self.scalar(task.salt)
        if each is SIZE:
            assert task.param is not None
            return self.scalar(self.job.layouts[task.param].as_real().size)
        buffer = buffer_of(each)
        place = task.places[buffer]
        if buffer.scope is Scope.ELEMENT:
            return self.elements(task, buffer, place)
        array = self.arrays[place.array]
        if buffer.scope is Scope.WHOLE:
            return array
        return self.scalar(array if place.entry is None else array[place.entry])

    def elements(self, task: Task, buffer: Buffer, place: Place) -> Array:
        """Read a buffer that has the leaf's shape."""
        assert task.param is not None
        like, layout = self.arrays[task.param], self.job.layouts[task.param]
        library, array = layout.library, self.arrays[place.array]
        if buffer in precision.POSITIONS:
            half = self.positions(library, like, layout.as_real(), precision.POSITIONS[buffer])
            return library.cast(half, "float32", like)
        if isinstance(array, Rows):
            dense = library.full(like, layout.shape, self.job.layouts[place.array].dtype, 0)
            if buffer.name == LISTED:
                ones = library.full(array.values, tuple(array.values.shape), buffer.dtype, 1)
                counts = library.full(like, layout.shape, buffer.dtype, 0)
                counts = library.add_rows(counts, array.indices, ones)
                return counts if layout.as_real() is layout else counts[..., None]
            array = library.add_rows(dense, array.indices, array.values)
        real = 0.0 if array is None else library.as_real(array)
        return library.cast(real, task.variant.dtype, like)

    def positions(self, library: Library, like: Array, layout: Layout, bit: int) -> Array:
        """Return the values of one of `precision.POSITIONS`."""
        periods = -(-layout.size // 2**16)
        # The low half repeats.
        counted = np.arange(layout.size if bit else min(layout.size, 2**16))
        half = library.from_numpy(
            ((counted * precision.POSITION_FACTOR >> bit) % 2**16).astype("f"), like
        )
        whole = half if bit else library.xp.tile(half, (periods,))[: layout.size]
        return library.xp.reshape(whole, layout.shape)
