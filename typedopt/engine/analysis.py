"""Check a call in full, and turn it into a job for a back end."""

from __future__ import annotations

import enum
import math
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import attrs

from typedopt import trees
from typedopt.arrays import NUMPY, Array, Layout
from typedopt.arrays.protocol import Spread
from typedopt.arrays.symbolic import tracing
from typedopt.backends.job import Job, Place, Task
from typedopt.engine.listing import Listed, as_tree
from typedopt.errors import TreeError
from typedopt.graph import rows
from typedopt.graph.node import Node
from typedopt.graph.variant import PARAM, Buffer, hyperparameter
from typedopt.spec import inventory as checks
from typedopt.spec.grad import Grad, refuse_defaults
from typedopt.spec.groups import GroupedStack
from typedopt.spec.inputs import WithTrees
from typedopt.spec.inventory import STATE_CURE, Inventory, survey
from typedopt.spec.layers import Layer
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.stack import Stack
from typedopt.spec.state import clock_of
from typedopt.tracer.template import require_state, template_like
from typedopt.tracer.variants import Entry, Mode, Tracer, input_buffer

__all__ = ["Analysis", "Gradient", "Mode", "Source", "Tree", "leaves_of_gradient"]


class Tree(enum.StrEnum):
    """The trees of a call. The leaves of its named inputs follow each other."""

    GRADIENT = "gradient"
    STATE = "state"
    PARAMETER = "parameter"
    INPUT = "input"


class Source(NamedTuple):
    """Where an array of the job comes from: a tree, and a position among its leaves."""

    tree: Tree
    position: int


class Gradient(NamedTuple):
    """What a leaf's gradient is like: its layout, or if it is sparse that of a dense one.

    If it is `repacked`, one with other strides is copied to that layout.
    """

    layout: Layout
    sparse: bool
    repacked: bool = False


def leaves_of_gradient(grads: object, inventory: Inventory) -> list[Array]:
    """Return each parameter's gradient, or None."""
    tree = grads.tree if isinstance(grads, Grad) else None
    cure = "a gradient has the structure of the parameters, with None for what it leaves out"
    leaves = trees.leaves_like(inventory.flat.structure, tree, "gradient", cure, optional=True)
    refuse_defaults(tree, inventory.flat.structure)
    return leaves


class Analysis:
    """One call's arguments, checked, and the job that would take its step.

    Attributes:
        inventory: The parameters.
        template: What the state is like.
        leaves: The leaves of each tree.
        sources: Where each of the job's arrays is from, by its index in the job.
        spreads: For those that are this process's part of a leaf, how the leaf is spread.
        formulas: Whether the clocks are on a device, so that the step computes its schedules.
        gradients: What the job expects of each leaf's gradient. For one that is None, that is what
            `usual` has, so that the plan also serves the calls in which it is back. If the tree is
            `crowded` with plans, it may be any strides.
        job: The job.
    """

    def __init__(
        self,
        stack: Stack[Layer],
        mode: Mode,
        grads: object,
        state: object,
        params: object,
        usual: Mapping[int, Gradient] = MappingProxyType({}),
        *,
        crowded: bool = False,
    ) -> None:
        self._lenient, grads = isinstance(grads, Listed), as_tree(grads, params)
        grads, inputs = (
            grads if isinstance(grads, WithTrees) else (grads, [None] * len(stack.trees))
        )
        if mode is not Mode.EVAL and not isinstance(grads, Grad):
            raise TypeError(
                f"got a {type(grads).__name__} where the gradient belongs; wrap it as Grad(tree), "
                "or, if Flax or Optax made this call, give it as_optax(optimizer)"
            )
        self.stack, self.mode, state = stack, mode, require_state(state)
        self.inventory = inventory = survey(params)
        self.template = template = template_like(stack, inventory, state)
        self.leaves = {
            Tree.PARAMETER: inventory.flat.leaves,
            Tree.STATE: trees.leaves_like(template.flat.structure, state, "state", STATE_CURE),
            Tree.GRADIENT: leaves_of_gradient(grads, inventory),
        }
        for name, given in zip(stack.trees, inputs, strict=True):
            if given is not None and not isinstance(given, Grad):
                raise TypeError(f"the input {name!r} is a tree; wrap it as Grad(tree)")
        self.leaves[Tree.INPUT] = [leaf for given in inputs for leaf in self.input_leaves(given)]
        for leaf, grad in enumerate(self.leaves[Tree.GRADIENT]):
            if leaf not in inventory.layouts:
                checks.refuse_gradient(
                    grad, inventory.flat.leaves[leaf], inventory.flat.names[leaf]
                )
        self.sources: dict[int, Source] = {}
        self.spreads: dict[Source, Spread] = {}
        self._outputs: list[int] = []
        self._state_arrays = self._add_state()
        clock = self._state_arrays[clock_of(template.state).position]
        self.formulas = clock.library.keeps_scalars(clock)
        values = stack.with_formulas(stack.values) if self.formulas else stack.values
        self._layouts = [NUMPY.describe(values)]
        tracer = Tracer(stack, template, inventory, mode=mode, formulas=self.formulas)
        self.gradients = {leaf: self._gradient(leaf, usual) for leaf in inventory.layouts}
        self._repacks = crowded and mode is not Mode.EVAL and self._strides_vary(usual)
        self.job = self._job(tracer)
        self._require_together()

    def label(self, source: Source) -> str:
        """Name an array for an error message."""
        if source.tree is Tree.INPUT:
            number, leaf = divmod(source.position, len(self.inventory.flat.names))
            return trees.label(self.stack.trees[number], self.inventory.flat.names[leaf])
        flat = self.template.flat if source.tree is Tree.STATE else self.inventory.flat
        return trees.label(source.tree, flat.names[source.position])

    def value(self, source: Source) -> Array:
        """Return the leaf that an array came from in this call."""
        return self.leaves[source.tree][source.position]

    def input_leaves(self, given: object) -> list[Array]:
        """List what a named input that is a tree has for each parameter, or None."""
        tree, cure = getattr(given, "tree", None), "it must have the structure of the parameters"
        return trees.leaves_like(self.inventory.flat.structure, tree, "input", cure, optional=True)

    def _add_inputs(self, leaf: int) -> tuple[list[str | None], dict[Buffer, Place]]:
        """Return the dtype of a leaf's part of each such input, and where those parts are."""
        dtypes, places = list[str | None](), {}
        for number, name in enumerate(self.stack.trees):
            source = Source(Tree.INPUT, number * len(self.inventory.flat.names) + leaf)
            if isinstance(value := self.value(source), RowsLeaf):
                raise TreeError(f"{self.label(source)} is sparse; make it dense")
            dtypes.append(None)
            if value is not None:
                param, leaf_name = self.inventory.layouts[leaf], self.inventory.flat.names[leaf]
                layout = checks.gradient_layout(value, param, leaf_name, name)
                dtypes[-1] = layout.dtype
                index = self._add(source, layout, leaf, output=False)
                places[input_buffer(number, layout.dtype)] = Place(index)
        return dtypes, places

    def defaults(self) -> dict[int, object]:
        """Return the fields' defaults that are refused as gradients, by leaf."""
        structure, names, _ = self.inventory.flat
        named = {
            trees.child_name(name, field): default
            for name, container in trees.containers(self.inventory.tree, structure)
            for field, default in trees.defaults(container).items()
        }
        return {leaf: named[name] for leaf, name in enumerate(names) if name in named}

    def is_bystander(self, leaf: int | None) -> bool:
        """Tell whether a leaf is a plain number that `update_inplace` is not asked to change."""
        return (
            self.mode is Mode.INPLACE
            and leaf in self.inventory.layouts
            and self.inventory.layouts[leaf].library.is_number
            and self.leaves[Tree.GRADIENT][leaf] is None
        )

    def _require_together(self) -> None:
        values = [self.value(source) for source in self.sources.values()]
        library = tracing([*values, *self.stack.traced()])
        for index, source in self.sources.items() if library else ():
            if self._layouts[index].library is not library:
                found = checks.summary(self.value(source))
                raise TreeError(f"{self.label(source)} is {found}, which a traced step cannot use")

    def _add(self, source: Source, layout: Layout, leaf: int | None, *, output: bool) -> int:
        if layout.spread:
            self.spreads[source], layout = layout.spread, layout.local
        if output and self.mode is Mode.INPLACE and not self.is_bystander(leaf):
            checks.require_writable(layout, self.label(source))
        if layout.library.is_number:
            layout = attrs.evolve(layout, library=NUMPY, kind=NUMPY.types[0], writable=True)
        index = len(self._layouts)
        self._layouts.append(layout)
        self.sources[index] = source
        if output:
            self._outputs.append(index)
        return index

    def _add_state(self) -> dict[int, Layout]:
        _, names, slots = self.template.flat
        layouts = {}
        for position, (value, slot) in enumerate(zip(self.leaves[Tree.STATE], slots, strict=True)):
            param = self.inventory.layouts.get(slot.leaf) if slot else None
            if layout := checks.slot_layout(value, slot, param, names[position]):
                layouts[position] = layout
        return layouts

    def _gradient(self, leaf: int, usual: Mapping[int, Gradient]) -> Gradient:
        grad, param = self.leaves[Tree.GRADIENT][leaf], self.inventory.layouts[leaf]
        last = usual.get(leaf) if grad is None and self.mode is not Mode.EVAL else None
        # A GPU's kernels for a sparse gradient cannot go without it.
        if last and last.layout.raw and (not last.sparse or param.device == "cpu"):
            return last
        layout = checks.gradient_layout(grad, param, self.inventory.flat.names[leaf])
        return Gradient(layout, isinstance(grad, RowsLeaf))

    def _strides_vary(self, usual: Mapping[int, Gradient]) -> bool:
        pairs = [(usual.get(leaf, new), new) for leaf, new in self.gradients.items()]
        return any(old.repacked or old.layout.strides != new.layout.strides for old, new in pairs)

    def _repack(self, leaf: int) -> Layout:
        """Take a leaf's gradient with any strides, since each mix of them would need a plan."""
        layout, sparse, _ = self.gradients[leaf]
        if not (sparse or layout.spread or layout.library.is_number) and layout.raw and layout.size:
            layout = layout.new(self.inventory.layouts[leaf].order)
            self.gradients[leaf] = Gradient(layout, sparse=False, repacked=True)
        return layout

    def _job(self, tracer: Tracer) -> Job:
        params = {
            leaf: self._add(
                Source(Tree.PARAMETER, leaf), self.inventory.layouts[leaf], leaf, output=True
            )
            for leaf in tracer.leaves
        }
        arrays = {
            at: self._add(
                Source(Tree.STATE, at),
                layout,
                self.template.flat.leaves[at].leaf,
                output=self.mode is not Mode.EVAL,
            )
            for at, layout in self._state_arrays.items()
        }

        def placed(entries: dict[Buffer, Entry]) -> dict[Buffer, Place]:
            return {buffer: Place(arrays[at], index) for buffer, (at, index) in entries.items()}

        shared = placed(tracer.shared)
        tasks = [
            self._task(tracer, leaf, param, shared | placed(tracer.entries(leaf)))
            for leaf, param in params.items()
        ]
        tasks.append(Task(tracer.shared_variant(), shared))
        spreads = {
            i: self.spreads[each] for i, each in self.sources.items() if each in self.spreads
        }
        divisions = {spread: spread.division for spread in set(spreads.values())}
        divided = {i: found for i, spread in spreads.items() if (found := divisions[spread])}
        fresh = self.mode is not Mode.INPLACE
        return Job(
            tasks, self._layouts, self._outputs, fresh, divisions=divided, lenient=self._lenient
        )

    def _task(self, tracer: Tracer, leaf: int, param: int, places: dict[Buffer, Place]) -> Task:
        layout = self.inventory.layouts[leaf]
        gradient, sparse, _ = self.gradients[leaf]
        name = self.inventory.flat.names[leaf]
        dtypes, inputs = self._add_inputs(leaf)
        variant = tracer.variant(leaf, gradient.dtype, sparse=sparse, trees=dtypes)
        on_matrices = variant.calls or variant.has_axes
        if self._repacks and not on_matrices:  # Their rounding depends on the strides.
            gradient = self._repack(leaf)
        places |= inputs
        if on_matrices and "complex" in layout.dtype:
            subject = trees.label("parameter", name)
            raise TreeError(f"{subject} is complex, but its optimizer works on real matrices")
        shard = layout.spread.shard if layout.spread else None
        is_unknown = shard and layout.spread and not layout.spread.division
        if on_matrices and is_unknown:
            raise TreeError(
                f"{trees.label('parameter', name)} is {layout.spread}, from which its optimizer "
                "cannot gather whole matrices; redistribute it to Shard and Replicate"
            )
        zeros = self._zeros() if sparse else set()
        if isinstance(self.stack, GroupedStack):
            places |= self.stack.places(name)
            zeros |= self.stack.zero_nodes(name)
        grad = None
        if self.mode is not Mode.EVAL:
            grad = self._add(Source(Tree.GRADIENT, leaf), gradient, leaf, output=False)
        for buffer in variant.buffers:
            if buffer not in places:
                places[buffer] = Place(param if buffer.name == PARAM or not grad else grad)
        rows_only = sparse and rows.only_listed_rows_matter(
            variant, zeros, math.prod(layout.shape[1:])
        )
        given = tuple(place.array for place in inputs.values())
        salt = zlib.crc32(name.encode(errors="replace")) & 0xFFFFFF
        salt ^= shard.index % 256 << 16 if shard else 0  # Or each part would draw the same numbers.
        return Task(variant, places, param, grad, sparse, rows_only, salt, shard, given)

    def _zeros(self) -> set[Node]:
        settings = self.stack.settings.items()
        zeros = [index for index, each in settings if not callable(each.value) and each.value == 0]
        return set(map(hyperparameter, zeros))
