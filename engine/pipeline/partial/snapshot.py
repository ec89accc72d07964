"""Keep a stage's state as it is now, so that recomputing a forward pass later does what the first run did."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...compat.ownership import storage_key
from ...compat.tensors import storage_of
from ...memory.tier import as_bytes
from ...profiling.attributes import Attributes, has_storage
from ...runtime.randomness import generator_state, generators_kept, restore_generators
from ...runtime.replay import View


class Snapshot:
    """Some objects and the global generators, as they are now."""

    def __init__(
        self,
        objects: Iterable[Any],
        device: torch.device,
        *,
        tables: Sequence[Any] = (),
        copies: dict[int, Tensor] | None = None,
        inner: Sequence[Tensor] = (),
    ) -> None:
        """``copies`` come from ``copies_of``. Each takes the place of its tensor in the modules' ``tables``, or
        becomes the data of an ``inner`` one, which any object may hold.

        So a tensor is swapped and never overwritten, since autograd refuses a saved buffer that was written to.
        """
        self._objects, self._tables, self._device = list(objects), tables, device
        self._copies = copies or {}
        self._inner = [tensor for tensor in inner if id(tensor) in self._copies]
        self._past, self._past_tables = Attributes(self._objects), Attributes(tables)
        self._random = generator_state(device)

    def has_changed(self) -> bool:
        return any(self._past.changed())

    def restore(self) -> None:
        self._past.restore()
        self._past_tables.restore(self._copies)
        for tensor in self._inner:
            tensor.data = self._copies[id(tensor)]
        restore_generators(self._random, self._device)

    @contextmanager
    def visited(self) -> Iterator[Callable[[], None]]:
        """Go back to the snapshot, once, and then return to the present. Yields a way to return the objects early."""
        with generators_kept(self._device), ExitStack() as tensors, ExitStack() as objects:
            tensors.callback(Attributes(self._tables).restore)
            for tensor in self._inner:
                tensors.callback(setattr, tensor, "data", tensor.data)
            objects.callback(Attributes(self._objects).restore)
            self.restore()
            yield objects.close


def copies_of(chosen: Sequence[Tensor], others: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id. Tensors that share memory share a copy of it, also those among ``others``."""
    views: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in filter(has_storage, (*chosen, *others)):
        views[storage_key(tensor)][id(tensor)] = tensor
    copies: dict[int, Tensor] = {}
    for tensor in chosen:
        if tensor.requires_grad or id(tensor) in copies:
            continue
        group = views[storage_key(tensor)] if has_storage(tensor) else {}
        if len(group) > 1:
            memory = storage_of(as_bytes(storage_of(tensor)).clone())
            copies |= {key: View.of(view, 0).on(memory) for key, view in group.items() if not view.requires_grad}
        else:
            copies[id(tensor)] = tensor.detach().clone()
    return copies
