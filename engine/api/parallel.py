"""Which of PyTorch's parallel wrappers a block can take."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..spec.errors import Unsupported


def check_can_be_watched(*modules: nn.Module) -> None:
    """``DataParallel`` runs the model on threads of its own, and FSDP frees and refills the weights' memory itself."""
    for kind in {kind for module in modules for kind in type(module).__mro__}:
        if kind is nn.DataParallel:
            raise Unsupported(
                "A model in DataParallel cannot be held to a budget. Choose one GPU with CUDA_VISIBLE_DEVICES, or "
                "use DistributedDataParallel."
            )
        if kind.__name__.startswith(("FullyShardedDataParallel", "FSDP")):
            raise Unsupported(
                "A model in FSDP cannot be held to a budget. Use DistributedDataParallel, or the launch command with "
                "nproc=N and shard=true."
            )


def check_not_in_ddp(*modules: nn.Module) -> None:
    """Its hooks read ``.grad`` during backward, where ``fitted.step`` has taken it."""
    if any(isinstance(module, DistributedDataParallel) for module in modules):
        raise Unsupported(
            "fitted.step cannot take a model in DistributedDataParallel. Write fit(model, budget=...) with no "
            "optimizer, and keep your own backward() and step()."
        )


def exchanges_gradients(module: nn.Module) -> bool:
    """Whether the backward of this call will, which it does not under ``no_sync``."""
    return isinstance(module, DistributedDataParallel) and module.require_backward_grad_sync
