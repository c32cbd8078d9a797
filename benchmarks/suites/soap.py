"""SOAP beside pytorch-optimizer's."""

import dataclasses
import functools
import itertools
import timeit
from collections.abc import Iterator
from unittest import mock

import attrs
import numpy as np
import pytorch_optimizer
import torch

import typedopt as to
from benchmarks.contenders import pytorch
from benchmarks.contenders.leaves import LIBRARIES, leaves_of, on_leaves_of
from benchmarks.harness import Contender, Options, Race, Run, require_agreement
from benchmarks.table import OURS, Row, Table
from benchmarks.workloads import STANDARD, WORKLOADS, Problem

PEER = "pytorch-optimizer"
# A vocabulary's side is left out, as is usual.
SOAP = {"lr": 1e-2, "max_precondition_dim": 4096}


def package_soap(library: str) -> Contender:
    """Step pytorch-optimizer's SOAP from our first bases: those of a null space are arbitrary."""

    def start(problem: Problem) -> Run:
        params = pytorch.parameters(problem)
        theirs, optimizer = pytorch_optimizer.SOAP(params, **SOAP), to.SOAP(**SOAP)
        theirs.step()
        grads, tree = leaves_of(library, problem)
        state, _ = optimizer.update(grads, optimizer.init(tree), tree)
        for name, param in zip(tree, params, strict=True):
            if param.ndim == 2:
                bases = state.left_basis[name], state.right_basis[name]
                theirs.state[param]["Q"] = [torch.as_tensor(basis) for basis in bases]
        return Run(theirs.step, lambda: [param.detach() for param in params])

    return start


def in_periods(contender: Contender, *, first_steps: int = 0) -> Contender:
    """Time ten steps at once, which hold one refresh of SOAP's bases. The checks take one each."""

    def start(problem: Problem) -> Run:
        run, counts = contender(problem), itertools.repeat(10)
        for _ in range(first_steps):
            run.step()

        def reload() -> None:
            nonlocal counts
            counts = itertools.chain([1], itertools.repeat(10))

        return Run(lambda: [run.step() for _ in range(next(counts))], run.result, reload=reload)

    return start


def races() -> Iterator[Race]:
    """Yield a race for each array library."""
    for library in LIBRARIES:
        yield Race(
            f"SOAP, ten steps, {library} leaves",
            in_periods(on_leaves_of(library, to.SOAP(**SOAP)), first_steps=1),
            {PEER: in_periods(package_soap(library))},
            targets=dict.fromkeys(STANDARD, 1.0),
            tolerance=0.02,  # The first steps are like signs, which rounding flips.
        )


def _ours_from_identities(library: str, problem: Problem, hyper: dict) -> Run:
    optimizer, (grads, params) = to.SOAP(**hyper), leaves_of(library, problem)
    few_grads, few = leaves_of(
        library, Problem([(1,) * len(each.shape) for each in params.values()])
    )
    counted, _ = optimizer.update(few_grads, optimizer.init(few), few)  # Its clocks are at 1.
    start = optimizer.init(params)
    slots = ("m", "v", "left", "right", "left_basis", "right_basis")
    state = attrs.evolve(counted, **{slot: getattr(start, slot) for slot in slots})
    for basis in (*state.left_basis.values(), *state.right_basis.values()):
        if basis is not None:
            np.fill_diagonal(np.asarray(basis), 1)
    return Run(functools.partial(optimizer.update_inplace, grads, state, params), params.values)


def _theirs_from_identities(problem: Problem, hyper: dict) -> Run:
    params = pytorch.parameters(problem)
    optimizer = pytorch_optimizer.SOAP(params, **hyper)
    optimizer.get_orthogonal_matrix = lambda grams: [torch.eye(len(each)) for each in grams]
    with mock.patch.object(torch, "tensordot", return_value=torch.zeros(())):  # L and R stay 0.
        optimizer.step()
    return Run(optimizer.step, lambda: [param.detach() for param in params])


def single_steps(library: str, name: str) -> Table:
    """Time one step that refreshes the bases and one that does not, where ten would take too long.

    So would the first eigenvectors, so both start from identities, in which the work is the same.
    """
    problem, hyper = Problem(WORKLOADS[name]), SOAP | {"precondition_frequency": 3}
    runs = {
        OURS: _ours_from_identities(library, problem, hyper),
        PEER: _theirs_from_identities(problem, hyper),
    }
    times = []
    for _ in range(3):  # The first step allocates, and makes our plan.
        problem.redraw(1.0)
        times.append({label: timeit.timeit(run.step, number=1) for label, run in runs.items()})
    _, plain, refreshing = times
    require_agreement(problem, {label: run.result for label, run in runs.items()}, 0.02)
    ten = {label: 9 * plain[label] + refreshing[label] for label in runs}
    rows = [Row("a step", plain), Row("a step with a refresh", refreshing), Row("9 and 1", ten, 1)]
    return Table(f"SOAP on {name}, {library} leaves", rows, "ms")


def tables(options: Options) -> Iterator[Table]:
    """Yield each race's table. 124M takes minutes and 12 GB, so it has to be asked for."""
    names = [name for name in options.workloads or STANDARD if name != "124M"]
    if names:
        for race in races():
            yield race.table(dataclasses.replace(options, workloads=tuple(names)))
    if "124M" in options.workloads:
        for library in reversed(LIBRARIES):
            yield single_steps(library, "124M")
