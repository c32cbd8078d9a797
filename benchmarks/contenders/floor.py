"""The memory floor: a Numba loop that moves a step's bytes, and shares no code with typedopt.

It has every advantage: one aligned block for all leaves, no checks, one addition per element
written, and the faster of one thread and all threads.
"""

import functools
import timeit
from collections.abc import Callable

import numba
import numpy as np
import torch

from benchmarks.harness import Contender, Run
from benchmarks.workloads import Problem

_LINE = 16  # The float32 elements in a cache line.
_PAGE = 1024
_ALWAYS_THREADED = 10**6


def moving(slots: int, *, norm: int = 0) -> Contender:
    """Read the gradient, and read and write the parameter and so many slots.

    With `norm`, a pass comes first that only reads so many of those arrays.
    """

    def start(problem: Problem) -> Run:
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        # Streams that were a whole number of pages apart would compete for the same cache sets.
        stride = -(-problem.size // _PAGE) * _PAGE + 5 * _LINE
        block = np.ones((slots + 2) * stride + _LINE, np.float32)
        block = block[-block.ctypes.data // block.itemsize % _LINE :]
        serial, threaded = (
            functools.partial(kernel, block, stride, problem.size, threads)
            for kernel in _kernels(slots + 1, norm)
        )
        if problem.size > _ALWAYS_THREADED:
            return Run(threaded, None)
        # By the best of many tries, since a choice made on noise would lower the bar.
        return Run(
            min(serial, threaded, key=lambda f: min(timeit.repeat(f, number=5, repeat=100))), None
        )

    return start


@functools.cache
def _kernels(written: int, norm: int) -> tuple[Callable[..., None], ...]:
    """Compile for a fixed number of streams. Indices are unsigned so that the loops vectorise."""
    unsigned = numba.uint64

    @numba.njit(fastmath=True)
    def squares(block, stride, start, stop):
        total = np.float32(0)
        for i in range(unsigned(start), unsigned(stop)):
            value = block[i]
            for stream in range(1, norm):
                value += block[unsigned(stream * stride) + i]
            total += value * value
        return total

    @numba.njit
    def add(block, stride, start, stop, scale):
        for i in range(unsigned(start), unsigned(stop)):
            grad = scale * block[i]
            for stream in range(1, written + 1):
                block[unsigned(stream * stride) + i] += grad

    @numba.njit
    def serial(block, stride, size, _):
        scale = 1 / squares(block, stride, 0, size) if norm else 1
        add(block, stride, 0, size, np.float32(scale))

    @numba.njit(parallel=True)
    def threaded(block, stride, size, threads):
        share = -(-size // (threads * _LINE)) * _LINE
        total = 1.0
        if norm:
            for n in numba.prange(threads):
                total += squares(block, stride, n * share, min(size, (n + 1) * share))
        for n in numba.prange(threads):
            add(block, stride, n * share, min(size, (n + 1) * share), np.float32(1 / total))

    return serial, threaded
