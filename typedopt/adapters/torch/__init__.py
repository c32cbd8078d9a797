"""Any typedopt stack as a `torch.optim.Optimizer`."""

from typedopt.adapters.requirements import require

require("torch", "PyTorch", (2, 10))

from typedopt.adapters.torch.optimizer import TorchOptimizer  # noqa: E402

__all__ = ["TorchOptimizer"]
