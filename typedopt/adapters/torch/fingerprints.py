"""An integer that tells whether a tensor has the values that it had, wherever it now is."""

from __future__ import annotations

import zlib
from typing import Any, cast

import ml_dtypes
import numpy as np
import torch

from typedopt.adapters.torch import private, subclasses
from typedopt.arrays import describe

# These are no tensor's. The first two match every fingerprint and none.
ANY, LOST, ABSENT = 1, 2, 0

_PRIME = 2**40 - 87
_ORDER, _DTYPE, _ROUNDED = 40, 56, 63  # The bits at which the other parts start.
_CHUNK, _CACHED, _ORDERED, _SAMPLE = 2**20, 2**16, 2**12, 2**8
_NARROWEST = {_ROUNDED: ml_dtypes.bfloat16, _ROUNDED + 32: np.float16}
_INTEGERS = {2: torch.int16, 4: torch.int32}


def fingerprint(tensor: torch.Tensor) -> int:
    """Combine the sum of a tensor's bits, a hash of its first elements, its dtype, and `_rounded`.

    The sum is exact, so it is the same on any device and however the tensor is sharded. The hash
    sees a change of order. A DTensor has neither it nor the last part.
    """
    if torch.nn.parameter.is_lazy(tensor):
        return LOST
    tensor = subclasses.plain(tensor)
    local = private.local_part(tensor).detach()
    if local.is_meta or type(local) is not torch.Tensor:
        return ANY
    flat = local.resolve_conj().contiguous().view(-1)
    words = flat.view(_INTEGERS[min(local.element_size(), 4)]) if flat.numel() else flat.int()
    total, order, rounded = _sum(words), 0, 0
    if spread := cast("Any", describe(tensor)).spread:
        if spread.shard:
            spread.shard.reduce(total, maximum=False)
    else:
        first = words[:_ORDERED].to("cpu", copy=True)  # `numpy` would pin the parameter's storage.
        order = zlib.crc32(first.numpy().tobytes()) % 0xFFFF + 1
        rounded = _rounded(flat)
    dtype = zlib.crc32(str(tensor.dtype).encode()) % 127 + 1
    return rounded | dtype << _DTYPE | order << _ORDER | int(total) % _PRIME


def _sum(words: torch.Tensor) -> torch.Tensor:
    """Add up some integers. torch widens them first, so a CPU takes what stays in its cache."""
    chunk = _CACHED if words.is_cpu else _CHUNK
    if words.numel() <= chunk:
        return words.sum()
    return (torch.stack([each.sum() for each in torch.split(words, chunk)]) % _PRIME).sum()


def _rounded(flat: torch.Tensor) -> int:
    """Hash some elements in each 16-bit type. A change of dtype keeps one hash at least."""
    sample = flat[:: flat.numel() // _SAMPLE | 1].real.to("cpu", torch.float32, copy=True).numpy()
    with np.errstate(all="ignore"):
        hashes = {at: zlib.crc32(sample.astype(each).tobytes()) for at, each in _NARROWEST.items()}
    return sum((each | 1) << at for at, each in hashes.items())


def is_same(now: int, then: int) -> bool:
    """Tell whether two fingerprints are equal. A stored one may lack the last part."""
    return (now - then) % (1 << _ROUNDED) == 0


def may_match(now: int, then: int, *, unsure: bool = True) -> bool:
    """Tell whether nothing shows two tensors to differ, but for their dtypes.

    Return `unsure` if those differ and either fingerprint lacks its last part.
    """
    if LOST in (now, then) or then == ABSENT:
        return False
    if ANY in (now, then):
        return True
    if (now ^ then) >> _DTYPE & 127:
        if not (now >> _ROUNDED and then >> _ROUNDED):
            return unsure
        return any((now ^ then) >> at & 0xFFFFFFFF == 0 for at in _NARROWEST)
    orders = {each >> _ORDER & 0xFFFF for each in (now, then)}
    return is_same(now, then) or (0 in orders and (now - then) % 2**_ORDER == 0)
