"""Every task, by name."""

from typing import Any

from ..data.info import DataInfo
from ..spec.errors import ConfigError
from .classification import ImageClassification, SequenceClassification
from .language import CausalLM, Chat, MaskedLM, QuestionAnswering
from .multi_label import MultiLabel
from .preference import DPOLoss, Preference
from .regression import Regression
from .seq2seq import Seq2Seq
from .tagging import TokenClassification
from .task import Task

TABLE_TASKS = {
    task.name: task for task in (SequenceClassification, Regression, MultiLabel, TokenClassification, Seq2Seq)
}
# What model.task takes.
MODEL_TASKS: dict[str, type[Task]] = {
    **{task.name: task for task in (CausalLM, MaskedLM)},
    **TABLE_TASKS,
    **{task.name: task for task in (QuestionAnswering, ImageClassification)},
}
TASKS = MODEL_TASKS | {task.name: task for task in (Task, Chat, Preference)}


def task_for(info: DataInfo) -> Task:
    return TASKS[info.task](info)


def require_own_loss(task: Task, criterion: Any) -> None:
    """The loss of any other batch that is a mapping is the model's own."""
    if isinstance(criterion, DPOLoss) and not isinstance(task, Preference):
        raise ConfigError("loss=dpo compares pairs of answers. Set data=preference, or remove the loss keys.")
    if isinstance(task, Preference) and not isinstance(criterion, DPOLoss):
        raise ConfigError(f"data=preference trains with DPO's loss, not {type(criterion).__name__}. Set loss=dpo.")
