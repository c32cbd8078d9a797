"""Steps of the stacks that need more than the gradients: a closure, a loss or other inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from typedopt import trees
from typedopt.adapters.torch import private, sharding, subclasses
from typedopt.adapters.torch.driver import Driver, readable
from typedopt.adapters.torch.routes import Group
from typedopt.api.objective import as_float
from typedopt.api.optimizer import Optimizer
from typedopt.api.searching import LOSS, Probes, Searcher, evaluates, update_with
from typedopt.arrays.torch import inference_mode, shared_tensor
from typedopt.backends import interrupts
from typedopt.errors import HyperparameterError, TreeError
from typedopt.spec.grad import Grad
from typedopt.spec.inputs import check
from typedopt.spec.layers import layers

T = TypeVar("T")
Tree = dict[str, torch.Tensor]


def step(
    driver: Driver,
    groups: Sequence[Group],
    closure: Callable[[], T] | None,
    weight: float | None,
    inputs: dict[str, object],
) -> T | None:
    """Take a step, and return what the closure returned at first."""
    routes = driver.routes
    if closure is None and routes.evaluates:
        layer = next(filter(evaluates, layers(routes.optimizer)))
        raise TypeError(
            f"{type(layer).__name__} evaluates the model itself, so call step(closure), with a "
            "function that clears the gradients, runs forward and backward, and returns the loss"
        )
    evaluate = torch.enable_grad()(closure or (lambda: None))
    first = loss = evaluate()
    if routes.evaluates:
        driver.refresh(groups)  # The model may have moved.
        driver.prepare(groups)
    if routes.evaluates and driver.params:
        stack = _current_stack(driver)
        if isinstance(stack, Searcher):
            _search(
                driver,
                stack,
                evaluate,
                loss,
                inputs | ({} if weight is None else {"weight": weight}),
            )
            return first
        loss = _probe(driver, stack, evaluate)
    if LOSS in routes.inputs:
        inputs = {LOSS: loss} | inputs
    check(routes.inputs, inputs)

    def for_leaves(leaves: Mapping[str, torch.Tensor]) -> dict[str, object]:
        return {name: _input(driver, name, value, leaves) for name, value in inputs.items()}

    driver.step(groups, weight, for_leaves if inputs else None)
    return first


def _input(driver: Driver, name: str, value: Any, leaves: Mapping[str, torch.Tensor]) -> object:
    """Return an input as the core takes it."""
    if value is None or not driver.routes.inputs[name].tree:
        return _mean_loss(driver, value) if name == LOSS and value is not None else value
    assert driver.checked is not None
    params, given = driver.checked.params, value.tree if isinstance(value, Grad) else value
    if isinstance(given, Sequence) and len(given) == len(params):
        given = dict(zip(params, given, strict=True))
    if not isinstance(given, Mapping | None):
        raise TreeError(
            f"{name!r} must map parameters or their names to tensors, or list one for each of "
            f"the {len(params)} parameters"
        )
    names: dict[object, str] = {key: each for each, p in params.items() for key in (each, p)}
    tree = dict.fromkeys(leaves)
    for key, tensor in (given or {}).items():
        if key not in names:
            subject = repr(key) if isinstance(key, str) else "a key"
            raise TreeError(f"{name!r} has {subject} that is none of the optimizer's parameters")
        if names[key] in tree:
            tree[names[key]] = readable(tensor)
    return Grad(tree)


def _mean_loss(driver: Driver, loss: object) -> float:
    """Average a loss over the processes that average their gradients, so that they step alike."""
    params, value = list(driver.params.values()), as_float(loss)
    if driver.loss_groups is None:
        spread = (cast("Any", p).device_mesh for p in params if private.local_part(p) is not p)
        parallel, mesh = private.data_parallel_around(params), next(spread, None)
        driver.loss_groups = [parallel.process_group] if parallel else []
        driver.loss_groups += mesh.get_all_groups() if mesh else []
    for group in driver.loss_groups:
        total = torch.tensor(value, dtype=torch.float64, device=params[0].device)
        torch.distributed.all_reduce(total, group=group)
        value = total.item() / group.size()
    return value


def _current_stack(driver: Driver) -> Optimizer:
    """Return the stack, with the groups' present values in the layers that call the closure."""
    assert driver.checked is not None
    stack = driver.checked.stack
    every = list(layers(stack.optimizer))
    own = {i: each for i, each in stack.settings.items() if evaluates(every[each.layer])}
    for index, (_, field, _) in own.items():
        if index in stack.varying or (field.name == "lr" and stack.scale_entries):
            raise HyperparameterError(f"the groups differ in {field.label}; give them one value")
    new = {i: stack.values.item(i) for i, each in own.items() if type(each.value) is float}
    if all(value == own[index].value for index, value in new.items()):
        return cast("Optimizer", stack.optimizer)
    current = cast("Optimizer", stack.substituted(lambda i, each: new.get(i, each.value)))
    return (
        driver.probes.optimizer if driver.probes and driver.probes.optimizer == current else current
    )


def _gradients(driver: Driver, leaves: Tree) -> Grad[Any]:
    return Grad(dict.fromkeys(leaves) | {n: readable(p.grad) for n, p in driver.params.items()})


def _evaluate_anew(driver: Driver, closure: Callable[[], T]) -> T:
    for param in driver.params.values():
        param.grad = None
    sharding.drop_gathered_copies()
    return closure()


def _copy(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    with inference_mode(), torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


@contextlib.contextmanager
def _borrowed(driver: Driver, tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield copies of some tensors. Afterwards each holds what is then in its place in the list."""
    with inference_mode(), torch.no_grad():
        kept = list(map(torch.clone, tensors))
    try:
        yield kept
    finally:
        with interrupts.deferred():
            _copy(tensors, kept)
            if driver.weights.sentry:  # That was no load.
                driver.weights.sentry.accept()
        sharding.drop_gathered_copies()


def _probe(driver: Driver, stack: Optimizer, closure: Callable[[], T]) -> T:
    """Return the loss at the stack's own point, and leave its gradients but not its statistics."""
    if driver.probes is None or driver.probes.optimizer is not stack:
        driver.probes = Probes(stack)
    leaves, probes = driver.leaves(), driver.probes
    buffers = [x for each in driver.model.buffers.values() if (x := each.tensor()) is not None]
    with _borrowed(driver, [*driver.params.values(), *buffers]):
        assert driver.state is not None
        probes.move_inplace(_gradients(driver, leaves), driver.state, leaves)
        for name, param in driver.params.items():
            if leaves[name] is not param:
                subclasses.write([(param, leaves[name])])
        return _evaluate_anew(driver, closure)


def _search(
    driver: Driver,
    stack: Searcher,
    closure: Callable[[], object],
    loss: object,
    inputs: dict[str, object],
) -> None:
    if loss is None:
        raise TypeError(f"{type(stack).__name__} needs the loss; return it from the closure")
    params, state = driver.params, driver.state
    assert state is not None
    known = [(_mean_loss(driver, loss), _gradients(driver, params))]

    def value_and_grad(point: Tree) -> tuple[float, Grad[Tree]]:
        if known:  # A search begins where the closure has just been.
            return known.pop()
        _copy(params.values(), point.values())
        return _mean_loss(driver, _evaluate_anew(driver, closure)), _gradients(driver, params)

    with _borrowed(driver, list(params.values())) as final:
        new_state, point, _ = update_with(stack, value_and_grad, state, params, **inputs)
        old, new = (filter(_is_array, trees.flatten(x, "state").leaves) for x in (state, new_state))
        with interrupts.deferred():
            _copy(map(shared_tensor, old), map(shared_tensor, new))
            final[:] = point.values()


def _is_array(leaf: object) -> bool:
    return leaf is not None
