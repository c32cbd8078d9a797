"""The end of a plan that steps in place: tell the arrays' libraries which ones it has written."""

from __future__ import annotations

import collections
import functools
import itertools

from typedopt.arrays import Array, Library
from typedopt.engine.analysis import Analysis, Tree
from typedopt.graph import resting
from typedopt.trees.access import Script


def report_writes(
    script: Script, analysis: Analysis, inputs: dict[int, str], names: dict[Tree, list[str]]
) -> None:
    """Add the reports, given the expression for each of the job's arrays and for each leaf.

    A listed call leaves out what its missing gradients have kept from changing.
    """
    written: dict[Library, list[int]] = {}
    for index in analysis.job.outputs:
        written.setdefault(analysis.job.layouts[index].library, []).append(index)
    leaves = len(names[Tree.PARAMETER])
    owners = _written_with_gradient(analysis) if analysis.job.lenient else {}
    for library, indices in written.items():
        if not (observer := library.observer()):
            continue
        sources = filter(analysis.spreads.get, map(analysis.sources.__getitem__, indices))
        wholes = [names[source.tree][source.position] for source in sources]
        report = f"({script.listed([*map(inputs.__getitem__, indices), *wholes])})"
        if owners and not wholes:
            by_leaf = collections.defaultdict[int | None, list[int]](list)
            for index in indices:
                by_leaf[owners.get(index)].append(index)
            some = functools.partial(_some, by_leaf[None], [by_leaf[n] for n in range(leaves)])
            report += f" if len(grads.present) == {leaves}"
            report += f" else {script.constant(some)}(grads.present, arrays)"
        script.run(f"{script.constant(observer)}({report})")


def _written_with_gradient(analysis: Analysis) -> dict[int, int]:
    """Return the leaf of each array that changes only if that leaf has a gradient."""
    unchanged = {variant: resting.unchanged(variant) for variant in analysis.job.variants()}
    return {
        task.places[buffer].array: analysis.sources[task.grad].position
        for task in analysis.job.tasks
        for buffer in unchanged[task.variant]
        if task.grad is not None and task.places[buffer].entry is None
    }


def _some(
    always: list[int], by_leaf: list[list[int]], present: list[int], arrays: tuple[Array, ...]
) -> list[Array]:
    return [arrays[i] for i in itertools.chain(always, *map(by_leaf.__getitem__, present))]
