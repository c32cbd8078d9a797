"""Run a routine on a bundle of leaves.

Torch has one kernel for a list of tensors if the operation is arithmetic and its scalar is the
same for all of them. It has none to compare, to choose, to convert, or to give each tensor a
scalar of its own from the device. For those, small leaves are joined into one tensor, and large
ones take turns.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from typedopt.arrays import Array
from typedopt.arrays.rows import Rows
from typedopt.arrays.torch import LIBRARY, dtype_named, uploaded
from typedopt.backends.array.evaluation import Evaluation
from typedopt.backends.foreach import lists, rewriting
from typedopt.backends.foreach.bundles import Bundle
from typedopt.backends.foreach.routines import Instruction, Routine
from typedopt.backends.foreach.scalars import Scalars, rounded
from typedopt.graph import node, precision
from typedopt.graph.node import Node, Scope
from typedopt.graph.operations import OPERATIONS
from typedopt.graph.variant import GRAD, LISTED, Buffer, buffer_of


class _Value:
    """An array for each leaf of a bundle: as a list, in one piece, or both."""

    __slots__ = ("joined", "parts")

    def __init__(self, parts: Sequence[Tensor] | None, joined: Tensor | None = None) -> None:
        self.parts, self.joined = parts, joined


class Sweep:
    """One call's work on one bundle."""

    def __init__(
        self, scalars: Scalars, routine: Routine, bundle: Bundle, members: Sequence[int]
    ) -> None:
        self.scalars, self.routine, self.members = scalars, routine, members
        self.job, self.device = scalars.device.job, scalars.device.device
        self.tasks = [self.job.tasks[number] for number in members]
        self.joins, self.part = bundle.joins and len(members) > 1, bundle.part
        self.dtype = dtype_named(routine.dtype)
        self.values: dict[Node, _Value] = {}
        self.homes: dict[Buffer, Sequence[Tensor]] = {}
        self.like = self.real([task.param or 0 for task in self.tasks])

    def run(self) -> dict[Node, Sequence[Tensor]]:
        """Carry out the routine, and return each leaf's result of each of its reductions."""
        reduced = {}
        for instruction in self.routine.instructions:
            result, args = instruction.result, instruction.args
            if isinstance(result, Buffer):
                parts, home = self.parts(self.values[args[0]]), self.home(result)
                if parts is not home:
                    lists.run("copy", home, parts, in_place=True)
                del parts
            elif result.op in node.LEAF_REDUCTIONS:
                wide = self.scalars.device.wide
                reduced[result] = lists.reduced(result.op, self.parts(self.values[args[0]]), wide)
            elif result.op == "read":
                self.values[result] = self.read(buffer_of(result))
            else:
                self.values[result] = self.computed(result, instruction)
            for each in instruction.frees:
                del self.values[each]
        return reduced

    def real(self, indices: Sequence[int]) -> Sequence[Tensor]:
        """Return what the bundle has of some of the job's arrays."""
        given = self.scalars.arrays
        arrays = [
            self.stand_in(index) if given[index] is None else given[index] for index in indices
        ]
        arrays = list(map(LIBRARY.as_real, arrays))
        return [arrays[0][self.part]] if self.part else arrays

    def stand_in(self, index: int) -> Tensor:
        """Return zeros for a temporary that an earlier stage had no need to make."""
        layout = self.job.layouts[index]
        return self.scalars.device.constant(0, dtype_named(layout.dtype)).expand(layout.shape)

    def home(self, buffer: Buffer) -> Sequence[Tensor]:
        """Return the tensors that a buffer lies in."""
        if buffer not in self.homes:
            self.homes[buffer] = self.real([task.places[buffer].array for task in self.tasks])
        return self.homes[buffer]

    def read(self, buffer: Buffer) -> _Value:
        """Return a buffer's value."""
        bit = precision.POSITIONS.get(buffer)
        return _Value(self.home(buffer)) if bit is None else self.positions(bit)

    def positions(self, bit: int) -> _Value:
        """Return the values of one of `precision.POSITIONS`."""
        sizes = [each.numel() for each in self.like]
        if self.joins:
            starts = [0] * len(self.job.tasks)
            for number, start in zip(self.members, itertools.accumulate([0, *sizes]), strict=False):
                starts[number] = start
            first = self.scalars.device.constant(tuple(starts), torch.int32)
            indices = self.counting(sum(sizes)).sub_(first.index_select(0, self.owners))
            return _Value(None, _scattered(indices, bit))
        width = math.prod(self.like[0].shape[len(self.part) :])
        skipped = self.part[-1].start * width if self.part else 0
        counts = [self.counting(size).add_((skipped + 2**31) % 2**32 - 2**31) for size in sizes]
        return _Value(
            [_scattered(n, bit).view(e.shape) for n, e in zip(counts, self.like, strict=True)]
        )

    def counting(self, stop: int) -> Tensor:
        """Return 0, 1, 2 and so on."""
        return torch.arange(stop, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each element of the joined leaves, the number of its task."""
        sizes = [0] * len(self.job.tasks)
        for number, each in zip(self.members, self.like, strict=True):
            sizes[number] = each.numel()
        repeats = self.scalars.device.constant(tuple(sizes), torch.int32)
        return torch.repeat_interleave(repeats, output_size=sum(sizes))

    def parts(self, value: _Value) -> Sequence[Tensor]:
        """Return a value as a list."""
        if value.parts is None:
            value.parts = lists.unflatten(cast("Tensor", value.joined), self.like)
        return value.parts

    def operand(self, each: Node, *, joined: bool) -> Sequence[Tensor] | Tensor:
        """Return a list of tensors, or one that serves for every leaf."""
        dtype = torch.bool if each.boolean else self.dtype
        if each.scope is Scope.ELEMENT:
            value = self.values[each]
            if joined and value.joined is None:
                value.joined = lists.flatten(self.parts(value))
            return [cast("Tensor", value.joined)] if joined else self.parts(value)
        if each.scope < Scope.LEAF:
            return self.scalars.tensor(each, dtype)
        if joined:
            return [self.scalars.tensor(each, dtype).index_select(0, self.owners)]
        return list(map(self.scalars.apart(each, dtype).__getitem__, self.members))

    def computed(self, each: Node, instruction: Instruction) -> _Value:
        """Return the result of an elementwise operation."""
        args, spare = instruction.args, instruction.overwrites
        function = lists.function(each.op, in_place=spare is not None)
        last = None if args[-1].scope >= Scope.LEAF else self.scalars.value(args[-1])
        if args[0].scope < Scope.ELEMENT or (
            isinstance(last, Tensor) and each.op not in lists.TAKE_A_DEVICE_SCALAR
        ):
            function = None
        elif each.op == "divide" and last is not None:  # By a number, torch takes its reciprocal.
            last = self.scalars.tensor(args[-1], self.dtype)
        joined = self.joins and (
            function is None
            or args[-1].scope is Scope.LEAF
            or all(self.values[arg].parts is None for arg in args if arg.scope is Scope.ELEMENT)
        )
        if function is None:
            results = self.in_turn(each, instruction, joined=joined)
        else:
            number = last is not None and not isinstance(last, Tensor)
            operands: list[Any] = [
                self.operand(arg, joined=joined) for arg in (args[:-1] if number else args)
            ]
            options: dict[str, float] = {}
            if number and each.op == rewriting.ADD_SCALED:
                options["alpha"] = rounded(cast("float", last), self.dtype)
            elif number:
                operands.append(rounded(cast("float", last), self.dtype))
            elif last is not None and each.op == "add":
                options["alpha"] = 1  # Without it, torch reads the tensor as a number.
            results = function(*operands, **options)
            results = results if spare is None else operands[0]
        return _Value(None, results[0]) if joined else _Value(results)

    def in_turn(self, each: Node, instruction: Instruction, *, joined: bool) -> Sequence[Tensor]:
        """Run an operation that lists do not have on one tensor after another."""
        shapes = [(sum(e.numel() for e in self.like),)] if joined else [e.shape for e in self.like]
        operands = [self.operand(arg, joined=joined) for arg in instruction.args]
        columns = [[e] * len(shapes) if isinstance(e, Tensor) else e for e in operands]
        rows = list(zip(*columns, strict=True))
        if each.op == rewriting.SPREAD:
            return [row[0].expand(shape).clone() for row, shape in zip(rows, shapes, strict=True)]
        if each.op == rewriting.CAST:
            return [row[0].to(self.dtype, copy=True) for row in rows]
        if each.op == rewriting.FINITE:
            return [row[0].nan_to_num(math.nan, 0.0, 0.0) for row in rows]
        if each.op not in OPERATIONS:
            arrays = tuple(self.scalars.arrays)
            compute = functools.partial(Evaluation(self.job, arrays).compute, self.tasks[0], each)
            return [compute(list(row)) for row in rows]
        function = getattr(LIBRARY.xp, each.op)
        if instruction.overwrites is None:
            return [function(*row) for row in rows]
        targets = columns[instruction.args.index(instruction.overwrites)]
        for row, target in zip(rows, targets, strict=True):
            function(*row, out=target)
        return targets


def _scattered(indices: Tensor, bit: int) -> Tensor:
    # An int32 product that wraps around is still right modulo 2**32.
    return indices.mul_(precision.POSITION_FACTOR).bitwise_right_shift_(bit).bitwise_and_(2**16 - 1)


class SparseSweep(Sweep):
    """The work on a leaf with a sparse gradient: only on the listed rows, if only they matter."""

    def __init__(
        self, scalars: Scalars, routine: Routine, bundle: Bundle, members: Sequence[int]
    ) -> None:
        super().__init__(scalars, routine, bundle, members)
        [self.task] = self.tasks
        self.listed: Tensor | None = None
        if self.task.rows_only and isinstance(grad := scalars.arrays[self.task.grad or 0], Rows):
            self.grad = grad.coalesced(LIBRARY)
            self.listed = uploaded(self.grad.indices, self.device)
            self.like = [LIBRARY.as_real(self.grad.values)]

    def run(self) -> dict[Node, Sequence[Tensor]]:
        """Carry out the routine, and put back the rows that it worked on."""
        reduced = super().run()
        if self.listed is not None:
            for buffer in self.routine.stored:
                [whole] = self.real([self.task.places[buffer].array])
                whole.index_copy_(0, self.listed, self.homes[buffer][0])
        return reduced

    def home(self, buffer: Buffer) -> Sequence[Tensor]:
        """Return the tensor that stands for a buffer."""
        if buffer not in self.homes:
            self.homes[buffer] = [self.elements(buffer)]
        return self.homes[buffer]

    def elements(self, buffer: Buffer) -> Array:
        """Return a buffer's elements, or those of the listed rows."""
        place, [like] = self.task.places[buffer], self.like
        if buffer.name not in (GRAD, LISTED):
            [whole] = self.real([place.array])
            return whole if self.listed is None else whole.index_select(0, self.listed)
        if self.listed is not None:
            return like if buffer.name == GRAD else torch.ones_like(like, dtype=self.dtype)
        arrays = tuple(self.scalars.arrays)
        return Evaluation(self.job, arrays).elements(self.task, buffer, place).expand_as(like)

    def positions(self, bit: int) -> _Value:
        """Return the positions that the elements have in the whole leaf."""
        if self.listed is None:
            return super().positions(bit)
        shape = self.like[0].shape
        width = math.prod(shape[1:])
        return _Value(
            [_scattered(self.listed[:, None] * width + self.counting(width), bit).view(shape)]
        )
