"""Lay out the rows of cells through which kernels find their operands."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from typedopt.arrays import Layout
from typedopt.backends.job import HYPERPARAMETERS, Job, Task
from typedopt.backends.kernels.source import Cell, Kernel
from typedopt.graph import blocks
from typedopt.graph.node import Scope
from typedopt.graph.precision import POSITION_FACTOR, POSITIONS
from typedopt.graph.variant import GRAD, LISTED, Buffer


class Irregular(NamedTuple):
    """An operand whose elements do not simply follow one another as the leaf is swept.

    Attributes:
        cell: The cell with its address.
        output_cell: The other cell with that address, or 0 if it is only read.
        shape: Its axes in the order of the sweep, merged where possible. There are at least
            two, and if the gradient is sparse the first is that of the rows.
        strides: The bytes between neighbours along those axes.
        sparse: Whether it stores only the listed rows.
        listed: Whether it is the mask of the listed rows.
        position: If it is one of `precision.POSITIONS`, 16 more than the bit of its addresses,
            counted from 0, at which its values start.
        shift: The bits of an element's index that do not count, if it has a value for each block.
    """

    cell: int
    output_cell: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    sparse: bool = False
    listed: bool = False
    position: int = 0
    shift: int = 0


class Wiring:
    """Connects a job's arrays to its kernels. New arrays are numbered after the job's own."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.layouts = list(job.layouts)
        self.target = {index: index for index in job.outputs}
        if job.fresh:
            self.target = {index: len(job.layouts) + n for n, index in enumerate(job.outputs)}
            orders = {
                place.array: self.order(task, buffer)
                for task in job.tasks
                for buffer, place in task.places.items()
                if buffer.scope is Scope.ELEMENT
            }
            self.layouts += [job.layouts[index].new(orders.get(index)) for index in job.outputs]

    def order(self, task: Task, buffer: Buffer) -> tuple[int, ...]:
        """Return the order in which a buffer's axes are swept: if it is free, that in memory."""
        assert task.param is not None
        layout = self.job.layouts[task.places[buffer].array if buffer.per_block else task.param]
        is_fixed = task.sparse or task.variant.has_blocks
        return tuple(range(len(layout.shape))) if is_fixed else layout.order

    def size(self, task: Task) -> int:
        """Return the number of real elements of a leaf."""
        return 0 if task.param is None else self.job.layouts[task.param].as_real().size

    def copied_first(self) -> list[int]:
        """List the arrays whose new arrays must start as copies, since a step skips rows."""
        return [
            task.places[buffer].array
            for task in self.job.tasks
            for buffer, _ in task.variant.outputs
            if self.job.fresh and task.rows_only and buffer.scope is Scope.ELEMENT
        ]

    def links(self, task: Task, kernel: Kernel) -> Iterator[tuple[int, int, int]]:
        """Yield each cell that holds an array's address, with the array and a byte offset."""
        yield Cell.HYPERPARAMETERS, HYPERPARAMETERS, 8 * task.first_value
        if task.grad is not None and not task.sparse:
            yield Cell.GRAD, task.grad, 0
        for cells in (kernel.inputs, kernel.outputs):
            for buffer, cell in cells.items():
                array, entry = task.places[buffer]
                if cells is kernel.outputs or (task.rows_only and buffer.scope is Scope.ELEMENT):
                    array = self.target.get(array, array)
                if buffer.name not in (GRAD, LISTED) and buffer not in POSITIONS:
                    yield cell, array, (entry or 0) * self.layouts[array].itemsize

    def irregular(self, task: Task, kernel: Kernel) -> Iterator[Irregular]:
        """Yield the operands of a leaf that cannot be swept as they lie."""
        if not self.size(task):
            return
        for buffer, cell in kernel.inputs.items():
            if buffer.scope is not Scope.ELEMENT or buffer.axes:
                continue
            if buffer in POSITIONS:
                yield from self._positions(task, buffer, cell)
                continue
            array = task.places[buffer].array
            layout = self.layouts[self.target.get(array, array) if task.rows_only else array]
            shape, strides = _merged(layout, self.order(task, buffer), keep_first=task.sparse)
            itemsize = layout.as_real().itemsize
            if buffer.name == LISTED:
                itemsize = 8 if buffer.dtype == "float64" else 4
                yield Irregular(cell, 0, itemsize, shape, (0, itemsize), not task.rows_only, True)
            elif buffer.name == GRAD and task.sparse:
                if not task.rows_only:
                    yield Irregular(cell, 0, itemsize, shape, strides, sparse=True)
            elif task.rows_only or not _contiguous(shape, strides, itemsize):
                in_place = buffer in kernel.outputs and (task.rows_only or not self.job.fresh)
                output = kernel.outputs[buffer] if in_place else 0
                shift = blocks.LENGTH.bit_length() - 1 if buffer.per_block else 0
                yield Irregular(cell, output, itemsize, shape, strides, shift=shift)

    def _positions(self, task: Task, buffer: Buffer, cell: int) -> Iterator[Irregular]:
        """Describe the positions of a leaf's elements, unless a kernel can count them itself."""
        assert task.param is not None
        param = self.job.layouts[task.param]
        reals = param.itemsize // param.as_real().itemsize
        in_order = attrs.evolve(param, itemsize=reals * POSITION_FACTOR)
        in_order = in_order.packed(range(len(param.shape)))
        shape, strides = _merged(in_order, self.order(task, buffer), keep_first=task.sparse)
        if task.rows_only or not _contiguous(shape, strides, POSITION_FACTOR):
            yield Irregular(cell, 0, 2, shape, strides, position=POSITIONS[buffer] + 16)


def _merged(
    layout: Layout, order: tuple[int, ...], *, keep_first: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    real = layout.as_real()
    axes = [(real.shape[axis], real.strides[axis]) for axis in order]
    axes += [(2, real.itemsize)] if real is not layout else []
    first = axes.pop(0) if keep_first else (1, 0)
    merged = [(1, real.itemsize)]
    for length, stride in axes:
        outer, outer_stride = merged[-1]
        if length > 1 and (outer == 1 or outer_stride == length * stride):
            merged[-1] = (outer * length, stride)
        elif length > 1:
            merged.append((length, stride))
    shape, strides = zip(first, *merged, strict=True)
    return shape, strides


def _contiguous(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    one_run = len(shape) == 2 and strides[1] == itemsize
    return one_run and (shape[0] == 1 or strides[0] == shape[1] * itemsize)
