"""Point an agenda at one call's row-sparse gradients."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from typedopt.arrays import Array
from typedopt.arrays.rows import Rows
from typedopt.backends.cpu.tables import Tables
from typedopt.backends.kernels import loader
from typedopt.backends.kernels.source import Cell

_NO_ROWS: tuple[NDArray[np.int64], NDArray[np.generic]] = np.zeros(0, np.int64), np.zeros(0)
_ADD_ROWS = """\
def kernel(target, source, rows, count, width):
    row = 0
    while row < count:
        into, start = target + words(rows)[row] * width * {size}, source + row * width * {size}
        i = 0
        while i < width:
            total = load_{dtype}(into, i, width) + load_{dtype}(start, i, width)
            store_{dtype}(into, i, width, total)
            i += STRIDE
        row += 1
    return 0
"""


@functools.cache
def _add_rows(dtype: np.dtype[np.generic]) -> Callable[..., int]:
    address = loader.kernel(_ADD_ROWS.format(dtype=dtype.name, size=dtype.itemsize))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(address)


def _coalesce(
    indices: NDArray[np.generic], values: NDArray[np.generic]
) -> tuple[NDArray[np.int64], NDArray[np.generic]]:
    """Return the distinct indices in order, and the sum of the rows of each."""
    rows, inverse = np.unique(indices.astype(np.int64, copy=False), return_inverse=True)
    values = np.ascontiguousarray(values)
    values = values.view(values.real.dtype)
    width = values.size // max(len(inverse), 1)
    summed = np.zeros((len(rows), width), values.dtype)
    addresses = (summed.ctypes.data, values.ctypes.data, inverse.ctypes.data)
    _add_rows(values.dtype)(*addresses, len(inverse), width)
    return rows, summed


def attach(tables: Tables, numbers: list[int], arrays: tuple[Array, ...]) -> list[object]:
    """Describe the gradients of some tasks. The result must be kept until the step is over."""
    kept: list[object] = []
    for number in numbers:
        task = tables.job.tasks[number]
        assert task.grad is not None
        grad: Rows | None = arrays[task.grad]
        rows, values = _NO_ROWS
        if grad is not None:
            to_numpy = tables.job.layouts[task.grad].library.to_numpy
            rows, values = _coalesce(to_numpy(grad.indices), to_numpy(grad.values))
        kept += [rows, values]
        row = tables.rows[number]
        tables.cells[row + Cell.GRAD] = 0 if grad is None else values.ctypes.data
        if number in tables.irregular:
            operands, table = tables.irregular[number]
            concerned = True if task.rows_only else table["sparse"] != 0
            table["rows"] = rows.ctypes.data * concerned
            table["row_count"] = len(rows)
            for each in operands:
                if each.listed:
                    ones = np.ones(each.shape[1], f"f{each.itemsize}")
                    tables.cells[row + each.cell] = ones.ctypes.data
                    kept.append(ones)
        if task.rows_only:
            tables.leaves["size"][number] = values.size
    tables.line_up_leaves()
    return kept
