"""Turn the variants of a step into kernels that share their phases."""

from __future__ import annotations

import functools

import attrs

from typedopt.backends.kernels.matrices import MatrixWriter
from typedopt.backends.kernels.source import Kernel, Writer
from typedopt.graph import context, passes, precision, resting
from typedopt.graph.grid import grid_of, in_lines
from typedopt.graph.variant import Variant


@attrs.frozen
class Kernels:
    """The kernels of one step.

    Attributes:
        sweeps: For each phase, whether it is a sweep.
        of: Each variant's kernel.
        totals: The value that each reduction over the tree starts from.
        partials: How many float64 values each chunk of a sweep has room for.
        unswept: The variants whose elements a step in place touches only if there is a gradient.
    """

    sweeps: tuple[bool, ...]
    of: dict[Variant, Kernel]
    totals: tuple[float, ...]
    partials: int
    unswept: frozenset[Variant]


@functools.lru_cache(maxsize=256)
def generate(variants: tuple[Variant, ...]) -> Kernels:
    """Write the kernels of a step whose last variant is that of the step-wide scalars."""
    lowered = tuple(map(_lowered, variants))
    cut = passes.cut(lowered)
    width = max(
        len(phase.reductions)
        for phases in cut.phases.values()
        for phase in phases
        if isinstance(phase, passes.Sweep)
    )
    kernels = {}
    for variant, low in zip(variants, lowered, strict=True):
        grid = grid_of(variant) if variant.has_axes else None
        writer = (
            MatrixWriter(low, cut.totals, width, grid) if grid else Writer(low, cut.totals, width)
        )
        kernels[variant] = writer.kernel(cut.phases[low], last=variant.shared)
    neutrals = tuple(context.neutral(total.op) for total in cut.totals)
    pairs = zip(variants, lowered, strict=True)
    unswept = frozenset(variant for variant, low in pairs if resting.is_unswept(cut.phases[low]))
    return Kernels(cut.sweeps, kernels, neutrals, width, unswept)


def _lowered(variant: Variant) -> Variant:
    grid = grid_of(variant) if variant.has_axes else None
    flushed = precision.without_denormals(variant)
    return precision.with_reciprocals(in_lines(flushed, grid) if grid else flushed)
