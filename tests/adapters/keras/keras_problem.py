"""Small models and loops that work on whichever back end Keras runs on."""

import keras
import numpy as np
import pytest

import typedopt as to

BACKEND = keras.backend.backend()
# Two devices for the checks of distribution. This must precede any computation.
if BACKEND == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
elif BACKEND == "tensorflow":
    import tensorflow as tf

    _devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], _devices)

# Keras' own code does things that NumPy and JAX have deprecated.
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning",
    "ignore:jax.sharding.SingleDeviceSharding:DeprecationWarning:keras",
)

_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((32, 4), np.float32), _rng.standard_normal((32, 2), np.float32)
SHAPES = {"kernel": (4, 3), "bias": (3,)}


# Older releases cannot read its files, and have another Muon and no ScheduleFreeAdamW.
keras_3_16 = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16), reason="needs Keras 3.16"
)


def only(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"concerns {backends}")


@pytest.fixture
def _mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def numpy(value):
    return np.array(keras.ops.convert_to_numpy(value))


def weights(model):
    """Return the weights by path. Some releases leave the model's name out of it on loading."""
    found = model.trainable_variables
    return {f"{model.name}/{v.path.removeprefix(f'{model.name}/')}": numpy(v) for v in found}


def compiled(optimizer, dtype=None, **options):
    def dense(units, name):
        # Keras' seeds give each back end other numbers.
        start = keras.initializers.Constant(0.5 * X[: units + 1, :units])
        return keras.layers.Dense(units, "tanh", kernel_initializer=start, name=name, dtype=dtype)

    model = keras.Sequential([keras.Input((4,)), dense(3, "hidden"), dense(2, "out")], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, epochs=2, **options):
    """Train for four steps an epoch, and return the weights."""
    model.fit(X, Y, 8, epochs, verbose=0, shuffle=False, **options)
    return weights(model)


def draw(seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}


def variables_of(params):
    return [keras.Variable(np.array(v), dtype=v.dtype.name, name=k) for k, v in params.items()]


def stepper(optimizer, variables, *, xla=False):
    """Return a function that applies gradients as a compiled custom loop does."""
    optimizer.build(variables)
    apply = optimizer.apply
    if BACKEND == "tensorflow":
        apply = tf.function(lambda grads: optimizer.apply(grads), jit_compile=xla)
    elif BACKEND == "jax":
        stateless = jax.jit(optimizer.stateless_apply)

        def apply(grads):
            own = optimizer.variables
            new = stateless([v.value for v in own], grads, [v.value for v in variables])
            for variable, value in zip([*variables, *own], [*new[0], *new[1]], strict=True):
                variable.assign(value)

    return lambda grads: apply([keras.ops.convert_to_tensor(np.array(g)) for g in grads])


def in_a_loop(optimizer, params, grads, **options):
    variables = variables_of(params)
    step = stepper(optimizer, variables, **options)
    for each in grads:
        step(each.values())
    return dict(zip(params, map(numpy, variables), strict=True))


def in_the_core(stack, params, grads):
    state = stack.init(params)
    for each in grads:
        state, params = to.reference_update(stack, to.Grad(each), state, params)
    return state, params


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, leaf in expected.items():
        wide = [np.asarray(each, np.float64) for each in (found[name], leaf)]
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=False)


def gradient(params, x, y):
    """Backpropagate the model of `compiled` by hand."""
    w1, b1, w2, b2 = params.values()
    hidden = np.tanh(x @ w1 + b1)
    out = np.tanh(hidden @ w2 + b2)
    d2 = 2 * (out - y) / y.size * (1 - out**2)
    d1 = d2 @ w2.T * (1 - hidden**2)
    return to.Grad(dict(zip(params, [x.T @ d1, d1.sum(0), hidden.T @ d2, d2.sum(0)], strict=True)))


def fit_in_the_core(stack, epochs=2):
    params = weights(compiled(None))
    state = stack.init(params)
    for x, y in [*zip(np.split(X, 4), np.split(Y, 4), strict=True)] * epochs:
        state, params = to.reference_update(stack, gradient(params, x, y), state, params)
    return state, params


def point(model):
    with getattr(model.optimizer, "inner_optimizer", model.optimizer).eval_params():
        return weights(model)


def assert_same(found, expected):
    """Compare bit for bit, and by order, since loading changes paths."""
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
