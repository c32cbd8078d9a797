# ruff: noqa: SLF001
"""Every use of a name that torch does not document. A test looks up each one."""

from __future__ import annotations

import gc
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import distributed, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd import profiler
from torch.autograd.graph import Node
from torch.optim import Optimizer

T = TypeVar("T")

_OPTIMIZER = sys.modules["torch.optim.optimizer"]
_BEFORE, _AFTER = _OPTIMIZER._global_optimizer_pre_hooks, _OPTIMIZER._global_optimizer_post_hooks
# The first is what `clip_grad_norm_` ends in, however that was imported.
CLIPPING = [
    (nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (nn.utils, "clip_grads_with_norm_"),
    (nn.utils, "clip_grad_value_"),
]
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_CHECKPOINT = "torch.distributed.checkpoint"

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# `data_ptr` would count as a write, in `arrays.torch_marks`. The second way is for torch 2.11.
address_of: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor,
    "const_data_ptr",
    lambda x: cast("Any", torch._C)._data_address(x) + x.storage_offset() * x.element_size(),
)


def is_observed(optimizer: Optimizer) -> bool:
    """Tell whether a hook or the profiler wants to see a step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _BEFORE
        or _AFTER
        or profiler._is_profiler_enabled
    )


def observed(step: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Do as torch's wrapper of `step` does, but record nothing unless a profiler is running."""
    if profiler._is_profiler_enabled:
        return Optimizer.profile_hook_step(step)(*args, **kwargs)
    optimizer = args[0]
    for hook in (*_BEFORE.values(), *optimizer._optimizer_step_pre_hooks.values()):
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    loss = step(*args, **kwargs)
    for hook in (*optimizer._optimizer_step_post_hooks.values(), *_AFTER.values()):
        hook(optimizer, args, kwargs)
    return loss


def leave_unwrapped(step: object) -> None:
    """Keep torch from putting its wrapper around a `step`."""
    vars(step)["hooked"] = True


def saving_hooks(optimizer: Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return the hooks to call before and after `state_dict`."""
    before = optimizer._optimizer_state_dict_pre_hooks
    return before.values(), optimizer._optimizer_state_dict_post_hooks.values()


def loading_hooks(optimizer: Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return the hooks to call before and after `load_state_dict`."""
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return before.values(), optimizer._optimizer_load_state_dict_post_hooks.values()


def uncoalesced(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse tensor's indices, with any repeats, and its values."""
    return grad._indices(), grad._values()


def saved_buffers(module: nn.Module) -> tuple[dict[str, torch.Tensor | None], list[str]]:
    """Return the dict that holds a module's own buffers, and the keys that a state dict has."""
    held = module._buffers
    return held, [key for key in dict(held) if key not in module._non_persistent_buffers_set]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this process's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_flat(param: torch.Tensor) -> bool:
    """Tell whether `FullyShardedDataParallel` has joined several parameters into this one."""
    return bool(getattr(param, "_is_flat_param", False))


def is_flattened(param: torch.Tensor) -> bool:
    """Tell whether `FullyShardedDataParallel` shows only a flat piece of a parameter."""
    return bool(getattr(param, "_fsdp_flattened", False)) or is_flat(param)


def fully_sharded_modules() -> list[Any]:
    """List the modules that `fully_shard` has been applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = fsdp and sys.modules["torch.distributed._composable_state"]._module_state_mapping
    return [each for each in list(modules or ()) if fsdp and isinstance(each, fsdp.FSDPModule)]


def has_other_ranks() -> bool:
    """Tell whether this process is one of several."""
    is_on = distributed.is_available() and distributed.is_initialized()
    return is_on and distributed.get_world_size() > 1


def data_parallel_around(params: Iterable[torch.Tensor]) -> Any:
    """Return the `DistributedDataParallel` that averages some parameters' gradients, or None.

    Neither a parameter nor a module points to it, so this asks the collector, which is slow.
    """
    if not has_other_ranks():
        return None
    wanted, found = set(params), _instances(nn.parallel.DistributedDataParallel)
    ready = (each for each in found if "reducer" in vars(each))
    return next((each for each in ready if not wanted.isdisjoint(each.parameters())), None)


def _instances(kind: type) -> list[Any]:
    referrers = gc.get_referrers(kind, *kind.__subclasses__())
    return [each for each in referrers if issubclass(type(each), kind)]


def skips_sync(parallel: Any) -> bool:
    """Tell whether a `DistributedDataParallel`'s last forward pass was inside `no_sync()`."""
    return not parallel.require_forward_param_sync


def is_in_step(parallel: Any) -> bool:
    """Tell whether all processes of a `DistributedDataParallel` step now, with equal gradients.

    Under `join`, some no longer step. A hook, such as local SGD's, may keep the gradients apart.
    """
    hooks = [getattr(hook, "__module__", "") for hook, _ in parallel._comm_hooks]
    averages = all(each.endswith((".default_hooks", ".powerSGD_hook")) for each in hooks)
    return averages and not (skips_sync(parallel) or parallel._join_config.enable)


def is_inside_zero() -> bool:
    """Tell whether ZeroRedundancyOptimizer is the caller. It passes no sign of itself."""
    return any(frame.f_globals.get("__name__") == _ZERO for frame, _ in traceback.walk_stack(None))


def is_inside_distributed_checkpoint() -> bool:
    """Tell whether `torch.distributed.checkpoint` is the caller, perhaps through a proxy."""
    frame: Any = sys._getframe(2) if _CHECKPOINT in sys.modules else None
    for _ in range(3):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").startswith(_CHECKPOINT):
            return True
        frame = frame.f_back
    return False


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call a function once it has computed every gradient."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_number() -> int:
    """Return a number that only the running backward pass has."""
    return torch._C._current_graph_task_id()


def backward_roots() -> list[Node]:
    """List the nodes from which the running backward passes began, in whichever thread."""
    roots = []
    # This function's own frame, held in one of its variables, would be a cycle.
    for last in filter(None, [each.f_back for each in sys._current_frames().values()]):
        for frame, _ in traceback.walk_stack(last):
            if frame.f_code is torch.autograd.backward.__code__:
                roots += [getattr(each, "grad_fn", None) for each in frame.f_locals["tensors"]]
    return [root for root in roots if root is not None]


def has_grad_scaler() -> bool:
    """Tell whether a `GradScaler` that has scaled a loss is alive. This asks the collector."""
    gc.collect()
    return any(getattr(each, "_scale", None) is not None for each in _instances(GradScaler))


def reentrant_node() -> Node | None:
    """Return the node of the outermost backward pass that has started this one, if any has."""
    found: Any = None
    kind = torch.autograd.function.BackwardCFunction
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == kind.__module__:
            node = frame.f_locals.get("self")
            found = node if isinstance(node, kind) else found
    return cast("Node | None", found)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)
