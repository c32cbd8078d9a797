"""Steps in which other parameters have a gradient each time, as with experts or dropped layers."""

import copy
import random
from unittest import mock

import pytest
import torch
from torch import nn

import typedopt as to
from typedopt.adapters.torch import TorchOptimizer
from typedopt.engine import dispatch, racks


def parameters(count=24, rows=3):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(rows, n % 4 + 1, dtype=torch.float64)) for n in range(count)]


def give(params, chosen):
    for number, param in enumerate(params):
        param.grad = param.detach().sin() if number in chosen else None


def some(step):
    return random.Random(step).sample(range(24), [1, 12, 0, 3][step % 4])


@pytest.mark.parametrize("looks", [False, True])
def test_one_plan_serves_from_the_first_step_on(looks):
    ours, theirs = parameters(), parameters()
    optimizer, peer = TorchOptimizer(ours, to.AdamW(lr=0.1)), torch.optim.AdamW(theirs, lr=0.1)
    with mock.patch.object(dispatch, "Analysis", wraps=dispatch.Analysis) as analysis:
        for step in range(12):
            for params, each in [(ours, optimizer), (theirs, peer)]:
                give(params, some(step))
                each.step()
            if looks or step == 5:
                assert optimizer.state_dict()["state"].keys() == peer.state_dict()["state"].keys()
    assert analysis.call_count <= 1
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("stack", [to.ScheduleFreeSGD(lr=0.1), to.ClipByGlobalNorm(to.AdamW())])
def test_a_parameter_that_rests_is_neither_taken_for_loaded_nor_counted_in_a_norm(stack):
    ours, theirs = parameters(rows=5000), parameters(rows=5000)
    optimizer, state = TorchOptimizer(ours, stack), stack.init(theirs)
    for step in range(9):
        for params in (ours, theirs):
            give(params, range(24) if step < 4 or step == 6 else some(step))
        optimizer.step()
        stack.update_inplace(to.Grad([param.grad for param in theirs]), state, theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-13)  # The leaves' orders differ.


def test_only_the_graphs_of_stepped_parameters_go_stale():
    params = parameters()
    optimizer = TorchOptimizer(params, to.AdamW(lr=0.1))
    give(params, range(24))
    optimizer.step()
    slot = optimizer.state[params[12]]["AdamW/m"]
    losses = [(params[3] ** 2).sum(), (params[12] ** 2).sum(), (params[0] * slot).sum()]
    give(params, [12])
    optimizer.step()
    losses[0].backward()
    for loss in losses[1:]:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_what_befell_a_resting_parameter_is_seen_with_its_next_gradient():
    params = parameters()
    optimizer = TorchOptimizer(params, to.AdamW(lr=0.1))
    give(params, range(24))
    optimizer.step()
    own, params[1].data = params[1].data, params[5].data
    for step in range(8):
        give(params, {*some(step)} - {1})
        optimizer.step()
    give(params, [1, 5, 9])
    before = copy.deepcopy(params)
    with pytest.raises(to.TreeError, match="'1' and parameter '5' share memory"):
        optimizer.step()
    params[1].data = own[:2]
    give(params, [1, 9])
    with pytest.raises(to.CheckpointError, match=r"parameter '1' .* shape \(3, 2\)"):
        optimizer.step()
    assert all(map(torch.equal, params[2:], before[2:]))


def test_a_second_optimizer_for_like_parameters_has_its_own_start_and_checks():
    for start in (1.0, 2.0):
        params = parameters(2)
        optimizer = TorchOptimizer(params, to.Adagrad(initial_accumulator=start))
        assert optimizer.state[params[0]]["Adagrad/accumulator"].tolist() == [[start]] * 3
    params[0].data = params[1].data.view(-1)[:3].view(3, 1)
    with pytest.raises(to.TreeError, match="share memory"):
        TorchOptimizer(params, to.Adagrad(initial_accumulator=2.0)).step()


def test_each_state_dict_has_the_parameters_that_have_had_a_gradient():
    params = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = TorchOptimizer(params, to.Adam())
    for number, counts in [(2, {2: 1}), (0, {0: 1, 2: 2}), (1, {0: 2, 1: 1, 2: 3})]:
        params[number].grad = torch.ones(2)
        optimizer.step()
        state = optimizer.state_dict()["state"]
        assert {key: entry["Adam/_count"] for key, entry in state.items()} == counts


def test_gradients_whose_layouts_keep_changing_step_as_torchs_do():
    chance, values = random.Random(0), torch.Generator().manual_seed(0)
    runs = [parameters(6), parameters(6)]
    optimizers = [TorchOptimizer(runs[0], to.Adam(lr=0.1)), torch.optim.Adam(runs[1], lr=0.1)]
    for _ in range(2 * racks.CROWD):
        for ours, theirs in zip(*runs, strict=True):
            dense = torch.randn(*ours.shape, 2, dtype=ours.dtype, generator=values)
            choices = [
                dense[..., 0],
                dense[..., 0].clone(),
                dense[:1, ..., 0].expand_as(ours),
                None,
            ]
            ours.grad = theirs.grad = chance.choice(choices)
        with mock.patch.object(dispatch, "Analysis", wraps=dispatch.Analysis) as analysis:
            for optimizer in optimizers:
                optimizer.step()
    assert not analysis.called
    torch.testing.assert_close(*runs)
