"""Run one formula over many NumPy arrays with the kernels of a step, outside any optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from typedopt.arrays import NUMPY, Array, Layout
from typedopt.backends.cpu.runner import build, keep_heap
from typedopt.backends.job import Job, Place, Task
from typedopt.graph import node
from typedopt.graph.node import Scope
from typedopt.graph.tensor import Tensor
from typedopt.graph.variant import PARAM, Buffer, Variant, hyperparameter

# A function of a number and of one leaf from each tree. It takes arrays and tensors alike.
type Formula = Callable[..., Array]
# Takes that number and the leaves, leaf by leaf. It returns None if any has another layout.
type Sweep = Callable[[float, tuple[Array, ...]], Sequence[Array] | None]

_DTYPES = (np.dtype("float32"), np.dtype("float64"))
_SUM = Buffer("sum", Scope.LEAF, "float64")
# Division by a scalar would become a product with its reciprocal, which rounds otherwise.
_NUMBER = Tensor(node.make("multiply", Scope.ELEMENT, hyperparameter(0), node.ONE))


def are_plain(first: Array, *others: Array) -> bool:
    """Tell whether some values can be one leaf's operands."""
    return (
        all(type(each) is np.ndarray for each in (first, *others))
        and first.dtype in _DTYPES
        and all((each.shape, each.dtype) == (first.shape, first.dtype) for each in others)
    )


def mapping(formula: Formula, leaves: Sequence[Sequence[Layout]]) -> Sweep:
    """Return what gives each leaf's values in a new array, bit for bit as NumPy would.

    A leaf's first layout is its result's, and the others are its operands'.
    """
    results, operands = [each[0].new() for each in leaves], [each[1:] for each in leaves]
    allocators = list(map(NUMPY.allocator, results))
    keep_heap(sum(each.span[1] for each in results))
    run = build(_job(formula, operands, results, sums=False))

    def sweep(number: float, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        new = [allocate() for allocate in allocators]
        return None if run((np.array([number]), *new, *arrays)) is None else new

    return sweep


def summing(formula: Formula, leaves: Sequence[Sequence[Layout]]) -> Sweep:
    """Return what adds up each leaf's values in float64. No sum depends on the other leaves."""
    run = build(_job(formula, leaves, [NUMPY.describe(np.empty(len(leaves)))], sums=True))

    def sweep(number: float, arrays: tuple[Array, ...]) -> Sequence[Array] | None:
        sums = np.empty(len(leaves))
        return None if run((np.array([number]), sums, *arrays)) is None else sums.tolist()

    return sweep


def sum_of(formula: Formula, *arrays: Array) -> float:
    """Do as `summing`, for one leaf."""
    layouts = tuple(map(NUMPY.describe, arrays))
    # Another thread may be in the one that is kept.
    sums = _summing_one(formula, layouts)(0.0, arrays) or summing(formula, [layouts])(0.0, arrays)
    assert sums
    return float(sums[0])


@functools.lru_cache(maxsize=1024)
def _summing_one(formula: Formula, layouts: tuple[Layout, ...]) -> Sweep:
    return summing(formula, [layouts])


@functools.cache
def _variant(formula: Formula, dtypes: tuple[str, ...], *, sums: bool) -> Variant:
    operands = [Buffer(f"operand{n}", Scope.ELEMENT, dtype) for n, dtype in enumerate(dtypes)]
    value = formula(_NUMBER, *(Tensor(each.read()) for each in operands)).node
    if sums:
        return Variant("float64", ((_SUM, node.make("sum", Scope.LEAF, value, node.TRUE)),))
    return Variant(dtypes[0], ((Buffer(PARAM, Scope.ELEMENT, dtypes[0]), value),))


def _job(
    formula: Formula, leaves: Sequence[Sequence[Layout]], results: list[Layout], *, sums: bool
) -> Job:
    """Make a step that overwrites its results, so that its operands may share memory."""
    layouts, tasks = [NUMPY.describe(np.empty(1)), *results], []
    for leaf, operands in enumerate(leaves):
        variant = _variant(formula, tuple(each.dtype for each in operands), sums=sums)
        names = {f"operand{n}": Place(len(layouts) + n) for n in range(len(operands))}
        result = Place(1, leaf) if sums else Place(1 + leaf)
        places = {each: names.get(each.name, result) for each in variant.buffers}
        tasks.append(Task(variant, places, len(layouts) if sums else result.array))
        layouts += operands
    tasks.append(Task(Variant("float64", (), shared=True), {}))
    return Job(tasks, layouts, range(1, 1 + len(results)), fresh=False)
