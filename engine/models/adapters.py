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
from ..data.info import NO_INFO, DataInfo
from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from .kinds import has_adapter, task_of
from .nf4 import quantize_frozen_layers
from .origin import origin_of
from .saved_adapter import EXPORT_FIRST, fill, name_of, saved_config
from .vocabulary import is_untrained

Adapt = Callable[..., nn.Module]  # of a model and, optionally, data_info
Targets = Sequence[str] | str | None

_HEADED_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")  # With these, peft trains and saves the head by itself.
_EVERY_LINEAR = "all-linear"
_HEADS = ("classifier", "score", "qa_outputs")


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


def _checked(targets: Targets) -> list[str] | str | None:
    """A list of names, or a regular expression."""
    if targets is None or targets == _EVERY_LINEAR:
        return targets
    if isinstance(targets, list | tuple) and targets:
        return [str(name) for name in targets]
    if isinstance(targets, str):
        with contextlib.suppress(re.error):
            return [targets] if re.fullmatch(r"[\w.]+", targets) else re.compile(targets).pattern
    raise ConfigError(
        f"adapter.targets={targets} must be a list of names, as in [q_proj,v_proj], or a regular expression."
    )


def _with_lora(
    targets: list[str] | str | None, options: dict[str, Any], model: Any, data_info: DataInfo = NO_INFO
) -> nn.Module:
    peft = import_extra("peft", "finetune", "An adapter")
    shed_library_pages()
    if has_adapter(model):
        raise ConfigError("model has an adapter already. Remove the adapter key to train that one.")
    task = task_of(model).peft_type  # which tells AutoPeftModel the class to load
    # Frozen, a layer that was drawn at random would be another one when the adapter is loaded.
    drawn = [
        name
        for name in origin_of(model).drawn
        if task not in _HEADED_TASKS or not any(part.endswith(_HEADS) for part in name.split("."))
    ]
    names = [name for name, _ in model.named_modules()]
    kinds = dict.fromkeys(name.rpartition(".")[2] for name, layer in model.named_modules() if _is_layer(layer))
    advice = f"Its layers are named {listed(list(kinds), 20)}."
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise ConfigError(f"adapter.targets: the model has no layer {target}. {advice}")
    if saved := origin_of(model).adapter:
        config = _to_go_on(saved, model, options)
    else:
        config = peft.LoraConfig(task_type=task, target_modules=_EVERY_LINEAR, **options)
    config.target_modules = set(targets) if isinstance(targets, list) else targets or config.target_modules
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *drawn])) or None
    rows = dict(config.trainable_token_indices or {})
    for layer, tokens in _untrained_rows(model, config, data_info.end_token if task == "CAUSAL_LM" else None).items():
        rows[layer] = list(dict.fromkeys([*rows.get(layer, ()), *tokens]))
    config.trainable_token_indices = rows or None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds the right value by itself
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
        raise ConfigError(f"The adapter does not fit the model: {cause}. Set adapter.targets. {advice}") from None
    for module in adapted.modules():
        _train_in_float32(module)
    if saved:
        fill(adapted, saved)
    return adapted


def _to_go_on(folder: str, model: Any, options: dict[str, Any]) -> Any:
    """The saved adapter's settings. Of the job's, only the dropout can change without undoing what it has learnt."""
    config = saved_config(folder, model)
    if config.peft_type != "LORA":
        raise ConfigError(f"The adapter in {folder} is no LoRA. Set adapter=none to merge it and train every weight.")
    if (options["r"], options["lora_alpha"]) != (config.r, config.lora_alpha):
        raise ConfigError(
            f"The adapter in {folder} cannot take adapter.r={options['r']} adapter.alpha={options['lora_alpha']:g}. "
            f"Set its own, adapter.r={config.r} adapter.alpha={config.lora_alpha:g}, or {EXPORT_FIRST}."
        )
    config.lora_dropout = options["lora_dropout"]
    return config


def _untrained_rows(model: Any, config: Any, end_token: int | None) -> dict[str, list[int]]:
    """By layer, as peft takes them: the rows of added tokens, and the head's for an end token that is new to it."""
    new = origin_of(model).new_tokens
    if not new and end_token is None:
        return {}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    rows = {name_of(model, embedding): list(new)}
    if type(head) is nn.Linear:
        ends = [end_token] if end_token is not None and is_untrained(head.weight, end_token) else []
        layer = embedding if embedding.weight is head.weight else head  # peft follows the tie
        rows[name_of(model, layer)] = [*new, *ends]
    rows = {layer: tokens for layer, tokens in rows.items() if tokens}
    if rows and head is not None and embedding.weight is head.weight:
        both = name_of(model, embedding), name_of(model, head)
        if _is_trained(both[0], config) != _is_trained(both[1], config):
            raise ConfigError(
                f"The data has tokens that the model must learn, and the adapter has only one of {' and '.join(both)}, "
                "which share their weight. Put both in adapter.targets, or neither."
            )
    return {layer: tokens for layer, tokens in rows.items() if not _is_trained(layer, config)}


def _is_trained(layer: str, config: Any) -> bool:
    """Whether the adapter can change each of the layer's rows as it is."""
    from peft.tuners.tuners_utils import check_target_module_exists

    is_whole = any(f".{layer}".endswith(f".{name}") for name in config.modules_to_save or ())
    return is_whole or bool(check_target_module_exists(config, layer))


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


def _quantized(adapt: Adapt, model: nn.Module, data_info: DataInfo = NO_INFO) -> nn.Module:
    adapted = adapt(model, data_info)  # in place, and first, since peft knows the layers by their class
    if not quantize_frozen_layers(model):
        raise ConfigError("adapter=qlora finds no frozen linear layer to keep in 4 bits. Use adapter=lora.")
    return adapted
