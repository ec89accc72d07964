"""Text as fixed-length rows of tokens: bytes, or the tokens of a Hugging Face tokenizer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..memory.process import shed_library_pages, trim_heap
from ..spec.errors import ConfigError
from . import hub
from .checks import require_counts, require_fractions, require_path
from .tokens import CausalRows, MaskedRows, NextTokenRows

TASKS = ("next_token", "causal_lm", "masked_lm")
# A tokenizer takes a few hundred bytes per character while it works, so it gets the text in pieces.
PIECE_CHARACTERS = 1 << 14


def pydoc(
    length: int = 128,
    task: str = "next_token",
    tokenizer: str | None = None,
    vocabulary: int | None = None,
    val_fraction: float = 0.01,
) -> dict[str, Dataset]:
    """The language reference that ships inside Python: about half a megabyte of English."""
    from pydoc_data.topics import topics

    # Several topics repeat one text, which would put training text into the validation set.
    texts = dict.fromkeys(text for _, text in sorted(topics.items()))
    return _datasets(texts, "Python's documentation", length, task, tokenizer, vocabulary, val_fraction)


def files(
    path: str | None,
    length: int = 128,
    task: str = "next_token",
    tokenizer: str | None = None,
    vocabulary: int | None = None,
    val_fraction: float = 0.01,
    pattern: str = "*.txt",
) -> dict[str, Dataset]:
    """One UTF-8 file, or every file under a folder that matches ``pattern``, in order of name."""
    root = require_path("data.path", path, "a text file or a folder of them")
    found = sorted(file for file in root.rglob(pattern) if file.is_file()) if root.is_dir() else [root]
    if not found:
        raise ConfigError(f"data.path: {root} holds no {pattern} files. Set data.pattern to match your files.")
    pieces = (piece for file in found for piece in _read(file))
    return _datasets(pieces, str(root), length, task, tokenizer, vocabulary, val_fraction)


def _read(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            while piece := stream.read(PIECE_CHARACTERS):
                yield piece + stream.readline(PIECE_CHARACTERS)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Convert it, or leave it out of data.path.") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Fix it, or leave it out of data.path.") from None


def _datasets(
    pieces: Iterable[str],
    origin: str,
    length: int,
    task: str,
    name: str | None,
    vocabulary: int | None,
    val_fraction: float,
) -> dict[str, Dataset]:
    """``name`` is the tokenizer's, and ``vocabulary`` how many tokens the model knows."""
    if task not in TASKS:
        raise ConfigError(
            f"Plain text has no labels for task={task}. Set data.task to one of {', '.join(TASKS)}, "
            "or pick other data with data=NAME."
        )
    require_counts("data", least=3 if task == "masked_lm" else 2, length=length)
    require_fractions("data", val_fraction=val_fraction)
    tokenizer = None if name is None else _load_tokenizer(name)
    _check_tokenizer(tokenizer, name, length, task, vocabulary)
    tokens = _encode(pieces, tokenizer)
    if len(tokens) <= length:
        raise ConfigError(
            f"{origin} has {len(tokens)} tokens, too few for a row of data.length={length}. "
            "Add text or lower data.length."
        )
    held_out = max(int(len(tokens) * val_fraction), length + 1)
    parts = {"train": tokens}
    if val_fraction and len(tokens) - held_out > length:
        parts = {"train": tokens[:-held_out], "val": tokens[-held_out:]}
    datasets = {split: _rows(part, length, task, tokenizer, split == "val") for split, part in parts.items()}
    # A tokenizer's tables would otherwise count against the budget for the whole run.
    del tokenizer
    trim_heap()
    return datasets


def _check_tokenizer(tokenizer: Any, name: str | None, length: int, task: str, vocabulary: int | None) -> None:
    if task == "masked_lm" and getattr(tokenizer, "mask_token_id", None) is None:
        raise ConfigError(f"data.task=masked_lm needs a tokenizer with a mask token, not data.tokenizer={name}.")
    if tokenizer is not None and length > tokenizer.model_max_length:
        raise ConfigError(f"data.length={length} is more than {name} takes. Use {tokenizer.model_max_length} or less.")
    needed = 256 if tokenizer is None else len(tokenizer)
    if vocabulary is not None:
        require_counts("data", vocabulary=vocabulary)
        if vocabulary < needed:
            raise ConfigError(
                f"The text has {needed} kinds of token, more than {vocabulary}. Set model.vocabulary={needed}."
            )


def _rows(tokens: Tensor, length: int, task: str, tokenizer: Any, fixed: bool) -> Dataset:
    if task == "next_token":
        return NextTokenRows(tokens, length)
    if task == "causal_lm":
        return CausalRows(tokens, length)
    ends = (tokenizer.cls_token_id, tokenizer.sep_token_id)
    return MaskedRows(tokens, length, tokenizer.mask_token_id, len(tokenizer), None if None in ends else ends, fixed)


def _load_tokenizer(name: str) -> Any:
    transformers = hub.import_transformers()
    try:
        name = hub.source("data.tokenizer", name)
        with hub.loading("data.tokenizer", name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ConfigError as error:
        raise ConfigError(f"{error} With a Hugging Face model, data.tokenizer follows model.name.") from None
    shed_library_pages()
    # Given a folder with a model and no vocabulary, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(
            f"data.tokenizer={name} holds no tokenizer. Set data.tokenizer to a hub name, or to null for bytes."
        )
    return tokenizer


def _encode(pieces: Iterable[str], tokenizer: Any) -> Tensor:
    """All the tokens, in the narrowest type that holds them."""
    kind = numpy.uint8 if tokenizer is None else numpy.uint16 if len(tokenizer) <= 1 << 16 else numpy.int32
    packed = bytearray()
    for piece in pieces:
        if tokenizer is None:
            packed += piece.encode()
        else:
            packed += numpy.array(tokenizer.encode(piece, add_special_tokens=False, verbose=False), kind).tobytes()
    return torch.from_numpy(numpy.frombuffer(packed, kind))
