"""Choose the best back end for each device's leaves."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Hashable

from typedopt.arrays import Layout
from typedopt.arrays.symbolic import Symbolic
from typedopt.backends import array, cpu, cuda, devices, foreach, staged
from typedopt.backends.cpu.replay import recorded
from typedopt.backends.job import HYPERPARAMETERS, Job, Runner
from typedopt.engine import merging


class Backend(enum.StrEnum):
    """What a user is told that a step runs on."""

    CPU = "CPU kernels"
    CUDA = "CUDA kernels"
    FOREACH = "torch's multi-tensor operations"
    ARRAY = "the arrays' own operations"


_reported: set[str] = set()


def _has_cpu_kernels(layout: Layout) -> bool:
    return layout.device == "cpu" and layout.library.header(layout) is not None


def site(layout: Layout) -> Hashable:
    """Return what is equal for the leaves that one back end steps together."""
    return "cpu" if _has_cpu_kernels(layout) else (layout.library, layout.device)


def backend_for(job: Job) -> Backend:
    """Return the best back end that can reach all of a job's arrays."""
    if all(map(_has_cpu_kernels, job.layouts)):
        return Backend.CPU
    if cuda.reaches(job):
        return Backend.CUDA
    return Backend.FOREACH if foreach.reaches(job) else Backend.ARRAY


def is_scattered(job: Job) -> bool:
    """Tell whether a job's arrays are on several devices, and outside any compiled function."""
    layouts = job.layouts[HYPERPARAMETERS + 1 :]
    if len({each.device for each in layouts}) == 1:
        return False
    return not any(isinstance(each.library, Symbolic) for each in layouts)


def fastest(job: Job) -> Runner:
    """Build a job on the best back ends that there are for its leaves."""
    if is_scattered(job):
        return staged.build(job, lambda stage: devices.Step(stage, site, fastest))
    backend = backend_for(job)
    if backend in (Backend.FOREACH, Backend.ARRAY):
        _report(cuda.obstacle(job.layouts[-1]), backend)
    if backend is Backend.ARRAY:
        return array.build(job)
    if backend is Backend.FOREACH:
        return staged.build(job, foreach.build)
    kernels, keeps = (
        (cpu.build, cpu.sweeps_by_rows) if backend is Backend.CPU else (cuda.build, None)
    )
    recorder = recorded if backend is Backend.CPU else None
    return staged.build(job, lambda stage: merging.build(stage, kernels), keeps, recorder)


def _report(obstacle: str | None, backend: Backend) -> None:
    if obstacle and obstacle not in _reported:
        _reported.add(obstacle)
        message = f"typedopt steps with {backend}, which is slower than its kernels: {obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
