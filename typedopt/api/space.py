"""A tree of parameters as one real vector, for optimizers that search."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, SupportsFloat, TypeVar, cast, final

import numpy as np

from typedopt import trees
from typedopt.api.objective import Objective, as_float
from typedopt.arrays import NUMPY, Array, Layout, Library
from typedopt.backends.kernels import on_table
from typedopt.backends.kernels.on_table import Table
from typedopt.errors import TreeError
from typedopt.graph.storage import real_part
from typedopt.spec import inventory as checks
from typedopt.spec.grad import Grad
from typedopt.spec.layers import Layer
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.state import APPLIED, AnyState, clock_of, split
from typedopt.tracer.template import home_of, initial_array, template_of

P = TypeVar("P")

_GRADIENT_CURE = "a gradient has the structure of the parameters, with None for what it leaves out"


class _Part(NamedTuple):
    """A leaf, and where it is in a vector. If `plain`, a view of the vector can stand for it."""

    leaf: int
    layout: Layout
    span: slice
    plain: bool


@final
class Space(Generic[P]):
    """The objective and an optimizer's state, in terms of vectors.

    Vectors are of the leaves' own library. They are NumPy's if that cannot write in place, as with
    JAX, or if the leaves are on several devices.

    Attributes:
        size: The length of a vector.
        eps: The relative rounding error of the least precise leaf.
        mixed: Whether some leaves are less precise than vectors.
        subtract: Subtracts one vector from another, into a third, `out`.
        dot: Multiplies two vectors.
        products: Multiplies each row of a matrix by a vector, into a table.
        combine: Adds up the rows of a matrix, with the weights in a table.
    """

    compiled = staticmethod(on_table.compiled)

    def __init__(self, optimizer: Layer, objective: Objective[P], params: P) -> None:
        self._evaluate, self._inventory = objective.evaluate, checks.survey(params)
        self._inventory.refuse_sharing()
        self._template = template_of(optimizer, self._inventory)
        (self._structure, self._names, self._leaves) = self._inventory.flat
        layouts = self._inventory.layouts
        for leaf, layout in layouts.items():
            _require_searchable(layout, self._names[leaf], type(optimizer).__name__)
        first, layout = next(iter(layouts.items()))
        alone = len({(each.library, each.device) for each in layouts.values()}) == 1
        self._library: Library = layout.library if alone and layout.library.mutable else NUMPY
        self._like: Array = None if self._library is NUMPY else self._leaves[first]
        dtypes = sorted({real_part(each.dtype) for each in layouts.values()})
        self.eps = float(np.finfo(dtypes[0]).eps)
        self._lay_out(dtypes[-1])
        self._others = [leaf for leaf in range(len(self._leaves)) if leaf not in layouts]
        self.subtract: Callable[..., Array] = cast("Array", self._library.xp).subtract
        # Unlike `dot`, `vdot` takes infinities without a warning.
        self.dot: Callable[[Array, Array], SupportsFloat] = np.vdot
        self.products: Callable[[Array, Array, Table], object] = np.ndarray.dot
        self.combine: Callable[[Table, Array], Array] = np.ndarray.dot
        if self._library is not NUMPY:
            self.dot, self.products, self.combine = self._dot, self._products, self._combine

    def _lay_out(self, dtype: str) -> None:
        self._dtype, self.mixed, self.size = dtype, self.eps > float(np.finfo(dtype).eps), 0
        self._parts: list[_Part] = []
        for leaf, layout in self._inventory.layouts.items():
            start, self.size = self.size, self.size + layout.as_real().size
            plain = layout.kind is np.ndarray and layout.dtype == dtype
            self._parts.append(_Part(leaf, layout, slice(start, self.size), plain))
        self._bare = layout.shape if plain and not self._structure else None
        self._gradient = self.zeros()

    @property
    def is_narrow(self) -> bool:
        """Whether vectors and tables are float32."""
        return self._dtype != "float64"

    def widen(self) -> None:
        """Make new vectors and tables float64, for its range."""
        self._lay_out("float64")

    def _dot(self, a: Array, b: Array) -> float:
        with self._library.exactly(a):
            return float(a @ b)

    def _products(self, rows: Array, vector: Array, out: Table) -> None:
        with self._library.exactly(rows):
            out[...] = self._library.to_numpy(rows @ vector)

    def _combine(self, weights: Table, rows: Array) -> Array:
        with self._library.exactly(rows):
            return self._library.cast(weights, self._dtype, rows) @ rows

    def zeros(self, *rows: int) -> Array:
        """Return a new vector, or a matrix with so many of them."""
        if self._library is NUMPY:  # Its pages cost nothing until they are used.
            return np.zeros((*rows, self.size), self._dtype)
        return self._library.full(self._like, (*rows, self.size), self._dtype, 0)

    def table(self, *shape: int) -> Table:
        """Return zeros on the host, as precise as vectors."""
        return np.zeros(shape, self._dtype)

    def vector(self, tree: P, out: Array = None) -> Array:
        """Join the leaves of a tree, into `out` if it is given. Then they may have more axes."""
        out = self.zeros() if out is None else out
        leaves = trees.leaves_like(self._structure, tree, "state", checks.STATE_CURE)
        for part in self._parts:
            self._write(part, leaves[part.leaf], out)
        return out

    def _write(self, part: _Part, value: Array, out: Array) -> None:
        library, target = self._library, out[..., part.span]
        if part.layout.library is not library:
            value = part.layout.library.to_numpy(value)
        value = library.cast(library.as_real(value), self._dtype, out)
        target[...] = value.reshape(target.shape)

    def _read(self, part: _Part, array: Array) -> Array:
        """Return a leaf's share of a vector, or of each row of a matrix."""
        layout, rows = part.layout, array.shape[:-1]
        values = array[..., part.span].reshape((*rows, *layout.as_real().shape))
        if part.plain:
            return values
        if "complex" in layout.dtype:
            values = values[..., 0] + 1j * values[..., 1]
        values = self._library.copy(values, layout.dtype)
        if layout.library is self._library:
            return values
        return layout.library.from_numpy(values, self._leaves[part.leaf])

    def params(self, x: Array) -> P:
        """Return a vector as parameters, which may share its memory."""
        leaves = self._leaves.copy()
        for part in self._parts:
            leaf, layout, span, plain = part
            if plain:
                leaves[leaf] = x[span].reshape(layout.shape)
            else:
                new, successor = self._read(part, x), layout.library.successor()
                leaves[leaf] = successor(new, leaves[leaf]) if successor else new
        return cast("P", trees.unflatten(self._inventory.tree, self._structure, leaves))

    def round(self, vector: Array) -> None:
        """Round a vector to what the leaves can hold. It is needed only if they are `mixed`."""
        for part in self._parts:
            self._write(part, self._read(part, vector), vector)

    def evaluate(self, x: Array) -> tuple[float, Array]:
        """Return the loss and the gradient. That is good until the next call; do not change it."""
        shape = self._bare  # One array is the commonest tree, and needs no walking.
        loss, grads = self._evaluate(x.reshape(shape) if shape else self.params(x))
        grad: Array = grads.tree
        if shape and type(grad) is np.ndarray and _KIND(grad) == (shape, x.dtype):
            return as_float(loss), grad.ravel()
        return as_float(loss), self._joined(grads)

    def _joined(self, grads: Grad[P]) -> Array:
        leaves = trees.leaves_like(
            self._structure, grads.tree, "gradient", _GRADIENT_CURE, optional=True
        )
        for leaf in self._others:
            checks.refuse_gradient(leaves[leaf], self._leaves[leaf], self._names[leaf])
        out = self._gradient
        for part in self._parts:
            leaf, layout, span, plain = part
            grad = leaves[leaf]
            if plain and type(grad) is np.ndarray and _KIND(grad) == (layout.shape, out.dtype):
                if grad.size == self.size:
                    return grad.ravel()
                out[span] = grad.ravel()
                continue
            checks.gradient_layout(grad, layout, self._names[leaf])
            if isinstance(grad, RowsLeaf):
                zeros = layout.library.full(self._leaves[leaf], layout.shape, layout.dtype, 0)
                grad = grad.added_to(zeros, "")
            if grad is None:
                out[span] = 0
            else:
                self._write(part, grad, out)
        return out

    def check(self, state: AnyState) -> None:
        """Raise unless a state is of this optimizer and these parameters."""
        structure, names, slots = self._template.flat
        values = trees.leaves_like(structure, state, "state", checks.STATE_CURE)
        for value, slot, name in zip(values, slots, names, strict=True):
            param = self._inventory.layouts.get(slot.leaf) if slot else None
            checks.slot_layout(value, slot, param, name)

    def copies(self, tree: P) -> list[Table]:
        """List each leaf's copy of a table in a state."""
        leaves = trees.flatten(tree).leaves
        return [np.asarray(p.layout.library.to_numpy(leaves[p.leaf])) for p in self._parts]

    def state(
        self, step: int, vectors: Mapping[str, Array], tables: Mapping[str, Table]
    ) -> AnyState:
        """Return a state, which may share the memory of the vectors.

        Args:
            step: The number of updates applied.
            vectors: By field, a vector or a matrix of them. Each leaf gets its share.
            tables: By field, a table. Each leaf gets a copy.
        """
        parts, filled = {part.leaf: part for part in self._parts}, {}
        for field, tree in split(self._template.state)[0].items():
            for slot in filter(None, trees.flatten(tree).leaves):
                if field in vectors:
                    filled[slot.position] = self._read(parts[slot.leaf], vectors[field])
                else:
                    library, like = home_of(slot, self._inventory)
                    filled[slot.position] = library.from_numpy(tables[field], like)
        clock = clock_of(self._template.state)
        library, like = home_of(clock, self._inventory)
        counts = np.full(clock.shape, step, clock.dtype)
        counts[APPLIED] = step > 0
        filled[clock.position] = library.from_numpy(counts, like)
        slots = enumerate(self._template.flat.leaves)
        return self._template.filled(
            filled[at] if at in filled else initial_array(slot, self._inventory)
            for at, slot in slots
        )


_KIND = operator.attrgetter("shape", "dtype")


def _require_searchable(layout: Layout, name: str, optimizer: str) -> None:
    subject = trees.label("parameter", name)
    if layout.as_real().itemsize < 4:
        raise TreeError(
            f"{subject} is {layout.dtype}, too coarse for the line search of {optimizer}; "
            "convert it to float32"
        )
    if layout.spread:
        raise TreeError(f"{subject} is distributed, but {optimizer} needs whole leaves")
