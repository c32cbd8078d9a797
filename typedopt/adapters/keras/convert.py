"""Keras' own optimizers as stacks that give the same numbers."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

import typedopt as to
from typedopt.adapters.keras import private
from typedopt.adapters.keras.optimizer import KerasOptimizer
from typedopt.stubs import keras as base
from typedopt.stubs.keras import LearningRateSchedule, Variable, keras

type _Theirs = Any  # Each class has attributes of its own.


def _betas(k: _Theirs) -> dict[str, Any]:
    return {"beta1": k.beta_1, "beta2": k.beta_2, "eps": k.epsilon}


def _adam(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.Adam(lr=lr, **_betas(k), amsgrad=k.amsgrad, eps_on="uncorrected")


def _adamw(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.AdamW(lr=lr, **_betas(k), amsgrad=k.amsgrad, eps_on="uncorrected", **_decay(k))


def _sgd(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    moves = bool(k.momentum)
    return to.SGD(lr=lr, momentum=k.momentum, nesterov=k.nesterov and moves, lr_in_momentum=moves)


def _adagrad(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    start = k.initial_accumulator_value
    return to.Adagrad(lr=lr, initial_accumulator=start, eps=k.epsilon, eps_on="square")


def _rmsprop(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.RMSprop(
        lr=lr,
        rho=k.rho,
        eps=k.epsilon,
        eps_on="square",
        centered=k.centered,
        momentum=k.momentum,
        lr_in_momentum=bool(k.momentum),
    )


def _ftrl(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.Ftrl(
        lr=lr,
        l1=k.l1_regularization_strength,
        l2=k.l2_regularization_strength,
        l2_shrinkage=k.l2_shrinkage_regularization_strength,
        beta=k.beta,
        initial_accumulator=k.initial_accumulator_value,
        lr_power=None if k.learning_rate_power == -0.5 else k.learning_rate_power,
    )


def _schedule_free(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.ScheduleFreeAdamW(lr=lr, **_betas(k), warmup_steps=k.warmup_steps, weight_lr_power=0)


def _adafactor(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    return to.Adafactor(
        lr=lr,
        beta2_decay=k.beta_2_decay,
        eps1=k.epsilon_1,
        eps2=k.epsilon_2,
        clip_threshold=k.clip_threshold,
        eps_on="square",
    )


def _muon(k: _Theirs, lr: to.Hyper) -> to.Optimizer:
    if not hasattr(k, "rms_rate"):
        _refuse(k, "the arithmetic of this older Keras", "upgrade Keras, or use typedopt's Muon")
    decay, adam_decay = _decay(k), k.adam_weight_decay or 0.0
    if adam_decay and not k.adam_lr_ratio:
        _refuse(k, "adam_lr_ratio=0 with adam_weight_decay", "set adam_weight_decay=None")
    # Keras leaves the ratio out of the decay.
    adam_decay /= k.adam_lr_ratio or 1
    return to.Muon(
        lr=lr,
        momentum=k.momentum,
        nesterov=k.nesterov,
        momentum_kind="sum",
        layout="in_out",
        scale="none" if k.rms_rate is None else "rms",
        rms=0.2 if k.rms_rate is None else k.rms_rate,
        ns_steps=k.ns_steps,
        ns_a=k.muon_a,
        ns_b=k.muon_b,
        ns_c=k.muon_c,
        eps_on="sum",
        adam_for=[*["(?i)embedding"] * bool(k.exclude_embeddings), *k.exclude_layers],
        adam_for_kernels=True,
        adam_lr_ratio=k.adam_lr_ratio,
        adam_beta1=k.adam_beta_1,
        adam_beta2=k.adam_beta_2,
        adam_eps=k.epsilon,
        adam_eps_on="uncorrected",
        adam_weight_decay=None if adam_decay == decay["weight_decay"] else adam_decay,
        **decay,
    )


_RULES: dict[str, Callable[[_Theirs, to.Hyper], to.Optimizer]] = {
    "Adadelta": lambda k, lr: to.Adadelta(lr=lr, rho=k.rho, eps=k.epsilon),
    "Adafactor": _adafactor,
    "Adagrad": _adagrad,
    "Adam": _adam,
    "AdamW": _adamw,
    "Adamax": lambda k, lr: to.Adamax(lr=lr, **_betas(k), eps_on="maximum"),
    "Ftrl": _ftrl,
    "Lamb": lambda k, lr: to.LAMB(lr=lr, **_betas(k)),
    "Lion": lambda k, lr: to.Lion(lr=lr, beta1=k.beta_1, beta2=k.beta_2),
    "Muon": _muon,
    "Nadam": lambda k, lr: to.NAdam(lr=lr, **_betas(k), momentum_decay=1),
    "RMSprop": _rmsprop,
    "SGD": _sgd,
    "ScheduleFreeAdamW": _schedule_free,
}
_DECAY_BY_THEMSELVES = ("AdamW", "Muon")


def from_keras(optimizer: base.Optimizer) -> to.Optimizer:
    """Return the stack that takes the same steps as a new Keras optimizer with these settings.

    Decay, clipping, averaging, accumulation and loss scaling become wrappers. The optimizer's
    state is not carried over.

    Raises:
        HyperparameterError: If typedopt cannot reproduce the class or one of its settings.
    """
    theirs: _Theirs = optimizer
    name = type(optimizer).__name__
    if isinstance(optimizer, KerasOptimizer):
        _refuse(optimizer, "a stack inside", "read its `stack`")
    # A subclass may compute anything. Those of Keras' torch back end have their parents' names.
    is_theirs = type(optimizer).__module__.startswith("keras.src.")
    if is_theirs and name == "LossScaleOptimizer":
        inner, growth = from_keras(theirs.inner_optimizer), theirs.dynamic_growth_steps
        least = sys.float_info.min
        return to.LossScale(inner, theirs.initial_scale, growth_steps=growth, min_scale=least)
    if not is_theirs or name not in _RULES:
        raise to.HyperparameterError(
            f"from_keras cannot convert {type(optimizer).__module__}.{name}; it knows Keras' own "
            f"{', '.join(_RULES)} and LossScaleOptimizer"
        )
    stack = _RULES[name](theirs, _rate(theirs))
    if theirs.weight_decay and name not in _DECAY_BY_THEMSELVES:
        stack = to.DecoupledWeightDecay(stack, **_decay(theirs))
    return _with_options(theirs, stack)


def _refuse(optimizer: object, what: str, cure: str) -> NoReturn:
    raise to.HyperparameterError(
        f"from_keras cannot convert {type(optimizer).__name__} with {what}; {cure}"
    )


_PASS_IT_ON = "leave it out here, and pass it to KerasOptimizer"


def _rate(optimizer: _Theirs) -> to.Hyper:
    rate = private.given_rate(optimizer)
    if isinstance(rate, Variable):
        # The shortest decimal of a float32 is the number that was typed.
        return float(str(np.array(keras.ops.convert_to_numpy(rate), rate.dtype)))
    if not isinstance(rate, LearningRateSchedule):
        _refuse(optimizer, "a function as its learning_rate", _PASS_IT_ON)
    if optimizer.gradient_accumulation_steps:
        what = "a schedule and gradient_accumulation_steps, under which Keras counts micro-batches"
        _refuse(optimizer, what, "leave both out here, and pass them to KerasOptimizer")
    return rate


def _decay(optimizer: _Theirs) -> dict[str, Any]:
    variables, pattern = private.decay_exclusions(optimizer)
    if variables:
        _refuse(optimizer, "variables excluded from decay by `var_list`", "use `var_names`")
    excluded = [_in_last_part(optimizer, pattern.pattern)] if pattern else []
    return {"weight_decay": optimizer.weight_decay or 0.0, "exclude_from_weight_decay": excluded}


def _in_last_part(optimizer: object, pattern: str) -> str:
    """Turn a pattern that Keras searches for in a variable's name into one for its path."""
    choices: Sequence[str] = sorted(pattern.split("|"))
    if not all(re.fullmatch(r"\^?[\w-]+\$?", each) for each in choices):
        cure = "use plain names there, or the stack's exclude_from_weight_decay, which sees paths"
        _refuse(optimizer, f"the pattern {pattern!r} among its `var_names`", cure)
    return f"(?:{'|'.join(choices).replace('^', '(?<![^/])')})[^/]*$"


def _with_options(k: _Theirs, stack: to.Optimizer) -> to.Optimizer:
    """Wrap a stack in the options of Keras' base class, in the order in which they act."""
    if (k.clipnorm or 0) > 0:
        stack = to.ClipByNorm(stack, k.clipnorm, eps=0)
    if (k.global_clipnorm or 0) > 0:
        stack = to.ClipByGlobalNorm(stack, k.global_clipnorm, eps=0)
    if (k.clipvalue or 0) > 0:
        stack = to.ClipByValue(stack, k.clipvalue)
    if k.use_ema:
        if k.ema_overwrite_frequency:
            _refuse(k, "ema_overwrite_frequency", _PASS_IT_ON + " with use_ema")
        if k.gradient_accumulation_steps:
            _refuse(k, "use_ema, which Keras moves on every micro-batch", _PASS_IT_ON)
        if type(k).__name__ == "ScheduleFreeAdamW":
            _refuse(k, "use_ema, under which Keras averages the training point", _PASS_IT_ON)
        stack = to.MovingAverage(stack, k.ema_momentum, start_step=1)
    if k.gradient_accumulation_steps:
        stack = to.Accumulate(stack, k.gradient_accumulation_steps)
    if k.loss_scale_factor:
        stack = to.LossScale(stack, k.loss_scale_factor, dynamic=False)
    return stack
