"""Direct preference optimization (Rafailov et al., 2023): raise a chosen answer's probability over a rejected one's.

The loss needs one number per pair of the reference model: how much more likely it finds the chosen answer. Those are
measured on the model itself before it is trained, so there is no second copy, and no second forward in a step.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.tokens import IGNORED
from ..spec.checks import positive
from ..spec.errors import ConfigError
from .language import Chat
from .task import Ratios, logits_of


class DPOLoss:
    def __init__(self, beta: float = 0.1, optimizer_defaults: object = None) -> None:
        """``optimizer_defaults`` is for the model options, which read it."""
        self.beta = positive("loss.beta", beta)

    def __call__(self, gains: Tensor) -> Tensor:
        """``gains`` are each pair's log-odds of the chosen answer, less those under the reference."""
        return -F.logsigmoid(self.beta * gains).mean()


class Preference(Chat):
    """A batch has ``input_ids`` and ``labels`` of shape (pairs, 2, length), so that no micro-batch splits a pair."""

    name, has_reference = "preference", True
    metrics = ("reward_accuracy", "reward_margin")

    def start(self, criterion: Any, device: torch.device) -> None:
        self._criterion = criterion
        self._reference = torch.zeros(self.info.pairs, device=device)
        self.log_odds = numpy.full(self.info.pairs, numpy.nan, numpy.float32)  # the same on the host; NaN until set
        self._passes: list[tuple[Tensor, Tensor]] = []  # the pairs and their gains
        self._recorded: dict[int, float] | None = None

    def check_config(self, overrides: Mapping[str, Any]) -> None:
        if key := next((key for key, rate in overrides.items() if re.search("dropout|pdrop", key) and rate), None):
            raise ConfigError(f"DPO turns the model's dropout off, and would ignore model.config.{key}. Remove it.")

    def prepare(self, model: nn.Module) -> None:
        """Under dropout the model would differ from its reference before it is trained. An adapter's own stays on."""
        model.eval()
        for name, module in model.named_modules():
            if name.endswith("lora_dropout"):
                module.train()

    def inputs(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"input_ids": batch["input_ids"].flatten(0, 1)}

    def loss(self, output: Any, batch: Mapping[str, Any]) -> Tensor:
        # The labels are shifted, and not the logits, which would be copied.
        labels = F.pad(batch["labels"][..., 1:], (0, 1), value=IGNORED)
        losses = F.cross_entropy(logits_of(output).float().flatten(0, 1), labels.flatten(), reduction="none")
        chosen, rejected = losses.view(labels.shape).sum(-1).unbind(1)
        gains = rejected - chosen - self._reference[batch["pair"]]
        self._passes.append((batch["pair"], gains.detach()))
        return self._criterion(gains)

    @contextmanager
    def recording(self) -> Iterator[dict[int, float]]:
        """The gain of each pair that is scored within this. Until its reference is set, that is its log-odds."""
        self.begin_step()
        self._recorded = {}
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def set_reference(self, pairs: numpy.ndarray, log_odds: numpy.ndarray) -> None:
        self.log_odds[pairs], device = log_odds, self._reference.device
        self._reference[torch.tensor(pairs, device=device)] = torch.tensor(self.log_odds[pairs], device=device)

    def measure(self, output: Any, batch: Any) -> Ratios:
        return self.measure_step()

    def begin_step(self) -> None:
        self._passes.clear()

    def measure_step(self) -> Ratios:
        # By pair, since a pipeline may run a pass again for its backward.
        gains = {pair: gain for own in self._passes for pair, gain in zip(*map(Tensor.tolist, own), strict=True)}
        self._passes.clear()
        if self._recorded is not None:
            self._recorded |= gains
        return {
            "reward_accuracy": (sum(gain > 0 for gain in gains.values()), len(gains)),
            "reward_margin": (self._criterion.beta * sum(gains.values()), len(gains)),
        }

    def exchanges(self, batch: Mapping[str, Any]) -> list[tuple[list[int], str]]:
        return super().exchanges({name: batch[name][:, 0] for name in ("input_ids", "labels")})
