"""A file for spilled tensors. It never has a name, so it is private and goes with the process, even on SIGKILL."""

import ctypes
import errno
import fcntl
import logging
import mmap
import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor

from ..spec.budget import MIB, format_bytes
from ..spec.errors import TightfitError
from .ranges import PoolAllocator

log = logging.getLogger(__name__)

BLOCK = 4096  # Direct I/O takes addresses, offsets and lengths that are multiples of this.
POPULATE_READ, POPULATE_WRITE = 22, 23  # advice that Python's mmap has no name for
_HUGE_PAGE = 2 * MIB
# The kernel maps this much around a page that is touched, so smaller places would bring their neighbours back.
_FAULT_AROUND = 64 * 2**10
# Below this, copying a tensor to aligned memory costs less than its request does.
_WORTH_SHIFTING = MIB // 2
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LIBC = ctypes.CDLL(None, use_errno=True)


class DiskFull(TightfitError):
    status, exit_code = "infeasible", 3


@dataclass(frozen=True)
class _Segment:
    offset: int
    mapping: mmap.mmap
    reserved: dict[int, int] = field(default_factory=dict)  # by their start, the lengths that have blocks on the disk


@dataclass(frozen=True)
class Place:
    """A range of a spill file, which can also be reached through a mapping. It shares no block with another."""

    file: "SpillFile"
    segment: _Segment
    start: int  # in the segment
    nbytes: int
    slack: int = 0  # what it has beyond those bytes, so that they can begin anywhere in its first block

    @property
    def offset(self) -> int:
        return self.segment.offset + self.start

    def shifted_to(self, address: int) -> "Place":
        """With its bytes as far into their blocks as those of some memory, which direct I/O can then take as it is."""
        return replace(self, start=self.start - self.start % BLOCK + address % BLOCK) if self.slack else self

    def mapped(self, start: int, stop: int) -> Tensor:
        return torch.frombuffer(self.segment.mapping, dtype=torch.uint8, offset=self.start + start, count=stop - start)

    def advise(self, advice: int, start: int = 0, stop: int | None = None) -> None:
        first = (self.start + start) // mmap.PAGESIZE * mmap.PAGESIZE
        try:
            self.segment.mapping.madvise(advice, first, self.start + (stop or self.nbytes) - first)
        except OSError as error:
            # Linux cannot populate before 5.14, and the pages then come one fault at a time.
            if error.errno == errno.EFAULT:  # Touching such pages would end the process with SIGBUS.
                raise self.file.explain(OSError(errno.EIO, "it is full or does not answer")) from None
            if error.errno != errno.EINVAL:
                raise


class SpillFile:
    """A place gets its blocks when it is taken, so a full disk shows before a write is queued."""

    _sharing = mmap.MAP_SHARED

    def __init__(self, folder: Path, is_cached: bool, shifts: bool = False) -> None:
        """Unless ``is_cached``, reads and writes bypass the page cache. With ``shifts``, its places get slack."""
        self.folder, self.is_cached, self._shifts = folder, is_cached, shifts
        self._erased: list[Place] = []
        self.descriptor = self._open()
        self.is_direct = self.is_inherited = False
        self.length = 0
        self._segments: list[_Segment] = []
        self._small = PoolAllocator(_FAULT_AROUND, lambda size: self._grow(size, mmap.MADV_RANDOM))
        # A page that is written through the mapping is written back whole, so no huge one may hold two places.
        self._large = PoolAllocator(_HUGE_PAGE, lambda size: self._grow(size, getattr(mmap, "MADV_HUGEPAGE", 0)))
        _OPEN.add(self)
        if not is_cached:
            try:
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
                self.is_direct = True
            except (AttributeError, OSError):
                _warn_of_no_direct_io(folder)

    def take(self, nbytes: int) -> Place:
        while self._erased:
            self._reuse(self._erased.pop())
        slack = BLOCK if self._shifts and self.is_direct and nbytes >= _WORTH_SHIFTING else 0
        segment, start = self._allocator(nbytes).take(length := nbytes + slack)
        if segment.reserved.get(start, 0) < length:
            try:
                self._reserve(segment.offset + start, length)
            except OSError as error:
                self._allocator(nbytes).give_back(segment, start, length)
                raise self.explain(error) from None
            segment.reserved[start] = length
        return Place(self, segment, start, nbytes, slack)

    def give_back(self, place: Place) -> None:
        self._allocator(place.nbytes).give_back(place.segment, place.shifted_to(0).start, place.nbytes + place.slack)

    def erase(self, place: Place) -> None:
        """Give it back with its blocks, and spare the disk the pages that it has not written yet. On any thread."""
        with suppress(OSError):
            place.advise(mmap.MADV_REMOVE)
        self._erased.append(place)

    def write(self, parts: Sequence[memoryview], offset: int) -> None:
        assert not self.is_inherited, "a fork leaves its parent's file alone"
        self._move(os.pwritev, parts, offset)

    def read(self, parts: Sequence[memoryview], offset: int) -> None:
        self._move(os.preadv, parts, offset)

    def read_ahead(self, offset: int, nbytes: int) -> None:
        """Into the page cache."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, nbytes, os.POSIX_FADV_WILLNEED)

    def uncache(self, offset: int, nbytes: int, is_written: bool = True) -> None:
        """Drop a range from the page cache, once it is on the disk."""
        try:
            if is_written:
                os.fsync(self.descriptor)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self.descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise self.explain(error) from None

    def has_in_cache(self, offset: int) -> bool:
        try:
            return os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) > 0
        except (AttributeError, OSError):
            return False

    def explain(self, error: OSError) -> TightfitError:
        disk = f"The disk that holds spill_dir={self.folder}"
        if error.errno not in _NO_SPACE:
            return TightfitError(
                f"{disk} cannot keep tensors ({error.strerror}). Check that disk, or set spill_dir to another."
            )
        return DiskFull(
            f"{disk} is full ({error.strerror}): the job needs more than the {format_bytes(disk_space(self.folder))} "
            "that it can have there. Free some space, set spill_dir to a larger disk, or raise the budget."
        )

    def keep_writes_private(self) -> None:
        """From now on a write to a mapped place stays in its process, as one to ordinary memory does after a fork."""
        while self._segments:
            segment = self._segments.pop()
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(segment.mapping)))
            access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            length, offset = ctypes.c_size_t(len(segment.mapping)), ctypes.c_int64(segment.offset)
            _LIBC.mmap(start, length, access, kind, self.descriptor, offset)

    def close(self) -> None:
        """Tensors on its mappings stay readable."""
        self.keep_writes_private()
        _OPEN.discard(self)
        self._file.close()

    def _open(self) -> int:
        self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        return self._file.fileno()

    def _reuse(self, place: Place) -> None:
        reserved = place.segment.reserved
        for start in [at for at, length in reserved.items() if -length < at - place.start < place.nbytes]:
            del reserved[start]
        self.give_back(place)

    def _allocator(self, nbytes: int) -> PoolAllocator[_Segment]:
        return self._small if nbytes < _HUGE_PAGE // 2 else self._large

    def _grow(self, size: int, advice: int) -> tuple[_Segment, int]:
        # Each mapping holds a file descriptor, so they grow with the file to stay few.
        length = -(-max(size, 32 * MIB, self.length // 4) // _HUGE_PAGE) * _HUGE_PAGE
        try:
            self._extend(self.length + length)
        except OSError as error:
            raise self.explain(error) from None
        segment = _Segment(self.length, mmap.mmap(self.descriptor, length, self._sharing, offset=self.length))
        with suppress(OSError):
            segment.mapping.madvise(advice)
        self._segments.append(segment)
        self.length += length
        return segment, length

    def _extend(self, length: int) -> None:
        os.ftruncate(self.descriptor, length)

    def _reserve(self, offset: int, nbytes: int) -> None:
        """Not ``posix_fallocate``, which writes to every block where the file system cannot reserve them."""
        span = ctypes.c_int64(offset), ctypes.c_int64(nbytes)
        has_failed = hasattr(_LIBC, "fallocate") and _LIBC.fallocate(self.descriptor, 0, *span)
        if has_failed and (number := ctypes.get_errno()) in _NO_SPACE:
            raise OSError(number, os.strerror(number))

    def _move(self, call: Callable[..., int], parts: Sequence[memoryview], offset: int) -> None:
        was_direct, done, nbytes = self.is_direct, 0, sum(map(len, parts))
        try:
            while done < nbytes:
                if not (count := call(self.descriptor, _after(parts, done), offset + done)):
                    raise OSError(errno.EIO, "the spill file was cut short")
                done += count
        except OSError as error:
            # A file system may take the flag and then refuse the request, or the memory that a driver has pinned.
            if not (was_direct and error.errno in (errno.EINVAL, errno.EFAULT)):
                raise self.explain(error) from None
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, 0)
            self.is_direct = False
            _warn_of_no_direct_io(self.folder)
            self._move(call, parts, offset)
        if not (self.is_cached or was_direct):
            self.uncache(offset, nbytes, is_written=call is os.pwritev)


class Void(SpillFile):
    """Takes what a full disk cannot, and loses it: it reads as zeros. So work can go on, to show what it needs."""

    _sharing = mmap.MAP_PRIVATE

    def __init__(self) -> None:
        super().__init__(Path("/dev"), is_cached=True)
        self.peak_bytes = self._used_bytes = 0

    def take(self, nbytes: int) -> Place:
        self._used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)
        return super().take(nbytes)

    def give_back(self, place: Place) -> None:
        self._used_bytes -= place.nbytes
        super().give_back(place)

    def uncache(self, offset: int, nbytes: int, is_written: bool = True) -> None:
        pass

    def _open(self) -> int:
        self._file = open("/dev/zero", "r+b", buffering=0)  # noqa: SIM115
        return self._file.fileno()

    def _extend(self, length: int) -> None:
        pass


def disk_space(folder: Path, sharers: int = 1) -> int:
    """What this process's spill files can take in all: what they have, and their part of what is free."""
    taken = sum(os.fstat(file.descriptor).st_blocks * 512 for file in _OPEN if file.folder == folder)
    space, largest_file = (
        taken + shutil.disk_usage(folder).free // sharers,
        resource.getrlimit(resource.RLIMIT_FSIZE)[0],
    )
    return space if largest_file == resource.RLIM_INFINITY else min(space, largest_file)


def _after(parts: Sequence[memoryview], nbytes: int) -> list[memoryview]:
    starts = accumulate(map(len, parts), initial=0)
    return [rest for part, start in zip(parts, starts, strict=False) if (rest := part[max(nbytes - start, 0) :])]


@cache
def _warn_of_no_direct_io(folder: Path) -> None:
    log.warning(
        "spill_dir=%s has no direct I/O, so each write is flushed through the page cache. That is slower.", folder
    )


def _after_fork() -> None:
    for file in _OPEN:
        file.keep_writes_private()
        file.is_inherited = True


_OPEN: WeakSet[SpillFile] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)
