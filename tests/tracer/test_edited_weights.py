"""Users load, project and freeze weights between steps, whatever the state remembers of them."""

import attrs
import ml_dtypes
import numpy as np
import pytest
from catalog import EVERYTHING, name_of
from stepping import UPDATES, assert_close, bits, in_place, train

import typedopt as to
from typedopt import rules


@attrs.frozen(eq=False)
class DebiasedState(rules.WrapperState):
    total: object


@attrs.frozen
class Debiased(to.Optimizer):
    """A user's own average, which starts from zero and knows nothing of edits."""

    inner: to.Optimizer

    def init(self, params):
        return DebiasedState(self.inner.init(params), rules.zeros_like(params))

    def rule(self, grad, state, param, step):
        inner, param = step.update(self.inner, grad, state.wrapped, param)
        return DebiasedState(inner, 0.9 * state.total + 0.1 * param), param

    def eval_rule(self, state, param, step):
        return state.total / (1 - 0.9 ** (step.t - 1))


SGD = to.SGD(lr=0.1)
AVERAGES = [to.MovingAverage(SGD, 0.9), to.SWA(SGD, 0, 1), Debiased(SGD)]
REMEMBERING = [
    *AVERAGES,
    to.Lookahead(SGD, 2),
    to.ScheduleFreeSGD(lr=0.1),
    to.ScheduleFreeAdamW(lr=0.1),
    to.Prodigy(beta1=0.0),
    to.MovingAverage(to.Lookahead(to.ScheduleFreeSGD(lr=0.1), 2)),
]
TARGET = np.array([2.0, -1.0])


def each(optimizers):
    return pytest.mark.parametrize("optimizer", optimizers, ids=name_of)


def descend(optimizer, state, x, steps, after=lambda x: None):
    for _ in range(steps):
        optimizer.update_inplace(to.Grad(x - TARGET), state, x)
        after(x)


@each([*REMEMBERING, to.NIGT(lr=1.0)])
@pytest.mark.parametrize("update", UPDATES)
def test_a_run_starts_from_the_parameters_as_the_first_update_finds_them(optimizer, update):
    state, x = optimizer.init(np.zeros(3)), np.full(3, 5.0)
    assert_close(optimizer.eval_params(state, x), x)
    for _ in range(6):
        state, x = update(optimizer, to.Grad(np.zeros(3)), state, x)
    assert_close([x, optimizer.eval_params(state, x)], [np.full(3, 5.0)] * 2)


@each([*REMEMBERING, to.NIGT(lr=1.0, beta=0.0)])
def test_loaded_weights_stand_after_a_restart(optimizer):
    x = np.zeros(2)
    state = optimizer.init(x)
    descend(optimizer, state, x, 3)
    x[:] = TARGET
    before = bits(state)
    restarted = to.restart(optimizer, state, x)
    assert bits(state) == before
    assert_close(optimizer.eval_params(restarted, x), TARGET)
    descend(optimizer, restarted, x, 10)
    assert_close([x, optimizer.eval_params(restarted, x)], [TARGET] * 2, 1e-6)
    assert restarted.step == 13


def test_a_restart_keeps_the_moments_and_the_other_leaves():
    optimizer = to.MovingAverage(to.Adam(lr=0.1))
    state, params = train(
        optimizer, {"a": np.ones(2), "b": np.ones(2)}, [{"a": TARGET, "b": TARGET}] * 3
    )
    point = optimizer.eval_params(state, params)
    params["a"] = np.full(2, 7.0)
    restarted = to.restart(optimizer, state, params, ["a"])
    assert_close(optimizer.eval_params(restarted, params), {"a": params["a"], "b": point["b"]})
    assert bits(restarted.inner) == bits(state.inner)
    with pytest.raises(to.TreeError, match="no parameter is named 'c'"):
        to.restart(optimizer, state, params, ["c"])


@each(
    [
        to.MovingAverage(SGD, 0.9),
        to.MovingAverage(SGD, 0.9, start_step=390),
        to.SWA(SGD, 100, 7),
        to.Lookahead(SGD, 3),
        to.ScheduleFreeSGD(lr=0.1),
        to.ScheduleFreeSGD(),
        to.ScheduleFreeAdamW(lr=0.1),
        to.Prodigy(),
        to.NIGT(lr=1.0, gamma=0.02, beta=0.5),
        to.DecoupledWeightDecay(to.MovingAverage(SGD, 0.9), 0.01),
    ]
)
def test_a_projection_converges_and_the_evaluation_point_with_it(optimizer):
    x = np.zeros(2)
    state = optimizer.init(x)
    descend(optimizer, state, x, 400, lambda x: np.clip(x, -0.25, 1, out=x))
    np.testing.assert_allclose(x, [1, -0.25], atol=0.01)
    # NIGT's estimate trails its parameters by a step, with or without a projection.
    tolerance = 0.025 if isinstance(optimizer, to.NIGT) else 1e-3
    np.testing.assert_allclose(optimizer.eval_params(state, x), [1, -0.25], atol=tolerance)


def test_an_average_is_that_of_the_projected_weights():
    optimizer, x = to.MovingAverage(to.SGD(lr=0.3), 0.8), np.zeros(2)
    state, expected = optimizer.init(x), x.copy()
    for _ in range(6):
        descend(optimizer, state, x, 1, lambda x: np.clip(x, -0.25, 1, out=x))
        expected = 0.8 * expected + 0.2 * x
        assert_close(optimizer.eval_params(state, x), expected)


def test_an_average_inside_lookahead_is_of_the_points_before_each_sync():
    optimizer = to.Lookahead(to.MovingAverage(SGD, 0.5), 2)
    state, x = train(optimizer, np.ones(1), [np.ones(1)] * 4)
    expected = 1.0
    for point in (0.9, 0.8, 0.8, 0.7):
        expected = (expected + point) / 2
    assert_close(optimizer.eval_params(state, x), np.array([expected]))


@each([*AVERAGES, to.ScheduleFreeSGD(lr=0.1)])
def test_an_average_keeps_following_a_frozen_leaf(optimizer):
    params = [np.zeros(2), np.zeros(2)]
    state, params = train(optimizer, params, [[TARGET, TARGET]] * 10, in_place)
    frozen, gap = params[1].copy(), abs(optimizer.eval_params(state, params)[1] - params[1])
    for _ in range(990):
        optimizer.update_inplace(to.Grad([TARGET, None]), state, params)
    assert bits(params[1]) == bits(frozen)
    assert (abs(optimizer.eval_params(state, params)[1] - frozen) < 0.011 * gap).all()


def test_an_average_covers_a_leaf_that_changes_without_a_gradient():
    optimizer, params = to.MovingAverage(SGD, 0.5), [np.zeros(1), np.zeros(1)]
    state = optimizer.init(params)
    for running_mean in (8.0, 4.0, 2.0):
        params[1][:] = running_mean
        optimizer.update_inplace(to.Grad([np.ones(1), None]), state, params)
    assert optimizer.eval_params(state, params)[1] == ((8 + 4) / 2 + 2) / 2


@each(EVERYTHING)
def test_a_masked_logit_stays_and_disturbs_no_other(optimizer):
    grads = [{"second": np.array([1.0, -2.0, 0.0]) * n} for n in (1, -1, 2, 3)]
    masked, plain = (
        train(optimizer, {"second": np.array([0.5, 1, last])}, grads, to.reference_update)[1]
        for last in (-np.inf, 0)
    )
    assert_close(masked["second"], np.array([*plain["second"][:2], -np.inf]))


@each([to.AdamW(), to.LAMB(), *AVERAGES[:2], to.Lookahead(SGD, 2), to.ScheduleFreeAdamW()])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_masked_logit_stays_in_the_kernels_and_in_the_evaluation_point(optimizer, dtype):
    grads = [np.array([1, -2, 0], dtype)] * 3
    state, x = train(optimizer, np.array([0, 1, -np.inf], dtype), grads, in_place)
    for point in (x, optimizer.eval_params(state, x)):
        assert point[2] == -np.inf
        assert np.isfinite(point[:2].astype(float)).all()


@attrs.frozen(eq=False)
class BoundedState(rules.WrapperState):
    high: object


@attrs.frozen
class Bounded(to.Optimizer):
    inner: to.Optimizer

    def init(self, params):
        return BoundedState(self.inner.init(params), rules.values_like(params, lambda _: [1, 9]))

    def rule(self, grad, state, param, step):
        inner, new = step.update(self.inner, grad, state.wrapped, param)
        projected = to.ops.minimum(new, state.high)
        return BoundedState(step.edited(inner, projected - new), state.high), projected


@each([to.MovingAverage(SGD, 0.9), to.ClipByValue(to.ScheduleFreeSGD(lr=0.1), 9)])
def test_a_wrappers_projection_can_be_followed_as_a_users_is(optimizer):
    wrapped, x, y = Bounded(optimizer), np.zeros(2), np.zeros(2)
    state, own = wrapped.init(x), optimizer.init(y)
    descend(wrapped, state, x, 30)
    descend(optimizer, own, y, 30, lambda y: np.minimum(y, [1, 9], out=y))
    assert_close([x, wrapped.eval_params(state, x)], [y, optimizer.eval_params(own, y)])
    assert x[0] == 1


def test_a_restart_forgets_what_rounding_dropped_from_the_old_weights():
    optimizer, x = to.ScheduleFreeSGD(lr=0.003), np.ones(1, ml_dtypes.bfloat16)
    state, x = train(optimizer, x, [-x])
    x[:] = 1.875
    state = to.restart(optimizer, state, x)
    for _ in range(20):
        optimizer.update_inplace(to.Grad(np.zeros_like(x)), state, x)
    assert x == 1.875


def test_schedule_free_takes_a_shortened_move_for_its_own():
    halved = to.Graft(to.ScheduleFreeSGD(lr=1.0), to.SGD(lr=0.01))
    state, x = train(halved, np.ones(1), [np.full(1, 10.0)])
    assert_close([x, halved.eval_params(state, x)], [np.full(1, 0.9)] * 2, 1e-4)


def test_a_reduction_of_the_move_counts_a_leaf_whose_gradient_came_earlier():
    optimizer = to.ClipUpdate(to.Accumulate(to.SGD(lr=1.0), 2), 1.0)
    _, got = train(optimizer, [0.0, 0.0], [[100.0, 0.0], [None, 0.0]])
    assert got[0] == pytest.approx(-1, 1e-5)


def test_schedule_free_keeps_small_moves_in_float32():
    random = np.random.default_rng(0)
    x, grads = 1 + random.random(64), random.normal(0.2, 1, (3000, 64))
    optimizer = to.ScheduleFreeAdamW(lr=1e-5)
    single, double = (
        optimizer.eval_params(*train(optimizer, x.astype(dtype), grads.astype(dtype), in_place))
        for dtype in ("float32", "float64")
    )
    assert np.linalg.norm(single - double) < 0.01 * np.linalg.norm(double - x)


@pytest.mark.parametrize("update", [in_place, to.reference_update])
def test_schedule_free_rounds_a_steady_move_as_if_it_stored_z_itself(update):
    # Between 1 and 2, z would be rounded by up to 6e-8 in a move of about 1e-5.
    random, steps = np.random.default_rng(0), 400
    x, grad = (1 + random.random(64)).astype("float32"), random.uniform(1, 2, 64).astype("float32")
    grad[:8], x[0] = 0, 1
    optimizer = to.ScheduleFreeSGD(lr=1e-5)
    got = optimizer.eval_params(*train(optimizer, x.copy(), [grad] * steps, update))
    np.testing.assert_allclose(x - got, 1e-5 * grad * (steps + 1) / 2, rtol=0.01)
