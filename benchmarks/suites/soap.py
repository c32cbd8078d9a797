"""SOAP beside pytorch-optimizer's."""

import itertools
from collections.abc import Iterator

import pytorch_optimizer
import torch

import typedopt as to
from benchmarks.contenders import pytorch
from benchmarks.contenders.leaves import LIBRARIES, leaves_of, on_leaves_of
from benchmarks.harness import Contender, Options, Race, Run
from benchmarks.table import Table
from benchmarks.workloads import STANDARD, Problem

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
            {"pytorch-optimizer": in_periods(package_soap(library))},
            targets=dict.fromkeys(STANDARD, 1.0),
            tolerance=0.02,  # The first steps are like signs, which rounding flips.
        )


def tables(options: Options) -> Iterator[Table]:
    """Yield each race's table. 124M takes an hour and 16 GB, so it has to be asked for."""
    for race in races():
        yield race.table(options, [name for name in STANDARD if name != "124M"])
