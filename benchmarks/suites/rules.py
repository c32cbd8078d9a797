"""Each optimizer beside its fastest peer and its own floor."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import optax
import torch

import typedopt as to
from benchmarks.contenders import floor, ours, pytorch, xla
from benchmarks.harness import Contender, Options, Race
from benchmarks.table import Table
from benchmarks.workloads import LARGE, STANDARD

LR = 1e-2
FUSED = "torch fused"


class Rule(NamedTuple):
    """One optimizer and its peers.

    Attributes:
        name: The table's heading.
        optimizer: Ours.
        slots: How many arrays of the parameters' size its state has.
        peers: The same algorithm elsewhere.
        large_target: The ratio to reach on large workloads, if no peer has a fused kernel.
    """

    name: str
    optimizer: to.Optimizer
    slots: int
    peers: Mapping[str, Contender]
    large_target: float = 2


def in_torch(factory: pytorch.Factory, *, fused: bool, **hyper: object) -> dict[str, Contender]:
    """Return PyTorch's ways to run an optimizer. On a CPU, foreach is not always the faster."""
    if fused:
        return {FUSED: pytorch.eager(factory, lr=LR, fused=True, **hyper)}
    return {
        "torch foreach": pytorch.eager(factory, lr=LR, foreach=True, **hyper),
        "torch loop": pytorch.eager(factory, lr=LR, foreach=False, **hyper),
    }


def in_optax(optimizer: optax.GradientTransformation) -> dict[str, Contender]:
    """Return Optax's way to run an optimizer."""
    return {"Optax": xla.jitted(optimizer)}


RULES = [
    Rule(
        "SGD",
        to.SGD(lr=LR),
        slots=0,
        peers=in_torch(torch.optim.SGD, fused=True) | in_optax(optax.sgd(LR)),
    ),
    Rule(
        "SGD with momentum",
        to.SGD(lr=LR, momentum=0.9),
        slots=1,
        peers=in_torch(torch.optim.SGD, fused=True, momentum=0.9) | in_optax(optax.sgd(LR, 0.9)),
    ),
    Rule(
        "Adagrad",
        to.Adagrad(lr=LR, initial_accumulator=0.1),
        slots=1,
        peers=in_torch(torch.optim.Adagrad, fused=True, initial_accumulator_value=0.1)
        | in_optax(optax.adagrad(LR)),
    ),
    Rule(
        "Adam",
        to.Adam(lr=LR),
        slots=2,
        peers=in_torch(torch.optim.Adam, fused=True) | in_optax(optax.adam(LR)),
    ),
    Rule(
        "Lion",
        to.Lion(lr=LR, weight_decay=0.1),
        slots=1,
        peers=in_optax(optax.lion(LR, weight_decay=0.1)),
        large_target=3.5,
    ),
]


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for each optimizer."""
    for rule in RULES:
        targets = dict.fromkeys(STANDARD, 2.0) | dict.fromkeys(LARGE, rule.large_target)
        yield Race(
            f"{rule.name}, `update_inplace`",
            ours.inplace(rule.optimizer),
            rule.peers,
            floor.moving(rule.slots),
            targets={} if FUSED in rule.peers else targets,
            floor_targets=dict.fromkeys(LARGE, 0.9),
        ).table(options, STANDARD)
