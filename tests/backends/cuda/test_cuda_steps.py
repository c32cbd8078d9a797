"""Steps on a GPU, or on a stand-in for one, against the array back end on NumPy arrays."""

import numpy as np
import pytest
import test_reference
from catalog import EVERYTHING, name_of
from stepping import assert_close, bits, in_place, train
from test_rules import Formula

import typedopt as to
from typedopt import ops
from typedopt.arrays import NUMPY
from typedopt.backends.cuda.records import CHUNK, FAN_IN, STRIDE


def random(shapes, seed=0, dtype="float32", scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.asarray(scale * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def agree(gpu, optimizer, params, grads, update=in_place, tolerance=2e-5):
    """Take steps on both sides, compare everything, and return the device's results."""
    state, on_device = optimizer.init(gpu.put(params)), gpu.put(params)
    expected = optimizer.init(params), params
    for each in grads:
        state, on_device = update(optimizer, to.Grad(gpu.put(each)), state, on_device)
        expected = to.reference_update(optimizer, to.Grad(each), *expected)
    assert_close(gpu.get(on_device), expected[1], tolerance)
    if not isinstance(optimizer, to.SOAP):  # The signs of its eigenvectors are arbitrary.
        assert_close(gpu.get(state), expected[0], tolerance)
    return state, on_device


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", EVERYTHING, ids=name_of)
def test_every_optimizer_and_wrapper(gpu, optimizer):
    shapes = [(11, 52), (0, 3), (7,), ()]
    grads = [random(shapes, seed) for seed in (1, 2, 3)]
    grads[1][2] = None
    agree(gpu, optimizer, random(shapes), grads)


@pytest.mark.parametrize("update", [in_place, to.Optimizer.update])
def test_chunks_and_ragged_tails(gpu, update):
    shapes = [(CHUNK + 3,), (0,), (2, CHUNK), (1,), (STRIDE + 1,)]
    grads = [random(shapes, seed) for seed in (1, 2)]
    agree(gpu, to.ClipByGlobalNorm(to.LAMB(lr=0.1)), random(shapes), grads, update)


def test_reductions_of_many_chunks_and_many_leaves(one_gpu):
    shapes = [(FAN_IN * CHUNK + 5,), *[(2,)] * (FAN_IN + 3)]
    grads = random(shapes, 1)
    state, _ = agree(one_gpu, to.ClipByGlobalNorm(to.LAMB(lr=0.1)), random(shapes), [grads])
    norm = np.linalg.norm(np.concatenate(grads).astype("float64"))
    assert state.grad_norm == pytest.approx(norm, rel=1e-7)


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-13, 1e-11, 1e19, 3e37])
def test_a_norm_neither_overflows_nor_underflows(gpu, scale):
    [grad] = random([(300,)], scale=scale)
    optimizer, params = to.ClipByGlobalNorm(to.LAMB(lr=0.1)), gpu.put(random([(300,)]))
    state, _ = in_place(optimizer, to.Grad(gpu.put([grad])), optimizer.init(params), params)
    assert state.grad_norm / np.linalg.norm(grad.astype("float64")) == pytest.approx(1, rel=1e-6)


def everything(grad, param, step, lr):
    def mix(x, y):
        smooth = ops.exp(-abs(x)) + ops.log(1 + abs(y)) + ops.cos(x) * ops.tanh(y) + abs(x) ** lr
        smooth += ops.expm1(-abs(x)) + ops.log1p(abs(y)) + ops.sin(x)
        test = ((x < y) | (x == 0)) & ~(y != y) & (x <= 1) & (lr > 0)
        return ops.where(test, smooth, ops.floor(x)) + ops.minimum(x, y) - ops.maximum(y, x)

    return mix(grad, param) + mix(ops.tree_max(grad), ops.sum(param) / 100) + ops.max(-abs(grad))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_whole_vocabulary(gpu, dtype):
    shapes = [(9,), (STRIDE + 6,)]
    grads = [random(shapes, seed, dtype) for seed in (1, 2, 3)]
    grads[2][1][-1] = np.nan
    tolerance = 1e-12 if dtype == "float64" else 2e-5
    for count in (2, 3):
        _, params = agree(
            gpu, Formula(everything), random(shapes, 0, dtype), grads[:count], in_place, tolerance
        )
    assert np.isnan(gpu.get(params)[0]).all()


def test_matrix_work_between_passes(gpu):
    def gram(algebra, x, factor):
        return (x @ algebra.transpose(x) @ x * factor,)

    def rule(grad, param, step, lr):
        [product] = ops.on_arrays(gram, grad / ops.norm(grad), lr)
        return param - product / ops.global_norm(product)

    shapes = [(5, 4), (3, 3)]
    agree(gpu, Formula(rule), random(shapes), [random(shapes, seed) for seed in (1, 2)])


def test_muon_in_bfloat16_on_a_stack_of_matrices(gpu):
    shapes, optimizer = [(8, 6)] * 3, to.Muon(lr=0.1, ns_bfloat16=True)
    agree(gpu, optimizer, random(shapes), [random(shapes, 1)], tolerance=0.01)


@pytest.mark.parametrize("stack", [to.SWA(to.SGD(lr=0.5)), to.ScheduleFreeSGD(lr=0.5)], ids=name_of)
def test_the_evaluation_point_follows_a_projection_between_steps(gpu, stack):
    def point(put, get):
        params = put(random([(9,), (2, 3)]))
        state = stack.init(params)
        for seed in (1, 2, 3, 4):
            grads = put(random([(9,), (2, 3)], seed))
            stack.update_inplace(to.Grad([grads[0], grads[1] if seed % 2 else None]), state, params)
            params = put([np.maximum(each, 0) for each in get(params)])
        return get(stack.eval_params(state, params))

    assert_close(point(gpu.put, gpu.get), point(list, list), 1e-6)


def test_a_sum_may_exceed_float32(gpu):
    grads = [[np.full(8, 3e38, "float32")]]
    _, params = agree(
        gpu, Formula(lambda grad, *_: 0 * grad + ops.sum(grad) / 8), [np.zeros(8, "float32")], grads
    )
    np.testing.assert_allclose(gpu.get(params), grads[0], rtol=1e-6)


def test_a_skipped_step_changes_nothing(gpu):
    shapes = [(5,), (8,)]
    grads = [random(shapes, seed) for seed in (1, 2, 3)]
    grads[1][1][3] = np.inf
    state, _ = agree(gpu, to.LossScale(to.AdamW(lr=0.1), 4.0), random(shapes), grads)
    assert state.step == 2


def test_mixed_dtypes_routes_and_schedules(gpu):
    dtypes = ["float32", "float64", "complex64", "float32", "float32"]
    lr = to.schedules.Cosine(0.1, steps=5)
    routes = to.MultiOptimizer({"3": to.Frozen(), "4": to.Lion(lr=0.1)}, default=to.Adam(lr=lr))
    optimizer = to.MovingAverage(to.ClipByGlobalNorm(routes), 0.5)

    def tree(seed):
        leaves = [a.astype(d) for a, d in zip(random([(6,)] * 5, seed), dtypes, strict=True)]
        leaves[2] *= 1 + seed * 1j
        return leaves

    grads = [tree(seed) for seed in (1, 2)]
    for each in grads:
        each[0] = each[0].astype("float64")
    state, params = agree(gpu, optimizer, tree(0), grads)
    expected = optimizer.eval_params(*gpu.get((state, params)))
    assert_close(gpu.get(optimizer.eval_params(state, params)), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_sixteen_bit_steps_have_the_bits_of_the_cpu(gpu, dtype):
    optimizer = to.HalfPrecisionState(to.SGD(lr=1e-3, momentum=0.9))
    shapes = [(STRIDE + 7,), (6, 5)]

    def tree(seed):
        flat, matrix = random(shapes, seed, dtype)
        return [flat, np.asfortranarray(matrix)]

    expected = train(optimizer, tree(0), map(tree, (1, 2, 3)))
    params = gpu.put(random(shapes, 0, dtype))
    params[1] = gpu.library.xp.swapaxes(gpu.put(tree(0)[1].T), 0, 1)
    got = train(optimizer, params, [gpu.put(tree(seed)) for seed in (1, 2, 3)], in_place)
    assert bits(gpu.get(got)) == bits(expected)


@pytest.mark.parametrize("update", [in_place, to.Optimizer.update])
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (to.Quantized(to.RMSprop(lr=0.01, momentum=0.5), min_size=0), "float32"),
        (to.Quantized(to.SGD(lr=1e-3, momentum=0.9), min_size=0), "bfloat16"),
        (to.StochasticRounding(to.SGD(lr=1e-3)), "float16"),
    ],
    ids=lambda each: each if isinstance(each, str) else name_of(each),
)
def test_steps_that_round_at_random_have_the_bits_of_the_cpu(gpu, optimizer, dtype, update):
    shapes = [(CHUNK + STRIDE + 39,), (7, 11), (3, 64)]
    params, *grads = (random(shapes, seed, dtype) for seed in range(4))
    grads[1][0][[5, 300]], grads[1][2] = (np.nan, 1e4), None
    on_gpu = gpu.put(params)
    on_gpu[1] = gpu.library.xp.swapaxes(gpu.put(np.ascontiguousarray(params[1].T)), 0, 1)
    got = gpu.get(train(optimizer, on_gpu, map(gpu.put, grads), update))
    assert_close(got, train(optimizer, params, grads), 0)


VIEWS = {
    "unaligned": lambda a, xp: a.reshape(-1)[1:43].reshape(6, 7),
    "sliced": lambda a, xp: a[1:13:2, 2:9],
    "transposed": lambda a, xp: xp.xp.swapaxes(a[:7, :6], 0, 1),
    "aligned": lambda a, xp: a.reshape(-1)[4:46].reshape(6, 7),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("of", ["param", "grad"])
def test_layout_changes_no_bit_and_nothing_around_a_leaf(gpu, view, of):
    optimizer, cut = to.ClipByGlobalNorm(to.LAMB(lr=0.1)), VIEWS[view]
    wholes = dict(zip(["param", "grad"], random([(14, 14)] * 2), strict=True))
    values = {key: np.ascontiguousarray(cut(whole, NUMPY)) for key, whole in wholes.items()}
    whole = gpu.put(wholes[of])
    leaves = gpu.put(values) | {of: cut(whole, gpu.library)}
    param, grad = leaves["param"], to.Grad(leaves["grad"])
    pure = optimizer.update(grad, optimizer.init(param), param)
    assert bits(gpu.get(in_place(optimizer, grad, optimizer.init(param), param))) == bits(
        gpu.get(pure)
    )
    assert_close(gpu.get(pure), train(optimizer, values["param"], [values["grad"]]), 1e-6)
    if (view, of) != ("transposed", "param"):  # That one is swept in another order.
        packed = train(optimizer, gpu.put(values["param"]), [gpu.put(values["grad"])])
        assert bits(gpu.get(pure)) == bits(gpu.get(packed))
    if of == "param":
        cut(wholes[of], NUMPY)[...] = gpu.get(param)
    np.testing.assert_array_equal(gpu.get(whole), wholes[of])


def test_broadcast_and_aliased_gradients(gpu):
    a, b, c, d, row = random([*[(40, 5)] * 4, (5,)])
    params, optimizer = gpu.put([a, b, c, d]), to.SGD(lr=0.5)
    rows = gpu.library.xp.broadcast_to(gpu.put(row), (40, 5))
    grads = to.Grad([params[0], rows, params[3], params[2]])
    optimizer.update_inplace(grads, optimizer.init(params), params)
    assert_close(gpu.get(params), [a / 2, b - row / 2, c - d / 2, d - c / 2], 0)


@pytest.mark.parametrize("update", [in_place, to.Optimizer.update])
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (to.ClipByGlobalNorm(to.Adagrad(lr=0.1)), "float32"),
        (to.LazyRows(to.Adam(lr=0.1)), "complex128"),
        (to.LazyRows(to.HalfPrecisionState(to.SGD(lr=0.1, momentum=0.5))), "bfloat16"),
        (to.Quantized(to.Adagrad(lr=0.1), min_size=0), "float32"),
        (to.MovingAverage(to.LazyRows(to.SGD(lr=0.1, momentum=0.5)), 0.5), "float32"),
    ],
    ids=lambda each: each if isinstance(each, str) else name_of(each),
)
def test_sparse_rows(gpu, optimizer, dtype, update):
    width = 32 if isinstance(optimizer, to.Quantized) else 7
    params = random([(50, width), (3,)], 0, dtype)
    expected = optimizer.init(params), params
    got = optimizer.init(gpu.put(params)), gpu.put(params)
    for seed, rows in enumerate([[49, 3, 0, 3, 3], [], list(range(45, 5, -1)), [3]]):
        wide, dense = random([(len(rows), 2 * width), (3,)], seed + 1, dtype)
        grads = [to.SparseRows(rows, wide[:, ::2]), dense]
        expected = optimizer.update(to.Grad(grads), *expected)
        grads = [to.SparseRows(rows, gpu.put(wide)[:, ::2]), gpu.put(dense)]
        got = update(optimizer, to.Grad(grads), *got)
    assert_close(gpu.get(got), expected, 1e-6)


def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(gpu, tmp_path):
    optimizer, path = to.Lookahead(to.SGD(lr=0.1, momentum=0.9), 3), tmp_path / "checkpoint"
    params, *grads = (random([(9,)], seed) + random([(2, 3)], seed, "float16") for seed in range(5))
    to.save(path, optimizer, *train(optimizer, params, grads[:1]))
    resumed = to.load(path, optimizer, gpu.put(params))
    for each in grads[1:3]:
        resumed = in_place(optimizer, to.Grad(gpu.put(each)), *resumed)
    to.save(path, optimizer, *resumed)
    last = optimizer.update(to.Grad(grads[3]), *to.load(path, optimizer, params))
    assert bits(last) == bits(train(optimizer, params, grads))


def test_leaves_that_move_or_change_are_seen(gpu):
    optimizer, params = to.SGD(lr=1.0), gpu.put([np.zeros(4, "float32"), np.zeros(4, "float32")])
    state, grads = optimizer.init(params), to.Grad(gpu.put([np.ones(4, "float32")] * 2))
    optimizer.update_inplace(grads, state, params)
    old, params[0] = params[0], gpu.put(np.full(4, 5, "float32"))
    optimizer.update_inplace(grads, state, params)
    to.replace(optimizer, lr=2.0).update_inplace(grads, state, params)
    with pytest.raises(to.TreeError, match="shape"):
        optimizer.update_inplace(grads, state, [params[0], params[1][:3]])
    with pytest.raises(to.TreeError, match="share memory"):
        optimizer.update_inplace(grads, state, [params[0], params[0]])
    with pytest.raises(to.TreeError, match=r"NumPy array on cpu, but its parameter is .* on cuda"):
        optimizer.update_inplace(to.Grad(gpu.get(grads.tree)), state, params)
    assert [each.tolist() for each in gpu.get([old, *params])] == [[-1] * 4, [2] * 4, [-4] * 4]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "case"), test_reference.CASES)
def test_reference_trajectory(one_gpu, make, case):
    def update(optimizer, grads, state, params):
        on_device = one_gpu.put((grads.tree, state, params))
        return one_gpu.get(in_place(optimizer, to.Grad(on_device[0]), *on_device[1:]))

    test_reference.test_trajectory(make, case, update)
