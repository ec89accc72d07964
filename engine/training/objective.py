"""Turn a batch into a loss, by the two conventions that a user's model may follow, and score its predictions."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..batches.containers import children_of, is_record, tensors_in
from ..compat.dispatch import without_torch_function
from ..spec.errors import ConfigError
from ..tasks.task import Task, field_of
from .label_tracing import LabelTracer
from .reduction import Reduction, find_reduction
from .scoring import Predictions, Score, predictions_of

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SHAPES_SHOWN = 4


class Objective:
    def __init__(
        self,
        criterion: Callable[[Any, Any], Tensor],
        precision: str,
        device: torch.device,
        watches: bool = False,
        task: Task | None = None,
    ) -> None:
        """If it ``watches``, the first pass to reach its loss decides ``reduction``."""
        self.criterion, self.precision, self.device = criterion, precision, device
        self.task = task or Task()
        self.task.start(criterion, device)
        # A loss over pairs is a mean over samples, whatever it calls for their tokens.
        self.reduction = Reduction("samples") if self.task.has_reference else Reduction()
        self.is_watching = watches and not self.task.has_reference
        self.on_predictions: Callable[[Predictions | None], None] | None = None  # for metrics, while scoring
        self._tracer: LabelTracer | None = None
        self._model: Any = None

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.precision, self.device)

    def output(self, model: Callable[..., Any], data: Any) -> Any:
        self._model = model
        data = self._conventional(data)
        if isinstance(data, Mapping):
            with self._watching(data):
                return _call(model, (), self.task.inputs(data))
        return _call(model, (data[0],), {})

    def loss(self, output: Any, data: Any, factor: float = 1.0) -> Tensor:
        """The batch's loss times ``factor``, in float32 or wider."""
        data = self._conventional(data)
        if isinstance(data, Mapping):
            loss = self.task.loss(output, data)
        else:
            prediction = self._prediction(output)
            try:
                with self._watching(data):
                    loss = self.criterion(prediction, data[1])
            except Exception as error:
                error.add_note(
                    f"The loss was given the output {_shapes(prediction)} and the target {_shapes(data[1])}."
                )
                raise
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError(_no_loss_message(loss, data))
        if self._tracer is not None:
            self._learn_reduction(self._tracer, loss, data)
        if loss.element_size() < 4:
            loss = loss.float()
        return loss * factor  # also by 1, so that every pass runs the operators that were planned for

    def count(self, data: Any) -> float | None:
        """What the batch's loss divides by, or None if that is its samples."""
        return self.reduction.count(self._conventional(data))

    def score(self, output: Any, data: Any, factor: float) -> Score:
        loss, data = self.loss(output, data).item() * factor, self._conventional(data)
        ratios = self.task.measure(output, data)
        predictions = predictions_of(output, data, self.reduction)
        if self.on_predictions is not None:
            with torch.autocast(self.device.type, enabled=False):
                self.on_predictions(predictions)
        # A language model's accuracy per token costs a pass over its logits, so it has to be asked for.
        if predictions is None or (
            isinstance(data, Mapping) and predictions.targets.dim() > 1 and self.on_predictions is None
        ):
            return Score(loss, ratios)
        right, labels = predictions.hits()
        return Score(loss, ratios | ({"accuracy": (right, labels)} if labels else {}))

    def _conventional(self, data: Any) -> Any:
        """A mapping or a pair. A dataclass is its fields by name, unless they are two that the model does not take."""
        if is_record(data) and not isinstance(data, Mapping):
            data = children_of(data)
            if len(data) == 2 and _misfit(self._model, (), data):
                return tuple(data.values())
        if isinstance(data, Mapping) or (isinstance(data, list | tuple) and len(data) == 2):
            return data
        found = f"{len(data)} values" if isinstance(data, list | tuple) else f"a {type(data).__name__}"
        raise ConfigError(
            f"data gives {found} per batch. Each item must be (input, target), "
            "or a mapping of the model's keyword arguments."
        )

    def _watching(self, data: Any) -> contextlib.AbstractContextManager[Any]:
        self._tracer = LabelTracer(data) if self.is_watching else None
        return self._tracer or contextlib.nullcontext()

    def _learn_reduction(self, tracer: LabelTracer, loss: Tensor, data: Any) -> None:
        # A model's own `reduction` is more likely to be about pooling.
        maker, name = (self._model, "loss_reduction") if isinstance(data, Mapping) else (self.criterion, "reduction")
        declared, ignored = getattr(maker, name, None), getattr(maker, "ignore_index", None)
        with without_torch_function():
            self.reduction = find_reduction(tracer.calls, loss, data, declared, ignored)
        self._tracer, self.is_watching = None, False

    def _prediction(self, output: Any) -> Any:
        """PyTorch's own losses take a tensor. A user's gets the output whole."""
        if isinstance(output, Tensor) or not type(self.criterion).__module__.startswith("torch.nn."):
            return output
        if isinstance(logits := field_of(output, "logits"), Tensor):
            return logits
        raise ConfigError(
            f"model returned a {type(output).__name__}, and {type(self.criterion).__name__} takes a tensor. "
            "Return a tensor or an output with `logits`, or give a loss of your own that takes this output."
        )


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, HALF_TYPES[precision]) if precision in HALF_TYPES else contextlib.nullcontext()


def _call(model: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """Call the model. Where it fails, say what the batch has to do with that."""
    try:
        return model(*args, **keywords)
    except Exception as error:
        if isinstance(error, TypeError) and "argument" in str(error):
            _check_arguments(model, args, keywords)
        error.add_note(f"The model was given {_shapes(args or keywords)} by data.")
        raise


def _misfit(model: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> inspect.Signature | None:
    """The model's signature, if it is known not to take these arguments."""
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return signature
    return None


def _check_arguments(model: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    if (signature := _misfit(model, args, keywords)) is not None:
        given = "(input, target)" if args else f"a mapping with the keys {', '.join(map(str, keywords))}"
        raise ConfigError(
            f"data gives {given}, which does not fit the model's forward({', '.join(signature.parameters)}). "
            "Give (input, target) to a model with one argument, or a mapping of its arguments' names to a model "
            "that returns its loss."
        ) from None


def _shapes(value: Any) -> str:
    with without_torch_function():  # A pipeline's stage would answer from its tape.
        tensors = [tensor for tensor in tensors_in(value) if not tensor.is_nested]  # which has no shape
        shapes = [f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}" for tensor in tensors]
    return ", ".join(shapes[:_SHAPES_SHOWN] + ["..."] * (len(shapes) > _SHAPES_SHOWN)) or "no tensor"


def _no_loss_message(loss: Any, data: Any) -> str:
    found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
    if isinstance(data, Mapping):
        return (
            f"model returned {found} for a batch with the keys {', '.join(map(str, data))}. Given a mapping it must "
            "return a scalar, or an output with `loss`; a Hugging Face model needs `labels` in the batch for that."
        )
    return f"loss returned {found}. It must return one number per batch, as reduction=mean does."
