"""Call a function that a rule gave to `ops.on_arrays`, and check its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from typedopt.arrays import Array, Layout
from typedopt.arrays.algebra import ON_STACKS, PORTABLE, Algebra
from typedopt.backends.job import Job, Task
from typedopt.backends.sharing import whole_shape
from typedopt.errors import RuleError
from typedopt.graph.variant import TRACED, Function

type Shape = tuple[int, ...]
# Like `cpu.replay.Replay` and `cpu.replay.recorded`.
type Replay = Callable[[Sequence[Array], Shape], list[Array]]
type Recorder = Callable[[Function, Sequence[Shape | None], Sequence[Shape], Layout], Replay | None]


class Caller:
    """Calls a function for leaves that are like one task's, and checks its results.

    With `whole`, its arrays are whole leaves, of which the job has only this process's parts.
    """

    def __init__(
        self,
        function: Function,
        job: Job,
        task: Task,
        recorder: Recorder | None = None,
        *,
        whole: bool = False,
    ) -> None:
        assert task.param is not None
        self.function, self.on_stacks = function, hasattr(function.body, ON_STACKS)
        self.library, self.dtype = job.layouts[task.param].library, task.variant.dtype
        self.algebra = Algebra(self.library, self.dtype)
        indices = [task.places[slot].array if slot else task.param for slot in function.results]
        self.shapes = [whole_shape(job, i) if whole else job.layouts[i].shape for i in indices]
        self._recorder = recorder if hasattr(function.body, PORTABLE) else None
        self._replays: dict[object, Replay | None] = {}
        self._param = job.layouts[task.param]

    def replayed(self, values: Sequence[Array], stack: Shape = ()) -> list[Array] | None:
        """Return new arrays with the results, if the back end can do without the function."""
        if not self._recorder:
            return None
        shapes = tuple([None if type(v) is float else tuple(v.shape)[len(stack) :] for v in values])
        if shapes not in self._replays:
            like = attrs.evolve(
                self._param, dtype=self.dtype, itemsize=np.dtype(self.dtype).itemsize
            )
            self._replays[shapes] = self._recorder(self.function, shapes, self.shapes, like)
        replay = self._replays[shapes]
        return replay(values, stack) if replay else None

    def one(self, like: Array, values: Sequence[Array]) -> list[Array]:
        """Return a leaf's results, given its parameter and the values of the traced arguments."""
        if not self.on_stacks:
            return self._results(like, values, ())
        stacks = [each if type(each) is float else each[None] for each in values]
        return [result[0, ...] for result in self._results(like, stacks, (1,))]

    def many(self, like: Array, values: Sequence[Array], count: int) -> list[Array]:
        """Return stacks of results, given stacks of some leaves whose numbers are equal."""
        return self.replayed(values, (count,)) or self._results(like, values, (count,))

    def _results(self, like: Array, values: Sequence[Array], stack: tuple[int, ...]) -> list[Array]:
        function, library, dtype = self.function, self.library, self.dtype
        traced = (v if type(v) is float else library.cast(v, dtype, like) for v in values)
        arguments = [next(traced) if each is TRACED else each for each in function.arguments]
        with np.errstate(all="ignore"), library.exactly(like):
            results = function.body(self.algebra, *arguments)
        if not isinstance(results, tuple) or len(results) != len(self.shapes):
            raise self._error("must return a tuple of arrays, one for each of `otherwise`")
        fitted = []
        for result, own, slot in zip(results, self.shapes, function.results, strict=True):
            array, found, shape = library.cast(result, dtype, like), result.shape, stack + own
            if found != shape:
                pairs = zip(reversed(found), reversed(shape), strict=False)
                if slot or len(found) > len(shape) or any(a not in (1, b) for a, b in pairs):
                    raise self._error(
                        f"returned an array of shape {tuple(found)} where {shape} belongs"
                    )
                array = library.xp.broadcast_to(array, shape)
            fitted.append(array)
        return fitted

    def _error(self, fault: str) -> RuleError:
        name = getattr(self.function.body, "__name__", "the function given to on_arrays")
        return RuleError(f"{name} {fault}")
