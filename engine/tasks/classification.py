"""One class for each text, or for each image."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor

from ..data.labels import class_number, classes_in, label_name, numbers_of, refuse_other_tasks
from ..data.records import Record, shown
from ..data.store import Tally
from ..spec.errors import ConfigError
from .table import TableTask
from .task import Encoded, Task, device_of, logits_of


class Classifying(Task):
    """The head has an output for each of the data's classes."""

    columns: ClassVar[tuple[str, ...]] = ("prediction", "score")
    problem_type = "single_label_classification"

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.info.labels

    def head_settings(self) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.outputs)), "problem_type": self.problem_type} if self.outputs else {}

    def check(self, model: Any) -> None:
        """A label out of range would fail inside a kernel, and on CUDA without saying why."""
        wanted, own = len(self.outputs), getattr(model.config, "num_labels", 0)
        if own < wanted or (own > wanted and self.problem_type != Classifying.problem_type):
            raise ConfigError(f"The data needs {wanted} outputs, but the model has {own}. Give it num_labels={wanted}.")

    def likeliest(self, logits: Tensor) -> list[tuple[Any, ...]]:
        """Of a head with more outputs than the data has classes, only the first have a name."""
        names = self.outputs or range(logits.shape[1])  # for weights that were saved without them
        scores, numbers = logits.float().softmax(-1)[:, : len(names)].max(-1)
        return [(names[number], score) for number, score in zip(numbers.tolist(), scores.tolist(), strict=True)]


class ClassifyingTable(Classifying, TableTask):
    """A target holds classes by their order of appearance. The code gives each its number among the head's outputs."""

    keys: ClassVar[tuple[str, ...]] = ("labels",)

    def classes(self, tally: Tally, own: Sequence[str], stored: Sequence[str]) -> tuple[str, ...]:
        return classes_in(tally.classes, own, stored)

    def code(self, tally: Tally, decimal: str | None) -> Any:
        return numpy.array(numbers_of(tally.classes, self.outputs), numpy.int64)


class SequenceClassification(ClassifyingTable):
    name, head, peft_type = "sequence_classification", "ForSequenceClassification", "SEQ_CLS"

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        if isinstance(value := record.fields[column], list):
            raise record.error(
                f"{column} is a list, {shown(value)}. Set model.task=multi_label for several tags in a row, "
                "or model.task=token_classification for a tag on each word."
            )
        name = label_name(record.text(value, column))
        return [class_number(name, record, column, tally)] if name else None

    def classes(self, tally: Tally, own: Sequence[str], stored: Sequence[str]) -> tuple[str, ...]:
        if not tally.classes.keys() <= {*stored}:
            refuse_other_tasks(tally.classes, own)
        return super().classes(tally, own, stored)

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        return {"labels": torch.tensor(code[target[0]])}

    def predict(self, model: Any, inputs: Sequence[Encoded]) -> list[tuple[Any, ...]]:
        return self.likeliest(self.logits(model, inputs))


class ImageClassification(Classifying):
    name, head = "image_classification", "ForImageClassification"

    def predict(self, model: Any, inputs: Sequence[Callable[[], Tensor]]) -> list[tuple[Any, ...]]:
        return self.likeliest(logits_of(model(torch.stack([read() for read in inputs]).to(device_of(model)))))
