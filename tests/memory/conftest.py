"""A GPU on paper, so that the CUDA code runs on the CPU.

Calls to torch.cuda are checked against PyTorch's own signatures, and pynvml is the real one over a made-up library.
Tensors are the CPU's, and the allocator's figures are whatever a test sets.
"""

import inspect
import os
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest
import torch

from tightfit.engine.compat.memory import set_allocator_settings
from tightfit.engine.memory import cuda, cuda_allocator

MIB = 2**20
PAGE = 20 * MIB
NO_ROOM = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


class Overlay(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(self.under, name)


class FakeGpu:
    def __init__(self):
        self.total, self.context, self.others = 8192 * MIB, 500 * MIB, 0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = self.freed = 0
        self.fraction, self.backend, self.settings, self.is_integrated = 1.0, "native", "", False
        self.is_caching = self.can_map = self.can_pin = True
        self.no_room = NO_ROOM
        self.uuid, self.pid, self.nvml_free, self.nvml_used = "GPU-1234", os.getpid(), None, None
        self.nvml_errors = {}  # by the library's function
        self.streams, self.pools, self.pinned, self.host_waits = [], [], [], 0

    def open(self):
        return cuda.Cuda(torch.device("cpu"))

    @property
    def used(self):
        return self.context + self.reserved

    def allocate(self, nbytes):
        """As in PyTorch, the cap is looked at only when the cache will not do."""
        if self.allocated + nbytes > self.reserved:
            if "expandable_segments:True" in self.settings and not self.can_map:
                raise RuntimeError("CUDA driver error: unknown error")
            self.empty_cache()
            if self.reserved + nbytes > self.fraction * self.total:
                raise self.no_room
            self.reserved = _pages(self.allocated + nbytes)
        self.allocated += nbytes
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def free(self, nbytes):
        self.allocated -= nbytes
        self.freed += nbytes

    def empty_cache(self):
        self.reserved = _pages(self.allocated)

    # torch

    def torch(self):
        functions = {
            "set_device": lambda device: None,
            "is_initialized": lambda: False,
            "get_device_properties": lambda device: SimpleNamespace(
                name="paper", uuid=self.uuid[4:], total_memory=self.total, is_integrated=self.is_integrated
            ),
            "get_allocator_backend": lambda: self.backend,
            "get_per_process_memory_fraction": lambda device: self.fraction,
            "set_per_process_memory_fraction": self._set_fraction,
            "memory_stats_as_nested_dict": self._stats,
            "mem_get_info": lambda device: (self.total - self.used - self.others, self.total),
            "empty_cache": self.empty_cache,
            "synchronize": lambda device: None,
            "current_blas_handle": lambda: 0,
            "memory_snapshot": list,
            "current_stream": lambda device: self._stream([]),
            "stream": self._on,
        }
        module = SimpleNamespace(
            **{name: create_autospec(getattr(torch.cuda, name), side_effect=call) for name, call in functions.items()},
            Stream=lambda device: self._stream(self.streams),
            Event=self._event,
            default_generators={None: torch.default_generator},
        )
        return Overlay(under=torch, cuda=module, empty=self._pin, zeros=self._zeros, UntypedStorage=self._touch)

    def set_settings(self, settings):
        self.settings = settings
        set_allocator_settings(settings)  # PyTorch's own parser needs no GPU.
        set_allocator_settings("expandable_segments:False")

    def unpin(self):
        self.pinned = [pool for pool in self.pinned if pool() is not None]

    def _set_fraction(self, fraction, device):
        assert isinstance(fraction, float) and 0 <= fraction <= 1
        self.fraction = fraction

    def _stats(self, device):
        figures = {
            "allocated": {"current": self.allocated, "peak": self.peak_allocated, "freed": self.freed},
            "reserved": {"current": self.reserved, "peak": self.peak_reserved},
        }
        return {f"{kind}_bytes": {"all": values} for kind, values in figures.items()}

    def _touch(self, nbytes, device):
        self.allocate(nbytes)
        self.free(nbytes)
        return object()

    def _zeros(self, count, device):
        if self.is_caching:
            self.allocate(512)
        return torch.zeros(count)

    def _pin(self, nbytes, pin_memory, **options):
        if not self.can_pin:
            raise RuntimeError("CUDA error: out of memory")
        self.pools.append(nbytes)
        pool = torch.empty(nbytes, **options)
        self.pinned.append(weakref.ref(pool.untyped_storage()))
        return pool

    def _wait(self):
        self.host_waits += 1

    def _event(self, **options):
        inspect.signature(torch.cuda.Event.__new__).bind(None, **options)
        return _checked(torch.cuda.Event, record=lambda: None, synchronize=self._wait, elapsed_time=lambda end: 0.05)

    def _stream(self, known):
        stream = _checked(torch.cuda.Stream, record_event=self._event, wait_event=id, synchronize=self._wait)
        stream.is_used, stream.cuda_stream = False, 0
        known.append(stream)
        return stream

    @contextmanager
    def _on(self, stream):
        stream.is_used = True
        yield

    # libnvidia-ml

    def nvml(self, name):
        if name in self.nvml_errors:
            return lambda *_: self.nvml_errors[name]
        return {
            "nvmlInitWithFlags": lambda flags: 0,
            "nvmlDeviceGetHandleByUUID": self._by_uuid,
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses_v3": self._processes,
        }[name]

    def _by_uuid(self, uuid, handle):
        return 0 if uuid.value.decode() == self.uuid else pynvml.NVML_ERROR_NOT_FOUND

    def _memory(self, handle, memory):
        memory._obj.free = self.nvml_free or self.total - self.used - self.others
        return 0

    def _processes(self, handle, count, processes):
        count._obj.value = 2
        if processes is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        processes[0].pid, processes[0].usedGpuMemory = 0, self.others
        processes[1].pid, processes[1].usedGpuMemory = self.pid, self.nvml_used or self.used
        return 0


def _pages(nbytes):
    return -(-nbytes // PAGE) * PAGE


def _checked(kind, **methods):
    assert all(hasattr(kind, name) for name in methods)
    return SimpleNamespace(**methods)


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    overlay = fake.torch()
    for module in (cuda, cuda_allocator):
        monkeypatch.setattr(module, "torch", overlay)
    for name in cuda_allocator._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda_allocator, "_own_fractions", {})
    monkeypatch.setattr(cuda_allocator, "set_allocator_settings", fake.set_settings)
    monkeypatch.setattr(cuda_allocator, "allocator_settings", lambda: fake.settings)
    monkeypatch.setattr(cuda, "release_pinned_cache", fake.unpin)
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", fake.nvml)
    return fake
