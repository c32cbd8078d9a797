"""A plan: a function that takes a step quickly, for arguments like those it was made from."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from typedopt.arrays import NUMPY, Array, Layout, describe, library_of
from typedopt.arrays.overlap import SharedMemoryError
from typedopt.arrays.rows import Rows
from typedopt.backends import cuda, foreach
from typedopt.backends.job import Job, Runner
from typedopt.engine.analysis import Analysis, Mode, Source, Tree
from typedopt.engine.listing import Listed, Listing
from typedopt.engine.writes import report_writes
from typedopt.errors import HyperparameterError, TreeError
from typedopt.graph.storage import widened
from typedopt.spec.grad import Grad, is_inert
from typedopt.spec.inputs import WithTrees, check
from typedopt.spec.inventory import sharing_error
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.stack import WEIGHT
from typedopt.spec.state import clock_of, state_layers
from typedopt.trees.access import UNSEEN, Script

# Takes the gradient, state, parameters, `Stack` and run-time values. It returns None, having
# changed nothing, if they are not what it was made for.
type Plan = Callable[..., Any]

_APART_FROM_STRIDES = operator.attrgetter("library", "shape", "dtype", "device", "raw", "spread")


def used_values(job: Job) -> frozenset[object]:
    """Return the indices of the run-time values that a job reads."""
    nodes = (each for variant in job.variants() for each in variant.nodes())
    return frozenset(each.payload for each in nodes if each.op == "hyperparameter")


def write_plan(analysis: Analysis, run: Runner, grads: object, state: object) -> Plan:
    """Generate the plan for a call. It keeps no reference to the call's arrays."""
    job, template = analysis.job, analysis.template
    script = Script("grads", "state", "params", "stack", "values")
    if isinstance(grads, Listed):
        names = _take_listed(script, grads.listing)
    else:
        names = _unpack(script, analysis, grads, state)
    _guard_the_rest(script, analysis, names)

    clocks = [names[Tree.STATE][clock_of(each).position] for each in state_layers(template.state)]
    script.require(" and ".join(f"{clock} is not None" for clock in clocks))  # Schedules read it.
    used = used_values(job)
    if analysis.stack.inputs and analysis.mode is not Mode.EVAL:
        script.run(f"if values is stack.values: {script.constant(check)}(stack.inputs, {{}})")
    if WEIGHT not in used:
        is_given = (
            f"values[{WEIGHT}] != 1" if analysis.stack.inputs else "values is not stack.values"
        )
        script.run(f"if {is_given}: {script.constant(_refuse_weight)}()")
    now = f"stack.now(values, ({', '.join(clocks)},), {script.constant(used)})"
    script.run(f"if stack.scheduled: values = {now}")
    if analysis.formulas:
        script.require(f"stack.formulas.key == {script.constant(analysis.stack.formulas.key)}")
        if analysis.stack.formulas.numbers:
            script.run("values = stack.with_formulas(values)")
    unread = job.layouts[-1].device != "cpu" and (cuda.reaches(job) or foreach.reaches(job))
    script.run(f"if stack.arrays: values = stack.with_arrays(values, unread={unread})")
    inputs = [
        _input(script, analysis, names[source.tree][source.position], source, job.layouts[index])
        for index, source in analysis.sources.items()
    ]
    labels = {index: analysis.label(source) for index, source in analysis.sources.items()}
    script.run(f"arrays = (values, {script.listed(inputs)})")
    script.run(f"try: results = {script.constant(run)}(arrays)")
    script.run(f"except {script.constant(SharedMemoryError)} as error:")
    script.run(f" raise {script.constant(sharing_error)}(")
    script.run(f"  *map({script.constant(labels)}.get, error.arrays)) from None")
    script.run("if results is None: return None")
    if analysis.mode is Mode.INPLACE:
        report_writes(script, analysis, dict(zip(analysis.sources, inputs, strict=True)), names)
        script.run("return True")
    else:
        _return_trees(script, analysis, names, state)
    return script.compiled()


def _take_listed(script: Script, listing: Listing) -> dict[Tree, list[str]]:
    """Name the leaves of a call that has listed them."""
    script.require_type("grads", Listed)
    script.check("form, slots, leaves = grads.listing")
    script.require(f"form == {script.constant(listing.form)}")
    slots = iter(script.row("slots", len(listing.slots)))
    return {
        Tree.PARAMETER: script.row("leaves", len(listing.params)),
        Tree.STATE: [next(slots) if is_there else UNSEEN for is_there in listing.form.filled],
        Tree.GRADIENT: script.row("grads.grads", len(listing.params)),
    }


def _unpack(
    script: Script, analysis: Analysis, grads: object, state: object
) -> dict[Tree, list[str]]:
    """Check the structure of a call's trees, and name their leaves."""
    inventory, template = analysis.inventory, analysis.template
    names = {
        Tree.PARAMETER: script.unpack("params", inventory.flat.structure, inventory.tree),
        Tree.STATE: script.unpack("state", template.flat.structure, state, hollow=True),
    }
    if isinstance(grads, WithTrees):
        script.require_type("grads", WithTrees)
        trees = script.variables(len(grads.trees))
        script.check(f"grads, [{', '.join(trees)}] = grads")
        names[Tree.INPUT] = [
            leaf
            for name, tree in zip(trees, grads.trees, strict=True)
            for leaf in _unpack_input(script, analysis, name, tree)
        ]
        grads = grads.grads
    if isinstance(grads, Grad):
        script.require_type("grads", Grad)
        script.check("tree = grads.tree")
        names[Tree.GRADIENT] = script.unpack(
            "tree", inventory.flat.structure, grads.tree, optional=True
        )
        for leaf, default in analysis.defaults().items():
            script.require(f"{names[Tree.GRADIENT][leaf]} is not {script.constant(default)}")
    return names


def _unpack_input(script: Script, analysis: Analysis, name: str, given: object) -> list[str]:
    """Name the leaves of a tree that a call gave. Those that are None must stay so."""
    flat = analysis.inventory.flat
    script.require_type(name, type(given))
    if not isinstance(given, Grad):
        return ["None"] * len(flat.leaves)
    script.check(f"{name} = {name}.tree")
    leaves = script.unpack(name, flat.structure, given.tree, optional=True)
    for leaf, value in zip(leaves, analysis.input_leaves(given), strict=True):
        script.require(f"{leaf} is {'' if value is None else 'not '}None")
    return leaves


def _refuse_weight() -> NoReturn:
    raise HyperparameterError("no layer uses `weight`; wrap the optimizer in Accumulate")


def _guard_the_rest(script: Script, analysis: Analysis, names: dict[Tree, list[str]]) -> None:
    """Check the leaves that the back end never sees."""
    sent = set(analysis.sources.values())
    for position, name in enumerate(names[Tree.STATE]):
        if name != UNSEEN and Source(Tree.STATE, position) not in sent:
            script.require(f"{name} is None")
    for leaf, value in enumerate(analysis.inventory.flat.leaves):
        name = names[Tree.PARAMETER][leaf]
        grad = names[Tree.GRADIENT][leaf] if Tree.GRADIENT in names else "None"
        if analysis.is_bystander(leaf):
            script.require(f"{grad} is None")
        if Source(Tree.PARAMETER, leaf) not in sent:
            script.require_type(name, type(value))
            if hasattr(value, "dtype") and library_of(value):
                script.require(f"{name}.dtype == {script.constant(value.dtype)}")
            if leaf not in analysis.inventory.layouts:
                script.require(f"{script.constant(is_inert)}({grad})")


def _input(script: Script, analysis: Analysis, name: str, source: Source, layout: Layout) -> str:
    """Return the expression that turns a leaf into an array of the job."""
    value = analysis.value(source)
    library = library_of(value)
    if spread := analysis.spreads.get(source):
        whole, [name] = name, script.variables(1)
        script.check(f"{name} = {script.constant(spread.unwrap)}({whole})")
        script.require(f"{name} is not False")
    if source.tree is Tree.GRADIENT and analysis.gradients[source.position].sparse:
        check = functools.partial(_rows, layout)
        given, [name] = name, script.variables(1)
        script.check(f"{name} = {script.constant(check)}({given})")
        script.require(f"{name} is not None" + f" or {given} is None" * (layout.device == "cpu"))
    elif source.tree is Tree.GRADIENT and analysis.gradients[source.position].repacked:
        given, [name] = name, script.variables(1)
        script.check(f"{name} = {script.constant(_repacker(layout))}({given})")
        script.require(f"{name} is not False")
    elif library and library.is_number:
        script.require_type(name, type(value))
        return f"{script.constant(np.array)}({name}, {script.constant(layout.dtype)})"
    elif layout.raw and (is_not_raw := layout.library.doubt(layout)):
        script.require(f"not {script.constant(is_not_raw)}({name})")
    return name


def _repacker(layout: Layout) -> Callable[[Array], Array]:
    """Return what gives a gradient a packed layout, or False if more than its strides differ."""
    library, wanted = layout.library, _APART_FROM_STRIDES(layout)
    locate, allocate = library.locator(layout), library.allocator(layout)

    def repack(grad: Array) -> Array:
        if grad is None or locate(grad) is not None:
            return grad
        if not (found := describe(grad)) or _APART_FROM_STRIDES(found) != wanted:
            return False
        library.assign(copy := allocate(), grad)
        return copy

    return repack


def _rows(layout: Layout, leaf: object) -> Rows | None:
    if not isinstance(leaf, RowsLeaf):
        return None
    found = describe(leaf.values)
    if not found or (found.library, widened(found.dtype), found.device) != (
        layout.library,
        layout.dtype,
        layout.device,
    ):
        return None
    try:
        return leaf.checked(layout.shape, "")
    except TreeError:
        return None  # The rows may be right, for a leaf of another shape than this plan's.


def _return_trees(
    script: Script, analysis: Analysis, names: dict[Tree, list[str]], state: object
) -> None:
    new = {analysis.sources[i]: f"results[{n}]" for n, i in enumerate(analysis.job.outputs)}
    for source in new.keys() & analysis.spreads.keys():
        wrap = script.constant(analysis.spreads[source].wrap)
        new[source] = f"{wrap}({new[source]}, {names[source.tree][source.position]})"

    for leaf, old in enumerate(names[Tree.PARAMETER] if analysis.mode is Mode.MOVE else ()):
        if leaf in analysis.inventory.layouts:
            new.setdefault(Source(Tree.PARAMETER, leaf), f"{script.constant(_zeros)}({old})")

    def leaves(which: Tree) -> Sequence[str]:
        sources = [Source(which, position) for position in range(len(names[which]))]
        return [
            _output(script, analysis.value(source), which, old, new.get(source))
            for source, old in zip(sources, names[which], strict=True)
        ]

    inventory, template = analysis.inventory, analysis.template
    trees = [
        script.pack("params", inventory.flat.structure, inventory.tree, leaves(Tree.PARAMETER))
    ]
    if analysis.mode is not Mode.EVAL:
        trees.insert(0, script.pack("state", template.flat.structure, state, leaves(Tree.STATE)))
    script.run(f"return {', '.join(trees)},")


def _zeros(like: Array) -> Array:
    """Return the move of a frozen leaf."""
    layout = cast("Layout", describe(like))
    library = NUMPY if layout.library.is_number else layout.library
    return library.full(like, layout.shape, layout.dtype, 0)


def _output(script: Script, value: Array, which: Tree, old: str, new: str | None) -> str:
    """Return the expression for a leaf of the result, which shares no memory with the input."""
    library = library_of(value)
    if library is None:
        return old
    if library.is_number:
        return f"{script.constant(type(value))}({new}[()])" if new else old
    new = new or f"{script.constant(library.copy)}({old})"
    successor = library.successor() if which is Tree.PARAMETER else None
    return f"{script.constant(successor)}({new}, {old})" if successor else new
