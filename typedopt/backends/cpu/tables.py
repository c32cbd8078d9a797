"""Build the tables that the compiled driver walks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from typedopt.backends.cpu import matrices
from typedopt.backends.cpu.pool import MAX_THREADS, POOL, team_for
from typedopt.backends.cpu.records import (
    CACHE_LINE,
    CHUNK,
    LEAF_COST,
    Agenda,
    Leaf,
    Link,
    Operand,
)
from typedopt.backends.job import Job
from typedopt.backends.kernels import generation, loader
from typedopt.backends.kernels.cells import Irregular
from typedopt.backends.kernels.headers import Headers
from typedopt.backends.kernels.matrices import MatrixKernel
from typedopt.backends.kernels.records import Record, dtype_of
from typedopt.backends.kernels.source import Cell
from typedopt.graph.node import Scope

STREAMING_BYTES = 2**25  # New arrays of so many bytes would not stay in the caches anyway.


def _starts(lengths: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum([0, *lengths], dtype=np.int64)[:-1]


class Tables(Headers):
    """A job, laid out for the driver. One thread at a time may use it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.agenda = Record(Agenda)
        self.kernels = generation.generate(job.variants())
        self.new_bytes = sum(each.span[1] for each in self.wiring.layouts[len(job.layouts) :])
        self._lay_out_leaves()
        self._describe_operands()
        self.line_up_leaves()
        if job.lenient and not job.fresh:
            self._gate_unswept()
        self.agenda.set(
            # A reduction over the tree must wait for all leaves.
            in_waves=int(sum(self.kernels.sweeps) > 1 and not self.kernels.totals),
            sweeps=self.agenda.keep(np.array(self.kernels.sweeps, np.int64)),
            phase_count=len(self.kernels.sweeps),
            cursors=self.agenda.keep(np.zeros(MAX_THREADS * CACHE_LINE, np.int64)),
            work=loader.driver("cpu.native.driver", "work"),
            addresses=self.addresses.ctypes.data,
        )

    def _lay_out_leaves(self) -> None:
        tasks = self.job.tasks
        kernels = [self.kernels.of[task.variant] for task in tasks]
        sizes = np.array([self.wiring.size(task) for task in tasks], np.int64)
        self.rows = rows = _starts([kernel.cells for kernel in kernels])
        self.cells = cells = np.zeros(rows[-1] + kernels[-1].cells, np.int64)
        results = [kernel.results for kernel in kernels]
        cells[rows + Cell.TOTALS] = self.agenda.keep(np.array(self.kernels.totals, np.float64))
        cells[rows + Cell.RESULTS] = self.agenda.keep(np.zeros(sum(results))) + 8 * _starts(results)
        cells[rows + Cell.SIZE] = sizes
        cells[rows + Cell.SALT] = [task.salt for task in tasks]
        cells[rows + Cell.FRESH] = self.job.fresh
        for row, task, kernel in zip(rows.tolist(), tasks, kernels, strict=True):
            if isinstance(kernel, MatrixKernel):
                shape = self.job.layouts[task.param or 0].shape
                self.agenda.keep(matrices.lay_out(kernel, shape, cells[row:]))
        links = [
            (row + cell, array, offset)
            for row, task, kernel in zip(rows.tolist(), tasks, kernels, strict=True)
            for cell, array, offset in self.wiring.links(task, kernel)
        ]
        partials = -(-sizes // CHUNK) * self.kernels.partials
        self.leaves = leaves = np.zeros(len(tasks), dtype_of(Leaf))
        streaming = self.new_bytes >= STREAMING_BYTES
        leaves["kernel"] = [
            # Listed rows and sums for columns go to scratch memory, which should stay cached.
            # A kernel with no elements to store is not worth compiling a second time.
            loader.kernel(
                kernel.source,
                kernel.lanes,
                streaming=streaming and size > 0 and not (task.rows_only or task.variant.has_axes),
            )
            for task, kernel, size in zip(tasks, kernels, sizes.tolist(), strict=True)
        ]
        leaves["row"] = self.agenda.keep(cells) + 8 * rows
        leaves["row_length"] = [kernel.cells for kernel in kernels]
        leaves["size"] = sizes
        leaves["partials"] = self.agenda.keep(np.zeros(partials.sum())) + 8 * _starts(partials)
        leaves["storing_phase"] = [kernel.storing_phase for kernel in kernels]
        self.agenda.set(cells=cells.ctypes.data, partial_bytes=8 * self.kernels.partials)
        self.agenda.set(
            links=self.agenda.keep(np.array(links, dtype_of(Link))), link_count=len(links)
        )
        self.agenda.set(leaves=self.agenda.keep(leaves), leaf_count=len(leaves))

    def _describe_operands(self) -> None:
        self.irregular: dict[int, tuple[list[Irregular], NDArray[np.void]]] = {}
        for number, task in enumerate(self.job.tasks):
            operands = list(self.wiring.irregular(task, self.kernels.of[task.variant]))
            if operands:
                table = np.array([self._operand(each) for each in operands], dtype_of(Operand))
                self.irregular[number] = (operands, table)
                self.leaves["operands"][number] = table.ctypes.data
                self.leaves["operand_count"][number] = len(operands)
        self._scratch_bytes = 0
        if self.irregular:
            words = self.leaves["operand_count"] * CHUNK + self.leaves["row_length"]
            self._scratch_bytes = 8 * CACHE_LINE * -(-int(words.max()) // CACHE_LINE)
            self.agenda.set(
                via_scratch=loader.driver("cpu.native.scratch", "via_scratch"),
                scratch_bytes=self._scratch_bytes,
            )
        self.prepare(1)

    def _gate_unswept(self) -> None:
        """Pass over a leaf's elements when it has no gradient, if no kernel would touch them."""
        for number, task in enumerate(self.job.tasks):
            variant = task.variant
            is_plain = not (task.sparse or variant.has_axes or number in self.irregular)
            if task.grad is not None and is_plain and variant in self.kernels.unswept:
                self.leaves["gate"][number] = task.grad
                for buffer, _ in variant.outputs:
                    if buffer.scope is Scope.ELEMENT:
                        self.gates[task.places[buffer].array] = task.grad
        self.leaves["whole_size"] = self.leaves["size"]
        self.agenda.set(gated=int(self.leaves["gate"].any()))

    def _operand(self, each: Irregular) -> tuple[int, ...]:
        dimensions = self.agenda.keep(np.array(each.shape + each.strides, np.int64))
        located = (each.cell, each.output_cell, each.itemsize, len(each.shape), dimensions)
        return (*located, 0, 0, each.sparse, each.position, each.shift)

    def line_up_leaves(self) -> None:
        """Lay the leaves end to end on the line that the threads divide."""
        lengths = self.leaves["size"] + LEAF_COST
        self.leaves["position"] = np.cumsum(lengths) - lengths
        self.length = int(self.leaves["position"][-1])

    def prepare(self, threads: int) -> None:
        """Get ready to run on up to so many threads."""
        self._scratch = np.empty(threads * self._scratch_bytes, np.uint8)
        self.agenda.set(scratch=self._scratch.ctypes.data)
        if threads > 1:
            host = self.job.layouts[self.job.tasks[0].param or 0].library
            self.agenda.set(**team_for(host, threads))
        self.threads = threads
        self.process = POOL.process
