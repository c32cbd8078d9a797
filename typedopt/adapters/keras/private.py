"""Every name that the adapter uses and that Keras, or torch under it, keeps private."""

# ruff: noqa: SLF001

from __future__ import annotations

import importlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from typedopt.arrays import Array
from typedopt.stubs import keras as base
from typedopt.stubs.keras import Variable, keras

_scopes = importlib.import_module("keras.src.backend.common.stateless_scope")

# Where `save_own_variables` writes: a group of an HDF5 file, with some of a dict's methods.
type Store = Any

# Unlike `value`, it looks at no scope. On JAX it is None while a trainer has the array.
tensor_in: Callable[[Variable], Array] = operator.attrgetter("_value")
# It grows with each write to a torch tensor.
version_of: Callable[[Array], int] = operator.attrgetter("_version")


def in_stateless_scope() -> bool:
    """Tell whether assignments to variables are being collected, and not carried out."""
    return bool(_scopes.in_stateless_scope())


def layout_of(variable: Variable) -> object:
    """Return how a variable is distributed. On some back ends it does not say."""
    return getattr(variable, "_layout", None)


def given_rate(optimizer: base.Optimizer) -> object:
    """Return the rate's variable, schedule or function. `learning_rate` is its value now."""
    return optimizer._learning_rate


def calls_of(optimizer: base.Optimizer) -> Variable:
    """Return the count of calls to `apply`, which `iterations` divides under accumulation."""
    return optimizer._iterations


def own_variables(optimizer: base.Optimizer) -> list[Variable]:
    """Return an optimizer's variables, without those of any optimizer inside it."""
    return optimizer._variables


def decay_exclusions(optimizer: base.Optimizer) -> tuple[object, re.Pattern[str] | None]:
    """Return what `exclude_from_weight_decay` made of its `var_list` and its `var_names`."""
    return (
        getattr(optimizer, "_exclude_from_weight_decay", None),
        getattr(optimizer, "_exclude_from_weight_decay_pattern", None),
    )


def child_store(store: Store, attribute: str) -> Store:
    """Turn from an object's store to that of one of its attributes."""
    return store.get(f"{store._h5_entry_path}/{attribute}")


class WholeStep(base.Optimizer):
    """An optimizer that steps all variables at once.

    Keras' public hook takes one variable, so it cannot serve a rule that reduces over all of them.
    """

    def _step(
        self,
        grads: Sequence[Array],
        variables: Sequence[Variable],
        rate: Array,
        assign: Callable[[Variable, Array], object],
    ) -> None:
        raise NotImplementedError

    def _position(self, variable: Variable) -> int:
        return self._get_variable_index(variable)

    def _forget(self, variable: Variable) -> None:
        self._untrack_variable(variable)

    def _backend_update_step(
        self, grads: Sequence[Array], trainable_variables: Sequence[Variable], learning_rate: Array
    ) -> None:
        if keras.backend.backend() == "tensorflow":
            # It adds up the replicas' gradients, and then calls the method below.
            super()._backend_update_step(grads, trainable_variables, learning_rate)
        else:
            self._step(grads, trainable_variables, learning_rate, self.assign)

    def _distributed_tf_update_step(
        self, distribution: Any, grads_and_vars: Sequence[tuple[Array, Array]], learning_rate: Array
    ) -> None:
        def first(value: Array) -> Array:  # By now every replica has the same.
            return distribution.experimental_local_results(value)[0]

        def assign(variable: Variable, value: Array) -> None:
            theirs = variable.value if isinstance(variable, Variable) else variable
            distribution.extended.update(theirs, self.assign, (value,), group=False)

        grads, variables = zip(*grads_and_vars, strict=True)
        self._step(list(map(first, grads)), variables, first(learning_rate), assign)
