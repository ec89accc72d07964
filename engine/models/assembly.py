"""Make a job's data and model, and let each know what it needs of the other."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ..compat.pretrained import attention_kind
from ..data.info import DataInfo, Saved
from ..spec.adapter_folder import adapter_settings
from ..spec.errors import ConfigError
from ..spec.job import Job
from ..tasks.catalog import task_for
from .kinds import base_of, is_transformers_model
from .origin import note_origin, origin_of
from .saved_adapter import EXPORT_FIRST, merged
from .vocabulary import fit_vocabulary


def load_data(job: Job) -> Any:
    """What the data target returns."""
    return _offering(job.data, saved=_saved(job))()


def assemble(job: Job, info: DataInfo) -> nn.Module:
    """The job's model, fitted to the data's classes, with its adapter."""
    adapt = job.adapter() if job.adapter else None  # first, so that a bad key is found before a long download
    model, task = _offering(job.model, data_info=info, saved=_saved(job))(), task_for(info)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model returned a {type(model).__name__}. Its _target_ must return an nn.Module.")
    # from_pretrained returns a model in eval mode. One that has only parts in it, such as frozen norms, means it.
    if not model.training:
        model.train()
    if is_transformers_model(base_of(model)):
        fit_vocabulary(base_of(model), info, job.weights)
        if adapt is None and (saved := origin_of(model).adapter):
            model = merged(model, saved)
        task.check(base_of(model))
    if info.is_packed:
        _check_packing(model, info.vocabulary)
    if adapt is not None:
        model = _adapted(model, adapt, job, info)
    if job.weights is None and (left := next(filter(None, (origin_of(m).adapter for m in model.modules())), None)):
        raise ConfigError(f"Your own _target_ leaves out the adapter in {left}. Load it there, or {EXPORT_FIRST}.")
    task.prepare(model)
    return model


def _saved(job: Job) -> Saved | None:
    return Saved(job.weights, job.command == "predict", job.prompt) if job.weights else None


def _offering(target: Callable[..., Any], **offers: Any) -> Callable[..., Any]:
    """The target, with those of the arguments that it has a parameter for."""
    takes = inspect.signature(target).parameters
    return partial(target, **{name: value for name, value in offers.items() if name in takes})


def _adapted(model: nn.Module, adapt: Callable[..., Any], job: Job, info: DataInfo) -> nn.Module:
    """An adapter that is loaded or resumed has rows for the tokens that it had when it was saved, and no others."""
    if job.weights and adapter_settings(job.weights) is not None:
        note_origin(model, adapter=str(job.weights), class_orders={})
    if job.weights or not _may_train_tokens(job.resume):
        note_origin(model, new_tokens=())
        info = replace(info, end_token=None)
    return _offering(adapt, data_info=info)(model)


def _may_train_tokens(resumed: Path | None) -> bool:
    names = []
    for file in resumed.rglob("*.safetensors") if resumed else ():
        with (
            contextlib.suppress(OSError, SafetensorError),
            safe_open(file, "numpy") as tensors,
        ):  # Loading reports those.
            names += tensors.keys()
    return not names or any("trainable_tokens" in name for name in names)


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
