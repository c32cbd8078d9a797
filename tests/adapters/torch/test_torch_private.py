"""Each undocumented name that the adapter uses is still in torch, and is used in one module."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

from typedopt.adapters.torch import private

FOLDER = Path(private.__file__).parent
OPTIMIZER = torch.optim.SGD([torch.zeros(1)])
SPARSE = torch.zeros(1).to_sparse()
DDP = "torch.nn.parallel.distributed"
# For each name, an object that has it, or a module whose source sets it on objects of its own.
OWNERS = {
    "_global_optimizer_pre_hooks": "torch.optim.optimizer",
    "_global_optimizer_post_hooks": "torch.optim.optimizer",
    "hooked": torch.optim.SGD.step,
    **{
        f"_optimizer_{what}_{when}_hooks": OPTIMIZER
        for what in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    },
    "_is_profiler_enabled": torch.autograd.profiler,
    "_version": SPARSE,
    "_indices": SPARSE,
    "_values": SPARSE,
    "_buffers": nn.Module(),
    "_non_persistent_buffers_set": nn.Module(),
    "_local_tensor": "torch.distributed.tensor._api",
    "_is_flat_param": "torch.distributed.fsdp._flat_param",
    "_fsdp_flattened": "torch.distributed.fsdp._common_utils",
    "_module_state_mapping": "torch.distributed._composable_state",
    "reducer": DDP,
    "require_forward_param_sync": DDP,
    "_comm_hooks": DDP,
    "_join_config": DDP,
    "_clip_grads_with_norm_": torch.nn.utils.clip_grad,
    "_scale": "torch.amp.grad_scaler",
    "_execution_engine": torch.autograd.Variable,
    "queue_callback": torch.autograd.Variable._execution_engine,
    "_C": torch,
    "_current_graph_task_id": torch._C,
    "_data_address": torch._C,
    "_foreach_copy_": torch,
    "BackwardCFunction": torch.autograd.function,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OWNERS)
def test_torch_still_has(name):
    owner = OWNERS[name]
    if isinstance(owner, str):
        assert name in inspect.getsource(importlib.import_module(owner))
    else:
        assert hasattr(owner, name)


def private_names(path):
    """Yield the attributes with one underscore that a file reads off others, or spells out."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        names = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "sys"):
            names = [node.attr]
        elif isinstance(node, ast.Call) and "attr" in ast.unparse(node.func).rpartition(".")[2]:
            names = [each.value for each in node.args if isinstance(each, ast.Constant)]
        yield from (n for n in names if type(n) is str and n[:1] == "_" and n[:2] != "__")


def test_every_private_name_is_in_the_one_module_and_is_looked_up():
    assert set(private_names(Path(private.__file__))) <= OWNERS.keys()
    others = [path for path in FOLDER.glob("*.py") if path.name != "private.py"]
    assert {name for path in others for name in private_names(path)} <= {"_replace", "_driver"}
