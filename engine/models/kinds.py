"""Tell the models of optional libraries apart, without importing a library that the job does not use."""

import sys
from typing import Any

from torch import nn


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
