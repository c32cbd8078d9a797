"""PyTorch tensors. Kernels read their headers through DLPack's C interface."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from typedopt.arrays import torch_marks
from typedopt.arrays.functions import Array, Namespace
from typedopt.arrays.protocol import Header, Layout, Library, Marks

# DLPack's codes for kinds of dtype and of device.
_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_DEVICES = {"cpu": 1, "cuda": 2}
_HEADER = operator.attrgetter("shape", "dtype", "device")
_OPAQUE = ("mps",)  # There, the handles of two buffers may be a few bytes apart.
_buffers: dict[int, int] = {}  # A number for each handle.


@functools.cache
def _exporter() -> int:
    """Return the address of `dltensor_from_py_object_no_sync` in torch's DLPackExchangeAPI."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = pointer_in(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    return (ctypes.c_int64 * 6).from_address(table)[5]


def dtype_named(name: str) -> torch.dtype:
    """Return torch's dtype of a name."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def shared_tensor(array: Array) -> torch.Tensor:
    """Return a tensor as it is, and a NumPy array as a tensor on the same memory."""
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(array)


def inference_mode(enabled: bool | None = None) -> contextlib.AbstractContextManager[object]:
    """Do as `torch.inference_mode`, by default in the present mode, whatever a signal does.

    torch's own contexts are Python code, in which a handler that raises leaves the mode changed.
    This one is native, and also brings back what an inner `no_grad` has switched off.
    """
    mode = torch.is_inference_mode_enabled() if enabled is None else enabled
    return torch._C._InferenceMode(mode)  # noqa: SLF001


def uploaded(values: Array, device: torch.device) -> torch.Tensor:
    """Copy an array to a device without waiting, except on MPS, which might read it once freed."""
    return torch.as_tensor(values).to(device, non_blocking=device.type not in ("mps", "cpu"))


def _is_lazy(tensor: Array) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.is_conj() or tensor.is_neg())


def _is_raw(tensor: Array) -> bool:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or _is_lazy(tensor):
        return False
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:  # The tensors inside torch.func's transforms have no storage.
        return False


def _in_buffer(tensor: Array) -> int:
    """Make up an address for a tensor whose pointer is a buffer's handle, plus an offset."""
    offset: int = tensor.storage_offset() * tensor.element_size()
    return (_buffers.setdefault(tensor.data_ptr() - offset, len(_buffers) + 1) << 40) + offset


@functools.lru_cache(maxsize=4096)  # Like leaves then share all that is worked out from a layout.
def _layout(
    library: Library,
    kind: type,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    steps: tuple[int, ...],
    raw: bool,
) -> Layout:
    name, size = str(dtype).removeprefix("torch."), dtype.itemsize
    strides = tuple([step * size for step in steps])
    return Layout(library, kind, tuple(shape), strides, name, size, True, str(device), raw)


class Torch(Library):
    """`torch.Tensor`. A step is never recorded by autograd."""

    name = "torch tensor"
    types = (torch.Tensor,)
    xp = Namespace(
        torch,
        eigh=torch.linalg.eigh,
        equal=torch.eq,
        max=lambda x: x.max() if x.numel() else x.new_full((), -torch.inf),
        power=torch.pow,
        qr=torch.linalg.qr,
        take_along_axis=torch.take_along_dim,
    )

    def storage(self, dtype: str, device: str) -> str:
        return "float32" if dtype == "float64" and device.startswith("mps") else dtype

    def keeps_scalars(self, layout: Layout) -> bool:
        return layout.device != "cpu"

    def doubt(self, layout: Layout) -> Callable[[Array], bool] | None:
        # A lazily negated tensor is the imaginary part of a conjugate, so it has gaps.
        steps = [s for s, n in zip(layout.strides, layout.shape, strict=True) if n > 1]
        return None if layout.itemsize in steps and "complex" not in layout.dtype else _is_lazy

    def observer(self) -> Callable[[tuple[Array, ...]], object]:
        # Autograd then refuses a backward pass through a graph that saved the old values.
        return torch.autograd.graph.increment_version

    def marks(self) -> Marks:
        return torch_marks

    def successor(self) -> Callable[[Array, Array], Array]:
        return lambda new, old: new.requires_grad_() if old.requires_grad else new

    def openmp(self) -> str | None:
        return torch._C.__file__  # noqa: SLF001

    def locator(self, layout: Layout) -> Callable[[Array], int | None]:
        if not layout.raw:
            return super().locator(layout)
        kind: type[torch.Tensor] = layout.kind
        strides = tuple(each // layout.itemsize for each in layout.strides)
        header = (layout.shape, dtype_named(layout.dtype), torch.device(layout.device))
        may_be_lazy = self.doubt(layout)
        address = _in_buffer if layout.device.startswith(_OPAQUE) else torch.Tensor.data_ptr

        def locate(array: Array) -> int | None:
            try:
                fits = (
                    type(array) is kind and _HEADER(array) == header and array.stride() == strides
                )
                return address(array) if fits and not (may_be_lazy and _is_lazy(array)) else None
            except RuntimeError:  # It is sparse, or has no storage.
                return None

        return locate

    def describe(self, array: Array) -> Layout:
        if array.layout is torch.strided:
            kind: Array = type(array)
            return _layout(self, kind, *_HEADER(array), array.stride(), _is_raw(array))
        shape, size = tuple(array.shape), array.element_size()
        dtype = f"{array.layout} {str(array.dtype).removeprefix('torch.')}"
        return Layout(self, type(array), shape, (0,) * len(shape), dtype, size, raw=False)

    def address(self, array: Array) -> int:
        if not _is_raw(array):
            return 0
        return _in_buffer(array) if array.device.type in _OPAQUE else int(array.data_ptr())

    def header(self, layout: Layout) -> Header | None:
        device = torch.device(layout.device)
        if not layout.raw or device.type not in _DEVICES:
            return None
        dtype = _KINDS[layout.dtype.rstrip("0123456789")] | 8 * layout.itemsize << 8 | 1 << 16
        where = _DEVICES[device.type] | (device.index or 0) << 32
        return Header(_exporter(), dtype, where, layout.itemsize)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: complex) -> Array:
        if value == 0 and like.shape == shape and dtype != "float64":  # Most slots, twice as fast.
            return torch.zeros_like(like, dtype=dtype_named(dtype))
        return self._empty(like, shape, dtype).fill_(value)

    def _empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        stored = dtype_named(self.storage(dtype, like.device.type))
        if shape == tuple(like.shape):
            return torch.empty_like(like, dtype=stored)
        return torch.empty(shape, dtype=stored, device=like.device)

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        return array.detach().to(dtype_named(dtype) if dtype else array.dtype, copy=True)

    def allocator(self, layout: Layout) -> Callable[[], Array]:
        strides = [stride // layout.itemsize for stride in layout.strides]
        dtype, device = dtype_named(layout.dtype), torch.device(layout.device)
        return functools.partial(
            torch.empty_strided, layout.shape, strides, dtype=dtype, device=device
        )

    def to_numpy(self, array: Array) -> NDArray[np.generic]:
        if array.dtype is torch.bfloat16:
            return self.to_numpy(array.detach().view(torch.int16)).view("bfloat16")
        values: NDArray[np.generic] = shared_tensor(array).numpy(force=True)
        return values

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        name = values.dtype.name
        source = np.require(
            values.view(np.int16) if name == "bfloat16" else values, None, ["C", "W"]
        )
        return self._empty(like, values.shape, name).copy_(
            torch.from_numpy(source).view(dtype_named(name))
        )

    def cast(self, value: Array, dtype: str, like: Array) -> Array:
        is_plain = type(value) is torch.Tensor and not value.requires_grad
        if is_plain and value.dtype is dtype_named(dtype) and value.device == like.device:
            return value
        stored = dtype_named(self.storage(dtype, like.device.type))
        if isinstance(value, torch.Tensor):
            return value.detach().to(like.device, stored)
        if type(value) is float and like.device.type not in ("cpu", "mps"):
            # A CUDA graph can replay a kernel's argument, but not a copy from freed host memory.
            return torch.full((), value, dtype=torch.float64, device=like.device).to(stored)
        return uploaded(torch.tensor(np.asarray(value).tolist(), dtype=stored), like.device)

    def exactly(self, like: Array) -> contextlib.AbstractContextManager[object]:
        device = like.device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()

    def viewed(self, array: Array, dtype: str) -> Array:
        return array.view(dtype_named(dtype))

    def as_real(self, array: Array) -> Array:
        return torch.view_as_real(array.detach().resolve_conj()) if array.is_complex() else array

    def result(self, value: Array, like: Array) -> Array:
        array = torch.empty_like(like)
        self.as_real(array).copy_(value)
        return array

    def assign(self, array: Array, value: Array) -> None:
        array.detach().copy_(value)

    def add_rows(self, array: Array, indices: Array, values: Array) -> Array:
        positions = uploaded(indices, array.device)
        return array.index_add_(0, positions, values.detach().to(array.dtype))


LIBRARY = Torch()
