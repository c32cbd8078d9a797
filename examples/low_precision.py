"""Train a small transformer on Python's own documentation, with each way to save memory.

Every run computes its loss and gradient in float32, from whatever weights its optimizer keeps,
so the results differ only by how the optimizers store numbers. If bitsandbytes is installed, its
8-bit AdamW runs too.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer

WIDTH, CONTEXT, BATCH = 64, 48, 16
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
ADAMW = to.AdamW()

Starter = Callable[[nn.Module, float], torch.optim.Optimizer]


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


def ours(stack: to.Optimizer, factor: float = 1) -> Starter:
    """Return a function that makes a model's optimizer, at a multiple of AdamW's rate."""
    return lambda model, lr: TorchOptimizer(model, to.replace(stack, lr=factor * lr))


def theirs(module: str, name: str) -> Starter:
    """The same, for another library's AdamW."""
    return lambda model, lr: getattr(importlib.import_module(module), name)(model.parameters(), lr)


RUNS: dict[str, tuple[Starter, torch.dtype]] = {
    "AdamW": (ours(ADAMW), torch.float32),
    "HalfPrecisionState(AdamW)": (ours(to.HalfPrecisionState(ADAMW)), torch.float32),
    "Quantized(AdamW)": (ours(to.Quantized(ADAMW)), torch.float32),
    "bfloat16 AdamW": (ours(ADAMW), torch.bfloat16),
    "bfloat16 Quantized(AdamW)": (ours(to.Quantized(ADAMW)), torch.bfloat16),
    "bfloat16 StochasticRounding(Quantized(AdamW))": (
        ours(to.StochasticRounding(to.Quantized(ADAMW))),
        torch.bfloat16,
    ),
    "bfloat16 torch.optim.AdamW": (theirs("torch.optim", "AdamW"), torch.bfloat16),
    "Lion": (ours(to.Lion(), 1 / 3), torch.float32),
    "Quantized(Lion)": (ours(to.Quantized(to.Lion()), 1 / 3), torch.float32),
    "Muon": (ours(to.Muon(), 10), torch.float32),
    "Quantized(Muon)": (ours(to.Quantized(to.Muon()), 10), torch.float32),
}
if importlib.util.find_spec("bitsandbytes"):
    RUNS["bitsandbytes AdamW8bit"] = (theirs("bitsandbytes.optim", "AdamW8bit"), torch.float32)


def passages(starts: torch.Tensor) -> torch.Tensor:
    """Return the text from each start on."""
    return TEXT[starts[:, None] + torch.arange(CONTEXT + 1)]


def final_loss(start: Starter, dtype: torch.dtype, lr: float, steps: int, seed: int) -> float:
    """Train, and score passages from all over the text. A seed fixes the weights and batches."""
    torch.manual_seed(seed)
    model = Transformer().to(dtype)
    optimizer = start(model, lr)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        wide = {name: weight.float() for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, wide, batch)

    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(passages(torch.randint(len(TEXT) - CONTEXT, (BATCH,)))).backward()
        optimizer.step()
    return loss_of(passages(torch.arange(0, len(TEXT) - CONTEXT, len(TEXT) // 500))).item()


def main() -> None:
    """Print and plot each run's final loss for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, metavar="NAME")
    parser.add_argument("--plot", default="low_precision.png")
    arguments = parser.parse_args()
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for name in arguments.runs:
        run = (*RUNS[name], arguments.lr, arguments.steps)
        losses = [final_loss(*run, seed) for seed in range(arguments.seeds)]
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name}: final loss {np.mean(losses):.4f} ({each})", flush=True)
        axes.scatter(losses, [name] * len(losses))
    axes.set(xlabel=f"loss after {arguments.steps} steps, for each seed")
    axes.invert_yaxis()
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
