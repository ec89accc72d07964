"""The dynamic loss scale that keeps fp16 gradients away from both ends of their range."""

from dataclasses import dataclass

GROWTH_INTERVAL = 1000
HYSTERESIS = 2
LOWEST, HIGHEST = 1.0, 2.0**32


@dataclass
class LossScale:
    """Always a power of two, so that scaling and unscaling round nothing."""

    value: float = 2.0**16
    clean_steps: int = 0
    overflows: int = 0  # since the scale last grew

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.clean_steps = 0
            self.overflows += 1
            if self.overflows >= HYSTERESIS:
                self.value = max(self.value / 2, LOWEST)
            return
        self.clean_steps += 1
        if self.clean_steps == GROWTH_INTERVAL:
            self.clean_steps = self.overflows = 0
            self.value = min(self.value * 2, HIGHEST)
