"""The multi-tensor back end gives the oracle's results."""

import copy
import math

import attrs
import numpy as np
import pytest
import torch
from catalog import name_of
from multi_tensor import (
    REACHED,
    SHAPES,
    Recorder,
    assert_close,
    assert_like_the_oracle,
    build,
    normal,
    update,
    update_inplace,
)

import typedopt as to
from typedopt import ops, rules, trees
from typedopt.adapters.torch import TorchOptimizer
from typedopt.arrays import describe
from typedopt.arrays.torch import Torch
from typedopt.backends import array, foreach
from typedopt.backends.foreach import bundles
from typedopt.engine import dispatch
from typedopt.engine.analysis import Mode
from typedopt.graph import node
from typedopt.graph.operations import OPERATIONS
from typedopt.graph.storage import FLOATS, STORAGE
from typedopt.graph.tensor import Tensor

STACK = to.MovingAverage(to.SkipNonFinite(to.ClipByGlobalNorm(to.AdamW(lr=0.05), max_norm=1.0)))


@pytest.fixture
def afresh():
    """For tests that change how plans are made."""
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


@pytest.fixture(params=["joined", "in turn", "in parts"])
def bundling(request, monkeypatch, afresh):
    if request.param != "joined":
        monkeypatch.setattr(bundles, "LARGE", 1)
    if request.param == "in parts":
        monkeypatch.setattr(bundles, "BUDGET", 200)


def gradients(dtype=torch.float64, shapes=SHAPES):
    grads = [normal(seed, shapes, dtype) for seed in range(1, 7)]
    grads[0]["second"] = grads[2]["first"] = None
    grads[3] = dict.fromkeys(shapes)
    return grads


@pytest.mark.parametrize("optimizer", REACHED, ids=name_of)
def test_every_optimizer_and_wrapper(optimizer):
    assert_like_the_oracle(optimizer, normal(0), gradients(), 1e-8)


def test_slots_in_8_bits_are_left_to_the_tensors_own_operations():
    def fallback(job):
        assert not foreach.reaches(job)
        return array.build(job)

    optimizer = to.Quantized(to.SGD(lr=0.5, momentum=0.5), min_size=0)  # Its products are exact.
    params, grads = (normal(seed, dtype=torch.bfloat16) for seed in range(2))
    start = (to.Grad(grads), optimizer.init(params), params)
    assert_close(update(optimizer, *start, fallback), optimizer.update(*start), 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        STACK,
        to.Lookahead(to.Accumulate(to.LAMB(lr=to.schedules.Cosine(0.1, steps=5)), every=2)),
        to.MultiOptimizer({"first": to.Prodigy(), "third": to.Frozen()}, to.Lion(lr=0.1)),
        to.Muon(),
    ],
    ids=name_of,
)
def test_stacks_however_their_leaves_are_bundled(optimizer, bundling):
    assert_like_the_oracle(optimizer, normal(0), gradients())


@pytest.mark.parametrize("name", FLOATS)
def test_every_dtype(name, bundling):
    dtype = getattr(torch, name)
    optimizer = to.ClipByGlobalNorm(to.AdamW(lr=0.05), max_norm=1.0)
    params = normal(0, dtype=dtype)
    state = optimizer.init(params)
    for grads in map(to.Grad, gradients(dtype)):
        expected_state, expected = to.reference_update(optimizer, grads, state, params)
        state, params = update(optimizer, grads, state, params)
        assert_close(params, expected, max(torch.finfo(dtype).eps * 2, 1e-12))
        assert_close(state.inner, expected_state.inner, 1e-6)
        for leaf, residual in (state._residual or {}).items():
            same = params[leaf] == expected[leaf]  # A unit is a 2**-23 or 2**-26 of the value.
            assert_close(residual[same].float(), expected_state._residual[leaf][same].float(), 200)


def test_every_storage_type_is_tested():
    stacks = [to.HalfPrecisionState(to.Adam()), to.Quantized(to.Adam(), min_size=0)]
    states = [each.init(torch.ones(3, dtype=torch.float16)) for each in stacks]
    used = {describe(each).dtype for each in trees.flatten(states).leaves if each is not None}
    assert STORAGE.keys() <= used | set(FLOATS)


def test_slots_are_rounded_at_random_as_the_oracle_does(bundling):
    optimizer = to.HalfPrecisionState(to.SGD(lr=0.5, momentum=0.5))  # Its products are exact.
    params = normal(0, dtype=torch.float32)
    params["first"] = params["first"].T.contiguous().T
    assert_like_the_oracle(optimizer, params, gradients(torch.float32), 0)


@attrs.frozen(eq=False)
class PairState(rules.State):
    a: object
    b: object


@attrs.frozen
class Formula(to.Optimizer):
    """Takes its two slots and the parameter from a function."""

    function: object
    rate: rules.NonNegative = 0.5

    def init(self, params):
        return PairState(rules.full_like(params, 0.25), params)

    def rule(self, grad, state, param, step):
        scalars = {"host": step.values(self.rate)[0], "step": step.count / 4, "leaf": step.t / 4}
        a, b, param = self.function(grad, state.a, state.b, param, scalars)
        return PairState(a, b), param


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_operation_with_every_kind_of_operand(op, bundling):
    def applied(x, y):
        if op.startswith("logical"):
            x, y = x > 0.3, y > 0.3
        args = (x > 0.3, x, y) if op == "where" else (x, y)[: OPERATIONS[op].arity]
        return ops.where(True, +Tensor(node.apply(op, *(each.node for each in args))), 0)

    def function(g, a, b, p, scalars):
        x, kinds = abs(g), scalars.values()
        left = sum(applied(x + n, each) for n, each in enumerate(kinds))
        right = sum(applied(each, x + n) + applied(each, each) for n, each in enumerate(kinds))
        return ops.minimum(left, 9), ops.minimum(right, 9), applied(p, g)

    assert_like_the_oracle(Formula(function), normal(0), [normal(1), normal(2), normal(3)])


@pytest.mark.parametrize(
    "function",
    [
        lambda g, a, b, p, s: (b, p, a),
        lambda g, a, b, p, s: (a + g, a + g, a + g),
        lambda g, a, b, p, s: (a * 2 + b, (a * 2) * (b + 1), p - a * b),
        lambda g, a, b, p, s: (g, s["leaf"], 1.5),
        lambda g, a, b, p, s: (b * 3 - a, a / (g * g + 1), s["step"] * p / (abs(b) + 1) + p),
        lambda g, a, b, p, s: (
            a + ops.sum(g),
            b + ops.tree_max(g),
            p / (1 + ops.norm(a - ops.sum(b))),
        ),
        lambda g, a, b, p, s: (
            a + ops.sum(s["leaf"]),
            ops.maximum(b, ops.max(g)),
            p * 1e300 * 1e300,
        ),
    ],
)
def test_rules_that_read_what_they_overwrite(function, bundling):
    assert_like_the_oracle(Formula(function), normal(0), gradients())


def test_any_layout(bundling):
    def tree(seed):
        found = normal(seed, {"gaps": (6, 8), "turned": (5, 3), "image": (2, 3, 4, 4), "row": (9,)})
        image = found["image"].contiguous(memory_format=torch.channels_last)
        return found | {"gaps": found["gaps"][:, ::2], "turned": found["turned"].T, "image": image}

    odd = {name: each.contiguous().float() for name, each in tree(2).items()}
    odd["row"] = torch.tensor(0.5).double().expand(9)
    params, expected = tree(0), tree(0)
    state, expected_state = STACK.init(params), STACK.init(expected)
    for grads in map(to.Grad, [tree(1), odd]):
        update_inplace(STACK, grads, state, params)
        expected_state, expected = to.reference_update(STACK, grads, expected_state, expected)
        assert_close((state, params), (expected_state, expected), 1e-12)


def test_a_lazily_conjugated_gradient():
    params, grads = (normal(seed, dtype=torch.complex128) for seed in (0, 1))
    assert_like_the_oracle(to.Adam(), params, [grads, {n: g.conj() for n, g in grads.items()}])


@pytest.mark.parametrize(
    "optimizer",
    [
        to.Adagrad(lr=0.1),
        to.AdamW(),
        to.ClipByGlobalNorm(to.LazyRows(to.Adam()), max_norm=0.1),
        to.LazyRows(to.HalfPrecisionState(to.SGD(lr=0.5, momentum=0.5))),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_sparse_gradients(optimizer, dtype):
    grads = [normal(seed, dtype=dtype) for seed in (1, 2, 3)]
    for each, rows in zip(grads, ([3, 0, 3], [], [1]), strict=True):
        indices = torch.tensor(rows, dtype=torch.int64)
        each["first"] = to.SparseRows(indices, each["first"][: len(rows)])
    assert_like_the_oracle(optimizer, normal(0, dtype=dtype), grads, 1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_is_skipped_by_a_guard_and_shows_without(bad, bundling):
    grads = [normal(1), normal(2), normal(3)]
    grads[1]["second"][3] = bad
    state, params = assert_like_the_oracle(STACK, normal(0), grads)
    assert state.step == 2
    for optimizer in (to.AdamW(), to.Adamax(), to.LAMB()):
        _, moved = update(optimizer, to.Grad(grads[1]), optimizer.init(params), params)
        assert moved["second"][3].isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("optimizer", [to.Lion(), to.Lion(beta1=0.25, beta2=0.25)], ids=name_of)
def test_a_sign_is_right_for_any_gradient_and_after_it(optimizer, dtype, bundling):
    grads = [normal(seed, dtype=dtype) for seed in (1, 2, 3)]
    tiny = torch.finfo(dtype).tiny
    odd = [math.inf, -math.inf, math.nan, 0, tiny, -tiny / 1000]
    grads[0]["second"][:6] = torch.tensor(odd, dtype=dtype)
    _, params = assert_like_the_oracle(optimizer, normal(0, dtype=dtype), grads, 1e-6)
    assert params["second"].isnan().nonzero().tolist() == [[2]]


@pytest.mark.parametrize(
    "optimizer", [STACK, to.AdamW(), to.AdamW(lr=1e-9), to.LAMB(weight_decay=0.1)], ids=name_of
)
def test_an_infinite_parameter_stays_and_spoils_nothing(optimizer):
    params = normal(0, dtype=torch.float32)
    params["second"][:2] = torch.tensor([-math.inf, math.inf])
    _, moved = assert_like_the_oracle(optimizer, params, gradients(torch.float32), 1e-5)
    assert moved["second"].isinf().tolist() == [True] * 2 + [False] * 5


@pytest.mark.parametrize("decay", [1e-2, 1e-5])
def test_a_decay_adds_up_however_small(decay):
    optimizer = to.AdamW(lr=1e-3, weight_decay=decay, beta1=0.0, beta2=0.0, eps=0.0)
    params = {"x": 1 + torch.rand(20_000, generator=torch.Generator().manual_seed(0))}
    grads = to.Grad(normal(1, {"x": 20_000}, torch.float32))
    state = optimizer.init(params)
    plain = to.replace(optimizer, weight_decay=0.0)
    noisy = to.replace(optimizer, eps=1.0), to.replace(plain, eps=1.0)
    decayed, kept = (update(each, grads, state, params)[1]["x"].double() for each in noisy)
    assert ((kept - decayed) / params["x"]).mean() == pytest.approx(1e-3 * decay, rel=0.2)


def test_a_gradient_may_be_a_parameter():
    optimizer, params = to.Adam(lr=0.1, weight_decay=0.1), normal(0, {"a": (3,), "b": (3,)})
    state = optimizer.init(params)
    grads = to.Grad({"a": params["b"], "b": params["b"]})
    expected = to.reference_update(optimizer, grads, state, params)
    update_inplace(optimizer, grads, state, params)
    assert_close((state, params), expected, 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, p: g.update(fourth=g["fourth"][0]), "fourth.*shape"),
        (lambda g, p: g.update(fourth=g["fourth"].to_sparse()), "fourth"),
        (lambda g, p: p.update(fourth=p["fourth"].float()), "fourth"),
        (lambda g, p: p.update(third=p["second"][2]), "share memory"),
    ],
)
def test_an_error_changes_nothing(change, message):
    params, grads = normal(0), normal(1)
    state = STACK.init(params)
    update_inplace(STACK, to.Grad(grads), state, params)
    change(grads, params)
    before = copy.deepcopy((state, params))
    with pytest.raises(to.TreeError, match=message):
        update_inplace(STACK, to.Grad(grads), state, params)
    assert_close((state, params), before, 0)


def test_too_little_memory_for_the_temporaries_changes_nothing():
    class Full(Recorder):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            made = result if isinstance(result, list) else [result]
            if any(isinstance(each, torch.Tensor) and each.nbytes >= 8000 for each in made):
                raise torch.OutOfMemoryError
            return result

    optimizer, params = to.AdamW(), normal(0, {"x": (1000,)})
    state, grads = optimizer.init(params), to.Grad(normal(1, {"x": (1000,)}))
    before = copy.deepcopy((state, params))
    with pytest.raises(torch.OutOfMemoryError), Full():
        update_inplace(optimizer, grads, state, params)
    assert_close((state, params), before, 0)


def test_autograd_neither_records_a_step_nor_misses_it():
    optimizer, params = to.AdamW(), {"x": torch.nn.Parameter(torch.ones(3))}
    state, grads = optimizer.init(params), to.Grad({"x": torch.ones(3)})
    _, new = update(optimizer, grads, state, params)
    assert new["x"].is_leaf
    new["x"].square().sum().backward()
    stale = params["x"].square().sum()
    update_inplace(optimizer, grads, state, params)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "optimizer", [STACK, to.Prodigy(), to.Adam(beta2=0.99999), to.NAdam()], ids=name_of
)
def test_a_device_without_float64(optimizer, monkeypatch, afresh):
    params, grads = normal(0, dtype=torch.float32), gradients(torch.float32)
    expected = optimizer.init(params), params
    for each in grads:
        expected = to.reference_update(optimizer, to.Grad(each), *expected)
    monkeypatch.setattr(
        Torch, "storage", lambda _, dtype, device: dtype.replace("float64", "float32")
    )
    monkeypatch.setattr(Torch, "keeps_scalars", lambda _, layout: True)
    state = attrs.evolve(optimizer).init(params)  # It has no plan from before the patches.
    with Recorder() as recorder:
        for each in grads:
            update_inplace(optimizer, to.Grad(each), state, params)
    assert torch.float64 not in {each.dtype for each in recorder.tensors()}
    assert_close(params, expected[1], 1e-6)


@pytest.mark.parametrize(
    "inner", [to.Adafactor(), to.AdamMini(), to.Muon(neuron_beta=0.9), to.SOAP()], ids=name_of
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: to.Accumulate(to.SkipNonFinite(x), 2)])
def test_reductions_along_axes_with_scalars_that_stay_on_the_device(
    inner, wrap, monkeypatch, afresh
):
    def tree(seed):
        random = torch.Generator().manual_seed(seed)
        shapes = {"a": (4, 4), "b": (4, 4), "c": (4, 4), "d": (3, 3), "e": (5,)}
        return {n: torch.randn(s, generator=random, dtype=torch.float64) for n, s in shapes.items()}

    optimizer, params, grads = wrap(inner), tree(0), [tree(seed) for seed in range(1, 9)]
    grads[0]["b"] = grads[1]["b"] = grads[4]["d"] = grads[5]["a"] = None
    if optimizer is not inner:
        grads[2]["c"][0, 0] = torch.inf
    expected = optimizer.init(params), params
    for each in grads:
        expected = to.reference_update(optimizer, to.Grad(each), *expected)
    monkeypatch.setattr(Torch, "keeps_scalars", lambda _, layout: True)
    state = optimizer.init(params)
    for each in grads:
        update_inplace(optimizer, to.Grad(each), state, params)
    assert_close(params, expected[1], 1e-8)


def test_handles_of_buffers_are_not_taken_for_addresses(monkeypatch, afresh):
    """On MPS, `data_ptr` is a small object's address, and says nothing of where elements lie."""
    memory = np.zeros(100)
    near = {"a": torch.from_numpy(memory[:60]), "b": torch.from_numpy(memory[2:])}
    monkeypatch.setattr("typedopt.arrays.torch._OPAQUE", ("cpu",))
    optimizer = to.SGD(lr=0.0)
    update_inplace(optimizer, to.Grad(dict.fromkeys(near)), optimizer.init(near), near)
    with pytest.raises(to.TreeError, match="share memory"):
        optimizer.init({"a": near["b"][:5], "b": near["b"][4:]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_noise_is_the_oracle_s(dtype, bundling):
    def function(g, a, b, p, scalars):
        return a + ops.uniform(3), b, p + ops.normal(4)

    assert_like_the_oracle(Formula(function), normal(0, dtype=dtype), gradients(dtype)[:2], 1e-5)


@attrs.frozen
class Curved(to.Optimizer):
    inputs = (rules.Input("hessian", tree=True),)

    def init(self, params):
        return PairState(rules.full_like(params, 0.25), None)

    def rule(self, grad, state, param, step):
        a = state.a + 1
        return PairState(a, None), param - a / step.input("hessian")


def test_an_input_may_be_a_slot():
    optimizer, params = Curved(), torch.zeros(3)
    state, engine = optimizer.init(params), dispatch.Engine(optimizer, build)
    inputs = {"hessian": to.Grad(state.a)}
    tree, numbers = engine.stack.bundled(to.Grad(torch.ones(3)), None, inputs)
    engine.run(Mode.INPLACE, tree, state, params, numbers)
    assert params.tolist() == [-5] * 3


def with_tensors_for_numbers(job):
    run = build(job)

    def step(arrays):
        values = arrays[0].astype(object)
        for entry in np.flatnonzero(arrays[0]):
            values[entry] = torch.tensor(arrays[0][entry])
        return run((values, *arrays[1:]))

    return step


@pytest.mark.parametrize("backend", [build, with_tensors_for_numbers])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_a_model_trains_as_with_torch_s_optimizer(groups, backend):
    def train(make):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).double()
        params = list(model.parameters())
        given = [
            {"params": params[n::groups], "lr": 0.1 / (n + 1), "betas": (n / 7, 0.9)}
            for n in range(groups)
        ]
        optimizer = make(given)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for depth in (3, 2, 3, 1, 3):
            optimizer.zero_grad()
            model[:depth](torch.randn(5, 4).double()).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return params

    def ours(given):
        optimizer = TorchOptimizer(given, to.AdamW())
        optimizer._driver.engine = dispatch.Engine(to.AdamW(), backend)
        return optimizer

    assert_close(train(ours), train(torch.optim.AdamW), 1e-12)
