"""Tell the models of optional libraries apart, without importing a library that the job does not use."""

import sys
from typing import Any

from torch import nn

from ..tasks.catalog import MODEL_TASKS
from ..tasks.language import CausalLM
from ..tasks.seq2seq import Seq2Seq
from ..tasks.task import Task


def is_transformers_model(model: nn.Module) -> bool:
    utilities: Any = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(model, utilities.PreTrainedModel)


def is_peft_model(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def has_adapter(model: nn.Module) -> bool:
    """Through peft's wrapper, or through the ``add_adapter`` of transformers."""
    return is_peft_model(model) or (is_transformers_model(model) and bool(getattr(model, "peft_config", None)))


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def task_of(model: Any) -> type[Task]:
    """A task that the model's head serves, whoever built it. transformers names a model's loss after its head."""
    if not is_transformers_model(model):
        return Task
    if model.can_generate():
        return (
            Task if model.main_input_name != "input_ids" else Seq2Seq if model.config.is_encoder_decoder else CausalLM
        )
    heads = (task for task in MODEL_TASKS.values() if not task.generates)
    return next((task for task in heads if task.head == model.loss_type), Task)
