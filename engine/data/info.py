"""What a dataset knows that the model, the saved folder and the console need."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy
from torch.utils.data import Subset

from .tokenizer import keep_files


@dataclass(frozen=True)
class DataInfo:
    summary: str = ""  # printed before training
    labels: tuple[str, ...] = ()  # the classes' names, by number
    tokenizer: str | None = None  # a folder with the tokenizer's files, or its name on the hub
    vocabulary: int = 0  # how many tokens a model must know
    padding: int | None = None  # the token that a classifier must look past
    end_token: int | None = None  # that ends an answer, and so must stop generation
    pixels: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # the mean and deviation that normalize images
    is_packed: bool = False  # a row holds several sequences, which only their position_ids tell apart
    lengths: numpy.ndarray | None = field(default=None, compare=False)  # of each row, where they differ


NO_INFO = DataInfo()
LABELS_FILE = "labels.json"  # in a folder of saved weights
_current: ContextVar[DataInfo] = ContextVar("data_info", default=NO_INFO)


def data_info(dataset: Any) -> DataInfo:
    if isinstance(dataset, Subset):
        return data_info(dataset.dataset)
    if isinstance(info := getattr(dataset, "info", None), DataInfo):
        return info
    tokenizer: Any = getattr(dataset, "tokenizer", None)
    return DataInfo(tokenizer=str(keep_files(tokenizer))) if hasattr(tokenizer, "save_pretrained") else NO_INFO


def row_lengths(dataset: Any) -> numpy.ndarray | None:
    if isinstance(dataset, Subset):
        lengths = row_lengths(dataset.dataset)
        return None if lengths is None else lengths[numpy.asarray(dataset.indices, int)]
    return info.lengths if isinstance(info := getattr(dataset, "info", None), DataInfo) else None


@contextmanager
def providing(info: DataInfo) -> Iterator[None]:
    """A target is called with its keys alone, so what it must agree with reaches it through ``provided``."""
    token = _current.set(info)
    try:
        yield
    finally:
        _current.reset(token)


def provided() -> DataInfo:
    return _current.get()
