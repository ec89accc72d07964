"""The targets of conf/adapter. Each returns a function that gives a model its adapter, through peft."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.checks import import_extra, require_counts, require_fractions
from ..data.corpus import listed
from ..data.info import provided
from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from .kinds import has_adapter, is_transformers_model
from .nf4 import quantize_frozen_layers
from .origin import origin_of

Adapt = Callable[[nn.Module], nn.Module]
Targets = Sequence[str] | str | None

# By the end of a class's name. With these three tasks, peft trains and saves the head by itself.
_HEADED_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_HEADS = ("classifier", "score", "qa_outputs")
_SAME_ROW = 0.1  # Rows are the same if they differ by less than this share of their length.
_ROWS_AT_ONCE = 1024


def lora(
    r: int = 8, alpha: float = 16, dropout: float = 0.0, targets: Targets = None, optimizer_defaults: object = None
) -> Adapt:
    """``optimizer_defaults`` is for the model options, which read it."""
    require_counts("adapter", r=r)
    require_fractions("adapter", dropout=dropout)
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 < alpha < float("inf"):
        raise ConfigError(f"adapter.alpha={alpha} must be a number above 0.")
    return partial(_with_lora, _checked(targets), {"r": r, "lora_alpha": alpha, "lora_dropout": dropout})


def qlora(
    r: int = 8, alpha: float = 16, dropout: float = 0.0, targets: Targets = None, optimizer_defaults: object = None
) -> Adapt:
    return partial(_quantized, lora(r, alpha, dropout, targets))


def _checked(targets: Targets) -> list[str] | str:
    """A list of names, or a regular expression."""
    if targets is None or targets == "all-linear":
        return "all-linear"
    if isinstance(targets, list | tuple) and targets:
        return [str(name) for name in targets]
    if isinstance(targets, str):
        with contextlib.suppress(re.error):
            return [targets] if re.fullmatch(r"[\w.]+", targets) else re.compile(targets).pattern
    raise ConfigError(
        f"adapter.targets={targets} must be a list of names, as in [q_proj,v_proj], or a regular expression."
    )


def _with_lora(targets: list[str] | str, options: dict[str, Any], model: Any) -> nn.Module:
    peft = import_extra("peft", "finetune", "An adapter")
    shed_library_pages()
    if has_adapter(model):
        raise ConfigError("model has an adapter already. Remove the adapter key to train that one.")
    task = _task(model)
    # Frozen, a layer that was drawn at random would be another one when the adapter is loaded.
    drawn = [
        name
        for name in origin_of(model).drawn
        if task not in _HEADED_TASKS.values() or not any(part.endswith(_HEADS) for part in name.split("."))
    ]
    names = [name for name, _ in model.named_modules()]
    kinds = dict.fromkeys(name.rpartition(".")[2] for name, layer in model.named_modules() if _is_layer(layer))
    advice = f"Its layers are named {listed(list(kinds), 20)}."
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise ConfigError(f"adapter.targets: the model has no layer {target}. {advice}")
    if task == "CAUSAL_LM" and (token := provided().end_token) is not None:
        options = options | {"trainable_token_indices": _untrained_rows(model, token)}
    config = peft.LoraConfig(task_type=task, target_modules=targets, modules_to_save=drawn or None, **options)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds the right value by itself
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
        raise ConfigError(f"The adapter does not fit the model: {cause}. Set adapter.targets. {advice}") from None
    for module in adapted.modules():
        _train_in_float32(module)
    return adapted


def _untrained_rows(model: Any, token: int) -> dict[str, list[int]] | None:
    """The head's row for a token that pretraining never saw, by layer, as peft takes it.

    Such rows are all pushed the same way, so no change below the head can raise one of them above the others.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if type(head) is not nn.Linear:
        return None
    with torch.no_grad():
        row = head.weight[token].float()
        distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.weight.split(_ROWS_AT_ONCE)])
        if int((distances <= _SAME_ROW * row.norm()).sum()) < 2:
            return None
    layer = embedding if embedding.weight is head.weight else head  # peft follows the tie
    return {next(name for name, module in model.named_modules() if module is layer): [token]}


def _train_in_float32(module: nn.Module) -> None:
    """peft leaves a new head in the model's dtype. bfloat16 loses small updates, and Adam divides by 0 in float16."""
    own = list(module.parameters(recurse=False))
    dtypes = [
        weight.dtype for weight in own if weight.requires_grad and weight.dtype in (torch.float16, torch.bfloat16)
    ]
    if dtypes:
        module.float()
        module.register_forward_pre_hook(_widened)
        module.register_forward_hook(partial(_narrowed, dtypes[0]))


def _widened(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_cast(value, torch.float32) for value in inputs)


def _narrowed(dtype: torch.dtype, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    return _cast(output, dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _is_layer(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and not nn.parameter.is_lazy(weight) and weight.dim() > 1


def _task(model: Any) -> str | None:
    """What tells AutoPeftModel which class to load."""
    if not is_transformers_model(model):
        return None
    if headed := [task for ending, task in _HEADED_TASKS.items() if type(model).__name__.endswith(ending)]:
        return headed[0]
    if model.can_generate() and model.main_input_name == "input_ids":
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return None


def _quantized(adapt: Adapt, model: nn.Module) -> nn.Module:
    adapted = adapt(model)  # in place, and first, since peft knows the layers by their class
    if not quantize_frozen_layers(model):
        raise ConfigError("adapter=qlora finds no frozen linear layer to keep in 4 bits. Use adapter=lora.")
    return adapted
