"""``data=preference``: a prompt with a chosen and a rejected answer in each row, as two conversations."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..tasks.preference import Preference
from .answers import encode_renderings, example_of, tokens_of
from .chat import chat_info, open_chat_tokenizer, padded_rows, row_of, sample_of, to_answer
from .checks import require_task
from .conversations import COLUMNS, PREFERENCE, is_preference, read_conversation
from .corpus import CHARACTERS_PER_TOKEN, Corpus, Part, in_groups
from .info import DataInfo, Saved
from .records import Columns, Record
from .store import Tally
from .templates import Rendering, Template
from .tokenizer import Tokens
from .unlabelled import Unlabelled

_COLUMNS = Columns(
    layouts=(PREFERENCE,),
    optional=tuple(COLUMNS.names),
    advice="data=preference needs chosen and rejected, and a prompt unless those are whole conversations. Rename them.",
)


class Pairs(Dataset):
    """``first`` is the number of its first pair, among those of training and validation."""

    def __init__(self, part: Part, first: int, info: DataInfo) -> None:
        self._store, self._numbers, self._first = part.store, part.numbers.reshape(-1, 2), first
        self.info = replace(info, lengths=part.lengths().reshape(-1, 2).max(1))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        answers = [row_of(self._store[number]) for number in self._numbers[index]]
        return {"pair": self._first + index, "answers": answers}

    def collate_fn(self, pairs: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        rows = padded_rows([answer for pair in pairs for answer in pair["answers"]], self.info)
        batch = {name: tensor.unflatten(0, (-1, 2)) for name, tensor in rows.items()}
        return batch | {"pair": torch.tensor([pair["pair"] for pair in pairs])}


def load(
    path: str | None,
    tokenizer: str | None,
    length: int | None = None,
    *,
    val_path: str | None = None,
    val_fraction: float | None = None,
    template: str | None = None,
    add_tokens: Tokens = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    saved: Saved | None = None,
) -> dict[str, Pairs] | Unlabelled:
    require_task("preference", task, "causal_lm")
    if saved and saved.predicts:
        return to_answer(saved, length, partial(Corpus, path, None, 0, subset, split, encoding))
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding)
    encoder = open_chat_tokenizer(tokenizer, template, add_tokens)
    info = chat_info(Preference, encoder, length)
    parts = corpus.encode(_COLUMNS, partial(_encode, encoder, info.context), [info.task, info.tokenizer, info.context])
    info = replace(
        info,
        summary=corpus.summary(parts),
        vocabulary=corpus.largest_token + 1,
        sample=sample_of(parts.get("val"), encoder),
        pairs=sum(part.rows for part in parts.values()),
        checksum=zlib.crc32(b"".join(part.store.digest().encode() + part.numbers.tobytes() for part in parts.values())),
    )
    del encoder  # or its tables would count against the budget for the whole run
    trim_heap()
    return {name: Pairs(part, 0 if name == "train" else parts["train"].rows, info) for name, part in parts.items()}


def _encode(tokenizer: Any, length: int, records: Iterator[Record], tally: Tally) -> Iterator[list[numpy.ndarray]]:
    template = Template(tokenizer)

    def rendered() -> Iterator[tuple[Record, list[Rendering]]]:
        for record in records:
            chats = [read_conversation(record, name) for name in PREFERENCE] if is_preference(record) else []
            answers = [template.render(chat, length * CHARACTERS_PER_TOKEN, tally.notes) for chat in chats]
            if not (answers and all(answers)):
                tally.drop("without a question and both answers", record.place)
            elif any(len(renderings) > 1 for renderings in answers):
                raise record.error(
                    "an answer has several turns, and the chat template rewrites the earlier ones, so it has no one "
                    "probability. Move all but the last turn into the prompt, or set data.template."
                )
            else:
                record.text(answers[0][0].text + answers[1][0].text, "the conversation")  # tools reach it unchecked
                yield record, [*answers[0], *answers[1]]

    within = f"in the first {length} tokens, which model.context or data.length sets"
    for group in in_groups(rendered(), lambda item: sum(len(rendering.text) for rendering in item[1])):
        encoded = encode_renderings(tokenizer, [rendering for _, pair in group for rendering in pair])
        for record, renderings in group:
            whole = [next(encoded), next(encoded)]
            pair = [sequence[:length] for sequence in whole]
            if numpy.array_equal(whole[0], whole[1]):
                tally.drop("with the same answer twice", record.place)
            elif numpy.array_equal(pair[0], pair[1]) or not all((sequence >= 0).any() for sequence in pair):
                tally.drop(f"with no two answers that differ {within}", record.place)
            else:
                tally.cut += max(map(len, whole)) > length or any(rendering.is_cut for rendering in renderings)
                tally.largest_token = max(tally.largest_token, *(int(tokens_of(sequence).max()) for sequence in pair))
                tally.example = tally.example or (
                    f"The loss raises the first answer's tokens in [[ ]] over the second's, as in {record.place}:"
                    + "".join(f"\n  {example_of(tokenizer, sequence)}" for sequence in pair)
                )
                yield pair
