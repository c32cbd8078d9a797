"""Notice calls of torch's clipping functions, which have no hook.

They pass over a parameter without a gradient in silence, and Trainer calls one by default.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from typedopt.adapters.torch import private


class Watcher(Protocol):
    """What wants to know."""

    def before_clipping(self, params: Sequence[torch.Tensor]) -> None:
        """Raise if these parameters' gradients cannot be clipped."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    """Tell a watcher of every call with a finite limit, for as long as it lives."""
    _wrap_torchs()
    _watchers.add(watcher)


@functools.cache
def _wrap_torchs() -> None:
    for module, name in private.CLIPPING:
        setattr(module, name, _watched(getattr(module, name)))


def _watched(clip: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(clip)
    def watched(
        parameters: torch.Tensor | Iterable[torch.Tensor], *args: Any, **named: Any
    ) -> object:
        params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = args[0] if args else named.get("max_norm", named.get("clip_value", math.inf))
        for watcher in list(_watchers) if limit < math.inf else ():
            watcher.before_clipping(params)
        return clip(params, *args, **named)

    return watched
