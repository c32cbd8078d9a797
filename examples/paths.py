"""Draw the paths that several optimizers take down Rosenbrock's valley."""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray

import typedopt as to

Array = NDArray[np.float64]

START = (-1.5, 2.0)
STEEPNESS = 10
OPTIMIZERS: list[to.Optimizer] = [
    to.SGD(lr=0.003, momentum=0.9),
    to.RMSprop(lr=0.02),
    to.Adam(lr=0.1),
    to.Rprop(),
    to.ScheduleFreeAdamW(lr=0.5, warmup_steps=10),
    to.Prodigy(d_coef=0.5, bias_correction=True),
]


def loss(x: Array, y: Array) -> Array:
    """Rosenbrock's function, whose minimum is 0 at (1, 1)."""
    return (1 - x) ** 2 + STEEPNESS * (y - x**2) ** 2


def gradient(point: Array) -> to.Grad[Array]:
    """Return the gradient of `loss`."""
    x, y = point
    slope = 2 * STEEPNESS * (y - x**2)
    return to.Grad(np.array([2 * (x - 1) - 2 * x * slope, slope]))


def path(optimizer: to.Optimizer, steps: int) -> Array:
    """Return the point to evaluate at the start and after each step, one in a row."""
    visited = itertools.islice(optimizer.iterate(np.array(START), gradient), steps + 1)
    return np.array([optimizer.eval_params(state, point) for state, point in visited])


def main() -> None:
    """Draw one panel for each optimizer, and save the picture."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("paths.png"))
    arguments = parser.parse_args()

    x, y = np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1, 3, 200))
    figure, panels = plt.subplots(
        2, 3, figsize=(12, 8), sharex=True, sharey=True, layout="constrained"
    )
    for panel, optimizer in zip(panels.flat, OPTIMIZERS, strict=True):
        points = path(optimizer, arguments.steps)
        title = f"{type(optimizer).__name__}: loss {loss(*points[-1]):.1e}"
        print(title)
        panel.contour(x, y, loss(x, y), np.logspace(-1, 2.5, 9), colors="0.8", linewidths=0.7)
        panel.plot(*points.T, ".-", markersize=3, linewidth=1, label="path")
        panel.plot(*START, "ko", label="start")
        panel.plot(1, 1, "r*", markersize=12, label="minimum")
        panel.set(title=title, xlim=(-2, 2), ylim=(-1, 3))
    panels.flat[0].legend(loc="lower left")
    figure.suptitle(
        f"{arguments.steps} steps on (1 \N{MINUS SIGN} x)² + {STEEPNESS}(y \N{MINUS SIGN} x²)²"
    )
    figure.savefig(arguments.output)
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
