"""The entries that `optimizer.state` shows, and whether anyone has changed them."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from typedopt.adapters.torch.entries import (
    NOTE,
    PREVIEW,
    RUNNING,
    STARTED,
    WAITING,
    Assembled,
    Entry,
    foreign_part,
    headed,
    is_foreign,
)
from typedopt.adapters.torch.private import address_of
from typedopt.arrays.torch import inference_mode
from typedopt.backends import interrupts
from typedopt.graph.node import Scope


@functools.lru_cache(maxsize=256)
def _own_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if not (is_foreign(key) or NOTE in key)]


def _is_as_shown(entry: object, shown: Entry) -> bool:
    if not isinstance(entry, dict):
        return not shown
    keys = _own_keys(tuple(entry))
    return keys == [*shown] and all(map(operator.is_, map(entry.get, keys), shown.values()))


def _are_same(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Stock(NamedTuple):
    """A new state, and what its entries are to show.

    Attributes:
        assembled: The state.
        params: The parameters that are leaves of it, by name.
        idle: The names of those that have had no gradient. The owner takes names out.
        spare: The names of those that show no entry while they are idle.
        started: Whether the state is that of a run.
        foreign: What others have kept in the entries.
    """

    assembled: Assembled
    params: Mapping[str, torch.Tensor]
    idle: Container[str]
    spare: Container[str]
    started: bool
    foreign: Mapping[str, Entry]


class Shelf:
    """Entries that users may edit as they would torch's.

    A slot is the state's own tensor, so the step sees whatever is done to it. A count or a shared
    scalar is a view of the state's vector, and it is watched for being given other storage.
    Making those views takes as long as making the state, so it waits for someone to look.

    Attributes:
        exposed: Whether anyone has had `entries`, and so could edit them at any time.
        lent: Whether their tensors have been in a state dict since the last look.
    """

    def __init__(self) -> None:
        self._entries = collections.defaultdict[Any, Entry](dict)
        self._shown: dict[torch.Tensor, Entry] = {}
        self._due: Stock | None = None
        self.exposed = self.lent = False
        self._contents: list[object] = []
        self._views: list[torch.Tensor] = []
        self._homes: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._ordered: list[Entry | None] = []

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        """The entries by parameter. One that leaves the groups keeps its own."""
        if self._due:
            self.unpack(self._due, {})
        return self._entries

    @property
    def shown(self) -> dict[torch.Tensor, Entry]:
        """What was last put in each entry."""
        if self._due:
            self.unpack(self._due, {})
        return self._shown

    def in_order(self, params: Iterable[torch.Tensor]) -> list[Entry | None]:
        """List the entries of the groups' parameters. Hashing those takes as long as a copy."""
        if self.exposed or not self._ordered:
            self._ordered = list(map(self.entries.get, params))
        return self._ordered

    def deliver(self, stock: Stock) -> None:
        """Take a new state, to be shown when someone looks."""
        self._due = stock

    def unpack(self, stock: Stock, old: dict[str, Entry]) -> None:
        """Show a new state, in the views that the leaves' old entries had."""
        new, unstarted = stock.assembled, WAITING if stock.started else PREVIEW
        with interrupts.deferred(), inference_mode(enabled=False):
            self._take_views(new, old)
            for name, param in stock.params.items():
                if not (name in stock.idle and name in stock.spare):
                    entry = headed(new.entries[name], unstarted if name in stock.idle else RUNNING)
                    self._show(param, entry, stock.foreign.get(name, {}))
            self._due = None

    def welcome(self, params: Mapping[str, torch.Tensor], assembled: Assembled) -> None:
        """Show the entries of some parameters that have had their first gradient."""
        if self._due:
            return
        for name, param in params.items():
            foreign = foreign_part(self._entries[param])
            self._show(param, headed(assembled.entries[name], RUNNING), foreign)
        self.settle()

    def clear(self) -> None:
        """Remove every entry."""
        self._due = None
        self._entries.clear()

    def _contents_now(self) -> list[object]:
        dicts = [*filter(None, map(self.entries.get, self._shown))]
        values = itertools.chain.from_iterable(map(dict.values, dicts))
        return [*self._entries, *self._entries.values(), *values]

    def was_edited(self, params: Iterable[torch.Tensor]) -> bool:
        """Tell whether the entries of some parameters differ from the state."""
        self.lent = False
        if list(map(address_of, self._views)) != self._addresses:
            self._addresses = []  # Their values are the true ones, until there is a new state.
            return True
        if not self.exposed or _are_same(contents := self._contents_now(), self._contents):
            return False
        if not all(_is_as_shown(self._entries.get(p), self._shown.get(p, {})) for p in params):
            return True
        self._contents = contents
        return False

    def mend(self) -> None:
        """Point back the views that were moved through an old state dict, and so are behind."""
        if self._addresses and not (self.exposed or self.lent):
            now = list(map(address_of, self._views))
            if now != self._addresses:
                for view, home in zip(self._views, self._homes, strict=True):
                    view.data = home

    def _take_views(self, new: Assembled, old: dict[str, Entry]) -> None:
        """Watch a new state's views. The objects that users may hold go on being used."""
        pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By the view's id.
        fresh: dict[int, torch.Tensor] = {}  # By the id of a home that several entries share.
        for name, places in new.places.items():
            entry, before = new.entries[name], old.get(name, {})
            for key, (slot, _) in places.items():
                if slot.scope is Scope.STEP:
                    home, view = entry[key], before.get(key)
                    if view is None or view.is_meta or home.is_meta or view.is_inference():
                        if (view := fresh.get(id(home))) is None:
                            view = fresh[id(home)] = home.detach()
                    elif id(view) not in pairs:
                        view.data = home
                    entry[key], pairs[id(view)] = view, (view, home)
        self._views = [view for view, _ in pairs.values()]
        self._homes = [home for _, home in pairs.values()]
        self._addresses = list(map(address_of, self._views))

    def _show(self, param: torch.Tensor, shown: Entry, foreign: Entry) -> None:
        """Fill a parameter's entry, in the dict that the user may be holding."""
        entry = self._entries[param]
        entry.clear()
        entry |= shown | foreign
        self._shown[param] = shown

    def settle(self) -> None:
        """Take the entries as they are now for unedited."""
        self._contents, self._ordered = self._contents_now() if self.exposed else [], []

    def forget(self, params: Iterable[torch.Tensor]) -> None:
        """Take the state out of some parameters' entries, and out of every preview."""
        present = {param for param in params if not is_lazy(param)} if self.entries else ()
        for param, entry in list(self._entries.items()):
            if isinstance(param, torch.Tensor) and (param in present or entry.get(STARTED) == 0):
                foreign = foreign_part(entry)
                entry.clear()
                entry |= foreign
        self._shown, self._contents, self._ordered = {}, [], []
        self._views, self._homes, self._addresses = [], [], []

    def prune(self) -> None:
        """Remove empty entries."""
        for param in [p for p, entry in self._entries.items() if type(entry) is dict and not entry]:
            del self._entries[param]
