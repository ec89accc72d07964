"""The disk tier: slots in the spill file.

On the CPU a spilled storage is pointed at its slot through a shared mapping. It then comes back with no copy,
writes to it need no write-back, and code that reads it behind the runtime's back still sees its contents.
Elsewhere, and on a PyTorch that cannot repoint a storage, slots are copied.
"""

import ctypes
import errno
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, swap
from ..residency.trace import PIECE
from .spill_file import SpillFile, choose_spill_dir
from .tier import PoolAllocator, Slot, as_bytes, free, memory_at, reallocate

_HUGE_PAGE = 2 * 2**20
# The kernel maps this much around a page that is touched, so smaller slots would bring their neighbours back.
_FAULT_AROUND = 64 * 2**10
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


@dataclass(frozen=True)
class _Segment:
    file: SpillFile
    offset: int
    mapping: mmap.mmap


class DiskTier:
    room_bytes = math.inf

    def __init__(self, device: torch.device, spill_dir: str | None, cached: bool = True, mapped: bool = True) -> None:
        self.device, self.cached = device, cached
        self._spill_dir = spill_dir
        if spill_dir is not None:
            choose_spill_dir(spill_dir)
        self._slot_type = _MappedSlot if mapped and CAN_SWAP and device.type == "cpu" else _CopiedSlot
        self._file: SpillFile | None = None
        self._mapped_bytes = self.disk_write_bytes = 0
        self._segments: list[_Segment] = []
        _OPEN.add(self)
        self.writer = ThreadPoolExecutor(1, "tightfit-writer")  # Its thread starts with the first write.
        self._small = PoolAllocator(_FAULT_AROUND, lambda size: self._grow(size, mmap.MADV_RANDOM))
        self._large = PoolAllocator(_HUGE_PAGE, lambda size: self._grow(size, getattr(mmap, "MADV_HUGEPAGE", 0)))

    def allocate(self, nbytes: int) -> Slot:
        allocator = self._small if nbytes < _HUGE_PAGE // 2 else self._large
        return self._slot_type(self, allocator, *allocator.take(nbytes), nbytes)

    def end_pass(self, slots: Iterable[Slot]) -> dict[Slot, Slot]:
        return {}

    def close(self) -> None:
        self.writer.shutdown()
        self.keep_writes_private()
        _OPEN.discard(self)
        if self._file:
            self._file.close()

    def keep_writes_private(self) -> None:
        """From now on a write to a mapped slot stays in its process, as one to ordinary memory does after a fork."""
        while self._segments:
            segment = self._segments.pop()
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(segment.mapping)))
            access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            length, offset = ctypes.c_size_t(len(segment.mapping)), ctypes.c_int64(segment.offset)
            ctypes.CDLL(None).mmap(start, length, access, kind, segment.file.descriptor, offset)

    def _grow(self, size: int, advice: int) -> tuple[_Segment, int]:
        self._file = self._file or SpillFile(choose_spill_dir(self._spill_dir))
        # Each mapping holds a file descriptor, so they grow with the file to stay few.
        length = -(-max(size, 32 * 2**20, self._mapped_bytes // 4) // _HUGE_PAGE) * _HUGE_PAGE
        offset = self._file.extend(length)
        self._mapped_bytes += length
        mapping = mmap.mmap(self._file.descriptor, length, offset=offset)
        with suppress(OSError):
            mapping.madvise(advice)
        self._segments.append(_Segment(self._file, offset, mapping))
        return self._segments[-1], length


def _after_fork() -> None:
    for tier in _OPEN:
        tier.keep_writes_private()


_OPEN: WeakSet[DiskTier] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)


class _DiskSlot(Slot):
    def __init__(
        self, tier: DiskTier, allocator: PoolAllocator[_Segment], segment: _Segment, start: int, nbytes: int
    ) -> None:
        self._tier, self._allocator, self._segment, self._start, self.nbytes = tier, allocator, segment, start, nbytes
        self._file, self._offset = segment.file, segment.offset + start
        self._unsynced = False
        self._writing: Future[None] | None = None

    def write_behind(self, storage: UntypedStorage) -> None:
        if self.addressable or self._tier.device.type != "cpu":
            self.write(storage)
            return
        self._end_write()
        # Only the address goes along: a storage must not die on another thread. If it dies meanwhile, the kernel
        # copies stale bytes or fails, and nobody asks for either.
        try:
            self._writing = self._tier.writer.submit(self._write_from, storage.data_ptr())
        except RuntimeError:  # No thread starts once the main thread has returned.
            self.write(storage)

    def write_zeros(self) -> None:
        self._file.write_zeros(self.nbytes, self._offset)
        self._tier.disk_write_bytes += self.nbytes
        self._unsynced = True

    def fetch(self, storage: UntypedStorage) -> None:
        # Asking for pages that are there costs time for each. The first is the oldest, and is evicted first.
        if not self._file.is_cached(self._offset):
            self._file.read_ahead(self._offset, self.nbytes)

    def release(self) -> None:
        self._end_write()
        self._allocator.give_back(self._segment, self._start, self.nbytes)

    def _write_from(self, address: int) -> None:
        self._file.write(memory_at(address, self.nbytes), self._offset)
        self._tier.disk_write_bytes += self.nbytes
        self._unsynced = True
        self._settle(0, self.nbytes)

    def _complete_write(self) -> None:
        """Raises what the write raised, and again at each call, so that a bad copy never replaces the storage."""
        if self._writing:
            self._writing.result()
            self._writing = None

    def _end_write(self) -> None:
        """For a write whose copy is no longer wanted."""
        if self._writing and not self._writing.cancel():
            wait([self._writing])
        self._writing = None

    def _settle(self, start: int, stop: int) -> None:
        if not self._tier.cached:
            self._file.uncache(self._offset + start, stop - start, self._unsynced)
            self._unsynced = False


class _MappedSlot(_DiskSlot):
    def write(self, storage: UntypedStorage) -> None:
        self._end_write()
        self._unsynced = True
        if not self.addressable:
            self._write_from(storage.data_ptr())

    def vacate(self, storage: UntypedStorage) -> None:
        self._complete_write()
        if not self.addressable:
            swap(storage, self._bytes(0, self.nbytes).untyped_storage())
            self.addressable = True
        self._unmap(0, self.nbytes)

    def wait(self, storage: UntypedStorage) -> None:
        self._advise(_MADV_POPULATE_READ, 0, self.nbytes)

    def expect_write(self) -> None:
        # Pages that were mapped for reading would each take a fault to become writable, ten times slower in all.
        self._advise(mmap.MADV_DONTNEED, 0, self.nbytes)
        self._advise(_MADV_POPULATE_WRITE, 0, self.nbytes)
        self._tier.disk_write_bytes += self.nbytes

    def shed(self) -> None:
        self._advise(mmap.MADV_DONTNEED, 0, self.nbytes)

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        self._file.read_ahead(self._offset + start, min(self.nbytes - start, 4 * PIECE))
        self._advise(_MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ, start, stop)
        yield self._bytes(start, stop)
        self._unsynced |= write
        self._tier.disk_write_bytes += write * (stop - start)
        self._unmap(start, stop)

    def release(self) -> None:
        self._advise(mmap.MADV_DONTNEED, 0, self.nbytes)
        super().release()

    def _bytes(self, start: int, stop: int) -> Tensor:
        return torch.frombuffer(
            self._segment.mapping, dtype=torch.uint8, offset=self._start + start, count=stop - start
        )

    def _unmap(self, start: int, stop: int) -> None:
        self._advise(mmap.MADV_DONTNEED, start, stop)
        self._settle(start, stop)

    def _advise(self, advice: int, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        try:
            self._segment.mapping.madvise(advice, self._start + start, stop - start)
        except OSError as error:
            # Linux cannot populate before 5.14, and the pages then come one fault at a time.
            if error.errno != errno.EINVAL:
                raise self._file.unmappable() if error.errno == errno.EFAULT else error from None


class _CopiedSlot(_DiskSlot):
    def write(self, storage: UntypedStorage) -> None:
        self._end_write()
        self._write(as_bytes(storage), 0)

    def vacate(self, storage: UntypedStorage) -> None:
        self._complete_write()
        free(storage)

    def wait(self, storage: UntypedStorage) -> None:
        reallocate(storage, self.nbytes)
        self._read(as_bytes(storage), 0)

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        self._complete_write()
        piece = torch.empty(stop - start, dtype=torch.uint8, device="cpu" if on_host else self._tier.device)
        self._read(piece, start)
        yield piece
        if write:
            self._write(piece, start)

    def _write(self, source: Tensor, start: int) -> None:
        for offset in range(0, len(source), PIECE):
            host = source[offset : offset + PIECE].cpu()
            self._file.write(memory_at(host.data_ptr(), len(host)), self._offset + start + offset)
        self._unsynced = True
        self._tier.disk_write_bytes += len(source)
        self._settle(start, start + len(source))

    def _read(self, target: Tensor, start: int) -> None:
        for offset in range(0, len(target), PIECE):
            piece = target[offset : offset + PIECE]
            host = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
            self._file.read(memory_at(host.data_ptr(), len(host)), self._offset + start + offset)
            if host is not piece:
                piece.copy_(host)
        self._settle(start, start + len(target))
