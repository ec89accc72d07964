"""Learning-rate schedules: each gives a factor on the rate from the step, counted from 0, and the run's length.

A schedule holds no state, so a resumed run needs only its step count.
"""

import math
from collections.abc import Callable

from ..spec.errors import ConfigError

Schedule = Callable[[int, int], float]


def constant() -> Schedule:
    return lambda step, total: 1.0


def cosine(warmup_steps: float = 0, final_factor: float = 0.0) -> Schedule:
    return _decaying(lambda done: (1 + math.cos(math.pi * done)) / 2, warmup_steps, final_factor)


def linear(warmup_steps: float = 0, final_factor: float = 0.0) -> Schedule:
    return _decaying(lambda done: 1 - done, warmup_steps, final_factor)


def _decaying(left: Callable[[float], float], warmup_steps: float, final_factor: float) -> Schedule:
    """Rise linearly over the warm-up, a count or a share, then fall to ``final_factor`` and stay there."""
    if warmup_steps < 0:
        raise ConfigError(f"scheduler.warmup_steps={warmup_steps} must be 0 or more.")
    if not 0 <= final_factor <= 1:
        raise ConfigError(f"scheduler.final_factor={final_factor} must be between 0 and 1.")

    def factor(step: int, total: int) -> float:
        warmup = math.ceil(round(warmup_steps * total, 6)) if warmup_steps < 1 else warmup_steps
        if step < warmup:
            return (step + 1) / warmup
        return final_factor + (1 - final_factor) * left(min(1.0, (step - warmup) / max(1, total - warmup)))

    return factor


def step(every: int = 30, gamma: float = 0.1) -> Schedule:
    """Multiply the rate by ``gamma`` once per ``every`` steps."""
    if every < 1:
        raise ConfigError(f"scheduler.every={every} must be 1 or more.")
    if not gamma > 0:
        raise ConfigError(f"scheduler.gamma={gamma} must be above 0.")
    return lambda step, total: gamma ** (step // every)
