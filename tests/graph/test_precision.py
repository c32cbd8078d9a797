"""16-bit parameters, gradients and slots, and complex parameters."""

import os
import subprocess
import sys

import attrs
import ml_dtypes
import numpy as np
import pytest
import torch
from catalog import EVERYTHING, name_of

import typedopt as to
from typedopt.rules import Optimizer, State

BF16 = ml_dtypes.bfloat16
HALVES = [BF16, np.float16]
UPDATES = [to.Optimizer.update, to.reference_update]


def run(optimizer, params, grads, update=to.Optimizer.update):
    state = optimizer.init(params)
    for grad in grads:
        state, params = update(optimizer, to.Grad(grad), state, params)
    return state, params


def wide(array):
    return np.asarray(array, np.float32)


@attrs.frozen(eq=False)
class CopyState(State):
    pass


@attrs.frozen
class Copy(Optimizer):
    """Sets the parameter to the gradient, which shows the conversions."""

    def init(self, params):
        return CopyState()

    def rule(self, grad, state, param, step):
        return state, grad


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_are_exact_for_every_value(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    _, widened = run(Copy(), np.ones(2**16, np.float32), [every])
    np.testing.assert_array_equal(widened, wide(every))
    np.testing.assert_array_equal(np.signbit(widened), np.signbit(wide(every)))

    # Each value, each tie between two neighbours, and the floats on either side of that.
    with np.errstate(all="ignore"):
        ties = wide(every[:-1]) / 2 + wide(every[1:]) / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        odd_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
        extremes = np.float32([65519.99, 65520, 1e30, 3.4e38, -3.4e38])
        values = np.concatenate([wide(every), ties, *near, odd_nans, extremes])
        expected = values.astype(dtype)
    _, narrowed = run(Copy(), np.ones(len(values), dtype), [values])
    np.testing.assert_array_equal(wide(narrowed), wide(expected))


@pytest.mark.slow
@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="already running for another processor")
def test_conversions_need_no_special_instructions():
    test = f"{__file__}::{test_conversions_are_exact_for_every_value.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", test]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    assert done.returncode == 0


@pytest.mark.parametrize("update", UPDATES)
class TestPitfalls:
    def test_eps_does_not_vanish_in_float16(self, update):
        _, param = run(to.Adam(), np.ones(3, np.float16), [np.zeros(3, np.float16)], update)
        assert param.tolist() == [1, 1, 1]

    def test_small_updates_add_up(self, update):
        _, param = run(to.SGD(lr=1e-3), np.ones(1, BF16), [np.ones(1, BF16)] * 100, update)
        assert param.dtype == BF16
        assert float(param[0]) == 0.8984375

    def test_beta2_does_not_round_to_one(self, update):
        state, param = run(to.Adam(lr=0.1), np.ones(1, BF16), [np.ones(1, BF16)] * 3, update)
        assert param[0] == BF16(0.7)
        assert state.v.dtype == np.float32

    def test_complex_is_a_pair_of_reals(self, update):
        _, param = run(to.Adam(lr=0.1), np.zeros(1, complex), [np.array([3 + 4j])], update)
        assert param[0] == pytest.approx(-0.1 - 0.1j)


@pytest.mark.parametrize(
    "optimizer", [e for e in EVERYTHING if not isinstance(e, to.StochasticRounding)], ids=name_of
)
def test_a_mixed_tree_follows_float32(optimizer):
    random = np.random.default_rng(0)
    dtypes = {"bfloat16": BF16, "float16": np.float16}

    def draw():
        return {name: random.normal(size=(5, 7)).astype(dtype) for name, dtype in dtypes.items()}

    def widened(tree):
        return {name: wide(leaf) for name, leaf in tree.items()}

    params, grads = draw(), [draw() for _ in range(8)]
    exact = run(optimizer, widened(params), map(widened, grads))
    for update in UPDATES:
        got = run(optimizer, params, grads, update)[1]
        for name, dtype in dtypes.items():
            assert got[name].dtype == dtype
            half_a_unit = float(ml_dtypes.finfo(dtype).eps) / 2
            np.testing.assert_allclose(wide(got[name]), exact[1][name], half_a_unit, 1e-4)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_residual_is_about_as_precise_as_float32(dtype):
    start = np.array([1, -3, 0, 1e-5, 1000], dtype)
    moves = wide(abs(start)) * 2e-6 + 1e-9
    _, param = run(to.SGD(lr=1), start, [moves] * 5000)
    np.testing.assert_allclose(wide(param), wide(start) - 5000 * moves, 2**-8, 1e-7)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_edit_of_the_weights_is_not_undone(dtype):
    optimizer = to.SGD(lr=1)
    state, param = run(optimizer, np.full(4, 1000, dtype), [np.full(4, 0.2, np.float32)])
    param[:] = [0, 1, -0.001, 60000]
    edited = param.copy()
    optimizer.update_inplace(to.Grad(np.zeros(4, dtype)), state, param)
    np.testing.assert_array_equal(param, edited)


def test_slow_weights_averages_and_sums_keep_full_precision():
    inner = to.Accumulate(to.MovingAverage(to.Lookahead(to.Adam())), 2)
    optimizer = to.HalfPrecisionState(inner)
    state, param = run(optimizer, np.ones(3, BF16), [np.ones(3, BF16)] * 2)
    kept = [state.inner.total, state.inner.inner.average, state.inner.inner.inner.slow]
    assert [each.dtype for each in kept] == [np.float32] * 3
    assert to.find(state, to.AdamState).v.dtype == BF16
    assert optimizer.eval_params(state, param).dtype == BF16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("update", UPDATES)
def test_torch_tensors_follow_master_weights(dtype, update):
    random = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(51, 6, 9, generator=random).to(dtype)
    master = start.float()
    peer = torch.optim.AdamW([master])
    for grad in grads:
        master.grad = grad.float()
        peer.step()
    _, param = run(to.AdamW(), start, grads, update)
    torch.testing.assert_close(param.float(), master, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


def test_repeated_sparse_rows_are_added_in_float32():
    grad = to.SparseRows([1] * 1000, np.ones((1000, 2), BF16))
    state, param = run(to.Adagrad(lr=1), np.zeros((3, 2), BF16), [grad])
    assert state.accumulator[:, 0].tolist() == [0, 1e6, 0]
    assert wide(param[:, 0]).tolist() == [0, -1, 0]
    assert to.Grad(grad).norm() == pytest.approx(1000 * 2**0.5)


class TestHalfPrecisionState:
    optimizer = to.HalfPrecisionState(to.Adam(lr=0.01))

    def test_the_second_moment_decays_without_bias(self):
        ones = np.ones(4096, np.float32)
        first = run(self.optimizer, ones, [ones])[0].inner.v
        last = run(self.optimizer, ones, [ones] + [0 * ones] * 1000)[0].inner.v
        assert wide(first).mean() == pytest.approx(0.001, rel=1e-4)
        assert wide(last).mean() == pytest.approx(0.001 * 0.999**1000, rel=0.015)
        # No element is left behind: a random walk of 1000 roundings stays within this.
        np.testing.assert_allclose(wide(last), 0.001 * 0.999**1000, rtol=0.35)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
    def test_the_noise_is_the_oracle_s_in_any_layout(self, dtype):
        param, *grads = np.random.default_rng(0).normal(size=(4, 70, 31, 33)).astype(dtype)
        expected, _ = run(self.optimizer, param, grads, to.reference_update)
        for layout in (param, np.asfortranarray(param)):
            state, _ = run(self.optimizer, layout, grads)
            np.testing.assert_array_equal(state.inner.m, expected.inner.m)
            np.testing.assert_array_equal(state.inner.v, expected.inner.v)

    def test_sparse_rows_get_the_noise_of_dense_ones(self):
        optimizer = to.HalfPrecisionState(to.Adagrad())
        dense = np.zeros((9, 20), np.float32)
        dense[[2, 7]] = np.random.default_rng(0).normal(size=(2, 20))
        sparse = to.SparseRows([7, 2], dense[[7, 2]])
        states = [run(optimizer, np.ones_like(dense), [grad] * 3)[0] for grad in (dense, sparse)]
        np.testing.assert_array_equal(*(state.inner.accumulator for state in states))

    def test_the_noise_differs_by_seed_and_by_leaf(self):
        tree = dict.fromkeys("ab", np.full(1000, 0.123, np.float32))
        params = {name: leaf.copy() for name, leaf in tree.items()}
        one, other = (
            run(to.replace(self.optimizer, seed=seed), params, [tree])[0].inner.m for seed in (0, 1)
        )
        assert (one["a"] != one["b"]).any()
        assert (one["a"] != other["a"]).any()

    @pytest.mark.parametrize("update", UPDATES)
    def test_infinity_and_nan_are_kept(self, update):
        grad = np.float32([np.nan, np.inf, -np.inf, 0])
        state, _ = run(self.optimizer, np.ones(4, np.float32), [grad], update)
        np.testing.assert_array_equal(wide(state.inner.m), grad)


def test_a_complex_gradient_from_torch_descends():
    target = torch.tensor([1 + 2j, -3j])
    param = torch.zeros(2, dtype=torch.complex64, requires_grad=True)

    def gradient(at):
        return to.Grad(torch.autograd.grad((at - target).abs().square().sum(), at)[0])

    points = to.SGD(lr=0.5).iterate(param, gradient)
    next(points)
    torch.testing.assert_close(next(points).params, target)


def test_a_bfloat16_scalar_is_a_number(tmp_path):
    optimizer = to.HalfPrecisionState(to.Adam(lr=0.5))
    state, params = run(optimizer, [1.0, BF16(3)], [[1.0, BF16(1)]])
    to.save(tmp_path / "run", optimizer, state, params)
    assert to.load(tmp_path / "run", optimizer, [0.0, BF16(0)])[1] == pytest.approx([0.5, 2.5])
