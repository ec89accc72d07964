"""Load the tokenizer that data is encoded with, and keep its files for the saved model."""

from pathlib import Path
from typing import Any

from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from . import hub
from .cache import kept

_FOLLOWS = "With a Hugging Face model, data.tokenizer follows model.name."


def load_tokenizer(name: object) -> Any:
    transformers = hub.import_transformers()
    try:
        name = hub.source("data.tokenizer", name)
        with hub.loading("data.tokenizer", name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ConfigError as error:
        raise ConfigError(f"{error} {_FOLLOWS}") from None
    shed_library_pages()
    # Given a folder with a model and no vocabulary, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(
            f"data.tokenizer={name} holds no tokenizer. Set data.tokenizer to a hub name or a tokenizer's folder; "
            "data=text also takes null, for bytes."
        )
    return tokenizer


def require_length(tokenizer: Any, length: int) -> None:
    if length > tokenizer.model_max_length:
        raise ConfigError(
            f"data.length={length} is more than {tokenizer.name_or_path} takes. "
            f"Set model.context or data.length to {tokenizer.model_max_length} or less."
        )


def keep_files(tokenizer: Any) -> Path:
    """What ``save_pretrained`` writes, in a folder named after its contents, so that the tokenizer can be freed."""
    return kept(tokenizer.save_pretrained)
