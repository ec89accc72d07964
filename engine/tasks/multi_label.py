"""Any number of tags for each text. Each tag has an output of its own, with binary cross-entropy as the loss."""

import re
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ..data.labels import class_number, label_name
from ..data.lists import read_list
from ..data.records import Record, shown
from ..data.store import Tally
from .classification import ClassifyingTable
from .task import Encoded


class MultiLabel(ClassifyingTable):
    name, head, peft_type = "multi_label", "ForSequenceClassification", "SEQ_CLS"
    problem_type = "multi_label_classification"

    def head_settings(self) -> dict[str, Any]:
        return super().head_settings() | {"problem_type": self.problem_type}  # also for a dataset of the user's own

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        if (tags := read_list(record, column, _split)) is None:
            return None
        names = [name for name in map(label_name, tags) if name]
        if {*names} <= {"0", "1", "True", "False"} and len({*names}) < len(names):
            raise record.error(
                f"{column} is {shown(record.fields[column])}, which looks like a flag for each tag. "
                "List the names of the tags that apply."
            )
        if not names:
            tally.notes.setdefault("A row with an empty label is an example of no tag", record.place)
        return [class_number(name, record, column, tally) for name in names]

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        return {"labels": torch.zeros(len(self.outputs)).index_fill_(0, torch.from_numpy(code[target]), 1)}

    def predict(self, model: Any, inputs: Sequence[Encoded]) -> list[tuple[Any, ...]]:
        """The score is the probability of the least certain among the decisions for and against each tag."""
        return [
            (
                ",".join(tag for tag, chance in zip(self.outputs, row, strict=True) if chance > 0.5),
                min(max(chance, 1 - chance) for chance in row),
            )
            for row in self.logits(model, inputs).sigmoid().tolist()
        ]


def _split(cell: str) -> list[str]:
    return re.split("[,;|\n\uff0c\uff1b\u3001\u060c]", cell)  # with the commas of Chinese, Japanese and Arabic
