"""Generate straight-line Python that takes trees of one structure apart and rebuilds them.

It is several times faster than a general walk, which matters for a step of microseconds. Keys,
field names and classes reach it as objects, never as text.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, cast

import attrs

from typedopt.trees import walking
from typedopt.trees.walking import Branch

UNSEEN = "None"
_FEW = 8


def _nones(branch: Branch | None, tree: object) -> int:
    """Count a tree's leaves if all of them are None, and otherwise return 0."""
    if branch is None:
        return tree is None
    counts = list(map(_nones, branch.children, walking.getter(branch.kind, branch.keys)(tree)))
    return sum(counts) if all(counts) else 0


def _setters(record: object, keys: tuple[Hashable, ...]) -> list[object] | None:
    """Return what sets each field of a record, if it has nothing but a slot for each."""
    kind = type(record)
    if type(keys) is not tuple:  # JAX may keep some of its fields static.
        return None
    slots = [getattr(kind, str(key), None) for key in keys] if attrs.has(kind) else []
    if hasattr(record, "__dict__") or not all(map(inspect.ismemberdescriptor, slots)):
        return None
    return [cast("Any", each).__set__ for each in slots]


class Script:
    """The body of a function that returns None as soon as it meets something unexpected."""

    def __init__(self, *arguments: str) -> None:
        self._header = f"def step({', '.join(arguments)}):"
        self._checks: list[str] = []
        self._body: list[str] = []
        self._constants: dict[int, tuple[str, object]] = {}
        self._getters: dict[object, object] = {}
        self._variables = 0
        self._rows: dict[str, int] = {}  # Their lengths.
        # The variable of each child, or for one that is passed over the number of its leaves.
        self._children: dict[str, list[str | int]] = {}

    def constant(self, value: object) -> str:
        """Name an object."""
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def variables(self, count: int) -> list[str]:
        """Make up some names."""
        self._variables += count
        return [f"v{number}" for number in range(self._variables - count, self._variables)]

    def row(self, name: str, count: int) -> list[str]:
        """Name the items of a sequence."""
        self._rows[name] = count
        return [f"{name}[{number}]" for number in range(count)]

    def listed(self, expressions: Iterable[str]) -> str:
        """Write out the items of a tuple or a list, with neighbours in a row as one slice."""

        def run_of(item: tuple[int, str]) -> tuple[str, int]:
            row, _, number = item[1].partition("[")
            return (row, int(number[:-1]) - item[0]) if row in self._rows else ("", item[0])

        text: list[str] = []
        for (row, shift), run in itertools.groupby(enumerate(expressions), run_of):
            at, items = zip(*run, strict=True)
            if len(items) <= _FEW:
                text += items
            elif len(items) == self._rows[row]:
                text.append(f"*{row}")
            else:
                text.append(f"*{row}[{at[0] + shift}:{at[-1] + shift + 1}]")
        return "".join(f"{item}, " for item in text)

    def check(self, statement: str) -> None:
        """Add a statement among the checks."""
        self._checks.append(statement)

    def require(self, test: str) -> None:
        """Give up unless a test passes."""
        self._checks.append(f"if not ({test}): return None")

    def require_type(self, name: str, kind: type) -> None:
        """Give up unless a variable is of exactly this type."""
        self.require(f"type({name}) is {self.constant(kind)}")

    def run(self, statement: str) -> None:
        """Add a statement after all the checks."""
        self._body.append(statement)

    def unpack(
        self,
        name: str,
        structure: Branch | None,
        tree: object,
        *,
        optional: bool = False,
        hollow: bool = False,
    ) -> list[str]:
        """Check the tree in a variable, which is like `tree`, and name its leaves.

        Args:
            name: The variable.
            structure: The tree's structure.
            tree: A tree of that structure.
            optional: Whether None may stand for any branch.
            hollow: Whether to pass over the children of a dict or a list that hold only None, if
                there are many, as in each group's slots. Their leaves are named `UNSEEN`.
        """
        if structure is None:
            return [name]
        kind, keys, children = structure
        values: Sequence[object] = [None] * len(keys)
        if tree is not None:
            kind = type(tree)
            values = walking.getter(kind, keys)(tree)
        unseen = list(map(_nones, children, values)) if hollow and kind in (dict, list) else []
        if sum(map(bool, unseen)) <= _FEW:
            unseen = [0] * len(keys)
        seen = tuple(key for key, count in zip(keys, unseen, strict=True) if not count)
        # A frame with thousands of variables has its memory mapped anew for each call.
        row = self.variables(1)[0] if len(seen) > _FEW and not any(children) else None
        variables = self.row(row, len(seen)) if row else self.variables(len(seen))
        # A list's own getter gives all of its items.
        fetched = (dict, seen) if any(unseen) else (kind, keys)
        get = self.constant(self._getters.setdefault(fetched, walking.getter(*fetched)))
        fits = f"type({name}) is {self.constant(kind)}{self._keys_test(name, kind, keys)}"
        self.check(f"if {fits}: {row or f'[{self.listed(variables)}]'} = {get}({name})")
        if optional:  # One plan serves whichever branches a call leaves out.
            nones = [row, self.constant((None,) * len(seen))] if row else [*variables, "None"]
            self.check(f"elif {name} is None: {' = '.join(nones)}")
        self.check("else: return None")
        names = iter(variables)
        self._children[name] = [count or next(names) for count in unseen]
        leaves: list[str] = []
        for each, below, value in zip(self._children[name], children, values, strict=True):
            if isinstance(each, int):
                leaves += [UNSEEN] * each
            else:
                leaves += self.unpack(each, below, value, optional=optional, hollow=hollow)
        return leaves

    def _keys_test(self, name: str, kind: type, keys: tuple[object, ...]) -> str:
        if walking.is_record(kind):
            return ""
        if kind is not dict and issubclass(kind, dict):  # Looking up might insert a default.
            return f" and {name}.keys() == {self.constant(frozenset(keys))}"
        return f" and len({name}) == {len(keys)}"

    def pack(self, name: str, structure: Branch | None, tree: object, leaves: Iterable[str]) -> str:
        """Rebuild a tree that was unpacked from a variable, given an expression for each leaf."""
        return self._pack(name, structure, tree, iter(leaves))

    def _pack(self, name: str, branch: Branch | None, tree: object, leaves: Iterator[str]) -> str:
        if branch is None:
            return next(leaves)
        values = walking.getter(branch.kind, branch.keys)(tree)
        keys, items = [], []
        for key, each, below, value in zip(
            branch.keys, self._children[name], branch.children, values, strict=True
        ):
            if isinstance(each, int):
                next(itertools.islice(leaves, each - 1, None))
            else:
                keys.append(key)
                items.append(self._pack(each, below, value, leaves))
        listed = self.listed(items)
        if type(tree) is dict:  # Starting from the old one keeps its order.
            pairs = zip(map(self.constant, keys), items, strict=True)
            expression = f"{{**{name}, {', '.join(f'{key}: {item}' for key, item in pairs)}}}"
        elif type(tree) is list and len(keys) == len(values):
            expression = f"[{listed}]"
        elif setters := _setters(tree, branch.keys):
            [new] = self.variables(1)
            self.run(f"{new} = {self.constant(object.__new__)}({self.constant(type(tree))})")
            for setter, item in zip(setters, items, strict=True):
                self.run(f"{self.constant(setter)}({new}, {item})")
            return new
        else:
            rebuild = self.constant(walking.rebuild)
            named = branch.keys if len(keys) == len(values) else tuple(keys)
            expression = f"{rebuild}({name}, {self.constant(named)}, ({listed}))"
        [new] = self.variables(1)
        self.run(f"{new} = {expression}")
        return new

    def compiled(self) -> Callable[..., Any]:
        """Return the function."""
        lines = [self._header, " try:", *(f"  {line}" for line in self._checks or ["pass"])]
        lines += [" except (KeyError, AttributeError): return None"]
        lines += [f" {line}" for line in self._body]
        namespace: dict[str, Any] = dict(self._constants.values())
        exec(compile("\n".join(lines), "<typedopt plan>", "exec"), namespace)  # noqa: S102
        step: Callable[..., Any] = namespace.pop("step")  # There it would be in a cycle.
        return step
