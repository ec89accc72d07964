"""Hugging Face models, in training mode and without the key-value cache that only generation uses."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..compat.pretrained import config_attribute
from ..data import hub
from ..data.checks import require_choice, require_counts
from ..data.info import NO_INFO, DataInfo, Saved
from ..data.labels import loosely
from ..data.records import shown
from ..memory.process import shed_library_pages
from ..profiling.shape_only import needs_values
from ..spec.adapter_folder import adapter_settings, base_name
from ..spec.errors import ConfigError
from ..spec.paths import user_path
from ..tasks.catalog import MODEL_TASKS, TASKS, task_for
from ..tasks.language import CausalLM, MaskedLM
from ..tasks.task import Task
from .origin import note_origin

DTYPES = ("float32", "bfloat16", "float16", "auto")
_OF_THE_DATA = ("id2label", "label2id", "problem_type", "pad_token_id")  # in a classifier's configuration


def load(
    name: str | None,
    task: str | None = None,
    pretrained: bool = True,
    config: Mapping[str, Any] | None = None,
    context: int | None = None,
    tokenizer: str | None = None,
    dtype: str = "float32",
    data_info: DataInfo = NO_INFO,
    saved: Saved | None = None,
) -> nn.Module:
    """A model from the hub or a folder, with ``config`` laid over its own. Of an adapter's folder, its base.

    ``context`` and ``tokenizer`` describe the rows that it trains on: the data options read them.
    Without a ``task``, it gets the head for the data's.
    """
    is_whole = saved and saved.predicts and (saved.folder / "config.json").exists()  # and so needs no base
    name = hub.source("model.name", saved.folder if saved and is_whole else name)
    purpose = _task(task, data_info)
    task_for(data_info).check_config(config or {})
    require_choice("model.dtype", dtype, DTYPES)
    adapter = name if pretrained and adapter_settings(name) is not None else None
    name, orders = base_name(name), {}
    if dtype != "auto" and {"dtype", "torch_dtype"} & {*(config or {})}:
        raise ConfigError("model.config sets a dtype, which model.dtype decides. Set that key in its place.")
    transformers = hub.import_transformers()
    if saved:
        hide_load_report()
    with hub.loading("model.name", name):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _configure(settings, config or {}, (data_info.context or None) if context is None else context)
        new_head, own_classes = "num_labels" in (config or {}), _classes(settings)
        if purpose.head_settings():
            _fit_head(settings, purpose, config or {})
            new_head = True
        builder = _builder(transformers, settings, purpose)
        if pretrained and needs_values():
            model, drawn = _with_weights(builder, name, settings, dtype, new_head)
            if new_head and len(own_classes) == settings.num_labels:
                orders = _reorder_head(model, own_classes, _classes(settings))
        else:
            own = settings.dtype or torch.float32
            model, drawn = builder.from_config(settings, dtype=own if dtype == "auto" else getattr(torch, dtype)), ()
    drawn, tokenizer = tuple(sorted({*drawn, *orders})), None if tokenizer is None else str(user_path(tokenizer))
    note_origin(model, drawn=drawn, tokenizer=tokenizer, adapter=adapter, class_orders=orders)
    return _ready(model, purpose, bool(pretrained))


def untrained(family: str, task: str, vocabulary: int, context: int, config: Mapping[str, Any]) -> nn.Module:
    """Random weights for a model type such as ``gpt2``, sized by ``config``. It needs no download."""
    purpose = _task(task, NO_INFO)
    require_counts("model", vocabulary=vocabulary)
    transformers = hub.import_transformers()
    require_choice("model.family", family, list(transformers.CONFIG_MAPPING.keys()))
    settings = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0)
    _configure(settings, config, context)
    builder = _builder(transformers, settings, purpose)
    try:
        model = builder.from_config(settings, dtype=torch.float32)
    except ValueError as error:
        raise ConfigError(f"model.config does not make a {family} model: {error}") from None
    return _ready(model, purpose, is_pretrained=False)


def hide_load_report() -> None:
    """transformers would warn that a head is untrained, just before it gets its saved weights."""
    # With a higher level in place of a filter, it would warn of every layer that is not sharded.
    logging.getLogger("transformers.modeling_utils").addFilter(lambda record: record.levelno >= logging.ERROR)


def _task(name: str | None, info: DataInfo) -> Task:
    if name is not None:
        require_choice("model.task", name, MODEL_TASKS)
    return TASKS[name or info.task or CausalLM.name](info)


def _ready(model: Any, task: Task, is_pretrained: bool) -> nn.Module:
    # transformers cannot tell the loss from a name such as GPT2LMHeadModel, and warns before it picks this one.
    if isinstance(task, CausalLM) and getattr(model, "loss_type", "") is None:
        model.loss_type = task.head
    note_origin(model, is_pretrained=is_pretrained, use_cache=getattr(model.config, "use_cache", None))
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    shed_library_pages()
    return model.train()


def _with_weights(builder: Any, name: str, settings: Any, dtype: str, new_head: bool) -> tuple[Any, tuple[str, ...]]:
    """The model, and those of its modules that the checkpoint has no weights for."""
    # On a GPU, transformers would fetch other kernels from the hub at the first validation, and train on with those.
    model, report = builder.from_pretrained(
        name, config=settings, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True, use_kernels=False
    )
    shapes = {key: (tuple(saved), tuple(wanted)) for key, saved, wanted in report["mismatched_keys"]}
    if any(
        not new_head or saved[1:] != wanted[1:] or wanted[0] != settings.num_labels for saved, wanted in shapes.values()
    ):
        raise ConfigError(
            f"The weights of model.name={name} do not fit the shapes that its configuration gives. "
            "Take the change out of model.config, or set model.pretrained=false."
        )
    weights = {key for key, _ in model.named_parameters()} & {*report["missing_keys"], *shapes}
    return model, tuple(sorted({key.rpartition(".")[0] for key in weights} - {""}))


def _classes(settings: Any) -> list[str]:
    return [loosely(str(name)) for _, name in sorted((settings.id2label or {}).items())]


def _reorder_head(model: Any, before: list[str], after: list[str]) -> dict[str, list[int]]:
    """Move each output to where its class now is. Returns that order by the head's name, if it changed."""
    known = {name: number for number, name in enumerate(before)}
    sources = [known.pop(name, None) for name in after]
    spare = iter(sorted({*range(len(before))} - {*sources}))
    order = [next(spare) if source is None else source for source in sources]
    if order == sorted(order):
        return {}
    heads = [(name, layer) for name, layer in model.named_modules() if getattr(layer, "out_features", 0) == len(order)]
    if not heads:
        raise ConfigError(f"The model's classes cannot be put in another order. Set data.labels=[{','.join(before)}].")
    name, head = heads[-1]
    with torch.no_grad():
        for weight in head.parameters():
            weight.copy_(weight[order])
    return {name: order}


def _fit_head(settings: Any, task: Task, overrides: Mapping[str, Any]) -> None:
    """A head that model.config has sized keeps its size."""
    asked = {key: getattr(settings, key) for key in overrides if key in _OF_THE_DATA}
    wanted = task.head_settings()
    names = wanted.pop("id2label", None)
    if names and ("num_labels" not in overrides or settings.num_labels == len(names)):
        wanted |= {"num_labels": len(names), "id2label": names, "label2id": {name: n for n, name in names.items()}}
    settings.update(wanted)
    # A decoder classifies a text by its last token that is not this one.
    if task.info.padding is not None:
        settings.get_text_config().pad_token_id = task.info.padding
    for key, value in asked.items():
        if value != getattr(settings, key):
            raise ConfigError(
                f"model.config.{key}={overrides[key]} does not suit the data, which makes it "
                f"{shown(getattr(settings, key))}. Remove that key."
            )


def _configure(settings: Any, overrides: Mapping[str, Any], context: int | None = None) -> None:
    for key, value in overrides.items():
        key = config_attribute(settings, key)
        if not hasattr(settings, key):
            require_choice("model.config", key, sorted(settings.to_dict()))
        if key in settings.sub_configs and isinstance(value, Mapping):
            _configure(getattr(settings, key), value)
        elif key == "id2label" and isinstance(value, Mapping) and all(str(number).isdigit() for number in value):
            settings.id2label = {int(number): name for number, name in value.items()}  # A job file's keys are text.
        else:
            setattr(settings, key, value)
    if context is not None:
        require_counts("model", context=context)
        limit = getattr(settings, "max_position_embeddings", None) or 0
        if 0 < limit < context:
            raise ConfigError(f"model.context={context} is more than the model's {limit} positions. Lower it.")


def _builder(transformers: Any, settings: Any, task: Task) -> Any:
    heads = {kind.head for kind in MODEL_TASKS.values() if type(settings) in _model_types(transformers, kind.head)}
    # An encoder has a causal head too, but sees the tokens that it should predict, and would learn to copy them.
    if MaskedLM.head in heads and not getattr(settings, "is_decoder", False):
        heads.discard(CausalLM.head)
    if task.head not in heads:
        names = [name for name, kind in MODEL_TASKS.items() if kind.head in heads]
        fix = f"Set model.task to {' or '.join(names)}." if names else "Build it with a _target_ of your own."
        own = CausalLM.name if isinstance(task, CausalLM) else task.name
        raise ConfigError(f"model.task={own} does not suit a {settings.model_type} model. {fix}")
    return getattr(transformers, f"AutoModel{task.head}")


def _model_types(transformers: Any, head: str) -> Any:
    table = re.sub("(?<=[a-z])(?=[A-Z])", "_", head.replace("Seq2Seq", "SeqToSeqCausal")).upper()
    return getattr(transformers, f"MODEL_{table}_MAPPING")
