"""Typed optimizers, each written once as its paper's equations and fused into Numba kernels."""

from typedopt import ops, rules, schedules
from typedopt.api.arithmetic import add_scaled, dot
from typedopt.api.editing import find, replace
from typedopt.api.minimizing import Progress, Result, minimize
from typedopt.api.optimizer import Optimizer, reference_update
from typedopt.api.report import describe, kernel_source
from typedopt.api.restarting import restart
from typedopt.api.searching import update_with
from typedopt.checkpoint.config import from_config, to_config
from typedopt.checkpoint.files import load, load_optimizer, resume_schedules, save
from typedopt.checkpoint.rewrapping import carry_over
from typedopt.errors import (
    CheckpointError,
    HyperparameterError,
    RuleError,
    TreeError,
    TypedoptError,
)
from typedopt.optimizers.adadelta import Adadelta, AdadeltaState
from typedopt.optimizers.adafactor import Adafactor, AdafactorState
from typedopt.optimizers.adagrad import Adagrad, AdagradState
from typedopt.optimizers.adam import Adam, AdamState, AdamW, AdamWState
from typedopt.optimizers.adam_mini import AdamMini, AdamMiniState
from typedopt.optimizers.adamax import Adamax, AdamaxState
from typedopt.optimizers.adan import Adan, AdanState
from typedopt.optimizers.ademamix import AdEMAMix, AdEMAMixState
from typedopt.optimizers.adopt import ADOPT, ADOPTState
from typedopt.optimizers.asgd import ASGD, ASGDState
from typedopt.optimizers.ftrl import Ftrl, FtrlState
from typedopt.optimizers.lamb import LAMB, LAMBState
from typedopt.optimizers.langevin import Langevin, LangevinState
from typedopt.optimizers.lars import LARS, LARSState
from typedopt.optimizers.lbfgs import LBFGS, LBFGSState
from typedopt.optimizers.lion import Lion, LionState
from typedopt.optimizers.mars import MARS, MARSState
from typedopt.optimizers.muon import Muon, MuonState
from typedopt.optimizers.nadam import NAdam, NAdamState
from typedopt.optimizers.nigt import NIGT, NIGTState
from typedopt.optimizers.polyak import Polyak, PolyakState
from typedopt.optimizers.prodigy import Prodigy, ProdigyState
from typedopt.optimizers.qhadam import QHAdam, QHAdamState
from typedopt.optimizers.qhm import QHM, QHMState
from typedopt.optimizers.radam import RAdam, RAdamState
from typedopt.optimizers.rmsprop import RMSprop, RMSpropState
from typedopt.optimizers.rprop import Rprop, RpropState
from typedopt.optimizers.schedule_free import (
    ScheduleFreeAdamW,
    ScheduleFreeAdamWState,
    ScheduleFreeSGD,
    ScheduleFreeSGDState,
)
from typedopt.optimizers.sgd import SGD, SGDState
from typedopt.optimizers.soap import SOAP, SOAPState
from typedopt.optimizers.sophia import Sophia, SophiaState
from typedopt.spec.grad import Grad
from typedopt.spec.hyper import Hyper
from typedopt.spec.narrowing import Blocks, dequantized
from typedopt.spec.patterns import FEWER_THAN_TWO_AXES
from typedopt.spec.sparse import SparseRows
from typedopt.spec.state import State, TrainState
from typedopt.wrappers.accumulate import Accumulate, AccumulateState
from typedopt.wrappers.cautious import Cautious, CautiousState
from typedopt.wrappers.clipping import (
    ClipByGlobalNorm,
    ClipByGlobalNormState,
    ClipByNorm,
    ClipByNormState,
    ClipByValue,
    ClipByValueState,
)
from typedopt.wrappers.decoupled_weight_decay import DecoupledWeightDecay, DecoupledWeightDecayState
from typedopt.wrappers.gradient_noise import GradientNoise, GradientNoiseState
from typedopt.wrappers.graft import Graft, GraftState
from typedopt.wrappers.half_precision_state import HalfPrecisionState, HalfPrecisionStateState
from typedopt.wrappers.lazy_rows import LazyRows, LazyRowsState
from typedopt.wrappers.lookahead import Lookahead, LookaheadState
from typedopt.wrappers.loss_scale import LossScale, LossScaleState, scale_loss
from typedopt.wrappers.moving_average import MovingAverage, MovingAverageState
from typedopt.wrappers.multi_optimizer import (
    Frozen,
    FrozenState,
    MultiOptimizer,
    MultiOptimizerState,
)
from typedopt.wrappers.projection import (
    ProjectToBall,
    ProjectToBallState,
    ProjectToBox,
    ProjectToBoxState,
)
from typedopt.wrappers.quantized import Quantized, QuantizedState
from typedopt.wrappers.sam import SAM, SAMState
from typedopt.wrappers.skip_non_finite import SkipNonFinite, SkipNonFiniteState
from typedopt.wrappers.stochastic_rounding import StochasticRounding, StochasticRoundingState
from typedopt.wrappers.swa import SWA, SWAState
from typedopt.wrappers.update_norms import ClipUpdate, ClipUpdateState, UpdateNorm, UpdateNormState

__all__ = [
    "ADOPT",
    "ASGD",
    "FEWER_THAN_TWO_AXES",
    "LAMB",
    "LARS",
    "LBFGS",
    "MARS",
    "NIGT",
    "QHM",
    "SAM",
    "SGD",
    "SOAP",
    "SWA",
    "ADOPTState",
    "ASGDState",
    "Accumulate",
    "AccumulateState",
    "AdEMAMix",
    "AdEMAMixState",
    "Adadelta",
    "AdadeltaState",
    "Adafactor",
    "AdafactorState",
    "Adagrad",
    "AdagradState",
    "Adam",
    "AdamMini",
    "AdamMiniState",
    "AdamState",
    "AdamW",
    "AdamWState",
    "Adamax",
    "AdamaxState",
    "Adan",
    "AdanState",
    "Blocks",
    "Cautious",
    "CautiousState",
    "CheckpointError",
    "ClipByGlobalNorm",
    "ClipByGlobalNormState",
    "ClipByNorm",
    "ClipByNormState",
    "ClipByValue",
    "ClipByValueState",
    "ClipUpdate",
    "ClipUpdateState",
    "DecoupledWeightDecay",
    "DecoupledWeightDecayState",
    "Frozen",
    "FrozenState",
    "Ftrl",
    "FtrlState",
    "Grad",
    "GradientNoise",
    "GradientNoiseState",
    "Graft",
    "GraftState",
    "HalfPrecisionState",
    "HalfPrecisionStateState",
    "Hyper",
    "HyperparameterError",
    "LAMBState",
    "LARSState",
    "LBFGSState",
    "Langevin",
    "LangevinState",
    "LazyRows",
    "LazyRowsState",
    "Lion",
    "LionState",
    "Lookahead",
    "LookaheadState",
    "LossScale",
    "LossScaleState",
    "MARSState",
    "MovingAverage",
    "MovingAverageState",
    "MultiOptimizer",
    "MultiOptimizerState",
    "Muon",
    "MuonState",
    "NAdam",
    "NAdamState",
    "NIGTState",
    "Optimizer",
    "Polyak",
    "PolyakState",
    "Prodigy",
    "ProdigyState",
    "Progress",
    "ProjectToBall",
    "ProjectToBallState",
    "ProjectToBox",
    "ProjectToBoxState",
    "QHAdam",
    "QHAdamState",
    "QHMState",
    "Quantized",
    "QuantizedState",
    "RAdam",
    "RAdamState",
    "RMSprop",
    "RMSpropState",
    "Result",
    "Rprop",
    "RpropState",
    "RuleError",
    "SAMState",
    "SGDState",
    "SOAPState",
    "SWAState",
    "ScheduleFreeAdamW",
    "ScheduleFreeAdamWState",
    "ScheduleFreeSGD",
    "ScheduleFreeSGDState",
    "SkipNonFinite",
    "SkipNonFiniteState",
    "Sophia",
    "SophiaState",
    "SparseRows",
    "State",
    "StochasticRounding",
    "StochasticRoundingState",
    "TrainState",
    "TreeError",
    "TypedoptError",
    "UpdateNorm",
    "UpdateNormState",
    "add_scaled",
    "carry_over",
    "dequantized",
    "describe",
    "dot",
    "find",
    "from_config",
    "kernel_source",
    "load",
    "load_optimizer",
    "minimize",
    "ops",
    "reference_update",
    "replace",
    "restart",
    "resume_schedules",
    "rules",
    "save",
    "scale_loss",
    "schedules",
    "to_config",
    "update_with",
]
