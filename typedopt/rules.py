"""Everything that an optimizer or a wrapper is written with, beside `typedopt.ops`."""

from typing import TypeVar

from typedopt.api.line_search import strong_wolfe
from typedopt.api.optimizer import Optimizer
from typedopt.api.searching import Prober, Run, Searcher, Stall
from typedopt.api.space import Space
from typedopt.arrays import Array
from typedopt.arrays.algebra import Algebra, Matrix
from typedopt.errors import HyperparameterError, RuleError, TreeError
from typedopt.graph.tensor import Tensor
from typedopt.spec.hyper import (
    Count,
    Decay,
    Fraction,
    Hyper,
    Interval,
    NonNegative,
    Patterns,
    Period,
    Positive,
    patterns,
)
from typedopt.spec.inputs import Input
from typedopt.spec.layers import ExcludesFromDecay, HasDecay, HasRate, layers
from typedopt.spec.narrowing import in_8_bits, in_bfloat16, in_full_precision
from typedopt.spec.patterns import BY_PATTERN, matches_any
from typedopt.spec.rebuilding import with_values
from typedopt.spec.roles import Role, Roles
from typedopt.spec.schedule import Schedule
from typedopt.spec.slots import (
    following,
    full_like,
    reduced_like,
    scalar,
    scalars_like,
    select,
    shaped_like,
    shapes_in,
    values_like,
    zeros_like,
)
from typedopt.spec.state import State, WrapperState, state_layers
from typedopt.tracer.decay import decayed, weight_decay
from typedopt.tracer.roles import per_leaf, roles_in
from typedopt.tracer.step import Step

P = TypeVar("P")
"""The type of the parameters, in a state's class and in `init`."""
O = TypeVar("O", bound=Optimizer)
"""The type of the optimizer inside a wrapper."""

__all__ = [
    "BY_PATTERN",
    "Algebra",
    "Array",
    "Count",
    "Decay",
    "ExcludesFromDecay",
    "Fraction",
    "HasDecay",
    "HasRate",
    "Hyper",
    "HyperparameterError",
    "Input",
    "Interval",
    "Matrix",
    "NonNegative",
    "O",
    "Optimizer",
    "P",
    "Patterns",
    "Period",
    "Positive",
    "Prober",
    "Role",
    "Roles",
    "RuleError",
    "Run",
    "Schedule",
    "Searcher",
    "Space",
    "Stall",
    "State",
    "Step",
    "Tensor",
    "TreeError",
    "WrapperState",
    "decayed",
    "following",
    "full_like",
    "in_8_bits",
    "in_bfloat16",
    "in_full_precision",
    "layers",
    "matches_any",
    "patterns",
    "per_leaf",
    "reduced_like",
    "roles_in",
    "scalar",
    "scalars_like",
    "select",
    "shaped_like",
    "shapes_in",
    "state_layers",
    "strong_wolfe",
    "values_like",
    "weight_decay",
    "with_values",
    "zeros_like",
]
