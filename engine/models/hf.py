"""Hugging Face models, in training mode and without the key-value cache that only generation uses."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compat.pretrained import config_attribute
from ..data import hub
from ..data.checks import require_choice, require_counts
from ..data.info import DataInfo, provided
from ..data.labels import loosely
from ..data.records import shown
from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from ..spec.paths import user_path
from .origin import Origin, note_origin

AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
    "sequence_classification": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
    "question_answering": "AutoModelForQuestionAnswering",
    "image_classification": "AutoModelForImageClassification",
}
DTYPES = ("float32", "bfloat16", "float16", "auto")
_OF_THE_DATA = ("id2label", "label2id", "problem_type", "pad_token_id")  # in a classifier's configuration


def load(
    name: str | None,
    task: str = "causal_lm",
    pretrained: bool = True,
    config: Mapping[str, Any] | None = None,
    context: int | None = None,
    tokenizer: str | None = None,
    dtype: str = "float32",
) -> nn.Module:
    """A model from the hub or a folder, with ``config`` laid over its own.

    ``context`` and ``tokenizer`` describe the rows that it trains on: the data options read them.
    """
    name = hub.source("model.name", name)
    require_choice("model.task", task, AUTO_CLASSES)
    require_choice("model.dtype", dtype, DTYPES)
    if (Path(name) / "adapter_config.json").exists() and not (Path(name) / "config.json").exists():
        raise ConfigError(
            f"model.name={name} holds an adapter, not a model. Go on with its run by resume=RUN, "
            "or name a folder that peft's merge_and_unload() has been saved to."
        )
    if dtype != "auto" and {"dtype", "torch_dtype"} & {*(config or {})}:
        raise ConfigError("model.config sets a dtype, which model.dtype decides. Set that key in its place.")
    transformers = hub.import_transformers()
    with hub.loading("model.name", name):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _configure(settings, config or {}, context)
        new_head, own_classes = "num_labels" in (config or {}), _classes(settings)
        if task.endswith("_classification") and provided().labels:
            _fit_to_classes(settings, provided(), config or {})
            new_head = True
        builder = _builder(transformers, settings, task)
        if pretrained:
            model, drawn = _with_weights(builder, name, settings, dtype, new_head)
            if new_head and len(own_classes) == settings.num_labels:
                drawn = tuple(sorted({*drawn, *_reorder_head(model, own_classes, _classes(settings))}))
        else:
            own = settings.dtype or torch.float32
            model, drawn = builder.from_config(settings, dtype=own if dtype == "auto" else getattr(torch, dtype)), ()
    return _ready(
        model, task, Origin(bool(pretrained), drawn, None if tokenizer is None else str(user_path(tokenizer)))
    )


def untrained(family: str, task: str, vocabulary: int, context: int, config: Mapping[str, Any]) -> nn.Module:
    """Random weights for a model type such as ``gpt2``, sized by ``config``. It needs no download."""
    require_choice("model.task", task, AUTO_CLASSES)
    require_counts("model", vocabulary=vocabulary)
    transformers = hub.import_transformers()
    require_choice("model.family", family, list(transformers.CONFIG_MAPPING.keys()))
    settings = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0)
    _configure(settings, config, context)
    builder = _builder(transformers, settings, task)
    try:
        model = builder.from_config(settings, dtype=torch.float32)
    except ValueError as error:
        raise ConfigError(f"model.config does not make a {family} model: {error}") from None
    return _ready(model, task, Origin(is_pretrained=False))


def _ready(model: Any, task: str, origin: Origin) -> nn.Module:
    # transformers cannot tell the loss from a name such as GPT2LMHeadModel, and warns before it picks this one.
    if task == "causal_lm" and getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"
    note_origin(model, replace(origin, use_cache=getattr(model.config, "use_cache", None)))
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


def _reorder_head(model: Any, before: list[str], after: list[str]) -> list[str]:
    """Move each output to where its class now is. Returns the head's name if it changed."""
    known = {name: number for number, name in enumerate(before)}
    sources = [known.pop(name, None) for name in after]
    spare = iter(sorted({*range(len(before))} - {*sources}))
    order = [next(spare) if source is None else source for source in sources]
    if order == sorted(order):
        return []
    heads = [(name, layer) for name, layer in model.named_modules() if getattr(layer, "out_features", 0) == len(order)]
    if not heads:
        raise ConfigError(f"The model's classes cannot be put in another order. Set data.labels=[{','.join(before)}].")
    name, head = heads[-1]
    with torch.no_grad():
        for weight in head.parameters():
            weight.copy_(weight[order])
    return [name]


def _fit_to_classes(settings: Any, info: DataInfo, overrides: Mapping[str, Any]) -> None:
    """A head that model.config has sized keeps its size."""
    asked = {key: getattr(settings, key) for key in overrides if key in _OF_THE_DATA}
    if "num_labels" not in overrides or settings.num_labels == len(info.labels):
        settings.num_labels = len(info.labels)
        settings.id2label = dict(enumerate(info.labels))
        settings.label2id = {name: number for number, name in enumerate(info.labels)}
    settings.problem_type = "single_label_classification"
    # A decoder classifies a text by its last token that is not this one.
    if info.padding is not None:
        settings.get_text_config().pad_token_id = info.padding
    for key, value in asked.items():
        if value != getattr(settings, key):
            raise ConfigError(
                f"model.config.{key}={overrides[key]} does not suit the data, which makes it "
                f"{shown(getattr(settings, key))}. Remove that key."
            )


def _configure(settings: Any, overrides: Mapping[str, Any], context: int | None) -> None:
    for key, value in overrides.items():
        key = config_attribute(settings, key)
        if not hasattr(settings, key):
            require_choice("model.config", key, sorted(settings.to_dict()))
        setattr(settings, key, value)
    if context is not None:
        require_counts("model", context=context)
        limit = getattr(settings, "max_position_embeddings", None) or 0
        if 0 < limit < context:
            raise ConfigError(f"model.context={context} is more than the model's {limit} positions. Lower it.")


def _builder(transformers: Any, settings: Any, task: str) -> Any:
    tasks = [key for key in AUTO_CLASSES if type(settings) in _model_types(transformers, key)]
    # An encoder has a causal head too, but sees the tokens that it should predict, and would learn to copy them.
    if "masked_lm" in tasks and "causal_lm" in tasks and not getattr(settings, "is_decoder", False):
        tasks.remove("causal_lm")
    if task not in tasks:
        fix = f"Set model.task to {' or '.join(tasks)}." if tasks else "Build it with a _target_ of your own."
        raise ConfigError(f"model.task={task} does not suit a {settings.model_type} model. {fix}")
    return getattr(transformers, AUTO_CLASSES[task])


def _model_types(transformers: Any, task: str) -> Any:
    table = "SEQ_TO_SEQ_CAUSAL_LM" if task == "seq2seq_lm" else task.upper()
    return getattr(transformers, f"MODEL_FOR_{table}_MAPPING")
