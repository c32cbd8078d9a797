"""Any typedopt stack as a `keras.optimizers.Optimizer`, on JAX, TensorFlow and PyTorch."""

from typedopt.adapters.requirements import require

require("keras", "Keras", (3, 12))

from typedopt.adapters.keras import hooks  # noqa: E402
from typedopt.adapters.keras.callback import UseEvalParams  # noqa: E402
from typedopt.adapters.keras.convert import from_keras  # noqa: E402
from typedopt.adapters.keras.optimizer import KerasOptimizer  # noqa: E402

hooks.install()

__all__ = ["KerasOptimizer", "UseEvalParams", "from_keras"]
