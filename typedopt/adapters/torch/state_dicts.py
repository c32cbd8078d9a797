"""Write a state dict, and read one."""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from typedopt.adapters.torch import conversion, migration, notes, scales
from typedopt.adapters.torch.driver import Driver
from typedopt.adapters.torch.entries import (
    MAPPINGS,
    NOTE,
    Entry,
    foreign_part,
    is_foreign,
    layer_kinds,
)
from typedopt.adapters.torch.groups import PARAMS, CheckedGroups
from typedopt.adapters.torch.matching import match
from typedopt.adapters.torch.routes import Group, Routes
from typedopt.api.optimizer import Optimizer
from typedopt.backends import interrupts
from typedopt.checkpoint.progress import progress_of, with_progress
from typedopt.spec.layers import layers

_PROGRESS = "schedule_progress"


def layer_keys(stack: Optimizer) -> list[str]:
    """Name a stack's layers by their numbers and classes."""
    return [f"{number}.{type(layer).__name__}" for number, layer in enumerate(layers(stack))]


def numbered(groups: Sequence[Group]) -> list[Group]:
    """Copy some groups, with numbers in place of their parameters."""
    numbers = itertools.count()
    return [
        group | scales.plain(group) | {PARAMS: [*itertools.islice(numbers, len(group[PARAMS]))]}
        for group in groups
    ]


def saved(driver: Driver, groups: Sequence[Group]) -> dict[str, Any]:
    """Return an optimizer's state dict."""
    driver.refresh(groups, moving=False)
    entries, noted = driver.shelf.entries, notes.annotated(driver)
    params = itertools.chain.from_iterable(group[PARAMS] for group in groups)
    listed = map((entries | noted).get, params) if noted else driver.shelf.in_order(params)
    state: dict[object, object] = {n: entry.copy() for n, entry in enumerate(listed) if entry}
    if driver.shelf.exposed:
        state |= {key: each for key, each in entries.items() if not isinstance(key, torch.Tensor)}
    driver.shelf.lent = True
    copies = numbered(groups)
    if driver.routes.scheduled:
        stack = driver.routes.optimizer
        progress = json.dumps(progress_of(stack, layer_keys(stack)))
        for group in copies:
            group[_PROGRESS] = progress
    return {"state": state, "param_groups": copies}


def load(
    driver: Driver,
    current: Sequence[Group],
    state_dict: Mapping[str, Any],
    install: Callable[[Routes, list[Group], CheckedGroups], None],
    *,
    drop: bool,
) -> None:
    """Load a state dict, and have its groups installed. If it does not fit, change nothing."""
    weights = driver.weights
    groups, listed = match(state_dict, current, named=driver.is_named(current))
    # Most entries have the same keys, so questions about keys are asked of these.
    shapes = {tuple(entry) for entry in listed if isinstance(entry, MAPPINGS)}
    found = set[str]().union(*shapes)
    if conversion.is_torchs(groups, found):
        groups, listed = conversion.translated(driver.routes, groups, listed)
        shapes = set(map(tuple, listed))
    listed = list(map(migration.as_stored, listed))
    progress = [json.loads(group.pop(_PROGRESS, "{}")) for group in groups][0]  # noqa: RUF015
    routes = _resumed(driver.routes, progress)
    _keep_new_decay(driver, current, groups, shapes)
    driver.scales.notice(current)  # Its scheduler may have been made, but not have run yet.
    checked = driver.check(groups, routes)
    entries = dict(zip(checked.params, listed, strict=True))
    has_notes = any(str(key).startswith(NOTE) for key in found)
    read = notes.read(driver, checked, entries if has_notes else {}, drop=drop)
    keys = {key for group in state_dict["param_groups"] for key in group[PARAMS]}
    others = {k: v for k, v in state_dict["state"].items() if k not in keys and type(k) is not int}
    others, evaluating = copy.deepcopy(others), weights.evaluating
    with interrupts.deferred():
        driver.adopt(checked, entries, read.buffer_entries, loading=True, drop=drop)
        if not has_notes and (weights.remembers or any(map(is_lazy, checked.params.values()))):
            read = notes.read(driver, checked, entries, drop=drop)
        for name, entry in entries.items() if any(map(is_foreign, found)) else ():
            if foreign := foreign_part(entry):
                param = checked.params[name]
                driver.shelf.entries[param] |= _moved_beside(foreign, param)
        for key, value in others.items():
            driver.shelf.entries[key] = value
        install(routes, groups, checked)
        if evaluating:
            weights.restore(evaluating=True)
        weights.adopt(read.memos, read.kept_buffers)
    if evaluating and routes.has_point:
        driver.show_point(current)
    elif weights.memos:
        weights.restore(evaluating=evaluating)


def _moved_beside(foreign: Entry, param: torch.Tensor) -> Entry:
    return {
        key: value.to(param.device, copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        for key, value in foreign.items()
    }


def _resumed(routes: Routes, progress: dict[str, Any]) -> Routes:
    """Give schedules their progress, also in layers whose numbers new wrappers have changed."""
    if not routes.scheduled:
        return routes
    keys, moved = layer_keys(routes.optimizer), {}
    for key, value in progress.items():
        layer, _, rest = key.partition("/")
        alike = [each for each in keys if each.partition(".")[2] == layer.partition(".")[2]]
        moved[f"{alike[0]}/{rest}" if len(alike) == 1 else key] = value
    return Routes(with_progress(routes.optimizer, keys, moved))


def _keep_new_decay(
    driver: Driver, current: Sequence[Group], groups: list[Group], shapes: set[tuple[str, ...]]
) -> None:
    """Keep a saved `weight_decay`, which was another layer's, from overriding a new wrapper's."""
    had = {kind for keys in shapes for kind in layer_kinds(keys)}
    owners = {
        driver.routes.settings[index].field.label.partition(".")[0]
        for route in driver.routes.all.values()
        for index in route.tunable.get("weight_decay", ())
    }
    if had and owners and had.isdisjoint(owners):
        for group, mine in zip(groups, current, strict=True):
            if not group.get("weight_decay") and "weight_decay" in mine:
                group["weight_decay"] = mine["weight_decay"]
