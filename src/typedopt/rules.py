"""Everything that an optimizer or a wrapper is written with, beside `typedopt.ops`."""

from typedopt.backends.algebra import Algebra, Matrix
from typedopt.core.decay import decayed, weight_decay
from typedopt.core.hyper import (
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
from typedopt.core.optimizer import Optimizer
from typedopt.core.schedule import Schedule
from typedopt.core.slots import (
    full_like,
    in_bfloat16,
    scalar,
    scalars_like,
    select,
    shaped_like,
    shapes_in,
    zeros_like,
)
from typedopt.core.state import State, WrapperState, state_layers
from typedopt.core.step import Step
from typedopt.errors import HyperparameterError, RuleError, TreeError
from typedopt.graph.tensor import Tensor

__all__ = [
    "Algebra",
    "Count",
    "Decay",
    "Fraction",
    "Hyper",
    "HyperparameterError",
    "Interval",
    "Matrix",
    "NonNegative",
    "Optimizer",
    "Patterns",
    "Period",
    "Positive",
    "RuleError",
    "Schedule",
    "State",
    "Step",
    "Tensor",
    "TreeError",
    "WrapperState",
    "decayed",
    "full_like",
    "in_bfloat16",
    "patterns",
    "scalar",
    "scalars_like",
    "select",
    "shaped_like",
    "shapes_in",
    "state_layers",
    "weight_decay",
    "zeros_like",
]
