"""Run on the CPU the very LLVM code, optimised for a GPU, that is handed to the PTX emitter.

So the shipped vocabulary is executed, with its pointers and conversions. Threads run one after
another, the last first: a thread only ever shuffles with later ones, which have left their values.
Where they swap values both ways, each warp first has some dry runs, which store nothing.
"""

import ctypes
import functools
import itertools
import re

from llvmlite import binding as llvm

from typedopt.backends.cuda import lowering
from typedopt.backends.cuda.records import BLOCK, TARGETS, WARP

optimised = functools.cache(functools.partial(lowering.optimised, capability=TARGETS[-1]))

_GPU = """
@block = global i32 0
@thread = global i32 0
@shuffles = global i32 0
@misaligned = global i64 0
@offered = global [8192 x [32 x i32]] zeroinitializer
@dry = global i1 false
@nowhere = addrspace(1) global [8 x i64] zeroinitializer

define i32 @gpu.read.ptx.sreg.ctaid.x() {
  %value = load i32, ptr @block
  ret i32 %value
}
define i32 @gpu.read.ptx.sreg.tid.x() {
  %value = load i32, ptr @thread
  ret i32 %value
}
define i32 @gpu.shfl.sync.down.i32(i32 %mask, i32 %value, i32 %delta, i32 %last) {
  %result = call i32 @shuffle(i1 false, i32 %value, i32 %delta, i32 %last)
  ret i32 %result
}
define i32 @gpu.shfl.sync.bfly.i32(i32 %mask, i32 %value, i32 %delta, i32 %last) {
  %result = call i32 @shuffle(i1 true, i32 %value, i32 %delta, i32 %last)
  ret i32 %result
}
define ptr addrspace(1) @target(ptr addrspace(1) %at) {
  %dry = load i1, ptr @dry
  %result = select i1 %dry, ptr addrspace(1) @nowhere, ptr addrspace(1) %at
  ret ptr addrspace(1) %result
}
define i32 @shuffle(i1 %swap, i32 %value, i32 %delta, i32 %last) {
  %turn = load i32, ptr @shuffles
  %next = add i32 %turn, 1
  store i32 %next, ptr @shuffles
  %thread = load i32, ptr @thread
  %lane = and i32 %thread, 31
  %mine = getelementptr [32 x i32], ptr @offered, i32 %turn, i32 %lane
  store i32 %value, ptr %mine
  %later = add i32 %lane, %delta
  %partner = xor i32 %lane, %delta
  %other = select i1 %swap, i32 %partner, i32 %later
  %inside = icmp ule i32 %other, %last
  %from = select i1 %inside, i32 %other, i32 %lane
  %theirs = getelementptr [32 x i32], ptr @offered, i32 %turn, i32 %from
  %result = load i32, ptr %theirs
  ret i32 %result
}
define void @access(ptr addrspace(1) %at, i64 %alignment) {
  %address = ptrtoint ptr addrspace(1) %at to i64
  %excess = urem i64 %address, %alignment
  %before = load i64, ptr @misaligned
  %after = or i64 %before, %excess
  store i64 %after, ptr @misaligned
  ret void
}
define void @launch(i32 %first, i32 %stop, ptr %kernel, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e,
                    i64 %f, i64 %g) {
entry:
  br label %loop
loop:
  %after = phi i32 [%stop, %entry], [%index, %loop]
  %index = sub i32 %after, 1
  %block = udiv i32 %index, BLOCK
  %thread = urem i32 %index, BLOCK
  store i32 %block, ptr @block
  store i32 %thread, ptr @thread
  store i32 0, ptr @shuffles
  call void %kernel(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g)
  %more = icmp ugt i32 %index, %first
  br i1 %more, label %loop, label %done
done:
  ret void
}
""".replace("BLOCK", str(BLOCK))
_ACCESS = r"(?m)^(  (?:%\S+ = load|store) .* (ptr addrspace\(1\) %[\w.]+), align (\d+))"
_STORE = r"(?m)^(  store .*, ptr addrspace\(1\)) (%[\w.]+)"
_REDIRECTED = "  %to.{0} = call ptr addrspace(1) @target(ptr addrspace(1) {2})\n{1} %to.{0}"
_DRY_RUNS = 5  # A value reaches all 32 threads in so many swaps.


@functools.cache
def _kernel(source):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    text = re.sub(r"(?m)^target .*|ptx_kernel|byval\(.*?\)", "", optimised(source))
    text = re.sub(r"(?m)^(attributes #\d+ =).*", r"\1 { nounwind }", text)
    # A GPU faults on a misaligned access. Here it is noted, and then carried out.
    text = re.sub(_ACCESS, r"  call void @access(\2, i64 \3)\n\1", text)
    numbers = itertools.count()
    text = re.sub(_STORE, lambda m: _REDIRECTED.format(next(numbers), *m.groups()), text)
    text = re.sub(r", align \d+", ", align 1", text) + "declare void @access(ptr addrspace(1), i64)"
    text += "\ndeclare ptr addrspace(1) @target(ptr addrspace(1))"
    linked = llvm.parse_assembly(_GPU)
    linked.link_in(llvm.parse_assembly(text.replace("llvm.nvvm.", "gpu.")))
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(linked, machine)
    engine.finalize_object()
    return engine


def execute(source, blocks, arguments, first=0):
    """Run a kernel's blocks from the first on. What a launch carries is given as bytes."""
    engine = _kernel(source)
    launch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(engine.get_function_address("launch"))
    kernel, unused = engine.get_function_address("kernel"), [0] * (7 - len(arguments))
    dry = ctypes.c_bool.from_address(engine.get_global_value_address("dry"))
    if "bfly" in optimised(source):
        for warp in range(first * BLOCK, blocks * BLOCK, WARP):
            for dry.value in [True] * _DRY_RUNS + [False]:
                launch(warp, warp + WARP, kernel, *arguments, *unused)
    else:
        launch(first * BLOCK, blocks * BLOCK, kernel, *arguments, *unused)
    assert not ctypes.c_int64.from_address(engine.get_global_value_address("misaligned")).value
