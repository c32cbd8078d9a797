"""The trees that are timed, and random values for them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Tree = dict[str, NDArray[np.float32]]


def _linear(inputs: int, outputs: int) -> list[Shape]:
    return [(inputs, outputs), (outputs,)]


def _transformer(layers: int, width: int, vocabulary: int) -> list[Shape]:
    norm = [(width,), (width,)]
    attention = _linear(width, 3 * width) + _linear(width, width)
    feed_forward = _linear(width, 4 * width) + _linear(4 * width, width)
    return [(vocabulary, width), *layers * (norm + attention + norm + feed_forward)]


def _resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # With its batch norm.

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(channels, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            channels = 4 * width
    return shapes + _linear(channels, 1000)


# The workloads that have targets.
STANDARD: dict[str, list[Shape]] = {
    "tiny": _linear(10, 32) + _linear(32, 1),
    "mlp": _linear(784, 128) + _linear(128, 10),
    "many": 250 * _linear(32, 32),
    "5M": _transformer(4, 256, 8000),
    "124M": _transformer(12, 768, 50257),
}
# These show whether the speed carries over to shapes that nothing was tuned on.
UNTUNED: dict[str, list[Shape]] = {
    "pair": [(2,)],
    "odd": [(), (1,), (3,), (7, 13), (127,), (31, 33), (4099,), (3, 5, 7, 11), (257, 1021)],
    "10k-leaves": 5000 * _linear(8, 16),
    "resnet50": _resnet50(),
}
WORKLOADS = STANDARD | UNTUNED
LARGE = ("5M", "124M")

# Large enough that a contender which skipped the decay would fail the check of the results.
ADAMW = {"lr": 1e-2, "weight_decay": 0.1}


def targets(*ratios: float) -> dict[str, float]:
    """Pair one target with each of the standard workloads, in order."""
    return dict(zip(STANDARD, ratios, strict=True))


class Problem:
    """Random float32 parameters and gradients.

    Contenders copy `params`. They share `grads` where they can, to save memory, and must not
    write to either.
    """

    def __init__(self, shapes: Iterable[Shape], grad_shapes: Iterable[Shape] | None = None) -> None:
        self.rng = np.random.default_rng(0)
        self.params = self._random(shapes)
        self.grads = self._random(grad_shapes or [leaf.shape for leaf in self.params.values()])
        self.size = sum(leaf.size for leaf in self.params.values())

    def _random(self, shapes: Iterable[Shape]) -> Tree:
        draw = self.rng.standard_normal
        return {f"leaf{n}": draw(shape, np.float32) for n, shape in enumerate(shapes)}

    def copy_params(self) -> Tree:
        """Return parameters that a contender may overwrite."""
        return {name: leaf.copy() for name, leaf in self.params.items()}

    def redraw(self, scale: float) -> None:
        """Overwrite the gradients with new ones."""
        for leaf in self.grads.values():
            self.rng.standard_normal(dtype=np.float32, out=leaf)
            leaf *= scale
