"""Run one step of a state in parts, each for some of its leaves."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from typedopt.adapters.torch import private
from typedopt.adapters.torch.driver import Driver, readable
from typedopt.adapters.torch.entries import assemble
from typedopt.arrays.torch import inference_mode
from typedopt.engine.analysis import Mode
from typedopt.engine.dispatch import Engine
from typedopt.graph.node import Scope
from typedopt.spec.grad import Grad

_OWN = ("/_count", "/_share")  # A leaf's own entries in the state's vectors.


class Part:
    """Some leaves, with the whole state's slots and a working copy of its clocks and scalars.

    Without reductions over the tree, every part computes the same new scalars from the old.

    Attributes:
        params: Those of the leaves that are parameters.
    """

    def __init__(self, driver: Driver, names: Sequence[str]) -> None:
        checked, whole = driver.checked, driver.assembled
        assert checked is not None
        assert whole is not None
        self.params = {name: driver.params[name] for name in names if name in driver.params}
        self._buffers = {name: driver.buffers[name] for name in names if name in driver.buffers}
        # Each optimizer of the stack needs a leaf, for its clock to run.
        others = {checked.routes[name]: name for name in driver.params}
        for name in names:
            others.pop(checked.routes[name], None)
        self._fixed = self.params | {
            name: private.local_part(driver.params[name]).detach().new_zeros(1)
            for name in others.values()
        }
        entries = {name: whole.entries[name] for name in names}
        with inference_mode(enabled=False), torch.no_grad():
            mine = assemble(checked, self._leaves(), entries, ours=entries)
        own: dict[torch.Tensor, torch.Tensor] = {}
        shared: dict[torch.Tensor, torch.Tensor] = {}
        for name, places in mine.places.items():
            for key, (slot, _) in places.items():
                if slot.scope is Scope.STEP and (name in entries or not key.endswith(_OWN)):
                    pairs = own if key.endswith(_OWN) else shared
                    pairs[mine.entries[name][key]] = whole.entries[name][key]
        self._reading = [*own, *shared], [*own.values(), *shared.values()]
        self._writing = [*own.values()], [*own]
        self._publishing = [*shared.values()], [*shared]
        self._state = mine.state
        self._engine = Engine(checked.stack.optimizer, driver.engine.build)
        self._engine.restack(checked.stack)

    def _leaves(self) -> dict[str, torch.Tensor]:
        return self._fixed | {name: buffer.tensor() for name, buffer in self._buffers.items()}

    def run(self, *, with_gradients: bool) -> None:
        """Step these leaves, leaving what all leaves share as it is."""
        leaves = self._leaves()
        grads = dict.fromkeys(leaves)
        if with_gradients:
            grads |= {name: readable(param.grad) for name, param in self.params.items()}
        private.copy_each(*self._reading)
        self._engine.run(Mode.INPLACE, Grad(grads), self._state, leaves, None)
        private.copy_each(*self._writing)

    def publish(self) -> None:
        """Give the whole state its new clocks and scalars, once every part has run."""
        private.copy_each(*self._publishing)
