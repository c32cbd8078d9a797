"""Muon and SOAP on a transformer's matrices: time against the published code, and peak memory."""

import functools
import tracemalloc
from collections.abc import Iterator

import numpy as np
import torch

import typedopt as to
from benchmarks.contenders.leaves import LIBRARIES, leaves_of, on_leaves_of
from benchmarks.harness import Options, Race, Run
from benchmarks.suites import cuda
from benchmarks.table import Table
from benchmarks.workloads import LARGE, WORKLOADS, Problem, Shape

LR = 1e-2
MUON = to.Muon(lr=LR, weight_decay=0)


def block(width: int) -> list[Shape]:
    """Return the shapes of a transformer block's four matrices."""
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


def published(library: str, problem: Problem) -> Run:
    """Step with the iteration as Jordan et al. give it, but in float32."""
    grads, params = leaves_of(library, problem)
    momenta = {name: 0 * leaf for name, leaf in params.items()}
    norm = torch.linalg.norm if library == "torch" else np.linalg.norm

    def step() -> None:
        for name, grad in grads.tree.items():
            momenta[name] += 0.05 * (grad - momenta[name])
            x, (rows, columns) = grad + 0.95 * (momenta[name] - grad), grad.shape
            x = (x.T if rows > columns else x) / (norm(x) + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            params[name] -= LR * max(1, rows / columns) ** 0.5 * (x.T if rows > columns else x)

    return Run(step, params.values)


def peak(optimizer: to.Optimizer, shapes: list[Shape]) -> tuple[float, float]:
    """Return the state's size and the most that a step adds, as multiples of the parameters'."""
    problem = Problem(shapes)
    grads, params = leaves_of("NumPy", problem)
    optimizer.update_inplace(grads, optimizer.init(params), params)  # It compiles.
    tracemalloc.start()
    state = optimizer.init(params)
    held = tracemalloc.get_traced_memory()[0]
    for _ in range(2):  # SOAP's first step finds its bases, and the second uses them.
        optimizer.update_inplace(grads, state, params)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return held / (4 * problem.size), (most - held) / (4 * problem.size)


def _torch_muon(params: cuda.Tensors, grads: cuda.Tensors, *, skipped: int) -> tuple:
    """Step PyTorch's Muon, and its fused AdamW for the vectors and so many first leaves."""
    hidden, others = [], []
    for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
        param.grad = grad
        (hidden if param.ndim == 2 and number >= skipped else others).append(param)
    optimizers = [torch.optim.Muon(hidden, LR)]
    optimizers += [torch.optim.AdamW(others, LR, weight_decay=0.1, fused=True)] if others else []
    return lambda: [each.step() for each in optimizers], list


def gpu_tables(options: Options) -> Iterator[Table]:
    """Yield Muon's times on a GPU beside PyTorch's, which always iterates in bfloat16."""
    matrices, model = (block(32), "tiny") if options.quick else (block(768), "124M")
    for narrow, name, shapes, embeddings in (
        (True, "block", matrices, 0),
        (True, model, WORKLOADS[model], int(not options.quick)),
        (False, "block", matrices, 0),
    ):
        own = cuda.ours(to.Muon(lr=LR, ns_bfloat16=narrow, adam_for=["^0$"] * embeddings))
        peer = cuda.on_device(functools.partial(_torch_muon, skipped=embeddings))
        race = Race("", cuda.on_device(own), {"torch": peer}, tolerance=0.1)
        title = f"Muon in {'bfloat16' if narrow else 'float32'} on {torch.cuda.get_device_name()}"
        yield Table(title, [race.row(name, Problem(shapes), options)], "ms")


def time_on_gpu() -> None:
    """Print the GPU's tables alone. It takes half a minute, and needs no peer but PyTorch."""
    for table in gpu_tables(Options(rounds=3, seconds=0.1)):
        print(table, flush=True)


def tables(options: Options) -> Iterator[Table | str]:
    """Yield times for each array library, one line on memory for each rule, and a GPU's times."""
    width = 32 if options.quick else 768
    for library in LIBRARIES:
        peers = {"published": functools.partial(published, library)}
        race = Race("", on_leaves_of(library, MUON), peers, targets={"block": 2})
        row = race.row("block", Problem(block(width)), options)
        yield Table(f"Muon on a block of width {width} in float32, {library} leaves", [row], "ms")
    for name in options.workloads or ("5M",):
        shapes, embeddings = WORKLOADS[name], int(name in LARGE)  # Theirs is the first leaf.
        hidden = [shape for shape in shapes[embeddings:] if len(shape) > 1]
        cases = {
            f"Muon on {name}": (to.Muon(adam_for=["^leaf0$"] * embeddings), shapes),
            f"Muon on the hidden matrices of {name} alone": (to.Muon(), hidden),
        }
        if name != "124M":  # Its first eigenvectors take minutes.
            cases[f"SOAP on {name}"] = to.SOAP(max_precondition_dim=4096), shapes
        for label, case in cases.items():
            state, step = peak(*case)
            yield (
                f"{label}: the state is {state:.2f} times the parameters, and a step adds at most "
                f"{step:.2f}.\n"
            )
    if torch.cuda.is_available():
        yield from gpu_tables(options)
