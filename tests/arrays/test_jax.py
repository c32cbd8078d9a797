"""The pure update on JAX arrays: eagerly, under `jit`, `scan`, `vmap` and `grad`."""

import math

import attrs
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from catalog import EVERYTHING, name_of
from test_schedules import EXAMPLES as SCHEDULES

import typedopt as to
from typedopt.api.optimizer import reference_update
from typedopt.spec.state import APPLIED, clock_of, state_layers

pytestmark = pytest.mark.slow

SHAPES = {"kernel": (4, 3), "bias": (3,)}


def draw(seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}


def on_jax(tree):
    return jax.tree.map(jnp.asarray, tree)


def run(update, opt, params, grads, state=None):
    state = opt.init(params) if state is None else state
    for each in grads:
        state, params = update(to.Grad(each), state, params)
    return state, params


def on_both(opt, params, grads, compile=jax.jit):
    """Take the same steps on JAX and, one operation at a time, on NumPy."""
    ours = run(compile(opt.update), opt, on_jax(params), map(on_jax, grads))
    return ours, run(lambda *args: reference_update(opt, *args), opt, params, grads)


def assert_close(found, expected, tolerance=2e-5):
    for name, leaf in expected.items():
        assert isinstance(found[name], jax.Array)
        assert found[name].dtype == leaf.dtype
        wide = [np.asarray(each, np.complex128) for each in (found[name], leaf)]
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


def at_step(state, step):
    """Return a state whose layers have all applied so many updates."""

    def moved(path, leaf):
        is_clock = getattr(path[-1], "name", None) == "_clock"
        return jnp.full_like(leaf, step).at[APPLIED].set(1) if is_clock else leaf

    return jax.tree.map_with_path(moved, state)


@pytest.mark.parametrize("opt", EVERYTHING, ids=name_of)
def test_every_optimizer_under_jit_follows_numpy(opt):
    (state, params), (expected_state, expected) = on_both(opt, draw(0), [*map(draw, range(1, 9))])
    assert_close(params, expected, 1e-4)
    assert (state.step, state.applied) == (expected_state.step, expected_state.applied)


STACK = to.MovingAverage(to.Lookahead(to.ClipByGlobalNorm(to.AdamW(lr=0.1)), sync_period=2), 0.5)


def test_scan_with_donation_and_eval_params():
    grads = [draw(seed) for seed in range(1, 6)]

    def train(carried, batches):
        return jax.lax.scan(lambda c, g: (STACK.update(to.Grad(g), *c), None), carried, batches)[0]

    params, batches = on_jax(draw(0)), jax.tree.map(lambda *each: jnp.stack(each), *grads)
    with jax.checking_leaks():
        state, params = jax.jit(train, donate_argnums=0)((STACK.init(params), params), batches)
    expected = run(STACK.update, STACK, draw(0), grads)
    assert_close(params, expected[1])
    for evaluate in (STACK.eval_params, jax.jit(STACK.eval_params)):
        assert_close(evaluate(state, params), STACK.eval_params(*expected))


def test_vmap_and_grad_go_through_an_update():
    opt = to.SGD(lr=0.1, momentum=0.5)

    def two_steps(g):
        return run(opt.update, opt, jnp.ones(()), [g, g])[1]

    np.testing.assert_allclose(jax.vmap(two_steps)(jnp.array([1.0, 2.0])), [0.75, 0.5])
    assert jax.grad(two_steps)(1.0) == pytest.approx(-0.25)


def test_eager_steps_with_changing_numbers_compile_once(caplog):
    params, grad = jnp.ones(5), to.Grad(jnp.ones(5))
    state = to.Lion().init(params)
    with jax.log_compiles():
        for lr in (0.1, 0.2, 1.0):
            state, params = to.Lion(lr=lr, beta1=lr / 2).update(grad, state, params)
    assert sum(line.startswith("Compiling") for line in caplog.messages) == 1
    np.testing.assert_allclose(params, -0.3, rtol=1e-6)


def test_a_number_that_decides_a_branch_may_change():
    params = {"w": jnp.ones(2)}
    for decay, average in [(0.5, 0.95), (0.0, 0.9), (0.75, 0.975)]:
        opt = to.MovingAverage(to.SGD(lr=0.1), lambda _, decay=decay: decay)
        result = run(opt.update, opt, params, [params])
        np.testing.assert_allclose(opt.eval_params(*result)["w"], average)


def test_in_place_is_refused():
    opt, params = to.SGD(), on_jax(draw(0))
    with pytest.raises(to.TreeError, match=r"is a JAX array, so update_inplace .* use update"):
        opt.update_inplace(to.Grad(params), opt.init(params), params)


def test_missing_gradients_frozen_leaves_and_groups():
    opt = to.MultiOptimizer({"[ac]": to.Adam(lr=0.1), "b": to.NAdam(lr=0.1)}, to.Frozen())
    params = {name: draw(seed)["bias"] for seed, name in enumerate("abcd")}
    grads = [params | {"a": None}, params, params | {"b": None}, params]
    (state, found), (expected_state, expected) = on_both(opt, params, grads)
    assert_close(found, expected)
    for ours, theirs in zip(state_layers(state), state_layers(expected_state), strict=True):
        assert clock_of(ours).tolist() == clock_of(theirs).tolist()


@pytest.mark.parametrize(
    "opt",
    [
        to.MovingAverage(to.ClipByGlobalNorm(to.LAMB(lr=0.1, weight_decay=0.1))),
        to.HalfPrecisionState(to.NAdam(lr=0.1)),
        to.SkipNonFinite(to.Adafactor()),
    ],
    ids=name_of,
)
def test_many_leaves_share_traces_and_keep_their_own_counts(opt):
    def tree(seed):
        return {f"{name}{n}": leaf for n in range(10) for name, leaf in draw(seed + n).items()}

    grads = [tree(20) | {"bias3": None, "kernel7": None}, tree(40)]
    (_, found), (_, expected) = on_both(opt, tree(0), grads)
    assert_close(found, expected, 1e-3 if isinstance(opt, to.HalfPrecisionState) else 2e-5)


def test_other_leaves_pass_through():
    opt, params = to.SGD(lr=0.5), {"w": jnp.ones(2), "n": jnp.arange(2), "key": jax.random.key(0)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    _, new = run(opt.update, opt, params, [grads])
    assert (new["w"].tolist(), new["n"].tolist()) == ([0.5, 0.5], [0, 1])


def test_numpy_leaves_mix_in():
    opt, params = to.Adam(lr=0.5), {"w": jnp.ones(2), "x": np.ones(2), "y": 1.0}
    state, new = run(opt.update, opt, params, [params])
    assert [type(new[name]) for name in "xy"] == [np.ndarray, float]
    np.testing.assert_allclose(np.hstack(list(new.values())), 0.5, rtol=1e-6)
    new = jax.jit(lambda w: opt.update(to.Grad(params | {"w": w}), state, params)[1])(params["w"])
    np.testing.assert_allclose(np.hstack(list(new.values())), 0.5, rtol=1e-6)


@attrs.frozen(eq=False)
class _DriftState(to.State):
    total: object


@attrs.frozen
class _Drift(to.Optimizer):
    def init(self, params):
        return _DriftState(to.rules.zeros_like(params))

    def rule(self, grad, state, param, step):
        return _DriftState(state.total + grad), param - (state.total + grad) / step.size


def test_a_users_state_is_a_pytree():
    opt = _Drift()
    _, params = run(jax.jit(opt.update), opt, jnp.zeros(2), [jnp.ones(2)] * 2)
    assert params.tolist() == [-1.5, -1.5]


@pytest.mark.parametrize(
    "lr",
    [
        optax.cosine_decay_schedule(0.1, 6),
        lambda step: 0.1 / (1 + step),
        lambda _: 0.1,
    ],
)
def test_functions_see_the_traced_step(lr):
    opt = to.SGD(lr=lr)
    for update in (jax.jit(opt.update), opt.update):
        _, params = run(update, opt, jnp.zeros(()), [jnp.ones(())] * 5)
        assert params == pytest.approx(-sum(float(lr(step)) for step in range(5)), rel=1e-6)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: type(each).__name__)
def test_every_schedule_is_traced_into_the_step(schedule):
    opt, zero = to.SGD(lr=schedule), jnp.zeros(())

    def step(state, _):
        return opt.update(to.Grad(zero - 1), state, zero)

    rates = jax.lax.scan(step, opt.init(zero), length=60)[1]
    np.testing.assert_allclose(rates, [*map(schedule, range(60))], rtol=1e-5, atol=1e-7)


def test_a_state_that_jit_closes_over_has_a_real_step():
    opt, params = to.SGD(lr=lambda step: 0.5 if step < 3 else 0.1), jnp.ones(())
    state = opt.init(params)
    assert jax.jit(lambda g: opt.update(to.Grad(g), state, params)[1])(params) == 0.5


def test_results_share_no_buffer_so_all_can_be_donated():
    opt = to.MovingAverage(to.MultiOptimizer({"b": to.Frozen()}, to.Adam()), 0.0)
    params = {name: jnp.ones(2) for name in "abc"}
    state = opt.init(params)
    new = opt.update(to.Grad(params | {"c": None}), state, params)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((state, params, new))]
    assert len(set(buffers)) == len(buffers)


def test_a_traced_rate_leaks_into_no_plan():
    def step(lr, params):
        opt = to.SGD(lr=lambda _: lr)
        return opt.update(to.Grad(params), opt.init(params), params)[1]

    with jax.checking_leaks():
        assert [jax.jit(step)(lr, jnp.ones(())) for lr in (0.5, 0.25)] == [0.5, 0.75]


@pytest.mark.parametrize("lr", [lambda step: 0.1 if step < 3 else 0.01, math.cos, np.cos])
def test_a_function_that_needs_a_real_step_gets_a_clear_error(lr):
    opt = to.SGD(lr=lr)
    with pytest.raises(to.HyperparameterError, match=r"SGD\.lr is a function that fails on the"):
        run(jax.jit(opt.update), opt, jnp.ones(2), [jnp.ones(2)])


@pytest.mark.parametrize("beta2", [0.999, 0.9999, 0.999999])
def test_bias_correction_is_accurate_in_float32(beta2):
    opt = to.Adam(lr=1.0, beta2=beta2, eps=0)
    _, params = run(jax.jit(opt.update), opt, jnp.zeros(()), [jnp.ones(())] * 3)
    assert params == pytest.approx(-3, rel=5e-7)


@pytest.mark.parametrize(("period", "start"), [(49, 47), (3, 2**24), (5, 2**30 + 2)])
def test_counts_and_periods_stay_exact(period, start):
    opt, params = to.Lookahead(to.SGD(lr=1.0), period, 0.5), jnp.zeros(())
    state, update = at_step(opt.init(params), start), jax.jit(opt.update)
    for step in range(start + 1, start + 7):
        slow = state.slow
        state, params = update(to.Grad(jnp.ones(())), state, params)
        assert (state.step, state.inner.step) == (step, step)
        assert bool(state.slow != slow) == (step % period == 0)


def test_x64_keeps_float64():
    with jax.enable_x64():
        (_, found), (_, expected) = on_both(STACK, draw(0, "f8"), [draw(1, "f8"), draw(2, "f8")])
        assert_close(found, expected, 1e-14)


@pytest.mark.parametrize(
    ("dtype", "start", "lr"), [("bfloat16", 1, 1e-3), ("float16", 1, 1e-4), ("float16", 1e-5, 1e-8)]
)
def test_small_updates_of_16_bit_leaves_add_up_in_one_compiled_loop(dtype, start, lr):
    opt, params = to.SGD(lr=lr), jnp.full(3, start, dtype)

    def step(_, carried):
        return opt.update(to.Grad(jnp.ones(3, dtype)), *carried)

    _, found = jax.lax.fori_loop(0, 100, step, (opt.init(params), params))
    assert found.tolist() == [np.array(float(params[0]) - 100 * lr, dtype)] * 3


def test_half_precision_state_rounds_as_the_kernels_do():
    opt = to.HalfPrecisionState(to.SGD(lr=0.5, momentum=0.5), seed=7)
    grads = [{"w": np.random.default_rng(n).random(70_000, np.float32)} for n in range(3)]
    state, _ = run(jax.jit(opt.update), opt, on_jax(grads[0]), map(on_jax, grads))
    expected, _ = run(opt.update, opt, grads[0], grads)
    assert state.inner.momentum["w"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(state.inner.momentum["w"], expected.inner.momentum["w"])


def test_moments_in_8_bits_have_the_kernels_bytes():
    opt = to.Quantized(to.SGD(lr=0.5, momentum=0.5), seed=7)
    draw = np.random.default_rng(0).standard_normal
    grads = [{"a": draw((70, 99), np.float32), "b": draw((70, 64), np.float32)} for _ in range(3)]
    found = run(jax.jit(opt.update), opt, on_jax(grads[0]), map(on_jax, grads))
    expected = run(opt.update, opt, grads[0], grads)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    moments = [each[0].inner.momentum for each in (found, expected)]
    assert_close(jax.jit(to.dequantized)(moments[0]), to.dequantized(moments[1]), 0)


def test_complex_leaves_are_pairs_of_reals():
    opt = to.Adam(lr=0.1)
    _, params = run(jax.jit(opt.update), opt, jnp.zeros(2, "complex64"), [jnp.full(2, 3 + 4j)])
    np.testing.assert_allclose(params, -0.1 - 0.1j, rtol=1e-6)


@pytest.mark.parametrize(
    "opt", [to.Lion(), to.SGD(lr=0), to.ClipByValue(to.Adamax(), 1)], ids=name_of
)
def test_nan_is_not_hidden(opt):
    _, params = run(jax.jit(opt.update), opt, jnp.ones(2), [jnp.array([np.nan, 1])])
    assert np.isnan(params).tolist() == [True, False]


def test_loss_scale_skips_an_overflow_under_jit():
    opt, params = to.LossScale(to.SGD(lr=0.1), initial_scale=8), jnp.ones(())

    @jax.jit
    def step(slope, state, params):
        grad = jax.grad(lambda p: to.scale_loss(slope * p, state))(params)
        return opt.update(to.Grad(grad), state, params)

    state, params = step(np.inf, opt.init(params), params)
    assert (state.applied, state.scale, params) == (False, 4, 1)
    assert step(1.0, state, params)[1] == pytest.approx(0.9)


@pytest.mark.parametrize("opt", [to.Adagrad(lr=0.5), to.LazyRows(to.Adam(lr=0.1))], ids=name_of)
def test_sparse_rows_under_jit(opt):
    table, values = draw(0)["kernel"], draw(1)["kernel"][:3]
    listed = [np.array([0, 2, 0]), np.array([1, 1, 3])]
    _, expected = run(opt.update, opt, table, [to.SparseRows(each, values) for each in listed])

    @jax.jit
    def made_inside(grad, state, params):
        half = to.Grad(to.SparseRows(grad.tree, jnp.asarray(values))) * jnp.float32(0.5)
        return opt.update(half + half, state, params)

    given = [to.SparseRows(each, jnp.asarray(values)) for each in listed]
    for update, grads in [(made_inside, listed), (jax.jit(opt.update), given), (opt.update, given)]:
        assert_close({"": run(update, opt, jnp.asarray(table), grads)[1]}, {"": expected})


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_out_of_range_is_refused_or_else_nan(row):
    opt, table = to.LazyRows(to.SGD()), jnp.ones((4, 3))
    grads = [to.SparseRows(jnp.array([row]), jnp.ones((1, 3)))]
    with pytest.raises(to.TreeError, match=f"lists row {row}"):
        run(opt.update, opt, table, grads)
    assert np.isnan(run(jax.jit(opt.update), opt, table, grads)[1]).all()


def test_a_checkpoint_resumes_exactly_and_moves_to_numpy(tmp_path):
    path, update = tmp_path / "run.safetensors", jax.jit(STACK.update)
    start, grads = on_jax(draw(0, "bfloat16")), [on_jax(draw(seed)) for seed in range(1, 6)]
    to.save(path, STACK, *run(update, STACK, start, grads[:3]))
    state, params = to.load(path, STACK, start)
    resumed, whole = run(update, STACK, params, grads[3:], state), run(update, STACK, start, grads)
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert to.load(path, STACK, draw(0, "bfloat16"))[0].step == 3


def test_scalar_work_does_not_grow_with_the_leaves():
    def operations(leaves):
        opt, params = to.Adam(), [jnp.ones(2)] * leaves
        text = jax.jit(opt.update).lower(to.Grad(params), opt.init(params), params).as_text()
        assert "stablehlo.select" not in text
        return text.count("stablehlo.exponential")

    assert operations(1) == operations(10) > 0


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_an_integer_leaf_is_carried_through_gradient_arithmetic_and_a_step(transform):
    optimizer = to.SGD(lr=0.25)

    def step(params):
        grads = to.Grad(jax.grad(lambda p: p["w"].sum(), allow_int=True)(params))
        return optimizer.update(grads + 2 * grads, optimizer.init(params), params)[1]

    moved = transform(step)({"w": jnp.ones(2), "n": jnp.arange(2)})
    assert (moved["w"].tolist(), moved["n"].tolist()) == ([0.25, 0.25], [0, 1])


@pytest.mark.parametrize("wrapper", [to.ClipByGlobalNorm, to.ClipByNorm])
@pytest.mark.parametrize(("size", "limit"), [(1e20, 1.0), (1e37, 10.0), (1e-25, 1e-26)])
def test_a_norm_whose_square_is_out_of_float32s_range(wrapper, size, limit):
    opt, params = wrapper(to.SGD(lr=1.0), limit, eps=0), {"w": jnp.zeros(2), "b": jnp.zeros(1)}
    grads = to.Grad({"w": size * jnp.array([3.0, 4.0]), "b": None})
    _, moved = jax.jit(opt.update)(grads, opt.init(params), params)
    np.testing.assert_allclose(moved["w"], [-0.6 * limit, -0.8 * limit], rtol=1e-5)
    np.testing.assert_allclose(jax.jit(to.Grad.norm)(grads), 5 * size, rtol=1e-5)
