"""A whole training step of GPT-2 small on 32 tokens: its time, and its process's peak memory."""

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness import DisagreementError, Options, Run, time_in_turns
from benchmarks.table import OURS, Row, Table

TOKENS, LR = 32, 1e-4
PEER = "torch fused"


class Way(NamedTuple):
    """A way to train, and its targets: the peer's time and peak memory over its own."""

    quantized: bool = False
    in_backward: bool = False
    dtype: torch.dtype = torch.float32
    speed: float | None = None
    memory: float | None = None


WAYS = {
    PEER: Way(),
    "AdamW": Way(),
    "Quantized": Way(quantized=True),
    "Quantized, in backward": Way(True, True, speed=1.35, memory=1 / 0.6),
    "The same, bfloat16": Way(True, True, torch.bfloat16, memory=1 / 0.4),
}
_steps: list[Callable[[], float]] = []  # In a contender's process, its one step.


def _start(name: str, *, quick: bool) -> None:
    import transformers  # noqa: PLC0415 - Only the contenders' processes need these.

    quantized, in_backward, dtype, *_ = WAYS[name]
    sizes = {"n_layer": 1, "n_embd": 96} if quick else {}
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
    torch.manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if name == PEER:
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    else:
        import typedopt as to  # noqa: PLC0415
        from typedopt.adapters.torch import TorchOptimizer  # noqa: PLC0415

        stack = to.AdamW(lr=LR)
        optimizer = TorchOptimizer(model, to.Quantized(stack) if quantized else stack)
        if in_backward:
            optimizer.step_in_backward()

    def step() -> float:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    _steps.append(step)


def _step() -> float:
    return _steps[0]()


def _peak() -> int:
    """Return Linux's count in bytes. `getrusage` would include the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _call(process: concurrent.futures.Executor, function: Callable[[], float]) -> float:
    return process.submit(function).result()


def tables(options: Options) -> Iterator[Table]:
    """Yield two tables. The contenders take turns, each in a process of its own."""
    spawning = multiprocessing.get_context("spawn")
    names = [*WAYS][:: 3 if options.quick else 1]
    with contextlib.ExitStack() as stack:
        calls = {}
        for name in names:
            start = functools.partial(_start, name, quick=options.quick)
            process = concurrent.futures.ProcessPoolExecutor(1, spawning, start)
            calls[name] = functools.partial(_call, stack.enter_context(process))
        losses = {name: [call(_step) for _ in range(4)][-1] for name, call in calls.items()}
        runs = {name: Run(functools.partial(call, _step), None) for name, call in calls.items()}
        seconds = time_in_turns(runs, options.rounds, options.seconds)
        peaks = {name: call(_peak) for name, call in calls.items()}
    for name, loss in losses.items():
        if not math.isclose(loss, losses[PEER], rel_tol=0.03):
            raise DisagreementError(f"{name} has a loss of {loss}, and {PEER} of {losses[PEER]}")
    for title, unit, found, target in [
        ("time", "ms", seconds, "speed"),
        ("peak memory", "MB", peaks, "memory"),
    ]:
        rows = [
            Row(name, {OURS: found[name], PEER: found[PEER]}, getattr(WAYS[name], target))
            for name in names[1:]
        ]
        yield Table(f"A GPT-2 training step: {title}", rows, unit)
