"""The host's work between stages, for leaves that are alike: read values, and make calls."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import attrs
import numpy as np

from typedopt.arrays import Array, Library
from typedopt.arrays.division import copied
from typedopt.backends.calls import Caller, Recorder
from typedopt.backends.job import HYPERPARAMETERS, Job
from typedopt.backends.sharing import Post, Transfer, shared_functions
from typedopt.graph import node, stages
from typedopt.graph.node import Node, Scope
from typedopt.graph.variant import PRESENT, Buffer, buffer_of

# Small leaves share a call, in stacks that stay in the cache. A large one is not worth the copy.
_LARGEST_STACKED = 2**13
STACK_SIZE = 2**16


class Memory:
    """One step's arrays: the job's, and then a register for each temporary."""

    def __init__(self, registers: list[Array], scalars: Library) -> None:
        self.registers, self._scalars = registers, scalars
        self.values: list[float] = registers[HYPERPARAMETERS].tolist()
        self._fetched: dict[int, list[float]] = {}
        self._stacks: dict[int, tuple[Sequence[Array], Array]] = {}

    def numbers(self, register: int) -> list[float]:
        """Return a vector of scalars. If it is on a device, this waits for the device."""
        if register not in self._fetched:
            self._fetched[register] = self._scalars.to_numpy(self.registers[register]).tolist()
        return self._fetched[register]

    def on_device(self, register: int, entries: Sequence[int]) -> list[Array]:
        """Return some of a vector's scalars as arrays, which needs no wait."""
        return [self.registers[register][entry, ...] for entry in entries]

    def store(self, registers: Sequence[int], stack: Array) -> None:
        """Put a view of a stack's leaves in each of some registers."""
        leaves = list(stack)
        self._stacks[id(leaves[0])] = leaves, stack
        for register, leaf in zip(registers, leaves, strict=True):
            self.registers[register] = leaf

    def stacked(self, library: Library, leaves: Sequence[Array]) -> Array:
        """Return a stack of leaves, with no copy if they came from one or were stacked before."""
        known, stack = self._stacks.get(id(leaves[0]), ((), None))
        if len(known) != len(leaves) or not all(map(operator.is_, known, leaves)):
            stack = library.xp.stack(leaves)
            self._stacks[id(leaves[0])] = leaves, stack
        return stack


# Reads one value for each leaf of a family.
type Reader = Callable[[Memory], list[Array]]


class Temporaries(NamedTuple):
    """Where a step's temporaries are, by the number of their task and their buffer.

    Attributes:
        registers: Returns an array's register.
        entries: Returns a scalar's register, and its entry in that vector.
        on_device: Whether those vectors are on a device.
    """

    registers: Callable[[int, Buffer], int]
    entries: Callable[[int, Buffer], tuple[int, int]]
    on_device: bool


def most_in_a_stack(shape: tuple[int, ...]) -> int:
    """Return how many leaves of a shape may share a call."""
    size = math.prod(shape)
    return STACK_SIZE // size if shape and 0 < size <= _LARGEST_STACKED else 1


class Family:
    """Leaves of one variant, shape and device. What the host does for them is worked out once."""

    def __init__(
        self, job: Job, numbers: list[int], cut: list[stages.Stage], temporaries: Temporaries
    ) -> None:
        self.job, self.numbers, self.stages, self._temporaries = job, numbers, cut, temporaries
        self.tasks = [job.tasks[number] for number in numbers]
        self.task, self.param = self.tasks[0], self.tasks[0].param or 0
        self.division = job.divisions.get(self.param)
        self.shared = shared_functions(self.task, job.divisions)
        dtype = self.task.variant.dtype  # That of the calls' arguments and results.
        itemsize = np.dtype(dtype).itemsize
        self.layout = attrs.evolve(job.layouts[self.param], dtype=dtype, itemsize=itemsize)
        self._exported = {b.read(): value for each in cut for b, value in each.variant.outputs}
        self._slots = {
            result: slot
            for stage in cut
            for call in stage.calls
            for result, slot in zip(call.results, call.function.results, strict=True)
        }

    def registers(self, buffer: Buffer) -> list[int]:
        """List the register in which each leaf has an array."""
        if buffer in self.task.places:
            return [task.places[buffer].array for task in self.tasks]
        return [self._temporaries.registers(number, buffer) for number in self.numbers]

    def is_on_device(self, each: Node) -> bool:
        """Tell whether a value is a scalar that the host would have to wait for."""
        is_scalar = each.op == "read" and each.scope is Scope.LEAF
        return is_scalar and self._temporaries.on_device and not self._entries(each)

    def _entries(self, each: Node) -> list[int]:
        """List the entries of the hyperparameters that hold a value, if any do."""
        if each.op == "hyperparameter":
            return [task.first_value + cast("int", each.payload) for task in self.tasks]
        value = self._exported.get(each, each)
        return [task.foreseen[value] for task in self.tasks if value in task.foreseen]

    def reader(self, each: Node, *, waits: bool = True) -> Reader:
        """Return what reads a value that `stages` has left for the host.

        Unless it `waits`, a scalar that is on a device stays there. So does any choice by one.
        """
        count = len(self.tasks)
        if each.op == "where":
            test, a, b = (self.reader(arg, waits=False) for arg in each.args)
            if self.is_on_device(each.args[0]):
                return lambda memory: list(map(self._selected, test(memory), a(memory), b(memory)))
            return functools.partial(_chosen, test, a, b)
        if each is PRESENT:
            grads = [task.grad for task in self.tasks]
            return lambda memory: [g is not None and memory.registers[g] is not None for g in grads]
        if each.op == "constant":
            return lambda _: [float(node.value_of(each))] * count
        if places := self._entries(each):
            return lambda memory: list(map(memory.values.__getitem__, places))
        buffer = buffer_of(each)
        if buffer.scope is not Scope.LEAF:
            registers = self.registers(buffer)
            return lambda memory: list(map(memory.registers.__getitem__, registers))
        found = (self._temporaries.entries(number, buffer) for number in self.numbers)
        (vector, *_), entries = zip(*found, strict=True)
        if not waits and self.is_on_device(each):
            return lambda memory: memory.on_device(vector, entries)
        return lambda memory: list(map(memory.numbers(vector).__getitem__, entries))

    def _selected(self, test: Array, a: Array, b: Array) -> Array:
        if a is None or b is None or a is b:  # None is the result of a call that was not due.
            return b if a is None else a
        library = self.layout.library
        with library.exactly(b):
            return library.apply("where", library.cast(test, "bool", b), a, b)

    def spent(self, index: int) -> list[int]:
        """List the registers of the arrays that a stage writes for its calls alone."""
        buffers = [b for b, _ in self.stages[index].variant.outputs if b.scope is Scope.ELEMENT]
        return [register for buffer in buffers for register in self.registers(buffer)]

    def like(self, value: Node) -> int:
        """Return the job's array that a value is shaped like: the parameter, or its own slot."""
        if value.scope is not Scope.WHOLE:
            return self.param
        while value.op == "where":
            value = value.args[2]
        return self.task.places[self._slots.get(buffer_of(value)) or buffer_of(value)].array

    def transfer(self, value: Node) -> Transfer:
        """Return how an array travels. Every process has all of a slot that is not divided."""
        assert self.division
        index = self.like(value)
        copies = copied(self.division.team, self.job.layouts[index].shape)
        return Transfer(self.job.divisions.get(index, copies), self.layout)


def _chosen(test: Reader, a: Reader, b: Reader, memory: Memory) -> list[Array]:
    holds = test(memory)
    if all(holds) or not any(holds):
        return (a if holds[0] else b)(memory)
    return [x if is_a else y for is_a, x, y in zip(holds, a(memory), b(memory), strict=True)]


class Call:
    """One call of a function, for each leaf of a family.

    Args:
        family: The leaves.
        call: The call.
        recorder: The back end's quicker way to make a call, if it has one.
    """

    def __init__(self, family: Family, call: stages.HostCall, recorder: Recorder | None) -> None:
        job, task = family.job, family.task
        self.like, self.layouts = family.param, job.layouts
        self.is_shared = call.function in family.shared
        self.caller = Caller(call.function, job, task, recorder, whole=self.is_shared)
        # The host waits for no guard, and for nothing that a formula can do without.
        waits = not call.function.is_formula
        conditions = call.conditions if waits or self.is_shared else ()
        tests = call.conditions + call.guards
        self.conditions = [
            family.reader(each)
            for each in tests
            if each in conditions or not family.is_on_device(each)
        ]
        self.arguments = [family.reader(each, waits=waits) for each in call.arguments]
        self.scalars = [
            n
            for n, each in enumerate(call.arguments)
            if each.scope < Scope.ELEMENT and (waits or not family.is_on_device(each))
        ]
        self.results = [family.registers(buffer) for buffer in call.results]
        read = [buffer_of(n) for n in node.in_order(call.arguments) if n.op == "read"]
        self.inputs = [family.registers(buffer) for buffer in read if buffer in task.places]
        shape = family.division.shape if family.division and self.is_shared else None
        stacks = self.caller.on_stacks and len(self.scalars) < len(call.arguments)
        self.most = most_in_a_stack(shape or job.layouts[self.like].shape) if stacks else 1
        self.leaves = list(range(len(family.tasks)))
        self.nothing: list[Transfer] = []  # The results of a process whose part is empty.
        if family.division and not self.is_shared and not job.layouts[self.like].size:
            self.nothing = [family.transfer(buffer.read()) for buffer in call.results]
        self.owners = [each.owner for each in family.tasks]
        if self.is_shared:
            arrays = [(n, e) for n, e in enumerate(call.arguments) if e.scope >= Scope.ELEMENT]
            self.sent = [(n, family.transfer(each)) for n, each in arrays]
            self.returned = [family.transfer(buffer.read()) for buffer in call.results]

    def due(self, memory: Memory) -> list[int]:
        """List the leaves for which the call is to be made in this step."""
        due = self.leaves
        for condition in self.conditions:
            if due and not all(holds := condition(memory)):
                due = [leaf for leaf in due if holds[leaf]]
        return due

    def make(self, memory: Memory, due: list[int], columns: list[list[Array]]) -> None:
        """Put some leaves' results in their registers, given each argument of every leaf."""
        if self.nothing:
            for targets, transfer in zip(self.results, self.nothing, strict=True):
                for leaf in due:
                    memory.registers[targets[leaf]] = transfer.new_part()
            return
        for leaf in (
            due if self.most == 1 or len(due) < 2 else self._in_stacks(memory, due, columns)
        ):
            self._alone(leaf, [column[leaf] for column in columns], memory.registers)

    def _in_stacks(self, memory: Memory, due: list[int], columns: list[list[Array]]) -> list[int]:
        """Make the calls that leaves can share, and return the leaves that are left."""
        varying = [columns[n] for n in self.scalars if len({*columns[n]}) > 1]
        alike: dict[object, list[int]] = {} if varying else {(): due}
        for leaf in due if varying else ():
            alike.setdefault(tuple(column[leaf] for column in varying), []).append(leaf)
        most, library = self.most, self.caller.library
        stacks = [each[n : n + most] for each in alike.values() for n in range(0, len(each), most)]
        for leaves in (each for each in stacks if len(each) > 1):
            pick = operator.itemgetter(*leaves)
            values = [
                column[leaves[0]] if n in self.scalars else memory.stacked(library, pick(column))
                for n, column in enumerate(columns)
            ]
            found = self.caller.many(memory.registers[self.like], values, len(leaves))
            for targets, stack in zip(self.results, found, strict=True):
                memory.store(pick(targets), stack)
        return [each[0] for each in stacks if len(each) == 1]

    def _alone(self, leaf: int, values: list[Array], registers: list[Array]) -> None:
        results = self.caller.replayed(values) or self._unshared(leaf, values, registers)
        for targets, result in zip(self.results, results, strict=True):
            registers[targets[leaf]] = result

    def _unshared(self, leaf: int, values: list[Array], registers: list[Array]) -> list[Array]:
        # The last stage overwrites the step's inputs, so a result must not be a view of one.
        library, spans = self.caller.library, []
        for inputs in self.inputs:
            start = library.address(registers[inputs[leaf]])
            low, high = self.layouts[inputs[leaf]].span
            spans.append(range(start + low, start + high))
        results = self.caller.one(registers[self.like], values)
        for n, result in enumerate(results):
            address = library.address(result) if spans else 0
            if any(address in span for span in spans):
                results[n] = library.copy(result)
        return results


def make_calls(calls: Sequence[Call], memory: Memory) -> None:
    """Make a stage's calls. Those on shared leaves take one exchange before and one after."""
    shared = []
    for call in calls:
        if due := call.due(memory):
            columns = [read(memory) for read in call.arguments]
            if call.is_shared:
                shared.append((call, due, columns))
            else:
                call.make(memory, due, columns)
    if shared:
        _make_shared_calls(shared, memory)


def _make_shared_calls(
    calls: list[tuple[Call, list[int], list[list[Array]]]], memory: Memory
) -> None:
    post, registers = Post(), memory.registers
    for call, due, columns in calls:
        for n, transfer in call.sent:
            for leaf in due:
                columns[n][leaf] = post.gathered(transfer, columns[n][leaf], call.owners[leaf])
    post.deliver()
    post = Post()
    for call, due, columns in calls:
        rank = call.returned[0].rank
        call.make(memory, [leaf for leaf in due if call.owners[leaf] == rank], columns)
        for targets, transfer in zip(call.results, call.returned, strict=True):
            for leaf in due:
                whole = registers[targets[leaf]]
                registers[targets[leaf]] = post.scattered(transfer, whole, call.owners[leaf])
    post.deliver()
