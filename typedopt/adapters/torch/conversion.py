"""The stack, groups and entries that continue the run of one of torch's own optimizers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

import typedopt as to
from typedopt.adapters.torch.entries import FORMAT, VERSION, Entry, is_slot
from typedopt.adapters.torch.groups import NAMES, PARAMS
from typedopt.adapters.torch.routes import Group, Route, Routes
from typedopt.errors import CheckpointError, HyperparameterError
from typedopt.spec.layers import layers

# These choose between torch's implementations of one rule.
_IMPLEMENTATION = ("foreach", "fused", "capturable")
_IMPOSSIBLE = {"maximize": "negate the loss", "differentiable": "use torch's own optimizer"}
# torch's keys that hold several of our fields, or have another name.
_RENAMED = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step_size", "max_step_size"),
    "alpha": ("rho",),
    "initial_accumulator_value": ("initial_accumulator",),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
    "d": ("clip_threshold",),
}
# A stack may have its own values of these and still continue a run of torch's.
_OURS = ("exclude_from_weight_decay", "ns_bfloat16", "layout", "adam_for", "initial_accumulator")
_MUON_SCALES: dict[str | None, Any] = {
    None: "aspect",
    "original": "aspect",
    "match_rms_adamw": "rms",
    "spectral_unclamped": "spectral",
}


class _Recipe(NamedTuple):
    """How to convert one class.

    Attributes:
        make: Takes a group's values under our names.
        slots: torch's name for each of our slots.
        adjust: Changes the slots that have another meaning here.
    """

    make: Callable[..., to.Optimizer]
    slots: Mapping[str, str]
    adjust: Callable[[dict[str, torch.Tensor]], None] = lambda _: None


def _adam(decoupled_weight_decay: bool = False, **values: Any) -> to.Optimizer:
    return (to.AdamW if decoupled_weight_decay else to.Adam)(**values)


def _sparse_adam(**values: Any) -> to.Optimizer:
    return to.LazyRows(to.Adam(eps_on="uncorrected", **values))


def _muon(adjust_lr_fn: str | None, **values: Any) -> to.Optimizer:
    if adjust_lr_fn not in _MUON_SCALES:
        raise HyperparameterError(f"adjust_lr_fn={adjust_lr_fn!r} has no counterpart")
    scale = _MUON_SCALES[adjust_lr_fn]
    return to.Muon(adam_for=(), layout="out_in", scale=scale, ns_bfloat16=True, **values)


def _adafactor_eps(group: Group) -> dict[str, object]:
    """Unpack `eps`. If the first is None, torch takes it from each parameter's dtype."""
    given, eps2 = group["eps"]
    found = {torch.finfo(p.dtype).eps for p in group[PARAMS]} if given is None else {given}
    if len(found) != 1:
        raise HyperparameterError(
            "Adafactor's first eps is None, so it depends on each parameter's dtype; give it a "
            "number, or give each group parameters of one dtype"
        )
    return {"eps1": found.pop(), "eps2": eps2}


def _with_decay_kind(kind: Callable[..., to.Optimizer]) -> Callable[..., to.Optimizer]:
    def make(decoupled_weight_decay: bool = False, **values: Any) -> to.Optimizer:
        return kind(weight_decay_kind="decoupled" if decoupled_weight_decay else "l2", **values)

    return make


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _variance(slots: dict[str, torch.Tensor]) -> None:
    if "mean" in slots:
        slots["v"] = slots["v"].to(torch.promote_types(slots["v"].dtype, torch.float32), copy=True)
        mean = _reals(slots["mean"])
        _reals(slots["v"]).addcmul_(mean, mean, value=-1).clamp_(min=0)


def _last_sign(slots: dict[str, torch.Tensor]) -> None:
    slots["direction"] = slots["direction"].clone()
    _reals(slots["direction"]).sign_()


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_RECIPES: dict[type, _Recipe] = {
    torch.optim.SGD: _Recipe(to.SGD, {"momentum": "momentum_buffer"}),
    torch.optim.Adam: _Recipe(_adam, _MOMENTS | {"v_max": "max_exp_avg_sq"}),
    torch.optim.AdamW: _Recipe(_adam, _MOMENTS | {"v_max": "max_exp_avg_sq"}),
    torch.optim.SparseAdam: _Recipe(_sparse_adam, _MOMENTS),
    torch.optim.Adagrad: _Recipe(to.Adagrad, {"accumulator": "sum"}),
    torch.optim.RMSprop: _Recipe(
        to.RMSprop,
        {"v": "square_avg", "mean": "grad_avg", "momentum": "momentum_buffer"},
        _variance,
    ),
    torch.optim.Adadelta: _Recipe(to.Adadelta, {"v": "square_avg", "u": "acc_delta"}),
    torch.optim.Adamax: _Recipe(to.Adamax, {"m": "exp_avg", "u": "exp_inf"}),
    torch.optim.NAdam: _Recipe(_with_decay_kind(to.NAdam), _MOMENTS | {"mu_product": "mu_product"}),
    torch.optim.RAdam: _Recipe(_with_decay_kind(to.RAdam), _MOMENTS),
    torch.optim.Rprop: _Recipe(
        to.Rprop, {"step_size": "step_size", "direction": "prev"}, _last_sign
    ),
    torch.optim.ASGD: _Recipe(to.ASGD, {"average": "ax", "eta": "eta"}),
    torch.optim.Muon: _Recipe(_muon, {"m": "momentum_buffer"}),
    torch.optim.Adafactor: _Recipe(
        to.Adafactor, {"row": "row_var", "column": "col_var", "v": "variance"}
    ),
}


def converted(existing: torch.optim.Optimizer) -> tuple[to.Optimizer, list[Group], list[Entry]]:
    """Return the stack, the groups, and each parameter's entry in order."""
    recipe = _RECIPES.get(type(existing))
    if type(existing) is torch.optim.LBFGS:
        raise HyperparameterError(
            "LBFGS has no counterpart with the same state; use TorchOptimizer(model, LBFGS())"
        )
    if recipe is None:
        raise HyperparameterError(
            f"{type(existing).__module__}.{type(existing).__name__} has no counterpart; from_torch "
            f"takes torch.optim's {', '.join(sorted(kind.__name__ for kind in _RECIPES))}"
        )
    given = [existing.defaults | group for group in existing.param_groups]
    stacks = [_stack(recipe, existing.defaults, group) for group in given]
    routes = [Routes(stack).first for stack in stacks]
    for number, route in enumerate(routes):
        if differing := _differences(route, routes[0], stacks[number], stacks[0]):
            raise HyperparameterError(
                f"groups 0 and {number} differ in {differing[0]}, which only a stack can; write "
                "one with MultiOptimizer"
            )
    groups = [_group(*each, existing.defaults) for each in zip(given, routes, strict=True)]
    params = [param for group in groups for param in group[PARAMS]]
    if len(set(params)) < len(params):
        raise HyperparameterError(
            "torch steps a parameter twice if it is listed twice; list it once"
        )
    states = [existing.state.get(param, {}) for param in params]
    return stacks[0], groups, _entries(recipe, stacks[0], states)


def is_torchs(groups: Sequence[Group], keys: Collection[str]) -> bool:
    """Tell whether saved groups, and the keys of their entries, are another optimizer's."""
    if FORMAT in keys or any(map(is_slot, keys)):
        return False
    signs = {"foreach", "adjust_lr_fn"}
    return "step" in keys or "momentum_buffer" in keys or any(signs & g.keys() for g in groups)


def translated(
    routes: Routes, groups: Sequence[Group], states: list[Entry]
) -> tuple[list[Group], list[Entry]]:
    """Return the groups and entries for a stack, given those saved by one of `torch.optim`."""
    innermost = list(layers(routes.optimizer))[-1]
    name = type(innermost).__name__
    kinds = [kind for kind in _RECIPES if kind.__name__ == name]
    if name == "Adam" and not any("weight_decay" in group for group in groups):
        kinds = [torch.optim.SparseAdam]
    if not kinds or len(routes.all) > 1:
        raise CheckpointError(
            f"the checkpoint was not made by TorchOptimizer, and nothing in torch.optim stands for "
            f"{type(routes.optimizer).__name__}; load it into the optimizer that it came from"
        )
    recipe, defaults = _RECIPES[kinds[0]], _defaults_of(kinds[0])
    # Earlier releases of torch lack some options, but none lacks a number.
    needed = {key for key, value in defaults.items() if value and value is not True}
    found = {key for state in states for key in state}
    others = {slot for each in _RECIPES.values() for slot in each.slots.values()}
    lacking = {key for group in groups for key in needed - group.keys()}
    if unlike := sorted(lacking | (found & others - {*recipe.slots.values()})):
        raise CheckpointError(
            f"the checkpoint is not one of torch.optim.{kinds[0].__name__}, judging by "
            f"{unlike[0]!r}; give the stack the optimizer that it came from"
        )
    mine, converted_groups = Routes(cast("to.Optimizer", innermost)).first, []
    for group in groups:
        stack = _stack(recipe, defaults, defaults | group)
        theirs = list(layers(stack))[-1]
        route = Routes(cast("to.Optimizer", theirs)).first
        differing = [k for k in _differences(route, mine, theirs, innermost) if k not in _OURS]
        if differing:
            raise CheckpointError(
                f"the checkpoint's {differing[0]} is not the stack's; to continue that run, "
                f"give the stack {theirs!r}"
            )
        converted_groups.append(_group(group, route, defaults))
        for key in route.defaults.keys() - routes.first.tunable.keys():
            del converted_groups[-1][key]  # The stack has a schedule for it.
    return converted_groups, _entries(recipe, cast("to.Optimizer", innermost), states)


def _defaults_of(kind: type) -> dict[str, Any]:
    defaults: dict[str, Any] = kind([torch.zeros(1, 1)]).defaults
    return defaults


def _differences(route: Route, other: Route, layer: object, its_layer: object) -> list[str]:
    """Name the options in which two optimizers differ, and which groups cannot set."""
    if type(layer) is not type(its_layer):
        return ["decoupled_weight_decay"]
    return [
        key
        for key, value in route.values.items()
        if key not in route.tunable and value not in (None, other.values.get(key))
    ]


def _group(group: Group, route: Route, defaults: Collection[str]) -> Group:
    others = {key: value for key, value in group.items() if key not in defaults}
    own = {key: list(others.pop(key)) for key in (PARAMS, NAMES) if key in group}
    return own | copy.deepcopy(others) | route.defaults


def _stack(recipe: _Recipe, defaults: Collection[str], group: Group) -> to.Optimizer:
    values: dict[str, object] = {}
    for key in {*defaults} - {*_IMPLEMENTATION}:
        value = group[key]
        if key in _IMPOSSIBLE:
            if value:
                raise HyperparameterError(f"{key}=True has no counterpart; {_IMPOSSIBLE[key]}")
            continue
        if key == "eps" and recipe.make is to.Adafactor:
            values |= _adafactor_eps(group)
            continue
        names = (key,) if recipe.make is to.ASGD else _RENAMED.get(key, (key,))
        items = value if len(names) > 1 else [value]
        numbers = [each.item() if isinstance(each, torch.Tensor) else each for each in items]
        values |= dict(zip(names, numbers, strict=True))
    try:
        return recipe.make(**values)
    except TypeError as error:
        raise HyperparameterError(f"an option of torch's has no counterpart: {error}") from None


def _entries(recipe: _Recipe, stack: to.Optimizer, states: list[Entry]) -> list[Entry]:
    kinds = [type(layer).__name__ for layer in layers(stack)]
    prefixes = [".".join(kinds[: depth + 1]) for depth in range(len(kinds))]
    found = [
        {
            ours: s[theirs].to_dense()
            for ours, theirs in recipe.slots.items()
            if s.get(theirs) is not None
        }
        for s in states
    ]
    # SGD and Muon keep no count. All that matters to them is whether a step is the first.
    counts = [int(s.get("step", bool(slots))) for s, slots in zip(states, found, strict=True)]
    step, fields = max(counts, default=0), {field for slots in found for field in slots}
    entries: list[Entry] = []
    for slots, count in zip(found, counts, strict=True):
        entries.append({FORMAT: VERSION} if count else {})
        if count:
            recipe.adjust(slots)
            if "momentum" in fields - slots.keys():  # Only other groups have had momentum.
                slots["momentum"] = torch.zeros_like(slots["v"])
            entries[-1] |= {f"{prefixes[-1]}/{field}": value for field, value in slots.items()}
            for field, number in {"_step": step, "_applied": 1, "_count": count}.items():
                entries[-1] |= {f"{prefix}/{field}": torch.tensor(number) for prefix in prefixes}
    return entries
