"""Arithmetic between trees, beside that of `Grad` itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar, cast

import numpy as np

from typedopt import trees
from typedopt.arrays import NUMPY, Array, library_of
from typedopt.arrays.symbolic import is_symbolic
from typedopt.backends.cpu import formulas
from typedopt.errors import TreeError
from typedopt.spec import inventory as checks
from typedopt.spec.grad import Grad, Scalar, as_number, is_inert
from typedopt.spec.shortcuts import Shortcut
from typedopt.spec.sparse import RowsLeaf

P = TypeVar("P")


def add_scaled(params: P, factor: Scalar, direction: Grad[P]) -> P:
    """Return params + factor·direction in new arrays, each with its parameter's dtype."""
    return cast("P", _add_scaled(as_number(factor), params, _require_grad(direction).tree))


def _walked_sum(factor: Array, params: P, direction: object) -> P:
    inventory = checks.survey(params)
    structure, names, leaves = inventory.flat
    cure = "a direction has the structure of the parameters, with None for what it leaves out"
    scaled = (Grad(direction) * factor).tree
    moves = trees.leaves_like(structure, scaled, "direction", cure, optional=True)
    results = []
    for leaf, (name, old, move) in enumerate(zip(names, leaves, moves, strict=True)):
        layout = inventory.layouts.get(leaf)
        if layout is None:
            checks.refuse_gradient(move, old, name)
            results.append(old)
            continue
        checks.gradient_layout(move, layout, name)
        library = layout.library
        new = library.copy((Grad(old) + Grad(move)).tree, layout.dtype)
        successor = library.successor()
        results.append(successor(new, old) if successor else new)
    return trees.unflatten(params, structure, results)


def dot(a: Grad[P], b: Grad[P]) -> float:
    """Return the sum of the products of all elements, added up in float64.

    None counts as zero, and a complex number as two reals. To take the product with parameters,
    box them: `dot(grads, Grad(params))`. Under `jax.jit` the result is a traced scalar.
    """
    return cast("float", _dot(0.0, _require_grad(a).tree, _require_grad(b).tree))


def _walked_dot(_: float, left: object, right: object) -> Array:
    total: Array = sum(_terms(left, right, ""))
    return total if is_symbolic(total) else float(total)


def _times(_: float, x: Array, y: Array) -> Array:
    return x * y


_add_scaled = Shortcut(lambda c, x, y: x + y * c, _walked_sum).run
_dot = Shortcut(_times, _walked_dot, of_sum=float).run


def _require_grad(value: Grad[P]) -> Grad[P]:
    if not isinstance(value, Grad):
        raise TypeError(f"got a {type(value).__name__} where a Grad belongs; wrap it as Grad(tree)")
    return value


def _terms(left: Array, right: Array, name: str) -> Iterator[Array]:
    if left is None or right is None:
        return
    structure, names, leaves = trees.flatten(left, "gradient", name)
    if structure is not None:
        cure = "both gradients must have the same structure"
        others = trees.leaves_like(structure, right, "gradient", cure, name, optional=True)
        for triple in zip(leaves, others, names, strict=True):
            yield from _terms(*triple)
    elif not (is_inert(left) and is_inert(right)):
        yield _product(left, right, trees.label("gradient", name))


def _product(left: Array, right: Array, subject: str) -> Array:
    if formulas.are_plain(left, right):
        return formulas.sum_of(_times, left, right)
    if isinstance(right, RowsLeaf):
        left, right = right, left
    if isinstance(right, RowsLeaf):
        rows = 1 + max(each.indices.max(initial=0) for each in (left, right))
        dtype = right.library.describe(right.values).dtype
        zeros = right.library.full(right.values, (rows, *right.values.shape[1:]), dtype, 0)
        right = right.added_to(zeros, subject)
    if isinstance(left, RowsLeaf):
        indices, left = left.checked(tuple(np.shape(right)), subject)
        right = right[indices]
    libraries = [each and each.home for each in map(library_of, (left, right))]
    library = libraries[0]
    if library and library is libraries[1]:
        a, b = library.as_real(left), library.as_real(right)
        if tuple(np.shape(a)) == tuple(np.shape(b)):
            if library is NUMPY:
                axes = list(range(np.ndim(a)))
                return np.einsum(a, axes, b, axes, [], dtype=np.float64)
            return library.xp.sum(library.cast(a, "float64", a) * library.cast(b, "float64", b))
    found = [
        checks.summary(each) + (f" with shape {tuple(np.shape(each))}" if library_of(each) else "")
        for each in (left, right)
    ]
    raise TreeError(f"{subject} is {found[0]} in one Grad and {found[1]} in the other")
