"""Rules that call functions on whole arrays, and leaves that are shards."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import attrs
import numpy as np
import pytest
import torch
from stepping import assert_close, train

import typedopt as to
from typedopt import ops
from typedopt.backends import array, cpu, staged
from typedopt.backends.kernels.target import vector_bytes
from typedopt.engine.analysis import Mode
from typedopt.engine.dispatch import Engine
from typedopt.rules import Algebra, Optimizer, State, shaped_like, zeros_like


@attrs.frozen(eq=False)
class GramState(State):
    m: object
    gram: object


def accumulated(algebra, grad, gram, rate):
    return (gram + rate * grad @ algebra.transpose(grad),)


def applied(algebra, gram, m):
    return gram @ m, algebra.sum(m, 0)


@attrs.frozen
class Gram(Optimizer):
    """Has a slot of its own shape, a conditional call, and a reduction of a call's result."""

    lr: float = 0.1

    def init(self, params):
        return GramState(zeros_like(params), shaped_like(params, lambda s: (s[0], s[0])))

    def rule(self, grad, state, param, step):
        (lr,) = step.values(self.lr)
        m = 0.5 * state.m + grad
        (gram,) = ops.on_arrays(
            accumulated, grad, state.gram, 1 / step.t, otherwise=(state.gram,), when=step.t % 2 == 1
        )
        product, columns = ops.on_arrays(applied, gram, m, otherwise=(0, 0))
        return GramState(m, gram), param - lr * (product / ops.norm(product) + columns)


def by_hand(param, grads):
    m, gram = 0, 0
    for t, grad in enumerate(grads, 1):
        m = 0.5 * m + grad
        gram = gram + grad @ grad.T / t if t % 2 else gram
        param = param - 0.1 * (gram @ m / np.linalg.norm(gram @ m) + m.sum(0))
    return param


def in_place(optimizer, grads, state, params):
    optimizer.update_inplace(grads, state, params)
    return state, params


UPDATES = [to.Optimizer.update, in_place, to.reference_update]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, torch.tensor])
def test_calls_are_made_only_for_applied_updates(update, convert):
    start, *grads = np.random.default_rng(0).normal(size=(5, 3, 40))
    optimizer = to.SkipNonFinite(Gram())
    params = {"a": convert(start), "b": convert(start)}
    state = optimizer.init(params)
    for number, grad in enumerate(grads):
        for factor in (np.nan, 1):
            tree = {"a": convert(grad * factor), "b": convert(grad) if number % 2 else None}
            state, params = update(optimizer, to.Grad(tree), state, params)
    np.testing.assert_allclose(params["a"], by_hand(start, grads), 1e-12)
    np.testing.assert_allclose(params["b"], by_hand(start, grads[1::2]), 1e-12)


@pytest.mark.parametrize("update", UPDATES)
def test_sparse_and_accumulated_gradients_reach_a_call_as_dense_ones(update):
    start, grad = np.random.default_rng(0).normal(size=(2, 3, 4))
    grad[1] = 0
    for optimizer, calls in ((Gram(), 2), (to.Accumulate(Gram(), 2), 4)):
        param = start.copy()
        state = optimizer.init(param)
        for _ in range(calls):
            sparse = to.Grad(to.SparseRows([2, 0], grad[[2, 0]]))
            state, param = update(optimizer, sparse, state, param)
        np.testing.assert_allclose(param, by_hand(start, [grad, grad]), 1e-12)


@attrs.frozen
class Calls(Optimizer):
    function: object

    def init(self, params):
        return GramState(None, None)

    def rule(self, grad, state, param, step):
        return state, ops.on_arrays(self.function, param)[0]


def test_a_result_may_be_a_view_of_the_parameter():
    optimizer = Calls(lambda algebra, x: (algebra.transpose(x),))
    param = np.arange(200.0 * 200).reshape(200, 200)
    expected = param.T.copy()
    optimizer.update_inplace(to.Grad(np.ones_like(param)), optimizer.init(param), param)
    np.testing.assert_array_equal(param, expected)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_small_leaves_of_one_shape_share_a_call(convert):
    calls = []

    @Algebra.on_stacks
    def flipped(algebra, x):
        calls.append(tuple(x.shape))
        return (algebra.transpose(x),)

    random, optimizer = np.random.default_rng(0), Calls(flipped)
    start = [random.normal(size=(n, n)) for n in (3, 200, 3, 4, 200, 3)]
    params = list(map(convert, start))
    optimizer.update_inplace(to.Grad(list(map(convert, start))), optimizer.init(params), params)
    assert sorted(calls) == [(1, 4, 4), (1, 200, 200), (1, 200, 200), (3, 3, 3)]
    for param, before in zip(params, start, strict=True):
        np.testing.assert_array_equal(param, before.T)


@pytest.mark.parametrize("update", UPDATES)
def test_a_leaf_with_no_axes_is_stacked_too(update):
    optimizer = Calls(Algebra.on_stacks(lambda _, x: (x[:] * len(x.shape) + 1,)))
    param = np.array(2.0)
    assert update(optimizer, to.Grad(np.array(0.0)), optimizer.init(param), param)[1] == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda _, x: x, "must return a tuple"), (lambda _, x: (x.T,), r"shape \(3, 2\) where")],
)
def test_a_wrong_result_changes_nothing(function, message):
    optimizer, param = Calls(function), np.ones((2, 3))
    state = optimizer.init(param)
    with pytest.raises(to.RuleError, match=message):
        optimizer.update_inplace(to.Grad(param + 1), state, param)
    assert (state.step, param.sum()) == (0, 6)


class Threads:
    """Two threads that stand for the processes which share a leaf."""

    def __init__(self):
        self.barrier, self.vectors = Barrier(2, timeout=60), []

    def reduce(self, vector, *, maximum):
        self.vectors.append(vector.copy())
        self.barrier.wait()
        vector[:] = (np.maximum if maximum else np.add)(*self.vectors[-2:])
        self.barrier.wait()


@pytest.mark.parametrize("backend", [lambda job: staged.build(job, cpu.build), array.build])
def test_shards_take_the_step_of_the_whole_leaf(backend):
    optimizer = to.SkipNonFinite(to.ClipByGlobalNorm(to.NIGT(lr=1, gamma=0.1)))
    random, shard = np.random.default_rng(0), Threads()
    start, *grads = ({"a": random.normal(size=9), "b": random.normal(size=2)} for _ in range(5))
    grads[1]["a"][0] = np.inf

    def build(job):
        first, *others = job.tasks
        return backend(attrs.evolve(job, tasks=[attrs.evolve(first, shard=shard), *others]))

    def train(part, engine):
        params = start | {"a": start["a"][part]}
        state = optimizer.init(params)
        for grad in grads:
            mine = to.Grad(grad | {"a": grad["a"][part]})
            state, params = engine.run(Mode.PURE, mine, state, params, None)
        return params

    parts = [slice(4), slice(4, None)]
    with ThreadPoolExecutor(2) as pool:
        shards = list(pool.map(train, parts, [Engine(optimizer, build) for _ in parts]))
    whole = train(slice(None), Engine(optimizer))
    np.testing.assert_allclose(np.concatenate([each["a"] for each in shards]), whole["a"], 1e-12)
    np.testing.assert_allclose(shards[1]["b"], whole["b"], 1e-12)


def test_autocast_does_not_reach_matrix_work():
    optimizer = to.Muon(lr=1)
    param, grad = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    _, expected = optimizer.update(to.Grad(grad), optimizer.init(param), param)
    with torch.autocast("cpu"):
        assert optimizer.update(to.Grad(grad), optimizer.init(param), param)[1].equal(expected)


def chain(algebra, x, rate):
    square = algebra.transpose(x) @ x
    return (x[:, :1] @ (rate * square - 2 * algebra.identity(x)) + x[..., :1],)


@pytest.mark.parametrize("convert", [np.asfortranarray, torch.tensor])
@pytest.mark.parametrize(
    ("function", "shape", "is_replayed"),
    [
        (chain, (5, 3), True),
        (chain, (80, 80), vector_bytes() > 16),
        (lambda algebra, x, rate: (rate * algebra.sum(x, 1)[:, None] + x,), (5, 3), False),
        (lambda algebra, x, _: (algebra.reshape(algebra.transpose(x), x.shape),), (5, 3), True),
        (lambda algebra, x, _: (x * algebra.norms(x),), (5, 3), False),
    ],
)
def test_a_portable_function_is_replayed_if_it_can_be(function, shape, is_replayed, convert):
    calls = []

    @Algebra.portable
    def counted(*arguments):
        calls.append(None)
        return function(*arguments)

    @attrs.frozen
    class Timed(Calls):
        def rule(self, grad, state, param, step):
            return state, param - ops.on_arrays(self.function, grad, 1 / step.t)[0]

    start, *grads = map(convert, np.random.default_rng(0).normal(size=(4, *shape)))
    found = train(Timed(counted), start, grads)[1]
    assert len(calls) == (1 if is_replayed else 4)
    assert_close(found, train(Timed(counted), start, grads, to.reference_update)[1], 1e-10)


def test_a_slot_must_have_the_axes_that_it_shares_with_its_leaf():
    @attrs.frozen
    class Stacked(Optimizer):
        def init(self, params):
            return GramState(None, shaped_like(params, lambda s: s[1:], lambda _: 1))

        def rule(self, grad, state, param, step):
            return state, param

    with pytest.raises(to.RuleError, match=r"\(3, 4\) cannot share 1 leading axes .* 'experts'"):
        Stacked().init({"experts": np.zeros((2, 3, 4))})
