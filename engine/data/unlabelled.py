"""What a data option gives ``launch predict``: rows that need no label, each with the model's input."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..spec.errors import ConfigError
from ..tasks.task import Encoded, Task
from .corpus import Corpus
from .records import Columns, Record


class Row(NamedTuple):
    cells: Mapping[str, Any]  # as the file has them
    input: Any  # what the task predicts from; None for an empty text
    size: int = 1  # in tokens
    is_cut: bool = False


@dataclass(frozen=True)
class Unlabelled:
    task: Task
    rows: Callable[[], Iterator[Row]]  # from the first, each time
    notes: Callable[[], list[str]] = list  # on what was read


def texts_to_predict(
    task: Task,
    prompt: str | None,
    source: Callable[[], Corpus],
    columns: Columns,
    read: Callable[[Record], Encoded | None],
) -> Unlabelled:
    """The rows of the source's files, or a prompt as one row that has it in the first of the columns."""

    def row(record: Record) -> Row:
        encoded = read(record)
        if encoded is None or not encoded.tokens:
            return Row(record.cells, None, 0)
        if (size := len(encoded.tokens)) > task.tokenizer.model_max_length:
            raise record.error(f"it has {size:,} tokens, more than the model takes. Shorten it.")
        return Row(record.cells, encoded, size, encoded.is_cut)

    if prompt is None:
        corpus = source()
        return Unlabelled(task, lambda: map(row, corpus.records(replace(columns, keeps_cells=True))), corpus.notes)
    only = row(Record("prompt", {columns.layouts[0][0]: prompt}))
    if only.input is None:
        raise ConfigError('prompt has no text. Write it in quotes, as in prompt="Name a tree."')
    return Unlabelled(task, lambda: iter([only]))
