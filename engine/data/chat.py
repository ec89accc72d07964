"""``data=chat``: conversations as tokens, of which only the answers' count in the loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from ..spec.text import read_text
from ..tasks.language import Chat
from ..tasks.task import Encoded
from .answers import encode_chats, tokens_of
from .checks import require_flags, require_path, require_task
from .conversations import COLUMNS, QUESTIONS, read_question
from .corpus import Corpus, Part, counted, padded_width
from .info import DataInfo, Sample, Saved
from .packing import pack as pack_rows
from .records import Record, folded
from .templates import Template
from .tokenizer import Tokens, context_for, keep_files, load_tokenizer
from .tokens import IGNORED
from .unlabelled import Unlabelled, texts_to_predict

# It adds no token to a vocabulary, so any base model can learn it.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ (eos_token or '') if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


class Chats(Dataset):
    """Rows of one conversation each or, packed, of several that ``position_ids`` keep apart."""

    def __init__(self, part: Part, info: DataInfo) -> None:
        self._store, self._numbers, lengths = part.store, part.numbers, part.lengths()
        self._starts: numpy.ndarray | None = None
        if info.is_packed:
            rows = pack_rows(lengths, info.context)
            order = numpy.argsort(rows, kind="stable")
            self._numbers, self._starts = part.numbers[order], numpy.concatenate([[0], numpy.bincount(rows).cumsum()])
            lengths = numpy.add.reduceat(lengths[order], self._starts[:-1])
        self.info = replace(info, lengths=lengths)

    def __len__(self) -> int:
        return len(self._numbers) if self._starts is None else len(self._starts) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        start, end = (index, index + 1) if self._starts is None else self._starts[index : index + 2]
        sequences = [self._store[number] for number in self._numbers[start:end]]
        row = row_of(numpy.concatenate(sequences))
        if self._starts is not None:
            row["position_ids"] = torch.cat([torch.arange(len(sequence)) for sequence in sequences])
        return row

    def collate_fn(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
        batch = padded_rows(rows, self.info)
        # With a key-value cache, transformers does not look for sequences in position_ids.
        return batch if self._starts is None else {**batch, "use_cache": False}


def row_of(sequence: numpy.ndarray) -> dict[str, torch.Tensor]:
    row = {"input_ids": tokens_of(sequence), "labels": numpy.where(sequence >= 0, sequence, IGNORED)}
    return {name: torch.from_numpy(values) for name, values in row.items()}


def padded_rows(rows: list[dict[str, torch.Tensor]], info: DataInfo) -> dict[str, torch.Tensor]:
    """Padding is on the right, where a causal model never looks, so batches need no attention mask."""
    width = padded_width(max(len(row["labels"]) for row in rows), info.context)
    # Any token will do, and a padding token that was added to the tokenizer alone has no embedding.
    fills = {"input_ids": min(info.padding or 0, info.vocabulary - 1), "labels": IGNORED, "position_ids": 0}
    batch = {name: torch.full((len(rows), width), fills[name]) for name in rows[0]}
    for number, row in enumerate(rows):
        for name, values in row.items():
            batch[name][number, : len(values)] = values
    return batch


def load(
    path: str | None,
    tokenizer: str | None,
    length: int | None = None,
    *,
    val_path: str | None = None,
    val_fraction: float | None = None,
    pack: bool = False,
    template: str | None = None,
    add_tokens: Tokens = None,
    label: str | None = "label",
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    saved: Saved | None = None,
) -> dict[str, Chats] | Unlabelled:
    """``task`` is the model's."""
    require_task("chat", task, "causal_lm")
    require_flags("data", pack=pack)
    if saved and saved.predicts:
        return to_answer(saved, length, partial(Corpus, path, None, 0, subset, split, encoding))
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding)
    encoder = open_chat_tokenizer(tokenizer, template, add_tokens)
    info = chat_info(Chat, encoder, length)
    verdicts = () if label is None else (folded(label), "kto_tag")
    columns = replace(COLUMNS, optional=COLUMNS.optional + verdicts)
    settings = [info.task, info.tokenizer, info.context, label]
    parts = corpus.encode(columns, partial(encode_chats, encoder, info.context, verdicts), settings)
    info = replace(
        info, vocabulary=corpus.largest_token + 1, is_packed=pack, sample=sample_of(parts.get("val"), encoder)
    )
    del encoder  # or its tables would count against the budget for the whole run

    datasets = {name: Chats(part, info) for name, part in parts.items()}
    train = datasets["train"]
    share = parts["train"].lengths().sum() / (len(train) * info.context)
    packed = f"Packed into {counted(len(train), 'row')} of {info.context} tokens, {share:.0%} full."
    endless = "Neither the template nor the tokenizer has an end token, so the model will not learn to stop."
    train.info = replace(train.info, summary=corpus.summary(parts, endless * (info.end_token is None), packed * pack))
    trim_heap()
    return datasets


def open_chat_tokenizer(name: object, template: str | None = None, add_tokens: Tokens = None) -> Any:
    tokenizer = load_tokenizer(name, add_tokens)
    if template == "plain":
        tokenizer.chat_template = PLAIN_TEMPLATE
    elif template is not None:
        path = require_path("data.template", template, "a file with a Jinja chat template, or to plain")
        tokenizer.chat_template = read_text(path)
    if not tokenizer.chat_template:
        raise ConfigError(
            f"The tokenizer {tokenizer.name_or_path} has no chat template. Choose the model's instruct version, "
            "or add data.template=plain, or data.template=FILE with a Jinja template."
        )
    return tokenizer


def chat_info(task: type[Chat], tokenizer: Any, length: int | None) -> DataInfo:
    """What is known before any row is read."""
    return DataInfo(
        task=task.name,
        tokenizer=str(keep_files(tokenizer)),
        context=context_for(tokenizer, length, task.context, least=2),
        padding=tokenizer.pad_token_id,
        end_token=Template(tokenizer).end_token,
    )


def sample_of(validation: Part | None, tokenizer: Any) -> Sample | None:
    """The first question that is validated on."""
    if validation is None:
        return None
    sequence = validation.store[validation.numbers[0]]
    prompt = tokens_of(sequence[: numpy.argmax(sequence >= 0)]).tolist()
    question = Template(tokenizer).last_question(tokenizer.decode(prompt, clean_up_tokenization_spaces=False))
    return Sample(question, prompt, int((sequence >= 0).sum()))


def to_answer(saved: Saved, length: int | None, source: Callable[[], Corpus]) -> Unlabelled:
    """For ``launch predict``. The saved tokenizer has the template that training used."""
    tokenizer = open_chat_tokenizer(saved.folder)
    task, template = Chat(chat_info(Chat, tokenizer, length)), Template(tokenizer)
    task.tokenizer = tokenizer

    def read(record: Record) -> Encoded | None:
        if (conversation := read_question(record)) is None:
            return None
        text = record.text(template.prompt(conversation), "the conversation")
        return Encoded(text, tokenizer.encode(text, add_special_tokens=False, verbose=False))

    return texts_to_predict(task, saved.prompt, source, QUESTIONS, read)
