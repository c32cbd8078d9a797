"""The processor that host code is compiled for."""

from __future__ import annotations

import functools
import os

from typedopt.stubs import llvm


@functools.cache
def processor() -> tuple[str, str]:
    """Return the name and features of the processor to compile for, as Numba chooses them."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", features)


@functools.cache
def vector_bytes() -> int:
    """Return the width of its vector registers, as far as they can multiply and add at once."""
    features = processor()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+fma" in features else 16


def multiplies_bfloat16() -> bool:
    """Tell whether it has instructions for such products. Without, PyTorch's are very slow."""
    return not {"+avx512bf16", "+amx-bf16", "+bf16"}.isdisjoint(processor()[1].split(","))
