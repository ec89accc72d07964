"""Step times, in constant memory however long the run."""

import statistics
from collections import deque

WARM_UP_STEPS = 3
REMEMBERED_STEPS = 1000


class Speed:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=REMEMBERED_STEPS)
        self._steps = 0
        self._samples = 0
        self._seconds = 0.0

    def add(self, samples: int, seconds: float) -> None:
        """Until a step after the warm-up has run, the latest one stands for them all."""
        if self._steps <= WARM_UP_STEPS:
            self._recent.clear()
            self._samples, self._seconds = 0, 0.0
        self._steps += 1
        self._recent.append(seconds)
        self._samples += samples
        self._seconds += seconds

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self._recent) if self._recent else None

    @property
    def samples_per_second(self) -> float | None:
        return self._samples / self._seconds if self._seconds else None
