"""Plans for arithmetic that is done again and again on like trees of NumPy arrays.

A plan gives the very bits and strides that the general walk does, so nothing shows when it takes
over.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from typedopt import trees
from typedopt.arrays import NUMPY, Array, Layout
from typedopt.backends.cpu import formulas
from typedopt.backends.cpu.formulas import Formula
from typedopt.trees.access import Script

type Call = Callable[[Array, Any, Any], Any]  # Of a number and two trees.

# About the seconds that it takes to write a plan, and those for each leaf.
_PRICE, _LEAF_PRICE = 1e-3, 1e-4
_MOST_PLANS = 4


class Shortcut:
    """One operation on a number and two trees, or on the first alone if its formula takes one.

    A plan is written once the general walk has taken as long as that will, so trees that keep
    changing cost at most twice the walk.

    Args:
        formula: What it does to each element.
        walk: Does it for any trees, or raises.
        of_sum: Gives the result from the sum over all elements. Without it, that is a tree.
    """

    def __init__(
        self, formula: Formula, walk: Call, of_sum: Callable[[float], float] | None = None
    ) -> None:
        self._formula, self._walk, self._of_sum = formula, walk, of_sum
        self._spent, self._due = 0.0, _PRICE
        self._plans: tuple[Call, ...] = ()

    def run(self, number: Array, left: object, right: object) -> Any:
        """Return the result."""
        if type(number) is not float:  # It is traced.
            return self._walk(number, left, right)
        for plan in self._plans:
            if (result := plan(number, left, right)) is not None:
                return result
        start = time.perf_counter()
        result = self._walk(number, left, right)
        self._spent += time.perf_counter() - start
        if self._spent >= self._due:
            self._consider((left, right)[: self._formula.__code__.co_argcount - 1], result)
        return result

    def _consider(self, operands: Sequence[object], result: object) -> None:
        flats = list(map(trees.flatten, operands if self._of_sum else [result, *operands]))
        self._due = _PRICE + _LEAF_PRICE * len(flats[0].leaves)
        if self._spent >= self._due:
            self._spent, self._due = 0.0, _PRICE
            if leaves := _plain_leaves(flats):
                plan = self._written(operands, flats[0].structure, leaves)
                self._plans = (plan, *self._plans[: _MOST_PLANS - 1])

    def _written(
        self,
        operands: Sequence[object],
        structure: trees.Branch | None,
        leaves: dict[int, list[Layout]],
    ) -> Call:
        """Generate a plan. It keeps none of the arrays."""
        script, roots = Script("number", "left", "right"), ("left", "right")[: len(operands)]
        unpacked = [script.unpack(r, structure, t) for r, t in zip(roots, operands, strict=True)]
        names = list(zip(*unpacked, strict=True))
        for leaf in set(range(len(names))) - leaves.keys():
            script.require(" is ".join([*names[leaf], "None"]))
        results = dict(zip(leaves, script.variables(len(leaves)), strict=True))
        if self._of_sum or not _suits_numpy([layouts[0] for layouts in leaves.values()]):
            build = formulas.summing if self._of_sum else formulas.mapping
            sweep = script.constant(build(self._formula, list(leaves.values())))
            arrays = "".join(f"{name}, " for leaf in leaves for name in names[leaf])
            script.run(f"if (new := {sweep}(number, ({arrays}))) is None: return None")
            if self._of_sum:
                script.run(f"return {script.constant(self._of_sum)}(sum(new))")
                return script.compiled()
            script.run(f"[{', '.join(results.values())}] = new")
        else:
            for leaf, layouts in leaves.items():
                shape, dtype = map(script.constant, (layouts[0].shape, np.dtype(layouts[0].dtype)))
                for name in names[leaf]:
                    script.require_type(name, np.ndarray)
                    script.require(f"{name}.shape == {shape} and {name}.dtype is {dtype}")
                formula = script.constant(self._formula)
                script.run(f"{results[leaf]} = {formula}(number, {', '.join(names[leaf])})")
        new = [results.get(leaf, "None") for leaf in range(len(names))]
        script.run(f"return {script.pack(roots[0], structure, operands[0], new)}")
        return script.compiled()


def _suits_numpy(leaves: Sequence[Layout]) -> bool:
    """Tell whether NumPy is done before a kernel starts, and turns no array into a number."""
    is_small = len(leaves) <= 6 and sum(each.size for each in leaves) <= 2**15
    return is_small and all(each.shape for each in leaves)


def _plain_leaves(flats: Sequence[trees.Flat]) -> dict[int, list[Layout]] | None:
    """Describe each leaf in all trees, if every leaf is plain, or else None in every tree."""
    if any(each.structure != flats[0].structure for each in flats):
        return None
    leaves = {}
    for leaf, arrays in enumerate(zip(*(each.leaves for each in flats), strict=True)):
        if any(each is not None for each in arrays):
            if not formulas.are_plain(*arrays):
                return None
            leaves[leaf] = list(map(NUMPY.describe, arrays))
    return leaves
