"""A number for each text, with its squared error as the loss."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ..data.numbers import decimal_mark, readings_of
from ..data.records import Record
from ..data.store import Tally
from .classification import Classifying
from .table import TableTask
from .task import Encoded


class Regression(Classifying, TableTask):
    """A target has the bits of both readings of a number: with a decimal point, and with a decimal comma."""

    name, head, peft_type = "regression", "ForSequenceClassification", "SEQ_CLS"
    columns, keys = ("prediction",), ("decimal",)
    problem_type, outputs = "regression", ("value",)

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        readings = readings_of(record, column, tally.marks)
        return readings and numpy.array(readings, numpy.float32).view(numpy.int32)

    def code(self, tally: Tally, decimal: str | None) -> Any:
        return int(decimal_mark(tally.marks, decimal) == "comma")

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        return {"labels": torch.tensor(target.astype(numpy.int32).view(numpy.float32)[code])}

    def predict(self, model: Any, inputs: Sequence[Encoded]) -> list[tuple[Any, ...]]:
        return [(value,) for value in self.logits(model, inputs)[:, 0].tolist()]
