"""L-BFGS beside SciPy's, and on objectives that misbehave."""

import importlib
import itertools

import attrs
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from stepping import assert_close, bits

import typedopt as to

LBFGS = to.LBFGS()
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(400, 30)) * np.logspace(-1, 1, 30)
LABELS = np.sign(FEATURES @ RANDOM.normal(size=30) + 3 * RANDOM.normal(size=400))
ROTATION = np.linalg.qr(RANDOM.normal(size=(60, 60)))[0]
HESSIAN = ROTATION * np.logspace(0, 4, 60) @ ROTATION.T


def rosenbrock(x):
    return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)


def logistic(w):
    margins = LABELS * (FEATURES @ w)
    grad = -FEATURES.T @ (LABELS * scipy.special.expit(-margins)) / 400 + 1e-3 * w
    return np.logaddexp(0, -margins).mean() + 5e-4 * w @ w, grad


def quadratic(x):
    return x @ HESSIAN @ x / 2, HESSIAN @ x


def boxed(function):
    def value_and_grad(x):
        loss, grad = function(x)
        return loss, to.Grad(grad)

    return value_and_grad


def start(n):
    return np.resize([-1.2, 1.0], n)


@pytest.mark.parametrize(
    ("function", "size"),
    [*((rosenbrock, n) for n in (2, 3, 5, 10, 20, 50, 100)), (logistic, 30), (quadratic, 60)],
)
def test_it_needs_about_as_few_evaluations_as_scipy(function, size):
    options = {"ftol": 0, "gtol": 1e-5}
    theirs = scipy.optimize.minimize(
        function, start(size), jac=True, method="L-BFGS-B", options=options
    )
    ours = to.minimize(LBFGS, boxed(function), start(size))
    assert (ours.reason, ours.converged) == ("tolerance", True)
    assert abs(function(ours.params)[1]).max() <= 1e-5
    assert ours.loss == function(ours.params)[0] == pytest.approx(theirs.fun, abs=1e-7)
    assert ours.evaluations <= 1.2 * theirs.nfev


@pytest.mark.parametrize("history_size", [4, 10])
def test_a_hundred_steps_are_scipys(history_size):
    scales, theirs, ours = np.logspace(0, 4, 5000), [], []

    def function(x):
        return scales @ np.sqrt(1 + x * x / 100), scales * x / 100 / np.sqrt(1 + x * x / 100)

    options = {"maxcor": history_size, "maxiter": 100, "ftol": 0, "gtol": 0}
    scipy.optimize.minimize(
        function, start(5000), jac=True, method="L-BFGS-B", options=options, callback=theirs.append
    )
    optimizer = to.LBFGS(history_size=history_size)
    to.minimize(
        optimizer,
        boxed(function),
        start(5000),
        max_steps=100,
        callback=lambda progress: ours.append(progress.params),
    )
    assert len(ours) == 100
    assert_close(ours, theirs, 1e-4)  # Differences in rounding grow with each step.


@attrs.frozen
class Model:
    matrix: object
    number: object
    wave: object
    fixed: object
    count: int = 3


def mixed_problem(dtype):
    """A quadratic with its minimum at 1, over leaves of every kind."""
    scales = np.arange(1.0, 7).reshape(2, 3) ** 2

    def value_and_grad(p):
        assert (p.matrix.dtype, type(p.number), p.count) == (dtype, float, 3)
        grad = Model(scales * (p.matrix - 1), 3 * (p.number - 1), p.wave - (1 + 1j), None, None)
        loss = (grad.matrix * (p.matrix - 1)).sum() + grad.number**2 / 3 + sum(abs(grad.wave) ** 2)
        return loss / 2, to.Grad(grad)

    return value_and_grad, Model(np.zeros((3, 2), dtype).T, 0.0, np.zeros(2, complex), np.ones(()))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tree_keeps_its_types_and_resumes_exactly_from_a_file(dtype, tmp_path):
    function, params = mixed_problem(dtype)
    optimizer, before = to.LBFGS(history_size=3), bits(params)
    whole = to.minimize(optimizer, function, params)
    assert whole.converged
    assert_close(whole.params, Model(np.ones((2, 3)), 1, np.full(2, 1 + 1j), 1), 1e-4)
    assert bits(params) == before
    for stop in (0, 2, 7):
        first = to.minimize(optimizer, function, params, max_steps=stop)
        assert (first.reason, first.converged, first.state.step) == ("max_steps", False, stop)
        to.save(tmp_path / "run", optimizer, first.state, first.params)
        assert to.load_optimizer(tmp_path / "run") == optimizer
        state, middle = to.load(tmp_path / "run", optimizer, params)
        before = bits(state)
        rest = to.minimize(optimizer, function, middle, state=state)
        assert bits((rest.state, rest.params)) == bits((whole.state, whole.params))
        assert bits(state) == before


def test_updates_take_the_steps_of_minimize():
    optimizer, params, function = to.LBFGS(iterations=4), start(5), boxed(rosenbrock)
    state = optimizer.init(params)
    for _ in range(3):
        before = rosenbrock(params)[0]
        state, params, loss = to.update_with(optimizer, function, state, params)
        assert loss == before
    expected = to.minimize(optimizer, function, start(5), max_steps=12)
    assert bits((state, params)) == bits((expected.state, expected.params))
    assert bits(optimizer.eval_params(state, params)) == bits(params)


def test_a_limit_within_a_line_search_leaves_a_run_that_resumes():
    function = boxed(rosenbrock)
    whole = to.minimize(LBFGS, function, start(2))
    for limit in range(1, 15):
        first = to.minimize(LBFGS, function, start(2), max_evaluations=limit)
        assert (first.reason, first.evaluations) == ("max_evaluations", limit)
        rest = to.minimize(LBFGS, function, first.params, state=first.state)
        assert bits(rest.params) == bits(whole.params)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("in_loss", [True, False])
def test_a_step_out_of_the_domain_shrinks(bad, in_loss):
    def barrier(x):
        if (x <= 0).any():
            return bad if in_loss else 0.0, np.full(2, bad)
        return (1e4 * x - np.log(x)).sum(), 1e4 - 1 / x

    result = to.minimize(LBFGS, boxed(barrier), np.array([1e-2, 3e-3]))
    assert result.converged
    assert_close(result.params * 1e4, np.ones(2), 1e-6)


def test_a_wall_ends_the_run_at_the_best_point():
    result = to.minimize(LBFGS, boxed(lambda x: (x if x > 0 else np.nan, 1.0)), 3.0)
    assert not result.converged
    assert 0 < result.loss == result.params < 1e-6


def test_a_wrong_gradient_at_large_float32_numbers_is_no_convergence():
    result = to.minimize(to.LBFGS(), lambda x: (x @ x, to.Grad(-2 * x)), np.full(2, 1e4, "float32"))
    assert (result.reason, result.converged) == ("line_search", False)


def test_a_wrong_gradient_is_no_convergence():
    result = to.minimize(LBFGS, boxed(lambda x: (x @ x, -x)), np.ones(3))
    assert (result.reason, result.converged, result.loss) == ("line_search", False, 3)


@pytest.mark.parametrize(("tolerance", "converged"), [(None, True), (1e-9, False)])
def test_float32_stops_at_its_precision(tolerance, converged):
    def function(x):
        loss, grad = quadratic(x - np.linspace(1, 2, 60))
        return np.float32(loss + 1), grad.astype("float32")

    result = to.minimize(LBFGS, boxed(function), np.zeros(60, "float32"), tolerance=tolerance)
    assert (result.reason, result.converged) == ("precision", converged)
    assert_close(result.params, np.linspace(1, 2, 60), 1e-3)


def test_a_gradient_may_be_sparse_the_parameter_itself_or_a_reused_buffer():
    buffer, scales = np.empty((3, 1)), np.array([[1.0], [4.0], [9.0]])
    ways = [
        lambda x: scales * x,
        lambda x: np.multiply(scales, x, out=buffer),
        lambda x: to.SparseRows([2, 0, 1, 2], (scales * x / [[1], [1], [2]])[[2, 0, 1, 2]]),
    ]
    results = [
        to.minimize(LBFGS, lambda x, g=g: ((scales * x * x).sum() / 2, to.Grad(g(x))), scales)
        for g in ways
    ]
    assert bits(results[0].params) == bits(results[1].params) == bits(results[2].params)
    assert to.minimize(LBFGS, boxed(lambda x: (x @ x / 2, x)), np.ones(4)).loss < 1e-20


def test_the_rate_takes_a_schedule_and_zero_moves_nothing():
    points = []
    optimizer = to.LBFGS(lr=lambda step: float(step >= 2))
    to.minimize(optimizer, boxed(rosenbrock), start(2), callback=lambda p: points.append(p.params))
    assert bits(points[1]) == bits(start(2)) != bits(points[2])
    assert bits(points[-1]) == bits(to.minimize(LBFGS, boxed(rosenbrock), start(2)).params)


@pytest.mark.parametrize("optimizer", [LBFGS, to.MovingAverage(LBFGS), to.SAM(to.SGD())])
def test_a_plain_update_says_what_to_call(optimizer):
    assert to.from_config(to.to_config(optimizer)) == optimizer
    x = np.ones(2)
    with pytest.raises(to.RuleError, match=r"minimize.*update_with.*closure"):
        optimizer.update_inplace(to.Grad(x + 1), optimizer.init(x), x)
    with pytest.raises(to.RuleError, match="minimize"):
        next(itertools.islice(optimizer.iterate(x, to.Grad), 1, None))


def test_what_cannot_work_is_refused():
    function, x = boxed(rosenbrock), start(2)
    with pytest.raises(to.TreeError, match="float16, too coarse"):
        to.minimize(LBFGS, function, x.astype("float16"))
    with pytest.raises(to.TreeError, match=r"shape \(3, 2\) where"):
        to.minimize(LBFGS, function, x, state=to.LBFGS(history_size=3).init(x))
    with pytest.raises(to.TreeError, match="never broadcast"):
        to.minimize(LBFGS, lambda x: (0.0, to.Grad(np.ones((2, 1)))), x)
    with pytest.raises(to.HyperparameterError, match="c1 must be below c2"):
        to.LBFGS(c1=0.5, c2=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_a_frameworks_own_gradients(library):
    framework = importlib.import_module(library)

    def loss_of(p):
        return (100 * (p["y"] - p["x"] ** 2) ** 2 + (1 - p["x"]) ** 2).sum()

    def from_torch(p):
        loss = loss_of(p)
        return loss, dict(zip(p, framework.autograd.grad(loss, list(p.values())), strict=True))

    if library == "jax":
        params = {name: framework.numpy.zeros(2) for name in "xy"}
        function = boxed(framework.jit(framework.value_and_grad(loss_of)))
    else:
        params = {name: framework.zeros(2, requires_grad=True) for name in "xy"}
        function = boxed(from_torch)
    whole = to.minimize(LBFGS, function, params)
    assert whole.converged
    assert whole.loss < 1e-8
    assert type(whole.params["x"]) is type(whole.state.s["x"]) is type(params["x"])
    first = to.minimize(LBFGS, function, params, max_steps=13)
    rest = to.minimize(LBFGS, function, first.params, state=first.state)
    assert rest.params["x"].tolist() == whole.params["x"].tolist()
    assert rest.state.step == whole.steps


@pytest.mark.parametrize("scale", [1e-25, 1e20, 1e30])
@pytest.mark.parametrize("pause", [3, 100])
def test_float32_takes_gradients_whose_squares_are_out_of_its_range(scale, pause):
    def scaled(x):
        loss, grad = rosenbrock(x.astype("float64"))
        return scale * loss, to.Grad((scale * grad).astype("float32"))

    options = {"tolerance": 1e-3 * scale}
    first = to.minimize(LBFGS, scaled, np.zeros(2, "float32"), max_steps=pause, **options)
    result = to.minimize(LBFGS, scaled, first.params, state=first.state, **options)
    assert (result.reason, result.params.dtype) == ("tolerance", "float32")
    np.testing.assert_allclose(result.params, 1, atol=1e-2)


@pytest.mark.parametrize("optimizer", [LBFGS, to.SGD(lr=0.1)])
def test_an_empty_array_is_at_its_minimum(optimizer):
    x, objective = np.zeros(0), boxed(lambda x: (0.0, x))
    result = to.minimize(optimizer, objective, x)
    assert (result.reason, result.steps, result.params.shape) == ("tolerance", 0, (0,))
    assert to.update_with(optimizer, objective, optimizer.init(x), x)[1].shape == (0,)
