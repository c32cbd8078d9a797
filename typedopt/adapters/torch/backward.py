"""Step each parameter as soon as the backward pass has completed its gradient."""

from __future__ import annotations

import collections
import ctypes
import functools
import platform
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, cast

import torch
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from typedopt.adapters.torch import clipping, private, sharding, subclasses
from typedopt.adapters.torch.driver import Driver
from typedopt.adapters.torch.entries import Assembled
from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.adapters.torch.parts import Part
from typedopt.adapters.torch.routes import Group
from typedopt.api.searching import evaluates
from typedopt.backends import interrupts
from typedopt.errors import TreeError
from typedopt.spec.layers import layers

SMALL = 2**16  # Parameters of fewer elements are stepped together, when the pass ends.

_TRIMS, _LEAST_TRIMMED = 8, 2**23  # How often in a pass the heap is trimmed, and after what bytes.


@functools.cache
def _heap_trimmer() -> Callable[[int], object]:
    """Return what gives freed memory back to the system.

    glibc cannot fit an aligned block into the hole that another as large has left, so without this
    a process would grow by every gradient all the same.
    """
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else int


def _refuse(problem: str) -> NoReturn:
    raise TreeError(f"step_in_backward() {problem}")


def _require_possible(checked: CheckedGroups) -> None:
    if checked.stack.inputs or any(map(evaluates, layers(checked.stack.optimizer))):
        _refuse("has only the gradients, but this stack needs a closure or an input of `step`")
    if sharding.reduces_over_tree(checked, list(checked.params)):
        _refuse(
            "steps before all gradients are known, but this stack reduces over all of them, as "
            "global clipping and finite checks do; ClipByNorm and ClipByValue need only one"
        )
    trainable = [param for param in checked.params.values() if param.requires_grad]
    if private.has_other_ranks() and any(private.local_part(p) is p for p in trainable):
        _refuse(
            "would see each rank's own gradients, before DistributedDataParallel has averaged "
            "them; shard every parameter with fully_shard"
        )
    if any(not is_lazy(param) and subclasses.is_opaque(param) for param in trainable):
        _refuse("needs parameters that are plain tensors or DTensors")


class Backward:
    """Makes each backward pass one step of the one state.

    Attributes:
        passes: How many there have been since `step` was last called.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, driver: Driver) -> None:
        checked = driver.check(optimizer.param_groups)
        _require_possible(checked)
        self.passes = 0
        self._optimizer, self._driver = weakref.ref(optimizer), weakref.proxy(driver)
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._made_for: Assembled | None = None
        self._parts: dict[torch.Tensor | None, Part] = {}
        self._left: dict[torch.Tensor | None, Part] | None = None  # While a step is under way.
        self._number: int | None = None
        self._calls = collections.Counter[torch.Tensor]()
        # Reentrant checkpointing delivers a gradient in pieces. This is how many each has had.
        self._pieces: collections.Counter[torch.Tensor] | None = None
        self._is_first = True
        self._freed, self._most_freed = 0, _LEAST_TRIMMED  # Bytes of gradients on the CPU.
        self.remove = weakref.finalize(self, _remove, self._hooks)
        self._hook(checked)
        clipping.watch(self)

    def _hook(self, checked: CheckedGroups) -> None:
        hook = functools.partial(_call, weakref.ref(self))
        for param in checked.params.values():
            if param.requires_grad and param not in self._hooks and not is_lazy(param):
                self._hooks[param] = cast("Any", param).register_post_accumulate_grad_hook(hook)

    def _groups(self) -> Sequence[Group]:
        optimizer = self._optimizer()
        return optimizer.param_groups if optimizer else ()

    def receive(self, param: torch.Tensor) -> None:
        """Take a parameter whose gradient has just been added to."""
        number = private.backward_number()
        node = None if number == self._number else private.reentrant_node()
        if node is None and self._number not in (None, number):
            self.close()
        if self._left is None:
            self._begin()
        if node is None:
            self._await_end()
        else:  # Only the outermost pass knows its end, and it goes on to these.
            self._pieces = self._pieces or collections.Counter()
            for following, _ in node.next_functions if self._number is None else ():
                if following is not None:
                    following.register_prehook(lambda _: self._await_end())
        self._calls[param] += 1
        if self._left is None or param not in self._parts:
            return
        if param not in self._left:
            _refuse(
                "got a second gradient for a parameter that it has stepped, as reentrant "
                "checkpointing gives for shared weights; pass use_reentrant=False"
            )
        if self._pieces is None or self._calls[param] == self._pieces[param]:
            self._run(param)

    def _await_end(self) -> None:
        if self._number is None and self._left is not None and not private.reentrant_node():
            self._number = private.backward_number()
            private.after_backward(self._finish)

    def _begin(self) -> None:
        driver, groups = self._driver, self._groups()
        if self._is_first:
            roots = private.backward_roots()
            if any(root.name() == "MulBackward0" for root in roots) and private.has_grad_scaler():
                _refuse("would apply the scaled gradients of GradScaler; train in bfloat16")
            if _has_reentrant_node(roots):
                self._pieces = collections.Counter()
        driver.members.eager = True
        if any(p.requires_grad for n, p in driver.idle.items() if n not in driver.params):
            driver.invalidate()
        if driver.started:
            driver.refresh(groups)
        driver.prepare(groups)
        if driver.assembled is not self._made_for:
            _require_possible(driver.checked)
            self._hook(driver.checked)
            self._parts, self._made_for = _parts(driver), driver.assembled
            total = sum(map(_host_bytes, driver.params.values()))
            self._most_freed = max(total // _TRIMS, _LEAST_TRIMMED)
        if driver.weights.sentry:
            driver.weights.sentry.before_step()
        self._left, self._number, self._is_first = dict(self._parts), None, False
        self._calls.clear()

    def _run(self, key: torch.Tensor | None, *, with_gradients: bool = True) -> None:
        assert self._left is not None
        driver, part = self._driver, self._left[key]
        params = part.params if with_gradients else {}
        late = [n for n in params.keys() & driver.idle.keys() if params[n].grad is not None]
        if late:
            driver.welcome(self._groups(), late)
        with interrupts.deferred():
            part.run(with_gradients=with_gradients)
            del self._left[key]
            for param in params.values():
                param.grad = None
        self._freed += 0 if key is None else _host_bytes(key)
        if self._freed >= self._most_freed:
            self._freed = 0
            _heap_trimmer()(0)

    def _finish(self, *, with_gradients: bool = True) -> None:
        if self._left is None:
            return
        for key in list(self._left):
            self._run(key, with_gradients=with_gradients)
        with interrupts.deferred():
            for part in list(self._parts.values())[:1]:
                part.publish()
            self._left = self._number = None
            self.passes += with_gradients
            if self._pieces is not None:
                self._pieces |= self._calls
            if self._driver.weights.sentry:
                self._driver.weights.sentry.after_step()

    def before_clipping(self, params: Sequence[torch.Tensor]) -> None:
        """Refuse to have gradients clipped that are gone."""
        if self.passes and self.remove.alive and any(param in self._hooks for param in params):
            _refuse(
                "has already applied the gradients that this call would clip; put ClipByNorm or "
                "ClipByValue in the stack instead, and under Trainer set max_grad_norm=0"
            )

    def close(self) -> None:
        """End the step of a pass that has failed, as one in which the rest had no gradient."""
        if self._left is not None:
            is_begun = len(self._left) < len(self._parts)
            if is_begun and self._driver.assembled is self._made_for:
                self._finish(with_gradients=False)
            self._left = self._number = None

    def has_stepped(self, weight: float | None) -> bool:
        """Tell `step` whether there is nothing left for it to do."""
        self.close()
        passes, self.passes = self.passes, 0
        if passes > 1:
            _refuse(
                f"has taken a step for each of the {passes} backward passes since the last step(); "
                "to add up gradients, put Accumulate in the stack and call step() after each, or "
                "under Trainer set gradient_accumulation_steps=1"
            )
        if passes and weight is not None:
            _refuse("has already taken this step, without its weight; scale the loss instead")
        return bool(passes)


class StepInBackward:
    """What `step_in_backward` returns. As a context, it is removed at the end."""

    def __init__(self, optimizer: torch.optim.Optimizer, driver: Driver) -> None:
        self._optimizer = optimizer  # The hooks alone do not keep it alive.
        self._driver, self._backward = driver, driver.backward

    def remove(self) -> None:
        """Go back to stepping in `step`."""
        if self._driver.backward is self._backward:
            self._backward.close()
            self._backward.remove()
            self._driver.backward = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _host_bytes(param: torch.Tensor) -> int:
    return private.local_part(param).nbytes if param.is_cpu else 0


def _has_reentrant_node(roots: list[Node]) -> bool:
    seen, waiting = set(roots), list(roots)
    while waiting:
        following = {node for node, _ in waiting.pop().next_functions if node is not None}
        waiting += following - seen
        seen |= following
    return any("Checkpoint" in node.name() for node in seen)


def _parts(driver: Driver) -> dict[torch.Tensor | None, Part]:
    large = {name: param for name, param in driver.params.items() if param.numel() >= SMALL}
    parts: dict[torch.Tensor | None, Part] = {p: Part(driver, [name]) for name, p in large.items()}
    if rest := [name for name in (*driver.params, *driver.buffers) if name not in large]:
        parts[None] = Part(driver, rest)
    return parts


def _call(backward: weakref.ref[Backward], param: torch.Tensor) -> None:
    if alive := backward():
        alive.receive(param)


def _remove(hooks: dict[torch.Tensor, RemovableHandle]) -> None:
    for handle in hooks.values():
        handle.remove()
