"""Every back end has each entry of the tables, and each array library what its protocol lists."""

import importlib

import numpy as np
import pytest

from typedopt import ops
from typedopt.arrays import library_of
from typedopt.arrays.functions import Functions, SymbolicFunctions
from typedopt.arrays.symbolic import Symbolic
from typedopt.backends.kernels.native import lanes
from typedopt.graph.operations import FUNCTIONS, OPERATIONS, compute
from typedopt.graph.storage import FLOATS, STORAGE, real_part

X, Y = np.float32([0.5, 2.0, 3.25]), np.float32([0.5, 3.0, 0.25])
M = np.float32([[2, 1], [1, 3]])
ARGUMENTS = {
    "sum": (M, 1),
    "max": (M,),
    "amax": (M, -2),
    "where": (X > 1, X, Y),
    "clip": (X, 1.0, None),
    "isfinite": (X * [1, np.inf, 1],),
    "ones_like": (X,),
    "zeros_like": (X,),
    "diag": (X,),
    "stack": ([X, Y], -1),
    "concatenate": ([X, Y],),
    "reshape": (M, (4, 1)),
    "broadcast_to": (X, (2, 3)),
    "tile": (X, (2,)),
    "moveaxis": (M[None], 0, -1),
    "swapaxes": (M[None], 0, 1),
    "argsort": (Y,),
    "take_along_axis": (M, np.array([[1], [0]]), 1),
    "qr": (M,),
    "eigh": (M,),
}


@pytest.fixture(params=["numpy.asarray", "torch.tensor", "jax.device_put", "tensorflow.constant"])
def put(request):
    module, name = request.param.split(".")
    return getattr(importlib.import_module(module), name)


def listed(protocol):
    return {name for name in dir(protocol) if not name.startswith("_")}


def placed(put, value):
    if isinstance(value, list):
        return list(map(put, value))
    return put(value) if isinstance(value, np.ndarray) else value


def test_each_function_is_in_the_public_vocabulary():
    assert {*FUNCTIONS} - {*ops.__all__} == {"abs", "power"}  # Python has those.


def test_the_kernels_have_each_function_and_each_storage_type():
    stored = {f"{verb}_{real_part(dtype)}" for dtype in STORAGE for verb in ("load", "store")}
    assert {*FUNCTIONS, *stored} <= lanes.vocabulary(16, streaming=False).keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_numpys_on_numbers_and_in_each_library(name, put):
    args = [X > 1, Y > 1] if name.startswith("logical") else [X > 1, X, Y][name != "where" :]
    args = args[: OPERATIONS[name].arity]
    expected = getattr(np, name)(*args)
    library = library_of(put(X))
    np.testing.assert_allclose(library.apply(name, *map(put, args)), expected, rtol=1e-6)
    plain = [compute(name, *row) for row in zip(*(each.tolist() for each in args), strict=True)]
    np.testing.assert_allclose(plain, expected, rtol=1e-6)


@pytest.mark.slow
def test_a_library_has_what_its_protocol_lists(put):
    library = library_of(put(X))
    for name in listed(SymbolicFunctions if isinstance(library, Symbolic) else Functions):
        function = getattr(library.xp, name)
        if name in listed(Functions) & ARGUMENTS.keys():
            got = function(*(placed(put, each) for each in ARGUMENTS[name]))
            expected = getattr(np.linalg if name in ("qr", "eigh") else np, name)(*ARGUMENTS[name])
            if name in ("qr", "eigh"):  # Signs are free.
                got, expected = abs(np.asarray(got[1])), abs(expected[1])
            np.testing.assert_allclose(got, expected, rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [each for each in STORAGE if STORAGE[each].itemsize < 8])
def test_a_library_keeps_each_storage_type(dtype, put):
    library = library_of(put(X))
    layout = library.describe(library.full(put(X), (2,), dtype, 1))
    assert (layout.dtype, layout.itemsize) == (dtype, STORAGE[dtype].itemsize)
    assert layout.inexact == (dtype in FLOATS)
