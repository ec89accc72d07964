"""The operators on a deferred tensor that are no part of its chain: views, and those that need it whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.row_operators import OWNING_VIEW
from ...compat.tensors import storage_of
from ...compat.wrappers import as_kernel
from ...spec.errors import Unsupported
from ...spec.spelling import strategies
from ..operators import OperatorInfo, is_plain, map_tensors, tensors_in
from .deferred import Deferred


def reads_only_shape(info: OperatorInfo, first: Tensor) -> bool:
    return info.base.startswith("new_") or (info.base.endswith("_like") and first.is_contiguous())


def run_on_shape(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    unread = torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape)
    return info.func(unread, *args[1:], **kwargs)


def is_view(info: OperatorInfo) -> bool:
    aliases = info.func.is_view or torch.Tag.inplace_view in info.func.tags
    return (info.is_lone_view and aliases) or info.base == OWNING_VIEW


def view(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """More deferred tensors on the same contents, or NotImplemented for a view that needs the bytes."""
    viewed, *options = args
    before = viewed.meta()
    with without_modes():
        result = info.func(before, *options, **kwargs)
    views = list(tensors_in(result))
    if not views or any(each.dtype != viewed.dtype or each.is_neg() or not is_plain(each) for each in views):
        return NotImplemented
    if result is before and torch.Tag.inplace_view in info.func.tags:
        viewed.restride(before)
        return viewed
    with torch.inference_mode(viewed.is_inference()):
        return map_tensors(result, partial(Deferred.of, viewed.contents))


def run_whole(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On real memory. A deferred tensor that the operator changes is returned as itself."""
    filled: dict[int, tuple[Tensor, Deferred]] = {}

    def real_of(tensor: Deferred) -> Tensor:
        with torch.inference_mode(tensor.is_inference()) if torch.is_inference_mode_enabled() else as_kernel():
            real = tensor.filled()
        filled[id(real)] = real, tensor
        return real

    def given_back(tensor: Tensor) -> Tensor:
        if id(tensor) not in filled:
            return tensor
        wrapper = filled[id(tensor)][1]
        elements = wrapper.contents.elements
        assert elements is not None
        if storage_of(tensor) is not storage_of(elements) or (info.resizes and tensor.shape != wrapper.shape):
            raise Unsupported(
                f"{info.name} gave other memory to a result that is computed in tiles, such as the logits. "
                f"Use a new tensor, or {strategies('region')}."
            )
        wrapper.restride(tensor)
        return wrapper

    real_args, real_kwargs = map_tensors((args, kwargs), real_of, Deferred)
    result = info.func(*real_args, **real_kwargs)
    return map_tensors(result, given_back) if info.writes or torch.Tag.inplace_view in info.func.tags else result
