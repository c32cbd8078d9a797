"""Row-sparse gradients of an embedding table. This suite has workloads of its own."""

import functools
import itertools
from collections.abc import Iterator

import torch

import typedopt as to
from benchmarks.contenders.pytorch import Factory
from benchmarks.harness import Options, Race, Run
from benchmarks.table import Table
from benchmarks.workloads import Problem

LR, WIDTH, TARGET = 1e-2, 64, 2
# The rows listed, and the rows of the table. The last shows how little the table's size matters.
SIZES = [(100, 10**6), (1000, 10**6), (10_000, 10**6), (100_000, 10**6), (1000, 10**5)]
QUICK_SIZES = [(100, 1000)]


class Embedding(Problem):
    """A table, and batches of random indices, among which some repeat."""

    def __init__(self, listed: int, rows: int) -> None:
        super().__init__([(rows, WIDTH)], [(listed, WIDTH)])
        (self.table,), (self.values,) = self.params.values(), self.grads.values()
        # Steps take turns with the batches, or the rows would always be in the nearest cache.
        self.batches = self.rng.integers(rows, size=(32, listed))
        self.batches[1] = self.batches[0]  # So that the check of the results depends on the slots.


def _ours(optimizer: to.Optimizer, problem: Embedding) -> Run:
    table = problem.table.copy()
    state = optimizer.init(table)
    grads = itertools.cycle([to.Grad(to.SparseRows(b, problem.values)) for b in problem.batches])
    return Run(lambda: optimizer.update_inplace(next(grads), state, table), lambda: [table])


def _torch(factory: Factory, problem: Embedding) -> Run:
    torch.sparse.check_sparse_tensor_invariants.disable()  # The default, but unsaid it warns.
    table, values = torch.tensor(problem.table), torch.from_numpy(problem.values)
    optimizer = factory([table], lr=LR)
    batches = torch.from_numpy(problem.batches)
    grads = itertools.cycle(
        [torch.sparse_coo_tensor(b[None], values, table.shape) for b in batches]
    )

    def step() -> None:
        table.grad = next(grads)
        optimizer.step()

    return Run(step, lambda: [table])


def tables(options: Options) -> Iterator[Table]:
    """Yield a table for Adagrad, and one for lazy Adam."""
    sizes = {
        f"{n:,} of {of:,} rows": (n, of) for n, of in (QUICK_SIZES if options.quick else SIZES)
    }
    for name, optimizer, peer in [
        ("Adagrad", to.Adagrad(lr=LR), torch.optim.Adagrad),
        (
            "LazyRows(Adam)",
            to.LazyRows(to.Adam(lr=LR, eps_on="uncorrected")),
            torch.optim.SparseAdam,
        ),
    ]:
        race = Race(
            f"{name} on sparse rows of {WIDTH} elements",
            functools.partial(_ours, optimizer),
            {f"torch {peer.__name__}": functools.partial(_torch, peer)},
            targets=dict.fromkeys(sizes, TARGET),
        )
        yield Table(race.title, [race.row(n, Embedding(*s), options) for n, s in sizes.items()])
