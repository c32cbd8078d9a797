"""Random trees and memory layouts, for Hypothesis."""

import collections
import dataclasses
import typing

import attrs
import numpy as np
from hypothesis import strategies as st


class Named(typing.NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Callable:
    first: object
    second: object

    def __call__(self):
        """Models often are."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    first: object
    second: object


@attrs.frozen
class Private:
    _first: object
    second: object


CONTAINERS = [
    lambda a, b: {"second": a, "first": b},
    lambda a, b: {1: a, ("x", None): b, "empty": {}},
    lambda a, b: collections.OrderedDict(z=a, y=b),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
    lambda a, b: [a, b],
    lambda a, b: (a, (), (b,)),
    lambda a, b: Slotted(first=a, second=b),
    Named,
    Callable,
    Private,
]


def _nest(container, left, right):
    return lambda leaf: container(left(leaf), right(leaf))


# Each value builds a tree, given a function that returns its next leaf.
builders = st.recursive(
    st.just(lambda leaf: leaf()),
    lambda below: st.builds(_nest, st.sampled_from(CONTAINERS), below, below),
    max_leaves=6,
)
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Around the 16 lanes of a vector and the 8192 elements of a chunk.
shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.sampled_from([(15,), (17,), (8192,), (8193,), (3, 5461), (91, 7, 13), (2, 8200), (9000, 1)]),
)


def normal(random, shape, dtype="float64"):
    values = random.normal(size=(*shape, 2))
    return np.array((values @ [1, 1j] if "complex" in dtype else values[..., 0]), dtype)


def scattered(random, values):
    """Copy an array to permuted, stepped, reversed or unaligned memory. Its base has gaps of 7s."""
    order = random.permutation(values.ndim)
    steps = random.choice([1, 1, 1, -1, 2, -2], values.ndim)
    padding = random.choice([0, 0, 1], values.ndim)
    shape = [values.shape[a] * abs(s) + p for a, s, p in zip(order, steps, padding, strict=True)]
    offset = random.choice([0, 0, 1])
    memory = np.full(offset + int(np.prod(shape)) * values.itemsize, 7, np.uint8)
    view = memory[offset:].view(values.dtype).reshape(shape)
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*(slice(values.shape[axis]) for axis in order), ...)].transpose(np.argsort(order))
    view[...] = values
    return view
