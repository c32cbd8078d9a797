"""Names, frozen layers, and changing the stack of a run."""

import keras
import numpy as np
import pytest
from keras_problem import (
    X,
    Y,
    assert_close,
    assert_same,
    compiled,
    fit,
    fit_in_the_core,
    gradient,
    numpy,
    only,
    point,
    pytestmark,  # noqa: F401
    stepper,
    weights,
)

import typedopt as to
from typedopt.adapters.keras import KerasOptimizer

ADAM = to.Adam(lr=0.05)


def test_a_variable_keeps_the_name_it_was_built_under(tmp_path):
    path = (model := compiled(None)).get_layer("out").bias.path
    stack = to.AdamW(lr=0.05, weight_decay=5.0, exclude_from_weight_decay=[path])
    model.compile(KerasOptimizer(stack), "mse")
    fit(loaded := model, 1)
    for _ in range(2):
        loaded.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(fit(loaded, 1), fit(model, 1))


def test_a_config_serves_another_model_under_that_ones_names():
    optimizer = KerasOptimizer(to.MultiOptimizer({"a": to.SGD(lr=1)}, to.Frozen()))
    optimizer.build([keras.Variable([0.0], name=name) for name in "ab"])
    variables = [keras.Variable(0.0, name=name) for name in "ba"]
    KerasOptimizer.from_config(optimizer.get_config()).apply([keras.ops.ones(())] * 2, variables)
    assert [numpy(each) for each in variables] == [0, -1]


def test_a_pattern_may_name_a_frozen_layer_but_not_be_misspelt(tmp_path):
    def model_with(pattern):
        out = to.AdamW(lr=0.05, exclude_from_weight_decay=["net/hidden/bias"])
        model = compiled(None)
        model.get_layer("hidden").trainable = False
        model.compile(KerasOptimizer(to.MultiOptimizer({pattern: to.SGD(lr=0.5)}, out)), "mse")
        return model

    fit(model := model_with("net/hidden"), 1)
    assert float(model.optimizer.learning_rate) == 0.5
    model.save(tmp_path / "model.keras")
    (plain := compiled(KerasOptimizer(to.AdamW(lr=0.05)))).get_layer("hidden").trainable = False
    assert_close(fit(model, 1), fit(plain))
    assert_same(fit(keras.saving.load_model(tmp_path / "model.keras"), 1), weights(model))
    with pytest.raises(to.TreeError, match="'hiden' matches no parameter"):
        (model := model_with("hiden")).optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="'bais' matches no parameter"):
        KerasOptimizer(to.AdamW(exclude_from_weight_decay=["bais"])).build(model.weights)


def go_on(stack, state, params):
    for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True):
        state, params = stack.update(gradient(params, x, y), state, params)
    return state, params


def test_a_stack_that_is_assigned_takes_effect_in_the_middle_of_fit(tmp_path):
    other = to.replace(ADAM, lr=0.02, beta1=0.5)
    stacks = [other, to.MovingAverage(to.ClipByGlobalNorm(other, 0.05), 0.7), None]
    model = compiled(KerasOptimizer(ADAM))

    def change(epoch, _):
        if stacks[epoch]:
            model.optimizer.stack = stacks[epoch]

    trained = fit(model, 3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=change)])
    state, params = go_on(other, *fit_in_the_core(ADAM, 1))
    state, params = go_on(stacks[1], to.carry_over(other, state, stacks[1], params), params)
    assert_close(trained, params)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(point(loaded), point(model))
    with pytest.raises(to.CheckpointError, match=r"no place for .*MovingAverage/average"):
        model.optimizer.stack = other
    assert_close(point(model), stacks[1].eval_params(state, params))
    model.optimizer.set_stack(other, drop=True)
    state = to.carry_over(stacks[1], state, other, params, drop=True)
    assert_close(fit(model, 1), go_on(other, state, params)[1])


def test_saved_weights_load_into_a_stack_with_one_more_wrapper(tmp_path):
    fit(model := compiled(KerasOptimizer(ADAM)), 1)
    model.save_weights(tmp_path / "adam.weights.h5")
    other = compiled(KerasOptimizer(average := to.MovingAverage(ADAM, 0.7)))
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "adam.weights.h5")
    state, params = fit_in_the_core(ADAM, 1)
    state, params = go_on(average, to.carry_over(ADAM, state, average, params), params)
    assert_close(fit(other, 1), params)
    assert_close(point(other), average.eval_params(state, params))


def test_a_saved_run_goes_on_in_8_bits_and_back():
    variable, store = keras.Variable(np.zeros(64, "float32")), {}
    plain, grads = to.SGD(lr=1.0, momentum=0.5), [keras.ops.ones(64)]
    for stack in (plain, to.Quantized(plain, min_size=0), plain):
        (optimizer := KerasOptimizer(stack)).build([variable])
        if store:
            optimizer.load_own_variables(store)
        optimizer.apply(grads, [variable])
        optimizer.save_own_variables(store := {})
    assert set(numpy(variable)) == {-(1 + 1.5 + 1.75)}


def test_bounds_are_those_of_the_stack_that_is_loaded_into():
    variable, store = keras.Variable(np.zeros(2, "float32")), {}
    old, new = (KerasOptimizer(to.ProjectToBox(to.SGD(lr=1.0), high=e)) for e in ([1, 2], [3, 4]))
    grads = [keras.ops.full((2,), -9.0)]
    old.apply(grads, [variable])
    old.save_own_variables(store)
    new.build([variable])
    new.load_own_variables(store)
    new.apply(grads, [variable])
    assert (numpy(variable).tolist(), new.state.step) == ([3, 4], 2)


@only("jax", "tensorflow")
def test_a_stack_that_is_compiled_into_the_users_step_cannot_be_changed():
    stepper(optimizer := KerasOptimizer(ADAM), [keras.Variable(1.0)])([np.float32(1)])
    with pytest.raises(to.HyperparameterError, match="compiled into a step of your own"):
        optimizer.stack = to.replace(ADAM, beta1=0.5)


@only("tensorflow")
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_plain_tensorflow_variable_trains(in_graph):
    import tensorflow as tf  # noqa: PLC0415

    stack = to.MovingAverage(to.SGD(lr=0.5, weight_decay=1, exclude_from_weight_decay=["^b$"]), 0.5)
    variables = [tf.Variable([2.0], name="w"), tf.Variable(2.0, name="b")]
    optimizer = KerasOptimizer(stack)

    def step():
        optimizer.apply_gradients([(tf.ones_like(each), each) for each in variables])

    (tf.function(step) if in_graph else step)()
    with optimizer.eval_params():
        assert [each.numpy() for each in variables] == [1.25, 1.75]
    assert [each.numpy() for each in variables] == [0.5, 1.5]


@only("torch")
@pytest.mark.parametrize(
    ("lr", "learning_rate"),
    [(0.4, None), (1.0, keras.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0))],
)
def test_a_step_on_torch_reads_no_variable_back_from_its_device(lr, learning_rate):
    from torch.utils._python_dispatch import TorchDispatchMode  # noqa: PLC0415

    optimizer = KerasOptimizer(to.MovingAverage(to.SGD(lr=lr)), learning_rate)
    step = stepper(optimizer, [variable := keras.Variable([0.0])])
    step([np.ones(1, "f4")])
    addresses, reads = {each.value.data_ptr() for each in optimizer.variables}, []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), options=None):
            if "_local_scalar_dense" in str(function):
                reads.append(args[0].data_ptr() in addresses or not args[0].is_floating_point())
            return function(*args, **options or {})

    with Reads():
        step([np.ones(1, "f4")])
        assert not any(reads)
        float(optimizer.iterations)
        assert any(reads)
    optimizer.iterations.assign(3)
    if not learning_rate:
        optimizer.learning_rate = 0.1
    step([np.ones(1, "f4")])
    assert numpy(variable) == pytest.approx([-0.8 if learning_rate else -0.9])
