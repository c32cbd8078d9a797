"""Starting the processes that tests need, without the slow parts that they do not."""

import multiprocessing
import os
import runpy
import sys

# Scripts are forked from a process that has only done these imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch.distributed.checkpoint.state_dict",
        "torch._dynamo",  # The first of torch's optimizers imports it.
        "typedopt.backends.kernels.native.compiler",
    ]
)


def _run(folder, *command):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(folder)
    sys.argv = list(map(str, command))
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_together(folder, *commands):
    """Run scripts with their arguments at once, in a folder. Any ranks among them use loopback."""
    processes = [_CONTEXT.Process(target=_run, args=(folder, *each)) for each in commands]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(600)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def quick_xla(folder):
    """Return an environment for compiling many tiny programs: each once, and without LLVM's tuning.

    XLA still rewrites them as ever. The tests of its arithmetic, in `tests/arrays`, keep all of its
    defaults.
    """
    return os.environ | {
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
