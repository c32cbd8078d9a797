"""Take a step: check the arrays, and add the step's kernels to the caller's stream."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

import numpy as np

from typedopt.arrays import Array, Layout
from typedopt.arrays.rows import Rows
from typedopt.backends.cuda import driver, launches
from typedopt.backends.cuda.checks import checker
from typedopt.backends.cuda.device import device_at
from typedopt.backends.cuda.frameworks import Framework, framework_of
from typedopt.backends.cuda.queues import Copy, Workspace
from typedopt.backends.cuda.records import STRIDE
from typedopt.backends.cuda.tables import Launch, SparseEntries, Tables
from typedopt.backends.job import HYPERPARAMETERS, Job
from typedopt.backends.kernels.headers import Headers
from typedopt.backends.kernels.records import MAY_OVERLAP, STALE
from typedopt.graph.storage import HALVES

_MOST_STREAMS = 8
_REALS = (*HALVES, "float32", "float64")
_CAPTURED: list[Array] = []  # What CUDA graphs point into. Nothing tells when a graph is gone.


class _Preludes:
    """One call's work before its step, and the temporaries that must live until it is enqueued."""

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self.work: list[Copy | Launch] = []
        self.kept: list[Array] = []

    def keep(self, array: Array) -> int:
        self.kept.append(array)
        return self.framework.library.address(array)

    def copy(self, address: int, layout: Layout) -> int:
        """Copy an array, with its strides, and return the copy's address."""
        low, high = layout.span
        start = self.keep(self.framework.empty(high - low))
        self.work.append(Copy(start, address + low, high - low))
        return start - low

    def coalesce(self, grad: Rows, dense: Layout, chunks: int) -> SparseEntries:
        """Add up the rows of repeated indices. Only the indices are on the host.

        `Rows.coalesced` would wait for the GPU, and add with atomics, in an order that varies.
        """
        library, real, values = self.framework.library, dense.as_real(), grad.values
        order = np.argsort(grad.indices, kind="stable")
        rows, starts = np.unique(grad.indices[order], return_index=True)
        width = math.prod(real.shape[1:])
        length = len(rows) * width
        summed = self.keep(self.framework.empty(max(length, 1) * real.itemsize))
        table = self.keep(
            self.framework.upload(np.concatenate([rows, starts, [len(order)], order]))
        )
        if length:
            layout = library.describe(values)
            packed = layout.new(range(len(layout.shape)))
            if layout.strides != packed.strides or not layout.raw:
                values = library.allocator(packed)()
                library.assign(values, grad.values)
            lists = (table + 8 * len(rows), table + 8 * (2 * len(rows) + 1))
            arguments = (length, summed, self.keep(values), *lists, width)
            source = launches.ADD_ROWS.format(dtype=real.dtype, size=real.itemsize)
            self.work.append(Launch(source, arguments))
        chunk_length = -(-length // (STRIDE * max(chunks, 1))) * STRIDE
        return SparseEntries(summed, table, len(rows), length, chunk_length)

    def fetch(self, values: Array, address: int) -> Array:
        """Have the GPU read the run-time values that are its arrays. Return the rest, and NaN."""
        library, numbers = self.framework.library, np.full(len(values), np.nan)
        for index, value in enumerate(values):
            is_here = isinstance(value, library.types) and self.framework.holds(value)
            if is_here and (dtype := library.describe(value).dtype) in _REALS:
                source = launches.FETCH.format(dtype=dtype)
                self.work.append(Launch(source, (1, address + 8 * index, self.keep(value))))
            else:
                numbers[index] = value
        return numbers


class Step:
    """A runner. It never waits for the GPU, and sends it only what has moved or changed.

    A run-time value may be an array of one element on the GPU, in a vector of objects. The GPU
    reads it when the step runs, also in a replay of a CUDA graph.
    """

    def __init__(self, job: Job) -> None:
        framework = framework_of(job.layouts[-1])
        assert framework is not None
        self._job, self._framework, self._device = job, framework, device_at(framework.index)
        self._headers = Headers(job)
        self._check = checker(self._headers, framework.index)
        wiring = self._headers.wiring
        self._tables = tables = Tables(wiring)
        others = np.zeros(tables.entries - len(wiring.layouts), np.int64)
        self._entries = (self._headers.addresses, others)
        values, sparse = np.split(others, [job.layouts[HYPERPARAMETERS].size])
        self._values = values.view(np.float64)
        self._sparse = sparse.reshape(-1, len(SparseEntries._fields))
        new = wiring.layouts[len(job.layouts) :]
        self._allocators = [each.library.allocator(each) for each in new]
        self._copied = [(wiring.target[index], index) for index in wiring.copied_first()]
        self._workspaces: dict[object, tuple[Workspace, Array]] = {}  # Each with its memory.
        # Reentrant, since on Python 3.14 an interrupt as `with` begins leaves a lock taken.
        self._busy = threading.RLock()
        for each in tables.launches:
            self._device.function(each.source)

    def __call__(self, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        """Enqueue a step."""
        framework = self._framework
        # A call on the CPU may try this runner first, perhaps after a fork has made CUDA unusable.
        if type(arrays[1]) is not self._job.layouts[1].kind or not framework.holds(arrays[1]):
            return None
        outputs = tuple([allocate() for allocate in self._allocators]) if self._allocators else ()
        arrays += outputs
        preludes = _Preludes(framework)
        if arrays[HYPERPARAMETERS].dtype.hasobject:
            arrays = (preludes.fetch(arrays[HYPERPARAMETERS], self._tables.values), *arrays[1:])
        with self._busy:
            status = self._check(arrays)
            if status == STALE:
                return None
            self._values[:] = arrays[HYPERPARAMETERS]
            stream = framework.stream()
            if status == MAY_OVERLAP:
                addresses = self._headers.addresses
                for index in self._headers.endangered():
                    layout = self._job.layouts[index]
                    addresses[index] = preludes.copy(int(addresses[index]), layout)
            if self._tables.sparse:
                self._add_sparse(stream, preludes, arrays)
            self._enqueue(stream, preludes)
        return outputs

    def _add_sparse(self, stream: int, preludes: _Preludes, arrays: tuple[Array, ...]) -> None:
        if self._device.is_capturing(stream):
            raise RuntimeError(
                "a step with sparse gradients cannot be captured in a CUDA graph, since their "
                "indices are sorted on the host; use dense gradients"
            )
        for target, index in self._copied:
            self._framework.library.assign(arrays[target], arrays[index])
        for entries, (task, chunks) in zip(self._sparse, self._tables.sparse, strict=True):
            assert task.grad is not None
            entries[:] = preludes.coalesce(arrays[task.grad], self._job.layouts[task.grad], chunks)

    def _enqueue(self, stream: int, preludes: _Preludes) -> None:
        key = (stream, threading.get_ident()) if stream == driver.CU_STREAM_PER_THREAD else stream
        # It is put back only if all went well: otherwise the GPU's tables are in doubt.
        found = self._workspaces.pop(key, None)
        if found is None and not self._device.is_capturing(stream):
            found = self._new_workspace(stream, preludes)
        if found is None or not found[0].step(preludes.work):
            self._capture(stream, preludes)
        if found is not None:
            self._workspaces[key] = found
            if len(self._workspaces) > _MOST_STREAMS:
                del self._workspaces[next(iter(self._workspaces))]

    def _workspace(self, address: int, stream: int, *, capturing: bool) -> Workspace:
        job = (self._device, self._tables, self._entries)
        return Workspace(*job, address, stream, capturing=capturing)

    def _new_workspace(self, stream: int, preludes: _Preludes) -> tuple[Workspace, Array]:
        size = self._tables.image.nbytes
        memory = self._framework.empty(size)
        address = self._framework.library.address(memory)
        workspace = self._workspace(address, stream, capturing=False)
        image = preludes.keep(self._framework.upload(workspace.image()))
        preludes.work.insert(0, Copy(address, image, size))
        return workspace, memory

    def _capture(self, stream: int, preludes: _Preludes) -> None:
        """Record a step with tables of its own, so that no other step can change its replays.

        A framework's memory will not do: a graph's pool lends a block to each operation in turn.
        """
        address = self._device.reserve(self._tables.image.nbytes)
        workspace = self._workspace(address, stream, capturing=True)
        self._device.write(address, workspace.image())
        _CAPTURED.extend(preludes.kept)
        workspace.step(preludes.work)
