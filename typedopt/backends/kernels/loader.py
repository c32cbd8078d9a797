"""Get compiled functions into this process, from the disk cache if possible.

The cache holds object files that need only the C library and Python's, so a process that
finds everything there never imports Numba.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from typedopt.backends import interrupts
from typedopt.backends.kernels import cache
from typedopt.backends.kernels.source import LANES
from typedopt.backends.kernels.target import processor
from typedopt.graph import blocks, noise
from typedopt.stubs import llvm, locks

_BACKENDS = "typedopt.backends"
# Beside the native packages, these modules' functions emit instructions.
FORMULAS = [Path(each.__file__ or "") for each in (blocks, noise)]
_SYMBOL = "typedopt_entry"

_numbers = itertools.count()  # A name is never used twice, even after a failed link.
_libraries: list[object] = []  # Loaded code stays for good: worker threads may be running it.

_loading = locks.awaited_by_forks()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back forks and signals. Numba does not recover from an interrupted import or compile."""
    with _loading, interrupts.deferred():
        yield


@functools.cache
def driver(module: str, name: str) -> int:
    """Return the address of a function of a back end's `native` package."""
    return load(
        f"{module}.{name}", lambda: getattr(importlib.import_module(f"{_BACKENDS}.{module}"), name)
    )


@functools.cache
def kernel(source: str, lanes: int = LANES, *, streaming: bool = False) -> int:
    """Return the address of the function that a generated source defines."""
    module = functools.partial(importlib.import_module, f"{_BACKENDS}.kernels.native.compiler")
    text = f"{lanes} {streaming} {source}"
    return load(text, lambda: module().from_source(source, lanes, streaming=streaming))


def load(text: str, find: Callable[[], Callable[..., int]]) -> int:
    """Return the address of a function. `text` must tell it from any other in the cache."""

    def compile_it() -> bytes:
        from typedopt.backends.kernels.native import compiler  # noqa: PLC0415 - It imports Numba.

        return compiler.object_file(find(), _SYMBOL, *processor())

    with undisturbed():
        jit = _jit()
        return cache.linked(_toolchain() + text, compile_it, functools.partial(_link, jit))


def _link(jit: llvm._Jit, code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(_SYMBOL).link(jit, f"typedopt{next(_numbers)}")
    _libraries.append(library)
    return library[_SYMBOL]


@functools.cache
def _jit() -> llvm._Jit:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@functools.cache
def _toolchain() -> str:
    """Describe everything but a function's own text that its machine code depends on."""
    here = Path(__file__).parents[1]
    ours = hashlib.sha256()
    for path in sorted([*here.glob("*/records.py"), *here.glob("*/native/*.py"), *FORMULAS]):
        ours.update(path.read_bytes())
    versions = [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
    return repr((ours.hexdigest(), versions, sys.version, llvm.get_process_triple(), processor()))
