"""Refuse what would be wrong where torch shows an optimizer only a part of the model.

DTensor says how it is spread, so the core all-reduces. These two say nothing.
"""

from __future__ import annotations

import weakref

import torch
from torch import nn

from typedopt.adapters.torch import private
from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.adapters.torch.routes import name_pattern
from typedopt.errors import TreeError
from typedopt.graph import node
from typedopt.graph.variant import SIZE, Variant
from typedopt.spec.inventory import survey
from typedopt.spec.layers import ExcludesFromDecay, layers
from typedopt.spec.patterns import FEWER_THAN_TWO_AXES
from typedopt.tracer.variants import dense_variants
from typedopt.wrappers.accumulate import Accumulate
from typedopt.wrappers.quantized import Quantized


def _variants(checked: CheckedGroups, names: list[str]) -> set[Variant]:
    """Trace the stack as if these parameters were matrices, whatever shape they show now."""
    inventory = survey({name: torch.empty(64, 64, device="meta") for name in names})
    return set(dense_variants(checked.stack, inventory)[1].values())


def reduces_over_tree(checked: CheckedGroups, names: list[str]) -> bool:
    """Tell whether one parameter's step depends on the others'."""
    return any(variant.terms for variant in _variants(checked, names))


def refuse_unseen_parts(checked: CheckedGroups, *, partial: bool) -> None:
    """Raise if a step needs whole leaves, or all of them, and cannot have them."""
    if partial and reduces_over_tree(checked, ["any"]):
        raise TreeError(
            "under ZeroRedundancyOptimizer each rank sees only some parameters, but this stack "
            "reduces over all of them; clip with torch.nn.utils.clip_grad_norm_, skip steps with "
            "GradScaler, or shard with fully_shard"
        )
    params = checked.params.values()
    if not any(map(private.is_flattened, params)):
        return
    if any(isinstance(layer, Quantized) for layer in layers(checked.stack.optimizer)):
        raise TreeError(
            "FullyShardedDataParallel cannot save the scales of Quantized; shard with "
            "fully_shard, or use HalfPrecisionState"
        )
    needs_whole = any(
        variant.terms
        or variant.calls
        or variant.has_axes
        or any(each.op in node.LEAF_REDUCTIONS or each is SIZE for each in variant.nodes())
        for variant in _variants(checked, list(checked.params))
    )
    needs_whole |= any(
        FEWER_THAN_TWO_AXES in layer.exclude_from_weight_decay
        for layer in layers(checked.stack.optimizer)
        if isinstance(layer, ExcludesFromDecay)
    )
    if needs_whole or (any(map(private.is_flat, params)) and name_pattern(checked.stack.optimizer)):
        raise TreeError(
            "FullyShardedDataParallel flattens the parameters, but this stack needs their norms, "
            "shapes or names; shard with fully_shard, or use an elementwise stack"
        )


def accumulating_parallel(checked: CheckedGroups) -> weakref.ref[nn.Module] | None:
    """Return the `DistributedDataParallel` whose `no_sync()` this stack would go wrong under."""
    if not any(isinstance(layer, Accumulate) for layer in layers(checked.stack.optimizer)):
        return None
    parallel = private.data_parallel_around(checked.params.values())
    return None if parallel is None else weakref.ref(parallel)


def refuse_unsynced(parallel: nn.Module | None) -> None:
    """Raise if `Accumulate` is about to add up gradients that no rank will ever average."""
    if parallel is not None and private.skips_sync(parallel):
        raise TreeError(
            "these gradients were computed inside no_sync(), so Accumulate would keep each rank's "
            "own and the ranks would drift apart; leave out no_sync(), or leave out Accumulate "
            "and step only after the micro-batch that is synchronized"
        )


def drop_gathered_copies(only: nn.Module | None = None) -> None:
    """Make `fully_shard` gather the parameters again, of one module or of all.

    After a forward pass with no backward pass, it keeps the root's gathered weights, and would
    not notice that the shards have changed.
    """
    for module in private.fully_sharded_modules():
        if only is None or module is only:
            module.reshard()
