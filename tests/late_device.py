"""The GPU's tier behind CPU tensors, for scripts that cannot run on the stand-in GPU, such as those that use NumPy.

Its copies complete as late as their order allows, and memory that is read too early or too late holds NaNs.
"""

import weakref
from typing import NamedTuple

import torch

from tightfit.engine.compat.dispatch import without_modes
from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.staged import StagedTier

POISON = 0xFF


class Event(NamedTuple):
    stream: str
    count: int  # of the stream's queued work


def address_of(storage):
    """Zero for one that has left the device."""
    try:
        return storage.data_ptr()
    except RuntimeError:
        return 0


class Copy:
    """Like a queued copy on a GPU, it does not keep its device memory alive."""

    def __init__(self, host, device, is_upload, is_ordered):
        self.host, self.is_upload, self.is_ordered = host, is_upload, is_ordered
        self.storage = weakref.ref(device.untyped_storage(), self._note_death)
        self.address, self.is_dead = device.untyped_storage().data_ptr(), False
        self.span = slice(device.storage_offset(), device.storage_offset() + len(device))

    def run(self, in_flight):
        """A download that a kernel has waited for has left the device. The host sees it only once it waits itself."""
        storage, device = self.storage(), None
        if storage is None and not self.is_dead:
            return  # It is awaited while its storage dies: callbacks run latest first, and ours has yet to.
        if storage is not None and address_of(storage) == self.address:
            device = torch.empty(0, dtype=torch.uint8).set_(storage)[self.span]
        assert device is not None or not self.is_upload, "an upload wrote to memory that had been freed"
        target, source = (device, self.host) if self.is_upload else (self.host, device)
        if self.is_upload:
            land(in_flight)
        else:
            in_flight.append((target, target := torch.empty_like(target)))
        if source is None or not self.is_ordered:
            target.fill_(POISON)
        else:
            target.copy_(source)

    def _note_death(self, reference):
        self.is_dead = True


def land(in_flight):
    with without_modes():
        for host, arrived in in_flight:
            host.copy_(arrived)
    in_flight.clear()


class LateStreams:
    """Kernels run at once on the CPU, so a copy that did not wait for them is taken to have raced with one."""

    def __init__(self):
        self.queued = {"upload": [], "download": []}
        self.done = {"upload": 0, "download": 0}
        self.in_flight = []
        self.follows_compute = {"upload": False, "download": False}

    def pinned(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def unpin(self):
        pass

    def mark(self, stream):
        return Event(stream, len(self.queued.get(stream, ())))

    def wait(self, stream, event):
        if event.stream == "compute":
            self.follows_compute[stream] = True
        elif stream == "compute":
            self._run_until(event)
        else:
            self.queued[stream].append(event)

    def wait_on_host(self, event):
        self._run_until(event)
        if event.stream == "download":
            land(self.in_flight)

    def copy(self, stream, target, source):
        host, device = (source, target) if stream == "upload" else (target, source)
        copy = Copy(host, device, stream == "upload", self.follows_compute[stream])
        leaving = (work for work in self.queued["download"][self.done["download"] :] if isinstance(work, Copy))
        # A buffer that has yet to be downloaded holds the wrong bytes already.
        if copy.is_upload and not any(work.storage() is copy.storage() for work in leaving):
            with without_modes():
                device.fill_(POISON)
        self.queued[stream].append(copy)
        self.follows_compute[stream] = False

    def finish(self):
        for stream in self.queued:
            self._run_until(self.mark(stream))
        land(self.in_flight)

    def _run_until(self, event):
        stream = event.stream
        while self.done[stream] < event.count:
            work, self.queued[stream][self.done[stream]] = self.queued[stream][self.done[stream]], None
            self.done[stream] += 1
            with without_modes():
                work.run(self.in_flight) if isinstance(work, Copy) else self._run_until(work)


class LateDevice(Cpu):
    overlaps = True

    def __init__(self):
        super().__init__()
        self.name = "late"
        self.streams = LateStreams()

    def open_tier(self, options):
        disk = DiskTier(self.torch_device, options.spill_dir, mapped=False)
        return StagedTier(
            self.torch_device, self.streams, 2**32 if options.host_budget is None else options.host_budget, disk
        )

    def synchronize(self):
        self.streams.finish()
