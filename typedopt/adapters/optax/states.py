"""Reach a stack's state, wherever Optax and NNX have put it."""

from __future__ import annotations

from typing import TypeVar

import jax
import optax  # type: ignore[import-untyped]

from typedopt import trees
from typedopt.api.optimizer import Optimizer
from typedopt.arrays import library_of
from typedopt.errors import TreeError
from typedopt.spec.inventory import survey
from typedopt.spec.stack import Stack
from typedopt.spec.state import AnyState, State, clock_of
from typedopt.tracer.template import template_like

P = TypeVar("P")


def state_of(opt_state: object) -> State[object, Optimizer]:
    """Return the state of `as_optax`, also from inside that of `optax.chain` or the like."""
    leaves = jax.tree.leaves(opt_state, is_leaf=lambda each: isinstance(each, State))
    found = [each for each in leaves if isinstance(each, State)]
    if len(found) != 1:
        raise TreeError(
            f"expected an Optax state with one of typedopt's in it, but found {len(found)}; "
            "call as_optax once, and give groups of leaves their optimizers with MultiOptimizer"
        )
    return found[0]


def eval_params(optimizer: Optimizer, opt_state: object, params: P) -> P:
    """Return the point to evaluate or ship, such as an average.

    Args:
        optimizer: The stack that `as_optax` was given.
        opt_state: The state of that transformation, or of one that it is part of.
        params: The parameters that are being trained. Those that `optax.masked` or
            `optax.partition` keeps from the stack come back as they are.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "eval_params takes the stack that as_optax was given, but got a "
            f"{type(optimizer).__name__}"
        )
    state = state_of(opt_state)
    if not any(map(_is_masked, jax.tree.leaves(state, is_leaf=_is_masked))):
        return _point(optimizer, state, params)
    hidden = _masked_paths(state)
    seen = jax.tree.map_with_path(
        lambda path, leaf: optax.MaskedNode() if path in hidden else leaf,
        params,
        is_leaf=lambda path, _: path in hidden,
        is_leaf_takes_path=True,
    )
    whole: P = jax.tree.map(
        lambda new, old: old if _is_masked(new) else new,
        _point(optimizer, state, seen),
        params,
        is_leaf=_is_masked,
    )
    return whole


def _is_masked(value: object) -> bool:
    return isinstance(value, optax.MaskedNode)


def _masked_paths(tree: object) -> set[tuple[object, ...]]:
    """Return the paths, within the parameters, at which a state has Optax's placeholder."""
    found = set()
    for path, each in jax.tree.leaves_with_path(
        tree, is_leaf=lambda each: isinstance(each, trees.Record) or _is_masked(each)
    ):
        if _is_masked(each):
            found.add(path)
        elif isinstance(each, trees.Record):
            found.update(*map(_masked_paths, _fields(each)))
    return found


def _fields(state: object) -> list[object]:
    return jax.tree.leaves(state, is_leaf=lambda each: each is not state)


def _point(optimizer: Optimizer, state: State[object, Optimizer], params: P) -> P:
    bare: AnyState = state
    # NNX puts each array of a state in a box, whether or not the parameters are in any.
    if not library_of(clock_of(state)):
        template = template_like(Stack(optimizer), survey(params), state)
        _, names, leaves = trees.flatten(state, "state")
        bare = template.filled(leaves) if names == template.flat.names else state
    point: P = optimizer.eval_params(bare, params)
    return point
