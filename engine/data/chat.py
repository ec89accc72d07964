"""``data=chat``: conversations as tokens, of which only the answers' count in the loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from ..spec.text import read_text
from .answers import encode_chats, tokens_of
from .checks import require_counts, require_flags, require_path, require_task
from .conversations import COLUMNS
from .corpus import Corpus, Part, counted, padded_width
from .info import DataInfo
from .packing import pack as pack_rows
from .records import folded
from .tokenizer import keep_files, load_tokenizer, require_length
from .tokens import IGNORED

# It adds no token to a vocabulary, so any base model can learn it.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ (eos_token or '') if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


class Chats(Dataset):
    """Rows of one conversation each or, packed, of several that ``position_ids`` keep apart.

    Padding is on the right, where a causal model never looks, so batches need no attention mask.
    """

    def __init__(self, part: Part, length: int, padding: int, pack: bool) -> None:
        self._store, self._numbers, self._length, self._padding = part.store, part.numbers, length, padding
        self._starts: numpy.ndarray | None = None
        if pack:
            rows = pack_rows(part.lengths(), length)
            self._numbers = part.numbers[numpy.argsort(rows, kind="stable")]
            self._starts = numpy.concatenate([[0], numpy.bincount(rows).cumsum()])
        self.info = DataInfo(lengths=self.lengths())

    def __len__(self) -> int:
        return len(self._numbers) if self._starts is None else len(self._starts) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        start, end = (index, index + 1) if self._starts is None else self._starts[index : index + 2]
        sequences = [self._store[number] for number in self._numbers[start:end]]
        marked = numpy.concatenate(sequences)
        row = {"input_ids": tokens_of(marked), "labels": numpy.where(marked >= 0, marked, IGNORED)}
        if self._starts is not None:
            row["position_ids"] = numpy.concatenate([numpy.arange(len(sequence)) for sequence in sequences])
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def lengths(self) -> numpy.ndarray:
        lengths = self._store.lengths()[self._numbers]
        return lengths if self._starts is None else numpy.add.reduceat(lengths, self._starts[:-1])

    def collate_fn(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
        width = padded_width(max(len(row["labels"]) for row in rows), self._length)
        fills = {"input_ids": self._padding, "labels": IGNORED, "position_ids": 0}
        batch = {name: torch.full((len(rows), width), fills[name]) for name in rows[0]}
        for number, row in enumerate(rows):
            for name, values in row.items():
                batch[name][number, : len(values)] = values
        # With a key-value cache, transformers does not look for sequences in position_ids.
        return batch if self._starts is None else {**batch, "use_cache": False}


def load(
    path: str | None,
    tokenizer: str | None,
    length: int | None = None,
    *,
    val_path: str | None = None,
    val_fraction: float | None = None,
    pack: bool = False,
    template: str | None = None,
    label: str | None = "label",
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    model_defaults: Mapping[str, Any] | None = None,
) -> dict[str, Chats]:
    """``task`` is the model's. ``model_defaults`` has the ``context`` that serves where the model names none."""
    require_task("chat", task, "causal_lm")
    length = (model_defaults or {}).get("context", 512) if length is None else length
    require_counts("data", least=2, length=length)
    require_flags("data", pack=pack)
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding)
    encoder = load_tokenizer(tokenizer)
    require_length(encoder, length)
    _set_template(encoder, template)
    files, padding = keep_files(encoder), encoder.pad_token_id or 0
    verdicts = () if label is None else (folded(label), "kto_tag")
    columns = replace(COLUMNS, optional=COLUMNS.optional + verdicts)
    settings = ["chat", files.name, length, label]
    parts = corpus.encode(columns, partial(encode_chats, encoder, length, verdicts), settings)
    del encoder  # or its tables would count against the budget for the whole run

    # Any token will do, and a padding token that was added to the tokenizer alone has no embedding.
    padding = min(padding, corpus.largest_token)
    datasets = {name: Chats(part, length, padding, pack) for name, part in parts.items()}
    train = datasets["train"]
    lengths = train.lengths()
    packed = f"Packed into {counted(len(train), 'row')} of {length} tokens, {lengths.mean() / length:.0%} full."
    end_token = corpus.tallies[0].end_token
    endless = "Neither the template nor the tokenizer has an end token, so the model will not learn to stop."
    train.info = DataInfo(
        summary=corpus.summary(parts, endless * (end_token is None), packed * pack),
        tokenizer=str(files),
        vocabulary=corpus.largest_token + 1,
        end_token=end_token,
        is_packed=pack,
        lengths=lengths,
    )
    trim_heap()
    return datasets


def _set_template(tokenizer: Any, template: str | None) -> None:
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
