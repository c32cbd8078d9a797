"""`as_optax` in Flax, NNX, Equinox and Optax's own combinators."""

import subprocess
import sys

import attrs
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax_loops as loops
import pytest
from optax_loops import assert_close

import typedopt as to
from typedopt.adapters.optax import as_optax, eval_params, state_of

pytestmark = pytest.mark.slow

PARAMS = {"w": jnp.array([1.0, -2.0]), "b": jnp.array(0.5)}


def train(tx, params=PARAMS, steps=4, apply=optax.apply_updates, **extra):
    """Descend ½‖θ‖²."""

    def step(carried, _):
        updates, state = tx.update(carried[1], *carried, **extra)
        return (state, apply(carried[1], updates)), None

    return jax.lax.scan(step, (tx.init(params), params), length=steps)[0]


def average_of_parameters(decay):
    def update(updates, average, params):
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - decay)

    return optax.GradientTransformation(lambda params: params, update)


@pytest.mark.parametrize("library", loops.LIBRARIES)
def test_clipped_adamw_with_a_mask_follows_optax_and_its_average_is_in_reach(library):
    averaged = to.MovingAverage(loops.CLIPPED, 0.5)
    opt_state, params = library(optax.chain(optax.identity(), as_optax(averaged)))
    (_, average), expected = library(optax.chain(loops.THEIRS, average_of_parameters(0.5)))
    assert_close(params, expected)
    assert state_of(opt_state).step == loops.STEPS
    assert state_of(opt_state).inner.grad_norm > 1
    assert_close(
        jax.tree.leaves(eval_params(averaged, opt_state, params)), jax.tree.leaves(average)
    )


@pytest.mark.parametrize("library", loops.LIBRARIES)
def test_moments_in_8_bits_follow_optax(library):
    opt_state, params = library(as_optax(to.Quantized(loops.CLIPPED, min_size=0)))
    assert_close(params, library(loops.THEIRS)[1], atol=0.04)  # The weights move by up to 0.3.
    assert {each.dtype.name for each in jax.tree.leaves(state_of(opt_state).inner.inner.v)} == {
        "uint8"
    }


def test_four_devices():
    subprocess.run([sys.executable, loops.__file__], check=True, timeout=600)


def test_updates_are_the_move_and_a_chain_may_rescale_them():
    tiny = optax.chain(as_optax(to.AdamW(lr=1e-12, weight_decay=0.1)), optax.scale(1e11))
    assert_close(train(tiny)[1], train(optax.adamw(0.1, weight_decay=0.1))[1])


@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_of_16_bit_parameters_add_up(dtype, apply):
    found = train(as_optax(to.Lion(lr=1e-4)), jnp.ones(3, dtype), 1250, apply)[1]
    assert (found.dtype, found.tolist()) == (dtype, [0.875] * 3)


def test_a_chain_may_rescale_the_updates_of_16_bit_parameters():
    tx = optax.chain(as_optax(to.Lion(lr=2**-14)), optax.scale(2))
    assert train(tx, jnp.ones(3, "bfloat16"), 1024)[1].tolist() == [0.875] * 3


def test_extra_arguments_give_a_weight_and_hyperparameters():
    tx = optax.chain(as_optax(to.Accumulate(to.SGD(), 2)))
    params = jnp.zeros(())

    @jax.jit
    def update(grad, state, weight):
        return tx.update(grad, state, params, weight=weight, lr=weight / 2, value=0.0)

    first, state = update(1.0, tx.init(params), 3)
    assert (first, update(5.0, state, 1)[0]) == (0, -1)


@pytest.mark.parametrize(
    "around",
    [
        lambda make: optax.MultiSteps(make(0.1), 2),
        lambda make: optax.apply_if_finite(make(0.1), 1),
        lambda make: optax.inject_hyperparams(make)(optax.linear_schedule(0.1, 0, 5)),
        lambda make: optax.partition(
            {"used": make(0.1), "idle": make(0.2), "held": optax.set_to_zero()},
            {"w": "used", "b": "held"},
        ),
    ],
    ids=["MultiSteps", "apply_if_finite", "inject_hyperparams", "partition"],
)
def test_optaxs_combinators_take_it(around):
    found = train(around(lambda lr: as_optax(to.Adam(lr=lr))))[1]
    assert_close(found, train(around(lambda lr: optax.adam(lr)))[1])


@pytest.mark.parametrize("library", loops.LIBRARIES)
def test_the_average_of_a_part_is_in_reach(library):
    def matrices_by(tx):
        return optax.partition(
            {"2": tx, "1": optax.sgd(0.1)},
            lambda params: jax.tree.map(lambda leaf: str(leaf.ndim), params),
        )

    averaged = to.MovingAverage(to.MultiOptimizer({".": to.SGD(lr=0.1)}), 0.5)
    opt_state, params = library(matrices_by(as_optax(averaged)))
    (_, average), _ = library(optax.chain(optax.sgd(0.1), average_of_parameters(0.5)))
    found = eval_params(averaged, opt_state, params)
    assert jax.tree.structure(found) == jax.tree.structure(params)
    for point, mean, last in zip(*map(jax.tree.leaves, (found, average, params)), strict=True):
        assert_close(point, mean if point.ndim == 2 else last)


def test_a_whole_branch_may_be_masked():
    opt, params = to.ScheduleFreeSGD(lr=0.1), {"w": PARAMS["w"], "held": PARAMS}
    state, new = train(optax.masked(as_optax(opt), {"w": True, "held": False}), params)
    alone = eval_params(opt, *train(as_optax(opt), PARAMS["w"]))
    assert_close(eval_params(opt, state, new), new | {"w": alone})


@pytest.mark.parametrize("opt", [to.Muon(), to.SOAP()], ids=["Muon", "SOAP"])
def test_a_user_may_forbid_rank_promotion(opt):
    with jax.numpy_rank_promotion("raise"):
        assert train(as_optax(opt), jnp.eye(3, 2))[0].step == 4


@attrs.frozen(eq=False)
class _Empty(to.State):
    pass


@attrs.frozen
class _Informed(to.Optimizer):
    inputs = (to.rules.Input("loss"), to.rules.Input("curvature", tree=True))

    def init(self, params):
        return _Empty()

    def rule(self, grad, state, param, step):
        return state, param - step.input("loss") * grad / step.input("curvature")


def test_extra_arguments_give_a_rules_inputs():
    tx, params = as_optax(_Informed()), np.ones(2, np.float32)

    def update(grad):
        return tx.update(grad, tx.init(params), params, value=grad[0], curvature=4 * params)[0]

    for each in (update, jax.jit(update)):
        assert each(jnp.array([2.0, 1.0])).tolist() == [-1, -0.5]


def test_tree_map_params_finds_the_slots():
    tx = as_optax(to.ClipByGlobalNorm(to.Adam()))
    names = {"w": "w", "b": "b"}
    mapped = optax.tree_map_params(tx, lambda _, name: name, tx.init(PARAMS), names)
    assert mapped.inner.m == mapped.inner.v == names


def test_the_parameters_may_be_left_out_unless_the_step_reads_them():
    tx, theirs = as_optax(to.Adam(lr=0.1)), optax.adam(0.1)
    for update in (tx.update, jax.jit(tx.update)):
        assert_close(
            update(PARAMS, tx.init(PARAMS))[0], theirs.update(PARAMS, theirs.init(PARAMS))[0]
        )
    tx = as_optax(to.AdamW())
    with pytest.raises(to.TreeError, match=r"call update\(grads, state, params\)"):
        tx.update(PARAMS, tx.init(PARAMS))


def test_a_whole_equinox_model_may_be_passed_though_only_a_part_trains():
    key, tx = jax.random.key(0), as_optax(to.AdamW(lr=0.1, weight_decay=0))
    layers = [eqx.nn.Linear(2, 2, key=key), eqx.nn.Dropout(0.25), eqx.nn.Lambda(jnp.tanh)]
    model = eqx.nn.Sequential(layers)
    part = eqx.filter(model, lambda leaf: eqx.is_array(leaf) and leaf.ndim == 1)

    @eqx.filter_jit
    def step(model, state):
        return eqx.apply_updates(model, tx.update(part, state, model)[0])

    new = step(model, tx.init(part))
    assert_close(new[0].bias, model[0].bias - 0.1 * np.sign(model[0].bias))
    assert eqx.tree_equal(new, eqx.tree_at(lambda each: each[0].bias, model, new[0].bias))


def test_leaves_that_are_not_trained_do_not_move():
    params = PARAMS | {"count": jnp.array(3)}
    grads = jax.grad(lambda each: each["w"].sum() + each["b"], allow_int=True)(params)
    tx = as_optax(to.MultiOptimizer({"w": to.SGD(lr=1.0)}, to.Frozen()))
    new = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert jax.tree.map(lambda leaf: leaf.tolist(), new) == {"w": [0, -3], "b": 0.5, "count": 3}


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="takes a typedopt optimizer"):
        as_optax(optax.adam(0.1))
    with pytest.raises(to.TreeError, match="found 0"):
        state_of(optax.adam(0.1).init(PARAMS))
    adam = to.Adam()
    tx = as_optax(adam)
    with pytest.raises(TypeError, match="the stack that as_optax was given"):
        eval_params(tx, tx.init(PARAMS), PARAMS)
    with pytest.raises(TypeError, match=r"give it as_optax\(optimizer\)"):
        adam.update(PARAMS, adam.init(PARAMS), PARAMS)


@pytest.mark.parametrize(("low", "high"), [(1e-8, 0.1), (-0.3, -1e-8)])
def test_no_rounding_takes_a_parameter_out_of_its_box(low, high):
    start = jnp.linspace(-3, 3, 400)
    tx = as_optax(to.MovingAverage(to.ProjectToBox(to.SGD(lr=1.0), low, high)))

    @jax.jit
    def step(params, grads):
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    for push, bound in [(10, low), (-10, high)]:
        params = step(start, jnp.full(400, push, "float32"))
        assert np.float32(low) <= params.min() <= params.max() <= np.float32(high)
        np.testing.assert_allclose(params, bound, atol=1e-6)
