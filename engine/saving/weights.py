"""Save the final ``state_dict`` as safetensors, in the layout that ``from_pretrained`` reads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..control.fitter import Fitter
from ..data.info import NO_INFO, DataInfo
from ..distributed.ranks import Ranks
from ..memory.slicing import byte_size
from .model_part import ModelPart
from .staging import staged, writing
from .tensor_file import write_tensors

SHARD_BYTES = 2 * 10**9


def _owned_state(part: ModelPart) -> dict[str, Tensor]:
    """A tied tensor is there under its first name only, be it one parameter or two on the same memory."""
    state = {name: t for name, t in part.model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    # Only what is owned here may be asked for its storage.
    return _distinct({name: t for name, t in _distinct(state, id).items() if part.owns(name)}, _identity)


def _distinct(tensors: dict[str, Tensor], identity: Callable[[Tensor], object]) -> dict[str, Tensor]:
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        first.setdefault(identity(tensor), name)
    return {name: tensors[name] for name in first.values()}


def _identity(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    # An absent storage has no address, so ask for the storage itself.
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def save_weights(folder: Path, part: ModelPart, fitter: Fitter, ranks: Ranks, info: DataInfo = NO_INFO) -> None:
    """Each process of the first replica writes what it owns."""
    with fitter.managed():
        shards = _shards(_owned_state(part) if part.shard.replica == 0 else {})
    sizes = ranks.gather([{name: byte_size(tensor) for name, tensor in shard.items()} for shard in shards])
    count, before = sum(map(len, sizes)), sum(map(len, sizes[: ranks.rank]))
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    with staged(folder, ranks) as partial, ranks.together(), writing(folder):
        for file, shard in zip(files[before:], shards, strict=False):
            write_tensors(partial / file, shard, fitter.managed)
        if ranks.first:
            _write_config(partial, part.model)
            if count > 1:
                _write_index(partial, dict(zip(files, (shard for own in sizes for shard in own), strict=True)))


def _shards(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        size += byte_size(tensor)
        if not shards or size > SHARD_BYTES:
            shards.append({})
            size = byte_size(tensor)
        shards[-1][name] = tensor
    return shards


def _write_index(folder: Path, files: dict[str, dict[str, int]]) -> None:
    index = {
        "metadata": {"total_size": sum(sum(sizes.values()) for sizes in files.values())},
        "weight_map": {name: file for file, sizes in files.items() for name in sizes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_config(folder: Path, model: nn.Module) -> None:
    """A Hugging Face model is rebuilt from its config."""
    config: Any = getattr(model, "config", None)
    if not hasattr(model, "save_pretrained") or not hasattr(config, "to_json_file"):
        return
    config.architectures = [type(model).__name__]
    config.to_json_file(folder / "config.json")
    generation: Any = getattr(model, "generation_config", None)
    if hasattr(generation, "to_json_file"):
        generation.to_json_file(folder / "generation_config.json")
