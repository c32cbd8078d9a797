"""Train a small network on scikit-learn's handwritten digits, with nothing but NumPy.

python examples/digits.py --optimizer lion adamw
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from tqdm import trange

import typedopt as to

P = TypeVar("P")
Floats = NDArray[np.float32]

OPTIMIZERS: dict[str, to.Optimizer] = {
    "sgd": to.SGD(lr=0.1, momentum=0.9, nesterov=True),
    "adamw": to.AdamW(lr=5e-3),
    "lion": to.Lion(lr=1e-3, weight_decay=0.1),
    "adagrad": to.Adagrad(lr=0.05),
    "qhadam": to.QHAdam(lr=5e-3, nu1=0.7),
    "stack": to.MovingAverage(to.Lookahead(to.ClipByGlobalNorm(to.AdamW(lr=1e-2)))),
}
PIXELS, HIDDEN, CLASSES, BATCH = 64, 128, 10, 64


class Digits(NamedTuple):
    """Images, one to a row, and the digits that they show."""

    images: Floats
    labels: NDArray[np.int64]


@dataclass
class MLP:
    """A network with one hidden layer. Any dataclass of arrays can be optimized."""

    w1: Floats
    b1: Floats
    w2: Floats
    b2: Floats

    def forward(self, images: Floats) -> tuple[Floats, Floats]:
        """Return the hidden activations and each class's log-probability."""
        hidden = np.maximum(images @ self.w1 + self.b1, 0)
        logits = hidden @ self.w2 + self.b2
        return hidden, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def accuracy(self, digits: Digits) -> float:
        """Return the share of the images that are classified correctly."""
        return float(np.mean(self.forward(digits.images)[1].argmax(axis=1) == digits.labels))


def random_mlp(rng: np.random.Generator) -> MLP:
    """Return a network with He's initialisation."""

    def layer(inputs: int, outputs: int) -> tuple[Floats, Floats]:
        weights = rng.normal(scale=(2 / inputs) ** 0.5, size=(inputs, outputs))
        return weights.astype(np.float32), np.zeros(outputs, np.float32)

    return MLP(*layer(PIXELS, HIDDEN), *layer(HIDDEN, CLASSES))


def loss_and_grad(mlp: MLP, batch: Digits) -> tuple[float, to.Grad[MLP]]:
    """Return the mean cross-entropy and its gradient."""
    hidden, log_probabilities = mlp.forward(batch.images)
    one_hot = np.eye(CLASSES, dtype=np.float32)[batch.labels]
    d_logits = ((np.exp(log_probabilities) - one_hot) / len(one_hot)).astype(np.float32)
    d_hidden = (d_logits @ mlp.w2.T) * (hidden > 0)
    grads = MLP(batch.images.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0))
    return -float(np.sum(one_hot * log_probabilities)) / len(one_hot), to.Grad(grads)


def train(
    optimizer: to.Optimizer,
    params: P,
    objective: Callable[[P], tuple[float, to.Grad[P]]],
    steps: int,
    label: str,
) -> tuple[P, list[float]]:
    """Train any parameters with any optimizer. Return the point to evaluate, and the losses."""
    state = optimizer.init(params)
    losses = []
    for _ in trange(steps, desc=f"{label:8}"):
        loss, grads = objective(params)
        state, params = optimizer.update(grads, state, params)
        losses.append(loss)
    return optimizer.eval_params(state, params), losses


def load() -> tuple[Digits, Digits]:
    """Return the digits to train on, and a random fifth that is held out for testing."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    held_out, rest = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    return Digits(images[rest], labels[rest]), Digits(images[held_out], labels[held_out])


def fit(name: str, digits: Digits, steps: int) -> tuple[MLP, list[float]]:
    """Train with one optimizer. All of them get the same first weights and the same batches."""
    rng = np.random.default_rng(1)

    def objective(mlp: MLP) -> tuple[float, to.Grad[MLP]]:
        rows = rng.integers(len(digits.labels), size=BATCH)
        return loss_and_grad(mlp, Digits(digits.images[rows], digits.labels[rows]))

    return train(OPTIMIZERS[name], random_mlp(rng), objective, steps, name)


def plot(curves: dict[str, list[float]], path: Path) -> None:
    """Save the loss curves, smoothed over a fortieth of the run."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        window = max(1, len(losses) // 40)
        smooth = np.convolve(losses, np.ones(window) / window, mode="valid")
        axes.semilogy(np.arange(window, len(losses) + 1), smooth, label=name)
    axes.set(xlabel="step", ylabel="training loss (running mean)", title="An MLP on digits")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    """Train with each chosen optimizer, and report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("loss_curves.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    training, testing = load()
    results = {name: fit(name, training, arguments.steps) for name in arguments.optimizer}
    for name, (mlp, _) in results.items():
        print(f"{name:8} test accuracy {mlp.accuracy(testing):.1%}")
    plot({name: losses for name, (_, losses) in results.items()}, arguments.plot)
    print(f"The loss curves are in {arguments.plot}")


if __name__ == "__main__":
    main()
