"""Save and resume a run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar, cast, overload

from typedopt.api.optimizer import Concrete, Optimizer
from typedopt.checkpoint import container
from typedopt.checkpoint.arrays import layers_and_arrays, state_of_layers
from typedopt.checkpoint.config import from_config, to_config
from typedopt.checkpoint.container import FilePath
from typedopt.checkpoint.keys import layer_keys_for
from typedopt.checkpoint.parameters import join_params, split_params
from typedopt.checkpoint.progress import progress_of, refuse_reset, with_progress
from typedopt.errors import CheckpointError, HyperparameterError, TreeError
from typedopt.spec.hyper import Configured
from typedopt.spec.inventory import survey
from typedopt.spec.state import State

P = TypeVar("P")
S = TypeVar("S")
O = TypeVar("O", bound=Optimizer)

_STATE, _PARAMS = "state/", "params/"


def save(path: FilePath, optimizer: O, state: State[P, O], params: P) -> None:
    """Write a checkpoint. Whatever happens meanwhile, `path` holds the old one or the new one."""
    keys, slots = layers_and_arrays(_checked(optimizer), state, params)
    progress = progress_of(optimizer, keys)
    leaves, plain = split_params(params)
    try:
        config: object = to_config(optimizer)
    except HyperparameterError:  # It holds a plain function. `load` does not need the config.
        config = None
    arrays = {_PARAMS + name: leaf for name, leaf in leaves.items()}
    arrays |= {_STATE + key: slot for key, slot in slots.items()}
    container.write(path, {"optimizer": config, "progress": progress, "plain": plain}, arrays)


@overload
def load(path: FilePath, optimizer: Concrete[P, S], params: P) -> tuple[S, P]: ...
@overload
def load(path: FilePath, optimizer: O, params: P) -> tuple[State[P, O], P]: ...
def load(path: FilePath, optimizer: object, params: P) -> tuple[object, P]:
    """Return the state and the parameters of a checkpoint, in new arrays.

    Args:
        path: A file that `save` wrote.
        optimizer: The stack to go on with. Its hyperparameters may differ from those saved.
        params: Parameters like the saved ones. They give the containers, library, device and
            memory order of the result, and are not changed.
    """
    stack = cast("Optimizer", optimizer)
    keys = _layer_keys(stack, params)
    with container.read(path) as contents:
        try:
            refuse_reset(stack, keys, contents.header["progress"])
            loaded = join_params(contents.under(_PARAMS), contents.header["plain"], params)
            arrays, config = contents.under(_STATE), contents.header["optimizer"]
            return state_of_layers(stack, keys, arrays, survey(loaded), config), loaded
        except TreeError as error:
            raise CheckpointError(f"cannot load {path}: {error}") from None


def load_optimizer(path: FilePath, *, classes: Iterable[type[Configured]] = ()) -> Optimizer:
    """Return the optimizer that a checkpoint was saved with. `classes` is as for `from_config`."""
    with container.read(path) as contents:
        config = contents.header["optimizer"]
    if config is None:
        raise CheckpointError(
            f"the optimizer of {path} held something that a config cannot describe, such as a "
            "plain function; construct it in code and pass it to load"
        )
    return from_config(config, classes=classes)


def resume_schedules(path: FilePath, optimizer: O, params: object) -> O:
    """Return an optimizer whose `ReduceOnPlateau` schedules are as far as a checkpoint's.

    Their settings, and all else, stay as given. The arguments are those of `load`.
    """
    with container.read(path) as contents:
        return with_progress(optimizer, _layer_keys(optimizer, params), contents.header["progress"])


def _checked(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"got a {type(optimizer).__name__} where the optimizer belongs")
    return optimizer


def _layer_keys(optimizer: object, params: object) -> list[str]:
    return layer_keys_for(_checked(optimizer), survey(params))
