"""Turn a Python function of integers into an object file."""

from __future__ import annotations

from collections.abc import Callable

from typedopt.backends.kernels.native.lanes import vocabulary
from typedopt.backends.kernels.native.primitives import OPTIONS, default_settings
from typedopt.stubs import llvm
from typedopt.stubs.numba import cfunc, types


def from_source(source: str, lanes: int, *, streaming: bool) -> Callable[..., int]:
    """Return the function that a generated source defines."""
    namespace = {"__name__": "typedopt_generated", **vocabulary(lanes, streaming=streaming)}
    exec(source, namespace)  # noqa: S102 - The text is the library's own.
    kernel: Callable[..., int] = namespace["kernel"]  # type: ignore[assignment]
    return kernel


def object_file(function: Callable[..., int], symbol: str, cpu: str, features: str) -> bytes:
    """Compile a function, to be called as the C function `symbol`."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    with default_settings():
        compiled = cfunc(signature, **OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = symbol
    # The linker may put code and constants more than 2 GiB apart. "jitdefault" is the large code
    # model, and on Windows also ELF, since COFF's unwinding tables have only 32-bit offsets.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=cpu, features=features, opt=2, reloc="default", codemodel="jitdefault", jit=True
    )
    return machine.emit_object(module)
