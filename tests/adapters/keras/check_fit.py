"""`fit`, with callbacks, mixed precision, distribution and saving."""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras_problem import (
    BACKEND,
    X,
    Y,
    _mixed_float16,  # noqa: F401
    assert_close,
    compiled,
    fit,
    fit_in_the_core,
    keras_3_16,
    numpy,
    only,
    point,
    pytestmark,  # noqa: F401
    weights,
)

import typedopt as to
from typedopt.adapters.keras import KerasOptimizer, UseEvalParams, from_keras

FIXTURE = Path(__file__).with_name("format-1.keras")
ADAM = to.Adam(lr=0.05, eps=1e-7, eps_on="uncorrected")
DEEP = to.MovingAverage(to.Lookahead(to.ClipByGlobalNorm(to.AdamW(lr=0.05), 0.2), 3), 0.7)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lion"])
def test_fit_agrees_with_keras_own(name):
    theirs = getattr(keras.optimizers, name)(0.05)
    assert_close(fit(compiled(KerasOptimizer(from_keras(theirs)))), fit(compiled(theirs)))


@pytest.mark.parametrize("stack", [to.NIGT(lr=0.5, gamma=0.1), to.QHM(lr=0.3, beta=0.9), DEEP])
def test_fit_agrees_with_the_core(stack):
    model = compiled(KerasOptimizer(stack), jit_compile=BACKEND != "torch")
    assert_close(fit(model), fit_in_the_core(stack)[1])


@only("tensorflow")
@pytest.mark.parametrize(("size", "is_fused"), [(8, False), (2**14, True)])
def test_xla_takes_only_large_variables_in_a_plain_graph(size, is_fused):
    import tensorflow as tf  # noqa: PLC0415

    params, grad = np.random.default_rng(0).standard_normal((2, size), "float32")
    optimizer, variable, state = KerasOptimizer(DEEP), keras.Variable(params), DEEP.init(params)
    optimizer.build([variable])
    step = tf.function(lambda: optimizer.apply([tf.constant(grad)]))
    for _ in range(3):
        step()
        state, params = DEEP.update(to.Grad(grad), state, params)
    optimizer.eval()
    assert_close({"w": numpy(variable)}, {"w": DEEP.eval_params(state, params)})
    assert ("XlaMustCompile" in str(step.get_concrete_function().graph.as_graph_def())) == is_fused


@only("torch")
@pytest.mark.filterwarnings("ignore")  # Dynamo has much to say about Keras.
def test_torch_compile_leaves_the_kernels_alone():
    import torch  # noqa: PLC0415

    optimizer, variable = KerasOptimizer(to.QHM(lr=0.5, nu=0)), keras.Variable([1.0])
    optimizer.build([variable])
    torch.compile(optimizer.apply, backend="eager")([torch.ones(1)])
    assert numpy(variable) == [0.5]


def test_base_options_act_once():
    options = {"weight_decay": 0.3, "global_clipnorm": 0.2, "gradient_accumulation_steps": 2}
    options |= {"use_ema": True, "ema_momentum": 0.5, "loss_scale_factor": 8.0}
    theirs = keras.optimizers.Adam(0.05, **options)
    assert_close(fit(compiled(KerasOptimizer(ADAM, **options))), fit(compiled(theirs)))


def test_callbacks_and_schedules_reach_through_wrappers():
    def callbacks():
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9)
        return [keras.callbacks.LearningRateScheduler(lambda _, lr: 0.8 * lr), plateau]

    stack = to.SWA(to.SkipNonFinite(ADAM))
    models = compiled(KerasOptimizer(stack)), compiled(keras.optimizers.Adam(0.05))
    assert_close(*(fit(model, 3, callbacks=callbacks()) for model in models))
    assert float(models[0].optimizer.learning_rate) == pytest.approx(0.05 * 0.8**3 / 4)
    cosine = keras.optimizers.schedules.CosineDecay(0.05, 8)
    expected = fit_in_the_core(to.replace(stack, lr=to.schedules.Cosine(0.05, steps=8)))[1]
    assert_close(fit(compiled(KerasOptimizer(stack, cosine))), expected)


@pytest.mark.usefixtures("_mixed_float16")
@pytest.mark.parametrize("auto", [True, False])
def test_mixed_float16_has_one_loss_scale(auto, tmp_path):
    # SGD would show a second scale, where Adam would divide it out.
    sgd, path = to.SGD(lr=0.2, momentum=0.5), tmp_path / "model.keras"
    model = compiled(optimizer := KerasOptimizer(to.LossScale(sgd)), auto_scale_loss=auto)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == auto
    assert isinstance(optimizer.stack, to.LossScale) != auto
    fit(model, 1)
    model.save(path)
    if not auto:
        for add_a_scale in (
            lambda: model.compile(optimizer),
            lambda: keras.saving.load_model(path),
        ):
            with pytest.raises(to.HyperparameterError, match="auto_scale_loss=False"):
                add_a_scale()
        keras.config.set_dtype_policy("float32")
    resumed = fit(keras.saving.load_model(path), 1)
    keras.config.set_dtype_policy("float32")
    assert_close(resumed, fit_in_the_core(sgd)[1], 3e-3)


@pytest.mark.usefixtures("_mixed_float16")
def test_keras_loss_scale_survives_loading_under_the_default_policy(tmp_path):
    model = compiled(KerasOptimizer(to.Lookahead(to.SGD(lr=0.2, momentum=0.5), 3)))
    fit(model, 1)
    model.optimizer.dynamic_scale.assign(64.0)
    keras.config.set_dtype_policy("float32")
    loaded = model
    for _ in range(2):  # The second file has the scale in its stack.
        loaded.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        state = loaded.optimizer.state
        assert (state.step, state.inner.step, state.scale, float(state.streak)) == (4, 4, 64, 4)
    assert_close(fit(loaded, 1), fit(model, 1), 1e-4)


@pytest.mark.usefixtures("_mixed_float16")
def test_a_scale_that_cannot_be_replaced_keeps_the_state_and_refuses_to_train(tmp_path):
    fit(model := compiled(KerasOptimizer(ADAM, clipnorm=1.0)), 1)
    model.save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.state.step == 4
    with pytest.raises(Exception, match="global dtype policy is mixed_float16"):
        fit(loaded, 1)


def test_weights_that_are_set_after_building_are_the_start():
    model = compiled(KerasOptimizer(DEEP))
    start, pretrained = weights(model), model.get_weights()
    model.set_weights([each + 1 for each in pretrained])
    model.optimizer.build(model.trainable_variables)
    model.set_weights(pretrained)
    with model.optimizer.eval_params():
        assert_close(weights(model), start, 0)
    state, params = fit_in_the_core(DEEP)
    assert_close(fit(model), params)
    with model.optimizer.eval_params():
        assert_close(weights(model), DEEP.eval_params(state, params))


def test_a_point_that_was_kept_is_not_moved_again():
    model = compiled(KerasOptimizer(stack := to.ScheduleFreeAdamW(lr=0.05)))
    fit(model, callbacks=[UseEvalParams(keep=True)])
    with model.optimizer.eval_params():
        assert_close(weights(model), stack.eval_params(*fit_in_the_core(stack)))


def embedding(optimizer, **options):
    start = keras.initializers.RandomNormal(seed=0)
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5, 2, start)])
    model.compile(optimizer, "mse", **options)
    model.fit(np.int32([0, 0, 1, 2, 2, 2, 1]), Y[:7], 3, verbose=0, shuffle=False)
    return model.get_weights()[0]


def test_embedding_gradients_add_up_repeated_rows():
    table = embedding(keras.optimizers.SGD(0.0))
    stack = to.Adagrad(lr=0.5)
    state = stack.init(table)
    for rows, y in [([0, 0, 1], Y[:3]), ([2, 2, 2], Y[3:6]), ([1], Y[6:7])]:
        grad = to.SparseRows(rows, 2 * (table[rows] - y) / y.size)
        state, table = stack.update(to.Grad(grad), state, table)
    np.testing.assert_allclose(embedding(KerasOptimizer(stack)), table, atol=1e-6)


@only("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_lazy_rows_sees_tensorflows_sparse_gradients(xla):
    lazy = embedding(KerasOptimizer(to.LazyRows(to.SGD(lr=0.5, momentum=0.9))), jit_compile=xla)
    # Rows 0 and 2 are listed once, so their momentum never acts.
    np.testing.assert_allclose(lazy[::2], embedding(keras.optimizers.SGD(0.5))[::2], atol=1e-6)


def test_compiling_twice_keeps_the_state():
    model = compiled(KerasOptimizer(DEEP))
    fit(model, 1)
    model.compile(model.optimizer, "mse")
    assert_close(fit(model, 1), fit_in_the_core(DEEP)[1])
    model.compile(KerasOptimizer(DEEP), "mse")
    fit(model, 1)
    assert model.optimizer.state.step == 4


def test_eval_params_in_a_callback_and_a_context():
    model, (state, params) = compiled(KerasOptimizer(DEEP)), fit_in_the_core(DEEP)
    trained = fit(model, validation_data=(X, Y), callbacks=[UseEvalParams()])
    assert_close(trained, params)
    validated = model.history.history["val_loss"][-1]
    with model.optimizer.eval_params():
        assert_close(weights(model), DEEP.eval_params(state, params))
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(validated)
    with pytest.raises(KeyError), model.optimizer.eval_params():
        raise KeyError
    assert_close(weights(model), trained, 0)
    kept = fit(model, 1, callbacks=[UseEvalParams(keep=True)])
    assert_close(kept, DEEP.eval_params(*fit_in_the_core(DEEP, 3)))


def test_a_saved_model_resumes_exactly(tmp_path):
    lr = keras.optimizers.schedules.CosineDecay(0.05, 20)
    inner = to.MultiOptimizer(
        {"hidden": to.HalfPrecisionState(to.AdamW(lr=lr))},
        to.Quantized(to.SGD(lr=0.1, momentum=0.5), min_size=0),
    )
    model = compiled(KerasOptimizer(to.Accumulate(inner, 3)), "bfloat16")
    fit(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(fit(loaded), fit(model), 0)
    for ours, theirs in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(numpy(ours), numpy(theirs))


@keras_3_16
def test_a_file_of_format_1_resumes():
    """It was saved on TensorFlow, from `compiled(KerasOptimizer(DEEP))` after one epoch."""
    model = keras.saving.load_model(FIXTURE)
    assert model.optimizer.stack == DEEP
    state, params = fit_in_the_core(DEEP)
    assert_close(fit(model, 1), params)
    with model.optimizer.eval_params():
        assert_close(weights(model), DEEP.eval_params(state, params))


def test_a_later_format_is_refused():
    with zipfile.ZipFile(FIXTURE) as file:
        config = json.loads(file.read("config.json"))["compile_config"]["optimizer"]["config"]
    with pytest.raises(to.CheckpointError, match="format 3"):
        KerasOptimizer.from_config(config | {"format": 3})


@only("jax", "tensorflow")
def test_two_devices_give_the_numbers_of_one():
    if BACKEND == "jax":
        scope = keras.distribution.DataParallel().scope()
    else:
        import tensorflow as tf  # noqa: PLC0415

        scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
    with scope:
        model = compiled(KerasOptimizer(to.LossScale(DEEP)))
        trained = fit(model, validation_data=(X, Y), callbacks=[UseEvalParams()])
        assert_close(trained, fit_in_the_core(DEEP)[1])
    for each in [*model.optimizer.variables, *model.weights]:
        if BACKEND == "jax":
            copies = [shard.data for shard in each.value.addressable_shards]
        else:
            copies = each.value.values
        first, second = map(numpy, copies)
        np.testing.assert_array_equal(first, second)


@only("jax")
def test_slots_are_sharded_like_their_variables():
    layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["data", "model"]))
    layouts[".*hidden.kernel.*"] = ("model", None)
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="data").scope():
        model = compiled(KerasOptimizer(stack := to.MovingAverage(to.ClipByNorm(ADAM, 0.1))))
        state, params = fit_in_the_core(stack)
        assert_close(fit(model, validation_data=(X, Y), callbacks=[UseEvalParams()]), params)
        assert_close(point(model), stack.eval_params(state, params))
    assert model.optimizer.state.inner.inner.m[0].addressable_shards[0].data.shape == (2, 3)
