"""The CPU tensors of a model that is built for a GPU, or saved from one.

They count in ``host_budget``, or else lie in a mapped file. Its pages are *shed* after each use: they leave the
process's memory, and their contents stay in the file.
"""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Event, Thread

from torch import UntypedStorage

from ..spec.budget import MIB
from ..spec.errors import TightfitError
from .spill_file import Place
from .staged import StagedTier
from .tier import as_bytes

READ_BETWEEN_SHEDS = 16 * MIB
_SMALLEST = 64 * 2**10
_SECONDS_BETWEEN_SHEDS = 0.002


class HostTensors:
    def __init__(self, tier: StagedTier) -> None:
        self._pools, self._files = tier.pools, tier.overflow
        self._room = self._pools.budget // 2  # The rest is for what leaves the GPU meanwhile.
        # For the pages that are not shed yet: a checkpoint's, and those of its copy in a wider type.
        self._reserved = self._pools.lend(min(4 * READ_BETWEEN_SHEDS, self._pools.budget // 4))
        self._places: dict[int, Place] = {}  # by the storage's id

    def home_for(self, storage: UntypedStorage) -> UntypedStorage:
        """A new storage itself while RAM has room for it, or else one of its size in the file, with any contents."""
        if (nbytes := storage.nbytes()) < _SMALLEST:
            return storage
        if nbytes <= self._room and (lent := self._pools.lend(nbytes)):
            self._room -= lent
            weakref.finalize(storage, self._give_back, lent)
            return storage
        place = self._files.take(nbytes, is_cached=True)
        mapped = place.mapped(0, nbytes).untyped_storage()
        self._places[id(mapped)] = place
        weakref.finalize(mapped, self._remove, id(mapped)).atexit = False
        return mapped

    def copy_of(self, storage: UntypedStorage) -> UntypedStorage:
        """Of a storage on the GPU."""
        copy = UntypedStorage(storage.nbytes(), device="cpu")
        with suppress(TightfitError):  # The disk may be full or missing, and trained weights outweigh the budget.
            copy = self.home_for(copy)
        for target, source in zip(*(as_bytes(each).split(READ_BETWEEN_SHEDS) for each in (copy, storage)), strict=True):
            target.copy_(source)
            self.shed(copy)
        return copy

    @contextmanager
    def copying_in_turn(self) -> Iterator[Callable[[UntypedStorage], UntypedStorage]]:
        """Gives a ``copy_of`` for a caller that reads each copy through before it asks for the next."""
        with ExitStack() as reading:

            def copy_of(storage: UntypedStorage) -> UntypedStorage:
                reading.close()
                reading.enter_context(self.shedding([copy := self.copy_of(storage)]))
                return copy

            yield copy_of

    def shed(self, storage: UntypedStorage) -> bool:
        """Says whether the storage is in the file. With ``spill_cache=false`` its pages leave the page cache too."""
        if place := self._places.get(id(storage)):
            place.advise(mmap.MADV_DONTNEED)
            if not self._files.ram_has_room(place.nbytes):
                place.file.uncache(place.offset, place.nbytes)
        return place is not None

    @contextmanager
    def shedding(self, storages: Iterable[UntypedStorage] | None = None) -> Iterator[None]:
        """Shed these, or all, from another thread, around work that cannot be cut into pieces, as a random draw."""
        keys = list(self._places) if storages is None else map(id, storages)
        places, is_done = list(filter(None, map(self._places.get, keys))), Event()
        if sum(place.nbytes for place in places) <= READ_BETWEEN_SHEDS:
            yield
            return

        def keep_shedding() -> None:
            while not is_done.wait(_SECONDS_BETWEEN_SHEDS):
                for place in places:
                    place.advise(mmap.MADV_DONTNEED)

        (thread := Thread(target=keep_shedding, name="tightfit-shedder", daemon=True)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def close(self) -> None:
        """Its tensors stay as they are."""
        self._pools.budget += self._reserved

    def _give_back(self, nbytes: int) -> None:
        self._room += nbytes
        self._pools.budget += nbytes

    def _remove(self, key: int) -> None:
        (place := self._places.pop(key)).file.erase(place)
