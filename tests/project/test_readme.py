"""Each one-line swap of the README takes the step that the line it replaces takes."""

import re
from pathlib import Path

import numpy as np
import pytest

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
IMPORT, *SWAPS = re.search(r"```diff\n(.*?)```", README, re.DOTALL)[1].split("\n\n")

# What a user has around the line: a model with weights of 1 before it, and a step after it.
AROUND = {
    "torch": """
import torch
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
{}
model(torch.tensor(x)).square().mean().backward()
optimizer.step()
weights = model.weight.detach().numpy()
""",
    "keras": """
import keras
layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
model = keras.Sequential([keras.Input((2,)), layer])
{}
model.fit(x, x[:, :1] * 0, verbose=0)
[weights] = model.get_weights()
""",
    "optax": """
import optax
from flax import nnx
model = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
{}
optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))
weights = model.kernel[...]
""",
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # Keras' own.
@pytest.mark.parametrize("side", "-+")
@pytest.mark.parametrize("adapter", AROUND)
def test_both_sides_of_a_swap_take_adams_first_step(adapter, side):
    [swap] = [each for each in SWAPS if f"adapters.{adapter}" in each]
    lines = [line[1:] for line in [IMPORT, *swap.splitlines()] if line[0] in f" {side}"]
    names = {"x": np.float32([[2, -1]])}
    exec(AROUND[adapter].format("\n".join(lines)), names)  # noqa: S102
    # The move is the rate, against the gradient's sign. The default decays add up to 3e-6.
    assert np.ravel(names["weights"]) == pytest.approx([1 - 3e-4, 1 + 3e-4], abs=4e-6)
