"""What the keys of a parameter group stand for, along each way through a stack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_origin

from typedopt.api.optimizer import Optimizer
from typedopt.api.searching import evaluates
from typedopt.errors import HyperparameterError
from typedopt.spec.hyper import fields_of
from typedopt.spec.layers import HasDecay, Layer, holds_layers, inner_optimizers, layers
from typedopt.spec.patterns import name_patterns
from typedopt.spec.stack import Setting, Stack

type Group = dict[str, Any]

SCALE, USE_MUON = "lr_scale", "use_muon"
# Keys that change a step in torch.optim or its like. Any other is the user's or a scheduler's.
_MEANINGFUL = frozenset(
    {"lr", "weight_decay", "momentum", "betas", "eps", "dampening", "nesterov", "amsgrad"}
    | {"alpha", "centered", "etas", "step_sizes", "lr_decay", "momentum_decay"}
    | {"maximize", "differentiable", "decoupled_weight_decay", "initial_accumulator_value"}
    | {SCALE, USE_MUON}
)


class Route:
    """The layers from the outside of a stack to one innermost optimizer.

    Attributes:
        numbers: Their numbers in the stack.
        frozen: Whether the innermost one holds its leaves as they are.
        averages: Whether a wrapper keeps a point of its own, which follows every leaf.
        tunable: The indices of the settings behind each key that a group may set.
        values: The stack's own value for each key, tunable or not.
        defaults: The keys that every group starts with.
        rate: The `lr`, if it is a schedule.
    """

    def __init__(self, stack: Stack[Layer], path: Mapping[int, Layer]) -> None:
        self.numbers = tuple(path)
        innermost = path[self.numbers[-1]]
        self.frozen = innermost.route("") is None
        wrappers = list(path.values())[:-1]
        self.averages = not self.frozen and any(layer.has_own_point for layer in wrappers)
        self._label = " > ".join(type(layer).__name__ for layer in path.values())
        owners = {
            field.name: number
            for number, layer in path.items()
            for field in fields_of(type(layer))
            if not holds_layers(getattr(layer, field.name))
            and (field.name != "eps" or layer is innermost)
        }
        decays = {n: layer.weight_decay for n, layer in path.items() if isinstance(layer, HasDecay)}
        active = [number for number, decay in decays.items() if decay]
        if decays:
            owners["weight_decay"] = [*active, *decays][0]
        self.values = {name: getattr(path[number], name) for name, number in owners.items()}
        mine = {i: s for i, s in stack.settings.items() if owners.get(s.field.name) == s.layer}
        self.tunable = {s.field.name: (i,) for i, s in mine.items() if _is_tunable(s)}
        if len(active) > 1:  # One number cannot stand for both.
            self.values["weight_decay"] = None
            self.tunable.pop("weight_decay", None)
        self.tunable |= self._aliases()
        self.defaults = {
            key: self.values[key]
            for key, indices in self.tunable.items()
            if key == "weight_decay" or mine[indices[0]].layer == self.numbers[-1]
        }
        rates = (s for s in mine.values() if s.field.name == "lr" and callable(s.value))
        self.rate = next(rates, None)

    def _aliases(self) -> dict[str, Any]:
        """Rename the momentum to what torch's cyclic schedulers look for."""
        if {"beta1", "beta2"} <= self.tunable.keys():
            self.values["betas"] = (self.values.pop("beta1"), self.values.pop("beta2"))
            self.values |= {"beta1": None, "beta2": None}
            return {"betas": (*self.tunable.pop("beta1"), *self.tunable.pop("beta2"))}
        if "beta" in self.tunable and "momentum" not in self.values:
            self.values |= {"momentum": self.values["beta"], "beta": None}
            return {"momentum": self.tunable.pop("beta")}
        return {}

    def matters(self, key: str) -> bool:
        """Tell whether a group's key could be meant to change the step."""
        return key in self.values or key in _MEANINGFUL

    def refuse_ignored(self, group: Group, subject: str) -> None:
        """Raise if a group asks for something that the step would not do."""
        for key, value in group.items():
            if key in self.tunable or not self.matters(key):
                continue
            if key == SCALE and ("lr" in self.values or value == 1):
                continue
            if key == USE_MUON and ("adam_eps" in self.values or not value):
                continue  # It is checked against each leaf's slots.
            own = self.values.get(key)
            if callable(own):
                raise HyperparameterError(
                    f"{subject} sets {key}={value!r}, but the stack has a schedule for it; give "
                    "the stack a number if groups or torch's schedulers are to set it"
                )
            if (value != own) if key in self.values else value:
                cure = "use MultiOptimizer for other differences"
                if key == "weight_decay":
                    cure = "decay needs exactly one layer that has it, such as DecoupledWeightDecay"
                raise HyperparameterError(
                    f"{subject} sets {key}={value!r}, which {self._label} would ignore; "
                    f"a group can set {', '.join(self.tunable) or 'nothing'}, and {cure}"
                )


def _is_tunable(setting: Setting) -> bool:
    """Tell whether it is a number that could be scheduled. Others may be read only by `init`."""
    takes_schedules = any(get_origin(option) is Callable for option in setting.field.options)
    return takes_schedules and not callable(setting.value)


def chooses_by_name(layer: Layer) -> bool:
    """Tell whether a layer sends each leaf to one of several optimizers."""
    has_choice = len(inner_optimizers(layer)) > 1 and type(layer).route is not Layer.route
    return has_choice or layer.routes_by_name


def name_pattern(optimizer: Layer) -> str | None:
    """Return a field or a layer that goes by the parameters' names, if there is one."""
    for layer in layers(optimizer):
        if chooses_by_name(layer):
            return type(layer).__name__
    # An array for every leaf, such as a bound, is kept under the empty pattern.
    return next((field.label for _, field, pattern in name_patterns(optimizer) if pattern), None)


class Routes:
    """Every way through a stack.

    Attributes:
        optimizer: The stack.
        all: The routes, by their innermost layer's number.
        first: The route of a group that has no parameter to train.
        scheduled: Whether any hyperparameter is a schedule.
        evaluates: Whether a layer calls the closure itself.
        inputs: What the layers take from each step, by name.
        name_pattern: A field or a layer that goes by the parameters' names, if there is one.
        has_point: Whether the point to evaluate can differ from the parameters.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"expected a typedopt optimizer, such as AdamW(lr=1e-3), but got {optimizer!r}; "
                "to convert one of torch's, use TorchOptimizer.from_torch"
            )
        self.optimizer = optimizer
        stack = Stack(optimizer)
        self.settings, self.scheduled = stack.settings, bool(stack.scheduled)
        self.evaluates = any(map(evaluates, layers(optimizer)))
        self.inputs, self.name_pattern = stack.inputs, name_pattern(optimizer)
        self.has_point = any(layer.has_own_point for layer in layers(optimizer))
        # In a copy, an optimizer that serves several patterns is as many objects.
        self._copy = stack.substituted(lambda _, setting: setting.value)
        self._numbers = {id(layer): number for number, layer in enumerate(layers(self._copy))}
        routes = [Route(stack, path) for path in self._paths(self._copy, {})]
        self.all = {route.numbers[-1]: route for route in routes}
        self.first = min(routes, key=lambda route: route.frozen)

    def _paths(self, layer: Layer, above: dict[int, Layer]) -> Iterator[dict[int, Layer]]:
        path = above | {self._numbers[id(layer)]: layer}
        if not inner_optimizers(layer):
            yield path
        for inner in inner_optimizers(layer):
            yield from self._paths(inner, path)

    def of(self, name: str) -> Route:
        """Return the route of the parameter with this name."""
        layer: Layer = self._copy
        while (number := self._numbers[id(layer)]) not in self.all:
            layer = layer.route(name) or layer
        return self.all[number]

    def defaults(self) -> Group:
        """Return the keys that all groups have, with the first route's values."""
        trained = [route.defaults for route in self.all.values() if not route.frozen]
        return {k: v for k, v in self.first.defaults.items() if all(k in each for each in trained)}
