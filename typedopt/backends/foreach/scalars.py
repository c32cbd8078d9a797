"""A step's scalars on its device. Those that vary by leaf are vectors, with an entry a task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from typedopt.arrays import Array
from typedopt.arrays.torch import LIBRARY, dtype_named, shared_tensor
from typedopt.backends.foreach import lists
from typedopt.backends.job import HYPERPARAMETERS, Job
from typedopt.graph import folding, node
from typedopt.graph.node import Node, Scope
from typedopt.graph.operations import compute
from typedopt.graph.variant import SALT, SIZE, Buffer, buffer_of

type Scalar = Tensor | float
_MOST_CONSTANTS = 1024
_LARGEST = float(np.finfo(np.float32).max)


def rounded(value: float, dtype: torch.dtype) -> float:
    """Make a number infinite if it is too large for a dtype, since torch would refuse it."""
    return value * np.inf if dtype is torch.float32 and abs(value) > _LARGEST else value


def _send(device: torch.device, values: tuple[float, ...] | float, dtype: torch.dtype) -> Tensor:
    """Put numbers on a device as the arguments of a kernel.

    A copy would wait for the device, and on MPS one that does not wait may read freed memory.
    """
    if not isinstance(values, tuple):
        return torch.full((), rounded(values, dtype), dtype=dtype, device=device)
    vector = torch.zeros(len(values), dtype=dtype, device=device)
    lists.run("add", vector.unbind(), [rounded(each, dtype) for each in values], in_place=True)
    return vector


class Device:
    """Where a job runs.

    Attributes:
        wide: The dtype of its scalars: float64, unless it has none.
        constant: Returns a number or a tuple of them as a tensor, which must not be changed.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.device = torch.device(job.layouts[-1].device)
        self.wide = dtype_named(LIBRARY.storage("float64", self.device.type))
        self.constant = functools.lru_cache(_MOST_CONSTANTS)(functools.partial(_send, self.device))
        layouts = [job.layouts[task.param or 0].as_real() for task in job.tasks]
        self.facts = {
            SIZE: tuple(each.size for each in layouts),
            SALT: tuple(task.salt for task in job.tasks),
        }
        self._places: dict[Buffer, tuple[list[int], tuple[int, ...]]] = {}

    def places(self, buffer: Buffer) -> tuple[list[int], tuple[int, ...]]:
        """Return the arrays that hold a scalar, and where each task's is when they are joined."""
        if buffer not in self._places:
            places = [task.places.get(buffer) for task in self.job.tasks]
            starts, length = dict[int, int](), 0
            for place in filter(None, places):
                if place.array not in starts:
                    starts[place.array] = length
                    length += self.job.layouts[place.array].size
            entries = [starts[each.array] + (each.entry or 0) if each else 0 for each in places]
            self._places[buffer] = (list(starts), tuple(entries))
        return self._places[buffer]


class Scalars:
    """One call's scalars. Each, and each conversion of one, is computed once.

    Args:
        device: Where they are.
        arrays: The job's arrays.
        numbers: The results of the host's folding.
        on_integers: The operations whose operands are integers.
    """

    def __init__(
        self,
        device: Device,
        arrays: Sequence[Array],
        numbers: Sequence[float],
        on_integers: set[Node],
    ) -> None:
        self.device, self.arrays = device, arrays
        self._numbers, self._on_integers = numbers, on_integers
        self.known: dict[Node, Scalar] = {}
        self._derived: dict[Hashable, Array] = {}

    def reduction(self, each: Node) -> Tensor:
        """Return a reduction over each leaf, or over the tree."""
        raise NotImplementedError

    def value(self, root: Node) -> Scalar:
        """Return a node's value. It is a plain number if the host knows it."""
        if root not in self.known:
            for each in node.in_order([root], self._needs_its_arguments):
                if each.op in node.LEAF_REDUCTIONS and each not in self.known:
                    self.known[each] = self.reduction(each)
            node.fold([root], self._computed, self.known)
        return self.known[root]

    def _needs_its_arguments(self, each: Node) -> bool:
        return each not in self.known and each.op not in node.LEAF_REDUCTIONS

    def tensor(self, each: Node, dtype: torch.dtype) -> Tensor:
        """Return a node's value on the device."""
        value = self.value(each)
        if not isinstance(value, Tensor):
            return self.device.constant(value, dtype)
        if value.dtype is dtype:
            return value
        return cast("Tensor", self._once((each, dtype), lambda: value.to(dtype)))

    def apart(self, each: Node, dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the value of a node that varies by leaf as a tensor for each task."""
        unbind = self.tensor(each, dtype).unbind
        return cast("Sequence[Tensor]", self._once((each, dtype, Scope.LEAF), unbind))

    def _once(self, key: Hashable, make: Callable[[], Array]) -> Array:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _computed(self, each: Node, values: list[Scalar]) -> Scalar:
        if each.op in node.TREE_REDUCTIONS:
            return self.reduction(each)
        if not each.args:
            return self._source(each)
        if not any(isinstance(value, Tensor) for value in values):
            return compute(each.op, *cast("list[float]", values))
        dtype = torch.int64 if each in self._on_integers else self.device.wide
        args = [self.tensor(arg, torch.bool if arg.boolean else dtype) for arg in each.args]
        return cast("Tensor", LIBRARY.apply(each.op, *args))

    def _source(self, each: Node) -> Scalar:
        device = self.device
        if each.op == "constant":
            return node.value_of(each)
        if each.op in (folding.REAL, folding.INTEGER):
            return self._numbers[cast("int", each.payload)]
        if each.op == "hyperparameter":
            return self._given(cast("int", each.payload))
        if each in device.facts:
            return device.constant(device.facts[each], device.wide)
        indices, entries = device.places(buffer_of(each))
        if indices == [HYPERPARAMETERS]:
            values = self.arrays[HYPERPARAMETERS]
            if not values.dtype.hasobject:
                return device.constant(tuple(values.take(entries).tolist()), device.wide)
            own = {entry: n for n, entry in enumerate(dict.fromkeys(entries))}
            return self.picked(list(map(self._given, own)), tuple(map(own.__getitem__, entries)))
        arrays = [shared_tensor(self.arrays[index]) for index in indices]
        if each.scope is Scope.STEP:
            return arrays[0][entries[-1]] if arrays[0].ndim else arrays[0]
        return self.picked(arrays, entries)

    def _given(self, entry: int) -> Tensor:
        """Return one of the hyperparameters, which may be a tensor, on the device."""
        value, device = self.arrays[HYPERPARAMETERS][entry], self.device
        if isinstance(value, Tensor):
            return value.to(device.device, device.wide).reshape(())
        return device.constant(value, device.wide)

    def picked(self, sources: Sequence[Tensor], entries: tuple[int, ...]) -> Tensor:
        """Return some entries of scalars and vectors that are put end to end."""
        is_vector = len(sources) == 1 and sources[0].ndim
        joined = sources[0] if is_vector else torch.hstack(list(sources))
        return joined.index_select(0, self.device.constant(entries, torch.int64))
