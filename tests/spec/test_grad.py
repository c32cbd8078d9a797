"""The arithmetic of gradients."""

import collections
import math
import types

import numpy as np
import pytest
from hypothesis import given
from stepping import arrays_in, assert_close, bits, train
from strategies import builders, generators

import typedopt as to
from typedopt.spec import shortcuts


def flat(grad):
    return np.concatenate(arrays_in(grad.tree))


@given(builders, generators)
def test_arithmetic_is_that_of_one_long_vector(build, random):
    a, b = (to.Grad(build(lambda: random.normal(size=2).astype("float32"))) for _ in range(2))
    before = bits((a, b))
    for formula in (
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: -a * 3 + 0.5 * b / 4,
        lambda a, b: np.float32(2) * a,
    ):
        result = formula(a, b)
        assert type(result.tree) is type(a.tree)
        assert bits(flat(result)) == bits(formula(flat(a), flat(b)))
    assert flat(np.float64(2) * a).dtype == np.float32
    assert a.norm() == pytest.approx(np.linalg.norm(flat(a).astype(float)), 1e-12)
    assert bits(flat(a.map(np.abs))) == bits(np.abs(flat(a)))
    assert bits((a, b)) == before


def test_none_is_no_gradient_and_names_are_carried():
    a = to.Grad({"x": 3.0, "y": None, "z": None, "branch": None, "name": "net"})
    b = to.Grad({"x": None, "y": 4.0, "z": None, "branch": [1.0], "name": "net"})
    assert (2 * a - b).tree == {"x": 6.0, "y": -4.0, "z": None, "branch": [-1.0], "name": "net"}
    assert (b + a).norm() == pytest.approx(math.sqrt(26))


def test_the_norm_is_wide_and_takes_any_leaf():
    assert to.Grad(np.full(4, 2.0**100, np.float32)).norm() == 2.0**101
    assert to.Grad([3j, np.array([[4 + 0j]]), np.zeros(0)]).norm() == 5
    assert to.Grad(to.SparseRows([1, 0, 1], np.array([1.0, 4, 2]))).norm() == 5
    assert math.isnan(to.Grad(np.array([np.nan])).norm())


@pytest.mark.parametrize(
    "formula",
    [
        lambda r, d: r + r / 2,
        lambda r, d: r - d,
        lambda r, d: d - 3 * r,
        lambda r, d: -r - r,
        lambda r, d: r.map(lambda leaf: 2 * leaf),
        lambda r, d: r.map(np.square),
        lambda r, d: r.map(lambda leaf: leaf.astype(np.float32)),
    ],
)
def test_sparse_leaves_act_as_dense_ones(formula):
    rows = to.Grad([to.SparseRows([2, 0, 2], np.array([1.0, 2, 3]))])
    dense, other = to.Grad([np.array([2.0, 0, 4])]), to.Grad([np.ones(3)])
    _, moved = train(to.SGD(lr=1), [np.zeros(3)], [(-formula(rows, other)).tree])
    assert_close(moved, formula(dense, other).tree)
    assert other.tree[0].tolist() == [1, 1, 1]


def test_a_sparse_leaf_is_not_rounded_to_a_narrower_dense_one():
    total = to.Grad(np.ones(1, np.float32)) + to.Grad(to.SparseRows([0], np.array([1e-10])))
    assert total.tree.tolist() == [1 + 1e-10]


def test_the_gradient_that_jax_gives_an_integer_leaf_is_carried():
    grad = to.Grad({"w": np.ones(2), "n": np.zeros(3, [("float0", "V0")])})
    total = grad + 2 * grad - grad
    assert total.tree["n"] is grad.tree["n"]
    assert total.norm() == pytest.approx(math.sqrt(8))


def test_a_record_may_have_fields_named_like_an_arrays_attributes():
    gamma = collections.namedtuple("Gamma", "shape dtype ndim")(*np.ones((3, 2)))
    assert (flat(to.Grad({"g": gamma}) + 2 * to.Grad({"g": gamma})) == 3).all()


GRAD = to.Grad({"w": np.ones(2)})
NESTED = to.Grad({"a": {"b": [GRAD.tree]}})
CYCLE = {}
CYCLE["self"] = CYCLE


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: GRAD + GRAD.tree, TypeError, "only with another Grad"),
        (lambda: np.ones(2) - to.Grad(np.ones(2)), TypeError, "Grad"),
        (lambda: GRAD * GRAD, TypeError, "real number"),
        (lambda: GRAD / np.ones(2), TypeError, "real number"),
        (lambda: GRAD + to.Grad({"v": np.ones(2)}), to.TreeError, "lacks the key 'w'"),
        (lambda: GRAD + to.Grad({"w": np.ones(1)}), to.TreeError, "gradient 'w'.*same shape"),
        (lambda: GRAD + to.Grad({"w": [1.0, 1.0]}), to.TreeError, "gradient 'w'.*list"),
        (lambda: NESTED + to.Grad({"a": {"b": [{}]}}), to.TreeError, "'a/b/0' lacks the key 'w'"),
        (lambda: NESTED - to.Grad({"a": {"b": [{"w": 1.0}]}}), to.TreeError, "'a/b/0/w'.*shape"),
        (lambda: to.Grad(CYCLE) + to.Grad(CYCLE), to.TreeError, "contains itself"),
        (lambda: GRAD + to.Grad({"w": np.zeros(2, [("float0", "V0")])}), to.TreeError, "no width"),
        (lambda: GRAD + to.Grad({"w": "text"}), to.TreeError, "gradient 'w'.*str"),
        (lambda: GRAD + to.Grad({"w": to.SparseRows([2], np.ones(1))}), to.TreeError, "row 2"),
        (lambda: to.Grad(to.SparseRows([0], np.ones(1))).map(np.exp), to.TreeError, "zeros"),
        (lambda: to.Grad({"w": {1.0}}).norm(), to.TreeError, "gradient 'w' is set"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_norm_of_a_long_float32_leaf_neither_overflows_nor_underflows(scale):
    leaf = np.full(3 * 4096 + 5, scale, np.float32)
    assert to.Grad(leaf).norm() == pytest.approx(scale * leaf.size**0.5, rel=1e-6, abs=0)


OPERATIONS = {
    "add": (lambda a, b: (a + b).tree, lambda x, y: x + y),
    "subtract": (lambda a, b: (a - b).tree, lambda x, y: x - y),
    "multiply": (lambda a, _: (a * 0.3).tree, lambda x, _: x * 0.3),
    "divide": (lambda a, _: (a / 0.3).tree, lambda x, _: x / 0.3),
    "add_scaled": (lambda a, b: to.add_scaled(a.tree, 0.3, b), lambda x, y: x + y * 0.3),
}


@pytest.fixture
def planning(monkeypatch):
    """Have every walk followed by a plan, and count the walks."""
    ticks = []
    clock = types.SimpleNamespace(perf_counter=lambda: ticks.append(None) or len(ticks))
    monkeypatch.setattr(shortcuts, "time", clock)
    return lambda: len(ticks) // 2


def drawn(shapes, seed):
    random = np.random.default_rng(seed)
    leaves = [random.standard_normal(shape, "float32") for shape in shapes]
    leaves[0][0] = 1e-40  # Kernels flush such values in slots.
    return to.Grad({"all": [*leaves[:-1], leaves[-1].T], "again": leaves[0], "frozen": None})


@pytest.mark.parametrize("shapes", [[(3,), (2, 5)], [(3,), (), (0,), (300, 201)]])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_plan_gives_the_bits_of_numpy(planning, name, shapes):
    operation, formula = OPERATIONS[name]
    for seed in range(2):
        a, b = drawn(shapes, seed), drawn(shapes, seed + 2)
        walks, result = planning(), operation(a, b)
        leaves = [[*each["all"], each["again"]] for each in (result, a.tree, b.tree)]
        for new, x, y in zip(*leaves, strict=True):
            assert type(new) is np.ndarray
            assert bits(new) == bits(np.asarray(formula(x, y)))
            assert not np.shares_memory(new, x)
        assert result["frozen"] is None
    assert planning() == walks


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_plan_gives_the_strides_of_numpy(planning, name):
    operation, formula = OPERATIONS[name]
    rows = np.random.default_rng(0).standard_normal((6, 5), "float32")
    layouts = [rows, np.asfortranarray(rows), np.broadcast_to(rows[0], rows.shape)]
    pairs = [(x, y) for x in layouts for y in layouts]
    a, b = (to.Grad(list(each)) for each in zip(*pairs, strict=True))
    for _ in range(2):
        walks, result = planning(), operation(a, b)
        assert [each.strides for each in result] == [formula(*pair).strides for pair in pairs]
        assert bits(result) == bits([formula(*pair) for pair in pairs])
    assert planning() == walks


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_plan_declines_other_trees(planning, size):
    ones = np.ones(size, "float32")
    for _ in range(2):
        to.Grad([ones, None]) + to.Grad([ones, None])
    assert bits((to.Grad([ones, None]) + to.Grad([ones, ones])).tree) == bits([2 * ones, ones])
    assert (to.Grad([ones, None]) + to.Grad([np.ones(size), None])).tree[0].dtype == "float64"
    with pytest.raises(to.TreeError, match="same shape"):
        to.Grad([ones, None]) + to.Grad([ones[:1], None])


def test_sums_do_not_change_when_a_plan_takes_over(planning):
    a, b = (drawn([(7,), (), (0,), (301, 200)], seed) for seed in range(2))
    x, y = (np.concatenate([*map(np.ravel, arrays_in(g.tree))], dtype=float) for g in (a, b))
    walked = a.norm(), to.dot(a, b)
    assert walked == pytest.approx((math.sqrt(x @ x), x @ y), 1e-12)
    assert planning() == 2
    assert (a.norm(), to.dot(a, b)) == walked
    assert planning() == 2
