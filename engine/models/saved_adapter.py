"""Put a saved adapter back on its base model: to train it further, or to merge it into the weights."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..data.checks import import_extra
from ..spec.adapter_folder import CONFIG_FILE, PEFT_PREFIX
from ..spec.errors import ConfigError
from .kinds import is_transformers_model, task_of
from .origin import note_origin, origin_of
from .vocabulary import grow

EXPORT_FIRST = "merge it with launch export RUN, and name the weights that this writes"


def saved_config(folder: str, model: Any) -> Any:
    """peft's settings for training the adapter on this model."""
    config = import_extra("peft", "finetune", "An adapter").PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning or any(Path(folder).glob(f"*/{CONFIG_FILE}")):
        raise ConfigError(f"{folder} holds a learnt prompt or several adapters. Load it in a _target_ of your own.")
    if config.task_type not in (None, task_of(model).peft_type):
        raise ConfigError(
            f"The adapter in {folder} is for another task than {task_of(model).name}. Give it data of its own kind, "
            f"or {EXPORT_FIRST}."
        )
    config.inference_mode, config.base_model_name_or_path = False, None
    rows = getattr(config, "trainable_token_indices", None) or []
    if isinstance(rows, list) and rows:  # Of the input embedding.
        rows = config.trainable_token_indices = {name_of(model, model.get_input_embeddings()): rows}
    if is_transformers_model(model):
        prefix, stored = f"{PEFT_PREFIX}{name_of(model, _embedding(model))}", _stored(folder)
        tables = [stored.get(f"{prefix}.{name}", ()) for name in ("weight", "base_layer.weight")]
        grow(model, max([*map(len, tables), *(max(tokens) + 1 for tokens in dict(rows).values())]))
    return config


def name_of(model: nn.Module, layer: nn.Module | None) -> str:
    return next((name for name, module in model.named_modules() if module is layer), "")


def fill(adapted: Any, folder: str) -> None:
    """Give a new adapter the saved one's weights. A head for other classes, and rows of new tokens, stay as built."""
    peft = import_extra("peft", "finetune", "An adapter")
    base, stored = adapted.get_base_model(), _stored(folder)
    state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if differing := sorted(key for key in state.keys() ^ stored.keys() if "lora_" in key):
        layer = differing[0].removeprefix(PEFT_PREFIX).partition(".lora_")[0]
        raise ConfigError(
            f"The adapter in {folder} has other layers than this job's, such as {layer}. "
            f"Remove adapter.targets, or {EXPORT_FIRST}."
        )
    layers = (_embedding(base), base.get_output_embeddings()) if is_transformers_model(base) else ()
    tables = {name_of(base, layer): layer for layer in layers if layer is not None}
    for key, tensor in stored.items():
        layer, _, name = key.removeprefix(PEFT_PREFIX).rpartition(".")
        is_table = layer in tables and name in ("weight", "bias")
        own = getattr(tables[layer], name).detach() if is_table else state.get(key, tensor)
        if (is_table or name == "trainable_tokens_delta") and len(own) > len(tensor):
            tensor = torch.cat([tensor.to(own), own[len(tensor) :]])
        elif order := origin_of(base).class_orders.get(layer):
            tensor = tensor[order]
        state[key] = tensor if tensor.shape == own.shape or "lora_" in key else own
    try:
        unknown = peft.set_peft_model_state_dict(adapted, state).unexpected_keys
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        unknown = [str(error).partition("size mismatch for ")[2].partition(":")[0]]
    if unknown:
        raise ConfigError(f"The adapter in {folder} does not fit its base model at {unknown[0]}. Check that model.")
    # What its first job trained beside the adapter would be left out of the next one's folder if it were frozen.
    for name, weight in adapted.named_parameters():
        if name in stored:
            weight.requires_grad_()
    note_origin(base, adapter=None)


def merged(model: Any, folder: str) -> Any:
    """The model itself, with the adapter added to its weights one at a time."""
    config, frozen = saved_config(folder, model), {name for name, w in model.named_parameters() if not w.requires_grad}
    for weight in model.parameters():
        if not weight.untyped_storage().resizable():  # Written to, the pages of a mapped file could never leave.
            weight.data = weight.data.clone()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")  # Both are seen to.
        fill(adapted := import_extra("peft", "finetune", "An adapter").get_peft_model(model, config), folder)
        _untie_adapted_tables(model)
        with torch.no_grad():
            model = adapted.merge_and_unload()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
    return model


def _untie_adapted_tables(model: Any) -> None:
    """A low-rank update of the embedding is not one of the head, though both have one weight."""
    embedding, head = _embedding(model), model.get_output_embeddings()
    is_adapted = any(hasattr(layer, "lora_A") for layer in (embedding, head))
    if is_adapted and embedding is not None and head is not None and head.weight is embedding.weight:
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def _embedding(model: Any) -> Any:
    return model.get_input_embeddings() if model.main_input_name == "input_ids" else None


def _stored(folder: str) -> dict[str, Tensor]:
    import peft

    try:
        return dict(peft.load_peft_weights(str(Path(folder).absolute()), device="cpu"))
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"The adapter's weights in {folder} cannot be read: {error}. Restore them.") from None
