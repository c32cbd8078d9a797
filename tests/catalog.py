"""Every optimizer and wrapper, found through the package's exports, for the shared tests.

A class needs an entry below only for its required arguments, or for options that change its rule.
"""

import attrs

import typedopt as to

EXPORTED = [
    each
    for each in map(vars(to).get, to.__all__)
    if isinstance(each, type) and issubclass(each, to.Optimizer) and each is not to.Optimizer
]
# Those that need more than a gradient, an objective or an input, have tests of their own.
CLASSES = [
    each
    for each in EXPORTED
    if not issubclass(each, to.rules.Searcher | to.rules.Prober) and not each.inputs
]
WRAPPER_CLASSES = [each for each in CLASSES if "inner" in attrs.fields_dict(each)]
OPTIMIZER_CLASSES = [
    each for each in CLASSES if each not in (*WRAPPER_CLASSES, to.MultiOptimizer, to.Frozen)
]

# The first entry of each list makes progress on a quadratic of unit scale in 200 steps.
OPTIONS = {
    to.SGD: [
        {"lr": 0.1},
        {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
        {"lr": 0.05, "momentum": 0.9, "nesterov": True},
    ],
    to.Adam: [{"lr": 0.05}, {"lr": 0.05, "amsgrad": True, "eps_on": "uncorrected"}],
    to.AdamW: [{"lr": 0.05}],
    to.Lion: [{"lr": 0.02, "weight_decay": 0.01}],
    to.Adagrad: [{"lr": 0.5}, {"lr": 0.5, "lr_decay": 0.01, "eps_on": "square"}],
    to.QHM: [{"lr": 0.3, "beta": 0.9}],
    to.QHAdam: [{"lr": 0.05, "nu1": 0.7, "weight_decay": 0.01, "weight_decay_kind": "decoupled"}],
    to.NIGT: [{"lr": 1.0, "gamma": 0.03}, {"lr": 1.5, "gamma": 0.03, "use_adaptive": True}],
    to.RMSprop: [
        {"lr": 0.02},
        {"momentum": 0.5, "centered": True, "eps_on": "square", "lr_in_momentum": True},
    ],
    to.Adadelta: [{"eps": 1e-3, "weight_decay": 0.01}],
    to.Adamax: [{"lr": 0.1}, {"lr": 0.1, "eps_on": "maximum", "weight_decay": 0.01}],
    to.NAdam: [{"lr": 0.05}, {"lr": 0.05, "momentum_decay": None}],
    to.RAdam: [{"lr": 0.1, "beta2": 0.99}, {"lr": 0.1, "eps_on": "corrected"}],
    to.Rprop: [{"lr": 0.05}],
    to.Ftrl: [{"lr": 0.5}, {"lr": 0.5, "l1": 0.01, "l2": 0.01, "lr_power": -0.4}],
    to.LAMB: [{"lr": 0.05, "weight_decay": 0.01}],
    to.LARS: [
        {"lr": 0.5, "momentum": 0.5, "trust_coefficient": 0.05, "weight_decay": 0.01},
        {"lr": 0.5, "trust_coefficient": 0.01, "nesterov": True, "norm_of": "sum"},
    ],
    to.AdEMAMix: [{"lr": 0.05, "beta3": 0.99, "alpha": 2.0, "mix_warmup_steps": 200}],
    to.ADOPT: [{"lr": 0.05, "weight_decay": 0.01, "weight_decay_kind": "decoupled"}],
    to.Adan: [{"lr": 0.05, "beta1": 0.9, "weight_decay": 0.01}],
    to.MARS: [{"lr": 0.05, "weight_decay": 0.01}],
    to.AdamMini: [{"lr": 0.05, "weight_decay": 0.01}],
    to.Langevin: [{"lr": 0.1, "temperature": 0.01, "weight_decay": 0.01}],
    to.ASGD: [{"lr": 0.2, "lambd": 0.01, "t0": 1}],
    to.ScheduleFreeSGD: [{"lr": 0.5, "warmup_steps": 3}],
    to.ScheduleFreeAdamW: [{"lr": 0.2, "weight_decay": 0.01}],
    to.Prodigy: [
        {"d0": 1e-3},
        {"d0": 1e-3, "bias_correction": True, "safeguard_warmup": True, "weight_decay": 0.01},
    ],
    to.Muon: [
        {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.01},
        {"lr": 0.05, "layout": "in_out", "momentum_kind": "corrected", "adam_for": ["second"]},
        {"lr": 0.05, "ns_coefficients": "polar_express", "ns_steps": 2, "neuron_beta": 0.9},
    ],
    to.SOAP: [{"lr": 0.05, "precondition_frequency": 3}, {"lr": 0.05, "max_precondition_dim": 5}],
    to.Adafactor: [
        {"lr": 0.05},
        {"eps_on": "square", "factored_axes": "largest", "min_factored_length": 4, "momentum": 0.5},
    ],
    to.Accumulate: [{"every": 2}],
    to.ClipByValue: [{"max_value": 0.5}],
    to.DecoupledWeightDecay: [{"weight_decay": 0.05}],
    to.ClipUpdate: [{"limit": 0.2}, {"limit": 0.03, "by": "value"}],
    to.Graft: [{"magnitude": to.Adam(lr=0.03)}],
    to.ProjectToBox: [{"low": -1.8, "high": 1.9}],
    to.ProjectToBall: [{"radius": 6.5, "center": 0.1}],
    to.Lookahead: [{"sync_period": 3}],
    to.LossScale: [{"initial_scale": 1.0, "growth_steps": 1000}],
    to.MovingAverage: [{"average_decay": 0.8}],
    to.Quantized: [{"min_size": 0}],
    to.SWA: [{"start_averaging": 1, "average_period": 2}],
}


def examples(kind, *inner):
    return [kind(*inner, **options) for options in OPTIONS.get(kind, [{}])]


OPTIMIZERS = [each for kind in OPTIMIZER_CLASSES for each in examples(kind)]
WRAPPED = [
    each for kind in WRAPPER_CLASSES for each in examples(kind, to.SGD(lr=0.05, momentum=0.5))
]
EVERYTHING = OPTIMIZERS + WRAPPED
WITH_INPUTS = [to.Polyak(min_loss=0.1), to.Sophia(lr=0.05, gamma=30.0, weight_decay=0.01)]


def inputs_for(optimizer, grads, count):
    """What a stack's layers ask for, made up from a gradient. A tree comes on every second step."""
    made = {"loss": 1 + count / 10, "hessian": to.Grad(None) if count % 2 else grads.map(abs)}
    return {each.name: made[each.name] for x in to.rules.layers(optimizer) for each in x.inputs}


def name_of(optimizer):
    """A test's id."""
    inner = getattr(optimizer, "inner", None)
    return type(optimizer).__name__ + (f"({name_of(inner)})" if inner else "")
