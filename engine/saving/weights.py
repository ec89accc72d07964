"""Save a model's weights as safetensors, in the layout that its own library loads, and read them back."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.ownership import storage_key
from ..compat.pretrained import as_saved
from ..compat.tensors import is_wrapper
from ..control.controller import Controller
from ..data.info import LABELS_FILE, NO_INFO, DataInfo
from ..distributed.ranks import Ranks
from ..memory.slicing import byte_size
from ..models.kinds import base_of, has_adapter, is_peft_model, is_transformers_model
from ..spec.adapter_folder import CONFIG_FILE, PEFT_PREFIX
from ..spec.errors import ConfigError
from ..spec.paths import replace_text
from . import adapters
from .model_part import ModelPart
from .pretrained import write_config, write_tokenizer
from .replacing import replace_folder
from .staging import staged, writing
from .tensor_file import Stored, stored_tensors, write_tensors
from .values import plain_parts

SHARD_BYTES = 2 * 10**9


def save_weights(folder: Path, part: ModelPart, controller: Controller, ranks: Ranks, info: DataInfo = NO_INFO) -> None:
    """Each process of the first replica writes what it owns. The model stays as it was."""
    model, new = part.model, folder.with_name(f".{folder.name}.new")
    with staged(new, ranks) as partial:
        if has_adapter(model):
            _write_adapters(partial, folder, part, controller, ranks, info)
        else:
            _write_model(partial, folder, part, controller, ranks)
        with ranks.together(), writing(folder):
            if ranks.first:
                _describe(partial, model, info)
    with ranks.together(), writing(folder):
        if ranks.first:
            replace_folder(new, folder)


def _describe(folder: Path, model: nn.Module, info: DataInfo) -> None:
    if is_transformers_model(model) and not has_adapter(model):
        write_config(folder, model, info)
    if info.tokenizer or is_transformers_model(base_of(model)):
        write_tokenizer(folder, base_of(model), info)
    if info.labels:
        replace_text(folder / LABELS_FILE, json.dumps(info.labels, indent=2) + "\n")


def _write_model(partial: Path, folder: Path, part: ModelPart, controller: Controller, ranks: Ranks) -> None:
    model = part.model
    with ranks.together(), controller.managed():
        state = _distinct_state(model, part.owns) if part.shard.replica == 0 else {}
        shards = _shards(_as_pretrained(model, state) if is_transformers_model(model) else _plain(state))
    sizes = ranks.gather([{name: byte_size(tensor) for name, tensor in shard.items()} for shard in shards])
    count, before = sum(map(len, sizes)), sum(map(len, sizes[: ranks.rank]))
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    with ranks.together(), writing(folder):
        for file, shard in zip(files[before:], shards, strict=False):
            write_tensors(partial / file, shard, controller.managed)
        if ranks.first and count > 1:
            _write_index(partial, dict(zip(files, (shard for own in sizes for shard in own), strict=True)))


def _write_adapters(
    partial: Path, folder: Path, part: ModelPart, controller: Controller, ranks: Ranks, info: DataInfo
) -> None:
    model: Any = part.model
    names = {id(tensor): name for name, tensor in _first_names(model).items()}
    is_split = ranks.size > part.shard.replicas
    with ranks.together(), writing(folder):
        base_config = adapters.source_config(model)
        if ranks.first:
            adapters.write_adapter_configs(partial, folder, model, base_config, info)
    for name in model.peft_config:
        file = partial / adapters.adapter_folder(name) / adapters.WEIGHTS_FILE
        with ranks.together(), writing(folder):
            if part.shard.replica == 0:
                with controller.managed():
                    state = adapters.adapter_state(model, name, base_config)
                own = {
                    key: t for key, t in state.items() if (part.owns(names[id(t)]) if id(t) in names else ranks.first)
                }
                (partial / "stages").mkdir(exist_ok=True)
                write_tensors(partial / "stages" / f"{ranks.rank}" if is_split else file, own, controller.managed)
        with ranks.together(), writing(folder):
            if ranks.first:
                if is_split:  # peft reads one file, and no index
                    with controller.managed():
                        state = {key: _read(stored) for key, stored in _stored_in(partial / "stages", "*").items()}
                    write_tensors(file, state, controller.managed)
                shutil.rmtree(partial / "stages")


def _first_names(model: nn.Module) -> dict[str, Tensor]:
    return _distinct({name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}, id)


def _distinct_state(model: nn.Module, owns: Callable[[str], bool]) -> dict[str, Tensor]:
    """A tied tensor is there under its first name only, be it one parameter or two on the same memory."""
    # Only what is owned here may be asked for its storage.
    return _distinct({name: tensor for name, tensor in _first_names(model).items() if owns(name)}, _identity)


def _plain(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file holds a quantized weight, or another wrapper, as the tensors inside it."""
    return {key: part for name, tensor in state.items() for key, part in plain_parts(name, tensor).items()}


def _distinct(tensors: dict[str, Tensor], identity: Callable[[Tensor], object]) -> dict[str, Tensor]:
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        first.setdefault(identity(tensor), name)
    return {name: tensors[name] for name in first.values()}


def _identity(tensor: Tensor) -> object:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel() or is_wrapper(tensor):
        return id(tensor)
    # An absent storage has no address, so ask for the storage itself.
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _as_pretrained(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied tensor goes under the name that the others are tied to, which need not be its first."""
    everything, tied = model.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", {})
    names = {name: tied[name] for name, tensor in state.items() if everything.get(tied.get(name)) is tensor}
    with torch.no_grad():
        return as_saved(model, {names.get(name, name): _dense(tensor) for name, tensor in state.items()})


def _dense(weight: Tensor) -> Tensor:
    """``from_pretrained`` knows no wrapper's parts. A product is the one thing that every quantized weight can do."""
    if not is_wrapper(weight) or weight.dim() != 2:
        return weight
    return nn.functional.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).t()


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
    replace_text(folder / "model.safetensors.index.json", json.dumps(index, indent=2) + "\n")


def load_weights(folder: Path, model: Any) -> None:
    """The inverse of ``save_weights``, for a model that is being built within the budget."""
    with torch.no_grad():
        if has_adapter(model) and (folder / CONFIG_FILE).exists():
            for name in model.peft_config:
                _load_adapter(folder / adapters.adapter_folder(name), model, name)
            return
        stored, state = _stored_in(folder, "model*.safetensors"), _distinct_state(model, lambda _: True)
        if stored and is_transformers_model(model) and not has_adapter(model):
            renamed = _as_pretrained(model, state)
            if renamed.keys() != stored.keys() or not set(map(id, renamed.values())) <= set(map(id, state.values())):
                _load_pretrained(folder, model, state)
                return
            state = renamed
        for name, tensor in state.items():
            if nn.parameter.is_lazy(tensor) and name in stored:
                tensor.materialize(stored[name].shape)  # type: ignore[attr-defined]
        _check_fit(folder, stored, state := _plain(state))
        for name, tensor in state.items():
            if tensor.dtype == stored[name].dtype and tensor.layout == torch.strided:
                stored[name].read_into(tensor)
            else:
                tensor.copy_(_read(stored[name]).to_sparse() if tensor.is_sparse else _read(stored[name]))


def _load_adapter(folder: Path, model: Any, name: str) -> None:
    from peft import set_peft_model_state_dict

    stored = _stored_in(folder, adapters.WEIGHTS_FILE)
    _check_fit(folder, stored, adapters.adapter_state(model, name, adapters.source_config(model)))
    prefix = "" if is_peft_model(model) else PEFT_PREFIX
    set_peft_model_state_dict(model, {key.removeprefix(prefix): _read(tensor) for key, tensor in stored.items()}, name)


def _load_pretrained(folder: Path, model: Any, state: dict[str, Tensor]) -> None:
    """Where a family's files cut its weights up, only transformers knows the way back."""
    options = {"dtype": model.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    saved, report = type(model).from_pretrained(folder, config=model.config, **options)
    if wrong := sorted(
        {*report["missing_keys"], *report["unexpected_keys"], *(m[0] for m in report["mismatched_keys"])}
    ):
        raise _misfit(folder, wrong[0])
    values = saved.state_dict()
    for name, tensor in state.items():
        tensor.copy_(values[name])


def _stored_in(folder: Path, pattern: str) -> dict[str, Stored]:
    return {name: stored for file in sorted(folder.glob(pattern)) for name, stored in stored_tensors(file).items()}


def _read(stored: Stored) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype)
    stored.read_into(tensor)
    return tensor


def _check_fit(folder: Path, stored: Mapping[str, Stored], state: Mapping[str, Tensor]) -> None:
    for name in (*state, *stored):
        if name not in stored or name not in state or tuple(state[name].shape) != stored[name].shape:
            raise _misfit(folder, name)


def _misfit(folder: Path, name: str) -> ConfigError:
    return ConfigError(
        f"The weights in {folder} do not fit the model: they differ in {name}. "
        "Keep the model and adapter keys that they were trained with."
    )
