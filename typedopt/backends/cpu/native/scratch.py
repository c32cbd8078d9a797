"""Run a kernel on strided or row-sparse operands, through a chunk of scratch memory."""

from __future__ import annotations

from typedopt.backends.cpu.records import CHUNK, Agenda, Leaf, Operand
from typedopt.backends.kernels.native.primitives import (
    call,
    copy_item,
    divide,
    external,
    helper,
    lesser,
    record_at,
    words,
    write_short,
)

_agenda_at = record_at(Agenda)
_leaf_at = record_at(Leaf)
_operand_at = record_at(Operand)
_copy = external("memcpy")
_fill = external("memset")


@helper
def _move(
    address: int, index: int, data: int, scratch: int, start: int, stop: int, out: int
) -> int:
    """Copy elements of a strided operand to scratch memory, or back if `out`."""
    operand = _operand_at(address, index)
    shape = words(operand.dimensions)
    strides = words(operand.dimensions + 8 * operand.ndim)
    last, itemsize = operand.ndim - 1, operand.itemsize
    width, stride = shape[last], strides[last]
    start, stop = start >> operand.shift, -(-stop >> operand.shift)
    while start < stop:
        outer = divide(start, width)
        inner = start - outer * width
        at = data + inner * stride
        axis = last - 1
        while axis > 0:
            above = divide(outer, shape[axis])
            at += (outer - above * shape[axis]) * strides[axis]
            outer = above
            axis -= 1
        at += (words(operand.rows)[outer] if operand.rows else outer) * strides[0]
        count = lesser(width - inner, stop - start)
        target, source = (at, scratch) if out else (scratch, at)
        if operand.position:
            done = 0
            while done < count:
                write_short(scratch + 2 * done, (at + done * stride) >> (operand.position - 16))
                done += 1
        elif stride == itemsize:
            _copy(target, source, count * itemsize)
        elif stride == 0:  # Broadcast, so only ever read: copy one item, and keep doubling it.
            copy_item(scratch, at, itemsize)
            done = 1
            while done < count:
                _copy(scratch + done * itemsize, scratch, lesser(done, count - done) * itemsize)
                done *= 2
        else:
            forward, backward = (stride, itemsize) if out else (itemsize, stride)
            done = 0
            while done < count:
                copy_item(target + done * forward, source + done * backward, itemsize)
                done += 1
        scratch += count * itemsize
        start += count
    return 0


@helper
def _expand(address: int, index: int, data: int, scratch: int, start: int, stop: int) -> int:
    """Write elements of a row-sparse operand to scratch memory, as the dense array has them."""
    operand = _operand_at(address, index)
    dimensions, rows, itemsize = words(operand.dimensions), words(operand.rows), operand.itemsize
    width, row_stride = dimensions[1], dimensions[2]
    _fill(scratch, 0, (stop - start) * itemsize)
    row, end = 0, operand.row_count
    while row < end:
        middle = (row + end) >> 1
        if (rows[middle] + 1) * width <= start:
            row = middle + 1
        else:
            end = middle
    while row < operand.row_count and rows[row] * width < stop:
        begin = rows[row] * width
        first, last = -lesser(-begin, -start), lesser(begin + width, stop)
        source = data + row * row_stride + (first - begin) * itemsize
        _copy(scratch + (first - start) * itemsize, source, (last - first) * itemsize)
        row += 1
    return 0


def via_scratch(address: int, index: int, start: int, stop: int, partials: int, thread: int) -> int:
    """Gather a chunk of each irregular operand, run the kernel, and scatter what it wrote."""
    agenda = _agenda_at(address, 0)
    leaf = _leaf_at(agenda.leaves, index)
    scratch = agenda.scratch + thread * agenda.scratch_bytes
    row = scratch + leaf.operand_count * CHUNK * 8
    _copy(row, leaf.row, 8 * leaf.row_length)
    real, redirected = words(leaf.row), words(row)
    number = 0
    while number < leaf.operand_count:
        operand = _operand_at(leaf.operands, number)
        data, buffer = real[operand.cell], scratch + number * CHUNK * 8
        if data | operand.position:
            if operand.sparse:
                _expand(leaf.operands, number, data, buffer, start, stop)
            else:
                _move(leaf.operands, number, data, buffer, start, stop, 0)
            redirected[operand.cell] = buffer - (start >> operand.shift) * operand.itemsize
            if operand.output_cell:
                redirected[operand.output_cell] = redirected[operand.cell]
        number += 1
    call(leaf.kernel, agenda.phase, row, start, stop, partials)
    number = 0
    while number < leaf.operand_count * (agenda.phase == leaf.storing_phase):
        operand = _operand_at(leaf.operands, number)
        if operand.output_cell:
            buffer = scratch + number * CHUNK * 8
            _move(leaf.operands, number, real[operand.cell], buffer, start, stop, 1)
        number += 1
    return 0
