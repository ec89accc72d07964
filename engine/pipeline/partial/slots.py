"""Where a model keeps state besides its parameters, and a snapshot of that. A *slot* is a module and a name in it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.modules import buffer_table
from ...profiling.attributes import has_storage
from ...profiling.reachable import is_helper, reachable_from
from .absent import Absent
from .snapshot import Snapshot, copies_of

Slot = tuple[nn.Module, str]


def state_tensors(modules: Sequence[nn.Module]) -> dict[Slot, Tensor]:
    """Buffers, and tensors kept as plain attributes."""
    return {
        (module, name): value
        for module in modules
        for holder in (buffer_table(module), vars(module))
        for name, value in holder.items()
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter | Absent)
    }


def slot_names(model: nn.Module, slots: Sequence[Slot] | None = None) -> dict[Slot, str]:
    """The dotted names of ``slots``, or of all that hold a tensor now."""
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    return {slot: paths[slot[0]] + slot[1] for slot in (state_tensors(list(paths)) if slots is None else slots)}


def slots_named(model: nn.Module, names: Iterable[str]) -> list[Slot]:
    return [(model.get_submodule(path), name) for path, _, name in (dotted.rpartition(".") for dotted in names)]


def helper_slots(modules: Sequence[nn.Module]) -> list[Slot]:
    """The attributes that hold queues, generators, dictionaries and other objects."""
    return [(module, name) for module in modules for name, value in vars(module).items() if is_helper(name, value)]


def inside(slots: Iterable[Slot], modules: Sequence[nn.Module]) -> tuple[list[Any], list[Tensor]]:
    """The objects that those attributes lead to now, and the dense tensors, other than parameters."""
    values = ((name, vars(module).get(name)) for module, name in slots)
    items = list(reachable_from((value for name, value in values if is_helper(name, value)), modules))
    tensors = [item for item in items if isinstance(item, Tensor) and not isinstance(item, nn.Parameter | Absent)]
    return [item for item in items if not isinstance(item, Tensor)], list(filter(has_storage, tensors))


def snapshot_of(
    modules: Sequence[nn.Module],
    device: torch.device,
    may_change: Callable[[Slot, Tensor], bool] = lambda *_: True,
    helpers: Sequence[Slot] | None = None,
) -> Snapshot:
    """By default every buffer is copied, and every helper object is looked into."""
    tables = [table for module in modules for table in (buffer_table(module), vars(module))]
    objects, inner = inside(helper_slots(modules) if helpers is None else helpers, modules)
    own = state_tensors(modules)
    chosen = [*(tensor for slot, tensor in own.items() if may_change(slot, tensor)), *inner]
    return Snapshot(objects, device, tables=tables, copies=copies_of(chosen, own.values()), inner=inner)


def cudnn_dropouts(modules: Sequence[nn.Module], device: torch.device) -> list[nn.RNNBase]:
    """The layers whose dropout has a state of cuDNN's, which is seeded anew whenever the generator's state is set."""
    return [m for m in modules if device.type == "cuda" and isinstance(m, nn.RNNBase) and m.dropout]
