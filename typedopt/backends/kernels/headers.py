"""Check a call's arrays against a job, in compiled code, whichever device they are on."""

from __future__ import annotations

import ctypes

import numpy as np

from typedopt.arrays.protocol import Header
from typedopt.backends import guard
from typedopt.backends.job import Job
from typedopt.backends.kernels import loader
from typedopt.backends.kernels.cells import Wiring
from typedopt.backends.kernels.records import Checklist, Expected, Record, dtype_of

_WORD = ctypes.c_int64
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(_WORD, _WORD, ctypes.py_object, ctypes.py_object)
_UNREAD = Header(0, 0, 0, 1)  # For arrays that Python must check and locate.


class Headers:
    """What a job's arrays, and then its new ones, must be like.

    Attributes:
        read: Takes the address of `checklist`, the arrays and None. It fills in `addresses`, and
            returns `FITS`, `STALE` or `MAY_OVERLAP`.
        gates: An array's entry may be set to a gradient. Where that is None, it is passed over.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.wiring = Wiring(job)
        self.checklist = Record(Checklist)
        self.addresses = np.zeros(len(self.wiring.layouts), np.int64)
        self.gates = np.zeros_like(self.addresses)
        self.read = _HOLDING_THE_GIL(loader.driver("kernels.native.check", "read_headers"))
        self.checklist.set(find_overlap=loader.driver("kernels.native.check", "find_overlap"))
        self._expect_arrays()

    def _expect_arrays(self) -> None:
        job, layouts = self.job, self.wiring.layouts
        written = set(job.outputs if not job.fresh else ())
        grads = {task.grad: task for task in job.tasks if task.grad is not None}
        inputs = {index for task in job.tasks for index in task.inputs}
        records, dimensions = [], list[int]()
        for index, layout in enumerate(layouts):
            header = layout.library.header(layout) or _UNREAD
            task = grads.get(index)
            kind = 0 if header is _UNREAD or (task and task.sparse) else id(layout.kind)
            twin = -1 if index in inputs and layout.size and not job.fresh else 0
            if task and task.param is not None and layout.size and not job.fresh:
                param = layouts[task.param]
                alike = (param.dtype, param.strides) == (layout.dtype, layout.strides)
                twin = task.param if alike else -1
            found = (header.export, header.dtype, header.device, len(layout.shape))
            roles = (
                index in written,
                task is not None or index in job.optional,
                *layout.span,
                twin,
            )
            records.append((kind, *found, 8 * len(dimensions), *roles))
            dimensions += [*layout.shape, *(s // header.stride_unit for s in layout.strides)]
        expected = np.array(records, dtype_of(Expected))
        expected["dimensions"] += self.checklist.keep(np.array(dimensions, np.int64))
        exclusives = np.array([i for i in job.exclusive() if layouts[i].size], np.int64)
        self.checklist.set(arrays=self.checklist.keep(expected), array_count=len(expected))
        self.checklist.set(
            exclusives=self.checklist.keep(exclusives), exclusive_count=len(exclusives)
        )
        self.checklist.set(addresses=self.checklist.keep(self.addresses))
        self.checklist.set(gates=self.checklist.keep(self.gates))
        self.checklist.set(located=self.checklist.keep(np.zeros_like(exclusives)))

    def endangered(self) -> set[int]:
        """Refuse outputs that share elements, and list the gradients that would be overwritten."""
        return guard.endangered(self.job, self.addresses)
