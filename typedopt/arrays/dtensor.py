"""PyTorch's distributed tensors. A step works on each process's part, and all-reduces its sums."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor

from typedopt.arrays.division import Division
from typedopt.arrays.functions import Array
from typedopt.arrays.protocol import Layout, Library
from typedopt.arrays.ranks import Ranks
from typedopt.arrays.torch import LIBRARY as TORCH
from typedopt.arrays.torch import Torch, shared_tensor
from typedopt.graph import blocks


def _local(tensor: Array) -> Array:
    # `to_local` would go through autograd, and return a new tensor each time.
    part = tensor._local_tensor  # noqa: SLF001
    return part.wait() if isinstance(part, AsyncCollectiveTensor) else part


@attrs.frozen
class _Processes:
    """Those that differ only along some axes of a mesh."""

    mesh: DeviceMesh
    axes: tuple[int, ...]

    @property
    def index(self) -> int:
        ranks, sizes = zip(
            *((self.mesh.get_local_rank(a), self.mesh.size(a)) for a in self.axes), strict=True
        )
        return int(np.ravel_multi_index(ranks, sizes))

    def reduce(self, vector: Array, *, maximum: bool) -> None:
        target = shared_tensor(vector)
        message = target.to(self.mesh.device_type)
        if maximum:  # A collective maximum may drop a NaN, so a flag carries it.
            message = torch.stack([message, message.isnan()])
        operation = distributed.ReduceOp.MAX if maximum else distributed.ReduceOp.SUM
        for axis in self.axes:
            distributed.all_reduce(message, operation, self.mesh.get_group(axis))
        target.copy_(message[0].masked_fill(message[1] > 0, torch.nan) if maximum else message)


@attrs.frozen
class _Spread:
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"placed as {self.placements} on {self.mesh}"

    @property
    def partial(self) -> bool:
        return any(each.is_partial() for each in self.placements)

    @property
    def shard(self) -> _Processes | None:
        placements = enumerate(self.placements)
        axes = tuple(
            i for i, each in placements if not each.is_replicate() and self.mesh.size(i) > 1
        )
        return _Processes(self.mesh, axes) if axes else None

    @property
    def division(self) -> Division | None:
        return _division(self) if self.mesh.size() > 1 else None

    @property
    def cuts(self) -> tuple[tuple[int, int], ...]:
        parts: dict[int, int] = {}
        for number, each in enumerate(self.placements):
            if (axis := getattr(each, "dim", None)) is not None:
                parts[axis] = parts.get(axis, 1) * self.mesh.size(number)
        return tuple(parts.items())

    def of_shape(self, shape: tuple[int, ...]) -> _Spread:
        return attrs.evolve(self, shape=shape)

    def unwrap(self, array: object) -> Array:
        if isinstance(array, DTensor):
            found = (array.device_mesh, array.placements, array.shape)
            if found == (self.mesh, self.placements, self.shape):
                return _local(array)
        return None if array is None else False

    def wrap(self, part: Array, like: Array) -> Array:
        return DTensor.from_local(
            part, self.mesh, self.placements, shape=like.shape, stride=like.stride()
        )

    def resized(self, like: Array, shape: tuple[int, ...], kept: frozenset[int]) -> Array:
        cut = {getattr(each, "dim", None) for each in self.placements if not each.is_replicate()}
        if not cut or not cut <= kept:
            return like
        part = _local(like)
        own = [part.shape[axis] if axis in cut else length for axis, length in enumerate(shape)]
        # `wrap` moves it to the mesh's device, which an offloaded parameter is not on.
        return self.wrap(part.new_empty(own), torch.empty(shape, device="meta")).to(part.device)


def _division(spread: _Spread) -> Division | None:
    """Work out each process's region. With a placement that is not understood, return None."""
    mesh, placements = spread.mesh, spread.placements
    plain = [axis for axis, each in enumerate(placements) if type(each) is Shard]
    # fully_shard marks so its cut of what tensor parallelism has already cut along the same axis.
    strided = [axis for axis, each in enumerate(placements) if hasattr(each, "split_factor")]
    cuts: list[tuple[int, Array]] = [(axis, placements[axis]) for axis in plain + strided]
    if len(cuts) + sum(each.is_replicate() for each in placements) < len(placements):
        return None
    for axis, cut in cuts[len(plain) :]:
        inner = [mesh.size(a) for a, other in cuts if a > axis and other.dim == cut.dim]
        if len(strided) > 1 or cut.split_factor != math.prod(inner):
            return None
    regions = []
    for coordinates in np.ndindex(*mesh.shape):
        region = [*map(range, spread.shape)]
        for axis, cut in cuts:
            length = -(-len(region[cut.dim]) // mesh.size(axis))
            region[cut.dim] = region[cut.dim][length * coordinates[axis] :][:length]
        regions.append(tuple(region))
    group = mesh.get_group() if mesh.ndim == 1 else None
    team = Ranks(tuple(mesh.mesh.flatten().tolist()), group, mesh.device_type)
    return Division(team, spread.shape, tuple(regions))


class Distributed(Torch):
    """`DTensor`. Slots are placed like their parameter, and scalars are plain tensors."""

    name = "DTensor"
    types = (DTensor,)

    @property
    def home(self) -> Library:
        return TORCH

    def describe(self, array: Array) -> Layout:
        part, shape = TORCH.describe(_local(array)), tuple(array.shape)
        spread = _Spread(array.device_mesh, array.placements, shape)
        return attrs.evolve(
            part, library=self, kind=type(array), shape=shape, raw=False, spread=spread, part=part
        )

    def address(self, array: Array) -> int:
        return TORCH.address(_local(array))

    def _empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if dtype == blocks.DTYPE and shape != like.shape:  # Scales are divided like their slot.
            part = _local(like)
            part = super()._empty(part, blocks.shape_of_scales(tuple(part.shape)), dtype)
            spread = _Spread(like.device_mesh, like.placements, shape)
            return spread.wrap(part, torch.empty(shape, device="meta"))
        # A clock is never distributed, though its length may happen to be the leaf's.
        return super()._empty(_local(like) if dtype == "int64" else like, shape, dtype)

    def allocator(self, layout: Layout) -> Callable[[], Array]:
        return TORCH.allocator(layout.local)

    def to_numpy(self, array: Array) -> NDArray[np.generic]:
        return TORCH.to_numpy(array.detach().full_tensor())

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        whole = TORCH.from_numpy(values, _local(like))
        is_slot = values.shape == like.shape and values.dtype != np.int64
        return placed_like(whole, like) if is_slot or values.dtype == blocks.DTYPE else whole


def placed_like(whole: torch.Tensor, like: DTensor) -> Array:
    """Keep this process's part of a tensor that every process has. Nothing is sent."""
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


LIBRARY = Distributed()
