"""Moments in 8 bits. Expected values come from the format's definition and from float32 runs."""

import ml_dtypes
import numpy as np
import pytest
import torch
from catalog import OPTIMIZER_CLASSES, examples, name_of
from stepping import UPDATES, assert_close, bits, in_place, train

import typedopt as to
from typedopt.arrays.blocks import from_blocks, to_blocks

ADAM = to.Adam(lr=1e-3)
QUANTIZED = to.Quantized(ADAM, min_size=0)


def noise(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ranks(fine):
    """The numbers of a block whose top is 1: eighths of a binade, and then halves."""
    steps = [8] * fine + [2] * 27
    found = [2.0 ** -(n + 1) * (1 + k / s) for n, s in enumerate(steps) for k in range(s)]
    return np.array([0, *sorted(found)[1:], 1], "float32")


def test_the_bytes_stand_for_the_numbers_of_the_format():
    codes, one = np.arange(256, dtype="uint8"), 128  # Twice the exponent of 4**64, over 2**127.
    unsigned, signed = (2 * from_blocks(codes, np.full(8, one + s, "uint8")) / 4 for s in (0, 1))
    np.testing.assert_array_equal(unsigned, [*ranks(25), np.nan])
    np.testing.assert_array_equal(signed[:127], ranks(9))
    np.testing.assert_array_equal(signed[128:], [*-ranks(9), np.nan])


@pytest.mark.parametrize("sign", [1, -1])
def test_converting_gives_a_nearest_number_at_any_magnitude(sign):
    values = 10.0 ** np.linspace(-20, 37, 999)[:, None] * (0.1 + abs(noise((999, 32))))
    values[:, ::2] *= sign
    kept = from_blocks(*to_blocks(values))
    np.testing.assert_allclose(kept, values, rtol=1 / 16 + 2**-8)
    np.testing.assert_array_equal(from_blocks(*to_blocks(kept)), kept)


@pytest.mark.parametrize(
    ("dtype", "most"), [("float32", 2.07), (ml_dtypes.bfloat16, 3.07), ("float16", 3.07)]
)
@pytest.mark.parametrize("shape", [(4096,), (100, 1001), (64, 64, 3, 3), (5000, 1)])
def test_the_bytes_of_a_state(shape, dtype, most):
    leaf = np.ones(shape, dtype)
    state = to.Quantized(to.AdamW()).init(leaf)
    size = sum(len(data) for kind, _, data in bits(state) if kind.itemsize == 1)
    assert most - 0.01 < size / leaf.size < most
    assert f"{size:,}" in to.describe(to.Quantized(to.AdamW()), leaf)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_small_leaves_keep_full_precision(dtype):
    params, *grads = (noise(4095, seed, dtype) for seed in range(4))
    found, plain = (train(each, params, grads) for each in (to.Quantized(ADAM), ADAM))
    assert bits([to.dequantized(found[0].inner.m), found[1]]) == bits([plain[0].m, plain[1]])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_every_way_to_step_gives_the_same_bits(dtype):
    optimizer = to.Quantized(to.SGD(lr=0.5, momentum=0.5), min_size=0)  # Its products are exact.
    params, *grads = ([noise((9, 7), s, dtype), noise(20000, s, dtype)] for s in range(4))
    grads[1][0], grads[2][1][[3, 99]] = None, (1e7, 0)
    first, *others = (bits(train(optimizer, params, grads, update)) for update in UPDATES)
    assert others == [first, first]


@pytest.mark.parametrize("update", [in_place, to.Optimizer.update])
@pytest.mark.parametrize("shape", [(150, 7, 50), (150, 5, 64)])
def test_neither_memory_order_nor_threads_change_a_bit(shape, update):
    params, *grads = (noise(shape, seed) for seed in range(4))
    expected = bits(train(QUANTIZED, params, grads))
    assert bits(train(QUANTIZED, np.asfortranarray(params), grads, update)) == expected
    before = torch.get_num_threads()
    torch.set_num_threads(3 - min(before, 2))
    try:
        assert bits(train(QUANTIZED, params, grads, update)) == expected
    finally:
        torch.set_num_threads(before)


def test_a_slowly_changing_moment_keeps_moving():
    grads = [np.full(512, 30, "float32")] + [np.zeros(512, "float32")] * 1000
    v = to.dequantized(train(QUANTIZED, grads[1], grads, in_place)[0].inner.v)
    assert v.mean() == pytest.approx(0.9 * 0.999**1000, rel=0.04)
    assert v.max() < 0.9


def test_rounding_has_no_bias_over_time():
    optimizer = to.Quantized(to.SGD(lr=0.0, momentum=1e-30), min_size=0)
    grad = np.float32([1, *(0.7 * 1.9 ** -np.arange(31))]) * np.sign(noise(32))
    state, total = optimizer.init(grad), np.zeros(32)
    for _ in range(3000):
        optimizer.update_inplace(to.Grad(grad), state, np.zeros_like(grad))
        total += to.dequantized(state.inner.momentum)
    np.testing.assert_allclose(total / 3000, grad, rtol=0.015)


def test_a_second_moment_is_never_zero_under_a_first():
    grad = np.float32(10.0 ** np.linspace(-15, 15, 32)) * np.sign(noise(32))
    state, params = train(QUANTIZED, np.zeros_like(grad), [grad] + [0 * grad] * 50)
    assert (to.dequantized(state.inner.v) > 0).all()
    assert abs(params).max() < 1.3 * abs(train(ADAM, 0 * grad, [grad] + [0 * grad] * 50)[1]).max()


@pytest.mark.parametrize("outlier", [1e3, 1e8, 1e21, 1e35, np.inf, np.nan])
def test_an_outlier_leaves_its_neighbours_learning(outlier):
    grads = [1 + 0.5 * noise((64, 32), seed) for seed in range(200)]
    grads[20][:, 7] = outlier
    found, plain = (train(each, 0 * grads[0], grads, in_place)[1] for each in (QUANTIZED, ADAM))
    ratios = np.delete(found / plain, 7, axis=1)
    assert ratios.mean() == pytest.approx(1, abs=0.05)
    assert 0.5 < ratios.min() < ratios.max() < 2
    assert np.isnan(found[:, 7]).all() != (outlier < 1e20)


def test_a_moment_that_is_not_finite_stays_so():
    grad = np.float32([np.nan, -np.inf, 2, -3])
    state, _ = train(QUANTIZED, np.zeros(4, "float32"), [grad, np.zeros(4, "float32")])
    np.testing.assert_allclose(
        to.dequantized(state.inner.m), [np.nan, np.nan, 0.18, -0.27], rtol=0.25
    )


def test_rare_rows_move_as_in_float32():
    """Rows of 12 share their blocks with frequent rows, whose gradients are far larger."""
    rng, grads = np.random.default_rng(0), []
    often = np.where(np.arange(60) % 2, 0.01, 1)[:, None]
    for _ in range(600):
        grads.append(np.float32((rng.random((60, 1)) < often) * often**2 * (1 + noise((60, 12)))))
    found, plain = (
        train(each, 0 * grads[0], grads, in_place)[1][1::2] for each in (QUANTIZED, ADAM)
    )
    assert np.linalg.norm(found - plain) < 0.2 * np.linalg.norm(plain)


@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize("inner", [to.Adagrad(lr=0.1), to.LazyRows(ADAM)], ids=name_of)
def test_sparse_gradients(inner, width):
    optimizer, params = to.Quantized(inner, min_size=0), noise((300, width))
    rows = [[299, 3, 0, 3], [], list(range(280, 5, -2)), [3]]
    grads = [to.SparseRows(each, noise((len(each), width), 1)) for each in rows]

    def result(update):  # Rows that a step skips keep their bytes, and others may say the same.
        state, new = train(optimizer, params, grads, update)
        return to.carry_over(optimizer, state, inner, new), new

    expected = result(to.reference_update)
    for update in (in_place, to.Optimizer.update):
        assert_close(result(update), expected, 1e-6)
    np.testing.assert_array_equal(expected[1][1], params[1])


@pytest.mark.slow
@pytest.mark.parametrize("inner", [examples(kind)[0] for kind in OPTIMIZER_CLASSES], ids=name_of)
def test_every_rule_minimizes_as_it_does_in_float32(inner):
    def loss_after(optimizer):
        params = {"first": noise((8, 32))}
        state = optimizer.init(params)
        for seed in range(150):
            grads = {"first": params["first"] + 0.1 * noise((8, 32), seed + 1)}
            state, params = to.reference_update(optimizer, to.Grad(grads), state, params)
        return float(np.mean(params["first"] ** 2))

    assert loss_after(to.Quantized(inner, min_size=0)) == pytest.approx(loss_after(inner), rel=0.25)


@pytest.mark.parametrize("width", [64, 20])
def test_rules_with_row_statistics_or_matrix_work(width):
    params, *grads = ({"w": noise((40, width), seed)} for seed in range(4))
    for inner in (to.AdamMini(lr=0.1), to.Muon(lr=0.1)):
        optimizer = to.Quantized(inner, min_size=0)
        expected = train(optimizer, params, grads, to.reference_update)[1]
        assert_close(train(optimizer, params, grads, in_place)[1], expected, 1e-3)


def test_small_updates_add_up_in_an_8_bit_residual():
    optimizer, ones = to.Quantized(to.SGD(lr=4e-6), min_size=0), np.ones(256, "bfloat16")
    _, params = train(optimizer, ones, [ones] * 4000, in_place)
    np.testing.assert_allclose(params.astype("float32"), 1 - 0.016, atol=2**-8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_resumes_exactly(tmp_path, dtype):
    params, *grads = (noise((50, 99), seed, dtype) for seed in range(5))
    to.save(tmp_path / "run", QUANTIZED, *train(QUANTIZED, params, grads[:2]))
    resumed = to.load(
        tmp_path / "run", to.load_optimizer(tmp_path / "run"), np.asfortranarray(params)
    )
    for grad in grads[2:]:
        in_place(QUANTIZED, to.Grad(grad), *resumed)
    assert bits(resumed) == bits(train(QUANTIZED, params, grads))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_goes_on_in_8_bits_and_back(dtype):
    params, *grads = (noise((50, 99), seed, dtype) for seed in range(5))
    state, params = train(ADAM, params, grads)
    small = to.carry_over(ADAM, state, QUANTIZED, params)
    back = to.carry_over(QUANTIZED, small, ADAM, params)
    assert small.step == back.step == 4
    np.testing.assert_array_equal(back.v, to.dequantized(small.inner.v))
    np.testing.assert_allclose(back.v, state.v, rtol=0.07)
    np.testing.assert_allclose(back.m, state.m, rtol=0.07, atol=1e-3)
    if dtype == "bfloat16":
        np.testing.assert_allclose(back._residual, state._residual, atol=32767 / 127 / 2 + 1)


def test_the_innermost_of_two_wrappers_decides():
    params, grads = [noise(64), noise(5)], [noise(64, 1), noise(5, 1)]
    inner = to.Quantized(ADAM, min_size=64)
    both, alone = (
        train(each, params, [grads], to.reference_update)[0]
        for each in (to.Quantized(inner, min_size=0), inner)
    )
    assert bits(to.dequantized(both.inner.inner.m)) == bits(to.dequantized(alone.inner.m))


@pytest.mark.parametrize("size", [-1, 1.5, None, "4096"])
def test_min_size_is_a_count(size):
    with pytest.raises(to.HyperparameterError, match="min_size must be an integer"):
        to.Quantized(ADAM, min_size=size)
