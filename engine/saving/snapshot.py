"""The model's and the optimizer's state as named tensors and JSON values, and the way back.

Everything is keyed by the unwrapped model's names, never by position or process, so that a checkpoint loads under any
strategy, any cut and any number of processes.

Under an adapter, a frozen weight that is still as it was built is left out. Its checksum stands in for it, and a resume
holds the weight that it builds to that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.saved_state import is_in_state_dict, slot_names
from ..control.controller import Controller
from ..spec.errors import ConfigError
from .checkpoints import Checkpoint
from .model_part import ModelPart
from .optimizer_extras import Settings, load_extras, save_extras
from .optimizer_state import load_states, save_states
from .plain_state import Marks, load_state, mark_state, save_state
from .tensor_file import Stored, tensor_checksum
from .values import pack, plain_parts, unpack

MODEL = "model/"


@dataclass(frozen=True)
class Origin:
    """The job as it was built, which a resume builds again and so a checkpoint need not hold."""

    settings: Settings
    plain: Marks
    frozen: dict[str, int] = field(default_factory=dict)  # the checksums of the weights that may be left out


def origin_of(part: ModelPart, has_adapter: bool) -> Origin:
    """Call inside ``managed()``, before anything is trained or loaded. A peft model has an adapter of its own."""
    is_adapted = has_adapter or any(hasattr(module, "peft_config") for module in part.model.modules())
    frozen = {
        key: tensor_checksum(tensor)
        for name, weight in part.model.named_parameters()
        if is_adapted and part.shard.replica == 0 and part.owns(name) and not weight.requires_grad
        for key, tensor in plain_parts(name, weight).items()
    }
    return Origin(Settings.of(part.optimizer), mark_state(part.model), frozen)


def take_snapshot(
    part: ModelPart, origin: Origin, rank: int, sharded: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """This process's share. Call inside ``managed()``; the tensors are the live ones."""
    values: dict[str, Any] = {"optimizer": {}, "extra": {}, "frozen": {}}
    tensors: dict[str, Tensor] = {}
    values["plain"] = save_state(part.model, origin.plain, f"plain/{rank}", tensors)
    if part.shard.replica == 0 or sharded:
        values["optimizer"] = save_states(part, tensors)
        values["learnt"] = save_extras(part.optimizer, origin.settings, f"learnt/{rank}", tensors)
    if part.shard.replica != 0:
        return values, tensors
    for name, whole in _named_tensors(part.model):
        for key, tensor in plain_parts(name, whole).items() if part.owns(name) else ():
            if key in origin.frozen and origin.frozen[key] == tensor_checksum(tensor):
                values["frozen"][key] = origin.frozen[key]
            else:
                tensors[MODEL + key] = tensor
    for name, module in _with_extra_state(part.model):
        if part.owns(name):
            values["extra"][name] = pack(module.get_extra_state(), f"extra/{name}", tensors)
    return values, tensors


def check_same_model(checkpoint: Checkpoint, part: ModelPart) -> None:
    for difference in _differences(_stored_model(checkpoint), _saved(checkpoint, "frozen"), part):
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


def _differences(stored: dict[str, Stored], frozen: dict[str, int], part: ModelPart) -> Iterator[str]:
    for name, parameter in part.model.named_parameters():
        for key, tensor in plain_parts(name, parameter).items() if part.holds(name) else ():
            if (entry := stored.get(key)) is None and key not in frozen:
                yield f"it has no {key}"
            elif entry and (entry.shape, entry.dtype) != (tuple(tensor.shape), tensor.dtype):
                yield f"its {key} is {list(entry.shape)} {entry.dtype}, not {list(tensor.shape)} {tensor.dtype}"
    # A buffer may be None until the first pass, and may change its shape.
    modules = part.model.named_modules(remove_duplicate=False)
    known = {_join(prefix, name) for prefix, module in modules for name in slot_names(module)}
    wholes = {key: key if key in known else _wrapper_of(key, known) for key in (*stored, *frozen)}
    yield from (f"this model has no {key}" for key, whole in wholes.items() if whole is None)
    for name in dict(part.model.named_buffers()).keys() - wholes.values():
        path, _, attribute = name.rpartition(".")
        if is_in_state_dict(part.model.get_submodule(path), attribute):
            yield f"it has no {name}"


def _wrapper_of(key: str, known: set[str]) -> str | None:
    while key and key not in known:
        key = key.rpartition("/")[0]
    return key or None


def restore_snapshot(
    checkpoint: Checkpoint, part: ModelPart, origin: Origin, rank: int, controller: Controller
) -> list[str]:
    """Returns the names of the model's plain attributes that could not be brought back."""
    with controller.managed():
        _check_frozen(checkpoint, part, origin)
    _restore_model(_stored_model(checkpoint), part, controller)
    load_states(_saved(checkpoint, "optimizer"), checkpoint.tensors, part, controller.managed)
    optimizer_extras = [process["learnt"] for process in checkpoint.processes if "learnt" in process]
    extras = _saved(checkpoint, "extra")
    with controller.managed():
        # This rank's own values win. The others' fill in for a parameter group of which it had no weight.
        for saved in (*reversed(optimizer_extras), *optimizer_extras[rank : rank + 1]):
            load_extras(saved, checkpoint.tensors, part.optimizer, controller.device)
        plain = _plain_state(checkpoint, rank)
        lost = load_state(part.model, plain["values"], checkpoint.tensors, controller.device)
        for name, module in _with_extra_state(part.model):
            if name in extras:
                module.set_extra_state(unpack(extras[name], checkpoint.tensors, None))
    return list(dict.fromkeys(plain["lost"] + lost))


def _plain_state(checkpoint: Checkpoint, rank: int) -> dict[str, list[Any]]:
    """A replica has its own. Each stage of a pipeline saved a part, and this process's own values win."""
    saved = [process["plain"] for process in checkpoint.processes if "plain" in process]
    own = saved[rank : rank + 1] or saved[:1]
    has_replicas = len(saved) == checkpoint.run.get("replicas")
    sources = own if has_replicas else [*reversed(saved), *own]
    values = {(entry["path"], entry["key"]): entry for source in sources for entry in source["values"]}
    return {"values": list(values.values()), "lost": [name for source in saved for name in source["lost"]]}


def _check_frozen(checkpoint: Checkpoint, part: ModelPart, origin: Origin) -> None:
    """The other replicas take their weights from the first."""
    frozen = _saved(checkpoint, "frozen")
    for name, weight in part.model.named_parameters() if part.shard.replica == 0 else ():
        for key, tensor in plain_parts(name, weight).items() if part.owns(name) else ():
            if key in frozen and frozen[key] != (origin.frozen.get(key) or tensor_checksum(tensor)):
                raise ConfigError(
                    f"Checkpoint {checkpoint.folder} holds an adapter without its frozen weights, and this job's "
                    f"{name} is not the one that it was trained on. Resume with the same base model, revision, "
                    "model.dtype and seed, or drop resume."
                )


def _restore_model(stored: dict[str, Stored], part: ModelPart, controller: Controller) -> None:
    targets = {name: tensor for name, tensor in _named_tensors(part.model) if part.holds(name)}
    plain = {key: tensor for name, whole in targets.items() for key, tensor in plain_parts(name, whole).items()}
    buffers = {_join(prefix, name) for prefix, module in part.model.named_modules() for name in slot_names(module)}
    buffers -= dict(part.model.named_parameters()).keys()
    for key, entry in stored.items():
        with controller.managed():
            if key in buffers and part.holds(key):
                entry.read_into(_buffer(part.model, key, entry, controller))
            elif key in plain:
                entry.read_into(plain[key])


def _buffer(model: nn.Module, name: str, entry: Stored, controller: Controller) -> Tensor:
    """The model's buffer, replaced first where training had given it another shape."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    buffer = getattr(module, attribute)
    if (
        buffer is None
        or buffer.layout != torch.strided
        or (tuple(buffer.shape), buffer.dtype) != (entry.shape, entry.dtype)
    ):
        fresh = torch.empty(entry.shape, dtype=entry.dtype, device=controller.device)
        if buffer is None or buffer.layout == torch.strided:  # a sparse one is taken to be constant
            setattr(module, attribute, fresh)
        return fresh
    return buffer


def _stored_model(checkpoint: Checkpoint) -> dict[str, Stored]:
    return {name.removeprefix(MODEL): entry for name, entry in checkpoint.tensors.items() if name.startswith(MODEL)}


def _saved(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    return {name: value for process in checkpoint.processes for name, value in process.get(kind, {}).items()}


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
