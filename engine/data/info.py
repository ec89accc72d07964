"""What a dataset knows that the task, the model, the saved folder and the console need."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from torch.utils.data import Subset

from .tokenizer import keep_files

LABELS_FILE = "labels.json"  # in a folder of saved weights


class Sample(NamedTuple):
    """A question to show the model's answer to."""

    question: str
    prompt: list[int]
    answer_length: int  # of the data's own answer, in tokens


@dataclass(frozen=True)
class DataInfo:
    """A model's target, and the function that adds an adapter, get it if they have a parameter ``data_info``."""

    summary: str = ""  # printed before training
    task: str = ""  # the name of the task that its rows are for
    labels: tuple[str, ...] = ()  # the classes' names, by number
    tokenizer: str | None = None  # a folder with the tokenizer's files, or its name on the hub
    context: int = 0  # tokens per row, at most
    vocabulary: int = 0  # how many tokens a model must know
    padding: int | None = None  # the token that fills short rows, which a classifier must look past
    padding_side: str = "right"
    end_token: int | None = None  # that ends an answer, and so must stop generation
    pixels: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # the mean and deviation that normalize images
    is_packed: bool = False  # a row holds several sequences, which only their position_ids tell apart
    lengths: numpy.ndarray | None = field(default=None, compare=False)  # of each row, where they differ
    longest_target: int = 0  # where the labels are a sequence with a length of its own
    pairs: int = 0  # of answers, in training and validation together
    checksum: int = 0  # of those pairs, in their order
    sample: Sample | None = None


NO_INFO = DataInfo()


@dataclass(frozen=True)
class Saved:
    """The weights that a command uses. A built-in data or model target gets it if it has a parameter ``saved``."""

    folder: Path
    predicts: bool = False  # then the data's returns an Unlabelled
    prompt: str | None = None  # to predict for, in place of the data's rows


def saved_labels(folder: Path | str) -> tuple[str, ...]:
    """The classes that the weights in a folder were trained with, if there are any."""
    file = Path(folder, LABELS_FILE)
    names = json.loads(file.read_bytes()) if file.is_file() else ()
    return tuple(map(str, names)) if isinstance(names, list) else ()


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
