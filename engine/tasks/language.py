"""Tasks of language models, whose rows ``data=text`` and ``data=chat`` make."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ..data.tokens import IGNORED
from .generation import Generating
from .task import Task


class CausalLM(Generating):
    name, head, peft_type = "causal_lm", "ForCausalLM", "CAUSAL_LM"


class Chat(CausalLM):
    name, context = "chat", 512

    def exchanges(self, batch: Mapping[str, Any]) -> list[tuple[list[int], str]]:
        """The last answer of each conversation."""
        found = []
        for row, (tokens, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)):
            positions = batch["position_ids"][row].tolist() if "position_ids" in batch else [0]
            starts = [at for at, position in enumerate(positions) if not position]
            for start, end in itertools.pairwise([*starts, len(tokens)]):
                if answer := _last_answer(labels[start:end]):
                    written = tokens[start + answer.start : start + answer.stop]
                    found.append((tokens[start : start + answer.start], self.decode(written)))
        return found


class MaskedLM(Task):
    name, head = "masked_lm", "ForMaskedLM"


class QuestionAnswering(Task):
    name, head, peft_type = "question_answering", "ForQuestionAnswering", "QUESTION_ANS"


def _last_answer(labels: Sequence[int]) -> range:
    stop = max((at + 1 for at, label in enumerate(labels) if label != IGNORED), default=0)
    return range(max((at + 1 for at in range(stop) if labels[at] == IGNORED), default=0), stop)
