"""Custom loops: every stack against the core, and `from_keras` against Keras' own optimizers."""

import keras
import numpy as np
import pytest
from catalog import EVERYTHING, name_of
from keras_problem import (
    SHAPES,
    assert_close,
    draw,
    in_a_loop,
    in_the_core,
    keras_3_16,
    numpy,
    only,
    pytestmark,  # noqa: F401
    stepper,
    variables_of,
)

import typedopt as to
from typedopt.adapters.keras import KerasOptimizer, from_keras

START, GRADS = draw(0), [draw(seed) for seed in range(1, 7)]
THEIRS = vars(keras.optimizers) | vars(keras.optimizers.schedules)


@pytest.mark.parametrize("stack", EVERYTHING, ids=name_of)
def test_every_stack_follows_the_core(stack):
    optimizer = KerasOptimizer(stack)
    found = in_a_loop(optimizer, START, GRADS)
    state, expected = in_the_core(stack, START, GRADS)
    assert_close(found, expected, 2e-4)
    assert optimizer.state.step == state.step


def test_matrix_rules_take_keras_axis_order_and_bfloat16_products():
    found = in_a_loop(KerasOptimizer(to.Muon(lr=0.1, ns_bfloat16=True)), START, GRADS[:2])
    assert_close(found, in_the_core(to.Muon(lr=0.1, layout="in_out"), START, GRADS[:2])[1], 1e-2)


@pytest.mark.parametrize(
    "source",
    [
        "SGD(0.1, nesterov=True, clipvalue=0.5)",
        "SGD(0.1, 0.8, True, weight_decay=0.1, loss_scale_factor=4.0)",
        "Adam(0.1, 0.8, 0.9, 1e-2, True, global_clipnorm=0.5, gradient_accumulation_steps=2)",
        "AdamW(ExponentialDecay(0.1, 2, 0.5), 0.3, clipnorm=0.5)",
        "Adagrad(0.1, 0.3, 1e-2)",
        "Adadelta(0.5, 0.8, 1e-2)",
        "Adafactor(0.5, -0.5, 1e-3, 2.0, 0.5, weight_decay=0.1)",
        "Adamax(0.1, 0.8, 0.5, 1e-2)",
        "Ftrl(0.5, l1_regularization_strength=0.1, l2_regularization_strength=0.2, beta=0.3)",
        "Ftrl(0.1, -0.3, 0.2, l2_shrinkage_regularization_strength=0.1)",
        "Lamb(0.1, 0.8, 0.9, 1e-2, weight_decay=0.1)",
        "Lion(0.1, 0.5, 0.8, weight_decay=0.1)",
        pytest.param("Muon(0.1)", marks=keras_3_16),
        pytest.param(
            "Muon(0.1, 0.8, 0.9, 0.3, 1e-2, 0.1, adam_lr_ratio=0.5, rms_rate=None, nesterov=False)",
            marks=keras_3_16,
        ),
        "Nadam(0.1, 0.8, 0.9, 1e-2)",
        "RMSprop(0.1, 0.8, 0.5, 1e-2, True)",
        # On torch, Keras' own overwrites a value that it still needs.
        pytest.param("ScheduleFreeAdamW(0.1, 0.8, 0.9, 1e-2, 3)", marks=[only("jax"), keras_3_16]),
        "LossScaleOptimizer(SGD(0.1), 4.0, 2)",
    ],
)
def test_from_keras_gives_the_same_numbers(source):
    stack = from_keras(eval(source, THEIRS))
    assert_close(in_the_core(stack, START, GRADS)[1], in_a_loop(eval(source, THEIRS), START, GRADS))


def test_from_keras_keeps_the_average_and_the_exclusions():
    theirs = keras.optimizers.SGD(0.1, weight_decay=0.5, use_ema=True, ema_momentum=0.7)
    theirs.exclude_from_weight_decay(var_names=["^bias$", "dense"])
    stack = from_keras(theirs)
    variables = variables_of(START)
    step = stepper(theirs, variables)
    for each in GRADS:
        step(each.values())
    theirs.finalize_variable_values(variables)
    start, *grads = ({f"dense/{k}": v for k, v in tree.items()} for tree in (START, *GRADS))
    expected = dict(zip(start, map(numpy, variables), strict=True))
    assert_close(stack.eval_params(*in_the_core(stack, start, grads)), expected)


def test_from_keras_gives_the_documented_stacks():
    assert from_keras(keras.optimizers.Ftrl()) == to.Ftrl()
    assert from_keras(keras.optimizers.Adam()) == to.Adam(eps=1e-7, eps_on="uncorrected")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("SGD(use_ema=True, ema_overwrite_frequency=2)", "ema_overwrite_frequency"),
        ("SGD(use_ema=True, gradient_accumulation_steps=2)", "every micro-batch"),
        ("SGD(CosineDecay(0.1, 5), gradient_accumulation_steps=2)", "counts micro-batches"),
        ("SGD(lambda: 0.1)", "a function as its learning_rate"),
        pytest.param("ScheduleFreeAdamW(use_ema=True)", "the training point", marks=keras_3_16),
        ("Muon(adam_lr_ratio=0)", "adam_lr_ratio|older Keras"),
        ("type('Adam', (Adam,), {'__module__': 'mine'})()", "cannot convert mine.Adam"),
        ("(o := AdamW(), o.exclude_from_weight_decay(var_names=['b.*']))[0]", "the pattern"),
    ],
)
def test_from_keras_refuses_what_it_cannot_reproduce(source, reason):
    with pytest.raises(to.HyperparameterError, match=reason):
        from_keras(eval(source, dict(THEIRS)))


@pytest.mark.parametrize(
    ("dtype", "start", "lr"), [("bfloat16", 1, 1e-3), ("float16", 1, 1e-4), ("float16", 1e-5, 1e-8)]
)
def test_small_updates_of_16_bit_variables_add_up(dtype, start, lr):
    params = {"w": np.full(3, start, dtype)}
    grads = [{"w": np.ones(3, dtype)}] * 100
    found = in_a_loop(KerasOptimizer(to.SGD(lr=lr)), params, grads, xla=True)["w"]
    assert found.tolist() == [np.array(float(params["w"][0]) - 100 * lr, dtype)] * 3


def test_half_precision_state_rounds_as_the_core_does():
    stack = to.HalfPrecisionState(to.SGD(lr=0.5, momentum=0.5), seed=7)
    grads = [{"w": np.random.default_rng(n).random(70_000, np.float32)} for n in range(3)]
    in_a_loop(optimizer := KerasOptimizer(stack), grads[0], grads, xla=True)
    assert optimizer.variables[-1].dtype == "bfloat16"
    expected = in_the_core(stack, grads[0], grads)[0].inner.momentum["w"]
    np.testing.assert_array_equal(numpy(optimizer.variables[-1]), expected)


def test_moments_in_8_bits_have_the_cores_bytes():
    stack = to.Quantized(to.SGD(lr=0.5, momentum=0.5), seed=7)
    grads = [{"w": np.random.default_rng(n).standard_normal(7001, np.float32)} for n in range(3)]
    in_a_loop(optimizer := KerasOptimizer(stack), grads[0], grads, xla=True)
    expected = in_the_core(stack, grads[0], grads)[0].inner.momentum
    codes, scales = map(numpy, optimizer.variables[-2:])
    np.testing.assert_array_equal(codes, expected.codes["w"])
    np.testing.assert_array_equal(scales, expected.scales["w"])


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=only("tensorflow"))])
def test_nan_reaches_the_variables_unless_it_is_skipped(xla):
    params, grads = {"w": np.ones(2, "f4")}, [{"w": np.array([np.nan, 1], "f4")}]
    for stack in (to.Lion(), to.SGD(lr=0), to.ClipByValue(to.Adamax(), 1)):
        found = in_a_loop(KerasOptimizer(stack), params, grads, xla=xla)["w"]
        assert np.isnan(found).tolist() == [True, False]
    assert_close(
        in_a_loop(KerasOptimizer(to.SkipNonFinite(to.SGD())), params, grads, xla=xla), params
    )


def test_a_new_rate_reaches_a_wrapped_optimizer():
    optimizer = KerasOptimizer(to.LossScale(to.SWA(to.SGD(lr=0.1)), initial_scale=1))
    step = stepper(optimizer, variables := [keras.Variable(1.0)])
    step([np.float32(1)])
    optimizer.learning_rate = 0.05
    step([np.float32(1)])
    assert numpy(variables[0]) == pytest.approx(0.85)


def test_groups_keep_their_ratios_and_frozen_variables_stay():
    stack = to.MultiOptimizer({"a": to.SGD(lr=0.1), "b": to.SGD(lr=0.3)}, to.Frozen())
    ones = dict.fromkeys("bac", np.float32(1))
    found = in_a_loop(KerasOptimizer(stack, learning_rate=0.2), ones, [ones])
    assert_close(found, {"a": 0.8, "b": 0.4, "c": 1})


@pytest.mark.parametrize(
    "lr",
    [to.schedules.Linear(0.4, steps=4), keras.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0)],
)
def test_a_schedule_in_the_stack_counts_applied_updates(lr):
    optimizer = KerasOptimizer(to.Accumulate(to.SGD(lr=lr), 2))
    ones = {"w": np.float32(1)}
    assert float(optimizer.learning_rate) == pytest.approx(0.4)
    assert_close(in_a_loop(optimizer, ones, [ones] * 4), {"w": 0.3})
    assert float(optimizer.learning_rate) == pytest.approx(0.2)
    with pytest.raises(to.HyperparameterError, match="`lr` is a schedule"):
        optimizer.learning_rate = 0.1


@only("jax", "tensorflow")
def test_a_function_that_needs_a_real_step_gets_a_clear_error():
    optimizer = KerasOptimizer(to.SGD(lr=lambda step: 0.1 if step < 3 else 0.01))
    with pytest.raises(Exception, match="lr is a function that fails on the traced step"):
        in_a_loop(optimizer, START, GRADS)


@only("tensorflow")
def test_a_schedule_that_xla_cannot_compile_works_in_a_plain_graph():
    import tensorflow as tf  # noqa: PLC0415

    def lr(step):
        return tf.reshape(tf.numpy_function(lambda n: 0.5 / (1 + n), [step], tf.float64), ())

    ones = {"w": np.float32(1)}
    assert_close(in_a_loop(KerasOptimizer(to.SGD(lr=lr)), ones, [ones] * 2), {"w": 0.25})


def test_eager_calls_on_some_variables_leave_the_others_counts():
    stack, variables = to.Adam(lr=0.1), variables_of(START)
    optimizer = KerasOptimizer(stack)
    optimizer.build(variables)
    kernel, bias = map(keras.ops.convert_to_tensor, GRADS[0].values())
    optimizer.apply([bias], variables[1:])
    optimizer.apply_gradients([(bias, variables[1]), (kernel, variables[0])])
    expected = in_the_core(stack, START, [GRADS[0] | {"kernel": None}, GRADS[0]])[1]
    assert_close(dict(zip(START, map(numpy, variables), strict=True)), expected)
    with pytest.raises(to.TreeError, match="'bias' is given two gradients"):
        optimizer.apply([bias, bias], [variables[1]] * 2)


def test_constraints_and_overwritten_variables_are_left_to_keras():
    variables = [keras.Variable(1.0, name="same"), keras.Variable(1.0, name="same")]
    variables[0].overwrite_with_gradient = True
    variables[1].constraint = keras.constraints.NonNeg()
    KerasOptimizer(to.Adam(lr=2)).apply([keras.ops.convert_to_tensor(3.0)] * 2, variables)
    assert [numpy(each) for each in variables] == [3, 0]


@only("torch")
def test_torch_steps_in_place_unless_stateless():
    optimizer, variables = KerasOptimizer(to.SGD(lr=0.5, momentum=0.5)), [keras.Variable([1.0])]
    optimizer.build(variables)
    grads, tensor = [keras.ops.ones(1)], variables[0].value
    new, _ = optimizer.stateless_apply([v.value for v in optimizer.variables], grads, [tensor])
    assert (new[0].item(), tensor.item(), optimizer.state.step) == (0.5, 1, 0)
    optimizer.apply(grads)
    assert tensor.item() == 0.5


@only("tensorflow")
def test_a_tensorflow_loop_may_build_inside_its_graph_and_use_checkpoints(tmp_path):
    import tensorflow as tf  # noqa: PLC0415

    variable = keras.Variable([1.0])
    optimizer = KerasOptimizer(to.LossScale(to.Lookahead(to.SGD(lr=0.1), 2), initial_scale=8))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(variable))
        optimizer.apply(tape.gradient(loss, [variable]), [variable])

    step()
    checkpoint = tf.train.Checkpoint(variable=variable, optimizer=optimizer)
    path = checkpoint.save(str(tmp_path / "step"))
    step()
    checkpoint.restore(path)
    assert optimizer.state.step == 1
    step()
    assert numpy(variable) == pytest.approx([0.9])


@pytest.mark.parametrize(
    ("stack", "options", "reason"),
    [
        (to.AdamW(), {"weight_decay": 0.1}, "repeat what the stack's AdamW does"),
        (to.ClipByNorm(to.SGD()), {"clipvalue": 1.0}, "repeat"),
        (to.SWA(to.SGD()), {"use_ema": True}, "repeat"),
        (to.Accumulate(to.SGD(), 2), {"gradient_accumulation_steps": 2}, "repeat"),
        (to.LossScale(to.SGD()), {"loss_scale_factor": 2.0}, "repeat"),
        (to.LossScale(to.SGD()), {"clipnorm": 1.0}, "bypass LossScale; put ClipByNorm"),
        (to.Accumulate(to.SGD(), 2), {"weight_decay": 0.1}, "bypass Accumulate"),
        (to.SGD(lr=lambda _: 0.1), {"weight_decay": 0.1}, "its own learning rate"),
        (to.SGD(lr=lambda _: 0.1), {"learning_rate": 0.1}, "is a schedule"),
        (to.SGD(), {"weight_decay": 0.1}, "in the bfloat16 of 'w'"),
    ],
)
def test_clashing_options_are_refused(stack, options, reason):
    with pytest.raises(to.HyperparameterError, match=reason):
        KerasOptimizer(stack, **options).build([keras.Variable(1.0, dtype="bfloat16", name="w")])


def test_keras_exclusions_serve_its_own_decay_only():
    with pytest.raises(to.HyperparameterError, match="do not reach the decay in the stack"):
        KerasOptimizer(to.AdamW()).exclude_from_weight_decay(var_names=["bias"])
    optimizer = KerasOptimizer(to.SGD(lr=0.1), weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    ones = dict.fromkeys(SHAPES, np.float32(1))
    assert_close(in_a_loop(optimizer, ones, [ones]), {"kernel": 0.8, "bias": 0.9})


def test_one_of_keras_own_is_no_stack():
    with pytest.raises(TypeError, match="from_keras converts"):
        KerasOptimizer(keras.optimizers.SGD())
