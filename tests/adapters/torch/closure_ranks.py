"""One of two ranks that step on their own halves of a batch."""

import gloo
import torch
from test_torch_closures import LOSS_TAKERS, X, network, train

from typedopt.adapters.torch import TorchOptimizer


def trained():
    models, rank = [network() for _ in LOSS_TAKERS], torch.distributed.get_rank()
    for model, stack in zip(models, LOSS_TAKERS, strict=True):
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        train(parallel, TorchOptimizer(parallel, stack), 2, X.chunk(2)[rank])
    return [model.state_dict() for model in models]


if __name__ == "__main__":
    gloo.serve(lambda _: {"trained": trained})
