"""The records that Python fills in and the compiled driver reads. Every field is an int64."""

from __future__ import annotations

import numpy as np

from typedopt.stubs.memo import per_class

CHUNK = 8192  # Elements per call of a kernel. Reductions depend on it, never on the threads.
CACHE_LINE = 16  # In words, generously: what threads write often is kept this far apart.

# What `check` finds.
FITS, STALE, MAY_OVERLAP = range(3)
# What a worker is doing.
IDLE, ASLEEP, POSTED, RUNNING, AWAITED = range(5)


class Plan:
    """One job's tables. A name in the plural is the address of a table."""

    arrays: int
    array_count: int
    addresses: int  # Where each array is in this call, or 0 for a gradient that is None.
    exclusives: int  # The arrays that may not overlap. `check` keeps them sorted by address.
    exclusive_count: int
    links: int
    link_count: int
    cells: int
    leaves: int
    leaf_count: int
    sweeps: int
    phase_count: int
    phase: int
    length: int  # Leaves lie end to end on one line of this length, which threads divide.
    threads: int
    cursors: int  # How far each thread's share of the line has been claimed.
    partial_bytes: int
    find_overlap: int  # The compiled functions of the same names.
    work: int
    launch: int
    stage: int
    member: int
    parallel: int  # OpenMP's GOMP_parallel and omp_get_thread_num, if a step borrows its threads.
    thread_number: int
    pool: int
    scratch: int
    scratch_bytes: int  # For each thread.


class Expected:
    """What one array must be like."""

    kind: int  # The address of its class, or 0 if Python checks it.
    export: int  # Its library's function that fills in a DLTensor, or 0 for NumPy.
    dtype: int
    device: int
    ndim: int
    dimensions: int  # The shape and then the strides, in the library's own unit.
    writable: int
    optional: int
    low: int  # Its span of bytes.
    high: int
    twin: int  # For a gradient that the step must not overwrite, what it may coincide with.


class Link:
    """Sets a cell to an array's address plus an offset."""

    cell: int
    array: int
    offset: int


class Leaf:
    """One task."""

    kernel: int
    row: int
    row_length: int
    position: int  # Where it starts on the plan's line.
    size: int
    partials: int
    operands: int  # Its irregular operands, if it has any.
    operand_count: int
    storing_phase: int


class Operand:
    """An array that is copied through scratch memory, a chunk at a time."""

    cell: int
    output_cell: int  # Or 0 if it is only read.
    itemsize: int
    ndim: int
    dimensions: int  # The shape and then the strides, in the order of iteration.
    rows: int  # If not 0: the sorted indices along the first axis that are stored or visited.
    row_count: int
    sparse: int  # Whether only those rows are stored, as opposed to visited.
    position: int  # Whether its values are its own offsets.


class Pool:
    """The worker threads."""

    claimed: int
    workers: int


class Worker:
    """One thread's mailbox."""

    state: int
    plan: int
    index: int
    wake: int  # Locks of Python's C interface, used as semaphores.
    done: int


@per_class
def dtype_of(record: type) -> np.dtype[np.void]:
    """Return a record's memory layout."""
    names = list(record.__annotations__)
    words = CACHE_LINE if record is Worker else len(names)
    return np.dtype({"names": names, "formats": ["i8"] * len(names), "itemsize": 8 * words})
