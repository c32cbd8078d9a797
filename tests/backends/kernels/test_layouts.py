"""Any memory layout gives the right answer, and nothing is remembered by address."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stepping import UPDATES, arrays_in, assert_close, bits, in_place, train
from strategies import generators, normal, scattered, shapes

import typedopt as to
from typedopt import trees
from typedopt.backends.cpu import tables
from typedopt.backends.cpu.records import WAVE_PER_THREAD

# Reductions, two passes, slots, and a branch that skips memory.
STACK = to.Lookahead(to.ClipByGlobalNorm(to.SGD(lr=0.1, momentum=0.5), 2.0), sync_period=2)
HEAVY_BALL = to.SGD(lr=0.1, momentum=0.5)
DTYPES = [
    *[(each, each) for each in ("float32", "float64", "complex64", "complex128")],
    ("float32", "float64"),
    ("float64", "float32"),
    ("complex64", "complex128"),
]


def gradient(random, shape, dtype):
    kind = random.choice(["none", "broadcast", "packed", "scattered", "scattered"])
    if kind == "broadcast":
        some = [random.choice([1, length]) for length in shape]
        return np.broadcast_to(normal(random, some, dtype), shape)
    values = normal(random, shape, dtype)
    return {"none": None, "packed": values, "scattered": scattered(random, values)}[kind]


@given(st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), min_size=1, max_size=4), generators)
def test_random_layouts(leaves, random):
    def scatter(leaf):
        return leaf if leaf is None or leaf.dtype.kind == "i" else scattered(random, leaf)

    plain = [normal(random, shape, dtype) for shape, (dtype, _) in leaves]
    expected = STACK.init(plain), plain
    state, params = trees.map_leaves(scatter, copy.deepcopy(expected))
    for _ in range(3):
        grads = to.Grad([gradient(random, shape, dtype) for shape, (_, dtype) in leaves])
        before = bits((grads, state, params))
        expected = to.reference_update(STACK, grads.map(np.array), *expected)
        pure = STACK.update(grads, state, params)
        assert bits((grads, state, params)) == before
        STACK.update_inplace(grads, state, params)
        assert bits((state, params)) == bits(pure)
        assert_close(pure, expected, 1e-5)
    for leaf in (each for each in arrays_in((state, params)) if each.base is not None):
        leaf[...] = np.full(leaf.itemsize, 7, np.uint8).view(leaf.dtype)[0]
        assert (leaf.base == 7).all(), "a step wrote between the elements"


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "complex64"])
def test_a_pure_update_too_large_for_the_caches_equals_one_in_place(dtype, monkeypatch):
    monkeypatch.setattr(tables, "STREAMING_BYTES", 2**18)
    random = np.random.default_rng(0)
    params, grads = (
        [
            np.asarray(normal(random, (301, 307), dtype), order="F"),
            normal(random, (140_003,), dtype)[::-2],
            *[normal(random, (length,), dtype) for length in (0, 5, 37, 100, 1000)],
        ]
        for _ in range(2)
    )
    pure = train(STACK, params, [grads] * 3)
    assert bits(pure) == bits(train(STACK, params, [grads] * 3, in_place))
    assert pure[1][0].flags.f_contiguous
    assert all(leaf.ctypes.data % 64 == 0 for leaf in pure[1][:2])


ALIASES = {
    "itself": lambda p, s: p,
    "each other": lambda p, s: p[::-1],
    "one gradient": lambda p, s: [p[0].copy()] * 2,
    "reversed": lambda p, s: [each[::-1] for each in p],
    "transposed": lambda p, s: [each.T for each in p],
    "broadcast row": lambda p, s: [np.broadcast_to(each[0], each.shape) for each in p],
    "own slot": lambda p, s: s.inner.inner.momentum,
    "other slot": lambda p, s: s.slow[::-1],
    "shifted": lambda p, s: [p[0].base[1:-1].reshape(2, *p[0].shape)[i] for i in (0, 1)],
}


@pytest.mark.parametrize("side", [3, 200])
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_gradients_may_share_memory_with_what_is_written(alias, side):
    memory = np.random.default_rng(0).normal(size=2 * side * side + 2)
    params = list(memory[2:].reshape(2, side, side))
    state = STACK.init(params)
    STACK.update_inplace(to.Grad(copy.deepcopy(params)), state, params)
    for _ in range(2):
        grads = to.Grad(alias(params, state))
        expected = STACK.update(grads.map(np.array), state, params)
        assert bits(STACK.update(grads, state, params)) == bits(expected)
        assert bits(in_place(STACK, grads, state, params)) == bits(expected)


def test_interleaved_parameters_share_no_element():
    base = np.zeros(6)
    params = [base[::2], base[1::2]]
    optimizer = to.Adam(lr=0.1)
    optimizer.update_inplace(to.Grad([np.ones(3), None]), optimizer.init(params), params)
    assert base == pytest.approx([-0.1, 0, -0.1, 0, -0.1, 0])


def restride(array):
    array.resize(array.size, refcheck=False)
    array.resize((2, 2), refcheck=False)
    return array.T


@pytest.mark.parametrize("change", [np.copy, np.asfortranarray, np.flipud, np.transpose, restride])
@pytest.mark.parametrize("where", ["parameter", "slot", "gradient"])
def test_a_leaf_that_is_replaced_between_calls_is_seen(where, change):
    params, grads = {"w": np.arange(4.0).reshape(2, 2).copy()}, {"w": np.tri(2)}
    state = HEAVY_BALL.init(params)
    HEAVY_BALL.update_inplace(to.Grad(grads), state, params)
    tree = {"parameter": params, "slot": state.momentum, "gradient": grads}[where]
    tree["w"] = change(tree["w"])
    momentum = 0.5 * state.momentum["w"] + grads["w"]
    expected = momentum, params["w"] - 0.1 * momentum
    HEAVY_BALL.update_inplace(to.Grad(grads), state, params)
    assert_close((state.momentum["w"], params["w"]), expected)


def test_a_leaf_that_is_resized_in_place_is_seen():
    optimizer, param = to.SGD(lr=1.0), np.zeros(4)
    state = optimizer.init(param)
    for size in (4, 100_000, 2):
        param.resize(size, refcheck=False)
        param[...] = 0
        optimizer.update_inplace(to.Grad(np.ones(size)), state, param)
        assert (param == -1).all()


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("update", UPDATES)
def test_subclasses_of_arrays(update, tmp_path):
    params = [np.memmap(tmp_path / "w", "float64", "w+", shape=3), np.zeros(3).view(Subclass)]
    state = HEAVY_BALL.init(params)
    for grads in ([np.ones(3), np.ones(3).view(Subclass)], [None, np.ones(3)]):
        state, params = update(HEAVY_BALL, to.Grad(grads), state, params)
    assert_close(params, [np.full(3, -0.1), np.full(3, -0.25)])
    assert_close(HEAVY_BALL.eval_params(state, params), params)


@pytest.mark.parametrize("update", UPDATES)
def test_a_complex_number_is_two_reals(update):
    _, param = train(to.Adam(lr=0.1), np.array([0j]), [np.array([3 + 4j])], update)
    assert param == pytest.approx([-0.1 - 0.1j])


def test_update_keeps_the_memory_order():
    channels_last = np.zeros((2, 3, 4, 5)).transpose(0, 3, 1, 2)
    state, param = train(HEAVY_BALL, channels_last, [np.ones(channels_last.shape)])
    assert param.strides == state.momentum.strides == channels_last.strides


def test_a_float32_norm_is_accumulated_in_float64():
    grad = np.full(3_000_000, 0.1, np.float32)
    grad[0] = 1e30  # Its square overflows float32.
    for each in (grad, grad[1:]):
        state, _ = train(STACK, np.zeros_like(each), [each], in_place)
        assert state.inner.grad_norm == pytest.approx(np.linalg.norm(each.astype(float)), 1e-10)


@pytest.mark.parametrize("update", UPDATES[:2])
def test_leaves_that_go_through_the_phases_in_waves(update):
    random, optimizer = np.random.default_rng(0), to.LARS(lr=lambda step: 1 / (1 + step))
    sizes = [3, 2 * WAVE_PER_THREAD, 0, 9000, WAVE_PER_THREAD, WAVE_PER_THREAD - 1, 5, 7]
    params, *grads = ([random.standard_normal(size, "f") for size in sizes] for _ in range(3))
    grads[1][4] = None
    expected = train(optimizer, params, grads, to.reference_update)
    assert_close(train(optimizer, params, grads, update), expected, 1e-6)
