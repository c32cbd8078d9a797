"""What the core hands to a back end: a traced step, bound to a flat tuple of arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from typedopt.arrays import Array, Layout
from typedopt.arrays.division import Division
from typedopt.arrays.protocol import Shard
from typedopt.graph.node import Node
from typedopt.graph.variant import Buffer, Variant

HYPERPARAMETERS = 0  # The first array of every job is their float64 vector.


class Place(NamedTuple):
    """An array of the job, or one entry of a vector."""

    array: int
    entry: int | None = None


@attrs.frozen
class Task:
    """One leaf's part of a step.

    Attributes:
        variant: Its arithmetic.
        places: Where each of the variant's buffers is.
        param: Its parameter, whose shape is the leaf's. None for the step-wide scalars.
        grad: Its gradient, which may be None in any call.
        sparse: Whether the gradient is a `Rows` and not an array.
        rows_only: Whether the rows that such a gradient leaves out stay as they are.
        salt: A hash of its name, for random rounding.
        shard: Who holds the rest of the leaf, if its arrays are only a part.
        inputs: Its parts of the call's named inputs. Like the gradient, they are only read.
        first_value: The entry of the hyperparameters from which its variant counts them.
        owner: Which process of its team calls its functions, if it is in `Job.divisions`.
        foreseen: The entries of the hyperparameters that hold some of its variant's scalars.
    """

    variant: Variant
    places: Mapping[Buffer, Place]
    param: int | None = None
    grad: int | None = None
    sparse: bool = False
    rows_only: bool = False
    salt: int = 0
    shard: Shard | None = None
    inputs: tuple[int, ...] = ()
    first_value: int = 0
    owner: int = 0
    foreseen: Mapping[Node, int] = attrs.Factory(dict)


@attrs.frozen
class Job:
    """A step for arrays of known layouts.

    Attributes:
        tasks: One for each leaf, and then one for the step-wide scalars.
        layouts: What each array is like. For `Rows`, what the dense gradient would be like.
        outputs: The arrays that the step gives new values.
        fresh: Whether those values go to new arrays or overwrite the old ones.
        optional: The arrays, beside gradients, that are None in a call that will not read them.
        divisions: For the arrays that other processes have too, who holds what.
        lenient: Whether arrays that a call does not touch may go unchecked.
    """

    tasks: Sequence[Task]
    layouts: Sequence[Layout]
    outputs: Sequence[int]
    fresh: bool
    optional: frozenset[int] = frozenset()
    divisions: Mapping[int, Division] = attrs.Factory(dict)
    lenient: bool = False

    def variants(self) -> tuple[Variant, ...]:
        """List the distinct variants."""
        return tuple(dict.fromkeys(task.variant for task in self.tasks))

    def only_read(self) -> set[int]:
        """Return the gradients and inputs, which may share memory with any other array."""
        arrays = (index for task in self.tasks for index in (task.grad, *task.inputs))
        return {index for index in arrays if index is not None}

    def exclusive(self) -> list[int]:
        """List the arrays that may not share an element with one another."""
        if self.fresh:
            return [task.param for task in self.tasks if task.param is not None]
        return list(self.outputs)


def renumbered(tasks: Sequence[Task]) -> tuple[list[Task], dict[int, int]]:
    """Return some tasks for a job that has only their arrays, and each array's index in it."""
    numbers = {HYPERPARAMETERS: HYPERPARAMETERS}

    def number(index: int) -> int:
        return numbers.setdefault(index, len(numbers))

    new = []
    for task in tasks:
        param, grad = (each and number(each) for each in (task.param, task.grad))
        places = {b: Place(number(each.array), each.entry) for b, each in task.places.items()}
        inputs = tuple(map(number, task.inputs))
        new.append(attrs.evolve(task, places=places, param=param, grad=grad, inputs=inputs))
    return new, numbers


# Runs a job and returns its new arrays, if it makes any. If an array is not as the job
# describes it, the runner returns None and writes nothing.
type Runner = Callable[[tuple[Array, ...]], Sequence[Array] | None]
