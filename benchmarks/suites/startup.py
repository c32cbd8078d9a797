"""The time from a new process's imports to the end of its first AdamW step.

Run as a program, this is that process. So it imports a library only when asked to time it.
"""

import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender, Options, Race, require_agreement
from benchmarks.table import OURS, Row, Table
from benchmarks.workloads import ADAMW, WORKLOADS, Problem

Seconds = dict[tuple[str, str], float]  # By cache and contender.

PEER = "torch.compile"
CACHES = {"an empty cache": {"5M": 10.0}, "a warm cache": {}}  # With their targets.
MOST_ROUNDS = 3  # The peer's turn is very long.


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for an empty cache, and one for the cache that that run left."""
    labels = [label for label in (OURS, PEER) if label not in options.without]
    names = options.workloads or ("tiny", "many", "10k-leaves", "5M")
    count = min(options.rounds, MOST_ROUNDS)
    rounds = {name: [_round(name, labels) for _ in range(count)] for name in names}
    for cache, targets in CACHES.items():
        rows = [
            Row(name, {label: _median(turns, cache, label) for label in labels}, targets.get(name))
            for name, turns in rounds.items()
        ]
        yield Table(f"`init` and the first step with {cache}, median of {count}", rows, "ms")


def _median(turns: list[Seconds], *key: str) -> float | None:
    return statistics.median(turn[key] for turn in turns) if key in turns[0] else None


def _round(workload: str, labels: list[str]) -> Seconds:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        # PyTorch keeps its precompiled headers in the temporary folder, outside its cache.
        caches = dict.fromkeys(["TYPEDOPT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder)
        for cache in CACHES:
            results = {}
            for label in labels:
                path = Path(folder, f"{label}.npz")
                command = [sys.executable, "-m", __name__, label, workload, path]
                subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, check=True)
                if path.exists():
                    with np.load(path) as file:
                        elapsed, *leaves = file.values()
                    seconds[cache, label] = float(elapsed)
                    results[label] = functools.partial(list, leaves)
            require_agreement(Problem(WORKLOADS[workload]), results, Race.tolerance)
    return seconds


def _contender(label: str) -> Contender:
    load = importlib.import_module
    if label == OURS:
        return load("benchmarks.contenders.ours").inplace(load("typedopt").AdamW(**ADAMW))
    return load("benchmarks.contenders.pytorch").compiled(load("torch.optim").AdamW, **ADAMW)


def _first_step(label: str, workload: str, path: str) -> None:
    contender, problem = _contender(label), Problem(WORKLOADS[workload])
    start = time.perf_counter()
    if run := contender(problem):
        run.step()
        np.savez(path, time.perf_counter() - start, *run.result())


if __name__ == "__main__":
    _first_step(*sys.argv[1:])
