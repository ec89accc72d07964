"""Make a job's data and model, and let each know what it needs of the other."""

import contextlib
import inspect
import json
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ..compat.pretrained import attention_kind
from ..data.info import LABELS_FILE, DataInfo, providing
from ..spec.errors import ConfigError
from ..spec.job import Job
from .kinds import base_of, is_transformers_model


def load_data(job: Job) -> Any:
    """What the data target returns. For saved weights, classes keep the numbers that they were trained with."""
    labels = []
    if job.weights and (job.weights / LABELS_FILE).exists():
        labels = json.loads((job.weights / LABELS_FILE).read_bytes())
    with providing(DataInfo(labels=tuple(labels))):
        return job.data()


def assemble(job: Job, info: DataInfo) -> nn.Module:
    """The job's model, fitted to the data's classes, with its adapter."""
    adapt = job.adapter() if job.adapter else None  # first, so that a bad key is found before a long download
    with providing(info):
        model = job.model()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model returned a {type(model).__name__}. Its _target_ must return an nn.Module.")
    # from_pretrained returns a model in eval mode. One that has only parts in it, such as frozen norms, means it.
    if not model.training:
        model.train()
    if is_transformers_model(base_of(model)):
        _check_sizes(base_of(model), info)
    if info.is_packed:
        _check_packing(model, info.vocabulary)
    if adapt is None:
        return model
    with providing(info if _may_train_tokens(job) else replace(info, end_token=None)):
        return adapt(model)


def _may_train_tokens(job: Job) -> bool:
    """An adapter that is loaded or resumed trains a token's row only if it did when it was saved."""
    saved, names = job.weights or job.resume, []
    for file in saved.rglob("*.safetensors") if saved else ():
        with (
            contextlib.suppress(OSError, SafetensorError),
            safe_open(file, "numpy") as tensors,
        ):  # Loading reports those.
            names += tensors.keys()
    return not names or any("trainable_tokens" in name for name in names)


def _check_sizes(model: Any, info: DataInfo) -> None:
    """A token or a label out of range would fail inside a kernel, and on CUDA without saying why."""
    known = getattr(model.config.get_text_config(), "vocab_size", info.vocabulary)
    if known < info.vocabulary:
        raise ConfigError(
            f"The data has token {info.vocabulary - 1:,}, but the model knows {known:,} tokens. "
            "Set model.tokenizer to the model's own."
        )
    if type(model).__name__.endswith("Classification") and model.config.num_labels < len(info.labels):
        raise ConfigError(
            f"The data has {len(info.labels)} classes, but the model has {model.config.num_labels}. "
            f"Give it num_labels={len(info.labels)}."
        )


def _check_packing(model: Any, vocabulary: int) -> None:
    """Run one sequence behind two different ones. A recurrent layer, or a mask that ignores positions, shows it."""
    if "flash" in attention_kind(getattr(model, "config", None)):
        raise ConfigError("data.pack=true cannot be checked with flash attention. Use sdpa, or set data.pack=false.")
    takes = inspect.signature(model.forward).parameters
    if not ({"position_ids", "use_cache"} <= takes.keys() or any(p.kind is p.VAR_KEYWORD for p in takes.values())):
        raise ConfigError("data.pack=true needs a model that takes position_ids and use_cache. Set data.pack=false.")
    device, dtype = next((weight.device, weight.dtype) for weight in model.parameters() if weight.is_floating_point())
    tokens = torch.linspace(0, vocabulary - 1, 8).long().to(device)
    positions = torch.tensor([[0, 1, 2, 0, 1]], device=device)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        rows = [torch.cat([front, tokens[6:]])[None] for front in (tokens[:3], tokens[3:6])]
        outputs = [model(input_ids=row, labels=row, position_ids=positions, use_cache=False) for row in rows]
    for module, is_training in modes:
        module.training = is_training
    if not hasattr(outputs[0], "logits"):
        raise ConfigError("data.pack=true is checked on the model's logits, and it returns none. Set data.pack=false.")
    first, second = (output.logits[:, 3:].float() for output in outputs)
    # Experts see other tokens beside the same one, and may round it differently.
    if (first - second).abs().max() > torch.finfo(dtype).eps ** 0.5 / 2 * first.abs().max():
        raise ConfigError(
            f"{type(base_of(model)).__name__} lets a packed conversation see the one before it. Set data.pack=false."
        )
