"""Step CPU tensors with torch's multi-tensor operations, as a device with no kernels would."""

import copy

import torch
from catalog import EVERYTHING
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import typedopt as to
from typedopt import trees
from typedopt.backends import array, foreach, staged
from typedopt.engine.analysis import Mode
from typedopt.engine.dispatch import Engine

SHAPES = {"first": (4, 6), "second": (7,), "third": (), "fourth": (3, 2, 5), "empty": (0, 3)}
REACHED = [each for each in EVERYTHING if not isinstance(each, to.Quantized)]


def build(job):
    assert foreach.reaches(job)
    return staged.build(job, foreach.build)


def update(optimizer, grads, state, params, backend=build):
    return Engine(optimizer, backend).run(Mode.PURE, grads, state, params, None)


def update_inplace(optimizer, grads, state, params, backend=build):
    Engine(optimizer, backend).run(Mode.INPLACE, grads, state, params, None)


def normal(seed, shapes=SHAPES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {n: torch.randn(each, generator=generator, dtype=dtype) for n, each in shapes.items()}


def assert_close(got, expected, tolerance):
    got, expected = trees.flatten(got), trees.flatten(expected)
    assert got.names == expected.names
    for name, a, b in zip(got.names, got.leaves, expected.leaves, strict=True):
        assert type(a) is type(b), name
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(a, b, msg=lambda text, n=name: f"{n}: {text}", **options)


def assert_like_the_oracle(optimizer, params, grads, tolerance=1e-11, backend=build):
    """Both kinds of update give the oracle's result, at each step, and change no gradient."""
    expected = pure = optimizer.init(params), params
    state, moved = copy.deepcopy(pure)
    for each in map(to.Grad, grads):
        expected = to.reference_update(optimizer, each, *expected)
        update_inplace(optimizer, each, state, moved, backend)
        pure = update(optimizer, each, *pure, backend)
        assert_close((state, moved), pure, 0)
        assert_close(pure, expected, tolerance)
    point = Engine(optimizer, backend).run(Mode.EVAL, None, *pure, None)[0]
    oracle = Engine(optimizer, array.build).run(Mode.EVAL, None, *pure, None)[0]
    assert_close(point, oracle, tolerance)
    return pure


class Recorder(TorchDispatchMode):
    """Lists the operations that reach torch's dispatcher, with their arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, result))
        return result

    def tensors(self):
        found = tree_leaves([call[1:] for call in self.calls])
        return [each for each in found if isinstance(each, torch.Tensor)]
