"""The process's worker threads, and how many of them a step may use.

They are plain system threads that never take the GIL. Numba's own threading layers would
abort under concurrent calls or after a fork, and would change PyTorch's thread count.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from typedopt.arrays import Library
from typedopt.backends.cpu.records import CACHE_LINE, Worker
from typedopt.backends.kernels import loader
from typedopt.backends.kernels.records import dtype_of

MAX_THREADS = 64

_WORD = ctypes.c_ssize_t
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC.


def _python_api(name: str, arity: int) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(_WORD, *[_WORD] * arity)((name, ctypes.pythonapi))


_allocate = _python_api("PyMem_RawCalloc", 2)
_new_lock = _python_api("PyThread_allocate_lock", 0)
_acquire = _python_api("PyThread_acquire_lock", 2)
_start_thread = _python_api("PyThread_start_new_thread", 2)


def _began_as_a_fork() -> bool:
    """Tell whether this process is a copy of another, which Linux alone records."""
    with contextlib.suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & _FORKED_WITHOUT_EXEC)
    return False


class _Pool:
    def __init__(self) -> None:
        # Never freed, since the workers outlive the interpreter's objects.
        line = 8 * CACHE_LINE
        self.address: int = -(-_allocate(MAX_THREADS + 1, line) // line) * line
        self.words = np.ctypeslib.as_array(
            (_WORD * (MAX_THREADS * CACHE_LINE)).from_address(self.address)
        )
        self._first_process = None if _began_as_a_fork() else os.getpid()
        self.reset()

    @property
    def forked(self) -> bool:
        """Whether OpenMP, if asked, would wait for threads that a fork has left behind."""
        return self.process != self._first_process

    def reset(self) -> None:
        """Start afresh, as after a fork, which leaves the threads behind."""
        self.words[:] = 0
        self.words[1] = self.address + 8 * CACHE_LINE
        self.threads = 1
        self.process = os.getpid()
        self.growing = threading.Lock()

    def grow(self, threads: int) -> None:
        workers = self.words.view(dtype_of(Worker))
        serve = loader.driver("cpu.native.workers", "serve")
        with self.growing:
            while self.threads < threads:
                wake, done = _new_lock(), _new_lock()
                _acquire(wake, 1)
                _acquire(done, 1)
                workers[self.threads] = (0, 0, self.threads, wake, done)
                # If the system refuses a thread, the others take over its share.
                _start_thread(serve, self.address + self.threads * 8 * CACHE_LINE)
                self.threads += 1


POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)


@functools.cache
def openmp_in(binary: str | None) -> dict[str, int]:
    """Return the fields of an agenda that sweeps on a binary's OpenMP threads, if it can."""
    names = {"parallel": "GOMP_parallel", "thread_number": "omp_get_thread_num"}
    linked = ctypes.CDLL(binary) if binary else None
    if linked is None or not hasattr(linked, names["parallel"]):
        return {}
    fields = {f: ctypes.cast(linked[name], ctypes.c_void_p).value or 0 for f, name in names.items()}
    return fields | {name: loader.driver("cpu.native.team", name) for name in ("launch", "member")}


def team_for(library: Library, threads: int) -> dict[str, int]:
    """Get so many threads ready, and return the fields of an agenda that runs on them."""
    if team := {} if POOL.forked else openmp_in(library.openmp()):
        return team
    POOL.grow(threads)
    return {"launch": loader.driver("cpu.native.workers", "launch"), "pool": POOL.address}


def allowed_threads() -> int:
    """Return the host's thread count: PyTorch's if it is loaded, else OpenMP's, else the cores."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if torch_threads:
        return int(torch_threads())
    return _parse(os.environ.get("OMP_NUM_THREADS", ""))


@functools.cache
def _parse(setting: str) -> int:
    outermost = setting.partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
