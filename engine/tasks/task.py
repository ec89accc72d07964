"""A task says how rows become a batch, which head and loss the model gets, how it is scored and what it predicts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..data.info import NO_INFO, DataInfo
from ..data.tokenizer import load_tokenizer
from ..spec.errors import ConfigError
from ..spec.job import Generation

Ratios = dict[str, tuple[float, float]]  # by metric, a numerator and a denominator, which add up across batches


class Encoded(NamedTuple):
    """A text as the model's input."""

    text: Any
    tokens: list[int]
    is_cut: bool = False
    words: Sequence[int | None] = ()  # the word of each token, where the text came as a list of words


class Task:
    """Itself the task of data that names none: the batches go to the model as they are."""

    name: ClassVar[str] = ""
    head: ClassVar[str] = ""  # what follows AutoModel in the name of the transformers class that builds the model
    peft_type: ClassVar[str | None] = None
    context: ClassVar[int] = 128  # tokens per row, unless the job says
    columns: ClassVar[tuple[str, ...]] = ("prediction",)  # of what ``predict`` gives
    generates: ClassVar[bool] = False
    has_reference: ClassVar[bool] = False  # whether its loss compares the model with what it was at the start

    def __init__(self, info: DataInfo = NO_INFO) -> None:
        self.info, self.generation = info, Generation()

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded when first used, since it takes memory that training does not need."""
        return load_tokenizer(self.info.tokenizer)

    # The model

    def head_settings(self) -> dict[str, Any]:
        """What the configuration of a transformers model must say to suit the data."""
        return {}

    def check_config(self, overrides: Mapping[str, Any]) -> None:
        """Raise ConfigError for a key of ``model.config`` that it would undo."""

    def check(self, model: Any) -> None:
        """Raise ConfigError if a transformers model does not suit the data."""

    def prepare(self, model: nn.Module) -> None:
        """Called once the model has its adapter."""

    # The loss, for a batch that is a mapping

    def start(self, criterion: Any, device: torch.device) -> None:
        """``criterion`` is what the ``loss`` option built."""

    def inputs(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model's keyword arguments."""
        return batch

    def loss(self, output: Any, batch: Mapping[str, Any]) -> Any:
        return output if isinstance(output, Tensor) else field_of(output, "loss")

    # Scores

    @property
    def metrics(self) -> tuple[str, ...]:
        """Those that ``measure`` gives. Higher is better."""
        return ()

    def measure(self, output: Any, batch: Any) -> Ratios:
        """For a validation batch, after its loss."""
        return {}

    def begin_step(self) -> None:
        """Called before the passes of a training step."""

    def measure_step(self) -> Ratios:
        """For the training passes since ``begin_step``."""
        return {}

    # Use

    def generate_by(self, generation: Generation) -> None:
        if generation != Generation() and not self.generates:
            raise ConfigError("generation.* is for tasks that write text, and this job's does not. Remove those keys.")
        self.generation = generation

    def predict(self, model: Any, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        """A value in each of ``columns`` for each input."""
        raise NotImplementedError


def field_of(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def logits_of(output: Any) -> Any:
    return output if isinstance(output, Tensor) else field_of(output, "logits")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
