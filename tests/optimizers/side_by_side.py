"""One noisy problem, on which an optimizer and its outside counterpart are compared."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import typedopt as to

DOCS = Path(__file__).parents[2] / "docs"
STEPS = 100
_random = np.random.default_rng(0)
START = {"bias": _random.normal(size=5), "weight": _random.normal(size=(4, 3))}
_NOISE = {name: _random.normal(size=(STEPS, *leaf.shape)) for name, leaf in START.items()}
# The smallest gradients are near the default eps, so that its placement shows.
_SCALE = {name: np.logspace(-7, 0, p.size).reshape(p.shape) for name, p in START.items()}


def gradient(params, count):
    return {
        name: _SCALE[name] * (np.asarray(leaf) - 3 + _NOISE[name][count])
        for name, leaf in params.items()
    }


def slowing(lr):
    return lambda count: lr * 50 / (50 + count)


def slowed(optimizer):
    """The optimizer, with `slowing` applied to its rate."""
    return to.replace(optimizer, lr=slowing(getattr(optimizer, "inner", optimizer).lr))


def our_path(optimizer, grad_fn=gradient):
    """Yield the state and the parameters after each step."""
    state, params = optimizer.init(START), START
    for count in range(STEPS):
        state, params = optimizer.update(to.Grad(grad_fn(params, count)), state, params)
        yield state, params


def torch_path(make, grad_fn=gradient):
    """Yield a torch optimizer and its parameters after each step, with a slowing rate."""
    params = {name: torch.tensor(leaf) for name, leaf in START.items()}
    optimizer = make(list(params.values()))
    (group,) = optimizer.param_groups
    rate = slowing(group["lr"])
    for count in range(STEPS):
        group["lr"] = rate(count)
        for name, leaf in grad_fn(params, count).items():
            params[name].grad = None if leaf is None else torch.tensor(leaf)
        if hasattr(optimizer, "train"):
            optimizer.train()
        optimizer.step()
        yield optimizer, params


def flat(params):
    return np.concatenate([np.ravel(np.asarray(params[name])) for name in START])


def assert_same_path(ours, theirs, tolerance=1e-9):
    """Compare every step, to a fraction of the farthest that an element moved."""
    ours, theirs = (np.array([flat(params) for _, params in path]) for path in (ours, theirs))
    distance = np.abs(theirs - flat(START)).max()
    assert distance > 1e-4
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * distance, equal_nan=False)


def documented(library):
    """The rows of the migration table that is headed by a library, as pairs of expressions."""
    page = (DOCS / "migrating.md").read_text(encoding="utf-8")
    table = page.split(f"| {library} | typedopt |\n|---|---|\n")[1].split("\n\n")[0]
    return [re.fullmatch(r"\| `(.+)` \| `(.+)` \|", row).groups() for row in table.splitlines()]


def each_pair(library, *more):
    """Parametrize a test with a library's documented rows, and more in the same form."""
    pairs = [*documented(library), *more]
    return pytest.mark.parametrize(("theirs", "ours"), pairs, ids=[pair[0] for pair in pairs])


def build(expression, module, **names):
    return eval(expression, vars(module) | names)
