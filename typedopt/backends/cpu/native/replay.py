"""Carry out a recording of arithmetic on matrices, without the GIL.

Each piece of a product copies parts of both factors to the second cache. There each panel of the
right one in turn meets all rows of the left. An element's terms are added in a fixed order by one
thread, so results depend neither on the pieces nor on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable

from typedopt.backends.cpu.native.tiles import tiles
from typedopt.backends.cpu.records import (
    ADD,
    BLOCK_DEPTH,
    BLOCK_PITCH,
    CONSTANTS,
    PRODUCT,
    ROUND,
    SYMMETRIC,
    TEMPORARIES,
    TILE_ROWS,
    Agenda,
    Instruction,
    panel_width,
)
from typedopt.backends.kernels.native.primitives import (
    atomic_add,
    call,
    divide,
    helper,
    lesser,
    record_at,
    words,
)
from typedopt.backends.kernels.target import vector_bytes

_BAND = 4  # Rows that are read side by side.

_agenda_at = record_at(Agenda)
_instruction_at = record_at(Instruction)


def run(address: int, threads: int) -> int:
    """Share out the leaves among the threads. If there is only one, share out each instruction."""
    agenda = _agenda_at(address, 0)
    agenda.threads = threads
    by_leaves = (agenda.leaf_count > 1) | (threads == 1)
    for number in range(1 if by_leaves else agenda.phase_count):
        pieces = _instruction_at(agenda.cells, number).pieces
        agenda.phase = -1 if by_leaves else number
        agenda.length = agenda.leaf_count if by_leaves else pieces
        words(agenda.cursors)[0] = 0
        call(agenda.launch if lesser(threads, agenda.length) > 1 else agenda.work, address, 0)
    return 0


@helper
def _start(address: int, memory: int, leaf: int, thread: int) -> int:
    """Return where a memory is. A thread with a leaf of its own has its own temporaries."""
    agenda = _agenda_at(address, 0)
    index = thread * (agenda.phase < 0) if memory == TEMPORARIES else leaf
    start: int = words(agenda.addresses)[memory] + index * words(agenda.links)[memory]
    return start


def _copier(size: int) -> Callable[[int, int, int, int, int, int, int], int]:
    numbers, _, copy_row, transpose, _ = tiles(size)
    width, lanes = panel_width(size), vector_bytes() // size

    @helper
    def copy(to: int, pitch: int, at: int, row: int, column: int, rows: int, columns: int) -> int:
        """Copy a matrix with any strides to contiguous rows."""
        done_rows = done_columns = 0
        if column == size:
            done_rows, done_columns = rows, columns & -width
            for i in range(rows):
                for j in range(0, done_columns * size, width * size):
                    copy_row(to + i * pitch + j, at + i * row + j)
        elif row == size:
            done_rows, done_columns = rows & -lanes, columns & -lanes
            for j in range(0, done_columns, lanes):
                for i in range(0, done_rows, lanes):
                    transpose(to + i * pitch + j * size, pitch, at + i * size + j * column, column)
        for i in range(done_rows * (done_columns == columns), rows):
            for j in range(done_columns * (i < done_rows), columns):
                numbers(to + i * pitch)[j] = numbers(at + i * row + j * column)[0]
        return 0

    return copy


def _multiplier(size: int) -> Callable[[int, int, int, int, int, int], int]:
    (numbers, multiply, *_), copy, width = tiles(size), _copier(size), panel_width(size)
    pitch, block_pitch = width * size, BLOCK_PITCH * size

    @helper
    def clear(at: int, count: int) -> int:
        """Zero what a tile leaves unused: some processors are slow on what may lie there."""
        for j in range(count):
            numbers(at)[j] = 0
        return 0

    @helper
    def fill(panels: int, at: int, row: int, column: int, depth: int, columns: int) -> int:
        """Copy a matrix to panels, about in the order in which it lies in memory."""
        if columns & (width - 1):
            clear(panels + (columns & -width) * block_pitch, depth * width)
        band = _BAND if column == size else BLOCK_DEPTH
        for k in range(0, depth, band):
            for j in range(0, columns, width):
                to, source = panels + j * block_pitch + k * pitch, at + k * row + j * column
                rows, own = lesser(band, depth - k), lesser(width, columns - j)
                copy(to, pitch, source, row, column, rows, own)
        return 0

    @helper
    def product(address: int, piece: int, out: int, a: int, b: int, panels: int) -> int:
        """Make one piece of a product. That of a symmetric one is also mirrored."""
        it = _instruction_at(address, 0)
        across = divide(it.columns + it.span - 1, it.span)
        down = divide(piece, across)
        # From the right, so that the largest pieces of a triangle come first.
        top, first = down * it.height, ((down + 1) * across - 1 - piece) * it.span
        end, is_symmetric = lesser(first + it.span, it.columns), it.op == SYMMETRIC
        height = lesser(it.height, (end if is_symmetric else it.rows) - top)
        block = panels + it.span * block_pitch
        all_sums, line = block + it.height * block_pitch, it.columns * size
        for k in range(0, it.depth * (height > 0), BLOCK_DEPTH):
            depth = lesser(BLOCK_DEPTH, it.depth - k)
            source = a + top * it.a_row + k * it.a_column
            copy(block, block_pitch, source, it.a_row, it.a_column, height, depth)
            for i in range(height, lesser(height + TILE_ROWS - 1, it.height)):
                clear(block + i * block_pitch, depth)
            source = b + k * it.b_row + first * it.b_column
            fill(panels, source, it.b_row, it.b_column, depth, end - first)
            for left in range(first, end, width):
                columns = lesser(width, end - left)
                rows = lesser(height, left + columns - top) if is_symmetric else height
                if rows <= 0:
                    continue
                panel = panels + (left - first) * block_pitch
                sums = all_sums + (left - first) * it.height * size
                for i in range(0, rows, TILE_ROWS):
                    at = block + i * block_pitch
                    multiply(sums + i * pitch, panel, at, columns, depth, k > 0)
                if k + depth == it.depth:
                    copy(out + top * line + left * size, line, sums, pitch, size, rows, columns)
                    if is_symmetric & (left > top):
                        above = lesser(rows, left - top)
                        copy(
                            out + left * line + top * size, line, sums, size, pitch, columns, above
                        )
        return 0

    return product


def _combiner(size: int) -> Callable[[int, int, int, int, int, int], int]:
    numbers, *_, round_bfloat16 = tiles(size)

    @helper
    def combine(address: int, piece: int, out: int, a: int, b: int, constants: int) -> int:
        """Make some rows of an elementwise result. The loops for usual strides vectorise."""
        it = _instruction_at(address, 0)
        adds, columns, a_column, b_column = it.op == ADD, it.columns, it.a_column, it.b_column
        p, q = numbers(constants + it.a_weight)[0], numbers(constants + it.b_weight)[0]
        for i in range(piece * it.height, lesser((piece + 1) * it.height, it.rows)):
            x, y, z = a + i * it.a_row, b + i * it.b_row, numbers(out + i * columns * size)
            if it.op == ROUND:
                for j in range(columns):
                    z[j] = round_bfloat16(numbers(x + j * a_column)[0])
            elif (a_column == size) & (b_column == size):
                for j in range(columns):
                    u, v = numbers(x)[j], numbers(y)[j]
                    z[j] = p * u + q * v if adds else u * v
            elif (a_column == size) & (b_column == 0):
                v = numbers(y)[0]
                for j in range(columns):
                    u = numbers(x)[j]
                    z[j] = p * u + q * v if adds else u * v
            else:
                for j in range(columns):
                    u, v = numbers(x + j * a_column)[0], numbers(y + j * b_column)[0]
                    z[j] = p * u + q * v if adds else u * v
        return 0

    return combine


def worker(size: int) -> Callable[[int, int], int]:
    """Return what each thread runs, for floats of so many bytes."""
    product, combine, stride = (
        _multiplier(size),
        _combiner(size),
        8 * len(Instruction.__annotations__),
    )

    def work(address: int, thread: int) -> int:
        agenda = _agenda_at(address, 0)
        panel, by_leaves = agenda.scratch + thread * agenda.scratch_bytes, agenda.phase < 0
        first = 0 if by_leaves else agenda.phase
        while True:
            claimed = atomic_add(agenda.cursors, 1)
            if claimed >= agenda.length:
                return 0
            leaf = claimed if by_leaves else 0
            for number in range(first, agenda.phase_count if by_leaves else first + 1):
                it, row = _instruction_at(agenda.cells, number), agenda.cells + number * stride
                outs = _start(address, it.out_memory, leaf, thread) + it.out
                firsts = _start(address, it.a_memory, leaf, thread) + it.a
                seconds = _start(address, it.b_memory, leaf, thread) + it.b
                each = divide(it.pieces, it.matrices)
                for piece in range(claimed - leaf, it.pieces if by_leaves else claimed + 1):
                    matrix = divide(piece, each)
                    out = outs + matrix * it.rows * it.columns * size
                    a, b = firsts + matrix * it.a_matrix, seconds + matrix * it.b_matrix
                    if (it.op == PRODUCT) | (it.op == SYMMETRIC):
                        product(row, piece - matrix * each, out, a, b, panel)
                    else:
                        combine(
                            row,
                            piece - matrix * each,
                            out,
                            a,
                            b,
                            words(agenda.addresses)[CONSTANTS],
                        )

    return work
