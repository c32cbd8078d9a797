"""Muon, SOAP and Adafactor beside other libraries, on leaves of every kind that those take."""

import importlib

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from catalog import name_of
from side_by_side import STEPS, build, each_pair, slowed, slowing

import typedopt as to

pytestmark = pytest.mark.slow

MATRICES = {"tall": (9, 4), "wide": (3, 7), "square": (5, 5), "near": (4, 5), "column": (4, 1)}
EVERY_KIND = MATRICES | {"kernel": (3, 6, 2, 4), "embedding": (6, 3), "vector": (5,)}
# With a larger null space, the first gradient would leave SOAP's bases up to rounding.
NEARLY_SQUARE = {"tall": (5, 4), "wide": (3, 4), "square": (6, 6), "vector": (5,)}


class Problem:
    """A noisy quadratic. One leaf's gradients are near eps, so that its placement shows."""

    def __init__(self, shapes):
        random = np.random.default_rng(0)
        self.start = {name: random.normal(size=shape) for name, shape in shapes.items()}
        self.noise = {name: random.normal(size=(STEPS, *shape)) for name, shape in shapes.items()}

    def gradient(self, params, count):
        return {
            name: (1e-8 if name in ("wide", "vector") else 1)
            * (np.asarray(params[name]) - 3 + noise[count])
            for name, noise in self.noise.items()
        }

    def flat(self, params):
        return np.concatenate([np.ravel(params[name]) for name in self.start])

    def compare(self, optimizer, their_step, tolerance):
        """Compare every step, to a fraction of the farthest that an element moved."""
        state, ours, theirs, paths = optimizer.init(self.start), self.start, self.start, []
        for count in range(STEPS):
            state, ours = optimizer.update(to.Grad(self.gradient(ours, count)), state, ours)
            theirs = their_step(self.gradient(theirs, count), count)
            paths.append((self.flat(ours), self.flat(theirs)))
        got, expected = np.swapaxes(paths, 0, 1)
        distance = np.abs(expected - self.flat(self.start)).max()
        assert distance > 1e-4
        np.testing.assert_allclose(got, expected, 0, tolerance * distance, equal_nan=False)

    def in_torch(self, expression, module):
        params = {name: torch.tensor(leaf) for name, leaf in self.start.items()}
        optimizer = build(expression, module, params=list(params.values()))
        (group,) = optimizer.param_groups
        rate = slowing(group["lr"])

        def step(grads, count):
            group["lr"] = rate(count)
            for name, grad in grads.items():
                params[name].grad = torch.tensor(grad)
            optimizer.step()
            return {name: leaf.numpy() for name, leaf in params.items()}

        return step


@each_pair(
    "torch.optim, on matrices",
    (
        "Muon(params, 0.02, 0.01, 0.8, False, (3.0, -3.2, 1.2), 1e-3, 7)",
        "Muon(lr=0.02, weight_decay=0.01, momentum=0.8, nesterov=False, ns_a=3, ns_b=-3.2,"
        " ns_c=1.2, eps=1e-3, ns_steps=7)",
    ),
    (
        "Adafactor(params, 0.5, -0.5, (1e-9, 2.0), weight_decay=0.1)",
        "Adafactor(lr=0.5, beta2_decay=-0.5, eps1=1e-9, eps2=2, weight_decay=0.1)",
    ),
)
def test_torch(theirs, ours, monkeypatch):
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    problem = Problem(MATRICES if "Muon" in theirs else EVERY_KIND)
    problem.compare(slowed(build(ours, to)), problem.in_torch(theirs, torch.optim), 1e-9)


@pytest.mark.parametrize("narrow", [False, True])
def test_torch_with_its_bfloat16(narrow):
    problem = Problem(MATRICES)
    theirs = problem.in_torch("Muon(params)", torch.optim)
    problem.compare(slowed(to.Muon(ns_bfloat16=narrow)), theirs, 0.05)


@each_pair(
    "pytorch_optimizer, on matrices",
    (
        "SOAP(params, 0.05, (0.8, 0.9), 0.7, 0.1, 3, eps=1e-3)",
        "SOAP(lr=0.05, beta1=0.8, beta2=0.9, shampoo_beta=0.7, weight_decay=0.1,"
        " precondition_frequency=3, eps=1e-3)",
    ),
    ("SOAP(params, precondition_frequency=1)", "SOAP(precondition_frequency=1)"),
)
def test_pytorch_optimizer(theirs, ours, monkeypatch):
    monkeypatch.setattr(torch, "float32", torch.float64)
    problem = Problem(NEARLY_SQUARE)
    problem.compare(slowed(build(ours, to)), problem.in_torch(theirs, pytorch_optimizer), 1e-7)


@each_pair(
    "keras.optimizers, on matrices",
    (
        "Muon(0.02, 0.8, 0.9, 0.1, 1e-3, 0.01, exclude_layers=['square'], exclude_embeddings=False,"
        " adam_lr_ratio=0.5, momentum=0.8, rms_rate=None)",
        "Muon(lr=0.02, adam_beta1=0.8, adam_beta2=0.9, adam_weight_decay=0.2, adam_eps=1e-3,"
        " weight_decay=0.01, adam_for=['square'], adam_lr_ratio=0.5, momentum=0.8, scale='none',"
        " momentum_kind='sum', eps_on='sum', adam_for_kernels=True, adam_eps_on='uncorrected')",
    ),
    (
        "Adafactor(0.5, -0.5, 1e-3, 2.0, 0.5)",
        "Adafactor(lr=0.5, beta2_decay=-0.5, eps1=1e-3, eps2=2, clip_threshold=0.5,"
        " eps_on='square')",
    ),
)
def test_keras(theirs, ours):
    keras, problem = importlib.import_module("keras"), Problem(EVERY_KIND)
    variables = [keras.Variable(p, dtype="float64", name=n) for n, p in problem.start.items()]
    optimizer = build(theirs, keras.optimizers)
    rate = slowing(float(optimizer.learning_rate.value.item()))

    def step(grads, count):
        optimizer.learning_rate = rate(count)
        tensors = [keras.ops.convert_to_tensor(grad, "float64") for grad in grads.values()]
        optimizer.apply(tensors, variables)
        return {each.name: each.value.tolist() for each in variables}

    problem.compare(slowed(build(ours, to)), step, 1e-4)


OPTAX_MUON = "layout='in_out', momentum_kind='corrected', eps_on='sum', adam_for=[]"
OPTAX_ADAFACTOR = "lr=lr, eps_on='square', cap_lr=False"


@each_pair(
    "optax, on matrices",
    (
        "contrib.muon(lr, ns_steps=2, beta=0.8, eps=1e-3, weight_decay=0.1, nesterov=False,"
        " adam_weight_decay=0.2, consistent_rms=0.3)",
        f"Muon(lr=lr, {OPTAX_MUON}, ns_steps=2, momentum=0.8, eps=1e-3, adam_eps=1e-3, rms=0.3,"
        " nesterov=False, adam_weight_decay=0.2, scale='rms', adam_for_kernels=True)",
    ),
    (
        "adafactor(lr, 4, 0.5, 0, False, None, 0.9, float, eps=1e-3)",
        f"Adafactor({OPTAX_ADAFACTOR}, factored_axes='largest', min_factored_length=4, eps1=1e-3,"
        " beta2_decay=-0.5, scale_by_parameter=False, clip_threshold=None, momentum=0.9)",
    ),
    (
        "adafactor(lr, 2, factored=False)",
        f"Adafactor({OPTAX_ADAFACTOR}, eps1=1e-30, factored_axes='none')",
    ),
)
def test_optax(theirs, ours):
    problem, rate = Problem(EVERY_KIND), slowing(0.02)
    with jax.enable_x64(True):
        optimizer = build(theirs, optax, lr=lambda count: rate(count.astype(float)))
        params, state = problem.start, optimizer.init(problem.start)
        update = jax.jit(optimizer.update)

        def step(grads, _):
            nonlocal params, state
            updates, state = update(grads, state, params)
            params = optax.apply_updates(params, updates)
            return params

        problem.compare(build(ours, to, lr=rate), step, 1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [to.Muon(lr=0.1, scale="rms"), to.SOAP(lr=0.1, precondition_frequency=2), to.Adafactor()],
    ids=name_of,
)
def test_the_matrix_work_traces_under_jit(optimizer):
    problem = Problem(NEARLY_SQUARE)
    with jax.enable_x64(True):
        params = jax.tree.map(jax.numpy.array, problem.start)
        state, update = optimizer.init(params), jax.jit(optimizer.update)

        def step(grads, _):
            nonlocal params, state
            state, params = update(to.Grad(jax.tree.map(jax.numpy.array, grads)), state, params)
            return params

        problem.compare(optimizer, step, 1e-7)
