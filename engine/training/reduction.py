"""What a loss is the mean of, which decides how the losses of a batch's parts add up to the whole batch's."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..batches.containers import tensors_by_keys, tensors_in
from .label_tracing import LossCall, Recipe

IGNORED_LABEL = -100
_LABEL_KEYS = ("labels", "label", "targets", "target")
_LABELS_AT_ONCE = 2**16  # Counting is not watched by the runtime, and an image has a label for each pixel.


@dataclass(frozen=True)
class Reduction:
    over: str = "labels"  # a mean over "labels" or "samples", or a "sum"
    ignore_index: int = IGNORED_LABEL
    is_shifted: bool = False  # the output at one position predicts the label at the next
    recipe: Recipe | None = None
    class_weights: Sequence[float] | None = None
    is_guessed: bool = False  # the loss has several targets for each sample, and no recipe for them

    def count(self, data: Any) -> float | None:
        """What the batch's loss divides by, or None if that is its samples."""
        labels = self._targets(data) if self.over == "labels" else None
        if labels is None:
            return None
        return sum(self._weigh(part.long().cpu()) for part in labels.flatten().split(_LABELS_AT_ONCE))

    def _weigh(self, labels: Tensor) -> float:
        counted = labels[labels != self.ignore_index]
        if self.class_weights is None:
            return len(counted)
        weights = torch.tensor(self.class_weights, dtype=torch.float64)
        return float(weights[counted.clamp(0, len(weights) - 1)].sum())  # The loss names one that is out of range.

    def outline(self) -> dict[str, Any]:
        """The fields that a process needs which scores outputs, and counts no labels."""
        return {"over": self.over, "ignore_index": self.ignore_index, "is_shifted": self.is_shifted}

    def _targets(self, data: Any) -> Tensor | None:
        if self.recipe is not None:
            with contextlib.suppress(KeyError):  # This batch has other keys than the watched one.
                return self.recipe.make(dict(tensors_by_keys(data)))
        labels = labels_of(data)
        if labels is None or labels.is_floating_point() or labels.dtype == torch.bool:
            return None
        return labels[..., 1:] if self.is_shifted else labels


def labels_of(data: Any) -> Tensor | None:
    labels = next((data[key] for key in _LABEL_KEYS if key in data), None) if isinstance(data, Mapping) else data[1]
    return labels if isinstance(labels, Tensor) else None


def find_reduction(calls: Sequence[LossCall], loss: Tensor, data: Any, declared: Any, ignore_index: Any) -> Reduction:
    """From the calls that one pass made for its ``loss``, and the reduction and ignored label that its maker declares.

    Of several losses over classes, the one with the most targets decides.
    """
    is_sum = declared == "sum" or any(call.reduction == "sum" and call.is_last(loss) for call in calls)
    call = max(calls, key=lambda call: call.targets, default=None)
    if call is None or not call.targets:
        has_mean = any(call.reduction in ("mean", "batchmean") for call in calls)
        over = "sum" if is_sum else "samples" if has_mean or declared == "batchmean" else "labels"
        return Reduction(over, ignore_index if isinstance(ignore_index, int) else IGNORED_LABEL)
    over = "sum" if is_sum else "samples" if declared == "batchmean" else "labels"
    weights = call.class_weights if call.reduction == "mean" else None
    if call.recipe is not None:
        return Reduction(over, call.ignore_index, call.recipe.is_shifted, call.recipe, weights)
    labels = labels_of(data)
    is_shifted = labels is not None and labels.dim() == 2 and call.targets == labels.numel() - len(labels)
    samples = next((len(tensor) for tensor in tensors_in(data) if tensor.dim()), 0)
    return Reduction(over, call.ignore_index, is_shifted, None, weights, over == "labels" and call.targets > samples)
