"""Text as fixed-length rows of tokens: bytes, or the tokens of a Hugging Face tokenizer."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from .checks import require_counts, require_fractions, require_path
from .corpus import listed
from .files import BROKEN_CHARACTER, encoding_of, open_text, reading, visible_files
from .info import DataInfo
from .tokenizer import load_tokenizer, require_length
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
    """One file, or every visible file under a folder that matches ``pattern`` in either case, in order of name."""
    root = require_path("data.path", path, "a text file or a folder of them")
    found = [root]
    if root.is_dir():
        found = [file for file in visible_files(root) if _matches(file.relative_to(root), str(pattern))]
    if not found:
        raise ConfigError(f"data.path: {root} holds no {pattern} files. Set data.pattern to match your files.")
    # A pipe can be read only once.
    encodings = {file: encoding_of(file) if file.is_file() else "utf-8-sig" for file in found}
    guessed = [f"{file.name} as {name}" for file, name in encodings.items() if not name.startswith("utf")]
    summary = f"Not Unicode, and read by a guess: {listed(guessed)}. Convert to UTF-8 to be sure." if guessed else ""
    pieces = (piece for file, encoding in encodings.items() for piece in _read(file, encoding))
    return _datasets(pieces, str(root), length, task, tokenizer, vocabulary, val_fraction, summary)


def _matches(file: PurePath, pattern: str) -> bool:
    return PurePath(str(file).lower()).match(pattern.lower().removeprefix("**/"))


def _read(file: Path, encoding: str) -> Iterator[str]:
    with reading(file), open_text(file, encoding) as stream:
        while piece := stream.read(PIECE_CHARACTERS):
            piece += stream.readline(PIECE_CHARACTERS)
            if BROKEN_CHARACTER.search(piece):
                raise ConfigError(
                    f"{file} is not text in {encoding}. Convert it to UTF-8, or leave it out of data.path."
                )
            yield piece


def _datasets(
    pieces: Iterable[str],
    origin: str,
    length: int,
    task: str,
    name: str | None,
    vocabulary: int | None,
    val_fraction: float,
    summary: str = "",
) -> dict[str, Dataset]:
    """``name`` is the tokenizer's, and ``vocabulary`` how many tokens the model knows."""
    if task not in TASKS:
        raise ConfigError(
            f"Plain text has no labels for task={task}. Set data.task to one of {', '.join(TASKS)}, "
            "or pick other data with data=NAME."
        )
    require_counts("data", least=3 if task == "masked_lm" else 2, length=length)
    require_fractions("data", val_fraction=val_fraction)
    tokenizer = None if name is None else load_tokenizer(name)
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
    datasets["train"].info = DataInfo(summary, tokenizer=getattr(tokenizer, "name_or_path", None))  # type: ignore[attr-defined]
    # A tokenizer's tables would otherwise count against the budget for the whole run.
    del tokenizer
    trim_heap()
    return datasets


def _check_tokenizer(tokenizer: Any, name: str | None, length: int, task: str, vocabulary: int | None) -> None:
    if task == "masked_lm" and getattr(tokenizer, "mask_token_id", None) is None:
        raise ConfigError(f"data.task=masked_lm needs a tokenizer with a mask token, not data.tokenizer={name}.")
    if tokenizer is not None:
        require_length(tokenizer, length)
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
