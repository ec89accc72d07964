"""``data=table``: a text and its label in each row. The task says what a label is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from ..tasks.catalog import TABLE_TASKS
from ..tasks.table import TableTask
from . import hub
from .checks import require_choice
from .corpus import Corpus, Part, in_groups, listed
from .info import DataInfo, Saved, saved_labels
from .labels import by_given_names, label_name
from .numbers import MARKS
from .records import Columns, Record, folded, shown
from .store import Tally
from .tokenizer import Tokens, context_for, keep_files, load_tokenizer
from .unlabelled import Unlabelled, texts_to_predict


class LabelledTexts(Dataset):
    def __init__(self, part: Part, task: TableTask, code: Any) -> None:
        self._store, self._numbers, self._task, self._code = part.store, part.numbers.reshape(-1, 2), task, code
        self.info = replace(task.info, lengths=part.lengths()[::2], longest_target=part.store.tally.longest_target)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens, target = (self._store[number] for number in self._numbers[index])
        return {"input_ids": torch.from_numpy(tokens), **self._task.labels(target, self._code)}

    def collate_fn(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return self._task.collate(rows)


def load(
    path: str | None,
    tokenizer: str | None,
    length: int | None = None,
    *,
    text: str = "text",
    label: str = "label",
    labels: Sequence[object] | None = None,
    decimal: str | None = None,
    add_tokens: Tokens = None,
    val_path: str | None = None,
    val_fraction: float | None = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    saved: Saved | None = None,
) -> dict[str, LabelledTexts] | Unlabelled:
    kind, columns = _task_named(task, labels=labels, decimal=decimal), (folded(text), folded(label))
    trained = saved_labels(saved.folder) if saved else ()  # A classifier keeps the meaning of its outputs.
    if saved and saved.predicts:
        encoder, _ = _with_tokenizer(kind, saved.folder, length)
        encoder.info = replace(encoder.info, labels=trained)
        advice = f"It needs the column data.text={text}: set that key to one of its columns."
        source = partial(Corpus, path, None, 0, subset, split, encoding)
        read = partial(encoder.read_input, column=columns[0])
        return texts_to_predict(encoder, saved.prompt, source, Columns((columns[:1],), (), advice), read)
    if columns[0] == columns[1]:
        raise ConfigError(f"data.text and data.label both name the column {text}. Change one.")
    given = _given_classes(labels)
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding)
    encoder, own = _with_tokenizer(kind, tokenizer, length, add_tokens)
    info, source_labels = encoder.info, saved_labels(encoder.tokenizer.name_or_path)
    advice = f"It needs data.text={text} and data.label={label}: set those keys to two of its columns."
    settings = [kind.name, info.tokenizer, info.context, columns]
    parts = corpus.encode(Columns((columns,), (), advice), partial(_encode, encoder, columns), settings)
    del encoder  # or its tokenizer's tables would count against the budget for the whole run

    tally = corpus.tallies[0]
    classes = trained or given or kind(info).classes(tally, own or source_labels, tally.listed_classes or source_labels)
    named = f"{len(classes):,} classes: {listed([shown(name) for name in classes], 20)}." * bool(classes)
    vocabulary = max(corpus.largest_token + 1, info.vocabulary)
    ready = kind(replace(info, summary=corpus.summary(parts, named), labels=classes, vocabulary=vocabulary))
    datasets = {}
    for name, part in parts.items():
        found = part.store.tally
        # A validation file whose own numbers do not show their decimal mark has that of the training file.
        marks = found.marks if found.marks.keys() & MARKS else tally.marks | found.marks
        code = ready.code(replace(found, classes=by_given_names(found.classes, given), marks=marks), decimal)
        datasets[name] = LabelledTexts(part, ready, code)
    trim_heap()
    return datasets


def _task_named(name: str | None, **keys: Any) -> type[TableTask]:
    if name is not None and name not in TABLE_TASKS:
        raise ConfigError(f"data=table does not suit model.task={name}. Choose from {', '.join(TABLE_TASKS)}.")
    kind = TABLE_TASKS[name or "sequence_classification"]
    for key, value in keys.items():
        if value is not None and key not in kind.keys:
            raise ConfigError(f"model.task={kind.name} ignores data.{key}. Remove it.")
    if keys["decimal"] is not None:
        require_choice("data.decimal", keys["decimal"], MARKS)
    return kind


def _with_tokenizer(
    kind: type[TableTask], name: object, length: int | None, add_tokens: Tokens = None
) -> tuple[TableTask, list[str]]:
    """A task that can encode rows, and the classes that the tokenizer's model has."""
    tokenizer = load_tokenizer(name, add_tokens, **kind.tokenizer_options)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    settings = hub.model_settings(tokenizer.name_or_path)
    side = _padding_side(tokenizer, settings)
    if side != tokenizer.padding_side:  # so that the saved folder pads as training did
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    info = DataInfo(
        task=kind.name,
        tokenizer=str(keep_files(tokenizer)),
        context=context_for(tokenizer, length, kind.context, least=3),
        vocabulary=tokenizer.pad_token_id + 1,
        padding=tokenizer.pad_token_id,
        padding_side=side,
        end_token=tokenizer.eos_token_id if kind.generates else None,
    )
    task = kind(info)
    task.tokenizer = tokenizer
    numbered = sorted((settings.get("id2label") or {}).items(), key=lambda item: int(item[0]))
    return task, [str(name) for _, name in numbered]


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
    task: TableTask, columns: tuple[str, str], records: Iterator[Record], tally: Tally
) -> Iterator[list[numpy.ndarray]]:
    def usable() -> Iterator[tuple[Record, Any, Any]]:
        for record in records:
            if not (text := task.read_text(record, columns[0])):
                tally.drop("without a text", record.place)
            elif (label := task.read_label(record, columns[1], text, tally)) is None:
                tally.drop("without a label", record.place)
            else:
                yield record, text, label

    for group in in_groups(usable(), lambda row: len(str(row[1]))):
        for (record, _, label), encoded in zip(group, task.tokenize([text for _, text, _ in group]), strict=True):
            if not encoded.tokens:
                tally.drop("without a text", record.place)
                continue
            tally.cut += encoded.is_cut
            tally.largest_token = max(tally.largest_token, *encoded.tokens)
            if not tally.example:
                stored = record.classes.get(columns[1], ())
                tally.listed_classes = [label_name(record.text(name, columns[1])) for name in stored]
                sample = f"{shown(task.tokenizer.decode(encoded.tokens), 400)} [[{shown(record.fields[columns[1]])}]]"
                tally.example = f"The loss counts the label in [[ ]], as in {record.place}:\n  {sample}"
            yield [numpy.array(encoded.tokens), numpy.array(task.target(label, encoded, tally))]
