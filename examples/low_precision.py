"""Train a small transformer on Python's own documentation, in float32 and in 16 bits.

Every run computes its loss and gradient in float32, from whatever weights its optimizer keeps,
so the curves differ only by how the optimizers store numbers.
"""

import argparse
import functools
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.func import functional_call

import typedopt as to

WIDTH, CONTEXT, BATCH, LR = 64, 48, 16, 3e-4
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))

Weights = dict[str, torch.Tensor]
Starter = Callable[[Weights], Callable[[Weights], None]]


class Transformer(nn.Module):
    """Predicts each next character."""

    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the mean cross-entropy of a batch of passages."""
        x = self.characters(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).transpose(1, 2), text[:, 1:])


def ours(optimizer: to.Optimizer, weights: Weights) -> Callable[[Weights], None]:
    """Return a function that steps the weights, given their gradients."""
    state = optimizer.init(weights)
    return lambda grads: optimizer.update_inplace(to.Grad(grads), state, weights)


def torch_adamw(weights: Weights) -> Callable[[Weights], None]:
    """The same, with PyTorch's AdamW."""
    optimizer = torch.optim.AdamW(weights.values(), lr=LR)

    def step(grads: Weights) -> None:
        for name, weight in weights.items():
            weight.grad = grads[name]
        optimizer.step()

    return step


def train(start: Starter, dtype: torch.dtype, steps: int) -> Iterable[float]:
    """Yield the loss of each step. Every run sees the same weights and batches."""
    torch.manual_seed(0)
    model = Transformer()
    weights = {name: weight.detach().to(dtype) for name, weight in model.named_parameters()}
    step = start(weights)
    for _ in range(steps):
        batch = TEXT[torch.randint(len(TEXT) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        wide = {name: weight.detach().float().requires_grad_() for name, weight in weights.items()}
        loss = functional_call(model, wide, batch)
        grads = torch.autograd.grad(loss, list(wide.values()))
        step({name: grad.to(dtype) for name, grad in zip(wide, grads, strict=True)})
        yield loss.item()


def main() -> None:
    """Print each run's final loss, and plot how far each strays from float32."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="low_precision.png")
    arguments = parser.parse_args()
    plain = functools.partial(ours, to.AdamW(lr=LR))
    halved = functools.partial(ours, to.HalfPrecisionState(to.AdamW(lr=LR)))
    runs: dict[str, tuple[Starter, torch.dtype]] = {
        "float32": (plain, torch.float32),
        "bfloat16 parameters": (plain, torch.bfloat16),
        "half-precision state": (halved, torch.float32),
        "torch.optim.AdamW on bfloat16": (torch_adamw, torch.bfloat16),
    }
    window = np.ones(min(20, arguments.steps))
    curves = {
        name: np.convolve(list(train(*run, arguments.steps)), window / len(window), "valid")
        for name, run in runs.items()
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name, curve in curves.items():
        excess = 100 * (curve / curves["float32"] - 1)
        print(f"{name}: final loss {curve[-1]:.4f} ({excess[-1]:+.2f}%)")
        steps = np.arange(len(window), arguments.steps + 1)
        left.plot(steps, curve, label=name)
        right.plot(steps, excess)
    left.set(xlabel="step", ylabel=f"loss, mean of {len(window)} steps")
    right.set(xlabel="step", ylabel="% above float32")
    left.legend()
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
