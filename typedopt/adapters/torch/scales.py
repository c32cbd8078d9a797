"""Tell whether a scheduler such as timm's has put the groups' `lr_scale` into their `lr` itself."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from typedopt.adapters.torch.routes import SCALE, Group


class Scale(float):
    """A group's `lr_scale`. It knows its latest products, which are plain numbers."""

    __array_priority__ = 1.0  # A NumPy scalar on the left defers to it.

    def __init__(self, _: float) -> None:
        self.products = collections.deque[object](maxlen=8)  # A logger may make some too.

    def __mul__(self, other: Any) -> Any:
        self.products.append(product := float(self) * other)
        return product

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def plain(group: Group) -> Group:
    """Return what of a group a state dict must not share, since `torch.load` would refuse it."""
    return {SCALE: float(group[SCALE])} if type(group.get(SCALE)) is Scale else {}


class Scales:
    """What is known of an optimizer's scales.

    Attributes:
        are_in_rates: Whether a rate has been such a product. Later ones may be derived from it.
    """

    def __init__(self) -> None:
        self.are_in_rates = False

    def notice(self, groups: Iterable[Group]) -> bool:
        """Look at the groups' rates, and return `are_in_rates`."""
        self.are_in_rates = self.are_in_rates or any(
            product is group.get("lr")
            for group in groups
            if type(scale := group.get(SCALE)) is Scale
            for product in scale.products
        )
        return self.are_in_rates
