"""Tensors that this stage does not have. Using one refuses the job, so that a wrong cut can never train."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...batches.containers import tensors_in
from ...compat.modes import without_subclass_functions
from ...compat.tensors import inner_tensors
from ...memory.slicing import byte_size
from ...spec.errors import Unsupported

_DESCRIBING_METHODS = {
    *("size", "dim", "numel", "nelement", "__len__", "element_size", "is_floating_point", "get_device"),
    *("stride", "storage_offset", "untyped_storage"),  # how ties are told from one another when saving
}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}


def refusal(cause: str) -> Unsupported:
    return Unsupported(
        f"strategy=gpipe cannot cut this model: {cause}. Use strategy=dtr, which needs no fixed order of layers, "
        "or strategy=auto."
    )


def reads_values(func: Any) -> bool:
    """Whether a torch function needs more of its arguments than their shape, type and device."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _VALUE_PROPERTIES
    return name not in _DESCRIBING_METHODS


class Absent(Tensor):
    cause: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach:  # as `state_dict` does, to list the names
            return args[0]
        if reads_values(func):
            raise refusal(next(t.cause for t in tensors_in((args, kwargs)) if isinstance(t, Absent)))
        with without_subclass_functions():
            return func(*args, **(kwargs or {}))


class _AbsentParameter(Absent, nn.Parameter):  # type: ignore[misc]
    pass


def forbid(tensor: Tensor, cause: str) -> None:
    """Make every holder of ``tensor`` fail with ``cause`` when it next uses the values."""
    tensor.__class__ = _AbsentParameter if isinstance(tensor, nn.Parameter) else Absent
    vars(tensor)["cause"] = cause


def release(tensor: Tensor, cause: str) -> None:
    """Free a weight's memory. It keeps its shape, type and device, which code on any stage may ask for."""
    for part in list(inner_tensors(tensor)):  # A quantized weight keeps its bytes in other tensors.
        if part.layout == torch.strided:
            part.data = torch.zeros((), dtype=part.dtype, device=part.device).expand(part.shape)
    forbid(tensor, cause)


def stored_bytes(weight: Tensor) -> int:
    """What releasing it frees. A quantized weight's own ``nbytes`` is that of the weight that it stands for."""
    return sum(map(byte_size, inner_tensors(weight)))


def forgetting_activations(note: Callable[[Tensor], None] = lambda tensor: None) -> AbstractContextManager:
    """For a forward that no backward follows. Unlike `no_grad`, it picks the kernels and branches of training."""
    return torch.autograd.graph.saved_tensors_hooks(note, _forgotten)


def _forgotten(_: None) -> Tensor:
    raise refusal("it differentiates inside its own forward, and a gradient cannot be asked for across a cut")
