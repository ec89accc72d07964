"""The part of ``torch.load`` that reads the zip format. It gives each storage its contents before a tensor gets it."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from .dispatch import without_modes
from .memory import CAN_SWAP
from .patching import replaced

# A function of torch.serialization. The older format fills its storages last, which the runtime would not see.
ZIP_LOADER = "_load"


def maps_the_file(keywords: dict[str, Any]) -> bool:
    """Whether the zip loader was called for ``mmap=True``."""
    return keywords.get("overall_storage") is not None


def reading_into_own_memory() -> AbstractContextManager[Any]:
    """The reader's storages cannot be freed. Where they cannot be repointed later either, copy each as it is read."""
    restorer_for = torch.serialization._get_restore_location

    def restore(map_location: Any, storage: UntypedStorage, location: str) -> UntypedStorage:
        if not storage.resizable():
            with without_modes():
                storage = storage.clone()
        return restorer_for(map_location)(storage, location)

    patch = {"_get_restore_location": lambda map_location: partial(restore, map_location)}
    return nullcontext() if CAN_SWAP else replaced(torch.serialization, patch)
