"""What each process does for test_torch_shared_matrices.py. It saves every result."""

import functools
from unittest import mock

import attrs
import gloo
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import typedopt as to
from typedopt import ops, rules
from typedopt.adapters.torch import TorchOptimizer
from typedopt.backends import families
from typedopt.engine import portions


@attrs.frozen(eq=False)
class GramState(rules.State):
    gram: object


def preconditioned(algebra, grad, gram, t):
    gram = gram + algebra.transpose(grad) @ grad / t
    return gram, grad @ gram


def batch_of(shape):
    return len(shape) - 2


@attrs.frozen
class Gram(to.Optimizer):
    """A user's rule, whose function knows nothing of processes."""

    def init(self, params):
        def square(shape):
            return (*shape[:-2], shape[-1], shape[-1]) if len(shape) > 1 else None

        return GramState(rules.shaped_like(params, square, batch_of))

    def rule(self, grad, state, param, step):
        if state.gram is None:
            return state, param - grad
        options = {"otherwise": (state.gram, 0), "batch_axes": step.by_shape(batch_of)}
        gram, move = ops.on_arrays(preconditioned, grad, state.gram, step.t, **options)
        return GramState(gram), param - move


RULES = {
    "Muon": to.Muon(lr=0.05),
    "SOAP": to.SOAP(lr=0.05, precondition_frequency=2),
    "Adafactor": to.Adafactor(),
    "Gram": Gram(),
}
STACKS = {
    kind: to.MovingAverage(to.ClipByGlobalNorm(rule, 0.1), average_decay=0.5)
    for kind, rule in RULES.items()
}
ON_EXPERTS = RULES | {"NorMuon": to.Muon(lr=0.05, neuron_beta=0.9), "AdamMini": to.AdamMini(lr=0.1)}
BEFORE, AFTER = range(3), range(3, 6)


class Branches(nn.ModuleList):
    """Its gradients have full rank, so that SOAP's bases do not depend on rounding."""

    def forward(self, x):
        return sum((layer(x[:, : layer.in_features]).sin() - 1).square().mean() for layer in self)


def network():
    """Five rows split unevenly, and two leave the third shard empty."""
    torch.manual_seed(0)
    shapes = [(2, 2), (4, 5), *[(5, 5)] * 6]
    return Branches(nn.Linear(*shape) for shape in shapes).double()


def sharded():
    return fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def fit(model, optimizer, steps):
    for number in steps:
        inputs = torch.randn(12, 5, generator=torch.Generator().manual_seed(number)).double()
        if dist.is_initialized():
            inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        model(inputs).backward()
        optimizer.step()
    with optimizer.eval_params():
        return [full(param) for param in model.parameters()]


def start(model, kind):
    return model, TorchOptimizer(model, STACKS[kind])


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return model, optimizer


def begin(kind, folder):
    run = start(sharded(), kind)
    fit(*run, BEFORE)
    save(*run, folder / kind)
    return fit(*run, AFTER)


def counted(work):
    """Also count the leaves on which this process calls functions, its exchanges and its sums."""
    call = families.Call
    with (
        mock.patch.object(call, "make", autospec=True, side_effect=call.make) as make,
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as add_up,
    ):
        result = work()
    calls = sum(len(each.args[2]) for each in make.call_args_list)
    return result, {"calls": calls, "exchanges": exchange.call_count, "sums": add_up.call_count}


def core(stack, placed, mesh=None):
    """Take two pure steps. `placed` has each leaf's shape and placements; one lacks a gradient."""

    def draw(seed):
        torch.manual_seed(seed)
        tree = {name: torch.randn(shape).double() for name, (shape, *_) in placed.items()}
        if mesh is None:
            return tree
        return {n: distribute_tensor(x, mesh, placed[n][1:]) for n, x in tree.items()}

    params = draw(0)
    state = stack.init(params)
    for grads in (draw(1), draw(2) | {"idle": None} if "idle" in placed else draw(2)):
        state, params = stack.update(to.Grad(grads), state, params)
    return {name: full(leaf) for name, leaf in params.items()}


MIXED = {
    "rows": ((7, 4), Shard(0)),
    "columns": ((4, 4), Shard(1)),
    "copies": ((3, 5), Replicate()),
    "idle": ((7, 4), Shard(0)),
}
ROWS = {"rows": ((7, 4), Shard(0))}
GRID = {
    "hybrid": ((5, 4), Replicate(), Shard(0)),
    "both": ((5, 3), Shard(0), Shard(1)),
    "twice": ((7, 3), Shard(0), Shard(0)),
    "strided": ((8, 3), _StridedShard(0, split_factor=2), Shard(0)),
    "qkv": ((6, 4), Shard(0), Replicate()),
}
FUSED = to.Muon(lr=0.1, split={"qkv": 3})
IN_PORTIONS = to.SkipNonFinite(to.ClipByGlobalNorm(to.Muon(lr=0.1)))


def in_portions(mesh):
    portions._SMALLEST = 1
    return core(IN_PORTIONS, MIXED, mesh)


def experts(kind, mesh=None):
    """Two stacks of experts, of which the second leaves a third rank none."""
    model, stacks = nn.Module(), drawn_experts(0, mesh)
    model.experts = nn.ParameterDict(zip(["down", "up"], stacks, strict=True))
    return model, TorchOptimizer(model, ON_EXPERTS[kind])


def drawn_experts(seed, mesh):
    torch.manual_seed(seed)
    stacks = [torch.randn(shape).double() for shape in [(5, 4, 3), (2, 3, 4)]]
    return (
        [distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in stacks]
        if mesh
        else stacks
    )


def fit_experts(model, optimizer, steps, mesh=None):
    for number in steps:
        model.experts.down.grad, model.experts.up.grad = drawn_experts(1 + number, mesh)
        optimizer.step()
    return [full(param) for param in model.parameters()]


def relay(kind, folder, size, mesh=None):
    """Go on from the checkpoint of one process fewer. A single one saves every slot whole."""
    run = experts(kind, mesh)
    if size > 1:
        load(*run, folder / f"experts {kind} {size - 1}")
    result = counted(lambda: fit_experts(*run, range(2 * size - 2, 2 * size), mesh))
    save(*run, folder / f"experts {kind} {size}")
    return result


def joined():
    """One process runs out of batches, and no longer steps."""
    model, optimizer = start(nn.parallel.DistributedDataParallel(network()), "Muon")
    with model.join():
        fit(model, optimizer, range(1 + dist.get_rank()))
    return optimizer.stack_state.step


def jobs(folder):
    size = dist.get_world_size()
    if size == 4:
        return {"grid": lambda: core(FUSED, GRID, init_device_mesh("cpu", (2, 2)))}

    def ddp(kind):
        return fit(*start(nn.parallel.DistributedDataParallel(network()), kind), range(6))

    def continued(kind):
        if size == 2:
            return begin(kind, folder)
        return fit(*load(*start(sharded(), kind), folder / kind), AFTER)

    mesh = init_device_mesh("cpu", (size,))
    return {
        **{kind: lambda kind=kind: counted(lambda: continued(kind)) for kind in STACKS},
        **{f"ddp {kind}": lambda kind=kind: counted(lambda: ddp(kind)) for kind in STACKS},
        "users": lambda: core(Gram(), MIXED, mesh),
        **{f"experts {k}": functools.partial(relay, k, folder, size, mesh) for k in ON_EXPERTS},
        "rows": lambda: counted(lambda: core(ON_EXPERTS["AdamMini"], ROWS, mesh)),
        "joined": joined,
        "portions": lambda: counted(lambda: in_portions(mesh)),
    }


if __name__ == "__main__":
    gloo.serve(jobs)
