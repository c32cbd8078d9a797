"""Everything around the step: other ways to take it, and the calls before and after it."""

import copy
import functools
import itertools
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import typedopt as to
from benchmarks.contenders import pytorch, xla
from benchmarks.harness import Options, Race, Run, time_in_turns
from benchmarks.suites.adamw import OPTAX
from benchmarks.table import OURS, Row, Table
from benchmarks.workloads import ADAMW, WORKLOADS, Problem
from typedopt.checkpoint.atomic import replacing

OPTIMIZER = to.AdamW(**ADAMW)
FUSED = functools.partial(torch.optim.AdamW, fused=True, **ADAMW)
DEFAULT = ("pair", "odd", "many", "10k-leaves", "resnet50")

Call = Callable[[], object]


def _iterating(problem: Problem) -> Run:
    grads = to.Grad(problem.grads)
    points = OPTIMIZER.iterate(problem.params, lambda _: grads)
    latest = [next(points)]

    def step() -> None:
        latest[0] = next(points)

    return Run(step, lambda: latest[0].params.values())


def _moving_gradients(problem: Problem) -> list[dict]:
    """Return sets of gradients to take turns with, so that no step sees the last one's arrays."""
    return [problem.grads, copy.deepcopy(problem.grads)]


def _with_gradients(arrange: Callable[[Problem], list[dict]]) -> dict[str, Callable]:
    def reload(problem: Problem, trees: list[dict]) -> None:
        for tree, name in itertools.product(trees, problem.grads):
            tree[name][...] = problem.grads[name]

    def ours(problem: Problem) -> Run:
        params, trees = problem.copy_params(), arrange(problem)
        state, turns = OPTIMIZER.init(params), itertools.cycle(trees)
        return Run(
            lambda: OPTIMIZER.update_inplace(to.Grad(next(turns)), state, params),
            params.values,
            reload=lambda: reload(problem, trees),
        )

    def peer(problem: Problem) -> Run:
        params, trees = pytorch.parameters(problem), arrange(problem)
        # The fused kernel is wrong unless a gradient lies in its parameter's order.
        optimizer = FUSED(params, fused=arrange is _moving_gradients)
        turns = itertools.cycle([list(map(torch.from_numpy, tree.values())) for tree in trees])

        def step() -> None:
            for param, grad in zip(params, next(turns), strict=True):
                param.grad = grad
            optimizer.step()

        results = [param.detach() for param in params]
        return Run(step, lambda: results, reload=lambda: reload(problem, trees))

    return {"ours": ours, "peers": {"torch": peer}}


def _transposed(problem: Problem) -> list[dict]:
    return [{name: np.array(leaf, order="F") for name, leaf in problem.grads.items()}]


def _others(problem: Problem, folder: Path) -> dict[str, tuple[Call, Call]]:
    """Pair each of our calls with the nearest thing in torch."""
    params, grads = problem.copy_params(), to.Grad(problem.grads)
    averaging = to.MovingAverage(OPTIMIZER)
    state, averaged = OPTIMIZER.init(params), averaging.init(params)
    averaging.update_inplace(grads, averaged, params)
    tensors = pytorch.parameters(problem)
    values, tensor_grads = [each.detach() for each in tensors], [each.grad for each in tensors]
    peer = FUSED(tensors)
    peer.step()

    def torch_init() -> object:  # What the first step does before its arithmetic.
        return [(torch.zeros(()), torch.zeros_like(p), torch.zeros_like(p)) for p in values]

    def torch_load() -> None:
        peer.load_state_dict(torch.load(folder / "torch", weights_only=True)[0])

    def torch_durably() -> None:
        with replacing(folder / "durable") as file:
            torch.save((peer.state_dict(), values), file)

    rates = itertools.cycle([1e-2, 2e-2])

    def torch_at_a_new_rate() -> None:
        peer.param_groups[0]["lr"] = next(rates)
        peer.step()

    return {
        "`replace` and a step": (
            lambda: to.replace(OPTIMIZER, lr=next(rates)).update_inplace(grads, state, params),
            torch_at_a_new_rate,
        ),
        "`init`": (lambda: OPTIMIZER.init(params), torch_init),
        "`eval_params`": (
            lambda: averaging.eval_params(averaged, params),
            lambda: [each.clone() for each in values],
        ),
        "`grads + grads`": (
            lambda: grads + grads,
            lambda: torch._foreach_add(tensor_grads, tensor_grads),
        ),
        "`grads * 0.5`": (lambda: grads * 0.5, lambda: torch._foreach_mul(tensor_grads, 0.5)),
        "`grads.norm()`": (grads.norm, lambda: float(torch.nn.utils.get_total_norm(tensor_grads))),
        "`save`, which unlike torch's syncs the file": (
            lambda: to.save(folder / "ours", OPTIMIZER, state, params),
            lambda: torch.save((peer.state_dict(), values), folder / "torch"),
        ),
        "`save`, against a `torch.save` that is as durable": (
            lambda: to.save(folder / "ours", OPTIMIZER, state, params),
            torch_durably,
        ),
        "`load`": (lambda: to.load(folder / "ours", OPTIMIZER, params), torch_load),
    }


def _peak_of_load(params: dict, path: Path) -> float:
    """Return the most memory that `load` holds, as a multiple of the file's size."""
    tracemalloc.start()
    to.load(path, OPTIMIZER, params)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / path.stat().st_size


def tables(options: Options) -> Iterator[Table | str]:
    """Yield a table for each call, with AdamW on shapes that nothing was tuned on."""
    for race in (
        Race("`iterate`", _iterating, {"Optax, no donation": xla.jitted(OPTAX, donate=False)}),
        Race(
            "`update_inplace`, other gradient arrays each step",
            **_with_gradients(_moving_gradients),
        ),
        Race("`update_inplace`, transposed gradients", **_with_gradients(_transposed)),
    ):
        yield race.table(options, DEFAULT)
    rows: dict[str, list[Row]] = {}
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads or DEFAULT:
            problem = Problem(WORKLOADS[name])
            for title, (ours, peer) in _others(problem, Path(folder)).items():
                runs = {OURS: Run(ours, None), "torch": Run(peer, None)}
                seconds = time_in_turns(runs, options.rounds, options.seconds)
                rows.setdefault(title, []).append(Row(name, seconds))
            peaks.append(f"{_peak_of_load(problem.params, Path(folder, 'ours')):.2f} on {name}")
    yield from itertools.starmap(Table, rows.items())
    yield f"Peak memory of `load`, in multiples of the file's size: {', '.join(peaks)}.\n"
