"""What Muon, SOAP and Adafactor do with each kind of leaf."""

import numpy as np
import pytest
import torch
from stepping import UPDATES, arrays_in, assert_close, in_place, train

import typedopt as to

RULES = [to.Muon(lr=0.1), to.SOAP(lr=0.1, precondition_frequency=2), to.Adafactor()]
each_rule = pytest.mark.parametrize("optimizer", RULES, ids=lambda each: type(each).__name__)


def draw(count, *shape):
    return list(np.random.default_rng(0).normal(size=(count, *shape)))


def polar_iteration(matrix, steps=5):
    """Newton-Schulz acts on each singular value alone."""
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt


def test_muon_does_not_normalize_its_own_buffer():
    optimizer = to.Muon(momentum=0.5, nesterov=False)
    for update in UPDATES:
        state, _ = train(optimizer, np.ones((2, 2)), [np.full((2, 2), 8.0)], update)
        assert state.m.tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize(
    ("options", "tall", "wide"),
    [
        ({"scale": "rms"}, -0.0139287, -0.0139287),  # Measured in Keras.
        ({"layout": "in_out"}, -0.0348218, -0.0696436),  # Measured in Optax.
    ],
)
def test_muon_scales_by_the_shape(options, tall, wide):
    for shape, expected in (((4, 1), tall), ((1, 4), wide)):
        _, param = train(to.Muon(lr=0.1, **options), np.zeros(shape), [np.ones(shape)])
        np.testing.assert_allclose(param, expected, 1e-4)


@pytest.mark.parametrize("optimizer", RULES[:2], ids=["Muon", "SOAP"])
def test_a_convolution_kernel_is_a_matrix_in_either_layout(optimizer):
    start, *grads = draw(6, 5, 2, 1, 2)

    def trained(arrange, layout):
        laid_out = to.replace(optimizer, layout=layout)
        return train(laid_out, arrange(start), map(arrange, grads))[1]

    matrix = trained(lambda x: x.reshape(5, 4), "out_in")
    assert_close(trained(np.array, "out_in").reshape(5, 4), matrix, 1e-6)
    assert_close(
        trained(lambda x: x.transpose(2, 3, 1, 0), "in_out").transpose(3, 2, 0, 1).reshape(5, 4),
        matrix,
        1e-6,
    )


def test_muon_gives_embeddings_heads_and_vectors_adamw():
    adam = ["tok_emb.weight", "Embed_0/embedding", "transformer.wte.weight", "lm_head.weight"]
    muon = ["multi_head_attention/query", "attention.output.weight", "ensemble.member"]
    start, *grads = (
        {n: x.copy() for n in adam + muon} | {"bias": x[0].copy()} for x in draw(4, 3, 4)
    )
    state, params = train(to.Muon(), start, grads)
    expected = train(to.AdamW(weight_decay=0.1), start, grads)[1]
    assert [name for name in start if state.v[name] is None] == muon
    assert [
        name for name in start if not np.allclose(params[name], expected[name], 1e-12, 0)
    ] == muon


@pytest.mark.parametrize("rank", [1, 8, 64])
@pytest.mark.parametrize("steps", [5, 10])
def test_muon_is_accurate_in_float32_on_a_long_matrix(rank, steps):
    (a,), (b,) = draw(1, 64, rank), draw(1, rank, 512)
    grad = np.float32(a * np.logspace(0, -4, rank) @ b + 1e-3 * draw(2, 64, 512)[1])
    optimizer = to.Muon(lr=1, ns_steps=steps)
    _, param = train(optimizer, np.zeros_like(grad), [grad])
    expected = polar_iteration(np.float64(grad), steps)
    assert np.linalg.norm(param + expected) < 2e-3 * np.linalg.norm(expected)


def test_adafactor_keeps_a_row_and_a_column():
    params = {"weight": np.ones((1000, 300), np.float32), "bias": np.ones(300, np.float32)}
    state, _ = train(to.Adafactor(), params, [params])
    slots = arrays_in((state.row, state.column, state.v, state.momentum))
    assert sum(slot.nbytes for slot in slots) == 4 * (1000 + 300 + 300)
    assert sum(each.nbytes for each in arrays_in(state)) < 4 * 1600 + 100


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("shape", [(10, 32), (300, 260)], ids=str)
def test_soaps_covariances_have_the_bits_of_the_librarys_product(convert, shape):
    """The bases of their null spaces, and so every later step, depend on the last bit."""
    grad = convert(np.random.default_rng(0).standard_normal(shape, "f"))
    optimizer, params = to.SOAP(shampoo_beta=0.5), {"w": 0 * grad}
    state, _ = optimizer.update(to.Grad({"w": grad}), optimizer.init(params), params)
    for found, x in ((state.left["w"], grad[None]), (state.right["w"], grad.T[None])):
        np.testing.assert_array_equal(found, 0.5 * (x @ x.mT)[0])


def test_soap_keeps_nothing_for_a_long_side():
    params = {"table": np.ones((50, 4)), "large": np.ones((11, 12)), "bias": np.ones(4)}
    state = to.SOAP(max_precondition_dim=10).init(params)
    squares = arrays_in((state.left, state.right, state.left_basis, state.right_basis))
    assert sum(each.size for each in squares) == 2 * 4 * 4


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("call", [0, 2])  # These find the eigenvectors, and refresh them.
def test_soap_passes_a_bad_gradient_on(convert, bad, call):
    start, *grads = draw(5, 4, 3)
    grads[call][0, 0] = bad
    start, *grads = ({"weight": convert(x), "bias": convert(x[0])} for x in (start, *grads))
    _, params = train(RULES[1], start, grads)
    assert np.isnan(np.asarray(params["weight"])).all()
    assert np.isnan(np.asarray(params["bias"])).tolist() == [True, False, False]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e8])
def test_soap_is_stable_in_float32_on_gradients_of_low_rank(convert, scale):
    (inputs,), (target,) = draw(1, 3, 40), draw(1, 3, 24)
    optimizer, param = (
        to.SOAP(lr=to.schedules.Cosine(0.03, steps=300)),
        convert(np.zeros((40, 24), np.float32)),
    )
    state = optimizer.init(param)
    for _ in range(300):
        error = inputs @ np.asarray(param) - target
        in_place(optimizer, to.Grad(convert(np.float32(scale * inputs.T @ error))), state, param)
    assert np.linalg.norm(error) < 1e-2 * np.linalg.norm(target)
    basis = np.asarray(state.left_basis)
    np.testing.assert_allclose(basis.T @ basis, np.eye(40), atol=1e-5)


@each_rule
@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, torch.tensor])
def test_leaves_that_share_a_call_get_their_own_steps(optimizer, convert):
    start, *grads = (dict(zip("abcde", x, strict=True)) for x in draw(7, 5, 4, 3))
    grads[0] |= {"b": None, "e": None}  # Their counts now differ from the others'.
    grads[3] |= {"c": None}

    def converted(tree):
        return {name: None if x is None else convert(x) for name, x in tree.items()}

    expected = train(optimizer, start, grads, to.reference_update)[1]
    for update in (to.Optimizer.update, in_place):
        assert_close(
            train(optimizer, converted(start), map(converted, grads), update)[1], expected, 1e-6
        )


@each_rule
def test_odd_leaves_and_zero_gradients(optimizer):
    shapes = [(), (0,), (0, 3), (3, 0), (1, 1), (2, 3), (2, 1, 3)]
    params = [np.ones(shape, np.float32) for shape in shapes]
    zeros = [np.zeros_like(leaf) for leaf in params]
    for update in UPDATES:
        _, still = train(to.replace(optimizer, weight_decay=0), params, [zeros] * 4, update)
        assert_close(still, params)


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        (to.Muon, "ns_steps"),
        (to.SOAP, "max_precondition_dim"),
        (to.Adafactor, "min_factored_length"),
    ],
)
@pytest.mark.parametrize("value", [0, 2.5, True])
def test_sizes_are_checked(kind, field, value):
    with pytest.raises(to.HyperparameterError, match=f"{field} must be an integer"):
        kind(**{field: value})
