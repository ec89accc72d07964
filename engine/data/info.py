"""What a dataset knows that the model, the saved folder and the console need."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import Subset


@dataclass(frozen=True)
class DataInfo:
    summary: str = ""  # printed before training
    labels: tuple[str, ...] = ()  # the classes' names, by number
    tokenizer: Path | None = None  # a folder of what the tokenizer's save_pretrained wrote
    padding: int | None = None  # the token that rows are padded with
    is_packed: bool = False  # a row holds several sequences, which only their position_ids tell apart


NO_INFO = DataInfo()
_current: ContextVar[DataInfo] = ContextVar("data_info", default=NO_INFO)


def data_info(dataset: Any) -> DataInfo:
    if isinstance(dataset, Subset):
        return data_info(dataset.dataset)
    info = getattr(dataset, "info", None)
    return info if isinstance(info, DataInfo) else NO_INFO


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
