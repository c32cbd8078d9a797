"""Start contenders on one problem, check that they agree, and time them in turns."""

import gc
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.table import FLOOR, OURS, Row, Table
from benchmarks.workloads import WORKLOADS, Problem


@dataclass(frozen=True)
class Options:
    """What the command line chose.

    Attributes:
        workloads: Their names, or none for each suite's own choice.
        rounds: How many turns each contender gets.
        seconds: The length of a turn's warm-up, and of its timed part.
        without: The peers to leave out.
        quick: Whether a suite with problems of its own should keep them small.
    """

    workloads: tuple[str, ...] = ()
    rounds: int = 7
    seconds: float = 0.1
    without: tuple[str, ...] = ()
    quick: bool = False


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Run:
    """A contender that is ready to step.

    Attributes:
        step: Does one update. Only this and `wait` are timed.
        result: Returns the parameters' leaves, and then those of any average. The floor has none.
        wait: Blocks until asynchronous steps have finished.
        reload: Reads the problem's gradients again, for a contender that keeps a copy.
    """

    step: Callable[[], object]
    result: Callable[[], Iterable[ArrayLike]] | None
    wait: Callable[[], object] = _nothing
    reload: Callable[[], object] = _nothing


Contender = Callable[[Problem], Run | None]
"""Starts a run, or returns None if it is not installed or cannot take the problem."""


@dataclass(frozen=True)
class Race:
    """Contenders that do the same job.

    Attributes:
        title: The table's heading.
        ours: typedopt.
        peers: The other libraries, by column.
        floor: A loop that only moves the same bytes.
        targets: By workload, the least ratio of the fastest peer's time to ours.
        floor_targets: By workload, the least ratio of the floor's time to ours.
        tolerance: How far results may differ, as a share of the distance that they moved.
    """

    title: str
    ours: Contender
    peers: Mapping[str, Contender]
    floor: Contender | None = None
    targets: Mapping[str, float] = field(default_factory=dict)
    floor_targets: Mapping[str, float] = field(default_factory=dict)
    tolerance: float = 1e-3

    def table(self, options: Options, workloads: Iterable[str] = WORKLOADS) -> Table:
        """Race on the command line's workloads, or else on these."""
        names = options.workloads or workloads
        return Table(self.title, [self.row(n, Problem(WORKLOADS[n]), options) for n in names])

    def row(self, name: str, problem: Problem, options: Options) -> Row:
        """Race on one problem."""
        if not options.quick:
            gc.collect()  # The last race's arrays may fill half of the memory, and sit in cycles.
        contenders = {OURS: self.ours, FLOOR: self.floor, **self.peers}
        started = {
            label: start(problem)
            for label, start in contenders.items()
            if start and label not in options.without
        }
        runs = {label: run for label, run in started.items() if run}
        # With gradients of one size, Adam's steps would not depend on its betas or on clipping.
        for scale in (1.0, 4.0, 0.25):
            problem.redraw(scale)
            for run in runs.values():
                run.reload()
                run.step()
                run.wait()
        results = {label: run.result for label, run in runs.items() if run.result}
        require_agreement(problem, results, self.tolerance)
        seconds = dict.fromkeys(started) | time_in_turns(runs, options.rounds, options.seconds)
        return Row(name, seconds, self.targets.get(name), self.floor_targets.get(name))


class DisagreementError(Exception):
    """Two contenders computed different things, so their times cannot be compared."""


def require_agreement(
    problem: Problem, results: Mapping[str, Callable[[], Iterable[ArrayLike]]], tolerance: float
) -> None:
    """Compare each result with ours, a leaf at a time so that little memory is needed."""
    ours = [np.asarray(leaf) for leaf in results[OURS]()]
    starts = itertools.cycle(problem.params.values())
    moves = [np.abs(leaf - start).sum() for leaf, start in zip(ours, starts, strict=False)]
    if not sum(moves) > 0:
        raise DisagreementError(f"{OURS} moved the parameters by {sum(moves)}")
    for label, result in results.items():
        if label == OURS:
            continue
        for number, (leaf, move, theirs) in enumerate(zip(ours, moves, result(), strict=True)):
            # Sums, since rounding flips the odd sign in a rule such as Lion's.
            error = np.abs(leaf - np.asarray(theirs)).sum()
            if not error <= tolerance * move:
                raise DisagreementError(
                    f"{label} differs from {OURS} by {error:.3g} in leaf {number}, "
                    f"which moved by {move:.3g}"
                )


def time_in_turns(runs: Mapping[str, Run], rounds: int, seconds: float) -> dict[str, float]:
    """Return each run's median seconds per step. Turns spread any drift over all of them."""
    turns = [{label: _turn(run, seconds) for label, run in runs.items()} for _ in range(rounds)]
    return {label: statistics.median(turn[label] for turn in turns) for label in runs}


def _turn(run: Run, seconds: float) -> float:
    # The warm-up refills the caches, and outlasts the spinning of the last contender's workers.
    start, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() - start < seconds:
        run.step()
        run.wait()
        steps += 1
    stepping = timeit.timeit(run.step, number=steps)
    return (stepping + timeit.timeit(run.wait, number=1)) / steps
