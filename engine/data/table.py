"""``data=table``: a text and its class in each row."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from . import hub
from .checks import require_counts, require_task
from .corpus import CHARACTERS_PER_TOKEN, Corpus, Part, in_groups, listed, padded_width
from .info import DataInfo, provided
from .labels import MOST_CLASSES, classes_in, label_name, numbers_of, read_label
from .records import Columns, Record, folded, shown
from .store import Tally
from .tokenizer import keep_files, load_tokenizer, require_length


class LabelledTexts(Dataset):
    """A stored sequence begins with its class, counted in order of appearance; ``classes`` has their real numbers."""

    def __init__(self, part: Part, classes: list[int], length: int, padding: int, side: str) -> None:
        self._part, self._classes, self._length, self._padding = part, classes, length, padding
        self._side = side  # of the padding
        self.info = DataInfo(lengths=part.lengths())

    def __len__(self) -> int:
        return len(self._part.numbers)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        sequence = self._part.store[self._part.numbers[index]]
        return {"input_ids": torch.from_numpy(sequence[1:]), "labels": torch.tensor(self._classes[sequence[0]])}

    def collate_fn(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        mask = torch.arange(padded_width(int(lengths.max()), self._length)) < lengths[:, None]
        mask = mask.flip(1) if self._side == "left" else mask
        tokens = torch.full(mask.shape, self._padding).masked_scatter(mask, torch.cat([r["input_ids"] for r in rows]))
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": torch.stack([r["labels"] for r in rows])}


def load(
    path: str | None,
    tokenizer: str | None,
    length: int | None = None,
    *,
    text: str = "text",
    label: str = "label",
    labels: Sequence[object] | None = None,
    val_path: str | None = None,
    val_fraction: float | None = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    model_defaults: Mapping[str, Any] | None = None,
) -> dict[str, LabelledTexts]:
    """``task`` is the model's. ``model_defaults`` has the ``context`` that serves where the model names none."""
    require_task("table", task, "sequence_classification")
    length = (model_defaults or {}).get("context", 128) if length is None else length
    require_counts("data", least=3, length=length)
    names = (folded(text), folded(label))
    if names[0] == names[1]:
        raise ConfigError(f"data.text and data.label both name the column {text}. Change one.")
    advice = f"It needs data.text={text} and data.label={label}: set those keys to two of its columns."
    given = _given_classes(labels)
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding)
    encoder = load_tokenizer(tokenizer)
    require_length(encoder, length)
    if encoder.pad_token is None:
        encoder.pad_token = encoder.eos_token or encoder.convert_ids_to_tokens(0)
    settings = hub.model_settings(encoder.name_or_path)
    side = _padding_side(encoder, settings)
    if side != encoder.padding_side:  # so that the saved folder pads as training did
        encoder.padding_side = encoder.init_kwargs["padding_side"] = side
    files, padding = keep_files(encoder), encoder.pad_token_id
    encode = partial(_encode, encoder, length, names)
    parts = corpus.encode(Columns((names,), (), advice), encode, ["table", files.name, length, names])
    del encoder, encode  # or its tables would count against the budget for the whole run

    # A classifier that was trained before keeps the meaning of its outputs.
    trained, tally = provided().labels, corpus.tallies[0]
    own = [str(name) for _, name in sorted((settings.get("id2label") or {}).items(), key=lambda item: int(item[0]))]
    classes = trained or given or classes_in(tally.classes, own, tally.listed_classes)
    advice = "The model was trained on those." if trained else "Mend the row, or list every class in data.labels=[...]."
    datasets = {
        name: LabelledTexts(part, numbers_of(part.store.tally.classes, classes, advice), length, padding, side)
        for name, part in parts.items()
    }
    datasets["train"].info = DataInfo(
        summary=corpus.summary(parts, f"{len(classes):,} classes: {listed([shown(name) for name in classes], 20)}."),
        labels=classes,
        tokenizer=str(files),
        vocabulary=max(corpus.largest_token, padding) + 1,
        padding=padding,
        lengths=parts["train"].lengths(),
    )
    trim_heap()
    return datasets


def _padding_side(tokenizer: Any, settings: Mapping[str, Any]) -> str:
    """The tokenizer's, unless the model would then score a text otherwise in a batch than alone."""
    if settings.get("summary_type") == "last":  # XLNet reads the last position, whatever is there
        return "left"
    is_rotary = any("rope" in key or "rotary" in key for key in settings)
    # Padding on the left would shift the text along a table of positions.
    has_table = not is_rotary and ("max_position_embeddings" in settings or "n_positions" in settings)
    return "right" if has_table else tokenizer.padding_side


def _given_classes(labels: Sequence[object] | None) -> tuple[str, ...]:
    if labels is None:
        return ()
    names = tuple(map(label_name, labels)) if isinstance(labels, list | tuple) else ()
    if len(set(names)) < max(len(names), 2):
        raise ConfigError(f"data.labels={labels} must list two classes or more, each once, as in [bad,good].")
    return names


def _encode(
    tokenizer: Any, length: int, columns: tuple[str, str], records: Iterator[Record], tally: Tally
) -> Iterator[list[numpy.ndarray]]:
    numbers: dict[str, int] = {}
    limit = length * CHARACTERS_PER_TOKEN

    def usable() -> Iterator[tuple[Record, str, str]]:
        for record in records:
            text, label = record.text(record.fields[columns[0]], columns[0]), read_label(record, columns[1])
            if text.strip() and label:
                yield record, text, label
            else:
                tally.drop("without a text" if label else "without a label", record.place)

    for group in in_groups(usable(), lambda row: min(len(row[1]), limit)):
        texts = [text[:limit] for _, text, _ in group]
        encoded = tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        for (record, text, label), tokens in zip(group, encoded, strict=True):
            tally.cut += len(tokens) > length or len(text) > limit
            if len(tokens) > length:  # by the tokenizer, which keeps the special tokens at the end
                tokens = tokenizer(text[:limit], truncation=True, max_length=length)["input_ids"]
            tally.classes.setdefault(label, record.place)
            if len(tally.classes) > MOST_CLASSES:
                raise record.error(f"{columns[1]} has over {MOST_CLASSES:,} values. Set data.label to the classes.")
            tally.largest_token = max([tally.largest_token, *tokens])
            if not tally.example:
                stored = record.classes.get(columns[1], ())
                tally.listed_classes = [label_name(record.text(name, columns[1])) for name in stored]
                sample = f"{shown(tokenizer.decode(tokens), 400)} [[{shown(label)}]]"
                tally.example = f"The loss counts the class in [[ ]], as in {record.place}:\n  {sample}"
            yield [numpy.array([numbers.setdefault(label, len(numbers)), *tokens])]
