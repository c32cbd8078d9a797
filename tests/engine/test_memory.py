"""What the user drops is freed at once."""

import contextlib
import gc
import weakref

import attrs
import numpy as np
import pytest

import typedopt as to
from typedopt import ops
from typedopt.engine import dispatch
from typedopt.rules import Optimizer, State


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def in_place(optimizer, state, params, _):
    optimizer.update_inplace(to.Grad(params), state, params)


def pure(optimizer, state, params, _):
    grads = (to.Grad(params) + to.Grad(params) * 2).map(np.sign)
    grads.norm()
    return optimizer.eval_params(*optimizer.update(grads, state, params))


def reference(optimizer, state, params, _):
    return to.reference_update(optimizer, to.Grad(params), state.copy(), params)[1]


def saved(optimizer, state, params, folder):
    to.describe(optimizer, params)
    to.save(folder / "run", optimizer, state, params)
    return to.load(folder / "run", optimizer, params)[1]


def refused(optimizer, state, params, _):
    with contextlib.suppress(to.TreeError):
        optimizer.update(to.Grad({"layers": [params["layers"][0].T[1:]]}), state, params)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("use", [in_place, pure, reference, saved, refused])
@pytest.mark.parametrize("optimizer", [to.MovingAverage(to.Adam()), to.Adafactor()])
def test_a_dropped_model_is_freed_without_the_cycle_collector(optimizer, use, tmp_path):
    def train():
        params = {"layers": [np.ones((3, 17))]}
        state = optimizer.init(params)
        result = use(optimizer, state, params, tmp_path)
        leaves = to.trees.flatten([params, state, result], "value").leaves
        return [weakref.ref(each) for each in leaves if isinstance(each, np.ndarray)]

    train()  # The compiler leaves cycles of its own, which hold its callers' frames.
    dispatch.forget_plans()
    for _ in range(2):  # Once to make a plan, and once to follow it.
        assert [each() for each in train() if each() is not None] == []


@attrs.frozen(eq=False)
class AppliesState(State):
    pass


@attrs.frozen
class Applies(Optimizer):
    function: object
    lr: float = 1.0

    def init(self, params):
        return AppliesState()

    def rule(self, grad, state, param, step):
        (direction,) = ops.on_arrays(self.function, grad)
        return state, param - self.lr * direction


def times(factor):
    return lambda _, x: (factor * x,)


@pytest.mark.parametrize("update", [Optimizer.update, to.reference_update])
def test_a_function_for_on_arrays_goes_with_its_optimizer(update):
    factor, param = np.full(2, 3.0), np.ones(2)
    optimizer, held = to.ClipByValue(Applies(times(factor)), 5.0), weakref.ref(factor)
    assert update(optimizer, to.Grad(param), optimizer.init(param), param)[1].tolist() == [-2, -2]
    del factor, optimizer
    gc.collect()
    assert held() is None


def test_replace_keeps_the_plans_of_such_an_optimizer(monkeypatch):
    optimizer, param = Applies(times(3.0)), np.ones(2)
    state = optimizer.init(param)
    optimizer.update_inplace(to.Grad(np.ones(2)), state, param)
    monkeypatch.delattr(dispatch, "write_plan")
    optimizer = to.replace(optimizer, lr=0.5)
    gc.collect()
    optimizer.update_inplace(to.Grad(np.ones(2)), state, param)
    assert param.tolist() == [-3.5, -3.5]
