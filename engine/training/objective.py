"""Turn a batch into a loss, by the two conventions that a user's model may follow, and score its predictions."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..batches.batch import tensors_in
from ..spec.errors import ConfigError

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
IGNORED_LABEL = -100
_SHAPES_SHOWN = 4


@dataclass
class Score:
    """Sums over samples, so that scores add up across batches and processes."""

    loss: float = 0.0
    samples: float = 0
    correct: float = 0
    labels: float = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.loss + other.loss,
            self.samples + other.samples,
            self.correct + other.correct,
            self.labels + other.labels,
        )


@dataclass(frozen=True)
class Objective:
    criterion: Callable[[Any, Any], Tensor]
    precision: str
    device: torch.device

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision not in HALF_TYPES:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, HALF_TYPES[self.precision])

    def output(self, model: Callable[..., Any], data: Any) -> Any:
        if isinstance(data, Mapping):
            return _call(model, (), data)
        if isinstance(data, list | tuple) and len(data) == 2:
            return _call(model, (data[0],), {})
        found = f"{len(data)} values" if isinstance(data, list | tuple) else f"a {type(data).__name__}"
        raise ConfigError(
            f"data gives {found} per batch. Each item must be (input, target), "
            "or a mapping of the model's keyword arguments."
        )

    def loss(self, output: Any, data: Any, factor: float = 1.0) -> Tensor:
        """The batch's mean loss times ``factor``, in float32 or wider."""
        if isinstance(data, Mapping):
            loss = output if isinstance(output, Tensor) else _field(output, "loss")
        else:
            prediction = self._prediction(output)
            try:
                loss = self.criterion(prediction, data[1])
            except Exception as error:
                error.add_note(
                    f"The loss was given the output {_shapes(prediction)} and the target {_shapes(data[1])}."
                )
                raise
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError(_no_loss_message(loss, data))
        if loss.element_size() < 4:
            loss = loss.float()
        return loss if factor == 1 else loss * factor

    def score(self, output: Any, data: Any, samples: float) -> Score:
        return Score(self.loss(output, data).item() * samples, samples, *self._hits(output, data))

    def _prediction(self, output: Any) -> Any:
        """PyTorch's own losses take a tensor. A user's gets the output whole."""
        if isinstance(output, Tensor) or not type(self.criterion).__module__.startswith("torch.nn."):
            return output
        if isinstance(logits := _field(output, "logits"), Tensor):
            return logits
        raise ConfigError(
            f"model returned a {type(output).__name__}, and {type(self.criterion).__name__} takes a tensor. "
            "Return a tensor or an output with `logits`, or give a loss of your own that takes this output."
        )

    def _hits(self, output: Any, data: Any) -> tuple[int, int]:
        """Right predictions and labels; no labels where the task is not plainly classification."""
        logits = output if isinstance(output, Tensor) else _field(output, "logits")
        labels = data.get("labels", data.get("label")) if isinstance(data, Mapping) else data[1]
        if not isinstance(logits, Tensor) or not isinstance(labels, Tensor) or labels.is_floating_point():
            return 0, 0
        # A model that computes its own loss may shift token labels, as causal language models do.
        if logits.dim() < 2 or (isinstance(data, Mapping) and labels.dim() != 1):
            return 0, 0
        for axis in (1, logits.dim() - 1):
            if logits.shape[:axis] + logits.shape[axis + 1 :] == labels.shape and logits.shape[axis] > 1:
                counted = labels != getattr(self.criterion, "ignore_index", IGNORED_LABEL)
                return int(((logits.argmax(axis) == labels) & counted).sum()), int(counted.sum())
        return 0, 0


def _call(model: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """Call the model. Where it fails, say what the batch has to do with that."""
    try:
        return model(*args, **keywords)
    except Exception as error:
        if isinstance(error, TypeError) and "argument" in str(error):
            _check_arguments(model, args, keywords)
        error.add_note(f"The model was given {_shapes(args or keywords)} by data.")
        raise


def _check_arguments(model: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        given = "(input, target)" if args else f"a mapping with the keys {', '.join(map(str, keywords))}"
        raise ConfigError(
            f"data gives {given}, which does not fit the model's forward({', '.join(signature.parameters)}). "
            "Give (input, target) to a model with one argument, or a mapping of its arguments' names to a model "
            "that returns its loss."
        ) from None


def _shapes(value: Any) -> str:
    with torch._C.DisableTorchFunction():  # A pipeline's stage would answer from its tape.
        tensors = [tensor for tensor in tensors_in(value) if not tensor.is_nested]  # which has no shape
        shapes = [f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}" for tensor in tensors]
    return ", ".join(shapes[:_SHAPES_SHOWN] + ["..."] * (len(shapes) > _SHAPES_SHOWN)) or "no tensor"


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _no_loss_message(loss: Any, data: Any) -> str:
    found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
    if isinstance(data, Mapping):
        return (
            f"model returned {found} for a batch with the keys {', '.join(map(str, data))}. Given a mapping it must "
            "return a scalar, or an output with `loss`; a Hugging Face model needs `labels` in the batch for that."
        )
    return f"loss returned {found}. It must return one number per batch, as reduction=mean does."
