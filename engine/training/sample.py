"""End a chat run with the answer to one validation question, before and after training.

It is a courtesy: where memory or time is short it is cut or left out, and it never ends a run.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from torch import Tensor

from ..control.dry_run import in_fork
from ..data.records import shown
from ..models.kinds import has_adapter
from ..runtime.randomness import generators_kept
from ..saving.tensor_file import stored_tensors, write_tensors
from ..spec.budget import MIB
from ..spec.errors import BudgetTooSmall
from ..spec.progress import stage
from ..tasks.generation import Generating
from .scoring import evaluating
from .session import Session

_MOST_TOKENS, _SPARE_TOKENS = 64, 16
_SECONDS_BEFORE, _SECONDS_AFTER = 2.0, 30.0
_TOKENIZER_BYTES, _PER_FILE_BYTE = 16 * MIB, 28  # what loading one takes, with a margin
_SHOWN_CHARACTERS = 400

Answer = tuple[list[int], bool]  # its tokens, and whether it was cut short


class SampleAnswer:
    def __init__(self, session: Session) -> None:
        self._session, self._task = session, cast(Generating, session.task)
        self._sample = session.info.sample
        self._before: Answer | None = None
        self._adapter_file = session.folder / ".first-adapter.safetensors"

    def before_training(self) -> None:
        """An adapter is set aside, to answer at the end. A whole model has to answer now, and gets little time."""
        session, controller, model = self._session, self._session.controller, self._session.runner.model
        if not session.ranks.first or session.job.memory.strategy.name == "gpipe" or not hasattr(model, "generate"):
            self._sample = None
        if self._sample is None:
            return
        with self._at_best():
            if has_adapter(model):
                session.cleanup.callback(self._adapter_file.unlink, missing_ok=True)
                write_tensors(self._adapter_file, self._trained(), controller.managed)
            elif controller.device.type == "cpu":  # A fork leaves no memory behind that the plan has not counted.
                self._before = in_fork(controller, lambda: self._answer(_SECONDS_BEFORE))
            else:
                self._before = self._answer(_SECONDS_BEFORE)

    def show(self) -> None:
        """Call last: it puts an adapter's first weights back, and evicts tensors to make room for the tokenizer."""
        if self._sample is None:
            return
        with self._at_best(), stage("Answering a validation question", only_if_slow=True):
            after = self._answer(_SECONDS_AFTER)
            if has_adapter(self._session.runner.model):
                self._restore_adapter()
                self._before = self._answer(_SECONDS_AFTER)
            answers = {"Before": self._before, "After": after}
            self._make_room_for_tokenizer()
            texts = {"Question": self._sample.question}
            texts |= {name: self._task.decode(own[0]) + " ..." * own[1] for name, own in answers.items() if own}
            lines = (f"{name + ':':10}{shown(text, _SHOWN_CHARACTERS)}" for name, text in texts.items())
            self._session.console.say("\n".join(lines))

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._session.runner.model.named_parameters() if weight.requires_grad}

    def _restore_adapter(self) -> None:
        first = stored_tensors(self._adapter_file)
        with self._session.controller.managed():
            for name, weight in self._trained().items():
                first[name].read_into(weight)

    def _answer(self, seconds: float) -> Answer:
        assert self._sample
        session, task, unfinished = self._session, self._task, self._task.unfinished
        limit = task.generation.max_new_tokens or min(self._sample.answer_length + _SPARE_TOKENS, _MOST_TOKENS)
        with (
            evaluating(session.runner.model),
            generators_kept(session.controller.device),
            session.controller.unplanned(),
            session.objective.autocast(),
        ):
            [tokens] = task.generate(
                session.runner.model, [self._sample.prompt], max_new_tokens=limit, max_time=seconds
            )
        return tokens, task.unfinished > unfinished

    def _make_room_for_tokenizer(self) -> None:
        controller = self._session.controller
        if "tokenizer" in vars(self._task) or controller.device.type != "cpu":
            return
        files = Path(str(self._task.info.tokenizer)).iterdir()
        needed = _TOKENIZER_BYTES + _PER_FILE_BYTE * sum(file.stat().st_size for file in files)
        controller.limits.make_space(needed)
        if controller.runtime.device.used_bytes() + needed > controller.limits.process.ceiling:
            raise BudgetTooSmall("The budget has no room for the tokenizer.")

    @contextlib.contextmanager
    def _at_best(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Not every model that trains can generate.
            self._sample = None
            self._session.controller.limits.resume()
            self._session.console.say(f"No sample answer is shown. {shown(error, 200)}")
