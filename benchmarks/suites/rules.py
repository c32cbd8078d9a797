"""Each optimizer beside its fastest peer and its own floor. Muon and SOAP have their own suites."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

import typedopt as to
from benchmarks.contenders import floor, pytorch, xla
from benchmarks.contenders.leaves import LIBRARIES, on_leaves_of
from benchmarks.contenders.recipes import adam_mini, given, grafted_on_sgd, projected
from benchmarks.harness import Contender, Options, Race, Run
from benchmarks.table import Table
from benchmarks.workloads import LARGE, STANDARD, Problem

LR = 1e-2
FUSED = "torch fused"
LOSS = 1.0
FAINT = 1e-14  # A variance so small that contenders with other random numbers still agree.


class Rule(NamedTuple):
    """One optimizer and its peers.

    Attributes:
        name: The table's heading.
        optimizer: Ours.
        slots: How many arrays of the parameters' size its state has.
        peers: The same algorithm elsewhere.
        large_target: The ratio to reach on large workloads, if no peer has a fused kernel.
        norm: How many arrays of that size it must read for a norm, before it can write.
        inputs: What each of our steps is given by name.
    """

    name: str
    optimizer: to.Optimizer
    slots: int
    peers: Mapping[str, Contender]
    large_target: float = 2
    norm: int = 0
    inputs: Mapping[str, object] = MappingProxyType({})


def in_torch(
    factory: pytorch.Factory, *, fused: bool = False, **hyper: object
) -> dict[str, Contender]:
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


def in_package(factory: pytorch.Factory, only: str = "", **hyper: object) -> dict[str, Contender]:
    """Return pytorch-optimizer's ways to run an optimizer."""
    ways = {label: way for label, way in in_torch(factory, **hyper).items() if only in label}
    return {label.replace("torch", "pytorch-optimizer"): way for label, way in ways.items()}


def in_schedulefree(factory: pytorch.Factory) -> dict[str, Contender]:
    """Return the authors' ways to run a Schedule-Free optimizer."""

    def start(problem: Problem, *, foreach: bool) -> Run:
        params = pytorch.parameters(problem)
        optimizer = factory(params, lr=LR, foreach=foreach)
        optimizer.train()

        def reload() -> None:  # It overwrites the gradients, so they cannot be shared.
            for param in params:
                param.grad = next(shared).clone()

        shared = itertools.cycle([param.grad for param in params])
        return Run(optimizer.step, lambda: [param.detach() for param in params], reload=reload)

    ways = {"schedulefree foreach": True, "schedulefree loop": False}
    return {label: functools.partial(start, foreach=way) for label, way in ways.items()}


def package_sophia(problem: Problem) -> Run:
    """Step pytorch-optimizer's SophiaH, past the first step, which would make an estimate."""
    params = pytorch.parameters(problem)
    optimizer = pytorch_optimizer.SophiaH(params, LR, (0.965, 0.99), p=1.0, update_period=10**12)
    optimizer.param_groups[0]["step"] = 1
    return Run(optimizer.step, lambda: [param.detach() for param in params])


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
    Rule(
        "RMSprop",
        to.RMSprop(lr=LR),
        slots=1,
        peers=in_torch(torch.optim.RMSprop) | in_optax(optax.rmsprop(LR, 0.99, eps_in_sqrt=False)),
        large_target=3.5,
    ),
    Rule("LAMB", to.LAMB(lr=LR), 2, in_optax(optax.lamb(LR)), large_target=4, norm=4),
    Rule(
        "LARS",
        to.LARS(lr=LR, trust_coefficient=1.0, norm_of="sum"),
        slots=1,
        peers=in_optax(optax.lars(LR, trust_coefficient=1.0)),
        norm=2,
    ),
    Rule(
        "Adadelta",
        to.Adadelta(lr=LR, eps=0.01),
        slots=2,
        peers=in_torch(torch.optim.Adadelta, eps=0.01) | in_optax(optax.adadelta(LR, eps=0.01)),
    ),
    Rule("Adamax", to.Adamax(lr=LR), 2, in_torch(torch.optim.Adamax) | in_optax(optax.adamax(LR))),
    Rule("NAdam", to.NAdam(lr=LR), 2, in_torch(torch.optim.NAdam)),
    Rule("NAdam, as in Optax", to.NAdam(lr=LR, momentum_decay=None), 2, in_optax(optax.nadam(LR))),
    Rule("RAdam", to.RAdam(lr=LR), 2, in_torch(torch.optim.RAdam) | in_optax(optax.radam(LR))),
    Rule("Rprop", to.Rprop(lr=LR), 2, in_torch(torch.optim.Rprop)),
    Rule("Ftrl", to.Ftrl(lr=LR, initial_accumulator=0.0), 2, in_package(pytorch_optimizer.FTRL)),
    Rule("AdEMAMix", to.AdEMAMix(lr=LR), 3, in_optax(optax.contrib.ademamix(LR))),
    Rule(
        "Schedule-Free SGD",
        to.ScheduleFreeSGD(lr=LR),
        slots=1,
        peers=in_schedulefree(schedulefree.SGDScheduleFree)
        | in_optax(optax.contrib.schedule_free_sgd(LR)),
    ),
    Rule(
        "Schedule-Free AdamW",
        to.ScheduleFreeAdamW(lr=LR),
        slots=2,
        peers=in_schedulefree(schedulefree.AdamWScheduleFree)
        | in_optax(optax.contrib.schedule_free_adamw(LR)),
    ),
    Rule(
        "Prodigy",
        to.Prodigy(d0=LR),
        slots=4,
        peers={"prodigyopt": pytorch.eager(prodigyopt.Prodigy, d0=LR)},
    ),
    Rule(
        "QHM",
        to.QHM(lr=LR, beta=0.9),
        slots=1,
        peers=in_package(pytorch_optimizer.QHM, momentum=0.9, nu=0.7),
    ),
    Rule(
        "QHAdam",
        to.QHAdam(lr=LR, nu1=0.7),
        slots=2,
        peers=in_package(pytorch_optimizer.QHAdam, nus=(0.7, 1.0)),
    ),
    Rule("NIGT", to.NIGT(lr=LR), 1, {}, norm=3),
    Rule(
        "ADOPT",
        to.ADOPT(lr=LR),
        slots=2,
        peers=in_package(pytorch_optimizer.ADOPT, clip_lambda=lambda t: (t - 1) ** 0.25)
        | in_optax(optax.contrib.adopt(LR)),
    ),
    # Its loop negates the gradients in place.
    Rule("Adan", to.Adan(lr=LR), 4, in_package(pytorch_optimizer.Adan, only="foreach")),
    Rule(
        "MARS",
        to.MARS(lr=LR, eps=1e-12),
        slots=3,
        peers=in_package(pytorch_optimizer.MARS, optimize_1d=True, eps=1e-12),
        norm=2,
    ),
    Rule("ASGD", to.ASGD(lr=LR), 1, in_torch(torch.optim.ASGD)),
    Rule(
        "Polyak",
        to.Polyak(),
        slots=0,
        peers=in_optax(given(optax.polyak_sgd(), value=LOSS)),
        norm=1,
        inputs={"loss": LOSS},
    ),
    Rule(
        "Sophia, between estimates",
        to.Sophia(lr=LR, gamma=1.0),
        slots=1,
        peers={"pytorch-optimizer": package_sophia},
        inputs={"hessian": to.Grad(None)},
    ),
    Rule(
        "Langevin",
        to.Langevin(lr=LR, temperature=FAINT * LR / 2),
        slots=0,
        peers=in_optax(optax.noisy_sgd(LR, FAINT, 0.0, 0)),
    ),
    Rule(
        "GradientNoise around SGD",
        to.GradientNoise(to.SGD(lr=LR), FAINT),
        slots=0,
        peers=in_optax(optax.noisy_sgd(LR, FAINT, key=0)),
    ),
    Rule(
        "Cautious around Lion",
        to.Cautious(to.Lion(lr=LR), rescale="plus_one"),
        slots=1,
        peers=in_package(pytorch_optimizer.Lion, only="loop", cautious=True),
        norm=2,
    ),
    Rule(
        "Graft of Adam on SGD",
        to.Graft(to.Adam(lr=LR), to.SGD(lr=LR)),
        slots=2,
        peers=in_optax(grafted_on_sgd(optax.adam(LR), LR)),
        norm=3,
    ),
    Rule(
        "ClipUpdate around Adam",
        to.ClipUpdate(to.Adam(lr=LR), 0.1),
        slots=2,
        peers=in_optax(optax.chain(optax.adam(LR), optax.clip_by_global_norm(0.1))),
        norm=3,
    ),
    Rule("UpdateNorm around Adam", to.UpdateNorm(to.Adam(lr=LR)), 2, {}),
    Rule(
        "ProjectToBox around Adam",
        to.ProjectToBox(to.Adam(lr=LR), low=0),
        slots=2,
        peers=in_optax(projected(optax.adam(LR), optax.projections.projection_non_negative)),
    ),
    Rule(
        "ProjectToBall around Adam",
        to.ProjectToBall(to.Adam(lr=LR)),
        slots=2,
        peers=in_optax(projected(optax.adam(LR), optax.projections.projection_l2_ball)),
        norm=4,
    ),
    Rule(
        "Adam-mini",
        to.AdamMini(lr=LR, adam_for=[]),
        slots=1,
        peers=in_optax(adam_mini(LR)),
    ),
]


def optax_adafactor(problem: Problem) -> Run | None:
    """Step Optax's Adafactor, unless it would factor other axes than torch's."""
    only_matrices = all(leaf.ndim <= 2 for leaf in problem.params.values())
    return xla.jitted(optax.adafactor(LR, 1))(problem) if only_matrices else None


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for each optimizer."""
    for rule in RULES:
        if options.quick and not rule.peers:  # There is nothing to check it against.
            continue
        targets = dict.fromkeys(STANDARD, 2.0) | dict.fromkeys(LARGE, rule.large_target)
        yield Race(
            f"{rule.name}, `update_inplace`",
            on_leaves_of("NumPy", rule.optimizer, **rule.inputs),
            rule.peers,
            None if options.quick else floor.moving(rule.slots, norm=rule.norm),  # Slow to build.
            targets={} if FUSED in rule.peers else targets,
            floor_targets=dict.fromkeys(LARGE, 0.9),
        ).table(options, STANDARD)
    for library in LIBRARIES:
        yield Race(
            f"Adafactor, {library} leaves",
            on_leaves_of(library, to.Adafactor(lr=LR)),
            in_torch(torch.optim.Adafactor) | {"Optax": optax_adafactor},
            targets=dict.fromkeys(STANDARD, 2.0),
            tolerance=0.01,  # torch's float32 norm of 39M elements is off by 0.3%.
        ).table(options, STANDARD)
