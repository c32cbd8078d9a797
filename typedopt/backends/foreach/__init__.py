"""The multi-tensor back end: the graph in torch's `_foreach` operations, for any of its devices."""

from __future__ import annotations

from typedopt.arrays import Layout
from typedopt.backends.job import HYPERPARAMETERS, Job, Runner
from typedopt.graph import node, noise, precision
from typedopt.graph.operations import OPERATIONS

_LOWERED = {
    *OPERATIONS,
    *node.LEAF_REDUCTIONS,
    *precision.ROUNDINGS,
    precision.DITHER,
    precision.NOISE,
    noise.SCRAMBLE,
    node.ALONG,  # `staged.build` makes calls of these.
    node.CALL,
    node.RESULT,
}


def reaches(job: Job) -> bool:
    """Tell whether a job's leaves are plain torch tensors on one device, beside its scalars."""
    layouts = job.layouts[HYPERPARAMETERS + 1 :]
    leaves = [job.layouts[task.param] for task in job.tasks if task.param is not None]
    if not all(each.library.types[0].__module__ == "torch" for each in leaves or layouts):
        return False
    if any(e.args and e.op not in _LOWERED for v in job.variants() for e in v.nodes()):
        return False
    grads = {task.grad for task in job.tasks}
    return len({each.device for each in layouts}) == 1 and all(
        # Autograd leaves some complex gradients lazily conjugated.
        _is_plain(each) or (index in grads and "complex" in each.dtype)
        for index, each in enumerate(layouts, HYPERPARAMETERS + 1)
    )


def _is_plain(layout: Layout) -> bool:
    return layout.raw or layout.device == "meta"


def build(job: Job) -> Runner:
    """Return a runner for a job that it `reaches`, and that needs no stages."""
    from typedopt.backends.foreach.runner import Step  # noqa: PLC0415 - It imports torch.

    return Step(job)
