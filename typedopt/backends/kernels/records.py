"""The records with which compiled code checks a call's arrays. Every field is an int64."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from typedopt.stubs.memo import per_class

# What `check` finds.
FITS, STALE, MAY_OVERLAP = range(3)


class Checklist:
    """One job's arrays. A name in the plural is the address of a table."""

    arrays: int
    array_count: int
    gates: int  # For each array, 0 or the gradient without which it is passed over.
    addresses: int  # Where each array is in this call, or 0 if it is None or passed over.
    exclusives: int  # The arrays that may not overlap. `check` keeps them sorted by address.
    exclusive_count: int
    located: int  # Room for those of them that have an address.
    find_overlap: int  # The compiled function of that name.


class Expected:
    """What one array must be like."""

    kind: int  # The address of its class, or 0 if Python checks it.
    export: int  # Its library's function that fills in a DLTensor, or 0 for NumPy.
    dtype: int  # DLPack's code, or two of NumPy's type numbers, of 16 bits each.
    device: int
    ndim: int
    dimensions: int  # The shape and then the strides, in the library's own unit.
    writable: int
    optional: int
    low: int  # Its span of bytes.
    high: int
    twin: int  # For a gradient that the step must not overwrite, what it may coincide with.


@per_class
def dtype_of(record: type) -> np.dtype[np.void]:
    """Return a record's memory layout. If it has `WORDS`, it is padded to so many."""
    names = list(record.__annotations__)
    words = getattr(record, "WORDS", len(names))
    return np.dtype({"names": names, "formats": ["i8"] * len(names), "itemsize": 8 * words})


class Record:
    """One record, and the tables that it points to, which live as long as it does."""

    def __init__(self, kind: type) -> None:
        self.fields = np.zeros(1, dtype_of(kind))
        self.address: int = self.fields.ctypes.data
        self._tables: list[NDArray[np.generic]] = []

    def keep(self, table: NDArray[np.generic]) -> int:
        """Hold on to a table, and return its address."""
        self._tables.append(table)
        return table.ctypes.data

    def set(self, **fields: int) -> None:
        """Fill in some fields."""
        for name, value in fields.items():
            self.fields[name] = value
