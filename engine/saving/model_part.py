"""What saving needs to know of the part of a model that one process has."""

from typing import Protocol

import torch
from torch import nn

from ..batches.iterator import Shard


class ModelPart(Protocol):
    model: nn.Module  # the whole unwrapped model, with its names and ties; tensors not held here may be empty
    optimizer: torch.optim.Optimizer  # over the trainable parameters held here, with equally many groups everywhere
    shard: Shard  # set by the constructor: this process's data-parallel replica, whose stages all get the same batches

    def holds(self, name: str) -> bool:
        """Whether this process computes with the parameter or buffer, and so must load it on resuming."""

    def owns(self, name: str) -> bool:
        """Whether this is the one process of its replica that saves the tensor and counts its gradient in norms.

        A tied tensor is asked for under its first name, here and in ``holds``.
        """
