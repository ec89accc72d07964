"""A stand-in for a GPU that punishes a missing wait: its copies complete as late as their order allows, and memory
that is read too early or too late holds NaNs. It runs the scheduling code that CUDA runs."""

import weakref

import torch

from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.staged import StagedTier

POISON = 0xFF
WAITS = [("download", "compute"), ("upload", "compute"), ("upload", "download"), ("compute", "upload")]


class Copy:
    """Like a queued copy on a GPU, it does not keep its device memory alive."""

    def __init__(self, host, device, is_upload, is_ordered):
        self.host, self.is_upload, self.is_ordered = host, is_upload, is_ordered
        self.storage, self.address = weakref.ref(device.untyped_storage()), device.untyped_storage().data_ptr()
        self.span = slice(device.storage_offset(), device.storage_offset() + len(device))
        self.lent = None
        if is_upload:
            device.fill_(POISON)

    def run(self):
        storage, device = self.storage(), self.lent
        if storage is not None and storage.data_ptr() == self.address and (self.is_upload or device is None):
            device = torch.empty(0, dtype=torch.uint8).set_(storage)[self.span]
        assert device is not None or not self.is_upload, "an upload wrote to memory that had been freed"
        target, source = (device, self.host) if self.is_upload else (self.host, device)
        if source is None or not self.is_ordered:
            target.fill_(POISON)
        else:
            target.copy_(source)


class LateStreams:
    """Kernels run at once on the CPU, so a copy that did not wait for them is taken to have raced with one."""

    def __init__(self, ignored_wait=None):
        self.ignored_wait = ignored_wait
        self.queued = {"upload": [], "download": []}
        self.done = {"upload": 0, "download": 0}
        self.follows_compute = {"upload": False, "download": False}
        self.copies = self.host_waits = 0

    def pinned(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def mark(self, stream):
        return stream, 0 if stream == "compute" else len(self.queued[stream])

    def wait(self, stream, event):
        if (stream, event[0]) == self.ignored_wait:
            return
        if event[0] == "compute":
            self.follows_compute[stream] = True
        elif stream == "compute":
            self.run_until(*event)
        else:
            self.queued[stream].append(event)

    def wait_on_host(self, event):
        self.host_waits += 1
        if self.ignored_wait != ("host", event[0]):
            self.run_until(*event)

    def copy(self, stream, target, source):
        host, device = (source, target) if stream == "upload" else (target, source)
        self.queued[stream].append(Copy(host, device, stream == "upload", self.follows_compute[stream]))
        self.follows_compute[stream] = False
        self.copies += 1

    def record_stream(self, stream, tensor):
        self.queued[stream][-1].lent = tensor.clone()

    def run_until(self, stream, count):
        while self.done[stream] < count:
            work, self.queued[stream][self.done[stream]] = self.queued[stream][self.done[stream]], None
            self.done[stream] += 1
            work.run() if isinstance(work, Copy) else self.run_until(*work)


class LateDevice(Cpu):
    def __init__(self, ignored_wait=None):
        super().__init__()
        self.name = "late"
        self.streams = LateStreams(ignored_wait)

    def open_tier(self, options):
        disk = DiskTier(self.torch_device, options.spill_dir, mapped=False)
        return StagedTier(
            self.torch_device, self.streams, 2**32 if options.host_budget is None else options.host_budget, disk
        )

    def synchronize(self):
        for stream, queued in self.streams.queued.items():
            self.streams.run_until(stream, len(queued))
