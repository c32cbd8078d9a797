"""Take a step: one compiled call checks every array, and another does the arithmetic."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence

import numpy as np

from typedopt.arrays import Array
from typedopt.backends.cpu import sparse
from typedopt.backends.cpu.pool import MAX_THREADS, POOL, allowed_threads
from typedopt.backends.cpu.records import ELEMENTS_PER_THREAD
from typedopt.backends.cpu.tables import Tables
from typedopt.backends.job import Job, Runner
from typedopt.backends.kernels import loader
from typedopt.backends.kernels.records import MAY_OVERLAP

_WORD = ctypes.c_int64
_RELEASING_THE_GIL = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)


def build(job: Job) -> Runner:
    """Return a runner for a job. While one thread is in it, it returns None to the others."""
    tables = Tables(job)
    check = tables.read
    sweep = _RELEASING_THE_GIL(loader.driver("cpu.native.driver", "run"))
    checklist, agenda = _WORD(tables.checklist.address), _WORD(tables.agenda.address)
    wiring = tables.wiring
    allocators = [each.library.allocator(each) for each in wiring.layouts[len(job.layouts) :]]
    keep_heap(tables.new_bytes)
    copied = [(wiring.target[index], index, job.layouts[index]) for index in wiring.copied_first()]
    sparse_tasks = [number for number, task in enumerate(job.tasks) if task.sparse]
    busy = threading.Lock()

    def run(arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        if busy.locked():
            return None
        with busy:  # If an interrupt leaves it taken, as on Python 3.14, a new plan takes over.
            outputs = tuple([allocate() for allocate in allocators]) if allocators else ()
            arrays += outputs
            status = check(checklist, arrays, None)
            kept: list[object] = []  # Memory that the agenda points into for this call.
            if status == MAY_OVERLAP:
                kept += _separate(tables)
            elif status:
                return None
            if sparse_tasks:
                kept += sparse.attach(tables, sparse_tasks, arrays)
                for target, index, layout in copied:
                    layout.library.assign(arrays[target], arrays[index])
            threads = tables.length // ELEMENTS_PER_THREAD
            threads = min(threads, allowed_threads(), MAX_THREADS) if threads > 1 else 1
            if threads > 1 and (threads > tables.threads or tables.process != POOL.process):
                tables.prepare(threads)
            sweep(agenda, threads)
            return outputs

    return run


def keep_heap(size: int) -> None:
    """Keep a pure step's arrays from being returned to the system and faulted in again.

    glibc holds on to free memory up to twice the largest block, below 32 MiB, that it has freed.
    """
    np.empty(min(size, 2**25 - 2**14), np.uint8)


def _separate(tables: Tables) -> list[object]:
    """Redirect the gradients that the step would overwrite to copies."""
    copies: list[object] = []
    for index in tables.endangered():
        address, (low, high) = int(tables.addresses[index]), tables.job.layouts[index].span
        copy = (ctypes.c_char * (high - low)).from_buffer_copy(
            (ctypes.c_char * (high - low)).from_address(address + low)
        )
        tables.addresses[index] = ctypes.addressof(copy) - low
        copies.append(copy)
    return copies
