"""Read and write a tensor subclass that has few operations, such as a quantized weight."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch import nn

from typedopt.adapters.torch import private
from typedopt.arrays.torch import inference_mode

_PLAIN = (torch.Tensor, nn.Parameter)
_UNSUPPORTED = (RuntimeError, TypeError)  # NotImplementedError is one of the first.


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the result of the first operation that gives the values in a plain tensor."""

    def zeros() -> torch.Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    ways: list[Callable[[], torch.Tensor]] = [
        lambda: tensor * 1,
        lambda: zeros().copy_(tensor),
        lambda: zeros().add_(tensor),
    ]
    for way in ways:
        with contextlib.suppress(*_UNSUPPORTED), inference_mode(), torch.no_grad():
            if type(values := way()) is torch.Tensor:
                return values
    return None


def _dispatches(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) not in _PLAIN
        and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and private.local_part(tensor) is tensor
    )


def is_opaque(tensor: torch.Tensor) -> bool:
    """Tell whether a step has to work on a plain copy of a tensor."""
    return _dispatches(tensor) and _values(tensor) is not None


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain copy of an opaque tensor, and any other as it is."""
    values = _values(tensor) if _dispatches(tensor) else None
    return tensor if values is None else values


def write(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each of any tensors new values."""
    with inference_mode(), torch.no_grad():
        for tensor, values in pairs:
            try:
                tensor.copy_(values)
            except _UNSUPPORTED:
                if not _dispatches(tensor):
                    raise
                tensor.add_(plain(values) - plain(tensor))  # All that torch's SGD asks of it.
