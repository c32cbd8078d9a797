"""AdamW, in place and pure."""

from collections.abc import Iterator

import optax
import torch

import typedopt as to
from benchmarks.contenders import floor, ours, pytorch, xla
from benchmarks.harness import Options, Race
from benchmarks.table import Table
from benchmarks.workloads import ADAMW, targets

OPTAX = optax.adamw(ADAMW["lr"], weight_decay=ADAMW["weight_decay"])


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for `update_inplace`, and one for `update`."""
    yield Race(
        "AdamW, `update_inplace`",
        ours.inplace(to.AdamW(**ADAMW)),
        {
            "torch fused": pytorch.eager(torch.optim.AdamW, fused=True, **ADAMW),
            "Optax": xla.jitted(OPTAX),
            "DeepSpeed": pytorch.deepspeed_adamw(**ADAMW),
            "torch.compile": pytorch.compiled(torch.optim.AdamW, **ADAMW),
        },
        floor.moving(slots=2),
        targets(3, 1.3, 6, 1.1, 1),
        floor_targets={"124M": 0.95},
    ).table(options)
    yield Race(
        "AdamW, pure `update`",
        ours.pure(to.AdamW(**ADAMW)),
        {"Optax, no donation": xla.jitted(OPTAX, donate=False)},
        targets=targets(2, 2, 2, 2, 2),
    ).table(options)
