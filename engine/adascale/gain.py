"""Estimate AdaScale's gain from squared gradient norms (Johnson et al., "AdaScale SGD", ICML 2020). No torch.

A *window* is the n gradients behind one update: every pass of every rank. It gives two numbers per parameter group:

    L = the sum of the n gradients' squared norms        T = the squared norm of their mean

Both are for gradients as one pass alone would give them, so the caller first undoes any loss divisor or loss scale.

Invariant: the averages are always finite, so every gain lies between 1 and the scale.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..spec.errors import ConfigError

VARIANCE_FLOOR = 1e-6


def default_smoothing(gradients: int) -> float:
    """Average over about a thousand gradients."""
    return max(1 - gradients / 1000, 0.0)


@dataclass
class _Average:
    value: float
    total: float = 0.0  # the biased average, or the plain sum while warming up
    weight: float = 0.0

    def add_debiased(self, sample: float, smoothing: float) -> None:
        self.total = smoothing * self.total + (1 - smoothing) * sample
        self.weight = smoothing * self.weight + (1 - smoothing)
        self.value = self.total / self.weight

    def add_after_warmup(self, sample: float, smoothing: float, count: int) -> None:
        """The paper's appendix B.3: a plain mean until there are as many samples as the average remembers."""
        if count < 1 / (1 - smoothing):
            self.total += sample
            self.value = self.total / count
        else:
            self.value = smoothing * self.value + (1 - smoothing) * sample


@dataclass
class _Group:
    variance: _Average = field(default_factory=lambda: _Average(0.0))  # of the gradient at the base batch size
    signal: _Average = field(default_factory=lambda: _Average(1.0))  # the squared norm of the true gradient


class GainEstimator:
    """Moving averages of gradient noise and signal, per parameter group.

    ``gradients`` is n for a full window (ranks times passes). ``scale`` defaults to it, and ``smoothing`` follows it.
    ``dropped`` counts the windows left out because they held an inf or a NaN.
    """

    def __init__(
        self,
        groups: int,
        gradients: int,
        scale: float | None = None,
        smoothing: float | None = None,
        debias_ewma: bool = True,
    ) -> None:
        self.scale = _checked_scale(gradients if scale is None else scale)
        self.smoothing = _checked_smoothing(default_smoothing(gradients) if smoothing is None else smoothing)
        self.debias_ewma = debias_ewma
        self.dropped = 0
        self._samples = 0
        self._groups = [_Group() for _ in range(groups)]

    def __len__(self) -> int:
        return len(self._groups)

    def add_group(self) -> None:
        self._groups.append(_Group())

    def update(self, local: Sequence[float], total: Sequence[float | None], gradients: int) -> bool:
        """Take one window: L and T for each group, and its true n, which is smaller for a short window.

        A group whose T is None had no gradient, and keeps its averages. All groups keep them if n is 1, or if any
        figure is not finite. Returns whether the averages moved. Every rank must pass the same figures.
        """
        measured = [
            (g, sum_, mean) for g, sum_, mean in zip(self._groups, local, total, strict=True) if mean is not None
        ]
        if not all(math.isfinite(sum_ + mean) for _, sum_, mean in measured):
            self.dropped += 1
            return False
        if gradients < 2 or not measured:
            return False
        self._samples += 1
        for group, sum_, mean in measured:
            variance = self.scale / (gradients - 1) * (sum_ / gradients - mean)
            signal = mean - variance / self.scale
            self._add(group.variance, max(float(variance), VARIANCE_FLOOR))
            self._add(group.signal, max(float(signal), 0.0))
        return True

    def gain(self, group: int | None = None) -> float:
        """One group's gain, which scales its rate, or the overall gain, which advances the schedule."""
        return self.gain_over(range(len(self)) if group is None else [group])

    def gain_over(self, groups: Iterable[int]) -> float:
        """The gain of some groups taken together."""
        chosen = [self._groups[index] for index in groups]
        variance = sum(group.variance.value for group in chosen)
        signal = sum(group.signal.value for group in chosen)
        if not variance:
            return 1.0
        return min((variance + signal) / (variance / self.scale + signal), self.scale)

    def set_scale(self, scale: float, update_estimate: bool = True) -> None:
        scale = _checked_scale(scale)
        if update_estimate:
            for group in self._groups:
                group.variance.value *= self.scale / scale
                group.variance.total *= self.scale / scale
        self.scale = scale

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, lists and dicts, which JSON and ``torch.load`` both accept."""
        return {
            "scale": self.scale,
            "smoothing": self.smoothing,
            "debias_ewma": self.debias_ewma,
            "dropped": self.dropped,
            "samples": self._samples,
            "groups": [asdict(group) for group in self._groups],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["groups"]) != len(self):
            raise ConfigError(
                f"The saved AdaScale state has {len(state['groups'])} parameter groups and this optimizer has "
                f"{len(self)}. Build it with the same groups before loading."
            )
        self.scale, self.smoothing = _checked_scale(state["scale"]), _checked_smoothing(state["smoothing"])
        self.debias_ewma, self.dropped, self._samples = state["debias_ewma"], state["dropped"], state["samples"]
        self._groups = [_Group(_Average(**g["variance"]), _Average(**g["signal"])) for g in state["groups"]]

    def _add(self, average: _Average, sample: float) -> None:
        if self.debias_ewma:
            average.add_debiased(sample, self.smoothing)
        else:
            average.add_after_warmup(sample, self.smoothing, self._samples)


def _checked_scale(scale: float) -> float:
    if not 1 <= scale < math.inf:
        raise ConfigError(
            f"AdaScale's scale={scale} must be 1 or more: it is this batch size over the one the schedule is tuned for."
        )
    return float(scale)


def _checked_smoothing(smoothing: float) -> float:
    if not 0 <= smoothing < 1:
        raise ConfigError(f"AdaScale's smoothing={smoothing} must be at least 0 and below 1, such as 0.99.")
    return float(smoothing)
