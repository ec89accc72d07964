"""Decide when a checkpoint is saved: as ``save_every`` says, at the end, and before an error ends the run.

Invariant: a checkpoint holds the state between two steps, never a part of an update.
"""

import contextlib
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from ..control.buffers import SavedBuffers
from ..runtime.randomness import generator_state, restore_generators
from ..saving.checkpoints import prune
from ..saving.plain_state import has_changed
from ..saving.staging import DiskFull
from ..spec.errors import BudgetTooSmall, TightfitError, causes_of
from ..spec.paths import checkpoint_path
from ..spec.progress import stage
from .resuming import describe_lost, save_session
from .session import Session


class Recovery:
    def __init__(self, session: Session) -> None:
        self._session, self._state, self._ranks = session, session.state, session.ranks
        self.saved: Path | None = None  # what to resume from
        self.saved_step = 0
        self._every, self._tried_at = session.job.save_every, time.monotonic()
        self._has_named_lost = False

    def resumed(self, folder: Path | None) -> None:
        self.saved, self.saved_step, self._has_named_lost = folder, self._state.step, True

    def save(self) -> None:
        if self.saved is None or self.saved_step != self._state.step:
            self._save(spare_the_disk=False)

    def save_if_due(self) -> None:
        if isinstance(self._every, timedelta):
            is_due = self._ranks.max([time.monotonic() - self._tried_at >= self._every.total_seconds()])[0]
        else:
            is_due = self._every is not None and self._state.step % self._every == 0
        # A checkpoint of weights that are no longer numbers would push out the last good one.
        if is_due and not self._state.bad_losses:
            self._save_or_warn()

    @contextlib.contextmanager
    def saving_last(self) -> Iterator[None]:
        """Around saving the final weights. A checkpoint comes first, and its failure is raised only after them."""
        try:
            self._save_last()
        except TightfitError as error:
            if not self._is_shared(error):
                raise
            for cause in causes_of(error):
                traceback.clear_frames(cause.__traceback__)
            yield
            error.args = (f"The weights are in {self._session.folder / 'weights'}, with no last checkpoint. {error}",)
            self._ranks.raise_together(error)
        with self.between_steps():
            yield

    def _save_last(self) -> None:
        """So that the run can be extended. Checkpoints by time were insurance, and are not needed beside this one."""
        folder, step = self._session.folder, self._state.step
        is_saved = self.saved_step == step and self._ranks.max([checkpoint_path(folder, step).exists()])[0]
        is_saved = is_saved or (self._every is not None and self._save_or_warn())
        if is_saved and isinstance(self._every, timedelta) and self._ranks.first:
            prune(folder, step, keep=1)

    def _save_or_warn(self) -> bool:
        """Training matters more than its insurance. Only a user who asked for steps is stopped by unsavable state."""
        try:
            self._save(spare_the_disk=True)
        except TightfitError as error:
            may_go_on = isinstance(error, DiskFull) or isinstance(self._every, timedelta)
            if not (may_go_on and self._is_shared(error)) or isinstance(error, BudgetTooSmall):
                raise
            self._session.console.warn(f"Step {self._state.step} has no checkpoint, and the run goes on. {error}")
            return False
        finally:
            self._tried_at = time.monotonic()
        return True

    def _save(self, spare_the_disk: bool) -> None:
        with stage("Saving a checkpoint", only_if_slow=True):
            lost = save_session(self._session, spare_the_disk)
        self.saved, self.saved_step = self._session.folder, self._state.step
        if lost and not self._has_named_lost:
            self._has_named_lost = True
            self._session.console.warn(describe_lost(lost))

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around work that leaves the run's state alone."""
        try:
            yield
        except TightfitError as error:
            if self._can_save(error):
                self._save_before(error)
            raise

    @contextlib.contextmanager
    def during_a_step(self, may_stop_midway: bool) -> Iterator[None]:
        """Take back a step that has updated nothing yet, and its buffers too if it ``may_stop_midway``."""
        session = self._session
        state, generators = self._state.to_json(), generator_state(session.controller.device)
        buffers = None
        if may_stop_midway:
            with session.controller.managed():
                buffers = SavedBuffers(self._held_buffers)
        try:
            yield
        except TightfitError as error:
            if not self._can_save(error):
                raise
            if self._ranks.max([session.controller.has_updated])[0]:
                session.console.warn("The step was cut short during its update, so no checkpoint was saved.")
                raise
            self._state.load(state)
            restore_generators(generators, session.controller.device)
            self._put_back(buffers)
            self._save_before(error)

    def _can_save(self, error: TightfitError) -> bool:
        return self._is_shared(error) and self._state.step > self.saved_step

    def _is_shared(self, error: TightfitError) -> bool:
        """Whether every process has raised it, so that they can still act together."""
        return self._ranks.size == 1 or error is self._ranks.agreed

    def _save_before(self, error: TightfitError) -> NoReturn:
        for cause in causes_of(error):
            traceback.clear_frames(cause.__traceback__)  # they hold a pass's activations
        try:
            self.save()
        except Exception as failure:  # as on a GPU that the error has left unusable
            if self._ranks.size > 1 and failure is not self._ranks.agreed:
                raise
            self._session.console.warn(f"No checkpoint could be saved: {failure}")
        self._ranks.raise_together(error)

    def _held_buffers(self) -> list[tuple[str, Tensor]]:
        runner = self._session.runner
        return [(name, buffer) for name, buffer in runner.model.named_buffers() if runner.holds(name)]

    def _put_back(self, buffers: SavedBuffers | None) -> None:
        assert self._state.origin
        with self._session.controller.managed():
            is_exact = buffers.restore() if buffers else not self._held_buffers()
            is_exact &= not has_changed(self._session.runner.model, self._state.origin.plain)
        if not is_exact:
            self._session.console.warn("The step was cut short: saved buffers or attributes may hold a part of it.")
