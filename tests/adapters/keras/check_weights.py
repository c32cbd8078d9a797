"""The weights are the user's: loading, projecting, freezing, evaluating and saving them."""

import gc
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras_problem import (
    X,
    Y,
    _mixed_float16,  # noqa: F401
    assert_close,
    assert_same,
    compiled,
    fit,
    fit_in_the_core,
    gradient,
    keras_3_16,
    numpy,
    only,
    point,
    pytestmark,  # noqa: F401
    stepper,
    variables_of,
    weights,
)

import typedopt as to
from typedopt.adapters.keras import KerasOptimizer, UseEvalParams

HERE = Path(__file__).parent
AVERAGE = to.MovingAverage(to.Adam(lr=0.05), 0.7)
SWA = to.SWA(to.SGD(lr=0.2, momentum=0.5), 1, 2)
FREE = to.ScheduleFreeAdamW(lr=0.05)
EVERY_MEMORY = to.SWA(to.MovingAverage(to.Lookahead(to.ScheduleFreeSGD(lr=0.3), 3), 0.7), 1, 2)


def linear(stack, **options):
    """Return a model whose loss on the unit vectors is a half of ‖θ − y‖², from θ = 0."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **options)
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(KerasOptimizer(stack), "mse")
    return model


def descend(model, steps, **options):
    x, y = np.tile(np.eye(2), (steps, 1)), np.tile([2.0, -1.0], steps)
    model.fit(x, y, 2, verbose=0, shuffle=False, **options)


def theta(weights):
    return next(iter(weights.values())).ravel()


@pytest.mark.parametrize(
    "stack",
    [
        to.ScheduleFreeSGD(lr=0.1),
        to.Lookahead(to.SGD(lr=0.5)),
        to.MovingAverage(to.SGD(lr=0.1)),
        to.Prodigy(beta1=0),
    ],
)
def test_the_solution_stands_once_it_is_set(stack):
    descend(model := linear(stack), 1)
    model.set_weights([np.array([[2.0], [-1.0]])])
    assert theta(point(model)) == pytest.approx([2, -1])
    model.set_weights([np.array([[-9.0], [9.0]])])
    descend(model, 3)
    model.set_weights([np.array([[2.0], [-1.0]])])
    descend(model, 10)
    assert theta(weights(model)) == pytest.approx([2, -1])
    assert theta(point(model)) == pytest.approx([2, -1])


def test_a_layer_that_is_loaded_restarts_as_in_the_core_and_the_others_go_on():
    fit(model := compiled(KerasOptimizer(EVERY_MEMORY)), 1)
    state, params = fit_in_the_core(EVERY_MEMORY, 1)
    loaded = {name: value + 1 for name, value in params.items() if "/out/" in name}
    model.get_layer("out").set_weights(list(loaded.values()))
    state = to.restart(EVERY_MEMORY, state, params := params | loaded, loaded)
    for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True):
        state, params = EVERY_MEMORY.update(gradient(params, x, y), state, params)
    assert_close(fit(model, 1), params)
    assert_close(point(model), EVERY_MEMORY.eval_params(state, params))


@only("jax")  # Beyond a few leaves, it looks each one's flag up at run time.
def test_among_many_variables_only_the_loaded_one_restarts():
    params = {f"w{n}": np.full(2, n, "float32") for n in range(10)}
    optimizer, variables = KerasOptimizer(AVERAGE), variables_of(params)
    step, state, grads = stepper(optimizer, variables), AVERAGE.init(params), to.Grad(params)
    for number in range(4):
        if number == 2:
            variables[7].assign(loaded := params["w7"] + 5)
            state = to.restart(AVERAGE, state, params := params | {"w7": loaded}, ["w7"])
        step(grads.tree.values())
        state, params = AVERAGE.update(grads, state, params)
    optimizer.eval()
    found = dict(zip(params, map(numpy, variables), strict=True))
    assert_close(found, AVERAGE.eval_params(state, params))


def test_weights_from_a_file_stand_however_near_they_are(tmp_path):
    fit(model := compiled(KerasOptimizer(AVERAGE)), 1)
    (other := compiled(None)).set_weights([each + 1e-3 for each in model.get_weights()])
    other.save_weights(path := tmp_path / "near.weights.h5")
    with pytest.warns(UserWarning, match="Skipping the state"):
        model.load_weights(path)
    assert_same(point(model), weights(other))


def test_the_state_of_another_stack_with_as_many_variables_is_not_taken(tmp_path):
    fit(model := compiled(KerasOptimizer(to.SGD(lr=0.1, momentum=0.9))), 1)
    model.save_weights(path := tmp_path / "sgd.weights.h5")
    other = compiled(KerasOptimizer(to.Adagrad()))
    other.optimizer.build(other.trainable_variables)
    assert len(other.optimizer.variables) == len(model.optimizer.variables)
    with pytest.warns(UserWarning, match="another stack.*SGD.momentum"):
        other.load_weights(path)
    assert other.optimizer.state.step == 0
    assert_same(weights(other), weights(model))


@pytest.mark.parametrize("layout", ["in_out", "out_in"])
def test_a_state_is_taken_only_under_the_roles_that_it_was_made_with(layout, tmp_path):
    fit(model := compiled(KerasOptimizer(to.Muon(layout=layout))), 1)
    model.save_weights(path := tmp_path / "muon.weights.h5")
    other = compiled(KerasOptimizer(to.MovingAverage(to.Muon())))
    other.optimizer.build(other.trainable_variables)
    if layout == "in_out":  # It is Keras' own.
        other.load_weights(path)
        assert other.optimizer.state.inner.step == model.optimizer.state.step > 0
    else:
        with pytest.warns(UserWarning, match="Muon gave .*kernel.* other axes.*`layout`"):
            other.load_weights(path)
        assert other.optimizer.state.inner.step == 0


class Clip(keras.constraints.Constraint):
    def __call__(self, w):
        return keras.ops.clip(w, -0.25, 1)


def test_a_constraint_converges_and_the_shipped_point_obeys_it():
    model = linear(to.ScheduleFreeSGD(lr=0.1), kernel_constraint=Clip())
    descend(model, 400, callbacks=[UseEvalParams(keep=True)])
    assert theta(weights(model)) == pytest.approx([1, -0.25], abs=0.02)
    model = linear(to.MovingAverage(to.SGD(lr=0.1)), kernel_constraint="non_neg")
    model.set_weights([np.array([[1.0], [-1.0]])])
    descend(model, 20, callbacks=[UseEvalParams(keep=True)])
    assert theta(weights(model))[1] == 0


@pytest.mark.parametrize(
    "edit",
    [lambda w: np.clip(w, -0.1, 0.1), lambda w: w / np.linalg.norm(w)],
    ids=["box", "sphere"],
)
def test_a_projection_through_assign_is_no_load(edit):
    rng = np.random.default_rng(0)
    stack = to.MovingAverage(to.ScheduleFreeSGD(lr=0.05), 0.9)
    params = edit(rng.standard_normal((20, 16), np.float32))
    variable, state = keras.Variable(params.copy()), stack.init(params)
    step = stepper(optimizer := KerasOptimizer(stack), [variable])
    for _ in range(30):
        grad = rng.standard_normal(params.shape, np.float32) - 5 * params
        state, params = stack.update(to.Grad(grad), state, params)
        step([grad])
        params = edit(params)
        variable.assign(edit(numpy(variable)))
    optimizer.eval()
    np.testing.assert_allclose(numpy(variable), stack.eval_params(state, params), atol=1e-5)


def test_an_average_follows_a_frozen_layer():
    fit(model := compiled(KerasOptimizer(AVERAGE)), 1)
    (layer := model.get_layer("hidden")).trainable = False
    model.compile(model.optimizer, "mse")
    frozen, out = numpy(layer.kernel), weights(model)
    assert not np.allclose(fit(model, 10)["net/out/kernel"], out["net/out/kernel"], atol=1e-2)
    with model.optimizer.eval_params():
        np.testing.assert_allclose(numpy(layer.kernel), frozen, atol=1e-6)
    np.testing.assert_array_equal(numpy(layer.kernel), frozen)


@pytest.mark.parametrize("keep", [False, True])
def test_early_stopping_and_checkpoints_hold_the_point_that_was_scored(keep, tmp_path):
    model = compiled(KerasOptimizer(FREE))
    start, path = model.get_weights(), tmp_path / "best.keras"
    model.optimizer.build(model.trainable_variables)
    fresh = [numpy(each) for each in model.optimizer.variables]
    # The loss falls with each epoch, so that under "max" the best is the first.
    for mode, order in [("max", 1), ("max", -1), ("min", 1), ("min", -1)]:
        model.optimizer.train()
        model.set_weights(start)
        model.optimizer.set_weights(fresh)
        callbacks = [
            UseEvalParams(keep=keep),
            keras.callbacks.EarlyStopping(mode=mode, patience=9, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(path, save_best_only=True, mode=mode),
        ]
        fit(model, 3, validation_data=(X, Y), callbacks=callbacks[::order])
        best = FREE.eval_params(*fit_in_the_core(FREE, 1 if mode == "max" else 3))
        assert_close(weights(model), best)
        assert_close(point(model), best)
        assert_same(weights(keras.saving.load_model(path, compile=False)), weights(model))


@pytest.mark.parametrize("stack", [to.NIGT(lr=0.5, gamma=0.1), EVERY_MEMORY])
def test_a_checkpoint_at_the_evaluation_point_resumes_exactly(stack, tmp_path):
    fit(model := compiled(KerasOptimizer(stack)), 1)
    with model.optimizer.eval_params():
        shipped = weights(model)
        model.save(tmp_path / "inside.keras")
    trained, final = fit(model, 1), point(model)
    loaded = keras.saving.load_model(tmp_path / "inside.keras")
    assert_same(weights(loaded), shipped)
    assert_same(point(loaded), shipped)
    fit(loaded, 1, callbacks=[UseEvalParams(keep=True)])
    assert_same(weights(loaded), final)
    loaded.save_weights(tmp_path / "kept.weights.h5")
    expected = fit(model, 1)
    assert_same(fit(loaded, 1), expected)
    model.load_weights(tmp_path / "kept.weights.h5")
    assert_same(weights(model), final)
    model.optimizer.train()
    assert_same(weights(model), trained)
    assert_same(fit(model, 1), expected)


def test_backup_and_restore_resumes_exactly(tmp_path):
    def fail(epoch, _):
        if epoch == 1:
            raise KeyError

    def run(model, *more):
        callbacks = [UseEvalParams(), keras.callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        return fit(model, 3, validation_data=(X, Y), callbacks=callbacks)

    with pytest.raises(KeyError):
        run(compiled(KerasOptimizer(FREE)), keras.callbacks.LambdaCallback(on_epoch_end=fail))
    assert_same(run(compiled(KerasOptimizer(FREE))), fit(compiled(KerasOptimizer(FREE)), 3))


@pytest.mark.usefixtures("_mixed_float16")
def test_such_a_checkpoint_resumes_under_keras_loss_scale(tmp_path):
    model, path = compiled(KerasOptimizer(FREE)), tmp_path / "model.keras"
    shipped = fit(model, 1, callbacks=[UseEvalParams(keep=True)])
    model.save(path)
    expected = fit(model, 1)
    assert_same(fit(keras.saving.load_model(path), 1), expected)
    keras.config.set_dtype_policy("float32")
    assert_same(weights(loaded := keras.saving.load_model(path)), shipped)
    assert_close(fit(loaded, 1), expected, 1e-3)


@only("tensorflow")
def test_a_tensorflow_checkpoint_at_the_evaluation_point_resumes_exactly(tmp_path):
    import tensorflow as tf  # noqa: PLC0415

    fit(model := compiled(KerasOptimizer(FREE)), 1, callbacks=[UseEvalParams(keep=True)])
    checkpoint = tf.train.Checkpoint(model=model)
    path = checkpoint.save(str(tmp_path / "kept"))
    expected = fit(model, 1)
    checkpoint.restore(path)
    assert_same(fit(model, 1), expected)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(X), model(X), atol=1e-6)


class Fails(keras.callbacks.Callback):
    def on_test_batch_end(self, batch, logs=None):
        raise KeyError("failed")

    on_predict_batch_end = on_test_batch_end


def test_a_failed_evaluation_leaves_no_stale_weights():
    model, callback = compiled(KerasOptimizer(FREE)), UseEvalParams()
    failures = [
        lambda: fit(model, 1, validation_data=(X, Y), callbacks=[callback, Fails()]),
        lambda: model.predict(X, verbose=0, callbacks=[callback, Fails()]),
        lambda: model.predict(X[:, :3], verbose=0, callbacks=[callback]),
    ]
    for epochs, failure in enumerate(failures, 2):
        with pytest.raises(Exception, match=r"failed|ncompatible|shape"):
            failure()
        trained = fit(model, 1)
        assert_close(trained, fit_in_the_core(FREE, epochs)[1])
        gc.collect()
        model.predict(X, verbose=0, callbacks=[callback])
        assert_same(weights(model), trained)
    new = [each + 1 for each in model.get_weights()]
    with pytest.raises(KeyError):
        failures[1]()
    model.set_weights(new)
    assert_same(point(model), dict(enumerate(new)))


@only("torch")  # No back end does anything of its own here.
def test_an_average_of_a_network_with_batch_normalization_is_a_good_model():
    from sklearn.datasets import load_digits  # noqa: PLC0415

    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x, layers = x.reshape(-1, 8, 8, 1).astype("float32") / 16, keras.layers
    hidden = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *hidden, layers.Dense(10, "softmax")])
    optimizer = KerasOptimizer(to.MovingAverage(to.AdamW(lr=1e-2)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x[::2], y[::2], 18, 10, verbose=0)
    trained = dict(enumerate(model.get_weights()))
    assert model.evaluate(x[1::2], y[1::2], 900, verbose=0, callbacks=[UseEvalParams()])[1] > 0.94
    assert_same(dict(enumerate(model.get_weights())), trained)


def test_weights_that_are_set_at_the_evaluation_point_stand():
    trained = fit(model := compiled(KerasOptimizer(FREE)), 1)
    with model.optimizer.eval_params():
        (bias := model.get_layer("out").bias).assign(new := numpy(bias) + np.float32(1e-4))
    assert_same(weights(model), trained | {bias.path: new})
    np.testing.assert_array_equal(point(model)[bias.path], new)


def test_an_interrupt_finds_a_swap_whole(monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    trained = fit(model := compiled(KerasOptimizer(FREE)), 1)
    variable, calls = model.trainable_variables[1], []
    assign = variable.assign
    for interrupted in (1, 2):  # On entering, and on leaving.

        def interrupting(value, interrupted=interrupted):
            calls.append(None)
            if len(calls) == interrupted:
                signal.raise_signal(signal.SIGINT)
            return assign(value)

        calls.clear()
        monkeypatch.setattr(variable, "assign", interrupting)
        with pytest.raises(KeyboardInterrupt):
            point(model)
        assert_same(weights(model), trained)


def test_training_at_the_evaluation_point_is_refused():
    trained = fit(model := compiled(KerasOptimizer(FREE)), 1)
    with model.optimizer.eval_params():
        for train in (lambda: fit(model, 1), lambda: model.train_on_batch(X, Y)):
            with pytest.raises(to.TreeError, match="inside eval_params"):
                train()
    for _ in range(2):
        model.optimizer.eval()
    with pytest.raises(to.TreeError, match=r"optimizer\.train\(\)"):
        model.optimizer.apply(model.trainable_variables)
    for _ in range(2):
        model.optimizer.train()
    assert_same(weights(model), trained)


def test_a_new_optimizer_goes_on_from_the_point_that_was_kept():
    kept = fit(model := compiled(KerasOptimizer(FREE)), 1, callbacks=[UseEvalParams(keep=True)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    assert_same(fit(model, 1), kept)


@pytest.mark.parametrize(
    ("file", "stack"),
    [
        ("average.keras", AVERAGE),
        ("swa.keras", SWA),
        ("schedule-free.keras", FREE),
        ("schedule-free.weights.h5", FREE),
    ],
)
@keras_3_16
def test_a_file_of_format_1_has_its_point_and_resumes(file, stack):
    """The release that wrote format 1 saved each, from `compiled` after one epoch on torch."""
    if file.endswith(".keras"):
        model = keras.saving.load_model(HERE / f"format-1-{file}")
    else:
        fit(model := compiled(KerasOptimizer(stack)), 3)
        model.load_weights(HERE / f"format-1-{file}")
    assert_close(point(model), stack.eval_params(*fit_in_the_core(stack, 1)))
    state, params = fit_in_the_core(stack)
    assert_close(fit(model, 1), params)
    assert_close(point(model), stack.eval_params(state, params))


@pytest.mark.usefixtures("_mixed_float16")
@pytest.mark.parametrize("policy", ["mixed_float16", "float32"])
@keras_3_16
def test_a_file_of_format_1_keeps_keras_loss_scale(policy):
    keras.config.set_dtype_policy(policy)
    model = keras.saving.load_model(HERE / "format-1-scaled.keras")
    keras.config.set_dtype_policy("float32")
    assert float(model.optimizer.scale_loss(1.0)) == 64
    assert_close(point(model), AVERAGE.eval_params(*fit_in_the_core(AVERAGE, 1)), 5e-3)
