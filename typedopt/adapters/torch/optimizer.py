"""The interface of `torch.optim.Optimizer`."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, cast, overload

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from typedopt.adapters.torch import closures, migration, notes, private, proxies, state_dicts
from typedopt.adapters.torch.backward import Backward, StepInBackward
from typedopt.adapters.torch.conversion import converted
from typedopt.adapters.torch.driver import Driver
from typedopt.adapters.torch.entries import Entry
from typedopt.adapters.torch.groups import NAMES, PARAMS, CheckedGroups, ScheduledGroup, split
from typedopt.adapters.torch.model import Model
from typedopt.adapters.torch.routes import Group, Routes
from typedopt.api.optimizer import Optimizer
from typedopt.api.report import Subject
from typedopt.backends import interrupts
from typedopt.checkpoint.config import from_config
from typedopt.errors import HyperparameterError, TreeError
from typedopt.spec.patterns import warn_of_unmatched
from typedopt.spec.roles import Role
from typedopt.spec.state import State
from typedopt.tracer.roles import records

T = TypeVar("T")


class TorchOptimizer(torch.optim.Optimizer):
    """Runs a typedopt stack on a model's parameters, as one stack for all groups.

    A group's `lr`, `betas`, `momentum` and other numbers are those of the innermost optimizer,
    whatever wraps it. They are read at every step, so torch's schedulers work.

    Args:
        params: The model. It gives names and kinds of layer, its buffers are averaged, and weights
            loaded into it are always noticed. Or parameters, named parameters, or groups of either.
        optimizer: The stack, or its config.
        groups: Beside a model, the groups to train, in place of one with all its parameters.
        **defaults: Values for the groups that do not have their own, such as `lr`.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        optimizer: Optimizer | Mapping[str, Any],
        *,
        groups: Iterable[dict[str, Any]] | None = None,
        **defaults: object,
    ) -> None:
        routes = Routes(from_config(optimizer) if isinstance(optimizer, Mapping) else optimizer)
        for key in defaults:
            if not any(route.matters(key) for route in routes.all.values()):
                raise TypeError(f"TorchOptimizer got {key!r}, which no layer of the stack has")
        module = params if isinstance(params, nn.Module) else None
        if module is None and groups is not None:
            raise TypeError("groups= goes beside a module; without one, pass the groups first")
        given: Any = params if module is None else module.named_parameters()
        self._driver = Driver(routes, Model(module), partial=private.is_inside_zero())
        self._overrides = defaults
        self._constructed = False
        super().__init__(given if groups is None else groups, routes.defaults() | defaults)
        self._constructed = True
        checked = self._check_groups()
        if self._driver.is_named(self.param_groups):
            names = checked.params if module is None else dict(module.named_parameters())
            warn_of_unmatched(routes.optimizer, list(names))
        proxies.extend_accelerate()

    @classmethod
    def from_torch(cls, existing: torch.optim.Optimizer) -> Self:
        """Return an optimizer that continues the run of one of `torch.optim`.

        It has the same parameters, and copies of the groups and the state. To keep the running
        schedulers, assign the result's `param_groups` to `existing.param_groups`.
        """
        stack, groups, entries = converted(existing)
        new = cls([dict(group) for group in groups], stack)
        saved = state_dicts.numbered(new.param_groups)
        new.load_state_dict({"state": dict(enumerate(entries)), "param_groups": saved})
        return new

    @property
    def stack(self) -> Optimizer:
        """The stack. Assign the result of `typedopt.replace`; groups take what it changed."""
        return self._driver.routes.optimizer

    @stack.setter
    def stack(self, stack: Optimizer) -> None:
        old, new = self._driver.routes, Routes(stack)
        if state_dicts.layer_keys(stack) != state_dicts.layer_keys(old.optimizer):
            raise HyperparameterError(
                "the new stack has other layers; make a new TorchOptimizer, and load this one's "
                "state_dict() into it"
            )
        groups = []
        routes = self._driver.check(self.param_groups).group_routes
        for group, route in zip(self.param_groups, routes, strict=True):
            values = new.all[route.numbers[-1]].values
            changed = {key for key, value in route.values.items() if values.get(key) != value}
            groups.append({key: value for key, value in group.items() if key not in changed})
        self._install(new, groups, self._driver.check(groups, new))
        before, after = old.defaults(), new.defaults()
        for key in before.keys() | after.keys():
            if before.get(key) != after.get(key):
                self._overrides.pop(key, None)
                self.defaults.pop(key, None)
        self.defaults |= after | self.defaults

    @property
    def stack_state(self) -> State[dict[str, torch.Tensor], Optimizer]:
        """The typed state, for `step`, `applied`, `typedopt.find` and `typedopt.scale_loss`."""
        self._driver.refresh(self.param_groups)
        if self._driver.state is None:
            raise TreeError("the optimizer has no floating-point parameter, and so no state")
        return self._driver.state

    @property
    def state(self) -> defaultdict[torch.Tensor, Entry]:
        """Each parameter's state. Before the first step, it only shows what that will be like."""
        driver = self._driver
        driver.shelf.mend()
        if private.is_inside_distributed_checkpoint():
            self._serve_distributed_checkpoints()
        # If it were empty, torch.distributed.checkpoint would take a step to fill it.
        if not driver.shelf.entries:
            driver.refresh(self.param_groups)
        driver.shelf.exposed = True
        return driver.shelf.entries

    @state.setter
    def state(self, entries: dict[torch.Tensor, Entry]) -> None:
        entries = dict(entries)
        self._driver.shelf.clear()
        self._driver.shelf.entries.update(entries)
        self._driver.invalidate()

    def _serve_distributed_checkpoints(self) -> None:
        """Show the same keys at every moment of a run, as their readers need."""
        driver = self._driver
        if not driver.members.everyone:
            migration.extend_planner()
            driver.members.everyone = True
            driver.invalidate()
        if driver.checked is None or driver.announced is not driver.checked:
            driver.refresh(self.param_groups)
            notes.announce(driver)
            driver.announced = driver.checked

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or one for each optimizer of a `MultiOptimizer` that it reaches."""
        driver, count = self._driver, len(self.param_groups)
        routes = driver.routes
        try:
            for route, group in split(param_group, routes, driver.model):
                if len(routes.all) > 1:
                    group |= route.defaults | self._overrides | group
                if self.param_groups and not group[PARAMS] and NAMES in self.param_groups[0]:
                    group[NAMES] = []
                if group[PARAMS] and not any(each[PARAMS] for each in self.param_groups):
                    _name_empty_groups(self.param_groups, group)
                super().add_param_group(group)
            if self._constructed:
                self._check_groups()
        except Exception:
            del self.param_groups[count:]
            raise

    def _check_groups(self) -> CheckedGroups:
        driver, groups = self._driver, self.param_groups
        driver.model.find_buffers({param for group in groups for param in group[PARAMS]})
        checked = driver.check(groups)
        driver.first_rates += [
            float(group["lr"]) if "lr" in group else None
            for group in groups[len(driver.first_rates) :]
        ]
        self._show_rates(checked)
        return checked

    def _show_rates(self, checked: CheckedGroups) -> None:
        for number, route in enumerate(checked.group_routes):
            group = self.param_groups[number]
            if route.rate:
                rate = functools.partial(self._driver.scheduled, route.rate)
                if isinstance(group, ScheduledGroup):
                    group.rate = rate
                else:
                    self.param_groups[number] = ScheduledGroup(group, rate)

    def _install(self, routes: Routes, groups: list[Group], checked: CheckedGroups) -> None:
        with interrupts.deferred():
            for mine, new in zip(self.param_groups, groups, strict=True):
                mine.clear()
                mine.update(new)
            self._driver.routes = routes
            if self._driver.checked is not checked:
                self._driver.invalidate()
            self._show_rates(checked)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients."""
        if self._driver.weights.memos and not self._driver.weights.evaluating:
            self.train()  # Without a module, this is the first chance after the model's load.
        if self._driver.backward:
            self._driver.backward.close()
        super().zero_grad(set_to_none)

    def step_in_backward(self) -> StepInBackward:
        """From now on, step each parameter as soon as its gradient is complete, and free that.

        Each backward pass is then one step, with the same results. `step` and `zero_grad` may stay
        in the loop, but whatever else reads the gradients after the pass finds none.
        """
        if not self._driver.backward:
            self._driver.backward = Backward(self, self._driver)
        return StepInBackward(self, self._driver)

    def subject(self) -> Subject:
        """Return what `typedopt.describe` shows."""
        return self._driver.subject(self.param_groups)

    @overload
    def step(
        self, closure: None = None, *, weight: float | None = None, **inputs: object
    ) -> None: ...
    @overload
    def step(
        self, closure: Callable[[], T], *, weight: float | None = None, **inputs: object
    ) -> T: ...
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], T] | None = None,
        *,
        weight: float | None = None,
        **inputs: object,
    ) -> T | None:
        """Apply the gradients. Return what the closure returned, if there is one.

        Args:
            closure: Computes the loss and the gradients.
            weight: How much this micro-batch counts in the mean that `Accumulate` takes.
            **inputs: What the stack's layers declare. `loss` is the closure's unless it is given.
                A tree, such as `hessian`, maps parameters or their names to tensors, or lists
                tensors in the order of the groups.
        """
        # torch's wrapper for hooks and the profiler takes longer than a small step.
        if private.is_observed(self) and type(self).step is TorchOptimizer.step:
            arguments = (self,) if closure is None else (self, closure)
            keywords = inputs if weight is None else inputs | {"weight": weight}
            return cast("T | None", private.observed(_step, arguments, keywords))
        return _step(self, closure, weight=weight, **inputs)

    private.leave_unwrapped(step)  # A subclass's own has the wrapper.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def eval(self) -> None:
        """Put the point to evaluate or ship in the model, until `train` is called.

        This keeps a copy of the training weights. It does nothing if the stack has no such point.
        Weights that something else trains meanwhile stand, as loaded ones do.
        """
        if self._driver.routes.has_point:
            self._driver.show_point(self.param_groups)
            self._driver.weights.watch_backward()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def train(self) -> None:
        """Bring back the training weights and buffers, but for any loaded or trained since."""
        weights = self._driver.weights
        if weights.evaluating or weights.memos:
            weights.restore()

    @property
    def hides_eval_params(self) -> bool:
        """Whether the stack has a point to evaluate which the model does not hold now."""
        return self._driver.routes.has_point and not self._driver.weights.evaluating

    @contextlib.contextmanager
    def eval_params(self) -> Iterator[None]:
        """Call `eval`, and afterwards `train` unless the optimizer was already evaluating."""
        weights = self._driver.weights
        was_evaluating = weights.evaluating
        try:
            self.eval()
            weights.evaluating = True
            if not was_evaluating:  # Adapting the model inside the context is a passing change.
                weights.unwatch_backward()
            yield
            if not was_evaluating:
                self.train()
        except BaseException:  # It may have been an interrupt within that very `train`.
            if not was_evaluating:
                self.train()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return the groups and the state. As in torch, the tensors are not copies."""
        before, after = private.saving_hooks(self)
        for hook in before:
            hook(self)
        if private.is_inside_distributed_checkpoint():
            self._serve_distributed_checkpoints()
        saved = state_dicts.saved(self._driver, self.param_groups)
        for hook in after:
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], *, drop: bool = False) -> None:
        """Copy in a saved state, by name if both have names. If it does not fit, change nothing.

        Args:
            state_dict: That of a `TorchOptimizer`, whose stack may have had other wrappers, or that
                of the optimizer in `torch.optim` which this one's innermost stands for.
            drop: Whether to allow losing state, such as an average that this stack lacks.
        """
        before, after = private.loading_hooks(self)
        state_dict = state_dict.copy()
        for hook in before:
            state_dict = hook(self, state_dict) or state_dict
        state_dicts.load(self._driver, self.param_groups, state_dict, self._install, drop=drop)
        for hook in after:
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        driver = self._driver
        if driver.shelf.entries or driver.model.module is not None:
            driver.refresh(self.param_groups)
        entries = dict(driver.shelf.entries)
        told = driver.model.roles() if driver.state and records(driver.state) else {}
        roles = driver.model.copied_roles | told
        params = [param for group in self.param_groups for param in group[PARAMS]]
        return {
            "stack": self.stack,
            "partial": driver.partial,
            "state": entries if driver.started else {},
            "torch": {"defaults": self.defaults, "param_groups": self.param_groups},
            "overrides": self._overrides,
            "rates": driver.first_rates,
            "scaled": driver.scales.notice(self.param_groups),
            "buffers": (driver.model.buffers, driver.buffer_entries if driver.started else {}),
            "roles": [(param, *roles[param]) for param in params if param in roles],
            "weights": driver.weights.packed(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        driver = Driver(Routes(state["stack"]), Model(None), partial=state["partial"])
        self._driver, self._overrides, self._constructed = driver, dict(state["overrides"]), True
        super().__setstate__(state["torch"])
        self.defaults.pop("differentiable")  # torch has just added it.
        self.state = state["state"]
        driver.first_rates = list(state.get("rates", ()))
        driver.scales.are_in_rates = state.get("scaled", False)
        driver.model.buffers, driver.buffer_entries = state.get("buffers", ({}, {}))
        driver.model.copied_roles = {param: Role(*role) for param, *role in state.get("roles", ())}
        self._check_groups()
        if state["state"]:
            driver.refresh(self.param_groups)
        if "weights" in state:
            driver.weights.unpack(state["weights"])


def _name_empty_groups(empty: list[Group], first: Group) -> None:
    """Keep torch from taking groups with no parameters for unnamed ones."""
    for group in empty if type(first[PARAMS][0]) is tuple else ():
        group[NAMES] = []


def _step(
    self: TorchOptimizer,
    closure: Callable[[], T] | None = None,
    *,
    weight: float | None = None,
    **inputs: object,
) -> T | None:
    routes = self._driver.routes
    if inputs or routes.inputs or routes.evaluates:
        return closures.step(self._driver, self.param_groups, closure, weight, inputs)
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    self._driver.step(self.param_groups, weight)
    return loss


def unwrapped(optimizers: Iterable[object]) -> list[TorchOptimizer]:
    """List the `TorchOptimizer`s among some optimizers, or inside trainers' proxies for them."""
    found = []
    for each in optimizers:
        while each is not None and not isinstance(each, TorchOptimizer):
            each = getattr(each, "optimizer", None)
        found += [] if each is None else [each]
    return found
