"""What a forward pass can change besides its result, saved so that an extra pass leaves no trace."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...memory.tier import as_bytes
from ...profiling.attributes import Attributes, has_storage, is_helper, reachable_from
from ...runtime.randomness import generator_state, restore_generators
from ...runtime.replay import View
from ...runtime.storages import storage_of
from .absent import Absent, refusal

Slot = tuple[nn.Module, str]


def state_tensors(modules: Sequence[nn.Module]) -> dict[Slot, Tensor]:
    """Buffers, and tensors kept as plain attributes."""
    return {
        (module, name): value
        for module in modules
        for holder in (module._buffers, vars(module))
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


class Snapshot:
    """The modules' attributes and buffers, what lies inside some of those, and the random state, as they are now."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        device: torch.device,
        may_change: Callable[[Slot, Tensor], bool] = lambda *_: True,
        helpers: Sequence[Slot] | None = None,
    ) -> None:
        """By default every buffer is copied, and every helper object is looked into."""
        self._device = device
        self._random = generator_state(device)
        self._holders = [(holder, dict(holder)) for module in modules for holder in (module._buffers, vars(module))]
        objects, self._inner = inside(helper_slots(modules) if helpers is None else helpers, modules)
        self._objects, self._attributes = objects, Attributes(objects)
        own = state_tensors(modules)
        chosen = [*(tensor for slot, tensor in own.items() if may_change(slot, tensor)), *self._inner]
        self._copies = _copies_of(chosen, others=own.values())

    @contextlib.contextmanager
    def visited(self) -> Iterator[Callable[[], None]]:
        """Go back to the snapshot, once, and then return to the present. Yields a way to return the objects early.

        Tensors are swapped and never overwritten, since autograd refuses a saved buffer that was written to.
        """
        random = generator_state(self._device)
        present = [(holder, dict(holder)) for holder, _ in self._holders]
        swapped = [(tensor, tensor.data) for tensor in self._inner if id(tensor) in self._copies]
        with contextlib.ExitStack() as objects:
            objects.callback(Attributes(self._objects).restore)
            self._attributes.restore()
            for tensor, _ in swapped:
                tensor.data = self._copies[id(tensor)]
            for holder, past in self._holders:
                _refill(holder, {name: self._copies.get(id(old), old) for name, old in past.items()})
            restore_generators(self._random, self._device)
            try:
                yield objects.close
            finally:
                for holder, items in present:
                    _refill(holder, items)
                for tensor, data in swapped:
                    tensor.data = data
                restore_generators(random, self._device)


def _copies_of(chosen: Sequence[Tensor], others: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id. Tensors that share memory share a copy of it, also those among ``others``."""
    views: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in filter(has_storage, (*chosen, *others)):
        views[storage_of(tensor)._cdata][id(tensor)] = tensor
    copies: dict[int, Tensor] = {}
    for tensor in chosen:
        if tensor.requires_grad or id(tensor) in copies:
            continue
        group = views[storage_of(tensor)._cdata] if has_storage(tensor) else {}
        if len(group) > 1:
            memory = storage_of(as_bytes(storage_of(tensor)).clone())
            copies |= {key: View.of(view, 0).on(memory) for key, view in group.items() if not view.requires_grad}
        else:
            copies[id(tensor)] = tensor.detach().clone()
    return copies


def _refill(holder: dict[str, Any], items: dict[str, Any]) -> None:
    if isinstance(holder, dict):  # A TorchScript module's table of buffers is none, and its names are fixed.
        holder.clear()
    for name, item in items.items():
        holder[name] = item


def cudnn_dropouts(modules: Sequence[nn.Module], device: torch.device) -> list[nn.RNNBase]:
    """The layers whose dropout has a state of cuDNN's, which is seeded anew whenever the generator's state is set."""
    return [m for m in modules if device.type == "cuda" and isinstance(m, nn.RNNBase) and m.dropout]


def forgetting_activations(note: Callable[[Tensor], None] = lambda tensor: None) -> contextlib.AbstractContextManager:
    """For a forward that no backward follows. Unlike `no_grad`, it picks the kernels and branches of training."""
    return torch.autograd.graph.saved_tensors_hooks(note, _forgotten)


def _forgotten(_: None) -> Tensor:
    raise refusal("it differentiates inside its own forward, and a gradient cannot be asked for across a cut")
