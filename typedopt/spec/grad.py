"""Gradients, as a type of their own."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar, cast, final

import attrs
import numpy as np

from typedopt import trees
from typedopt.arrays import Array, Library, library_of
from typedopt.arrays.symbolic import Symbolic, tracing
from typedopt.backends.cpu import formulas
from typedopt.backends.cpu.formulas import Formula
from typedopt.errors import TreeError
from typedopt.spec.shortcuts import Call, Shortcut
from typedopt.spec.sparse import RowsLeaf

P = TypeVar("P")
type Scalar = float | np.float32

_INERT = (type(None), str, bytes, enum.Enum)


def is_inert(leaf: object) -> bool:
    """Tell whether a gradient's leaf is no gradient: None, or a name or function carried along."""
    if type(leaf) is np.ndarray:  # JAX gives an integer leaf a gradient of no width.
        return not leaf.itemsize
    if library_of(leaf):
        return getattr(getattr(leaf, "dtype", None), "names", None) == ("float0",)
    if isinstance(leaf, _INERT):
        return True
    # A callable that holds arrays is a layer, and those would be its gradients.
    return callable(leaf) and not trees.hides_arrays(leaf)


@final
@attrs.frozen(eq=False)
class Grad(trees.Record, Generic[P]):
    """The gradient with respect to parameters of type `P`.

    It has the parameters' structure but not their type, so neither can be passed for the other.
    None in place of a leaf or a branch means that there is no gradient for it.

    Attributes:
        tree: The gradient's values.
    """

    tree: P
    __array_ufunc__: ClassVar[None] = None

    def map(self, function: Callable[[Any], object]) -> Grad[P]:
        """Apply a function to each leaf that has a gradient.

        For `SparseRows`, it is given the listed rows, added up, and must leave zeros as zeros.
        """

        def mapped(leaf: Array, _: None) -> object:
            if is_inert(leaf):
                return leaf
            return leaf.mapped(function) if isinstance(leaf, RowsLeaf) else function(leaf)

        return Grad(_mapped(mapped, self.tree))

    def norm(self) -> float:
        """Return the Euclidean norm of all leaves together. If they are traced, so is it."""
        return cast("float", _norm(0.0, self.tree, None))

    def __add__(self, other: Grad[P]) -> Grad[P]:
        return Grad(_add(0.0, self.tree, _unbox(other)))

    def __sub__(self, other: Grad[P]) -> Grad[P]:
        return Grad(_subtract(0.0, self.tree, _unbox(other)))

    def __neg__(self) -> Grad[P]:
        return self * -1

    def __mul__(self, factor: Scalar) -> Grad[P]:
        return Grad(_multiply(as_number(factor), self.tree, None))

    def __rmul__(self, factor: Scalar) -> Grad[P]:
        return self * factor

    def __truediv__(self, divisor: Scalar) -> Grad[P]:
        return Grad(_divide(as_number(divisor), self.tree, None))


def _mapped(function: Callable[[Array, Array], object], tree: P, other: object = None) -> P:
    return trees.map_pairs(function, tree, other, "gradient", _refuse_default)


def _unbox(other: object) -> object:
    if not isinstance(other, Grad):
        raise TypeError(
            f"a Grad combines only with another Grad, not with {type(other).__name__}; "
            "to move parameters, use an optimizer's update"
        )
    return other.tree


def as_number(value: object) -> Array:
    """Return a factor as a Python float, which unlike NumPy's leaves a float32 array in float32."""
    if type(value) is float:
        return value
    if isinstance(library_of(value), Symbolic) and np.shape(cast("Array", value)) == ():
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"a Grad is scaled by a real number, not by {type(value).__name__}")
    return float(value)


def refuse_defaults(tree: object, structure: trees.Branch | None) -> None:
    """Raise if a gradient that has this structure leaves a field at its default."""
    for name, container in trees.containers(tree, structure):
        try:
            _refuse_default(container)
        except trees.LeafError as error:
            problem, field = error.args
            raise TreeError(
                f"{trees.label('gradient', trees.child_name(name, field))} {problem}"
            ) from None


def _refuse_default(container: Any) -> None:
    for field, default in trees.defaults(container).items():
        if getattr(container, field) is default:
            raise trees.LeafError(
                f"is {default!r}, the default of its field in {type(container).__name__}, so it "
                f"was probably left out; pass {field}=None, or else numpy.float64({default!r})",
                field,
            )


def _elements(name: str, leaf: Array) -> Array:
    values = leaf.coalesced() if isinstance(leaf, RowsLeaf) else leaf
    if library_of(values) is None:
        raise TreeError(f"{trees.label('gradient', name)} is {type(leaf).__name__}, not an array")
    return values


def _square(_: float, x: Array) -> Array:
    return x * x


def _sum_squares(leaf: Array, values: Array) -> float:
    array = cast("Library", library_of(values)).to_numpy(values)
    # The number of listed rows keeps changing, and each would take a job of its own.
    if formulas.are_plain(array) and not isinstance(leaf, RowsLeaf):
        return formulas.sum_of(_square, array)
    flat = array.ravel("K")
    parts: tuple[Array, ...] = (flat.real, flat.imag) if np.iscomplexobj(flat) else (flat,)
    return sum(float(np.einsum("i,i", part, part, dtype=np.float64)) for part in parts)


def _walked_norm(_: float, tree: object, __: None) -> Array:
    structure, names, leaves = trees.flatten(tree, "gradient")
    refuse_defaults(tree, structure)
    named = [(name, leaf) for name, leaf in zip(names, leaves, strict=True) if not is_inert(leaf)]
    arrays = [_elements(name, leaf) for name, leaf in named]
    if library := tracing(arrays):
        return library.norm(arrays)
    return math.sqrt(sum(map(_sum_squares, [leaf for _, leaf in named], arrays)))


def _like(old: Array, new: Array) -> Array:
    """Undo NumPy's turning an array with no axes into a number."""
    return np.asarray(new) if isinstance(new, np.generic) and type(old) is np.ndarray else new


def _scaling(formula: Formula) -> Call:
    def walk(number: Array, tree: object, _: None) -> object:
        return _mapped(lambda x, _: x if is_inert(x) else _like(x, formula(number, x)), tree)

    return Shortcut(formula, walk).run


def _combining(formula: Formula, *, subtract: bool) -> Call:
    array = np.ndarray

    def combine(left: Array, right: Array) -> Array:
        if (
            type(left) is array is type(right)
            and left.shape == right.shape
            and left.itemsize
            and right.itemsize
        ):
            return _like(left, formula(0.0, left, right))  # The commonest case.
        return _combined(left, right, subtract=subtract)

    return Shortcut(formula, lambda _, left, right: _mapped(combine, left, right)).run


_norm = Shortcut(_square, _walked_norm, of_sum=math.sqrt).run
_multiply, _divide = _scaling(lambda c, x: x * c), _scaling(lambda c, x: x / c)
_add = _combining(lambda _, x, y: x + y, subtract=False)
_subtract = _combining(lambda _, x, y: x - y, subtract=True)


def _combined(left: Array, right: Array, *, subtract: bool) -> Array:
    if right is None or (is_inert(left) and is_inert(right)):
        return left
    if left is None:
        return (-Grad(right)).tree if subtract else right
    if isinstance(left, RowsLeaf) or isinstance(right, RowsLeaf):
        right = right * -1.0 if subtract else right
        rows, other = (left, right) if isinstance(left, RowsLeaf) else (right, left)
        try:
            return rows.added_to(other, "")
        except TreeError as error:
            raise trees.LeafError(str(error).lstrip()) from None
    found = [_shape_or_kind(each) for each in (left, right)]
    if found[0] != found[1] or not library_of(left):
        raise trees.LeafError(
            f"is {found[0]} in one Grad and {found[1]} in the other; "
            "both must be arrays of the same shape"
        )
    return left - right if subtract else left + right


def _shape_or_kind(leaf: Array) -> object:
    if not library_of(leaf):
        return type(leaf).__name__
    return "of no width" if is_inert(leaf) else tuple(np.shape(leaf))
