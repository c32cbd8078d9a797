"""The types in which elements are stored. Every back end reads this table."""

from __future__ import annotations

from typing import NamedTuple


class Storage(NamedTuple):
    """One entry of the table.

    Attributes:
        itemsize: The bytes of an element.
        computed_in: The dtype of the arithmetic on its values, and of a parameter's slots.
        real_part: For complex numbers, the dtype of each half. Kernels see pairs of those.
        exponent: For a float that is narrower than its arithmetic, the bits of its exponent.
        fraction: Likewise, those of its fraction.
        for_leaves: Whether parameters and gradients may have it, or only slots.
    """

    itemsize: int
    computed_in: str
    real_part: str | None = None
    exponent: int = 0
    fraction: int = 0
    for_leaves: bool = True


STORAGE = {
    "float16": Storage(2, "float32", exponent=5, fraction=10),
    "bfloat16": Storage(2, "float32", exponent=8, fraction=7),
    "float32": Storage(4, "float32"),
    "float64": Storage(8, "float64"),
    "complex64": Storage(8, "complex64", real_part="float32"),
    "complex128": Storage(16, "complex128", real_part="float64"),
    "int16": Storage(2, "float32", for_leaves=False),
    "int8": Storage(1, "float32", for_leaves=False),
    "uint8": Storage(1, "float32", for_leaves=False),
}
FLOATS = tuple(name for name, each in STORAGE.items() if each.for_leaves)
HALVES = tuple(name for name, each in STORAGE.items() if each.fraction)
# Those that kernels convert as they load and store them.
NARROW = tuple(name for name, each in STORAGE.items() if each.computed_in != name)


def widened(dtype: str) -> str:
    """Return the dtype in which values of this one are computed."""
    return STORAGE[dtype].computed_in if dtype in STORAGE else dtype


def real_part(dtype: str) -> str:
    """Return the dtype of each half of a complex number, and any other as it is."""
    return (dtype in STORAGE and STORAGE[dtype].real_part) or dtype
