"""Plans are found without a search, last as long as their state, and serve groups together."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
from stepping import assert_close, bits, in_place, train

import typedopt as to
from typedopt.backends.kernels import loader
from typedopt.engine import dispatch, racks


@pytest.fixture
def tried(monkeypatch):
    """A reference to each plan, for each time that it is tried."""
    calls, write = [], dispatch.write_plan

    def counted(*arguments):
        plan = write(*arguments)
        return lambda *call: calls.append(weakref.ref(plan)) or plan(*call)

    monkeypatch.setattr(dispatch, "write_plan", counted)
    dispatch.forget_plans()
    yield calls
    dispatch.forget_plans()


@pytest.mark.parametrize("update", [to.Optimizer.update, in_place])
def test_each_of_many_trees_goes_straight_to_its_plan(update, tried):
    optimizer = to.SGD(lr=1)
    trees = [{"w": np.zeros(n + 1)} for n in range(3 * racks.MAX_PLANS)]
    runs = [(optimizer.init(each), each) for each in trees]
    for rate in (1, 2, 3):
        tried.clear()
        optimizer = to.replace(optimizer, lr=rate)
        with mock.patch.object(dispatch, "Analysis", wraps=dispatch.Analysis) as analysis:
            runs = [update(optimizer, to.Grad({"w": np.ones_like(p["w"])}), s, p) for s, p in runs]
    assert (analysis.call_count, len(tried)) == (0, len(trees))
    assert {each for _, params in runs for each in params["w"]} == {-6}


def test_a_plan_outlasts_any_number_of_other_optimizers(tried):
    params = np.zeros(2)
    state = to.Adam().init(params)
    to.Adam().update_inplace(to.Grad(np.ones(2)), state, params)
    for number in range(300):
        dispatch.Engine(to.Adam(exclude_from_weight_decay=[str(number)]))
    to.Adam().update_inplace(to.Grad(np.ones(2)), state, params)
    assert tried[0]() is tried[1]() is not None


def test_a_copy_of_a_state_finds_the_plan_but_does_not_store_it(tried):
    optimizer, grads = to.Adam(), [np.ones(2)] * 2
    state, params = train(optimizer, np.zeros(2), grads)
    train(optimizer, np.zeros(3), [np.ones(3)])
    for each in (state.copy(), pickle.loads(pickle.dumps(state))):
        optimizer.update(to.Grad(grads[0]), each, params)
        assert tried[-1]() is tried[0]()


def test_plans_go_with_their_states_and_keep_no_array(tried):
    optimizer = to.Adam()
    gc.disable()
    try:
        state, params = train(optimizer, np.zeros(1), [np.ones(1)] * 2)
        arrays = [weakref.ref(params), weakref.ref(state.m)]
        del state, params
        assert [each() for each in arrays] == [None, None]
        for length in range(2, 3 + racks.MAX_PLANS):
            train(optimizer, np.zeros(length), [np.ones(length)])
        assert tried[0]() is None
    finally:
        gc.enable()


def layers(count, seed):
    rng = np.random.default_rng(seed)
    return [{"w": rng.standard_normal((3, 2)), "b": rng.standard_normal(2)} for _ in range(count)]


def grouped(count):
    def group(n):
        lr = to.schedules.Linear(0.1, end=0.01 * n, steps=3)
        return to.Accumulate(
            to.AdamW(lr=lr, beta1=1 / (n + 2), weight_decay=n / 9), every=1 + n % 2
        )

    return to.ClipByGlobalNorm(to.MultiOptimizer({f"^{n}/": group(n) for n in range(count)}))


@pytest.mark.parametrize("update", [to.Optimizer.update, in_place])
def test_groups_that_share_a_kernel_keep_their_own_numbers_and_state(update):
    grads = [layers(12, seed) for seed in range(1, 5)]
    grads[1][5] = None
    expected = train(grouped(12), layers(12, 0), grads, to.reference_update)
    assert_close(train(grouped(12), layers(12, 0), grads, update), expected)


def test_many_groups_run_the_kernel_of_one():
    def kernels(count):
        dispatch.forget_plans()
        with mock.patch.object(loader, "kernel", wraps=loader.kernel) as loading:
            train(grouped(count), layers(count, 0), [layers(count, 1)])
        *of_leaves, _ = [call.args[0] for call in loading.call_args_list]
        return set(of_leaves)

    assert kernels(12) == kernels(1)
    assert to.kernel_source(grouped(12), layers(12, 0)).count("def kernel") == 2


def test_a_group_s_state_is_checked_among_the_gaps():
    optimizer, grads = grouped(12), [layers(12, 1)]
    state, params = train(optimizer, layers(12, 0), grads, in_place)
    state.inner.groups[3].inner.m[3]["w"] = None
    before = bits(copy.deepcopy((state, params)))
    with pytest.raises(to.TreeError, match="3/w"):
        optimizer.update_inplace(to.Grad(grads[0]), state, params)
    assert bits((state, params)) == before


@pytest.mark.parametrize("update", [to.Optimizer.update, in_place])
@pytest.mark.parametrize("optimizer", [to.Adagrad(), to.MovingAverage(to.LazyRows(to.Adam()))])
def test_a_plan_expects_a_missing_gradient_back_as_it_was(optimizer, update, tried):
    random = np.random.default_rng(0)
    dense = random.normal(size=(3, 3))
    grads = 3 * [dense.T, to.SparseRows(np.array([2, 0]), dense[:2])]
    params = [dense.copy() for _ in grads]
    state = optimizer.init(params)
    expected = copy.deepcopy((state, params))
    for chosen in [*np.eye(6), *random.integers(2, size=(12, 6))]:
        some = to.Grad([grad if given else None for grad, given in zip(grads, chosen, strict=True)])
        expected = to.reference_update(optimizer, some, *expected)
        tried.clear()
        state, params = update(optimizer, some, state, params)
        assert_close((state, params), expected)
        assert len(tried) == 1 or chosen.dtype == float


@pytest.mark.parametrize("update", [to.Optimizer.update, in_place])
def test_gradients_whose_strides_keep_changing_end_up_with_one_plan(update, tried):
    optimizer, random = to.Adam(), np.random.default_rng(0)
    dense = random.normal(size=(3, 3))
    choices = [dense, dense.T, dense[::-1], np.broadcast_to(dense[0], (3, 3)), None]
    others = [np.ones((0, 2)), np.ones((3, 1))[::-1], np.ones(())]
    params = [*(dense.copy(order) for order in "CFCFCF"), *copy.deepcopy(others)]
    state = optimizer.init(params)
    expected = copy.deepcopy((state, params))
    for _ in range(2 * racks.CROWD):
        grads = to.Grad([*(choices[n] for n in random.integers(len(choices), size=6)), *others])
        expected = to.reference_update(optimizer, grads, *expected)
        tried.clear()
        state, params = update(optimizer, grads, state, params)
        assert_close((state, params), expected)
    assert len(tried) == 1
    with pytest.raises(to.TreeError, match="never broadcast"):
        update(optimizer, to.Grad(6 * [dense[0]] + others), state, params)
    assert_close((state, params), expected)


def test_the_plans_that_came_before_do_not_change_a_steps_bits():
    optimizer, random = to.Adafactor(), np.random.default_rng(0)
    params = [random.standard_normal((40, 24), "float32") for _ in range(4)]
    state, results = optimizer.init(params), []
    for orders in ["FFFF", *itertools.product("CF", repeat=4)]:
        grads = to.Grad([np.sin(p).copy(order) for p, order in zip(params, orders, strict=True)])
        results.append(optimizer.update(grads, state, params))
    assert bits(results[-1]) == bits(results[0])
