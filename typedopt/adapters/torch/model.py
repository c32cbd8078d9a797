"""What a module tells an optimizer beyond its parameters: names, buffers and loads."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from typedopt.adapters.torch import private
from typedopt.adapters.torch.roles import roles_of
from typedopt.spec.roles import Role

# What torch's wrappers of a model add to its parameters' names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_\w+_wrapped_module\.")


def bare(name: str) -> str:
    """Return a name as the model would give it without DDP, compiling or checkpointing."""
    return _WRAPPERS.sub("", name)


class Buffer(NamedTuple):
    """Where a buffer is. Converting a module puts another tensor there.

    Attributes:
        holder: Its module's dict of buffers. A scripted module's has no `get`.
        key: Its key in that.
        owner: The nearest parameter that is trained.
    """

    holder: dict[str, torch.Tensor | None]
    key: str
    owner: torch.Tensor

    def tensor(self) -> Any:
        """Return what is there now, which may be None."""
        return self.holder[self.key] if self.key in self.holder else None


class Hook:
    """Calls a method while its object lives. In a copy of the model it does nothing."""

    def __init__(self, method: Callable[[Any], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, subject: object, *_: object) -> None:
        """Pass on the module or the parameter."""
        if method := self._method():
            method(subject)

    def __reduce__(self) -> tuple[object, ...]:
        # It takes any arguments, and a pickled model then loads without this library.
        return getattr, (contextlib.nullcontext(), "__exit__")


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class Model:
    """An optimizer's module, if it was given one. It is held weakly, as it may hold the optimizer.

    Attributes:
        buffers: Those that describe the optimizer's parameters, by their bare names.
        copied_roles: In a copy of an optimizer, which has no module, the roles that it told.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)
        self.buffers: dict[str, Buffer] = {}
        self.copied_roles: dict[torch.Tensor, Role] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    @property
    def module(self) -> nn.Module | None:
        """The module, while it lives."""
        return None if self._module is None else self._module()

    def roles(self) -> dict[torch.Tensor, Role]:
        """Return what the kinds of layer tell about their parameters."""
        return self.copied_roles if (module := self.module) is None else roles_of(module)

    def named(self, items: list[Any]) -> list[Any]:
        """Give names to those items of a group that are bare parameters."""
        if (module := self.module) is None or all(type(item) is tuple for item in items):
            return items
        names = {id(param): name for name, param in module.named_parameters()}
        for item in items:
            if isinstance(item, torch.Tensor) and id(item) not in names:
                raise ValueError(
                    f"a group has a parameter of shape {tuple(item.shape)} that is not the "
                    "module's; give it a name, as in {'params': [('scale', scale)]}"
                )
        return [(names[id(item)], item) if id(item) in names else item for item in items]

    def find_buffers(self, params: Collection[torch.Tensor]) -> None:
        """Take the buffers whose nearest trainable parameters include one of these.

        Another optimizer may have the rest of the module.
        """
        if (module := self.module) is None:
            return
        modules = dict(module.named_modules())
        for path, each in modules.items():
            holder, keys = private.saved_buffers(each)
            owner = _owner(modules, path, params) if keys else None
            for key in keys:
                if owner is not None:
                    name = bare(f"{path}.{key}" if path else key)
                    self.buffers.setdefault(name, Buffer(holder, key, owner))

    def watch(
        self, before: Callable[[nn.Module], None], after: Callable[[nn.Module], None]
    ) -> bool:
        """Have two methods called around loads, and tell whether they will be.

        The first gets each module that is about to be loaded, and the second the whole.
        """
        module = self.module
        if module is None or self._handles:
            return module is not None
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            return False  # Those refuse hooks.
        for path, each in module.named_modules():
            is_whole = not path or not bare(f"{path}.")
            if is_whole or next(each.parameters(recurse=False), None) is not None:
                self._handles.append(_untyped(each).register_load_state_dict_pre_hook(Hook(before)))
            if is_whole:
                self._handles.append(_untyped(each).register_load_state_dict_post_hook(Hook(after)))
        return True


def _untyped(module: nn.Module) -> Any:
    return module


def _owner(
    modules: dict[str, nn.Module], path: str, params: Collection[torch.Tensor]
) -> torch.Tensor | None:
    while True:
        trainable: Iterable[torch.Tensor] = [
            param for param in modules[path].parameters() if param.requires_grad
        ]
        if trainable or not path:
            return next((param for param in trainable if param in params), None)
        path = path.rpartition(".")[0]
