"""Exported steps pass onnx's checker, and take the core's steps in onnxruntime."""

import dataclasses

import attrs
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from catalog import EVERYTHING, name_of
from stepping import assert_close, bits

import typedopt as to
from typedopt import ops, schedules
from typedopt.adapters.onnx import export_step, from_feeds, grad_feeds, to_feeds
from typedopt.graph import node
from typedopt.graph.operations import OPERATIONS
from typedopt.rules import Optimizer, State

SHAPES = {"kernel": (3, 4), "bias": (4,), "scale": (), "empty": (0, 2)}


def random_tree(rng, dtype, shapes):
    return {name: np.array(rng.normal(size=shape), dtype) for name, shape in shapes.items()}


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_bound(session, given, feeds):
    """Run through bindings, since `session.run` takes and gives no bfloat16 arrays."""

    def value(array):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, kind)

    binding, new = session.io_binding(), {name: np.empty_like(a) for name, a in feeds.items()}
    for name, array in given.items():
        binding.bind_ortvalue_input(name, value(array))
    for name, array in new.items():
        binding.bind_ortvalue_output(f"new/{name}", value(array))
    session.run_with_iobinding(binding)
    return new


def compare(
    optimizer,
    dtype="float64",
    tolerance=1e-11,
    *,
    steps=8,
    spoiled=(),
    weights=None,
    shapes=SHAPES,
    update=to.reference_update,  # The kernels are held to it elsewhere, and it compiles nothing.
):
    """Step in both, compare every array after each step, and return the last feeds."""
    rng = np.random.default_rng(0)
    params = random_tree(rng, dtype, shapes)
    model = export_step(optimizer, params)
    onnx.checker.check_model(model, full_check=True)
    assert {each.domain for each in model.graph.node} == {""}
    session, state = runtime(model), optimizer.init(params)
    feeds = to_feeds(optimizer, state, params)
    assert [each.name for each in model.graph.output] == [f"new/{name}" for name in feeds]
    for step in range(steps):
        grads = to.Grad(random_tree(rng, dtype, shapes))
        if step in spoiled:
            grads.tree["kernel"][1, 2] = spoiled[step]
        weight = weights[step] if weights else None
        state, params = update(optimizer, grads, state, params, weight=weight)
        given = feeds | grad_feeds(grads, params)
        if model.graph.input[-1].name == "weight":
            given["weight"] = np.array(1 if weight is None else weight, np.float64)
        feeds = run_bound(session, given, feeds)
        expected = to_feeds(optimizer, state, params)
        assert [each.dtype for each in feeds.values()] == [each.dtype for each in expected.values()]
        assert_close(widened(feeds), widened(expected), tolerance)
    return feeds


def widened(feeds):
    return {name: np.asarray(each, np.float64) for name, each in feeds.items()}


def uses_matrices(optimizer):
    return type(optimizer).__name__ in {"Adafactor", "AdamMini", "Muon", "SOAP", "Shampoo"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-5)])
@pytest.mark.parametrize("optimizer", EVERYTHING, ids=name_of)
def test_everything_in_the_catalog(optimizer, dtype, tolerance):
    try:
        compare(optimizer, dtype, tolerance)
    except to.RuleError as error:
        if "random numbers" in str(error) and hasattr(optimizer, "seed"):
            pytest.skip("random numbers are refused")
        if "leave out Quantized" in str(error) and isinstance(optimizer, to.Quantized):
            pytest.skip("slots in 8 bits are refused")
        if "whole matrices" not in str(error) or not uses_matrices(optimizer):
            raise
        pytest.skip("matrix rules are refused")


COSINE = schedules.Warmup(schedules.Cosine(0.1, steps=4), steps=2, start=0.01)
DEEP = [
    to.Lookahead(to.SkipNonFinite(to.ClipByGlobalNorm(to.AdamW(lr=COSINE), 1.0)), sync_period=2),
    to.LossScale(
        to.MovingAverage(to.Accumulate(to.LAMB(lr=COSINE), 2)), initial_scale=4.0, growth_steps=2
    ),
    to.SkipNonFinite(
        to.MultiOptimizer(
            {"bias": to.Frozen(), "kernel": to.SWA(to.Prodigy(), 1, 2)}, default=to.NIGT(lr=COSINE)
        )
    ),
]


@pytest.mark.parametrize("optimizer", DEEP, ids=name_of)
def test_deep_stacks_skip_steps_as_the_kernels_do(optimizer):
    spoiled = {0: np.inf, 3: np.nan, 4: -np.inf}
    feeds = compare(optimizer, steps=12, spoiled=spoiled, update=to.Optimizer.update)
    assert 0 < feeds[f"state/{type(optimizer).__name__}/_step"] <= 9
    assert np.isfinite(feeds["params/kernel"]).all()


def test_accumulate_takes_a_weight():
    feeds = compare(to.Accumulate(to.Adam(lr=0.1), 2), weights=[1, 3, 0, 0, 0.5, 0, 2, 2.0])
    assert feeds["state/Accumulate.Adam/_step"] == 3


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.Constant(0.1),
        schedules.CosineRestarts(0.1, period=2, period_factor=2.0, cycle_factor=0.5),
        schedules.Cyclic(0.01, 0.1, up_steps=2, cycle_factor=0.5),
        schedules.Exponential(0.1, factor=0.5, every=3),
        schedules.InverseSqrt(0.1, timescale=2),
        schedules.InverseTime(0.1, rate=0.5, every=2, staircase=True),
        schedules.Join([0.1, schedules.Linear(0.2, steps=3)], boundaries=[2]),
        schedules.OneCycle(0.1, steps=7),
        schedules.Piecewise([0.1, 0.2, 0.3], boundaries=[2, 5]),
        schedules.Polynomial(0.1, steps=6, power=1.5),
        schedules.ReduceOnPlateau(0.1),
        schedules.StepDecay(0.1, every=3),
        schedules.WarmupStableDecay(0.1, warmup_steps=2, stable_steps=2, decay_steps=3),
    ],
    ids=lambda each: type(each).__name__,
)
def test_schedules_are_part_of_the_model(schedule):
    compare(to.SGD(lr=schedule))


def test_random_rounding_repeats_its_positions_as_the_kernels_do():
    optimizer = to.HalfPrecisionState(to.SGD(lr=0.5, momentum=0.5))
    compare(optimizer, "float32", 0, steps=2, shapes={"w": (3, 2**15)}, update=to.Optimizer.update)


def test_factors_that_float32_would_round_are_kept():
    compare(to.Adam(lr=0.1, beta1=1 - 1e-9, beta2=1 - 1e-9, eps=1e-60), tolerance=1e-13)
    compare(to.SGD(lr=1 - 1e-9, momentum=1 - 1e-9), tolerance=1e-13)
    compare(Probe(lambda x, g: g / (0 * x + 1e-60)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_small_updates_of_16_bit_leaves_add_up(dtype):
    feeds = compare(to.SGD(lr=2.0**-16, momentum=0.5), dtype, 0)
    assert feeds["state/SGD/_residual/kernel"].all()


@attrs.frozen(eq=False)
class ProbeState(State):
    pass


@attrs.frozen
class Probe(Optimizer):
    """Sets the parameter to a function of it and its gradient."""

    function: object

    def init(self, params):
        return ProbeState()

    def rule(self, grad, state, param, step):
        return state, self.function(param, grad)


FUNCTIONS = {
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "max": lambda x, g: ops.max(g),
    "tree_max": lambda x, g: ops.tree_max(g),
    "sum": lambda x, g: ops.sum(g) + ops.sum(1 + 0 * ops.sum(x)),
    "sign": lambda x, g: ops.sign(g),
    "functions": lambda x, g: ops.cos(g) - ops.tanh(x) * ops.exp(-g) + ops.log(abs(x)),
    "power": lambda x, g: ops.floor(x) + abs(x) ** g / ops.sqrt(g),
    "tests": lambda x, g: ops.where((x != g) & ~(x <= g) | (x == g), 1, 2),
    "sin": lambda x, g: ops.sin(x) + g,
    "log1p": lambda x, g: ops.log1p(x * 1e-9) * 1e9 + ops.log1p(g),
    "expm1": lambda x, g: ops.expm1(x * 1e-9) * 1e9 + ops.expm1(g),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_and_infinity_pass_as_in_the_core(name, dtype):
    optimizer = Probe(FUNCTIONS[name])
    special = [0.0, 1.5, np.nan, -2.0, np.inf, -np.inf]
    x, g = (each.astype(dtype) for each in np.meshgrid(special, special))
    params, grads = [x, np.ones(3, dtype)], to.Grad([g, np.arange(3, dtype=dtype)])
    state = optimizer.init(params)
    feeds = to_feeds(optimizer, state, params) | grad_feeds(grads, params)
    got = runtime(export_step(optimizer, params)).run(["new/params/0", "new/params/1"], feeds)
    assert_close(got, to.reference_update(optimizer, grads, state, params)[1], 1e-6)


def test_the_probes_cover_every_operation():
    seen = set()

    def record(x, g):
        results = [function(x, g).node for function in FUNCTIONS.values()]
        seen.update(each.op for each in node.in_order(results))
        return x

    export_step(Probe(record), 1.0)
    assert seen >= OPERATIONS.keys()


@dataclasses.dataclass
class Net:
    weights: list
    temperature: float
    epoch: int


def test_a_run_moves_to_onnx_and_back():
    optimizer = to.MovingAverage(to.Adam(lr=0.1))
    params = Net([np.asfortranarray(np.arange(6.0).reshape(2, 3))], 2.0, 7)
    grads = to.Grad(Net([np.ones((2, 3), np.float32)], 0.5, None))
    state, params = to.reference_update(optimizer, grads, optimizer.init(params), params)
    feeds = to_feeds(optimizer, state, params)
    assert list(feeds)[:3] == [
        "params/weights/0",
        "params/temperature",
        "state/MovingAverage/_step",
    ]
    session, before = runtime(export_step(optimizer, params)), bits((state, params))
    feeds = dict(zip(feeds, session.run(None, feeds | grad_feeds(grads, params)), strict=True))
    got = from_feeds(optimizer, feeds, params)
    assert_close(tuple(got), to.reference_update(optimizer, grads, state, params))
    assert (got.state.step, type(got.params.temperature), got.params.epoch) == (2, float, 7)
    assert bits((state, params)) == before


def test_a_norm_over_many_leaves():
    params = [np.full(1, 3.0) for _ in range(1100)]  # More than Python's limit on recursion.
    model = export_step(to.ClipByGlobalNorm(to.SGD(), 1.0), params)
    assert sum(each.op_type == "ReduceSum" for each in model.graph.node) == len(params)


def test_a_python_function_is_refused():
    with pytest.raises(to.HyperparameterError, match=r"Adam\.lr is computed by Python code"):
        export_step(to.Lookahead(to.Adam(lr=lambda step: 0.1)), np.ones(2))


def test_matrix_work_is_refused():
    optimizer = Probe(lambda x, g: ops.on_arrays(lambda _, g: (g @ g,), g)[0])
    with pytest.raises(to.RuleError, match="parameter 'w' works on whole matrices"):
        export_step(optimizer, {"w": np.eye(2)})


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"z": np.ones(2, complex)}, "'z' is complex"),
        ({"a/b": 1.0, "a": {"b": 1.0}}, "2 parameters are named 'a/b'"),
        ({"n": 1}, "no floating-point leaf"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(to.TreeError, match=message):
        export_step(to.SGD(), params)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (None, "'grads/w' is missing or sparse"),
        (to.SparseRows([0], np.ones(1)), "'grads/w' is missing or sparse"),
        (np.ones(3), r"gradient 'w' has shape \(3,\)"),
        (np.ones(2, complex), "both must be real"),
        ("text", "gradient 'w' is a str"),
    ],
)
def test_bad_gradients_are_refused(grad, message):
    with pytest.raises(to.TreeError, match=message):
        grad_feeds(to.Grad({"w": grad}), {"w": np.ones(2)})


def test_feeds_that_do_not_fit_are_refused():
    optimizer, params = to.Adam(), {"w": np.ones(2)}
    feeds = to_feeds(optimizer, optimizer.init(params), params)
    with pytest.raises(to.TreeError, match=r"'params/w' is float64 of shape \(3,\)"):
        from_feeds(optimizer, feeds | {"params/w": np.ones(3)}, params)
    with pytest.raises(to.TreeError, match="'params/w' is None"):
        from_feeds(optimizer, {f"new/{name}": each for name, each in feeds.items()}, params)
