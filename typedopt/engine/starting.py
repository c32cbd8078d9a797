"""Make a state. An optimizer that is asked for the same one again and again gets a plan for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from typedopt import trees
from typedopt.arrays import describe
from typedopt.spec.inventory import Inventory, survey
from typedopt.spec.layers import Layer
from typedopt.spec.patterns import name_patterns, warn_of_unmatched
from typedopt.spec.slots import Slot
from typedopt.spec.state import AnyState
from typedopt.tracer.template import (
    Template,
    home_of,
    initial_array,
    initializer,
    layer_template,
    on_placeholders,
    template_of,
)
from typedopt.trees.access import Script


class _Starter(NamedTuple):
    """What an optimizer remembers of its `init`.

    Attributes:
        seen: The structure and the layouts of the last parameters that had no plan.
        plan: Returns a state, or None for parameters that it was not made for.
        names: Those of the plan's leaves, if the optimizer has patterns to warn of.
    """

    seen: object = None
    plan: Callable[[object], AnyState | None] = lambda _: None
    names: Sequence[str] = ()


_NOTHING = _Starter()


def public_init(own_init: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap an optimizer's own `init`, so that users get a real state from it."""

    @functools.wraps(own_init)
    def init(self: Layer, params: object) -> AnyState:
        if on_placeholders.get():
            return layer_template(self, own_init, params)
        starter: _Starter = getattr(self, "_starter", _NOTHING)
        if (state := starter.plan(params)) is not None:
            if starter.names:
                warn_of_unmatched(self, starter.names)
            return state
        inventory = survey(params)
        inventory.refuse_sharing()
        names = [inventory.flat.names[leaf] for leaf in inventory.layouts]
        warn_of_unmatched(self, names)
        template = template_of(self, inventory)
        state = template.filled(initial_array(slot, inventory) for slot in template.flat.leaves)
        seen = (inventory.flat.structure, inventory.layouts)
        is_whole = not any(layout.spread for layout in inventory.layouts.values())
        if seen == starter.seen and is_whole and _is_plain(inventory.flat.structure):
            warns = any(name_patterns(self))
            starter = _Starter(plan=_write_plan(inventory, template), names=names if warns else ())
        object.__setattr__(self, "_starter", starter._replace(seen=seen))
        return state

    return init


def _is_plain(branch: trees.Branch | None) -> bool:
    """Tell whether a tree's containers hold nothing but its leaves, unlike static fields."""
    return branch is None or (
        branch.kind in (dict, list, tuple) and all(map(_is_plain, branch.children))
    )


def _passes_through(leaf: object) -> bool:
    layout = describe(leaf)
    return not (layout and layout.inexact) and trees.keys_of(leaf) is None


def _are_apart(spans: Sequence[tuple[int, int]], addresses: Sequence[int | None]) -> bool:
    """Tell whether all leaves were found, and none reaches into another's range of bytes."""
    if None in addresses:
        return False
    end = 0
    for low, high in sorted([(a + low, a + high) for a, (low, high) in zip(addresses, spans) if a]):  # noqa: B905
        if low < end:
            return False
        end = high
    return True


def _write_plan(inventory: Inventory, template: Template) -> Callable[[object], AnyState | None]:
    """Generate a quick `init` for parameters like some given ones. It keeps none of them."""
    script, flat, layouts = Script("template", "params"), inventory.flat, inventory.layouts
    leaves = script.unpack("params", flat.structure, inventory.tree)
    script.unpack("template", template.flat.structure, template.state, hollow=True)
    for leaf in set(range(len(leaves))) - layouts.keys():
        script.require(f"{script.constant(_passes_through)}({leaves[leaf]})")
    addresses = [
        f"{script.constant(layout.library.locator(layout))}({leaves[leaf]})"
        for leaf, layout in layouts.items()
    ]
    spans = script.constant([layout.local.span for layout in layouts.values()])
    script.require(f"{script.constant(_are_apart)}({spans}, [{', '.join(addresses)}])")
    named = Inventory(None, flat._replace(leaves=leaves), layouts)

    def made(slot: Slot) -> str:
        library, like = home_of(slot, named)
        return f"{script.constant(initializer(slot, library))}({like})"

    arrays = [made(slot) if slot else "None" for slot in template.flat.leaves]
    script.run(f"return {script.pack('template', template.flat.structure, template.state, arrays)}")
    return functools.partial(script.compiled(), template.state)
