"""Pair a model's outputs with their labels, for the accuracy and the other metrics."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..tasks.task import Ratios, logits_of
from .reduction import Reduction, labels_of


@dataclass
class Score:
    """Sums, so that scores add up across batches and processes."""

    loss: float = 0.0  # each loss times its factor
    ratios: Ratios = field(default_factory=dict)

    def __add__(self, other: "Score") -> "Score":
        ratios = dict(self.ratios)
        for name, (numerator, denominator) in other.ratios.items():
            before = ratios.get(name, (0, 0))
            ratios[name] = (before[0] + numerator, before[1] + denominator)
        return Score(self.loss + other.loss, ratios)

    def over(self, ranks: Ranks) -> "Score":
        """The sum of every process's."""
        return sum((Score(*own) for own in ranks.gather((self.loss, self.ratios))), Score())

    def values(self) -> dict[str, float]:
        return {name: top / bottom if bottom else 0.0 for name, (top, bottom) in self.ratios.items()}


@dataclass(frozen=True)
class Predictions:
    """Either scores with their classes last and a class index for each, or outputs and targets of one shape."""

    outputs: Tensor
    targets: Tensor
    counted: Tensor | None = None  # with classes, which targets are not ignored

    def hits(self) -> tuple[int, int]:
        """Right predictions, and labels."""
        if self.counted is None:
            return 0, 0
        return int(((self.outputs.argmax(-1) == self.targets) & self.counted).sum()), int(self.counted.sum())

    def rows(self) -> tuple[Tensor, Tensor]:
        """A row for each label that counts, or for each sample."""
        if self.counted is not None:
            return self.outputs[self.counted].float(), self.targets[self.counted].long()
        outputs, targets = (tensor.reshape(len(tensor), -1).squeeze(1) for tensor in (self.outputs, self.targets))
        return outputs.float(), targets


def predictions_of(output: Any, data: Any, reduction: Reduction) -> Predictions | None:
    """None where the output has no scores that plainly belong to the batch's labels."""
    logits, labels = logits_of(output), labels_of(data)
    if not isinstance(logits, Tensor) or labels is None or not logits.dim() or not labels.dim():
        return None
    if logits.dim() > 1 and not labels.is_floating_point():
        # PyTorch's losses have the classes second, and models that compute their own loss have them last.
        axes = (logits.dim() - 1, 1) if isinstance(data, Mapping) else (1, logits.dim() - 1)
        for scores in (logits.movedim(axis, -1) for axis in axes):
            if scores.shape[:-1] == labels.shape and scores.shape[-1] > 1:
                if reduction.is_shifted and labels.dim() > 1:
                    scores, labels = scores[..., :-1, :], labels[..., 1:]
                return Predictions(scores, labels, labels != reduction.ignore_index)
    return Predictions(logits, labels) if len(logits) == len(labels) and logits.numel() == labels.numel() else None


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()  # some modules undo in train() what they did in eval()
        for module, training in modes:
            module.training = training
