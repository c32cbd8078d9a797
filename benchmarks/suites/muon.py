"""Muon beside Optax's, which iterates in float32, and PyTorch's, which does so in bfloat16."""

from collections.abc import Iterator

import optax
import torch

import typedopt as to
from benchmarks.contenders import pytorch, xla
from benchmarks.contenders.leaves import LIBRARIES, on_leaves_of
from benchmarks.harness import Options, Race, Run
from benchmarks.table import Table
from benchmarks.workloads import STANDARD, Problem
from typedopt.backends.kernels.target import multiplies_bfloat16

LR = 1e-2
# Without instructions for bfloat16, PyTorch's products are up to 60 times as slow as in float32.
_MOST_EMULATED = 10**6
AS_IN_OPTAX = to.Muon(
    lr=LR,
    weight_decay=0,
    layout="in_out",
    momentum_kind="corrected",
    adam_for_kernels=True,
    adam_nesterov=True,
)


def torch_muon(problem: Problem) -> Run | None:
    """Step PyTorch's Muon, and its fused AdamW for the vectors."""
    if problem.size > _MOST_EMULATED and not multiplies_bfloat16():
        return None
    params = pytorch.parameters(problem)
    muon = torch.optim.Muon([p for p in params if p.ndim == 2], LR)
    adamw = torch.optim.AdamW([p for p in params if p.ndim != 2], LR, weight_decay=0.1, fused=True)
    return Run(lambda: (muon.step(), adamw.step()), lambda: [p.detach() for p in params])


def races() -> Iterator[Race]:
    """Yield a race in float32 for each array library, and one in bfloat16."""
    level = dict.fromkeys(STANDARD, 1.0)
    for library in LIBRARIES:
        yield Race(
            f"Muon in float32, {library} leaves",
            on_leaves_of(library, AS_IN_OPTAX),
            {"Optax": xla.jitted(optax.contrib.muon(LR))},
            targets=level,
        )
    yield Race(
        "Muon in bfloat16, torch leaves",
        on_leaves_of("torch", to.Muon(lr=LR, ns_bfloat16=True)),
        {"torch": torch_muon},
        targets=level,
        tolerance=0.1,
    )


def tables(options: Options) -> Iterator[Table]:
    """Yield each race's table. 124M takes minutes, so it has to be asked for."""
    for race in races():
        yield race.table(options, [name for name in STANDARD if name != "124M"])
