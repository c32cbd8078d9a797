"""What each of two processes does for test_torch_distributed.py. It saves every result."""

import functools

import gloo
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch_runs import batch, by_kind, through_a_file, train

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer, backward

ELEMENTWISE = to.Lookahead(to.Accumulate(to.AdamW(lr=0.05), 2), sync_period=2)
GLOBAL = to.MovingAverage(
    to.SkipNonFinite(to.ClipByGlobalNorm(to.NIGT(lr=1, gamma=0.1), 0.1)), average_decay=0.5
)
PER_LEAF = to.MovingAverage(to.ClipByNorm(to.LAMB(lr=0.05), 0.1))
STACKS = {"elementwise": ELEMENTWISE, "global": GLOBAL, "prodigy": to.Prodigy(d0=1e-2)}
BEFORE, AFTER = range(5), range(5, 10)


def network():
    """Seven rows split unevenly, and one row leaves a shard empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()


def share_of_loss(model, number):
    inputs = batch(number)
    if dist.is_initialized():
        inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    return (model(inputs) - inputs[:, :1].sin()).square().mean()


def fit(model, optimizer, steps):
    return train(model, optimizer, steps, loss=share_of_loss)


def start(model, stack):
    return model, TorchOptimizer(by_kind(model, weight_decay=0.05), stack)


def whole(model):
    params = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [param.detach().clone() for param in params]


def poisoned(model, optimizer):
    """Make one element of one shard infinite in the third step."""

    def poison(*_):
        grad = model[0].weight.grad
        if next(calls) == 2 and (not dist.is_initialized() or dist.get_rank() == 1):
            (grad.to_local() if isinstance(grad, DTensor) else grad)[-1, 0] = torch.inf

    calls = iter(range(99))
    optimizer.register_step_pre_hook(poison)
    return whole(fit(model, optimizer, BEFORE)), optimizer.stack_state.step


def evaluated(model, optimizer):
    fit(model, optimizer, BEFORE)
    with torch.no_grad():
        model(batch(0))
        with optimizer.eval_params():
            outputs = model(batch(0))
    return outputs, whole(fit(model, optimizer, AFTER))


def save(model, optimizer, folder, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save(dict(zip(["model", "optimizer"], states, strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder, **options):
    options = StateDictOptions(**options)
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )
    return model, optimizer


def sharded(shape=(2,)):
    model = network()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def zero(stack):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: PLC0415 - It warns.

    model = nn.parallel.DistributedDataParallel(network())
    groups = [group | {"params": [p for _, p in group["params"]]} for group in by_kind(model)]
    groups[1]["weight_decay"] = 0.05
    local = functools.partial(TorchOptimizer, optimizer=stack)
    return model, ZeroRedundancyOptimizer(groups, local)


def zero_resumed():
    model, optimizer = zero(ELEMENTWISE)
    fit(model, optimizer, BEFORE)
    for rank in range(2):
        optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = through_a_file(optimizer.state_dict())
    resumed = zero(ELEMENTWISE)
    resumed[0].load_state_dict(model.state_dict())
    resumed[1].load_state_dict(saved)
    return whole(fit(*resumed, AFTER))


def unsynced():
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = TorchOptimizer(model.parameters(), ELEMENTWISE)
    fit(model, optimizer, [0, 1])
    with model.no_sync():
        fit(model, optimizer, [2])


def saved_while_evaluating(folder):
    def begin():
        model = sharded()
        return model, TorchOptimizer(model, GLOBAL, groups=by_kind(model, weight_decay=0.05))

    run = begin()
    fit(*run, BEFORE)
    with run[1].eval_params():
        save(*run, folder / "evaluating")
    return whole(fit(*load(*begin(), folder / "evaluating"), AFTER))


def in_backward(model):
    backward.SMALL = 7
    run = start(model, PER_LEAF)
    with run[1].step_in_backward():
        share_of_loss(model, 0).backward()
        assert all(param.grad is None for param in model.parameters())
        run[1].step()
        return whole(fit(*run, range(1, 10)))


def flattened(stack, **options):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), **options)
    fit(model, TorchOptimizer(model.named_parameters(), stack), BEFORE)
    with FullyShardedDataParallel.summon_full_params(model):
        return whole(model)


def reshard(folder, **options):
    run = start(sharded(), GLOBAL)
    fit(*run, BEFORE)
    save(*run, folder / f"two{len(options)}", **options)
    resumed = load(*start(sharded(), GLOBAL), folder / f"one{len(options)}", **options)
    return whole(fit(*resumed, AFTER))


def in_8_bits(shard=lambda model: model):
    """Its first matrix has whole blocks in each row, so the ranks' blocks are one process's."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 64), nn.Linear(64, 5), nn.Linear(5, 3)]
    routes = to.MultiOptimizer(
        {r"1\.weight": to.Quantized(to.AdamW(lr=0.05), min_size=0)}, to.Adam()
    )
    return start(shard(nn.Sequential(*layers).double()), routes)


def moments(model, optimizer):
    slots = [
        v
        for k, v in optimizer.state[model[1].weight].items()
        if "uint8" in str(getattr(v, "dtype", ""))
    ]
    return [each.full_tensor() if isinstance(each, DTensor) else each.clone() for each in slots]


def reshard_8_bits(folder):
    run = in_8_bits(fully_shard)
    fit(*run, BEFORE)
    save(*run, folder / "two in 8 bits")
    saved, resumed = moments(*run), load(*in_8_bits(fully_shard), folder / "two in 8 bits")
    torch.testing.assert_close(whole(fit(*resumed, AFTER)), whole(fit(*run, AFTER)), rtol=0, atol=0)
    return saved, moments(*load(*in_8_bits(fully_shard), folder / "one in 8 bits"))


def any_cut_in_8_bits():
    """Rows, aligned columns, columns that cut a block, and a vector."""
    cuts = [((5, 32), 0), ((3, 128), 1), ((3, 96), 1), ((70,), 0)]
    params = [spread(torch.ones(shape), Shard(axis)) for shape, axis in cuts]
    stack = to.Quantized(to.SGD(lr=1, momentum=0.5), min_size=0)
    state = stack.init(params)
    for _ in range(2):
        state, params = stack.update(to.Grad([p * 0 + 2 for p in params]), state, params)
    kinds = [each is not None for each in state.inner.momentum.scales]
    found = [*params, *to.dequantized(state.inner.momentum)]
    return kinds, [each.full_tensor().unique().tolist() for each in found]


def from_full_state(folder):
    weights, state = torch.load(folder / "full.pt")
    model, optimizer = start(sharded(), GLOBAL)
    for name, param in model.named_parameters():
        param.detach().copy_(distribute_tensor(weights[name], param.device_mesh, param.placements))
    optimizer.load_state_dict(state)
    return whole(fit(model, optimizer, AFTER))


def spread(values, *placements):
    return distribute_tensor(values, init_device_mesh("cpu", (2,)), placements)


def core(stack, place=lambda values, _: values):
    """Pure steps on a bfloat16 matrix sharded by columns, a replicated one, and a plain vector."""
    torch.manual_seed(0)
    tree = {
        "columns": place(torch.randn(4, 5).bfloat16(), Shard(1)),
        "copies": place(torch.randn(3, 3), Replicate()),
        "plain": torch.randn(5),
    }
    state, params = stack.init(tree), tree
    for _ in range(2):
        state, params = stack.update(to.Grad(tree), state, params)
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in params.items()}


def with_gradient(grad, stack=GLOBAL):
    param = spread(torch.ones(2, 2), Shard(0))
    state = stack.init(param)
    stack.update_inplace(to.Grad(spread(torch.ones(2, 2), Shard(0))), state, param)
    stack.update_inplace(to.Grad(grad), state, param)


def stale_graph():
    param = nn.Parameter(spread(torch.ones(2), Shard(0)))
    loss, param.grad = (param * param).sum(), torch.ones_like(param)
    TorchOptimizer([param], to.SGD()).step()
    loss.backward()


def largest():
    found = []
    for values in ([1.0, 3], [torch.nan, 1], [1, torch.nan]):
        tensor = spread(torch.tensor(values).double(), Shard(0))
        vector = tensor.to_local().numpy()
        to.arrays.describe(tensor).spread.shard.reduce(vector, maximum=True)
        found.append(vector.item())
    return found


def jobs(folder):
    def run(model, stack):
        return whole(fit(*start(model, stack), range(10)))

    def partial():
        mesh = init_device_mesh("cpu", (2,))
        with_gradient(DTensor.from_local(torch.ones(2, 2), mesh, [Partial()]))

    return {
        "ddp": lambda: run(nn.parallel.DistributedDataParallel(network()), GLOBAL),
        "zero": zero_resumed,
        "zero clipping": lambda: zero(GLOBAL),
        "zero evaluation": lambda: zero(to.SWA(ELEMENTWISE))[1].optim.eval(),
        "no_sync": unsynced,
        "zero patterns": lambda: zero(to.AdamW(exclude_from_weight_decay=["bias"])),
        **{name: lambda stack=stack: run(sharded(), stack) for name, stack in STACKS.items()},
        "hybrid": lambda: run(sharded((1, 2)), GLOBAL),
        "copies": lambda: run(sharded((2, 1)), GLOBAL),
        "poisoned": lambda: poisoned(*start(sharded(), GLOBAL)),
        "evaluated": lambda: evaluated(*start(sharded(), GLOBAL)),
        "reshard0": lambda: reshard(folder),
        "reshard1": lambda: reshard(folder, flatten_optimizer_state_dict=True),
        "evaluating": lambda: saved_while_evaluating(folder),
        "in backward": lambda: in_backward(sharded()),
        "ddp in backward": lambda: in_backward(nn.parallel.DistributedDataParallel(network())),
        "fsdp1 axes": lambda: flattened(
            to.AdamW(exclude_from_weight_decay=[to.FEWER_THAN_TWO_AXES]), use_orig_params=True
        ),
        "8 bits": lambda: reshard_8_bits(folder),
        "8 bits, cut": any_cut_in_8_bits,
        "full state": lambda: from_full_state(folder),
        "fsdp1": lambda: flattened(ELEMENTWISE, use_orig_params=True),
        "fsdp1 8 bits": lambda: flattened(to.Quantized(to.Adam()), use_orig_params=True),
        "fsdp1 norms": lambda: flattened(to.LAMB(), use_orig_params=True),
        "fsdp1 shapes": lambda: flattened(to.Muon(), use_orig_params=True),
        "fsdp1 names": lambda: flattened(to.AdamW(exclude_from_weight_decay=["bias"])),
        "core": lambda: core(CORE, spread),
        "partial": partial,
        "other placement": lambda: with_gradient(spread(torch.ones(2, 2), Shard(1))),
        "plain gradient": lambda: with_gradient(torch.ones(2, 2)),
        "stale graph": stale_graph,
        "largest": largest,
    }


CORE = to.ClipByGlobalNorm(to.MultiOptimizer({"copies": to.Muon(lr=0.1)}, to.LAMB(lr=0.1)))


if __name__ == "__main__":
    gloo.serve(jobs)
