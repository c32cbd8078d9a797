"""typedopt on the leaves of either array library."""

import functools

import numpy as np
import torch

import typedopt as to
from benchmarks.harness import Contender, Run
from benchmarks.workloads import Problem

# How to copy a leaf, and how to share a gradient.
LIBRARIES = {"NumPy": (np.array, np.asarray), "torch": (torch.tensor, torch.from_numpy)}


def leaves_of(library: str, problem: Problem) -> tuple[to.Grad, dict]:
    """Return a problem's gradients and a copy of its parameters, in an array library."""
    copy, share = LIBRARIES[library]
    grads = to.Grad({name: share(leaf) for name, leaf in problem.grads.items()})
    return grads, {name: copy(leaf) for name, leaf in problem.params.items()}


def on_leaves_of(library: str, optimizer: to.Optimizer, **inputs: object) -> Contender:
    """Step with `update_inplace`, whose matrix work then runs in that library."""

    def start(problem: Problem) -> Run:
        grads, params = leaves_of(library, problem)
        state = optimizer.init(params)
        step = functools.partial(optimizer.update_inplace, grads, state, params, **inputs)
        return Run(step, params.values)

    return start
