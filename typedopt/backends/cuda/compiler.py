"""Get a kernel's PTX, from the disk cache if possible. Only a miss imports Numba."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
from pathlib import Path

from typedopt.backends.cuda.records import TARGETS
from typedopt.backends.kernels import cache, loader


def ptx(source: str, capability: tuple[int, int]) -> bytes:
    """Return a kernel's code for a GPU."""
    target = max((each for each in TARGETS if each <= capability), default=TARGETS[0])

    def compile_it() -> bytes:
        from typedopt.backends.cuda import lowering  # noqa: PLC0415 - It imports Numba.

        return lowering.emitted(lowering.optimised(source, target), target)

    with loader.undisturbed():
        return cache.fetch(f"{_toolchain()}{target}{source}", compile_it)


@functools.cache
def _toolchain() -> str:
    """Describe everything but a kernel's own text that its code depends on."""
    here = Path(__file__).parent
    paths = [*here.glob("*.py"), *here.parent.glob("kernels/native/*.py"), *loader.FORMULAS]
    ours = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths)))
    return repr((ours.hexdigest(), *map(importlib.metadata.version, ("numba", "llvmlite"))))
