"""What a forward pass can change besides its result, saved so that an extra pass leaves no trace."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..profiling.attributes import Attributes, helpers_of
from ..training.randomness import generator_state, restore_generators
from .absent import Absent, refusal

Slot = tuple[nn.Module, str]
MayChange = Callable[[Slot | None, Tensor], bool]  # A tensor inside a helper object has no slot.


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


class Snapshot:
    """The modules' attributes, buffers and helper objects, and the random state, as they are now."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device, may_change: MayChange) -> None:
        self._device, self._modules = device, modules
        self._random = generator_state(device)
        self._holders = [(holder, dict(holder)) for module in modules for holder in (module._buffers, vars(module))]
        helpers = self._helpers()
        self._attributes = Attributes(helpers)
        self._inner = [item for item in helpers if isinstance(item, Tensor)]
        self._copies = {
            id(tensor): tensor.detach().clone()
            for slot, tensor in [*state_tensors(modules).items(), *((None, tensor) for tensor in self._inner)]
            if not tensor.requires_grad and may_change(slot, tensor)
        }

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """Go back to the snapshot, once, and then return to the present.

        Tensors are swapped and never overwritten, since autograd refuses a saved buffer that was written to.
        """
        random = generator_state(self._device)
        present = [(holder, dict(holder)) for holder, _ in self._holders]
        attributes = Attributes([*self._helpers(), *self._inner])
        self._attributes.restore()
        for tensor in self._inner:
            if id(tensor) in self._copies:
                tensor.data = self._copies[id(tensor)]
        for holder, past in self._holders:
            _refill(holder, past)
            if self._copies:
                holder.update({name: self._copies[id(old)] for name, old in past.items() if id(old) in self._copies})
        restore_generators(self._random, self._device)
        try:
            yield
        finally:
            for holder, items in present:
                _refill(holder, items)
            attributes.restore()
            restore_generators(random, self._device)

    def _helpers(self) -> list[Any]:
        return [item for item in helpers_of(self._modules) if not isinstance(item, nn.Parameter | Absent)]


def _refill(holder: dict[str, Any], items: dict[str, Any]) -> None:
    holder.clear()
    holder.update(items)


def cudnn_dropouts(modules: Sequence[nn.Module], device: torch.device) -> list[nn.RNNBase]:
    """The layers whose dropout has a state of cuDNN's, which is seeded anew whenever the generator's state is set."""
    return [m for m in modules if device.type == "cuda" and isinstance(m, nn.RNNBase) and m.dropout]


def forgetting_activations(note: Callable[[Tensor], None] = lambda tensor: None) -> contextlib.AbstractContextManager:
    """For a forward that no backward follows. Unlike `no_grad`, it picks the kernels and branches of training."""
    return torch.autograd.graph.saved_tensors_hooks(note, _forgotten)


def _forgotten(_: None) -> Tensor:
    raise refusal("it differentiates inside its own forward, and a gradient cannot be asked for across a cut")
