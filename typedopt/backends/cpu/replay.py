"""Make a portable function's calls by replaying its recording in compiled code.

On a small leaf, an array library takes far longer to start an operation than to do it. On a large
one, it has no product that leaves out half of a symmetric result, and allocates each temporary.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from typedopt.arrays import Array, Layout
from typedopt.backends.cpu import records
from typedopt.backends.cpu.pool import MAX_THREADS, POOL, allowed_threads, team_for
from typedopt.backends.cpu.recording import Operation, Recording, Shape, Value
from typedopt.backends.cpu.records import (
    BLOCK_PITCH,
    CONSTANTS,
    RESULTS,
    TEMPORARIES,
    TILE_ROWS,
    Agenda,
    panel_width,
)
from typedopt.backends.kernels import loader
from typedopt.backends.kernels.records import Record
from typedopt.backends.kernels.target import multiplies_bfloat16, vector_bytes
from typedopt.graph.variant import Function

_WORK_PER_THREAD = 2**20  # In multiplications.
_PIECE = 2**14  # The elements of a sum that a thread claims at once.
# Each piece of a product copies its operands, so large ones are quicker, up to what the second
# cache holds. Small ones take less memory, and divide more evenly.
_LEAST_SIDE, _MOST_SIDE, _PIECES_PER_THREAD = 64, 192, 8
_PRODUCTS = records.PRODUCT, records.SYMMETRIC
# Beyond so many multiplications in one product, the library's may run on hardware that ours do not
# use: an ARM processor's matrix unit, or instructions for bfloat16.
_MOST_WITH_NARROW_VECTORS, _MOST_IN_BFLOAT16 = 2**17, 2**24
# A larger plain product is as quick in the library, whose idle threads spin in the way of ours.
_MOST_WITHOUT_SYMMETRY = 2**21
_LINE, _MOST_KEPT = 64, 2**17  # Bytes. A tiny leaf's temporaries are kept from call to call.

_WORD = ctypes.c_int64
_RELEASING_THE_GIL = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)

Places = dict[Value, tuple[int, int]]  # A memory, and the element at which the value starts.


def _in_lines(count: int) -> int:
    return -(-count // _LINE) * _LINE


def _placed(recording: Recording) -> Places:
    """Give each operation's result a place that is free while it lives, the largest first.

    The memory of the function's results is free too, until they are written.
    """
    first = {each.out: n for n, each in enumerate(recording.operations)}
    last = {x.value: n for n, each in enumerate(recording.operations) for x in (each.a, each.b)}
    last |= dict.fromkeys(recording.results, len(first))
    places = {value: (RESULTS + n, 0) for n, value in enumerate(recording.results)}
    rooms = [*((places[value][0], value.size) for value in places), (TEMPORARIES, math.inf)]
    others = [value for value in first if value not in places]
    for value in sorted(others, key=lambda each: -each.size):
        rivals = [v for v in places if first[v] <= last[value] and first[value] <= last[v]]
        for memory, room in rooms:
            start = 0
            for low, size in sorted(
                (places[v][1], v.size) for v in rivals if places[v][0] == memory
            ):
                if low < start + value.size:
                    start = max(start, _in_lines(low + size))
            if start + value.size <= room:
                places[value] = memory, start
                break
    return places


def _evenly(length: int, most: int, unit: int) -> int:
    """Return the length, in whole units, of as few equal parts as are no longer than `most`."""
    return unit * math.ceil(length / math.ceil(length / most) / unit)


def _piece(each: Operation, size: int) -> tuple[int, int]:
    """Return the rows and the columns of what a thread claims at once."""
    _, rows, columns = each.shape
    if each.op not in _PRODUCTS:
        return -(-_PIECE // columns), columns
    across = math.ceil(math.sqrt(_PIECES_PER_THREAD * allowed_threads()))
    side = min(max(min(rows, columns) // across, _LEAST_SIDE), _MOST_SIDE)
    return _evenly(rows, side, TILE_ROWS), _evenly(columns, side, panel_width(size))


def _instruction(each: Operation, places: Places, size: int) -> list[int]:
    """Return the fields of an `Instruction`."""
    (count, rows, columns), (height, span) = each.shape, _piece(each, size)
    pieces = count * -(-rows // height) * -(-columns // span)
    fields = [each.op, pieces, *each.shape, each.depth, height, span]
    for value, start, strides in ((each.out, 0, ()), each.a, each.b):
        memory, place = places[value]
        fields += [memory, *(size * n for n in (place + start, *strides))]
    return fields + [size * places[weight][1] for weight in each.weights]


@functools.cache
def _worker(size: int) -> int:
    name = "typedopt.backends.cpu.native.replay"
    return loader.load(f"{name} {size}", lambda: importlib.import_module(name).worker(size))


class _Desk:
    """What one call of a replay writes to. Calls from several Python threads each have one."""

    def __init__(self, replay: Replay) -> None:
        self.constants = replay.constants.copy()
        self.addresses = (_WORD * len(replay.strides))()
        self.addresses[CONSTANTS] = self.constants.ctypes.data
        self.agenda = agenda = Record(Agenda)
        self.words = agenda.fields[0]
        agenda.set(
            addresses=ctypes.addressof(self.addresses),
            links=agenda.keep(replay.strides),
            cells=agenda.keep(replay.instructions),
            phase_count=len(replay.instructions),
            cursors=agenda.keep(np.zeros(1, np.int64)),
            scratch_bytes=replay.scratch_bytes,
            work=_worker(self.constants.itemsize),
        )
        self.numbers: list[float] | None = None  # Those that the constants were computed from.
        self.team = 1, POOL.process
        self.memory: Array = None
        self.furnished_for: tuple[int, int] | None = None  # So many leaves and threads.


class Replay:
    """Takes a function's traced arguments, and returns new arrays of their library.

    Args:
        recording: What the function does.
        shapes: The shape of each traced argument, or None for a number.
        like: A layout with the arrays' library and dtype.
    """

    def __init__(self, recording: Recording, shapes: Sequence[Shape | None], like: Layout) -> None:
        size, self._like = like.itemsize, like
        places = _placed(recording)
        ends = [start + v.size for v, (memory, start) in places.items() if memory == TEMPORARIES]
        constants = [0.0] * len(recording.numbers)
        places |= {value: (CONSTANTS, n) for n, value in enumerate(recording.numbers)}
        for value in recording.identities:
            places[value] = CONSTANTS, len(constants)
            constants += [float(n == value.size // 2) for n in range(value.size)]
        arrays = [*recording.results, *recording.arguments.values()]
        places |= {value: (RESULTS + n, 0) for n, value in enumerate(arrays)}
        self.constants = np.array(constants, like.dtype)
        self.instructions = np.array(
            [_instruction(each, places, size) for each in recording.operations], np.int64
        )
        self._temporary_bytes = _in_lines(size * max(ends, default=0))
        self.strides = np.array([self._temporary_bytes, 0, *(size * v.size for v in arrays)])
        pieces = [_piece(each, size) for each in recording.operations if each.op in _PRODUCTS]
        lengths = [(height + span) * BLOCK_PITCH + height * span for height, span in pieces]
        self.scratch_bytes = _in_lines(size * max(lengths, default=0))
        self._formulas = list(recording.numbers.values())
        self._arguments = {n: shape for n, shape in enumerate(shapes) if shape is not None}
        self._numbers = [n for n, shape in enumerate(shapes) if shape is None]
        self._results = [shape[1:] for shape in recording.shapes]
        self._work = sum(map(_work, recording.operations))
        self._run = _RELEASING_THE_GIL(loader.driver("cpu.native.replay", "run"))
        self._for_stack = functools.cache(self._ways)
        self._desks: list[_Desk] = []

    def _ways(self, stack: Shape) -> tuple[list[tuple[Callable[..., Array], ...]], ...]:
        """Return how to make and how to find each result, and each argument, in C order."""
        library = self._like.library

        def ways(shape: Shape) -> tuple[Callable[..., Array], ...]:
            layout = attrs.evolve(self._like, shape=stack + shape).new(range(len(stack + shape)))
            return library.allocator(layout), library.locator(layout)

        return list(map(ways, self._results)), list(map(ways, self._arguments.values()))

    def __call__(self, values: Sequence[Array], stack: Shape) -> list[Array]:
        """Replay for one leaf, or for each of a stack if that has a length."""
        try:
            desk = self._desks.pop()
        except IndexError:
            desk = _Desk(self)
        library, leaves = self._like.library, stack[0] if stack else 1
        for_results, for_arguments = self._for_stack(stack)
        results, copies = [allocate() for allocate, _ in for_results], []
        addresses = [locate(x) for x, (_, locate) in zip(results, for_results, strict=True)]
        for n, (allocate, locate) in zip(self._arguments, for_arguments, strict=True):
            if (address := locate(values[n])) is None:
                copies.append(allocate())
                library.assign(copies[-1], values[n])
                address = library.address(copies[-1])
            addresses.append(address)
        desk.addresses[RESULTS:] = addresses
        if (numbers := [values[n] for n in self._numbers]) != desk.numbers:
            with np.errstate(over="ignore"):
                desk.constants[: len(self._formulas)] = [each(values) for each in self._formulas]
            desk.numbers = numbers
        threads = leaves * self._work // _WORK_PER_THREAD
        threads = min(threads, allowed_threads(), MAX_THREADS) if threads > 1 else 1
        if threads > 1 and desk.team != (threads, POOL.process):
            desk.agenda.set(**team_for(library, threads))
            desk.team = threads, POOL.process
        if desk.furnished_for != (leaves, threads):
            scratch = threads * self.scratch_bytes
            temporaries = (threads if leaves > 1 else 1) * self._temporary_bytes
            memory = np.empty(scratch + temporaries + _LINE, np.uint8)
            desk.words["scratch"] = start = _in_lines(memory.ctypes.data)
            desk.words["leaf_count"], desk.addresses[TEMPORARIES] = leaves, start + scratch
            is_kept = memory.size <= _MOST_KEPT
            desk.memory, desk.furnished_for = (
                (memory, (leaves, threads)) if is_kept else (None, None)
            )
        self._run(desk.agenda.address, threads)
        self._desks.append(desk)
        return results


def _work(operation: Operation) -> int:
    return math.prod(operation.shape) * operation.depth


def recorded(
    function: Function, arguments: Sequence[Shape | None], results: Sequence[Shape], like: Layout
) -> Replay | None:
    """Return a quicker way to call a portable function, if there is one.

    Args:
        function: The function.
        arguments: The shape of each traced argument, or None for a number.
        results: The shape of each result.
        like: A layout with the arrays' library and dtype.
    """
    try:
        recording = Recording(function, arguments)
    except (TypeError, AttributeError, ValueError):  # If the fault is its own, a real call says so.
        return None
    ops = {each.op for each in recording.operations}
    most = math.inf if records.SYMMETRIC in ops else _MOST_WITHOUT_SYMMETRY
    if records.ROUND in ops and multiplies_bfloat16():
        most = min(most, _MOST_IN_BFLOAT16)
    if vector_bytes() <= 16:
        most = min(most, _MOST_WITH_NARROW_VECTORS)
    if recording.shapes != [(1, *shape) for shape in results]:
        return None
    is_quicker = all(_work(each) <= most for each in recording.operations)
    return Replay(recording, arguments, like) if is_quicker else None
