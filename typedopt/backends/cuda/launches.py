"""Arrange the statements of `source.Writer` into kernels for a GPU.

Each kernel's first argument is the number of threads that have work. A sweep gives a warp to
each chunk. All float64 scalars, such as `beta ** t`, are left to another kernel with one thread
for each leaf, which runs first and stores them in the leaf's row, already converted.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from typedopt.backends.cuda import records
from typedopt.backends.cuda.records import HEADER, LANES, STRIDE, WARP
from typedopt.backends.kernels import generation, source
from typedopt.graph import blocks, context, node, passes
from typedopt.graph.node import Node, Scope
from typedopt.graph.precision import POSITION_FACTOR, POSITIONS, without_denormals
from typedopt.graph.variant import Buffer, Variant, buffer_of

# Sets words of the tables. The launch itself carries each one's address and value.
PUT = """\
def kernel(count, carried):
    thread = thread_index()
    if thread < count:
        words(carried[2 * thread])[0] = carried[2 * thread + 1]
"""

# Reads a run-time value that is kept on the GPU.
FETCH = """\
def kernel(count, target, source):
    if thread_index() < count:
        store_float64_x1(target, 0, True, to_float64(load_{dtype}_x1(source, 0, True)))
"""

# Each warp reduces a run of float64 values to one.
FOLD = f"""\
def kernel(count, runs):
    thread = thread_index()
    if thread < count:
        run = words(runs + 40 * divide(thread, {WARP}))
        start, length, stride, target, is_max = run[0], run[1], run[2], run[3], run[4]
        total = -INF if is_max else 0.0
        i = thread & {WARP - 1}
        while i < length:
            part = read_float64(start, i * stride)
            total = maximum(total, part) if is_max else total + part
            i += {WARP}
        if is_max:
            keep_max(target, 0, total)
        else:
            keep_sum(target, 0, total)
"""

# Each thread adds up one element of the rows that have the same index, in their given order.
ADD_ROWS = """\
def kernel(count, target, values, starts, order, width):
    thread = thread_index()
    if thread < count:
        row = divide(thread, width)
        total = splat_{dtype}_x1(0.0)
        i, stop = words(starts)[row], words(starts)[row + 1]
        while i < stop:
            at = thread + (words(order)[i] - row) * width
            total = total + load_{dtype}_x1(values, {size} * at, True)
            i += 1
        store_{dtype}_x1(target, {size} * thread, True, total)
"""

# The bytes that a thread should be waiting for at once, if the GPU's memory is to be kept busy.
_IN_FLIGHT = 64
_DEEPEST = 4

_FIND_LEAF = f"""\
    thread = thread_index()
    if thread >= count:
        return
    header = words(leaves)[{{}}]
    leaf, row = words(header), header + {8 * HEADER}
    cells = words(row)
"""
_SCALARS = "def kernel(count, leaves, phase):\n" + _FIND_LEAF.format("thread")
_SWEEP = f"""\
def kernel(count, leaves):
{_FIND_LEAF.format(f"divide(thread, {WARP})")}\
    chunk = divide(thread, {WARP}) - leaf[{records.FIRST_CHUNK}]
    start = chunk * leaf[{records.CHUNK_LENGTH}]
    stop = start + leaf[{records.CHUNK_LENGTH}]
    stop = where(stop < leaf[{records.LENGTH}], stop, leaf[{records.LENGTH}])
    lane = thread & {WARP - 1}
    start += lane * {LANES}
"""


@attrs.frozen
class Part:
    """One variant's share of the kernels.

    Attributes:
        number: What its leaves have as their `VARIANT`.
        kernel: The cells of its row.
        words: The length of the row, with the operands and scalars after the cells.
        phases: Its work in each phase.
        results: Its leaf reductions, in the order in which they are kept.
    """

    number: int
    kernel: source.Kernel
    words: int
    phases: tuple[passes.Phase, ...]
    results: list[Node]


@attrs.frozen
class Sources:
    """The kernels of one step.

    Attributes:
        parts: Each variant's part.
        scalars: The source of the kernel with a thread for each leaf. It is given the phase.
        sweeps: For each phase, the source of the sweep of each dtype that has work.
        totals: The reductions over the tree.
        partials: How many float64 values each chunk has room for.
    """

    parts: dict[Variant, Part]
    scalars: str
    sweeps: tuple[dict[str, str], ...]
    totals: tuple[Node, ...]
    partials: int


@functools.lru_cache(maxsize=256)
def generate(variants: tuple[Variant, ...]) -> Sources:
    """Write the kernels of a step."""
    kernels = generation.generate(variants)
    lowered = tuple(map(without_denormals, variants))
    cut = passes.cut(lowered)
    parts, scalars = {}, _SCALARS
    sweeps: tuple[dict[str, str], ...] = tuple({} for _ in cut.sweeps)
    for number, (variant, low) in enumerate(zip(variants, lowered, strict=True)):
        arguments = (number, low, cut.totals, kernels.partials)
        leaf, most = _Scalars(*arguments), 0
        for index, phase in enumerate(cut.phases[low]):
            inputs: Sequence[Node] = ()
            if isinstance(phase, passes.Sweep) and phase.needed is not node.FALSE:
                packs = any(store.buffer.per_block for store in phase.stores)
                loops = (_BlockSweep if packs else _Sweep)(*arguments)
                loops.sweep(phase)
                sweeps[index][low.dtype] = sweeps[index].get(low.dtype, _SWEEP) + loops.text()
                inputs, most = loops.scalars, max(most, len(loops.scalars))
            leaf.phase(index, phase, inputs)
        scalars += leaf.text()
        words = 2 * leaf.cells + most
        parts[variant] = Part(number, kernels.of[variant], words, cut.phases[low], leaf.results)
    return Sources(parts, scalars, sweeps, cut.totals, kernels.partials)


class _Branch(source.Writer):
    """Writes one variant's branch of a kernel that all variants share."""

    def __init__(self, number: int, variant: Variant, totals: tuple[Node, ...], width: int) -> None:
        super().__init__(variant, totals, width)
        self.number = number
        self.lines, self.depth = [], 2

    def assign(self, prefix: str, expression: str) -> str:
        return super().assign(f"{prefix}_{self.number}_", expression)

    def dtype_of(self, scalar: Node) -> str:
        return "bool" if scalar.boolean else self.dtype

    def text(self) -> str:
        if not self.lines:
            return ""
        test = f"    if leaf[{records.VARIANT}] == {self.number}:"
        return "\n".join([test, *self.lines, "        return\n"])


class _Scalars(_Branch):
    def phase(self, index: int, phase: passes.Phase, inputs: Sequence[Node]) -> None:
        """Write a tally, or compute the scalar inputs of a sweep."""
        self.names = {}
        with self.block(f"if phase == {index}:"):
            for cell, each in enumerate(inputs, 2 * self.cells):
                self.emit(f"write_{self.dtype_of(each)}(row, {cell}, {self.scalar(each)})")
            if isinstance(phase, passes.Tally):
                self.terms(phase.terms)
                self.tally(passes.Tally((), (), phase.stores), reset=False)

    def terms(self, terms: Sequence[tuple[Node, Node]]) -> None:
        """Leave the leaf's terms where a fold will combine them with those of the others."""
        for total in dict(terms):
            combine = functools.partial(node.apply, "maximum" if node.is_max(total.op) else "add")
            value = self.scalar(functools.reduce(combine, [b for a, b in terms if a is total]))
            self.emit(f"write_float64(leaf[{records.TERMS}], {self.totals.index(total)}, {value})")


def _itemsize(buffer: Buffer) -> int:
    return POSITION_FACTOR if buffer in POSITIONS else np.dtype(buffer.dtype).itemsize


def _depth(reads: Sequence[Node]) -> int:
    """Return how many vectors of each operand a thread loads at once. It divides a chunk's."""
    size = sum(LANES * _itemsize(each) for each in map(buffer_of, reads) if each not in POSITIONS)
    return min(_DEEPEST, 1 << max(_IN_FLIGHT // max(size, 1), 1).bit_length() - 1)


class _Sweep(_Branch):
    """Writes a loop twice: for whole aligned vectors, and for what is left, an element at a time.

    Both give each thread the same elements in the same order, so no result depends on layout.
    """

    next_element = f"where((i + 1) & {LANES - 1} != 0, 1, {STRIDE - LANES + 1})"

    def __init__(self, number: int, variant: Variant, totals: tuple[Node, ...], width: int) -> None:
        super().__init__(number, variant, totals, width)
        self.scalars: list[Node] = []  # What it expects after the row's operands.
        self.lanes = LANES

    def scalar(self, root: Node) -> str:
        if root.scope is Scope.CONSTANT:
            return super().scalar(root)
        if root not in self.scalars:
            self.scalars.append(root)
        cell = 2 * self.cells + self.scalars.index(root)
        return f"read_{self.dtype_of(root)}(row, {cell})"

    def hoist(self, each: Node) -> None:
        if each.scope is not Scope.ELEMENT and each not in self.splat:
            splat = f"splat_{self.dtype_of(each)}_x{self.lanes}"
            self.splat[each] = self.assign("c", f"{splat}({self.scalar(each)})")

    def access(
        self, verb: str, cells: dict[Buffer, int], buffer: Buffer, needed: Node, sweep: passes.Sweep
    ) -> str:
        address, size = self.cell(cells[buffer]), _itemsize(buffer)
        # The rare loop reads its cells each time, since its registers would limit the other too.
        index, guard = self.accessed()
        index = f"divide({index}, {blocks.LENGTH})" if buffer.per_block else index
        offset = f"locate({self.cell(self.cells + cells[buffer])}, {index}, {size})"
        test = "True" if needed is sweep.needed else self.assign("needed", self.scalar(needed))
        if self.lanes == LANES:
            address, offset = self.assign(f"{buffer.name}_{verb}", address), f"{size} * {index}"
        return (
            f"{verb}_{source.storage_of(buffer)}_x{self.lanes}({address}, {offset}, {test}{guard}"
        )

    def accessed(self) -> tuple[str, str]:
        """Return the index that is accessed, and what to add to the condition for that."""
        return "i", ""

    def has_room(self, depth: int) -> str:
        """Return the condition for another round of the current loop."""
        return f"i + {(depth - 1) * STRIDE + self.lanes} <= stop"

    def term(self, reduction: Node) -> str:
        """Return what the values at `i` add to a reduction."""
        return self.element(reduction.args[0])

    def rest(self, sweep: passes.Sweep, sums: Sequence[str]) -> None:
        """Write the second loop."""
        with self.block("if i < stop:"):
            self.loop(sweep, sums, 1)

    def sweep(self, sweep: passes.Sweep) -> None:
        neutrals = [self.scalar(node.constant(context.neutral(e.op))) for e in sweep.reductions]
        sums = [self.assign("sum", f"start_{self.dtype}({neutral})") for neutral in neutrals]
        with self.block(f"if {self.scalar(sweep.needed)}:"):
            self.emit("i = start")
            with self.block(f"if {self.is_aligned(sweep)}:"):
                self.loop(sweep, sums, LANES)
            self.rest(sweep, sums)
        partials = f"leaf[{records.PARTIALS}]"
        for index, (each, name) in enumerate(zip(sweep.reductions, sums, strict=True)):
            keep = "keep_max" if node.is_max(each.op) else "keep_sum"
            self.emit(
                f"{keep}({partials}, chunk * {self.width} + {index}, finish_{each.op}({name}))"
            )

    def is_aligned(self, sweep: passes.Sweep) -> str:
        """Return the test for operands whose vectors each start at a multiple of their size."""
        loaded = [buffer_of(read) for read, _ in sweep.loads]
        cells = [(self.inputs[each], each) for each in loaded if each not in POSITIONS]
        cells += [(self.outputs[each.buffer], each.buffer) for each in sweep.stores]
        flaws = [
            f"{self.cell(cell)} & {LANES * _itemsize(each) - 1}"
            for cell, each in cells
            if not each.per_block
        ]
        return " | ".join([f"leaf[{records.IRREGULAR}]", *flaws]) + " == 0"

    def loop(self, sweep: passes.Sweep, sums: Sequence[str], lanes: int) -> None:
        self.splat, self.lanes = {}, lanes
        body, loads, stores = self.prepare(sweep)
        reads = [each for each in body if each.op == "read"]
        depth = _depth(reads) if lanes == LANES else 1
        with self.block(f"while {self.has_room(depth)}:"):
            # The loads of several rounds come first, so that a thread waits for memory only once.
            rounds = []
            for _ in range(depth):
                rounds.append({r: self.assign("x", self.loop_expression(r, loads)) for r in reads})
                if len(rounds) < depth:
                    self.emit(f"i += {STRIDE}")
            if depth > 1:
                self.emit(f"i -= {(depth - 1) * STRIDE}")
            for loaded in rounds:
                self.names |= loaded
                self.compute([each for each in body if each not in loaded], sweep, sums, stores)

    def compute(
        self,
        body: Sequence[Node],
        sweep: passes.Sweep,
        sums: Sequence[str],
        stores: Sequence[tuple[str, Node]],
    ) -> None:
        """Write what a loop does with the values at `i`, and move on to the next."""
        for each in body:
            self.names[each] = self.assign("x", self.loop_expression(each, {}))
        for each, name in zip(sweep.reductions, sums, strict=True):
            self.emit(f"{name} = accumulate_{each.op}({name}, {self.term(each)})")
        for call, value in stores:
            self.emit(f"{call}, {self.element(value)})")
        self.emit(f"i += {self.next_element if self.lanes == 1 else STRIDE}")


class _BlockSweep(_Sweep):
    """A sweep that finds the scales of blocks, for which a warp's threads must stay together.

    In the second loop they have one block between them, and those past its end only take part.
    """

    next_element = str(WARP)

    def accessed(self) -> tuple[str, str]:
        is_whole = self.lanes == LANES
        return super().accessed() if is_whole else ("lesser(i, stop - 1)", " & (i < stop)")

    def has_room(self, depth: int) -> str:
        if self.lanes == LANES:
            return f"i - lane * {LANES} + {depth * STRIDE} <= stop"
        return "i - lane < stop"

    def term(self, reduction: Node) -> str:
        neutral = source.literal(context.neutral(reduction.op))
        return f"within({super().term(reduction)}, i, stop, {neutral})"

    def rest(self, sweep: passes.Sweep, sums: Sequence[str]) -> None:
        self.emit(f"i -= lane * {LANES - 1}")
        with self.block("if i - lane < stop:"):
            self.loop(sweep, sums, 1)
