"""Turn `param_groups` into a stack's run-time values, and follow their changes cheaply."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from typedopt.adapters.torch.capture import RATE, GpuRates
from typedopt.adapters.torch.model import Buffer, Model
from typedopt.adapters.torch.routes import SCALE, USE_MUON, Group, Route, Routes
from typedopt.adapters.torch.scales import Scale, Scales
from typedopt.api.searching import probed
from typedopt.errors import HyperparameterError, TreeError
from typedopt.spec.groups import GroupedStack
from typedopt.spec.hyper import Field, Interval

PARAMS, NAMES = "params", "param_names"


class ScheduledGroup(dict[str, Any]):
    """A group whose `lr` belongs to a schedule in the stack. Loggers can still read it."""

    def __init__(self, group: Group, rate: Callable[[], float]) -> None:
        super().__init__(group)
        self.rate = rate

    def __missing__(self, key: str) -> float:
        if key != "lr":
            raise KeyError(key)
        return self.rate()

    def __reduce__(self) -> tuple[type[Group], tuple[Group]]:
        return dict, (dict(self),)


def split(group: Group, routes: Routes, model: Model) -> list[tuple[Route, Group]]:
    """Return a new group, or its parts if they go to different optimizers.

    A parameter that is listed twice keeps its first name.
    """
    given = group[PARAMS]
    if isinstance(given, set):
        raise TypeError("a group's parameters need an order; pass a list, not a set")
    items = [given] if isinstance(given, torch.Tensor) else list(given)
    if NAMES in group and len(group[NAMES]) == len(items):
        items = [
            i if type(i) is tuple else (n, i) for n, i in zip(group[NAMES], items, strict=True)
        ]
    distinct: dict[int, Any] = {}
    for item in model.named(items):
        distinct.setdefault(id(item[1] if type(item) is tuple else item), item)
    found = [routes.of(i[0]) if type(i) is tuple else routes.first for i in distinct.values()]
    first = next((route for route in found if not route.frozen), routes.first)
    parts: dict[Route, list[Any]] = {first: []}
    for item, route in zip(distinct.values(), found, strict=True):
        parts.setdefault(first if route.frozen else route, []).append(item)
    if len(parts) > 1:
        return [(route, group | {PARAMS: part}) for route, part in parts.items()]
    group[PARAMS] = parts[first]  # The caller may keep the dict, and change it later.
    return [(first, group)]


class _Target(NamedTuple):
    entry: int
    allowed: Interval


class _Watch:
    """What a group held when it was last read."""

    __slots__ = ("params", "read", "row", "size", "targets")

    def __init__(self, group: Group, row: Group, targets: dict[str, list[_Target]]) -> None:
        self.size, self.params = len(group), list(group[PARAMS])
        row = {PARAMS: self.params, **row}
        self.read = operator.itemgetter(PARAMS, *row)  # With two keys it returns a tuple.
        self.row = (self.params, *row.values())
        self.targets = [None, *map(targets.get, row)]


class CheckedGroups:
    """Parameter groups, checked against a stack.

    Attributes:
        params: Every parameter by its name, or by its position if it has none.
        buffers: The names of the buffers under an average, by the names of their leaves.
        routes: The route of each leaf.
        group_routes: The route of each group.
        stack: The stack, with the groups' values.
    """

    def __init__(
        self,
        routes: Routes,
        groups: Sequence[Group],
        buffers: Mapping[str, Buffer],
        first_rates: Sequence[object],
        scales: Scales,
        *,
        named: bool,
    ) -> None:
        self.params: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, str] = {}
        self.routes: dict[str, Route] = {}
        self.group_routes: list[Route] = []
        members: dict[str, int] = {}
        rows, tables = [], []
        for number, group in enumerate(groups):
            subject = f"parameter group {number}"
            names = self._add_params(group, routes, subject, named=named)
            members |= dict.fromkeys(names, number)
            trained = {self.routes[name] for name in names if not self.routes[name].frozen}
            if len(trained) > 1:
                raise TreeError(f"{subject} spans several optimizers; use add_param_group")
            route = next(iter(trained), routes.first)
            for key, value in route.defaults.items():
                group.setdefault(key, value)
            row, table = _read(group, route, routes, subject)
            self.group_routes.append(route)
            rows.append(row)
            tables.append(table if trained else {})
        self._add_buffers(buffers, routes, members)
        self._rows, self._members, self._first_rates = rows, members, first_rates
        self._known_scales = scales
        self._scales = [row.get(SCALE, 1.0) for row in rows]
        stopped = _off_zero(tables, self.group_routes)
        self._rates = GpuRates(groups, self.group_routes, tables)
        for number in self._rates.held:
            del rows[number][RATE]  # Comparing it would wait for the GPU.
        self.stack = stack = GroupedStack(probed(routes.optimizer), tables, members, self._scales)
        for number, setting in stopped:
            stack.values[stack.entries[number][setting]] = 0
        self._rates.follow(groups, stack)
        if stack.scale_entries:
            self._scale_rates(groups)
        self._watches = []
        for group, row, route, entries in zip(
            groups, rows, self.group_routes, stack.entries, strict=True
        ):
            targets = {
                key: [_target(entries[i], stack.settings[i].field) for i in indices]
                if entries
                else []
                for key, indices in route.tunable.items()
                if key != "eps" or "adam_eps" not in route.values  # That needs a full check.
            }
            self._watches.append(_Watch(group, row, targets))
        readers = collections.Counter(e for each in stack.entries for e in each.values())
        self._shared = {entry: count for entry, count in readers.items() if count > 1}

    def _add_params(self, group: Group, routes: Routes, subject: str, *, named: bool) -> list[str]:
        params, start = group[PARAMS], len(self.params)
        names: list[str] = group[NAMES] if named else [str(start + i) for i in range(len(params))]
        if len(names) != len(params):
            raise TreeError(f"{subject} has {len(params)} params but {len(names)} {NAMES}")
        for name, param in zip(names, params, strict=True):
            if self.params.setdefault(name, param) is not param:
                raise TreeError(
                    f"two parameters are named {name!r}, and patterns and checkpoints go by name; "
                    "pass a prefix to named_parameters"
                )
            self.routes[name] = routes.of(name)
        return names

    def _add_buffers(
        self, buffers: Mapping[str, Buffer], routes: Routes, members: dict[str, int]
    ) -> None:
        """Give each buffer the group of its parameter, and its route if it has none itself."""
        if not any(route.averages for route in routes.all.values()):
            return
        owners = {param: name for name, param in self.params.items()}
        for name, buffer in buffers.items():
            owner = owners.get(buffer.owner)
            for leaf in (name, f"{name}@{owner}", f"{owner}@{name}") if owner else ():
                with contextlib.suppress(TreeError):
                    if (route := routes.of(leaf)).averages:
                        self.buffers[leaf], self.routes[leaf] = name, route
                        members[leaf] = members[owner or ""]
                    break

    def _scale_rates(self, groups: Sequence[Group]) -> None:
        """Apply `lr_scale`, unless a scheduler such as timm's has put it into `lr`.

        If it took the scales from elsewhere, two groups with different ones have rates, or changes
        of rate, in just that proportion.
        """
        seen: dict[str, float] = {}
        if is_in_rates := self._known_scales.notice(groups):
            groups = ()
        for group, first, scale in zip(groups, self._first_rates, self._scales, strict=False):
            rate, first = _scalar(group.get("lr")), _scalar(group.get("initial_lr", first))
            if isinstance(rate, float) and isinstance(first, float) and rate and first and scale:
                for key in (f"{rate / scale:.9e}", f"by {rate / first / scale:.9e}"):
                    is_in_rates |= seen.setdefault(key, scale) != scale
        self.stack.values[self.stack.scale_entries] = 1.0 if is_in_rates else self._scales

    def refuse_ignored_by_leaves(self, slots: Mapping[str, Collection[str]]) -> None:
        """Raise if a group asks for something that Muon would not do for one of its leaves."""
        for name in self.params.keys() & slots.keys():
            route, number = self.routes[name], self._members[name]
            if "adam_eps" not in route.values:
                continue
            row, takes_adam = self._rows[number], any(k.endswith("/v") for k in slots[name])
            subject = f"{name!r} takes {'AdamW' if takes_adam else 'Muon'}, but group {number} sets"
            if bool(row.get(USE_MUON, not takes_adam)) == takes_adam:
                raise HyperparameterError(
                    f"{subject} use_muon={row[USE_MUON]}; choose the leaves with Muon's adam_for"
                )
            if takes_adam and "eps" in route.tunable and row["eps"] != route.values["eps"]:
                raise HyperparameterError(f"{subject} eps, which is Muon's own; set adam_eps")

    def follow(self, groups: Sequence[Group]) -> bool:
        """Write the groups' new values to the stack. If that is not enough, return False.

        This object is then spent. A new one raises if a value is at fault.
        """
        written: list[tuple[int, float]] = []
        try:
            if self._rates.watched and not self._rates.follow(groups, self.stack):
                return False
            for group, watch in zip(groups, self._watches, strict=True):
                row, known = watch.read(group), watch.params
                if len(group) != watch.size or len(row[0]) != len(known):
                    return False
                if not all(map(operator.is_, row[0], known)):
                    return False
                if row != watch.row and not self._patch(watch, row, written):
                    return False
        except (LookupError, TypeError, ValueError, RuntimeError):
            return False
        if written and self.stack.scale_entries:
            self._scale_rates(groups)
        if written and (shared := self._shared):  # Groups that share an entry must still agree.
            votes: dict[tuple[int, float], int] = {}
            for pair in written:
                votes[pair] = votes.get(pair, 0) + 1
            return all(count == shared.get(entry, 1) for (entry, _), count in votes.items())
        return True

    def _patch(self, watch: _Watch, row: tuple[Any, ...], written: list[tuple[int, float]]) -> bool:
        values, zeros, kept = self.stack.values, self.stack.zeros, list(watch.row)
        for at, new in enumerate(row):
            old = kept[at]
            if new is old or new == old:
                continue
            targets = watch.targets[at]
            if targets is None:
                return False
            triples: Iterable[tuple[_Target, Any, Any]]
            if type(old) is tuple:
                kept[at] = new = tuple(map(_number, new))
                triples = zip(targets, new, old, strict=bool(targets))
            else:
                kept[at] = new = new if type(new) is float else _number(new)
                triples = [(targets[0], new, old)] if targets else ()
            for (entry, allowed), value, before in triples:
                if value != before:
                    if value not in allowed or entry in zeros:
                        return False
                    values[entry] = value
                    written.append((entry, value))
        watch.row = tuple(kept)
        return True


def _off_zero(tables: list[dict[int, float]], routes: list[Route]) -> list[tuple[int, int]]:
    """Move each rate of zero by the least amount, and return its group and its setting.

    A warmup starts there, and a group may be stopped for a while, so no plan may count on it.
    """
    stopped = [
        (number, setting)
        for number, (table, route) in enumerate(zip(tables, routes, strict=True))
        for setting in route.tunable.get(RATE, ())
        if table.get(setting) == 0
    ]
    for number, setting in stopped:
        tables[number][setting] = math.ulp(0)
    return stopped


def _target(entry: int, field: Field) -> _Target:
    return _Target(entry, cast("Interval", field.interval))


_ANY = Field("value", "a value", (float,), Interval())
_SCALE = Field(SCALE, SCALE, (float,), Interval(0))


def _number(value: object) -> float:
    return value if type(value) is float else _ANY.number(_scalar(value))


def _scalar(value: object) -> object:
    """Unpack a tensor of one element, which torch.optim allows for a rate."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _read(
    group: Group, route: Route, routes: Routes, subject: str
) -> tuple[Group, dict[int, float]]:
    """Validate a group. Return the keys to watch with their values, and its settings' numbers."""
    route.refuse_ignored(group, subject)
    row = {key: _scalar(value) for key, value in group.items() if route.matters(key)}
    if NAMES in group:
        row[NAMES] = list(group[NAMES])
    if SCALE in row:
        row[SCALE] = _SCALE.number(row[SCALE], f" in {subject}")
        if isinstance(group[SCALE], float) and type(group[SCALE]) is not Scale:
            group[SCALE] = Scale(group[SCALE])
    table: dict[int, float] = {}
    for key, indices in route.tunable.items():
        if key not in group:
            table |= {i: routes.settings[i].value for i in indices}
            continue
        given = group[key] if len(indices) > 1 else [group[key]]
        if not isinstance(given, Sequence) or len(given) != len(indices):
            raise HyperparameterError(f"{key} must be a pair, but is {given!r} in {subject}")
        for index, value in zip(indices, given, strict=True):
            table[index] = routes.settings[index].field.number(_scalar(value), f" in {subject}")
        numbers = tuple(table[index] for index in indices)
        row[key] = numbers if len(indices) > 1 else numbers[0]
        if key == "betas" and not isinstance(group[key], list | tuple):
            group[key] = numbers  # OmegaConf's list would not pass `torch.load`.
    return row, table
