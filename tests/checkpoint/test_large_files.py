"""Arrays that are read straight into place, on threads that also check the file."""

import os
import tracemalloc

import numpy as np
import pytest
import torch
from stepping import assert_close, bits, train

import typedopt as to
from typedopt.checkpoint import container

OPTIMIZER = to.Adam()


def large(seed):
    rng = np.random.default_rng(seed)
    pairs = rng.standard_normal((2**17, 2)).view(complex)
    return {"wide": rng.standard_normal((1024, 1024)), "pairs": pairs, "small": rng.random(3)}


@pytest.fixture
def saved(tmp_path):
    run = train(OPTIMIZER, large(0), [large(1)])
    to.save(tmp_path / "run", OPTIMIZER, *run)
    return tmp_path / "run", run


def test_loading_takes_little_more_memory_than_the_file(saved):
    (path, run), like = saved, large(2)
    tracemalloc.start()
    try:
        loaded = to.load(path, OPTIMIZER, like)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bits(loaded) == bits(run)
    assert peak < 1.1 * path.stat().st_size


def test_the_template_gives_the_library_and_the_memory_order(saved):
    path, run = saved
    turned = large(2) | {"wide": np.asfortranarray(large(2)["wide"])}
    state, params = to.load(path, OPTIMIZER, turned)
    assert_close((state, params), run, 0)
    assert params["wide"].flags.f_contiguous
    assert state.m["wide"].flags.f_contiguous
    state, params = to.load(path, OPTIMIZER, {n: torch.tensor(e) for n, e in large(2).items()})
    assert torch.equal(state.v["pairs"], torch.tensor(run[0].v["pairs"]))
    assert torch.equal(params["wide"], torch.tensor(run[1]["wide"]))


def test_a_large_bfloat16_tensor(tmp_path):
    params = torch.randn(2**20, generator=torch.Generator().manual_seed(0)).bfloat16()
    to.save(tmp_path / "run", OPTIMIZER, OPTIMIZER.init(params), params)
    assert torch.equal(to.load(tmp_path / "run", OPTIMIZER, torch.empty_like(params))[1], params)


@pytest.mark.parametrize("key", ["params/wide", "state/Adam/v/small"])
def test_a_file_that_is_cut_while_it_is_read(saved, key):
    def read():
        with container.read(saved[0]) as contents:
            os.truncate(saved[0], 2**20)
            return contents[key]

    with pytest.raises(to.CheckpointError, match="became shorter"):
        read()


@pytest.mark.parametrize("old", [b"params/wide", b"progress", None])
def test_damage_is_named_whatever_else_it_would_cause(saved, old):
    data = bytearray(saved[0].read_bytes())
    data[data.index(old) + 7 if old else len(data) // 2] ^= 1
    saved[0].write_bytes(data)
    with pytest.raises(to.CheckpointError, match="checksum does not match"):
        to.load(saved[0], OPTIMIZER, large(2))
