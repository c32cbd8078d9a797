"""Marks on torch tensors, which last until anything may have written to them.

A tensor's version would miss a write through `.data`, by a collective or in inference mode. But all
of those ask its storage for a pointer to write through, and that ends copy-on-write.
"""

from __future__ import annotations

import contextlib
import weakref

import torch

_marks = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, object]]()


def put(array: torch.Tensor, mark: object) -> None:
    """Mark a tensor, unless its memory is another library's."""
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(array)  # noqa: SLF001 - The clone goes at once, so nothing is ever copied.
        _marks[array.untyped_storage()] = mark, _view(array)


def get(array: object) -> object:
    """Return a tensor's mark, or None. It has none in a CUDA graph, whose replays go unseen."""
    if type(array) is not torch.Tensor or not torch._C._is_cow_tensor(array):  # noqa: SLF001
        return None
    mark, view = _marks.get(array.untyped_storage(), (None, None))
    return None if view != _view(array) or torch.cuda.is_current_stream_capturing() else mark


def _view(array: torch.Tensor) -> object:
    return array.storage_offset(), array.shape, array.stride(), array.dtype
