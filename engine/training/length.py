"""How long a run is: when it ends, how far along it is, and the length that its schedule spans."""

import math

from ..batches.iterator import batch_count
from .session import Session
from .state import RunState

DEFAULT_STEPS = 100


class Length:
    """``steps`` wins over ``epochs``. With ``invariant_steps`` beside either, the first to be reached ends the run."""

    def __init__(self, session: Session) -> None:
        job, estimator = session.job, session.state.estimator
        self._invariant_steps = job.invariant_steps
        self._epochs = job.epochs if job.steps is None else None
        self.steps = DEFAULT_STEPS if (job.steps, job.epochs, job.invariant_steps) == (None, None, None) else job.steps
        self.schedule_steps = self.steps or 0
        if self._epochs is not None:
            batches, width = batch_count(session.train), session.runner.shard.width
            self.steps = self._epochs * math.ceil(batches / width)
            # Under AdaScale the schedule is that of the run at scale 1, which takes more steps for the same epochs.
            self.schedule_steps = self._epochs * math.ceil(batches * (estimator.scale if estimator else 1) / width)
        if job.invariant_steps is not None:
            self.schedule_steps = job.invariant_steps

    @property
    def by_epochs(self) -> bool:
        return self._epochs is not None

    def reached(self, state: RunState) -> bool:
        if self._invariant_steps is not None and state.schedule_step >= self._invariant_steps:
            return True
        if self._epochs is not None:
            return state.position.epoch >= self._epochs
        return self.steps is not None and state.step >= self.steps

    def share_done(self, state: RunState) -> float:
        by_steps = state.step / self.steps if self.steps else 0.0
        by_invariant_steps = state.schedule_step / self._invariant_steps if self._invariant_steps else 0.0
        return min(1.0, max(by_steps, by_invariant_steps))

    def label(self, state: RunState) -> str:
        if self._invariant_steps is not None:
            return f"step {state.step} ({int(state.schedule_step)}/{self._invariant_steps} scale-invariant)"
        return f"step {state.step}/{self.steps}"
