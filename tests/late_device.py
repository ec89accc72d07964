"""A stand-in for a GPU that punishes a missing wait: its copies complete as late as their order allows, and memory
that is read too early or too late holds NaNs. It runs the scheduling code that CUDA runs.

It also keeps a GPU's four clocks in virtual time: the host, the kernels, and each way of the link. They advance by
what the runtime really calls, and share no code with the simulator.
"""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tightfit.engine.compat.dispatch import without_modes
from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.staged import StagedTier
from tightfit.engine.spec.options import Hardware

POISON = 0xFF
WAITS = [
    ("download", "compute"),
    ("upload", "compute"),
    ("compute", "upload"),
    ("compute", "download"),
]
HOST_SECONDS = 25e-6  # to issue an operator or a copy
# As slow beside a toy model as a GPU is beside a large one.
TOY_GPU = Hardware(upload_gbps=0.02, download_gbps=0.02, tflops=0.004, memory_gbps=1.0)


class Event(NamedTuple):
    stream: str
    count: int  # of the stream's queued work
    time: float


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

    def __init__(self, ignored_wait=None, hardware=TOY_GPU):
        self.ignored_wait, self.hardware = ignored_wait, hardware
        self.queued = {"upload": [], "download": []}
        self.done = {"upload": 0, "download": 0}
        self.in_flight = []
        self.follows_compute = {"upload": False, "download": False}
        self.clocks = dict.fromkeys(("host", "compute", "upload", "download"), 0.0)
        self.copied = {"upload": 0, "download": 0}
        self.copies = self.host_waits = 0
        self.stalled = 0.0  # how long kernels have waited for copies

    def pinned(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def unpin(self):
        pass

    def mark(self, stream):
        return Event(stream, len(self.queued.get(stream, ())), self._ready(stream))

    def wait(self, stream, event):
        if stream == "compute":
            self.stalled += max(event.time - self._ready(stream), 0)
        self.clocks[stream] = max(self.clocks[stream], event.time)
        if (stream, event.stream) == self.ignored_wait:
            return
        if event.stream == "compute":
            self.follows_compute[stream] = True
        elif stream == "compute":
            self._run_until(event)
        else:
            self.queued[stream].append(event)

    def wait_on_host(self, event):
        self.host_waits += 1
        self.clocks["host"] = max(self.clocks["host"], event.time)
        if self.ignored_wait != ("host", event.stream):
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
        self.copies += 1
        self.copied[stream] += host.nbytes
        self.issue(stream, host.nbytes / (getattr(self.hardware, f"{stream}_gbps") * 1e9))

    def issue(self, stream, seconds):
        self.clocks["host"] += HOST_SECONDS
        self.clocks[stream] = self._ready(stream) + seconds

    def kernel(self, flops, nbytes):
        self.issue("compute", max(flops / (self.hardware.tflops * 1e12), nbytes / (self.hardware.memory_gbps * 1e9)))

    def end_step(self):
        """The host waits for the kernels, as it does to read a loss. Returns the time."""
        self.clocks["host"] = self._ready("compute")
        return self.clocks["host"]

    def finish(self):
        for stream in self.queued:
            self._run_until(self.mark(stream))
        land(self.in_flight)

    def _ready(self, stream):
        return max(self.clocks[stream], self.clocks["host"])

    def _run_until(self, event):
        stream = event.stream
        while self.done[stream] < event.count:
            work, self.queued[stream][self.done[stream]] = self.queued[stream][self.done[stream]], None
            self.done[stream] += 1
            with without_modes():
                work.run(self.in_flight) if isinstance(work, Copy) else self._run_until(work)


class KernelClock(TorchDispatchMode):
    """Entered outside a runtime that is a mode too, it sees the operators that really run, replays included."""

    def __init__(self, streams):
        super().__init__()
        self.streams = streams

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        if func.is_view or name.startswith(("empty", "new_empty", "set_", "_unsafe_view")):
            self.streams.kernel(0, 0)
            return result
        given, made = ([t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)] for tree in (args, result))
        nbytes = sum(t.nbytes for t in (2 * made if name.startswith(("embedding.", "nll_loss_f")) else given + made))
        if "scaled_dot_product" in name:  # causal, at half a matrix product's rate
            query = args["backward" in name]
            flops = (10 if "backward" in name else 4) * query.numel() * query.shape[-2]
        else:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
        self.streams.kernel(flops, nbytes)
        return result


class LateDevice(Cpu):
    overlaps = True

    def __init__(self, ignored_wait=None, hardware=TOY_GPU):
        super().__init__()
        self.name = "late"
        self.streams = LateStreams(ignored_wait, hardware)

    def open_tier(self, options):
        disk = DiskTier(self.torch_device, options.spill_dir, mapped=False)
        return StagedTier(
            self.torch_device, self.streams, 2**32 if options.host_budget is None else options.host_budget, disk
        )

    def synchronize(self):
        self.streams.finish()
