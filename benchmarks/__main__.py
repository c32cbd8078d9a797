"""Time typedopt beside its peers, after checking that all of them compute the same result."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import pkgutil
import platform
import sys

import torch

from benchmarks import suites
from benchmarks.harness import Options
from benchmarks.workloads import WORKLOADS

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
SLOW_TO_BUILD = ("DeepSpeed", "torch.compile")


def parse() -> tuple[list[str], Options]:
    """Return the suites and the options on the command line."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; default: all")
    add("--workloads", nargs="+", choices=WORKLOADS, default=(), help="default: each suite's own")
    add("--rounds", type=int, default=Options.rounds, help="turns for each contender")
    add("--without", nargs="+", default=(), metavar="PEER", help="columns to leave out")
    add("--quick", action="store_true", help="only check: one short round, and no C++ builds")
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; the choices are {', '.join(SUITES)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    options = Options(tuple(given.workloads), given.rounds, without=tuple(given.without))
    if given.quick:
        options = dataclasses.replace(
            options,
            workloads=options.workloads or ("tiny",),
            rounds=1,
            seconds=0.002,
            without=options.without + SLOW_TO_BUILD,
            quick=True,
        )
    return given.suites or SUITES, options


def main() -> None:
    """Print each table as soon as it is measured."""
    names, options = parse()
    versions = [f"{n} {importlib.metadata.version(n)}" for n in ("numba", "torch", "jax", "optax")]
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, {', '.join(versions)}.\n"
        f"Times are per step, the median of {options.rounds} interleaved round(s). The ratio is "
        "the fastest peer's time over ours. A dash is a peer that is not installed, or that "
        "would take minutes to compile or to run. Use an idle machine: peers on OpenMP slow "
        "down far more than typedopt on a busy one.\n"
    )
    report = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Some peers print as they start.
        for name in names:
            print(f"## {name}\n", file=report)
            for table in importlib.import_module(f"{suites.__name__}.{name}").tables(options):
                print(table, file=report, flush=True)


if __name__ == "__main__":
    main()
