"""Give a transformers model rows for the tokens that were added to its tokenizer."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.hub import local_folder
from ..data.info import DataInfo
from ..spec.errors import ConfigError
from .origin import note_origin, origin_of

_SAME_ROW = 0.1  # Rows are the same if they differ by less than this share of their length.
_ROWS_AT_ONCE = 1024


def vocabulary_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def fit_vocabulary(model: Any, info: DataInfo, weights: Path | None) -> None:
    """Grow it for the data's tokens, or to the size of the ``weights`` that it will get, and note which are new."""
    known, origin = vocabulary_of(model.config), origin_of(model)
    if known is None:
        return
    added, size = _added_tokens(info.tokenizer), known
    if known < info.vocabulary:
        # A token out of range would fail inside a kernel, and on CUDA without saying why.
        if not added.issuperset(range(known, info.vocabulary)):
            raise ConfigError(
                f"The data has token {info.vocabulary - 1:,}, but the model knows {known:,} tokens. "
                "Set model.tokenizer to the model's own, to which tokens may have been added."
            )
        size = max(added) + 1
    if weights and (weights / "config.json").exists():
        size = max(size, vocabulary_of(type(model.config).from_pretrained(weights)) or 0)
    grow(model, size)
    # Many models have spare rows, so a new token need not lie past the last one.
    own = _added_tokens(origin.adapter) or _added_tokens(model.name_or_path)
    new = {token for token in added - own if own and token < size} | {*range(known, size)}
    if origin.is_pretrained and weights is None and info.vocabulary - 1 in added:
        # Of tokens that were added in the model's own folder only the rows tell. They are the last of the data's.
        table = (model.get_output_embeddings() or model.get_input_embeddings()).weight
        last = takewhile(added.__contains__, reversed(range(info.vocabulary)))
        new |= {*takewhile(lambda token: token in new or is_untrained(table, token), last)}
    note_origin(model, new_tokens=tuple(sorted(new)))


@torch.no_grad()
def is_untrained(table: Tensor, token: int) -> bool:
    """Rows that pretraining never saw were all pushed the same way, and one that was added later is the mean."""
    row, pieces = table[token].float(), table.split(_ROWS_AT_ONCE)
    mean = torch.stack([rows.float().sum(0) for rows in pieces]).sum(0, keepdim=True) / len(table)
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in (*pieces, mean)])
    return int((distances <= _SAME_ROW * row.norm()).sum()) > 1


def grow(model: Any, size: int) -> None:
    """A new row is the mean of the old ones, so that its token is neither likely nor far from the others."""
    known = vocabulary_of(model.config) or size
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)  # Its own way makes three copies of the table.
    with torch.no_grad():
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            for weight in layer.parameters(recurse=False):
                weight[known:] = weight[:known].mean(0)


def _added_tokens(name: str | None) -> set[int]:
    """From a tokenizer's files, if they are on this machine. Loading it would count against the budget."""
    folder = local_folder(name, "tokenizer_config.json") if name else None
    if folder and (file := folder / "tokenizer.json").is_file():
        listing = file.read_text(encoding="utf-8").partition('"added_tokens":')[2].lstrip() or "[]"
        return {token["id"] for token in json.JSONDecoder().raw_decode(listing)[0]}
    if folder and (file := folder / "tokenizer_config.json").is_file():
        return set(map(int, json.loads(file.read_bytes()).get("added_tokens_decoder", ())))
    return set()
