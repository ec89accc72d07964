"""``launch predict``: use saved weights on a prompt, or on rows that need no label.

The rows are read twice, and never held: once to find every column and any bad row, and once to predict.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..control.controller import Controller
from ..data.corpus import counted
from ..data.spreadsheet import Spreadsheet, as_text
from ..data.unlabelled import Row, Unlabelled
from ..models.assembly import load_data
from ..runtime.randomness import seed_all
from ..saving.staging import writing
from ..spec.errors import BudgetTooSmall, ConfigError, as_fault
from ..spec.job import Job
from ..spec.progress import stage
from ..tasks.generation import Generating
from ..training.console import Console
from ..training.objective import autocast
from ..training.session import make_model

FILE = "predictions.csv"


def predict(job: Job, controller: Controller, console: Console) -> None:
    with stage("Reading the data", only_if_slow=True):
        data: Unlabelled = load_data(job)
        predictor = _Predictor(job, controller, data)
    for note in data.notes():
        console.say(note)
    with stage("Loading the model", only_if_slow=True):
        predictor.build()
    try:
        predictor.show(console) if job.prompt is not None else predictor.write(console)
    except BudgetTooSmall as refusal:
        raise predictor.with_whole_minimum(refusal) from None
    task = data.task
    if predictor.cut:
        console.warn(f"The model saw only the first {task.info.context} tokens of {counted(predictor.cut, 'text')}.")
    if isinstance(task, Generating) and task.unfinished:
        console.warn(
            f"generation.max_new_tokens, or the model's context, cut {counted(task.unfinished, 'text')} short."
        )


class _Predictor:
    def __init__(self, job: Job, controller: Controller, data: Unlabelled) -> None:
        self._job, self._controller, self._data, self._task = job, controller, data, data.task
        self._task.generate_by(job.generation)
        self._columns: dict[str, None] = {}
        self._largest: list[Row] = []  # of the batches
        self._count = self._done = self.cut = 0
        for rows in self._batches():
            self._columns |= dict.fromkeys(name for row in rows for name in row.cells)
            self._largest = max(self._largest, rows, key=_area)
            self._count += len(rows)
            self.cut += sum(row.is_cut for row in rows)
        if not self._count:
            raise ConfigError("data.path has no rows to predict for. Check the file.")

    def build(self) -> None:
        seed_all(self._job.seed)
        self._model = self._controller.build(partial(make_model, self._job, self._task.info)).eval()
        # Weights that were trained on a user's own data have no file of labels.
        if not self._task.info.labels and (names := getattr(getattr(self._model, "config", None), "id2label", None)):
            self._task.info = replace(self._task.info, labels=tuple(str(names[number]) for number in sorted(names)))

    def show(self, console: Console) -> None:
        with stage("Predicting", only_if_slow=True):
            [(answer, *scores)] = self._predict(self._largest)
        text = "".join(letter if letter.isprintable() or letter in "\n\t" else " " for letter in as_text(answer))
        console.say(text + "".join(f" (score {score:.4f})" for score in scores))

    def write(self, console: Console) -> None:
        """A job that is stopped leaves the rows that it has done, under another name."""
        path = self._job.folder / FILE
        unfinished = path.with_suffix(".partial.csv")
        with stage("Predicting", lambda: f"{self._done:,} of {self._count:,} rows"):
            with writing(path):
                sheet = Spreadsheet(unfinished, list(self._columns), self._task.columns)
            with contextlib.closing(sheet):
                for rows in self._batches():
                    predictions = self._predict(rows)
                    with writing(path):
                        sheet.add([row.cells for row in rows], predictions)
                    self._done += len(rows)
        unfinished.replace(path)
        console.say(f"Wrote {counted(self._count, 'row')} to {path}")

    def with_whole_minimum(self, refusal: BudgetTooSmall) -> BudgetTooSmall:
        """A refusal knows only the first operator that did not fit. The model is spent by this."""
        limits, task = self._controller.limits, self._task
        task.generation = replace(task.generation, max_new_tokens=2, min_new_tokens=None)
        needed = limits.largest_operator(partial(self._run, self._largest))
        return limits.refusal(" to predict", needed, refusal.minimum_bytes or 0, of_batch=len(self._largest) > 1)

    def _batches(self) -> Iterator[list[Row]]:
        rows = self._data.rows()
        return iter(lambda: list(itertools.islice(rows, self._job.batch_size)), [])

    def _predict(self, rows: Sequence[Row]) -> list[tuple[Any, ...]]:
        found = iter(self._run(rows))
        if self._controller.limits.is_passed():
            raise self._controller.limits.refusal(" to predict", 0)
        return [() if row.input is None else next(found) for row in rows]

    def _run(self, rows: Sequence[Row]) -> list[tuple[Any, ...]]:
        if not (inputs := [row.input for row in rows if row.input is not None]):
            return []
        controller = self._controller
        with as_fault(), torch.no_grad(), controller.unplanned(), autocast(self._job.precision, controller.device):
            return self._task.predict(self._model, inputs)


def _area(rows: Sequence[Row]) -> tuple[int, int]:
    """Of the tokens, once they are padded."""
    longest = max((row.size for row in rows), default=0)
    return longest * sum(row.input is not None for row in rows), longest
