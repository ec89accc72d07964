"""Load the tokenizer that data is encoded with, and keep its files for the saved model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..memory.process import shed_library_pages
from ..spec.adapter_folder import base_name
from ..spec.errors import ConfigError
from . import hub
from .cache import kept
from .checks import require_counts

Tokens = Sequence[str] | str | None
_FOLLOWS = "With a Hugging Face model, data.tokenizer follows model.name."


def load_tokenizer(name: object, add_tokens: Tokens = None, **options: Any) -> Any:
    tokens = [add_tokens] if isinstance(add_tokens, str) else add_tokens or []
    if not isinstance(tokens, list | tuple) or not all(isinstance(token, str) and token.strip() for token in tokens):
        raise ConfigError(f"data.add_tokens={add_tokens} must be a list of texts, as in \"['<tool>','</tool>']\".")
    transformers = hub.import_transformers()
    try:
        name = hub.source("data.tokenizer", name)
        if not Path(name, "tokenizer_config.json").exists():  # peft saves an adapter without one
            name = base_name(name)
        with hub.loading("data.tokenizer", name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except ConfigError as error:
        raise ConfigError(f"{error} {_FOLLOWS}") from None
    shed_library_pages()
    # Given a folder with a model and no vocabulary, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(
            f"data.tokenizer={name} holds no tokenizer. Set data.tokenizer to a hub name or a tokenizer's folder; "
            "data=text also takes null, for bytes."
        )
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def context_for(tokenizer: Any, length: int | None, usual: int, least: int) -> int:
    """Tokens per row. ``length`` is the job's, if it gives one. Bytes have no tokenizer."""
    most = getattr(tokenizer, "model_max_length", math.inf)
    if length is None:
        return int(min(usual, most))
    require_counts("data", least=least, length=length)
    if length > most:
        raise ConfigError(
            f"data.length={length} is more than {tokenizer.name_or_path} takes. "
            f"Set model.context or data.length to {most} or less."
        )
    return length


def keep_files(tokenizer: Any) -> Path:
    """What ``save_pretrained`` writes, in a folder named after its contents, so that the tokenizer can be freed."""
    return kept(tokenizer.save_pretrained)
