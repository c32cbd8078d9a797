"""Generate the source of a variant's kernel.

The text is flat Python for Numba, written in a small vocabulary (`load_float32`, `where`,
`total`, ...) that a back end supplies. It holds nothing but the library's own names and
numbers. Its one function is

    kernel(phase, row, start, stop, partials)

`row` is the address of the leaf's cells, laid out by `Kernel`. A sweep covers the elements from
`start` to `stop` and writes its reductions to `partials`. The tally after it reads `stop` of
those results, starting at `partials`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs

from typedopt.backends.kernels import pipeline
from typedopt.graph import blocks, context, node, passes, precision
from typedopt.graph.node import Node, Scope
from typedopt.graph.operations import OPERATIONS
from typedopt.graph.storage import NARROW, widened
from typedopt.graph.variant import FRESH, GRAD, PRESENT, SALT, SIZE, Buffer, Variant, buffer_of

LANES = 16  # The elements of a vector, unless it must hold a block.


class Cell:
    """The first cells of every row. The addresses of the buffers follow.

    It is no enum: NumPy swallows a Ctrl-C that lands while it inspects an enum's member.
    """

    HYPERPARAMETERS = 0  # The address of their vector.
    TOTALS = 1  # The address of the results of reductions over the tree.
    RESULTS = 2  # The address of the results of reductions over this leaf.
    SIZE = 3
    FRESH = 4
    GRAD = 5  # The gradient's address, or 0 if it is None.
    SALT = 6
    FIRST_BUFFER = 7


@attrs.frozen
class Kernel:
    """A variant's source, and where it expects its operands.

    Attributes:
        source: The text.
        inputs: The cell with the address to read each buffer from.
        outputs: The cell with the address to write each buffer to: the same, or new memory.
        cells: The length of a row.
        results: How many leaf reductions it keeps.
        storing_phase: The one phase that writes elements, or -1.
        lanes: The elements of a vector.
    """

    source: str
    inputs: dict[Buffer, int]
    outputs: dict[Buffer, int]
    cells: int
    results: int
    storing_phase: int
    lanes: int


def _expression(op: str, args: Sequence[str]) -> str:
    infix = op in OPERATIONS and OPERATIONS[op].infix
    return infix.format(*args) if infix else f"{op}({', '.join(args)})"


def storage_of(buffer: Buffer) -> str:
    """Name the way in which a buffer is loaded and stored."""
    return "scale" if buffer.per_block else buffer.dtype


def literal(value: float) -> str:
    """Spell a number."""
    if math.isnan(value):
        return "NAN"
    return repr(value).replace("inf", "INF")


def combined(op: str, a: str, b: str) -> str:
    """Spell the joining of two parts of a reduction."""
    return _expression("maximum" if node.is_max(op) else "add", (a, b))


class Writer:
    """Writes one variant's statements. A back end may arrange them in its own way."""

    def __init__(self, variant: Variant, totals: tuple[Node, ...], width: int) -> None:
        self.dtype = variant.dtype
        self.lanes = blocks.LENGTH if variant.has_blocks else LANES
        self.is_narrow = any(buffer.dtype in NARROW for buffer in variant.buffers)
        self.totals = totals
        self.width = width
        self.results = [each for each in variant.nodes() if each.op in node.LEAF_REDUCTIONS]
        self.inputs: dict[Buffer, int] = {}
        self.outputs: dict[Buffer, int] = {}
        self.cells = Cell.FIRST_BUFFER
        for buffer in variant.buffers:
            self.inputs[buffer] = Cell.GRAD if buffer.name == GRAD else self.new_cell()
        for buffer, _ in variant.outputs:
            self.outputs[buffer] = self.new_cell()
        self.lines = ["def kernel(phase, row, start, stop, partials):", "    cells = words(row)"]
        self.depth = 1
        self.variables = 0
        self.names: dict[Node, str] = {}
        self.splat: dict[Node, str] = {}
        self.tests: dict[Node, str] = {}

    def new_cell(self) -> int:
        """Add a cell to the row."""
        self.cells += 1
        return self.cells - 1

    def kernel(self, phases: Sequence[passes.Phase], *, last: bool) -> Kernel:
        """Write every phase. The `last` variant also resets the reductions over the tree."""
        storing = -1
        for index, phase in enumerate(phases):
            self.names, self.splat = {}, {}
            with self.block(f"if phase == {index}:"):
                if isinstance(phase, passes.Sweep):
                    self.sweep(phase)
                    storing = index if phase.stores else storing
                else:
                    self.tally(phase, reset=last and index == len(phases) - 1)
        self.emit("return 0")
        source = "\n".join(self.lines) + "\n"
        cells = (self.inputs, self.outputs, self.cells)
        return Kernel(source, *cells, len(self.results), storing, self.lanes)

    def emit(self, line: str) -> None:
        """Add a line."""
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Indent lines under a header, which is dropped if there are none."""
        self.emit(header)
        length = len(self.lines)
        self.depth += 1
        yield
        self.depth -= 1
        if len(self.lines) == length:
            self.lines.pop()

    def assign(self, prefix: str, expression: str) -> str:
        """Assign to a new variable, and return its name."""
        self.variables += 1
        self.emit(f"{prefix}{self.variables} = {expression}")
        return f"{prefix}{self.variables}"

    def cell(self, index: int) -> str:
        """Name a cell of the row."""
        return f"cells[{int(index)}]"

    def scalar(self, root: Node) -> str:
        """Compute a scalar, in float64, unless this phase already has."""
        for each in node.in_order([root], lambda each: not self.is_known(each)):
            if each.op == "constant":
                self.names[each] = literal(node.value_of(each))
            elif each not in self.names:
                self.names[each] = self.assign("s", self.scalar_expression(each))
        return self.names[root]

    def is_known(self, each: Node) -> bool:
        """Tell whether a scalar needs no computing from its arguments."""
        return each in self.names or each.op in node.LEAF_REDUCTIONS

    def scalar_expression(self, each: Node) -> str:
        """Return the expression for a scalar whose arguments have names."""
        if each.op in node.LEAF_REDUCTIONS:
            return f"read_float64({self.cell(Cell.RESULTS)}, {self.results.index(each)})"
        if each.op in node.TREE_REDUCTIONS:
            return f"read_float64({self.cell(Cell.TOTALS)}, {self.totals.index(each)})"
        if each.op == "hyperparameter":
            return f"read_float64({self.cell(Cell.HYPERPARAMETERS)}, {each.payload})"
        if each.op == "read":
            buffer = buffer_of(each)
            return f"read_{buffer.dtype}({self.cell(self.inputs[buffer])}, 0)"
        if each in (SIZE, SALT):
            return f"real({self.cell(Cell.SIZE if each is SIZE else Cell.SALT)})"
        if each in (PRESENT, FRESH):
            return f"{self.cell(Cell.GRAD if each is PRESENT else Cell.FRESH)} != 0"
        return _expression(each.op, [self.names[arg] for arg in each.args])

    def element(self, each: Node) -> str:
        """Name a value inside the loop. A scalar must have been through `hoist`."""
        return self.names[each] if each.scope is Scope.ELEMENT else self.splat[each]

    def hoist(self, each: Node) -> None:
        """Spread a scalar operand over a vector, before the loop."""
        if each.scope is not Scope.ELEMENT and each not in self.splat:
            dtype = "bool" if each.boolean else self.dtype
            self.splat[each] = self.assign("c", f"splat_{dtype}({self.scalar(each)})")

    def limit(self, needed: Node, sweep: passes.Sweep) -> str:
        """Name the index at which a load or store stops: 0 if it is not needed at all."""
        if needed in (node.TRUE, sweep.needed):
            return "stop"
        return self.assign("stop", f"where({self.scalar(needed)}, stop, 0)")

    def sweep(self, sweep: passes.Sweep) -> None:
        """Write a pass over a chunk: one loop for a leaf with a gradient, and one for the rest."""
        if sweep.needed is node.FALSE:
            return
        neutrals = [literal(context.neutral(each.op)) for each in sweep.reductions]
        sums = [self.assign("sum", f"splat_float64({neutral})") for neutral in neutrals]
        present = PRESENT
        for truth, test in ((node.TRUE, present), (node.FALSE, node.negate(present))):
            case = passes.assuming(sweep, present, truth)
            self.names, self.splat = {}, {}
            if case.needed is not node.FALSE:
                with self.block(f"if {self.scalar(node.both(test, case.needed))}:"):
                    self.whole_loop(case, sums, neutrals)
        for index, (each, name) in enumerate(zip(sweep.reductions, sums, strict=True)):
            self.keep(each, "partials", str(index), name)

    def keep(self, reduction: Node, address: str, index: str, name: str) -> None:
        """Reduce a vector's lanes, and write the result to a table."""
        self.emit(
            f"keep_{'max' if node.is_max(reduction.op) else 'sum'}({address}, {index}, {name})"
        )

    def accumulate(self, index: int, reduction: Node, name: str, neutral: str) -> None:
        """Take a vector of elements into the sweep's reduction with this index."""
        wide = f"to_float64({self.element(reduction.args[0])})"
        term = self.assign("x", f"within({wide}, i, stop, {neutral})")
        term = f"{term} * {term}" if reduction.op == "sum_squares" else term
        self.emit(f"{name} = {combined(reduction.op, name, term)}")

    def whole_loop(self, sweep: passes.Sweep, sums: Sequence[str], neutrals: Sequence[str]) -> None:
        """Write a loop, and what precedes it."""
        body, loads, stores = self.prepare(sweep)
        if self.is_narrow and not sweep.reductions and len(legs := pipeline.legs(body)) > 1:
            self.pipelined_loop(legs, loads, stores)
            return
        self.emit("i = start")
        with self.block("while i < stop:"):
            for each in body:
                self.names[each] = self.assign("x", self.loop_expression(each, loads))
            for index, reduction in enumerate(sweep.reductions):
                self.accumulate(index, reduction, sums[index], neutrals[index])
            for call, value in stores:
                self.emit(f"{call}, {self.element(value)})")
            self.emit("i += STRIDE")

    def pipelined_loop(
        self, legs: list[list[Node]], loads: dict[Node, str], stores: list[tuple[str, Node]]
    ) -> None:
        """Write a loop in which each leg is one vector behind the one before."""
        needs = [[arg for each in leg for arg in each.args] for leg in legs]
        needs[-1] += [value for _, value in stores]
        handed: list[dict[Node, str]] = [{}]
        for number in range(1, len(legs)):
            later = set(itertools.chain(*needs[number:]))
            kept = [each for each in [*handed[-1], *legs[number - 1]] if each in later]
            starts = ["bool(False)" if each.boolean else f"{self.dtype}(0.0)" for each in kept]
            handed.append(
                {e: self.assign("h", f"splat_{s}") for e, s in zip(kept, starts, strict=True)}
            )
        self.emit("lead = start")
        with self.block(f"while lead < stop + {len(legs) - 1} * STRIDE:"):
            for number in reversed(range(len(legs))):
                self.emit(f"i = lead - {number} * STRIDE")
                with self.block("if (start <= i) & (i < stop):"):
                    self.names |= handed[number]
                    sources = passes.loop_nodes(list(filter(pipeline.is_source, needs[number])))
                    for each in sources + legs[number]:
                        self.names[each] = self.assign("x", self.loop_expression(each, loads))
                    if number + 1 < len(legs):
                        for each, name in handed[number + 1].items():
                            self.emit(f"{name} = {self.names[each]}")
                    else:
                        for call, value in stores:
                            self.emit(f"{call}, {self.element(value)})")
            self.emit("lead += STRIDE")

    def prepare(
        self, sweep: passes.Sweep
    ) -> tuple[list[Node], dict[Node, str], list[tuple[str, Node]]]:
        """Write what precedes a loop. Return its nodes, and the `access` of each load and store."""
        roots = [each.args[0] for each in sweep.reductions] + [s.value for s in sweep.stores]
        body = self.hoisted(roots)
        loads = {
            read: self.access("load", self.inputs, buffer_of(read), needed, sweep)
            for read, needed in sweep.loads
            if read in body
        }
        stores = [
            (self.access("store", self.outputs, s.buffer, s.needed, sweep), s.value)
            for s in sweep.stores
        ]
        return body, loads, stores

    def hoisted(self, roots: Sequence[Node]) -> list[Node]:
        """Write the scalars that a loop needs, and return its own nodes."""
        body = passes.loop_nodes(roots)
        # A branch's test stays a scalar: a jump that is always predicted beats blending lanes.
        tests = dict.fromkeys(each.args[0] for each in body if node.is_branch(each))
        self.tests = {test: self.assign("test", self.scalar(test)) for test in tests}
        vectors = [each.args[1:] if node.is_branch(each) else each.args for each in body]
        for operand in itertools.chain(*vectors, roots):
            self.hoist(operand)
        return body

    def access(
        self, verb: str, cells: dict[Buffer, int], buffer: Buffer, needed: Node, sweep: passes.Sweep
    ) -> str:
        """Return the opening of a call that loads or stores a buffer's elements."""
        address = self.assign(f"{buffer.name}_{verb}", self.cell(cells[buffer]))
        return f"{verb}_{storage_of(buffer)}({address}, i, {self.limit(needed, sweep)}"

    def loop_expression(self, each: Node, loads: dict[Node, str]) -> str:
        """Return the expression for a value inside the loop."""
        if node.is_branch(each):
            test, *choices = each.args
            return _expression(each.op, [self.tests[test], *map(self.element, choices)])
        if each.op != "read":
            bounds = ["i", "stop"] if each.op == blocks.SCALE else []  # It may be a partial block.
            return _expression(each.op, [*map(self.element, each.args), *bounds])
        buffer = buffer_of(each)
        if ("float32" if buffer in precision.POSITIONS else widened(buffer.dtype)) == self.dtype:
            return f"{loads[each]})"
        return f"to_{self.dtype}({loads[each]}))"

    def tally(self, tally: passes.Tally, *, reset: bool) -> None:
        """Write a leaf's work on scalars."""
        if tally.finish:
            sums = [self.assign("s", literal(context.neutral(each.op))) for each in tally.finish]
            self.emit("i = 0")
            with self.block("while i < stop:"):
                for index, (each, name) in enumerate(zip(tally.finish, sums, strict=True)):
                    part = f"read_float64(partials, i * {self.width} + {index})"
                    self.emit(f"{name} = {combined(each.op, name, part)}")
                self.emit("i += 1")
            for each, name in zip(tally.finish, sums, strict=True):
                self.names[each] = name
                self.write("float64", Cell.RESULTS, self.results.index(each), name)
        for total, term in tally.terms:
            value = combined(total.op, self.scalar_expression(total), self.scalar(term))
            self.write("float64", Cell.TOTALS, self.totals.index(total), value)
        # Every value is computed before the first is written over an input.
        values = [self.scalar(store.value) for store in tally.stores]
        for store, value in zip(tally.stores, values, strict=True):
            self.write(store.buffer.dtype, self.outputs[store.buffer], 0, value)
        for index, total in enumerate(self.totals if reset else ()):
            self.write("float64", Cell.TOTALS, index, literal(context.neutral(total.op)))

    def write(self, dtype: str, cell: int, index: int, value: str) -> None:
        """Store a scalar in the table whose address is in a cell."""
        self.emit(f"write_{dtype}({self.cell(cell)}, {index}, {value})")
