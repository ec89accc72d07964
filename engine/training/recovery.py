"""Save the finished steps before an error ends the run.

Invariant: a checkpoint holds the state between two steps, never a part of an update.
"""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from ..runtime.randomness import generator_state, restore_generators
from ..spec.errors import TightfitError, causes_of
from .resuming import save_session
from .session import Session

_SMALL_BUFFER = 64 * 1024  # Running statistics are smaller; a larger buffer is mostly a constant table.


class Recovery:
    def __init__(self, session: Session) -> None:
        self._session, self._state, self._ranks = session, session.state, session.ranks
        self.saved: Path | None = None  # what to resume from
        self.saved_step = 0

    def save(self) -> None:
        if self.saved is None or self.saved_step != self._state.step:
            save_session(self._session)
            self.saved, self.saved_step = self._session.folder, self._state.step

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
    def during_a_step(self, reads_data: bool) -> Iterator[None]:
        """Take back a step that has updated nothing yet, and its buffers too if it ``reads_data`` between passes."""
        session = self._session
        state, generators = self._state.to_json(), generator_state(session.controller.device)
        buffers = self._copy_buffers() if reads_data else {}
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
        """Saving takes every process, and there must be a step that is not saved yet."""
        return (self._ranks.size == 1 or error is self._ranks.agreed) and self._state.step > self.saved_step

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

    def _held_buffers(self) -> dict[str, Tensor]:
        runner = self._session.runner
        return {name: buffer for name, buffer in runner.model.named_buffers() if runner.holds(name)}

    def _copy_buffers(self) -> dict[str, Tensor]:
        with self._session.controller.managed():
            held = self._held_buffers().items()
            return {name: b.clone() for name, b in held if b.numel() * b.element_size() <= _SMALL_BUFFER}

    def _put_back(self, copies: dict[str, Tensor]) -> None:
        is_exact = True
        with self._session.controller.managed():
            for name, buffer in self._held_buffers().items():
                if name in copies and copies[name].shape == buffer.shape:
                    buffer.detach().copy_(copies[name])
                else:
                    is_exact = False
        if not is_exact:
            self._session.console.warn("The step was cut short, so the saved buffers may have seen a part of it.")
