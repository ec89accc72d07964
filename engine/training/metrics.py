"""What the ``metrics`` key asks for, over one pass through the validation set: by the task, or by torchmetrics."""

import base64
import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..control.controller import Controller
from ..data.checks import require_choice
from ..distributed.ranks import Ranks
from ..spec.errors import ConfigError, TightfitError
from ..spec.metric_names import BUILT_IN
from ..tasks.task import Task
from .scoring import Predictions

# Above this, the confusion matrix that torchmetrics builds for each batch takes over 128 MiB.
MAX_CONFUSED_CLASSES = 4096


@dataclass(frozen=True)
class _BuiltIn:
    class_name: str
    takes: str  # "classes", "probabilities", "logits" or "values"
    options: dict[str, Any] = field(default_factory=dict)


_MACRO = {"average": "macro"}
_MADE_BY = {
    "accuracy": _BuiltIn("Accuracy", "classes", {"average": "micro"}),
    "top5": _BuiltIn("Accuracy", "probabilities", {"average": "micro", "top_k": 5}),
    "f1": _BuiltIn("F1Score", "classes", _MACRO),
    "precision": _BuiltIn("Precision", "classes", _MACRO),
    "recall": _BuiltIn("Recall", "classes", _MACRO),
    "matthews": _BuiltIn("MatthewsCorrCoef", "classes"),
    "auroc": _BuiltIn("AUROC", "probabilities", _MACRO),
    "average_precision": _BuiltIn("AveragePrecision", "probabilities", _MACRO),
    "perplexity": _BuiltIn("Perplexity", "logits"),
    "mse": _BuiltIn("MeanSquaredError", "values"),
    "rmse": _BuiltIn("MeanSquaredError", "values", {"squared": False}),
    "mae": _BuiltIn("MeanAbsoluteError", "values"),
    "r2": _BuiltIn("R2Score", "values"),
    "pearson": _BuiltIn("PearsonCorrCoef", "values"),
    "spearman": _BuiltIn("SpearmanCorrCoef", "values"),
}


class Metrics:
    """Make it before the plan, which then counts what importing torchmetrics takes."""

    def __init__(
        self, wanted: Mapping[str, Callable[[], Any] | None], task: Task, controller: Controller, ranks: Ranks
    ) -> None:
        named = [name for name, make in wanted.items() if make is None]
        self.has_rouge = "rouge" in named
        of_task = [*task.metrics, *["rouge"] * (self.has_rouge and task.generates)]
        for name in named:
            require_choice("metrics", name, BUILT_IN)
            if name not in (*_MADE_BY, *of_task):
                needs = "data=chat or model.task=seq2seq_lm" if name == "rouge" else "data=preference"
                raise ConfigError(f"metrics: {name} does not suit this job. It needs {needs}.")
        self._wanted = {name: make for name, make in wanted.items() if make or name not in of_task}
        self._controller, self._ranks = controller, ranks
        self._library = _import_torchmetrics() if self._wanted or self.has_rouge else None
        self._running: dict[str, Any] = {}
        self._task: dict[str, Any] | None = None  # as torchmetrics' classes take it; known from the first outputs
        # None where a metric does not say.
        self.lower_is_better = (
            {"val_loss": True}
            | {f"val_{name}": False for name in ("accuracy", *of_task)}
            | {f"val_{name}": self._direction(name) for name in self._wanted}
        )

    @property
    def needs_predictions(self) -> bool:
        return bool(self._wanted)

    def metric_of(self, reported: str) -> str | None:
        """The key of ``lower_is_better`` for a name that may be one of a metric's several, as ``val_NAME_0`` is."""
        if reported in self.lower_is_better:
            return reported
        owners = (f"val_{name}" for name, make in self._wanted.items() if make and reported.startswith(f"val_{name}_"))
        return max(owners, key=len, default=None)

    def reset(self) -> None:
        self._running, self._task = {}, None

    def update(self, predictions: Predictions | None) -> None:
        if predictions is None:
            raise ConfigError(
                "metrics need outputs that pair with the labels: a tensor or `logits`, with either a class index in "
                "the target or `labels` for each row of scores, or a target of its own shape. Remove metrics."
            )
        outputs, targets = predictions.rows()
        if self._task is None:
            self._begin(_task_of(predictions, outputs))
        for name, metric in self._running.items() if len(targets) else ():
            with _naming(name):
                metric.update(*self._inputs(name, metric, outputs, targets))

    def compute(self) -> dict[str, float]:
        """Over all that any process has seen. Every process calls it, and gets the same values."""
        tasks = self._ranks.gather(self._task) if self._wanted else []
        scorers = [rank for rank, task in enumerate(tasks) if task is not None]
        values: dict[str, float] = {}
        if not scorers:
            return values
        with self._ranks.together(), self._controller.unplanned(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # of a process that scored nothing
            if self._task is None:
                self._begin(next(task for task in tasks if task is not None))
            # Several processes wait for each other's states, so none may leave.
            with self._controller.without_refusal() if self._ranks.size > 1 else contextlib.nullcontext():
                for name, metric in self._running.items():
                    self._share_states(metric, scorers)
                    with _naming(name):
                        values |= _by_name(f"val_{name}", metric.compute())
        self.reset()
        return values

    def _direction(self, name: str) -> bool | None:
        if self._wanted[name] is None:
            return not BUILT_IN[name]
        higher = self._own(name).higher_is_better
        return None if higher is None else not higher

    def _own(self, name: str) -> Any:
        make = self._wanted[name]
        assert make is not None and self._library is not None
        with _naming(name):
            metric = make()
        if not isinstance(metric, self._library.Metric):
            raise ConfigError(
                f"metrics: {name} is a {type(metric).__name__}. Its _target_ must be a torchmetrics class."
            )
        return metric

    def _begin(self, task: dict[str, Any]) -> None:
        self._task = task
        for name, make in self._wanted.items():
            metric = self._own(name) if make else self._built_in(name, task)
            self._running[name] = metric.to(self._controller.device)

    def _built_in(self, name: str, task: dict[str, Any]) -> Any:
        assert self._library is not None
        known, classes = _MADE_BY[name], task.get("num_classes", 0)
        if known.takes == "values" and classes:
            raise ConfigError(f"metrics: {name} compares numbers, and the labels are classes. Choose accuracy or f1.")
        if (known.takes == "logits" or name == "top5") and not classes:
            raise ConfigError(f"metrics: {name} needs a class index for each row of scores. Choose another metric.")
        if known.takes == "classes" and name != "accuracy" and classes > MAX_CONFUSED_CLASSES:
            raise ConfigError(
                f"metrics: {name} takes up to {MAX_CONFUSED_CLASSES} classes, and the model has {classes}. "
                "Choose accuracy or perplexity."
            )
        kind = getattr(self._library.text if known.takes == "logits" else self._library, known.class_name)
        options = known.options | (task if known.takes in ("classes", "probabilities") else {})
        with _naming(name):
            metric = kind(**options)  # of the class for this task
        if name == "matthews":
            return _matthews(type(metric), task)
        # torchmetrics leaves absent classes out only where it counts hits among exclusive classes.
        if known.options == _MACRO and ("num_labels" in task or (classes and known.takes == "probabilities")):
            return _over_those_present(type(metric), classes or task["num_labels"])
        return metric

    def _inputs(self, name: str, metric: Any, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Given logits, torchmetrics would guess from each batch's range whether they are probabilities."""
        assert self._task is not None
        takes = _takes(metric) if self._wanted[name] else _MADE_BY[name].takes
        if takes == "logits":
            return outputs[None], targets[None]
        if takes == "values":
            return outputs, targets if "num_classes" in self._task else targets.float()
        if "num_classes" not in self._task:
            if not ((targets == 0) | (targets == 1)).all():
                raise ConfigError(
                    f"metrics: {name} needs classes, and the targets are not all 0 or 1. Choose mse or r2."
                )
            return outputs.sigmoid(), targets.long()
        if takes == "classes":
            return outputs.argmax(1), targets
        is_binary = type(metric).__name__.startswith("Binary") and outputs.shape[1] == 2
        return outputs.softmax(1)[:, 1] if is_binary else outputs.softmax(1), targets

    def _share_states(self, metric: Any, scorers: list[int]) -> None:
        """Its own exchange would take every process for a replica with states of the same types."""

        def gather(state: Tensor, group: Any = None) -> list[Tensor]:
            own = safetensors.torch.save({"state": state.cpu().clone(memory_format=torch.contiguous_format)})
            texts = self._ranks.gather(base64.b64encode(own).decode())
            states = (safetensors.torch.load(base64.b64decode(texts[rank]))["state"] for rank in scorers)
            return [state.to(self._controller.device, copy=True) for state in states]

        for part in metric.modules():
            part.dist_sync_fn, part.distributed_available_fn = gather, lambda: self._ranks.size > 1


def _import_torchmetrics() -> Any:
    try:
        import torchmetrics.text
    except ImportError as error:
        raise ConfigError("metrics need torchmetrics. Install it: pip install 'tightfit[finetune]'.") from error
    return torchmetrics


def _over_those_present(kind: Any, size: int) -> Any:
    """A macro average. A class that validation lacks would count as 0, so that a perfect model scored less."""

    class Present(kind):
        def compute(self) -> Tensor:
            if hasattr(self, "tp"):
                is_present = self.tp + self.fp + self.fn > 0
            else:
                targets = torch.cat(self.target) if isinstance(self.target, list) else self.target
                counts = targets.bincount(minlength=size) if targets.dim() == 1 else targets.sum(0)
                is_present = counts > 0
                if "AUROC" in kind.__name__:  # which needs negatives too
                    is_present &= counts < len(targets)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No (positive|negative) samples|Average precision score for")
                return super().compute()[is_present].mean()

    return Present(size, average="none")


def _matthews(kind: Any, task: dict[str, Any]) -> Any:
    """A constant has no correlation. For two classes, torchmetrics gives one that nears 1 as a class gets rare."""

    class Matthews(kind):
        def compute(self) -> Tensor:
            counts = self.confmat.sum(0) if self.confmat.dim() == 3 else self.confmat
            varies = all(counts.sum(side).count_nonzero() > 1 for side in (0, 1))
            return super().compute() if varies else torch.zeros(())

    return Matthews(**{key: value for key, value in task.items() if key != "task"})


def _task_of(predictions: Predictions, outputs: Tensor) -> dict[str, Any]:
    if predictions.counted is not None:
        return {"task": "multiclass", "num_classes": outputs.shape[1]}
    return {"task": "binary"} if outputs.dim() == 1 else {"task": "multilabel", "num_labels": outputs.shape[1]}


def _takes(metric: Any) -> str:
    if type(metric).__name__ == "Perplexity":
        return "logits"
    homes = (kind.__module__ for part in metric.modules() for kind in type(part).__mro__)
    return "probabilities" if any(home.startswith("torchmetrics.classification") for home in homes) else "values"


def _by_name(name: str, value: Any) -> dict[str, float]:
    """A metric with several values, as one for each class, gives a name to each."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, int | float):
        return {name: float(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {inner: own for key, part in parts for inner, own in _by_name(f"{name}_{key}", part).items()}


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """torchmetrics checks what it is given, and its messages do not say which metric speaks."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, TightfitError) or "memory" in str(error):
            raise
        raise ConfigError(f"metrics: {name} does not suit this job ({error}). Change that entry.") from error
