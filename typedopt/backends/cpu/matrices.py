"""Choose the leaves whose reductions along axes a kernel does, and give it memory for them."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from typedopt.arrays import Layout
from typedopt.backends.job import Job, Task
from typedopt.backends.kernels.matrices import MatrixKernel
from typedopt.graph import blocks
from typedopt.graph.grid import Grid, Per, grid_of
from typedopt.graph.node import Scope

# Threads share a matrix by bands. More of them would take more memory, and longer to add up.
_LEAST_BAND, _MOST_BANDS = 64, 64
# Where lines are not far smaller than their leaf, as for 3x3 filters, temporaries are cheaper.
_SHORT_SIDE, _SMALL_LEAF = 16, 2**12


def _lengths(grid: Grid, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the number of a leaf's matrices, of their rows and of their columns."""
    rows, columns = min(grid.rows), min(grid.columns)
    return math.prod(shape[:rows]), math.prod(shape[rows:columns]), math.prod(shape[columns:])


def _is_in_c_order(layout: Layout) -> bool:
    packed = layout.packed(range(len(layout.shape)))
    return all(
        n == 1 or a == b
        for n, a, b in zip(layout.shape, layout.strides, packed.strides, strict=True)
    )


def sweeps_by_rows(job: Job, task: Task) -> bool:
    """Tell whether a leaf's reductions along axes are best left to its kernel."""
    assert task.param is not None
    param, grid = job.layouts[task.param], grid_of(task.variant)
    if grid is None or task.sparse or task.variant.calls or not param.size:
        return False
    if task.variant.has_blocks and _lengths(grid, param.shape)[2] % blocks.LENGTH:
        return False
    arrays = {p.array for buffer, p in task.places.items() if buffer.scope is Scope.ELEMENT}
    is_worth_it = _lengths(grid, param.shape)[2] >= _SHORT_SIDE or param.size <= _SMALL_LEAF
    return is_worth_it and all(_is_in_c_order(job.layouts[array]) for array in arrays)


def lay_out(
    kernel: MatrixKernel, shape: tuple[int, ...], cells: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """Fill in a leaf's cells for its matrices. The result must live as long as they do."""
    matrices, rows, columns = _lengths(kernel.grid, shape)
    band = max(_LEAST_BAND, -(-rows // _MOST_BANDS))
    bands = -(-rows // band)
    cells[kernel.sizes : kernel.sizes + 5] = matrices, rows, columns, band, bands
    lengths = {Per.ROW: rows, Per.COLUMN: columns, Per.MATRIX: 1}
    sizes = [
        -(-matrices * lengths[per] * (bands if banded else 1) * itemsize // 64) * 64
        for per, banded, itemsize in kernel.lines.values()
    ]
    memory = np.zeros(sum(sizes), np.uint8)
    cells[list(kernel.lines)] = memory.ctypes.data + np.cumsum([0, *sizes])[:-1]
    return memory
