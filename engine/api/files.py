"""Keep a script's own saving and loading within the budget. Left alone, these libraries hold all tensors at once."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, UntypedStorage, nn

from ..compat.loading import ZIP_LOADER, maps_the_file, reading_into_own_memory
from ..compat.patching import replaced
from ..compat.tensors import storage_of
from ..runtime.loader import Loader
from ..runtime.operators import is_plain
from ..runtime.runtime import Runtime
from ..saving.tensor_file import can_hold, write_tensors

_SAVE_FILE = ("save_file", "safe_save_file")  # the names under which libraries import it
_LIGHTNINGS = ("lightning.fabric", "lightning_fabric")


@contextmanager
def files_within_budget(runtime: Runtime, loader: Loader, watch: Callable[[], bool]) -> Iterator[None]:
    """``watch`` switches the runtime on, or says that the call is not the script's."""
    with ExitStack() as patches:
        load = _loading(getattr(torch.serialization, ZIP_LOADER), runtime, loader, watch)
        patches.enter_context(replaced(torch.serialization, {ZIP_LOADER: load}))
        save_file = safetensors.torch.save_file
        in_pieces = _saving(save_file, runtime, watch)
        patches.callback(_rebind, in_pieces, save_file)  # Also in modules that are imported inside the block.
        _rebind(save_file, in_pieces)
        for name in _LIGHTNINGS:
            if writers := sys.modules.get(f"{name}.plugins.io.torch_io"):
                writer = writers.TorchCheckpointIO
                patches.enter_context(replaced(writer, {"save_checkpoint": _to_disk(writer.save_checkpoint)}))
        if runtime.device.asynchronous and (modeling := sys.modules.get("transformers.modeling_utils")):
            pretrained = modeling.PreTrainedModel
            from_host = _from_host(pretrained.save_pretrained, runtime)
            patches.enter_context(replaced(pretrained, {"save_pretrained": from_host}))
        yield


def _rebind(save_file: Callable[..., None], other: Callable[..., None]) -> None:
    for names in map(_names_of, list(sys.modules.values())):
        for name in _SAVE_FILE:
            if names.get(name) is save_file:
                names[name] = other


def _names_of(module: object) -> dict[str, Any]:
    """Without a module's own ``__getattribute__``, which may import or warn."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}


def _loading(load: Callable[..., Any], runtime: Runtime, loader: Loader, watch: Callable[[], bool]) -> Any:
    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        if maps_the_file(kwargs) or not watch():
            return load(*args, **kwargs)
        with loader.reading(max((value.nbytes for value in runtime.weights), default=0)), reading_into_own_memory():
            with runtime.interceptor.paused():
                loader.make_room_to_read()
            return load(*args, **kwargs)

    return loading


def _saving(save_file: Callable[..., None], runtime: Runtime, watch: Callable[[], bool]) -> Any:
    @functools.wraps(save_file)
    def saving(tensors: dict[str, Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
        if not (_are_regular(tensors) and watch()) or (not runtime.device.asynchronous and runtime.is_all_resident()):
            return save_file(tensors, filename, metadata)
        with _named_when_whole(Path(filename)) as unfinished:
            write_tensors(unfinished, dict(sorted(tensors.items())), nullcontext, metadata)

    return saving


def _to_disk(save_checkpoint: Callable[..., None]) -> Any:
    """Lightning makes the whole file in RAM first."""

    @functools.wraps(save_checkpoint)
    def saving(writer: object, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            return save_checkpoint(writer, checkpoint, path, storage_options)
        (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        with _named_when_whole(file) as unfinished, unfinished.open("wb") as stream:
            torch.save(checkpoint, stream)

    return saving


@contextmanager
def _named_when_whole(file: Path) -> Iterator[Path]:
    """An error then leaves the old file, which may also be mapped."""
    unfinished = file.with_name(f"{file.name}.unfinished")
    try:
        yield unfinished
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _are_regular(tensors: object) -> bool:
    """Anything else is left to safetensors, which has its own messages for it."""
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        return False
    if not all(is_plain(tensor) and tensor.is_contiguous() and can_hold(tensor.dtype) for tensor in tensors.values()):
        return False
    starts = [(storage_of(tensor), tensor.storage_offset()) for tensor in tensors.values() if tensor.numel()]
    return len(set(starts)) == len(starts)


def _from_host(save_pretrained: Callable[..., Any], runtime: Runtime) -> Any:
    """It finds tied weights by their addresses, which the weights have on a GPU only while they are all there."""

    @functools.wraps(save_pretrained)
    def saving(model: nn.Module, /, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        with runtime.host_tensors() as host:
            assert host
            copy_of = functools.cache(host.copy_of)  # so that the same tensors share memory
            state = model.state_dict() if state_dict is None else state_dict
            state = {name: _on_host(tensor, copy_of) for name, tensor in state.items()}
            with host.shedding():
                return save_pretrained(model, *args, state_dict=state, **kwargs)

    return saving


def _on_host(tensor: Any, copy_of: Callable[[UntypedStorage], UntypedStorage]) -> Any:
    if not (isinstance(tensor, Tensor) and is_plain(tensor) and tensor.is_cuda):
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(copy_of(storage_of(tensor)), tensor.storage_offset(), tensor.shape, tensor.stride())
