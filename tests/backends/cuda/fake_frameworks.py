"""Stand-ins for CuPy and for PyTorch's GPU tensors, on the stand-in driver's machine."""

# ruff: noqa: N801 - The names are CuPy's.

import contextlib
import ctypes
import functools
import types

import attrs
import numpy as np
import torch
from fake_driver import MACHINE

from typedopt.arrays.torch import LIBRARY as TORCH


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self.before, MACHINE.device = MACHINE.device, self.id

    def __exit__(self, *_):
        MACHINE.device = self.before


def _unwrapped(value):
    if isinstance(value, ndarray):
        assert value.data.device_id == MACHINE.device, "the array is not on the current device"
        return value.host
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    assert not isinstance(value, np.ndarray), "CuPy's functions take no NumPy arrays"
    return value


def _on_device(function):
    def call(*args, **options):
        MACHINE.finish()
        result = function(*_unwrapped(args), **options)
        if isinstance(result, tuple):
            return tuple(ndarray(each, MACHINE.device) for each in result)
        return result if result is None else ndarray(np.asarray(result), MACHINE.device)

    return call


def _view(function):
    return lambda self, *args: ndarray(function(self.host, *args), self.data.device_id)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, host, device):
        self.host = host
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.size, self.itemsize, self.ndim = host.size, host.itemsize, host.ndim
        address = host.ctypes.data if host.size else 0
        self.data = types.SimpleNamespace(ptr=address, device_id=device)

    def __del__(self):
        MACHINE.memory.append(self.host)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, out=()):
        is_stacked_product = ufunc is np.matmul and self.ndim > 2
        assert not (is_stacked_product and self.dtype == "bfloat16"), "CuPy takes it for integers"
        return _on_device(getattr(ufunc, method))(*args, *out)

    def __len__(self):
        return len(self.host)

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def __deepcopy__(self, _):
        with self.device:
            return self.astype(self.dtype)

    def get(self):
        MACHINE.finish()
        MACHINE.waits += 1
        return self.host.copy()

    device = property(lambda self: Device(self.data.device_id))
    real = property(_view(np.real), _on_device(lambda a, b: np.copyto(a.real, b)))
    imag = property(_view(np.imag), _on_device(lambda a, b: np.copyto(a.imag, b)))
    reshape, transpose = _view(np.ndarray.reshape), _view(np.ndarray.transpose)
    __getitem__ = _view(
        lambda a, key: a[np.index_exp[key] + (...,) * (... not in np.index_exp[key])]
    )
    __setitem__ = _on_device(np.ndarray.__setitem__)
    astype = _on_device(np.ndarray.astype)


def _empty(shape, dtype):
    host = np.empty(shape, dtype)
    ctypes.memset(host.ctypes.data, 0xFF, host.nbytes)
    return ndarray(host, MACHINE.device)


def _array(values, *, blocking):
    """The copy is made from a pinned snapshot, and in the order of the stream."""
    MACHINE.uploads += 1
    array = _empty(values.shape, values.dtype)
    MACHINE.add(functools.partial(np.copyto, array.host, values.copy()))
    return array


def _asarray(value, dtype=None):
    MACHINE.finish()
    host = value.host if isinstance(value, ndarray) else np.array(value)
    return ndarray(np.asarray(host, dtype), MACHINE.device)


def _add_at(array, indices, values):
    assert array.dtype in (np.float32, np.float64)
    np.add.at(array, indices, values)


cupy = types.ModuleType("cupy")
vars(cupy).update(
    ndarray=ndarray,
    empty=_empty,
    array=_array,
    asarray=_asarray,
    add=_on_device(np.add),
    linalg=types.SimpleNamespace(qr=_on_device(np.linalg.qr), eigh=_on_device(np.linalg.eigh)),
    cuda=types.SimpleNamespace(
        Device=Device,
        runtime=types.SimpleNamespace(is_hip=False),
        get_current_stream=lambda device: types.SimpleNamespace(ptr=MACHINE.streams[device]),
    ),
    __file__=__file__,
    __getattr__=lambda name: _on_device(getattr(np, name)),
)
cupy.add.at = _on_device(_add_at)


@contextlib.contextmanager
def _recording(graph):
    with MACHINE.recording() as graph.replay:
        yield


def disguise_tensors(monkeypatch):
    """Pass off CPU tensors as a GPU's. Torch reads them at once, so no work may be put off."""
    describe, MACHINE.eager = TORCH.describe, True

    def undisguised(method):
        return lambda layout: method(attrs.evolve(layout, device="cpu"))

    def upload(tensor, *, non_blocking):
        assert non_blocking
        return tensor.clone()

    def waiting(method):
        def read(*args, **options):
            MACHINE.finish()
            MACHINE.waits += 1
            return method(*args, **options)

        return read

    patch = monkeypatch.setattr
    patch(TORCH, "describe", lambda tensor: attrs.evolve(describe(tensor), device="cuda:0"))
    patch(TORCH, "header", undisguised(TORCH.header))
    patch(TORCH, "allocator", undisguised(TORCH.allocator))
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
        patch(torch.Tensor, name, waiting(getattr(torch.Tensor, name)))
    patch(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch(torch.Tensor, "cuda", upload)
    patch(torch.Tensor, "get_device", lambda _: 0)
    patch(torch.cuda, "device", MACHINE.on)
    patch(torch.cuda, "is_initialized", lambda: True)
    patch(torch.cuda, "is_current_stream_capturing", lambda: MACHINE.graph is not None)
    patch(torch._C, "_cuda_getCurrentRawStream", MACHINE.streams.get, raising=False)
    patch(torch.cuda, "CUDAGraph", types.SimpleNamespace)
    patch(torch.cuda, "graph", _recording)
