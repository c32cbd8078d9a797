"""Clipping by the global norm, AdamW and a moving average."""

from collections.abc import Iterator

import optax
import torch

import typedopt as to
from benchmarks.contenders import floor, ours, pytorch, xla
from benchmarks.harness import Options, Race
from benchmarks.suites import adamw
from benchmarks.table import Table
from benchmarks.workloads import ADAMW, targets

MAX_NORM, DECAY = 1.0, 0.9
STACK = to.MovingAverage(to.ClipByGlobalNorm(to.AdamW(**ADAMW), MAX_NORM), DECAY)
TORCH = pytorch.clipped_and_averaged(torch.optim.AdamW, MAX_NORM, DECAY, fused=True, **ADAMW)
OPTAX = optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw.OPTAX)


def tables(options: Options) -> Iterator[Table]:
    """Yield the stack's table."""
    yield Race(
        "Clip + AdamW + moving average, `update_inplace`",
        ours.inplace(STACK, averaged=True),
        {"torch foreach + fused": TORCH, "Optax": xla.jitted(OPTAX, decay=DECAY)},
        floor.moving(slots=3, norm=1),
        targets(2.5, 3, 12, 2, 1.6),
    ).table(options)
