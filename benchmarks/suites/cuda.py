"""Steps on an NVIDIA GPU, beside PyTorch's own and a plain copy of as many bytes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

import typedopt as to
from benchmarks.harness import Contender, Options, Race, Run, time_in_turns
from benchmarks.table import Table
from benchmarks.workloads import ADAMW, STANDARD, Problem, targets

DEVICE = torch.device("cuda")
COPIED = 10**9  # Bytes, to find the card's rate.
MAX_NORM, DECAY = 1.0, 0.9

Tensors = list[torch.Tensor]
# Takes parameters and their gradients. Returns a step, and a function for any averages.
Start = Callable[[Tensors, Tensors], tuple[Callable[[], object], Callable[[], Sequence]]]


def _wait() -> None:
    torch.get_device_module(DEVICE).synchronize()


def on_device(start: Start) -> Contender:
    """Start with copies of a problem's leaves on the GPU."""

    def contender(problem: Problem) -> Run:
        params, grads = (
            [torch.tensor(leaf, device=DEVICE) for leaf in tree.values()]
            for tree in (problem.params, problem.grads)
        )
        step, averages = start(params, grads)

        def reload() -> None:
            for grad, leaf in zip(grads, problem.grads.values(), strict=True):
                grad.copy_(torch.from_numpy(leaf))

        return Run(step, lambda: [each.cpu() for each in (*params, *averages())], _wait, reload)

    return contender


def ours(optimizer: to.Optimizer, *, averaged: bool = False) -> Start:
    """Step with `update_inplace`."""

    def start(params: Tensors, grads: Tensors) -> tuple:
        state = optimizer.init(params)
        step = functools.partial(optimizer.update_inplace, to.Grad(grads), state, params)
        return step, lambda: optimizer.eval_params(state, params) if averaged else []

    return start


def theirs(factory: Callable, *, stacked: bool = False, **hyper: object) -> Start:
    """Step one of PyTorch's optimizers. If `stacked`, clip first and average afterwards."""

    def start(params: Tensors, grads: Tensors) -> tuple:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = factory(params, **hyper)
        if not stacked:
            return optimizer.step, list
        average = [param.clone() for param in params]
        update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)

        def step() -> None:
            torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
            optimizer.step()
            update_average(average, params, None)

        return step, lambda: average

    return start


def replayed(start: Start) -> Start:
    """Take the first step as usual, and then replay a CUDA graph of the next."""

    def capturing(params: Tensors, grads: Tensors) -> tuple:
        ordinary, averages = start(params, grads)
        graphs: list[torch.cuda.CUDAGraph] = []

        def step() -> None:
            if graphs:
                graphs[0].replay()
                return
            ordinary()
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0]):
                ordinary()

        return step, averages

    return capturing


def copying(size: int) -> Run:
    """Move so many bytes, half of them read and half written."""
    source = torch.ones(size // 2, dtype=torch.uint8, device=DEVICE)
    return Run(functools.partial(torch.empty_like(source).copy_, source), None, _wait)


def floor(accesses: int) -> Contender:
    """Move as many bytes as a step that reads or writes so many float32 values per element."""
    return lambda problem: copying(4 * accesses * problem.size)


def race(title: str, own: Start, peers: dict[str, Start], accesses: int, *ratios: float) -> Race:
    """Return a race that has 90% of a copy's rate as its target on the largest workload."""
    contenders = {f"torch {label}": on_device(start) for label, start in peers.items()}
    goals = targets(*ratios) if ratios else {}
    return Race(title, on_device(own), contenders, floor(accesses), goals, {"124M": 0.9})


def races() -> Iterator[Race]:
    """Yield AdamW, which PyTorch fuses, a stack, a rule that it has only as foreach, and graphs."""
    adamw, peer = to.AdamW(**ADAMW), functools.partial(theirs, torch.optim.AdamW, **ADAMW)
    peers = {"fused": peer(fused=True), "foreach": peer(foreach=True)}
    yield race("AdamW", ours(adamw), peers, 7, 1, 1, 2, 1, 1)
    stack = ours(to.MovingAverage(to.ClipByGlobalNorm(adamw, MAX_NORM), DECAY), averaged=True)
    peers = {"foreach + fused": peer(stacked=True, fused=True)}
    yield race("Clip + AdamW + moving average", stack, peers, 10, 1.5, 1.5, 2, 1.5, 1.5)
    peers = {"foreach": theirs(torch.optim.RMSprop, foreach=True, lr=0.01)}
    yield race("RMSprop", ours(to.RMSprop(lr=0.01)), peers, 5, 2, 2, 2, 2, 2)
    peers = {"fused": replayed(peer(fused=True, capturable=True))}
    yield race("AdamW in a CUDA graph", replayed(ours(adamw)), peers, 7)


def table(race: Race, options: Options) -> Table:
    """Run a race, and name the card."""
    seconds = time_in_turns({"copy": copying(COPIED)}, options.rounds, options.seconds)["copy"]
    card = f"{torch.cuda.get_device_name()}, which copies at {COPIED / seconds / 1e9:,.0f} GB/s"
    return dataclasses.replace(race, title=f"{race.title} on {card}").table(options, STANDARD)


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for each race, if there is a GPU."""
    if not torch.cuda.is_available():
        print("The cuda suite needs a GPU, and PyTorch sees none.")
        return
    for each in races():
        yield table(each, options)
