"""How transformers lays out a model's weights in files, which only ``save_pretrained`` itself applies."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from .patching import variable_set


def loading_on_this_thread() -> AbstractContextManager[None]:
    """``from_pretrained`` otherwise converts weights on threads of its own, which no dispatch mode sees."""
    return variable_set("HF_DEACTIVATE_ASYNC_LOAD", "1")


def hide_torchao_warnings() -> None:
    """transformers imports torchao where it is installed, and torch warns of that, though no user can mend it."""
    logging.getLogger("torch.utils._pytree").addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return "is an Enum subclass" not in record.getMessage()


def as_saved(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names and in the shapes of the family's files. Some are cut up or joined for that."""
    from transformers.core_model_loading import revert_weight_conversion

    unsaved = model._keys_to_ignore_on_save or ()
    return revert_weight_conversion(model, {name: tensor for name, tensor in state.items() if name not in unsaved})


def config_attribute(config: Any, key: str) -> str:
    """A config's constructor takes ``attn_implementation`` and the like, and keeps them under another name."""
    return f"_{key}" if key.endswith("_implementation") and hasattr(config, f"_{key}") else key


def attention_kind(config: Any) -> str:
    return str(getattr(config, "_attn_implementation", ""))
