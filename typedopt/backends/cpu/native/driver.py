"""Run the phases of a step, without the GIL."""

from __future__ import annotations

from typedopt.backends.cpu.records import (
    CACHE_LINE,
    CHUNK,
    ELEMENTS_PER_THREAD,
    LEAF_COST,
    WAVE_PER_THREAD,
    Agenda,
    Leaf,
    Link,
)
from typedopt.backends.kernels.native.primitives import (
    atomic_add,
    call,
    divide,
    lesser,
    record_at,
    words,
)

_agenda_at = record_at(Agenda)
_leaf_at = record_at(Leaf)
_link_at = record_at(Link)


def run(address: int, threads: int) -> int:
    """Take one step, on arrays whose addresses have been read and checked."""
    agenda = _agenda_at(address, 0)
    cells, addresses = words(agenda.cells), words(agenda.addresses)
    index = 0
    while index < agenda.link_count:
        link = _link_at(agenda.links, index)
        value = addresses[link.array] + link.offset
        if cells[link.cell] != value:  # Writing would evict it from the other cores' caches.
            cells[link.cell] = value
        index += 1
    if agenda.gated:
        index = length = 0
        while index < agenda.leaf_count:
            leaf = _leaf_at(agenda.leaves, index)
            size = leaf.whole_size * (addresses[leaf.gate] != 0) if leaf.gate else leaf.size
            if (leaf.size != size) | (leaf.position != length):
                leaf.size, leaf.position = size, length
            length += size + LEAF_COST * (size != 0)
            index += 1
        threads = lesser(threads, divide(length, ELEMENTS_PER_THREAD))
        threads += threads == 0
    agenda.threads = threads
    first = 0
    while first < agenda.leaf_count:
        start = _leaf_at(agenda.leaves, first).position
        end = first + 1 if agenda.in_waves else agenda.leaf_count
        while end < agenda.leaf_count:
            if _leaf_at(agenda.leaves, end).position - start >= WAVE_PER_THREAD * threads:
                break
            end += 1
        agenda.start = start
        agenda.length = _leaf_at(agenda.leaves, lesser(end, agenda.leaf_count - 1)).position - start
        phase = 0
        while phase < agenda.phase_count:
            if words(agenda.sweeps)[phase]:
                agenda.phase = phase
                index = 0
                while index < threads:
                    cursor = start + divide(agenda.length * index, threads)
                    words(agenda.cursors)[index * CACHE_LINE] = cursor
                    index += 1
                call(agenda.launch if threads > 1 else agenda.work, address, 0)
            else:
                index = first
                while index < end:
                    leaf = _leaf_at(agenda.leaves, index)
                    chunks = divide(leaf.size + CHUNK - 1, CHUNK)
                    call(leaf.kernel, phase, leaf.row, 0, chunks, leaf.partials)
                    index += 1
            phase += 1
        first = end
    return 0


def work(address: int, thread: int) -> int:
    """Sweep this thread's share of the wave, and then whatever is left of the others'.

    A thread's share is the same in every step, so a small model stays in its core's cache.
    """
    agenda = _agenda_at(address, 0)
    share, finished = thread, 0
    while finished < agenda.threads:
        end = agenda.start + divide(agenda.length * (share + 1), agenda.threads)
        low = atomic_add(agenda.cursors + 8 * CACHE_LINE * share, CHUNK)
        if low >= end:
            finished += 1
            share = (share + 1) * (share + 1 < agenda.threads)
            continue
        # Run the chunks that start between low and high, from the last leaf to start by low.
        high = lesser(low + CHUNK, end)
        index, left = 0, agenda.leaf_count
        while left > 1:
            half = left >> 1
            index += half * (_leaf_at(agenda.leaves, index + half).position <= low)
            left -= half
        leaf = _leaf_at(agenda.leaves, index)
        chunk = divide(low - leaf.position + CHUNK - 1, CHUNK)
        # The last leaf, that of the step-wide scalars, lies past the end of the line.
        while leaf.position < high:
            start = chunk * CHUNK
            if (start < leaf.size) & (leaf.position + start < high):
                stop = lesser(start + CHUNK, leaf.size)
                partials = leaf.partials + chunk * agenda.partial_bytes
                if leaf.operand_count:
                    call(agenda.via_scratch, address, index, start, stop, partials, thread)
                else:
                    call(leaf.kernel, agenda.phase, leaf.row, start, stop, partials)
            index += 1
            leaf, chunk = _leaf_at(agenda.leaves, index), 0
    return 0
