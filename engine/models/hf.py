"""Hugging Face models, in float32 and training mode, without the key-value cache that only generation uses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..data import hub
from ..data.checks import require_choice, require_counts
from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError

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

    ``context`` and ``tokenizer`` describe the rows that it trains on: the text data options read them.
    """
    name = hub.source("model.name", name)
    require_choice("model.task", task, AUTO_CLASSES)
    require_choice("model.dtype", dtype, DTYPES)
    transformers = hub.import_transformers()
    with hub.loading("model.name", name):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _configure(settings, config or {}, context)
        builder = _builder(transformers, settings, task)
        if pretrained:
            model = _with_weights(builder, name, settings, dtype, new_head="num_labels" in (config or {}))
        else:
            model = builder.from_config(settings, dtype=(settings.dtype or "float32") if dtype == "auto" else dtype)
    return _ready(model, task)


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
    return _ready(model, task)


def _ready(model: Any, task: str) -> nn.Module:
    # transformers cannot tell the loss from a name such as GPT2LMHeadModel, and warns before it picks this one.
    if task == "causal_lm" and getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"
    shed_library_pages()
    return model.train()


def _with_weights(builder: Any, name: str, settings: Any, dtype: str, new_head: bool) -> nn.Module:
    try:
        return builder.from_pretrained(name, config=settings, dtype=dtype, ignore_mismatched_sizes=new_head)
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise ConfigError(
            f"The weights of model.name={name} do not fit the shapes that its configuration gives. "
            "Take the change out of model.config, or set model.pretrained=false."
        ) from None


def _configure(settings: Any, overrides: Mapping[str, Any], context: int | None) -> None:
    for key, value in overrides.items():
        # Its constructor takes attn_implementation and the like, and keeps them under a private name.
        key = f"_{key}" if key.endswith("_implementation") and hasattr(settings, f"_{key}") else key
        if not hasattr(settings, key):
            require_choice("model.config", key, sorted(settings.to_dict()))
        setattr(settings, key, value)
    if hasattr(settings, "use_cache"):
        settings.use_cache = False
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
