"""Keep a typed state in step with torch's groups and entries, and run the stack on it."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from typedopt import trees
from typedopt.adapters.torch import capture, private, sharding, subclasses
from typedopt.adapters.torch.entries import (
    PREVIEW,
    RUNNING,
    Assembled,
    Entry,
    assemble,
    foreign_part,
    headed,
    is_started,
    is_waiting,
)
from typedopt.adapters.torch.groups import NAMES, CheckedGroups
from typedopt.adapters.torch.members import Members
from typedopt.adapters.torch.model import Buffer, Model
from typedopt.adapters.torch.replicas import Replicas, replicas_of
from typedopt.adapters.torch.roles import with_roles
from typedopt.adapters.torch.routes import Group, Routes
from typedopt.adapters.torch.scales import Scales
from typedopt.adapters.torch.shelf import Shelf, Stock
from typedopt.adapters.torch.weights import Weights
from typedopt.api.report import Subject
from typedopt.api.restarting import restart
from typedopt.api.searching import Probes
from typedopt.arrays.torch import inference_mode, shared_tensor
from typedopt.backends import interrupts
from typedopt.engine.analysis import Mode
from typedopt.engine.dispatch import Engine
from typedopt.engine.listing import Listed, Listing
from typedopt.errors import HyperparameterError, RuleError, TreeError
from typedopt.spec.grad import Grad
from typedopt.spec.inventory import survey
from typedopt.spec.sparse import SparseRows
from typedopt.spec.stack import Setting
from typedopt.spec.state import AnyState, state_layers

_GRAD = operator.attrgetter("grad")
_KIND = operator.attrgetter("dtype", "device")
_INPLACE = Mode.INPLACE

Inputs = Callable[[Mapping[str, torch.Tensor]], Mapping[str, object]] | None
"""Returns a step's named inputs for the state's leaves."""


def readable(grad: torch.Tensor | None) -> Any:
    """Return any gradient in a form that a step takes."""
    if grad is None:
        return None
    if grad.layout is torch.strided:
        return subclasses.plain(grad)
    if not grad.is_sparse or grad.sparse_dim() != 1:
        return grad.to_dense()
    indices, values = private.uncoalesced(grad)
    return SparseRows(indices[0], values)


class Driver:
    """All that changes in a `TorchOptimizer`. Lightning's proxy for one shares this object.

    When the leaves change, or anything else changes shape, the state is assembled again from the
    entries, around the same tensors.

    Attributes:
        routes: The stack.
        model: The module, if there is one.
        partial: Whether other processes' optimizers have the rest of the model's parameters.
        first_rates: Each group's `lr` when it was added.
        scales: Whether a scheduler applies the groups' `lr_scale`.
        started: Whether the state is that of a run. Until then it is made anew when asked for.
        checked: The groups as they were last read, unless they must be read in full.
        announced: What that was when the keys of a state dict's notes were put in the entries.
        assembled: The state, with its entries.
        params: The parameters that are leaves of it.
        idle: The parameters that have had no gradient.
        buffers: The buffers that are leaves of it, whose gradient is always None.
        buffer_entries: Their entries, by the buffers' own names.
        backward: What takes the steps during backward passes, if anything does.
        probes: What finds the point at which a stack such as SAM needs its gradient.
        loss_groups: The groups of processes to average a loss over, once they are known.
    """

    def __init__(self, routes: Routes, model: Model, *, partial: bool) -> None:
        self.routes, self.model, self.partial = routes, model, partial
        self.shelf, self.members, self.weights = Shelf(), Members(), Weights(model)
        self.first_rates: list[object] = []
        self.scales = Scales()
        self.started = False
        self.checked: CheckedGroups | None = None
        self.announced: CheckedGroups | None = None
        self.assembled: Assembled | None = None
        self.state: AnyState | None = None
        self.params: dict[str, torch.Tensor] = {}
        self.idle: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, Buffer] = {}
        self.buffer_entries: dict[str, Entry] = {}
        self.probes: Probes[Any] | None = None
        self.loss_groups: list[Any] | None = None
        self.engine = Engine(routes.optimizer)
        self._replicas: Replicas | None = None
        self.backward: Any = None
        self._listing: Listing | None = None  # Unless some leaves are found anew for each step.
        self._opaque: list[str] = []
        self._kinds: list[object] = []
        self._irregular = False  # Whether any gradient has been sparse or opaque.
        self._parallel: weakref.ref[nn.Module] | None = None

    def is_named(self, groups: Sequence[Group]) -> bool:
        """Tell whether the parameters' names are known."""
        return not self.partial and all(NAMES in group for group in groups)

    def check(self, groups: Sequence[Group], routes: Routes | None = None) -> CheckedGroups:
        """Check some groups in full."""
        routes, named = routes or self.routes, self.is_named(groups)
        if not named and (pattern := routes.name_pattern):
            cure = "pass the model or its named_parameters(), or leave out the patterns"
            if self.partial:
                cure = "ZeroRedundancyOptimizer drops them, so use parameter groups instead"
            raise TreeError(f"{pattern} goes by name, but the parameters have no names; {cure}")
        checked = CheckedGroups(
            routes, groups, self.model.buffers, self.first_rates, self.scales, named=named
        )
        sharding.refuse_unseen_parts(checked, partial=self.partial)
        return checked

    def prepare(self, groups: Sequence[Group]) -> None:
        """Bring the state up to date for a step with the gradients that there are now."""
        weights = self.weights
        watches = weights.remembers or weights.evaluating or weights.memos
        loaded = weights.before_step() if watches else None
        if not (self.started and self._is_current(groups)):
            self.rebuild(groups, stepping=True)
        for param in self.idle.values():
            if param.grad is not None:
                self.welcome(groups, [n for n, p in self.idle.items() if p.grad is not None])
                break
        if self._parallel:
            sharding.refuse_unsynced(self._parallel())
        if (team := self._replicas.team() if self._replicas else None) is not self.engine.team:
            self.engine.share_with(team)
        if watches and weights.memos:
            self._start_again(groups, loaded or set())

    def step(self, groups: Sequence[Group], weight: float | None, inputs: Inputs = None) -> None:
        """Apply the parameters' gradients."""
        if self.backward and self.backward.has_stepped(weight):
            return
        self.prepare(groups)
        if not self.params:
            return
        try:
            self._run(weight, inputs)
            return
        except TreeError:
            pass  # The model may have moved, or a gradient may be sparse. If not, it recurs.
        self.rebuild(groups, stepping=True)
        self._run(weight, inputs)

    def leaves(self) -> dict[str, torch.Tensor]:
        """Return the tree that the state is for."""
        if not (self.buffers or self._opaque):
            return self.params
        return (
            self.params
            | {name: subclasses.plain(self.params[name]) for name in self._opaque}
            | {name: buffer.tensor() for name, buffer in self.buffers.items()}
        )

    def _run(self, weight: float | None, inputs: Inputs) -> None:
        params, sentry = self.params, self.weights.sentry
        grads: object
        if self._listing and not (inputs or self._irregular):
            grads = listed = Listed(self._listing, [param.grad for param in self._listing.params])
            wrote_all = len(listed.present) == len(params)
        else:
            found = map(_GRAD, params.values())
            tree = dict(zip(params, map(readable, found) if self._irregular else found))  # noqa: B905
            grads, params, wrote_all = Grad(tree | dict.fromkeys(self.buffers)), self.leaves(), True
        numbers: Any = weight
        if inputs:
            grads, numbers = self.engine.stack.bundled(grads, weight, inputs(params))
        if sentry:
            sentry.before_step()
        try:
            if self._opaque:
                self._run_on_copies(grads, params, numbers)
            else:
                self.engine.run(_INPLACE, grads, self.state, params, numbers)
        except RuleError as error:
            if not self.checked or not (labels := self.checked.stack.differences()):
                raise
            raise HyperparameterError(
                f"the groups differ in {', '.join(labels)}; give them one value for any of these "
                f"that serves the whole step ({error})"
            ) from error
        if sentry:
            sentry.after_step(wrote_all=wrote_all)

    def _run_on_copies(self, grads: object, leaves: dict[str, torch.Tensor], weight: Any) -> None:
        with interrupts.deferred():
            self.engine.run(_INPLACE, grads, self.state, leaves, weight)
            for name in self._opaque:  # Writing the same values back could round them anew.
                if not torch.equal(leaves[name], subclasses.plain(self.params[name])):
                    subclasses.write([(self.params[name], leaves[name])])

    def welcome(self, groups: Sequence[Group], names: Sequence[str]) -> None:
        """Give entries to parameters that have their first gradient."""
        assembled = self.assembled
        if assembled is None or not all(name in self.params for name in names):
            self.members.note_late([self.idle[name] for name in names])
            self.rebuild(groups, stepping=True)
            return
        with interrupts.deferred():
            self.shelf.welcome({name: self.idle.pop(name) for name in names}, assembled)

    def _start_again(self, groups: Sequence[Group], loaded: set[torch.Tensor]) -> None:
        """Have the state forget what it remembers of weights that have been replaced."""
        self.refresh(groups)
        names = [name for name, param in self.params.items() if param in loaded]
        pairs = []
        if names and self.checked and self.state:
            stack: Any = self.checked.stack.optimizer
            with inference_mode(enabled=False), torch.no_grad():
                fresh = restart(stack, self.state, self.leaves(), [*names, *self.buffers])
            arrays = [trees.flatten(each, "state").leaves for each in (self.state, fresh)]
            pairs = [pair for pair in zip(*arrays, strict=True) if pair[0] is not pair[1]]
        with interrupts.deferred():
            for old, new in pairs:
                shared_tensor(old).copy_(shared_tensor(new))
            self.weights.forget()

    def show_point(self, groups: Sequence[Group]) -> None:
        """Put the point to evaluate in the parameters that have been trained, and the buffers."""
        if self.partial:
            raise TreeError(
                "under ZeroRedundancyOptimizer each rank has the evaluation point of only some "
                "parameters; shard with fully_shard instead"
            )
        if self.started or self.shelf.entries:
            self.refresh(groups)
        trained = {n: p for n, p in self.params.items() if self.started and n not in self.idle}
        self.weights.show(trained, self._point)

    def _point(self) -> dict[str, torch.Tensor]:
        point = self.engine.run(Mode.EVAL, None, self.state, self.leaves(), None)[0]
        names = self.checked.buffers if self.checked else {}
        return {names.get(name, name): value for name, value in point.items()}

    def subject(self, groups: Sequence[Group]) -> Subject:
        """Return the stack with the groups' values, and the leaves that it trains or averages."""
        checked = self.check(groups)
        entries = {n: self.shelf.entries.get(param, {}) for n, param in checked.params.items()}
        entries = {name: entry for name, entry in entries.items() if is_started(entry, name)}
        params, _ = self.members.choose(checked, set(entries), started=False)
        leaves = {name: subclasses.plain(param) for name, param in params.items()}
        for leaf, name in self.members.buffers(checked, self.model.buffers).items():
            leaves[leaf] = self.model.buffers[name].tensor()
        stack = checked.stack
        inventory = with_roles(survey(leaves), stack.optimizer, entries, self.model.roles)
        return Subject(stack, inventory, stack.of_leaf)

    def scheduled(self, setting: Setting) -> float:
        """Return the value that a schedule has for the next update."""
        states = list(state_layers(self.state)) if self.state and self.started else []
        return float(setting.value(states[setting.layer].step if states else 0))

    def refresh(self, groups: Sequence[Group], *, moving: bool = True) -> None:
        """Bring the state and the entries up to date, without a step.

        Unless it is `moving`, the state may stay on a device or in a dtype that the model has left.
        """
        self.shelf.mend()
        is_current = self.started and self._is_current(groups)
        if not is_current or ((moving or self.buffers) and self._kinds != self._kinds_now()):
            self.rebuild(groups, stepping=False)

    def invalidate(self) -> None:
        """Have the next call check everything."""
        self.checked = None

    def _kinds_now(self) -> list[object]:
        buffers = [each.tensor() for each in self.buffers.values()]
        described = [each if each is None else (each.shape, _KIND(each)) for each in buffers]
        return [*map(_KIND, self.params.values()), *described]

    def _is_current(self, groups: Sequence[Group]) -> bool:
        checked, self.checked, shelf = self.checked, None, self.shelf  # In case of an interrupt.
        if checked is None or not checked.follow(groups):
            return False
        if (shelf.exposed or shelf.lent) and shelf.was_edited(checked.params.values()):
            return False
        self.checked = checked
        return True

    def rebuild(self, groups: Sequence[Group], *, stepping: bool) -> None:
        """Check everything, and assemble the state again."""
        capture.refuse_new_state()
        self.checked = None
        self.shelf.mend()
        checked = self.check(groups)
        kept = self.shelf.entries
        entries = {n: kept.get(param, {}) for n, param in checked.params.items()} if kept else {}
        if not any(is_started(entry, name) for name, entry in entries.items()):
            with interrupts.deferred():
                self._forget(checked)  # Its memory is needed for the new state.
                self.buffer_entries = {}
        self.adopt(checked, entries, self.buffer_entries, stepping=stepping)

    def _forget(self, checked: CheckedGroups) -> None:
        self.shelf.forget(checked.params.values())
        self.assembled = self.state = self.checked = self._listing = None
        self.params, self.buffers, self.started = {}, {}, False
        self.idle = dict(checked.params)

    def adopt(
        self,
        checked: CheckedGroups,
        given: Mapping[str, Entry],
        buffer_entries: Mapping[str, Entry],
        *,
        stepping: bool = False,
        loading: bool = False,
        drop: bool = False,
    ) -> None:
        """Make the state from entries, by name. If they do not fit, raise and change nothing."""
        lazy = {name for name, param in checked.params.items() if is_lazy(param)}
        entries = {n: e for n, e in given.items() if is_started(e, n) and n not in lazy}
        started = stepping or bool(entries)
        trained = {name for name, entry in entries.items() if not is_waiting(entry)}
        for name, param in checked.params.items() if stepping else ():
            averaged = param.requires_grad and checked.routes[name].averages
            if name not in lazy and (averaged or param.grad is not None):
                trained.add(name)
        params, spare = self.members.choose(checked, trained | entries.keys(), started=started)
        followed = self.members.buffers(checked, self.model.buffers) if params else {}
        buffers = {leaf: self.model.buffers[name] for leaf, name in followed.items()}
        shown = {} if loading else self.shelf.shown
        ours = {name: shown[param] for name, param in params.items() if shown and param in shown}
        for leaf, name in followed.items():
            if is_started(entry := buffer_entries.get(name, {}), name):
                entries[leaf] = entry
        leaves = {name: subclasses.plain(param) for name, param in params.items()}
        leaves |= {name: buffer.tensor() for name, buffer in buffers.items()}
        new = None
        if params and (started or not loading):
            with inference_mode(enabled=False), torch.no_grad():
                new = assemble(
                    checked,
                    leaves,
                    entries,
                    ours=ours,
                    roles=self.model.roles,
                    before=self.assembled,
                    copy=loading,
                    drop=drop,
                )
            checked.refuse_ignored_by_leaves(new.places)
        parallel = self._parallel
        if started and not (parallel and parallel()):
            parallel = sharding.accumulating_parallel(checked)
        self.weights.follow(params.values() if new else (), remembers=bool(new and new.remembers))
        foreign = {} if loading else {name: foreign_part(entry) for name, entry in given.items()}
        # The entries of a lazy module wait for it to get its shapes.
        unshaped = {
            name: copy.deepcopy(entry)
            for name, entry in buffer_entries.items()
            if name in self.model.buffers and is_lazy(self.model.buffers[name].tensor())
        }
        with interrupts.deferred(), inference_mode(enabled=False):
            if loading:
                self.shelf.clear()
            self._forget(checked)
            self.buffer_entries = unshaped
            for name in lazy.intersection(given) if loading else ():
                self.shelf.entries[checked.params[name]] = copy.deepcopy(given[name])
            if new:
                self.idle = {n: param for n, param in checked.params.items() if n not in trained}
                stock = Stock(new, params, self.idle, spare, started, foreign)
                if foreign or buffers or self.shelf.exposed:
                    self.shelf.unpack(stock, ours)
                else:
                    self.shelf.deliver(stock)
                for leaf, name in followed.items():
                    status = RUNNING if started else PREVIEW
                    self.buffer_entries[name] = headed(new.entries[leaf], status)
                self._install(checked, new, params, buffers)
                self._opaque = [name for name in params if leaves[name] is not params[name]]
                self._irregular |= bool(self._opaque)
                self._parallel, self.started = parallel, started
            self.shelf.prune()
            self.shelf.settle()

    def _install(
        self,
        checked: CheckedGroups,
        new: Assembled,
        params: dict[str, torch.Tensor],
        buffers: dict[str, Buffer],
    ) -> None:
        self.engine.restack(checked.stack)
        self.loss_groups = None
        is_whole = self.model.module is not None and not self.partial
        self._replicas = replicas_of(set(params.values())) if is_whole else None
        grads = map(_GRAD, params.values())
        self._irregular |= any(g is not None and g.layout is not torch.strided for g in grads)
        self.assembled, self.state, self.params, self.buffers = new, new.state, params, buffers
        self._listing = None if buffers else new.listing(params)
        self._kinds, self.checked = self._kinds_now(), checked
