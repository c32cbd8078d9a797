"""A replay of a portable function gives what NumPy gives in float64."""

import operator
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from typedopt.arrays import NUMPY, describe
from typedopt.arrays.algebra import Algebra
from typedopt.backends.cpu import replay
from typedopt.backends.kernels.target import processor
from typedopt.graph.variant import TRACED


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_WITH_NARROW_VECTORS", 2**40)


def mixed(algebra, x, beta):
    """Multiply with either operand transposed, sliced or broadcast, and return views too."""
    t = algebra.transpose(x)
    left, right = algebra.symmetric_product(x, t), algebra.symmetric_product(t, x)
    smooth = (1 - beta) * left - algebra.identity(left) * (2 / beta)
    y = smooth @ x @ right[:, ::-1] + x[:, :1] * x - 3
    return y, t @ left, right, right, algebra.reshape(t, x.shape), -x[..., -1]


def recorded(function, *arguments):
    """Return a replay, and the results in float64, for a stack of leaves and some numbers."""
    x, *numbers = arguments
    expected = function(Algebra(NUMPY, "float64"), np.asarray(x).astype(float), *numbers)
    found = replay.recorded(
        SimpleNamespace(body=function, arguments=[TRACED] * len(arguments)),
        [tuple(x.shape[1:]), *[None] * len(numbers)],
        [each.shape[1:] for each in expected],
        describe(x),
    )
    return found, expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 7, 3), (1, 33, 131), (1, 401, 64), (5, 70, 17), (2, 3, 9, 20)], ids=str
)
def test_results_are_right_at_the_edges_of_tiles_and_blocks(shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    function = mixed if x.ndim == 3 else lambda a, x, beta: (beta * x @ a.transpose(x),)
    run, _ = recorded(function, x, 0.5)
    for beta, given in ((0.5, x), (0.9999, np.asfortranarray(x))):
        expected = recorded(function, x, beta)[1]
        for found, wanted in zip(run([given, beta], shape[:1]), expected, strict=True):
            assert found.dtype == dtype
            assert not np.shares_memory(found, given)
            tolerance = 30 * np.finfo(dtype).eps * abs(wanted).max()
            np.testing.assert_allclose(found, wanted, 0, tolerance)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("shape", [(1, 270, 300), (9, 60, 70)], ids=str)
def test_threads_change_no_bit(shape, convert, monkeypatch):
    stacks = [convert(np.random.default_rng(n).standard_normal(shape, "f")) for n in range(4)]

    def bits(x):
        return [np.asarray(each).tobytes() for each in run([x, 0.5], shape[:1])]

    monkeypatch.setattr(replay, "allowed_threads", lambda: 1)
    run, _ = recorded(mixed, stacks[0], 0.5)
    expected = list(map(bits, stacks))
    monkeypatch.setattr(replay, "allowed_threads", lambda: 3)
    run, _ = recorded(mixed, stacks[0], 0.5)  # Its pieces are smaller.
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(bits, stacks)) == expected


def test_rounding_to_bfloat16_is_to_the_nearest():
    x = np.array([[[1 + 2**-8, 1 + 3 * 2**-8, -0.1, 3e38, np.inf, np.nan]]], np.float32)
    (found,) = recorded(lambda algebra, x: (algebra.bfloat16(x),), x)[0]([x], (1,))
    np.testing.assert_array_equal(found, x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, rate: (x if rate else -x,),
        lambda _, x, rate: (x if rate == 0.5 else -x,),
        lambda _, x, rate: (max(rate, 1) * x,),
        lambda _, x, __: (x[:, [1, 0]],),
        lambda _, x, __: (np.tanh(x),),
        lambda _, x, __: (x[:, :, :0] @ x[:, :0],),
    ],
)
def test_what_depends_on_values_or_is_no_arithmetic_is_left_to_the_library(function):
    assert recorded(function, np.ones((1, 2, 2)), 0.5)[0] is None


@pytest.mark.parametrize("change", [operator.iadd, operator.isub, operator.imul, operator.imatmul])
def test_a_change_in_place_reaches_the_views(change):
    def function(algebra, x):
        square = x @ x
        view = algebra.transpose(square)
        change(square, x)
        return (view,)

    x = np.arange(4.0).reshape(1, 2, 2)
    run, expected = recorded(function, x)
    assert run is None or np.array_equal(run([x], (1,)), expected)


@pytest.mark.slow
@pytest.mark.skipif("+avx512f" not in processor()[1], reason="The other tests have run on these.")
def test_narrower_vectors_give_the_same():
    script = (
        "import test_replay as t; t.replay._MOST_WITH_NARROW_VECTORS = 2**40;"
        "t.test_results_are_right_at_the_edges_of_tiles_and_blocks((1, 201, 131), 'float32')"
    )
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
