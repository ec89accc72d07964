"""Gradients that are not what they seem: scaled by a GradScaler, sharded by FSDP, or sparse with repeated rows."""

import sys

from torch import Tensor


class UnscalesItself:
    """A base for an optimizer whose ``step`` a GradScaler calls every time, overflow or not, without unscaling."""

    _step_supports_amp_scaling = True


def scaler_findings(optimizer: UnscalesItself) -> tuple[Tensor | None, Tensor | None]:
    """In ``step``: whether there was an overflow, if a GradScaler is calling; and the scale, unless it has unscaled."""
    return vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")


def is_sharded(parameter: Tensor) -> bool:
    """By either generation of FSDP, or by tensor parallelism."""
    dtensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    flattened = getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)
    return flattened or (dtensors is not None and isinstance(parameter, dtensors.DTensor))


def uncoalesced_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values as they are. The public methods want a coalesced copy."""
    return sparse._indices(), sparse._values()
