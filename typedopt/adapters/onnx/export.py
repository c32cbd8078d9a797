"""Run one step on symbols, to get it as an ONNX model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from typedopt import trees
from typedopt.adapters.onnx.feeds import GRADS, PARAMS, STATE, leaf_names
from typedopt.adapters.onnx.library import LIBRARY
from typedopt.adapters.onnx.symbols import INPUT, Symbol, constant, vector
from typedopt.api.optimizer import Optimizer
from typedopt.arrays import Array
from typedopt.backends import array
from typedopt.checkpoint.keys import Stored, stored_keys
from typedopt.engine.analysis import Analysis, Mode, Tree
from typedopt.engine.plan import used_values
from typedopt.errors import HyperparameterError, RuleError, TreeError
from typedopt.graph.noise import SCRAMBLE
from typedopt.spec.grad import Grad
from typedopt.spec.inventory import Inventory, survey
from typedopt.spec.stack import WEIGHT, Stack
from typedopt.tracer.template import template_of

if TYPE_CHECKING:
    import onnx

NEW = "new/"


def export_step(optimizer: Optimizer, params: object) -> onnx.ModelProto:
    """Return `optimizer.update` as a stateless model of standard ONNX operators.

    The inputs are what `to_feeds` and `grad_feeds` name, and a float64 "weight" if the stack
    takes one. The outputs are the new values of the `to_feeds` inputs, in the same order and
    with "new/" before each name. Hyperparameters are constants of the model.

    Args:
        optimizer: A stack whose rules use no matrix work and whose schedules are `Schedule`s.
        params: The parameters. Only their names, shapes and dtypes matter.
    """
    from typedopt.adapters.onnx.writer import write_model  # noqa: PLC0415 - onnx is optional.

    inventory = survey(params)
    template = template_of(optimizer, inventory)
    keys = stored_keys(optimizer, template, inventory)
    param_inputs, param_tree = _leaf_inputs(inventory, PARAMS)
    grad_inputs, grad_tree = _leaf_inputs(inventory, GRADS)
    state_inputs, slots = _state_inputs(keys, len(template.flat.leaves))
    inputs = param_inputs | state_inputs | grad_inputs

    stack = Stack(optimizer)
    analysis = Analysis(stack, Mode.PURE, Grad(grad_tree), template.filled(slots), param_tree)
    _refuse_host_work(analysis)
    values = [constant(each) for each in stack.with_formulas(stack.values)]
    if WEIGHT in used_values(analysis.job):
        values[WEIGHT] = inputs["weight"] = Symbol(INPUT, (), "float64")
    new = _evaluated(analysis, vector(values))

    outputs = {
        name: new[Tree.PARAMETER][leaf] for leaf, name in leaf_names(inventory, PARAMS).items()
    }
    for key, (slot, entry) in keys.items():
        value = new[Tree.STATE][slot.position]
        outputs[STATE + key] = value if entry is None else value[entry]
    return write_model(inputs, {NEW + name: value for name, value in outputs.items()})


def _leaf_inputs(inventory: Inventory, prefix: str) -> tuple[dict[str, Symbol], object]:
    """Return an input for each floating-point leaf, by name and as a tree."""
    inputs = {}
    leaves: list[Symbol | None] = [None] * len(inventory.flat.leaves)
    for leaf, name in leaf_names(inventory, prefix).items():
        layout = inventory.layouts[leaf]
        if "complex" in layout.dtype:
            raise TreeError(
                f"{trees.label('parameter', inventory.flat.names[leaf])} is complex, and ONNX "
                "has no complex arithmetic; pass it as reals with a last axis of 2"
            )
        leaves[leaf] = inputs[name] = Symbol(INPUT, layout.shape, layout.dtype)
    return inputs, trees.unflatten(inventory.tree, inventory.flat.structure, leaves)


def _state_inputs(keys: dict[str, Stored], size: int) -> tuple[dict[str, Symbol], list[Array]]:
    """Return an input for each key of a state, and the state's leaves."""
    inputs = {}
    leaves: list[Symbol | None] = [None] * size
    clocks: dict[int, dict[int, Symbol]] = {}
    for key, (slot, entry) in keys.items():
        inputs[STATE + key] = symbol = Symbol(
            INPUT, slot.shape if entry is None else (), slot.dtype
        )
        if entry is None:
            leaves[slot.position] = symbol
        else:
            clocks.setdefault(slot.position, {})[entry] = symbol
    for position, entries in clocks.items():
        leaves[position] = vector([entries[entry] for entry in sorted(entries)])
    return inputs, leaves


def _refuse_host_work(analysis: Analysis) -> None:
    stack, job = analysis.stack, analysis.job
    for name in stack.inputs:
        raise RuleError(f"a stack that takes the input {name!r} cannot be exported to ONNX")
    for index in sorted(stack.scheduled.keys() & used_values(job)):
        raise HyperparameterError(
            f"{stack.scheduled[index].field.label} is computed by Python code, which an ONNX model "
            "cannot hold; use a number, or a formula that is a typedopt.rules.Schedule"
        )
    if any(each.op == SCRAMBLE for variant in job.variants() for each in variant.nodes()):
        raise RuleError("a rule that draws random numbers cannot be exported to ONNX")
    if any(variant.has_blocks for variant in job.variants()):
        raise RuleError("slots in 8 bits cannot be exported to ONNX; leave out Quantized")
    for task in job.tasks:
        if (task.variant.calls or task.variant.has_axes) and task.param is not None:
            raise RuleError(
                f"the rule for {analysis.label(analysis.sources[task.param])} works on whole "
                "matrices, but only elementwise and norm-based rules can be exported; "
                "give that leaf another optimizer with MultiOptimizer"
            )


def _evaluated(analysis: Analysis, values: Symbol) -> dict[Tree, list[Array]]:
    """Return the leaves of each tree after the step, given its run-time values."""
    job = attrs.evolve(analysis.job, layouts=[LIBRARY.describe(values), *analysis.job.layouts[1:]])
    results = array.build(job)((values, *map(analysis.value, analysis.sources.values())))
    assert results is not None
    leaves = {role: list(old) for role, old in analysis.leaves.items()}
    for index, result in zip(job.outputs, results, strict=True):
        role, position = analysis.sources[index]
        leaves[role][position] = result
    return leaves
