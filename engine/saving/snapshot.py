"""The model's and the optimizer's state as named tensors and JSON values, and the way back.

Everything is keyed by the unwrapped model's names, never by position or process, so that a checkpoint loads under any
strategy and any cut.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..control.fitter import Fitter
from ..spec.errors import ConfigError, TightfitError
from .checkpoints import Checkpoint
from .model_part import ModelPart
from .tensor_file import Stored

MODEL = "model/"


def take_snapshot(part: ModelPart) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """This process's share. Call inside ``managed()``; the tensors are the live ones."""
    values: dict[str, Any] = {"optimizer": {}, "extra": {}}
    tensors: dict[str, Tensor] = {}
    if part.shard.replica != 0:
        return values, tensors
    for name, tensor in _named_tensors(part.model):
        if part.owns(name):
            tensors[MODEL + name] = tensor
            if state := part.optimizer.state.get(tensor):
                values["optimizer"][name] = _encode(state, f"optimizer/{name}", tensors)
    for name, module in _with_extra_state(part.model):
        if part.owns(name):
            values["extra"][name] = _encode(module.get_extra_state(), f"extra/{name}", tensors)
    return values, tensors


def check_same_model(checkpoint: Checkpoint, part: ModelPart) -> None:
    stored = {name.removeprefix(MODEL): entry for name, entry in checkpoint.tensors.items() if name.startswith(MODEL)}
    for difference in _differences(stored, part):
        raise ConfigError(
            f"Checkpoint {checkpoint.folder} is from another model: {difference}. "
            f"Resume with the model that wrote it ({checkpoint.run['model']}), or drop resume. "
            "A command that names no job file, model or data takes them from the run."
        )
    theirs, ours = checkpoint.run["optimizer"], type(part.optimizer).__name__
    if theirs != ours:
        raise ConfigError(
            f"Checkpoint {checkpoint.folder} holds the state of the optimizer {theirs}, and this job has {ours}. "
            "Resume with the optimizer that wrote it, or drop resume."
        )


def _differences(stored: dict[str, Stored], part: ModelPart) -> Iterator[str]:
    for name, parameter in part.model.named_parameters():
        entry = stored.get(name)
        if entry is None:
            yield f"it has no {name}"
        elif part.holds(name) and (entry.shape, entry.dtype) != (tuple(parameter.shape), parameter.dtype):
            yield f"its {name} is {list(entry.shape)} {entry.dtype}, not {list(parameter.shape)} {parameter.dtype}"
    # A buffer may be None until the first pass, and may change its shape.
    modules = part.model.named_modules(remove_duplicate=False)
    known = {_join(prefix, name) for prefix, module in modules for name in (*module._buffers, *module._parameters)}
    yield from (f"this model has no {name}" for name in stored if name not in known)
    for name in dict(part.model.named_buffers()):
        path, _, attribute = name.rpartition(".")
        if name not in stored and attribute not in part.model.get_submodule(path)._non_persistent_buffers_set:
            yield f"it has no {name}"


def restore_snapshot(checkpoint: Checkpoint, part: ModelPart, fitter: Fitter) -> None:
    parameters = dict(part.model.named_parameters())
    optimized = {parameter: group for group in part.optimizer.param_groups for parameter in group["params"]}
    for key, entry in checkpoint.tensors.items():
        name = key.removeprefix(MODEL)
        if key.startswith(MODEL) and part.holds(name):
            with fitter.managed():
                entry.read_into(parameters[name] if name in parameters else _buffer(part.model, name, entry, fitter))
    for name, state in _saved(checkpoint, "optimizer").items():
        if part.holds(name) and parameters[name] in optimized:
            with fitter.managed():
                _restore_optimizer_state(state, parameters[name], optimized[parameters[name]], checkpoint, part)
    extras = _saved(checkpoint, "extra")
    for name, module in _with_extra_state(part.model):
        if name in extras:
            with fitter.managed():
                module.set_extra_state(_decode(extras[name], checkpoint, None))


def _restore_optimizer_state(
    saved: Any, parameter: Tensor, group: dict, checkpoint: Checkpoint, part: ModelPart
) -> None:
    counts_on_host = not (group.get("fused") or group.get("capturable"))  # where torch.optim keeps `step`
    for key, value in saved["dict"]:
        like = None if key == "step" and counts_on_host else parameter
        part.optimizer.state[parameter][key] = _decode(value, checkpoint, like)


def _buffer(model: nn.Module, name: str, entry: Stored, fitter: Fitter) -> Tensor:
    """The model's buffer, replaced first where training had given it another shape."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    buffer = getattr(module, attribute)
    if (
        buffer is None
        or buffer.layout != torch.strided
        or (tuple(buffer.shape), buffer.dtype) != (entry.shape, entry.dtype)
    ):
        fresh = torch.empty(entry.shape, dtype=entry.dtype, device=fitter.device)
        if buffer is None or buffer.layout == torch.strided:  # a sparse one is taken to be constant
            setattr(module, attribute, fresh)
        return fresh
    return buffer


def _saved(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    return {name: value for process in checkpoint.processes for name, value in process[kind].items()}


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Buffers that ``state_dict`` leaves out are here too: training may change them."""
    yield from model.named_parameters()
    yield from model.named_buffers()


def _with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for prefix, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield _join(prefix, "_extra_state"), module


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[_encode(k, name, tensors), _encode(v, f"{name}/{k}", tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TightfitError(
        f"A checkpoint cannot hold {name}, a {type(value).__name__}. Use tensors, numbers, text, lists or dicts."
    )


def _decode(value: Any, checkpoint: Checkpoint, like: Tensor | None) -> Any:
    """Tensors go beside ``like``, with its layout where the shapes agree; without it, on the host."""
    if isinstance(value, list):
        return [_decode(item, checkpoint, like) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decode(value["tuple"], checkpoint, like))
    if "dict" in value:
        return {_decode(key, checkpoint, like): _decode(item, checkpoint, like) for key, item in value["dict"]}
    entry = checkpoint.tensors[value["tensor"]]
    if like is not None and tuple(like.shape) == entry.shape:
        tensor = torch.empty_like(like, dtype=entry.dtype)
    else:
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu" if like is None else like.device)
    entry.read_into(tensor)
    return tensor
