"""16-bit parameters without a residual."""

import numpy as np
import pytest
from stepping import UPDATES, arrays_in, bits, in_place, train

import typedopt as to

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def test_adafactor_has_almost_no_state(dtype):
    state = to.StochasticRounding(to.Adafactor()).init(np.ones((512, 512), dtype))
    assert sum(each.nbytes for each in arrays_in(state)) < 0.02 * 512 * 512


@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-16])
def test_a_step_goes_to_a_neighbour_as_often_as_that_is_near(dtype, start):
    params = np.full(2**16, start, dtype)
    below = float(np.nextafter(params[0], -np.array(np.inf, dtype)))
    optimizer = to.StochasticRounding(to.SGD(lr=0.25 * (start - below)))
    found = train(optimizer, params, [np.ones_like(params)])[1].astype("float64")
    assert set(found) == {start, below}
    assert np.mean(found == below) == pytest.approx(0.25, abs=1e-3)


def test_small_updates_add_up(dtype):
    ones = np.ones(1000, dtype)
    _, params = train(to.StochasticRounding(to.SGD(lr=1e-4)), ones, [ones] * 2000, in_place)
    assert params.astype("float64").mean() == pytest.approx(0.8, abs=0.01)


def test_every_way_to_step_gives_the_same_bits(dtype):
    rng = np.random.default_rng(0)
    params, *grads = (rng.standard_normal((30, 7)).astype(dtype) for _ in range(4))
    params[0, :3] = 0, np.inf, -np.inf
    optimizer = to.StochasticRounding(to.SGD(lr=2**-9), seed=3)
    first, *others = (bits(train(optimizer, params, grads, update)) for update in UPDATES)
    assert others == [first, first]
    assert bits(train(optimizer, np.asfortranarray(params), grads)) == first
    assert bits(train(to.replace(optimizer, seed=4), params, grads)) != first
    assert bits(train(to.replace(optimizer, lr=0), params, grads)[1]) == bits(params)


def test_a_run_can_drop_its_residuals(dtype):
    ones, inner = np.ones(4, dtype), to.SGD(lr=1e-4, momentum=0.5)
    state, params = train(inner, ones, [ones] * 2)
    state = to.carry_over(inner, state, to.StochasticRounding(inner), params)
    assert (state.inner.momentum.tolist(), state._residual) == ([1.5] * 4, None)


def test_its_seed_counts_around_another_wrapper_with_one(dtype):
    ones, inner = np.ones(100, dtype), to.HalfPrecisionState(to.SGD(lr=2e-4))
    first, second = (
        train(to.StochasticRounding(inner, seed), ones, [ones] * 3, to.reference_update)[1]
        for seed in (0, 1)
    )
    assert bits(first) != bits(second)


def test_it_counts_on_either_side_of_a_graft(dtype):
    lean, plain = to.StochasticRounding(to.SGD()), to.SGD()
    for optimizer in (to.Graft(lean, plain), to.Graft(plain, lean)):
        assert optimizer.init(np.ones(4, dtype))._residual is None
