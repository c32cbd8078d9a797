"""The records that Python fills in and the compiled driver reads. Every field is an int64."""

from __future__ import annotations

from typedopt.backends.kernels.target import vector_bytes

CHUNK = 8192  # Elements per call of a kernel. Reductions depend on it, never on the threads.
LEAF_COST = 256  # Starting on a leaf takes as long as so many elements.
ELEMENTS_PER_THREAD = 24_000  # A second thread pays for itself once each has about so many.
WAVE_PER_THREAD = 2**18  # So many elements are still in the cache for a second sweep.
CACHE_LINE = 16  # In words, generously: what threads write often is kept this far apart.

# What a worker is doing.
IDLE, ASLEEP, POSTED, RUNNING, AWAITED = range(5)

# What an instruction does.
PRODUCT, SYMMETRIC, MULTIPLY, ADD, ROUND = range(5)
# The first memories of a replay. After those of the results come those of the arguments.
TEMPORARIES, CONSTANTS, RESULTS = range(3)
# A product's tile fills the registers, and a panel of this depth most of the first cache.
TILE_ROWS, BLOCK_DEPTH = 6, 128 if vector_bytes() == 64 else 256
# The rows of a copied block are so far apart that they fall into different sets of that cache.
BLOCK_PITCH = BLOCK_DEPTH + 16


def panel_width(itemsize: int) -> int:
    """Return how many columns of a product are made together. AVX-512 has twice the registers."""
    return (4 if vector_bytes() == 64 else 2) * vector_bytes() // itemsize


class Agenda:
    """One job's tables. A name in the plural is the address of a table.

    In a replay, the cells are instructions and each is a phase; the addresses are those of its
    memories, and the links their strides from one leaf to the next.
    """

    addresses: int  # Where each array is in this call, from `Checklist`.
    links: int
    link_count: int
    cells: int
    leaves: int
    leaf_count: int
    sweeps: int
    phase_count: int
    phase: int
    in_waves: int  # Whether a few leaves go through all phases before the next ones begin.
    start: int  # Leaves lie end to end on one line. Threads divide this wave's part of it.
    length: int
    gated: int  # Whether any leaf has a gate, so that the line is laid anew in each step.
    threads: int
    cursors: int  # How far each thread's share of the line has been claimed.
    partial_bytes: int
    work: int  # The compiled functions of the same names.
    launch: int
    via_scratch: int
    member: int
    parallel: int  # OpenMP's GOMP_parallel and omp_get_thread_num, if a step borrows its threads.
    thread_number: int
    pool: int
    scratch: int
    scratch_bytes: int  # For each thread.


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
    position: int  # Where it starts on the agenda's line.
    size: int
    gate: int  # If not 0, the array of its gradient, without which its size is 0 for a step.
    whole_size: int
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
    position: int  # These two are as in `Irregular`.
    shift: int


class Instruction:
    """One operation of a replay, on a stack of matrices. Places and strides are in bytes."""

    op: int
    pieces: int  # What threads share out.
    matrices: int
    rows: int
    columns: int
    depth: int  # A product's inner length.
    height: int  # A piece's rows.
    span: int  # In a product, a piece's columns: whole panels.
    out_memory: int  # The result is contiguous.
    out: int
    a_memory: int
    a: int
    a_matrix: int
    a_row: int
    a_column: int
    b_memory: int
    b: int
    b_matrix: int
    b_row: int
    b_column: int
    a_weight: int  # A sum multiplies its terms by these, in the memory of the constants.
    b_weight: int


class Pool:
    """The worker threads."""

    claimed: int
    workers: int


class Worker:
    """One thread's mailbox."""

    WORDS = CACHE_LINE

    state: int
    agenda: int
    index: int
    wake: int  # Locks of Python's C interface, used as semaphores.
    done: int
