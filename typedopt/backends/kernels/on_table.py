"""Loops over a small matrix on the host, where each of NumPy's calls would outlast them all."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from typedopt.backends.kernels import loader

type Table = NDArray[np.floating]
type Loops = Callable[[Table, int, int], None]

_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def compiled(function: Loops, table: Table) -> Callable[[int, int], object]:
    """Compile a function, and give it a table in C order as its first argument.

    It may only index the table, within its bounds, and use numbers and Python's built-ins.
    """
    pointer = table.ctypes.data_as(ctypes.c_void_p)  # This keeps the table alive.
    return functools.partial(_SIGNATURE(_address(function, table.dtype.name, table.shape)), pointer)


@functools.lru_cache(maxsize=64)
def _address(function: Loops, dtype: str, shape: tuple[int, ...]) -> int:
    def find() -> Callable[..., int]:
        from typedopt.backends.kernels.native import on_table  # noqa: PLC0415 - It imports Numba.

        return on_table.entry(function, dtype, shape)

    code = function.__code__
    known = [function.__globals__.get(name) for name in code.co_names]
    return loader.load(
        repr((code.co_code, code.co_consts, code.co_names, known, dtype, shape)), find
    )
