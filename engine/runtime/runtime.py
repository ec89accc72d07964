"""The residency runtime as a whole: switch it on or bypass it, and put tensors on the device or off it."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor

from ..compat.pretrained import loading_on_this_thread
from ..compat.tensors import inner_tensors
from ..memory.device import Device
from ..memory.host_tensors import READ_BETWEEN_SHEDS, HostTensors
from ..memory.staged import StagedTier
from ..memory.tier import ABSENT, Tier
from ..residency.graph import Value
from ..spec.errors import Unsupported
from ..spec.spelling import strategies
from .builder import Builder, MappedReads, is_borrowed
from .compiled import CompiledCode
from .interceptor import Interceptor
from .kernels import Kernels
from .list_operators import split_list_operators
from .operators import is_plain
from .pointer_guards import guarded
from .replay import View
from .storages import Storages

_UNSEEN_READ = (
    "The model read a tensor that had left the device, in a way that PyTorch's dispatcher does not see: in another "
    "thread, or in C++ code that was not given it as an argument."
)


class Runtime:
    def __init__(self, device: Device, tier: Tier) -> None:
        self.device = device
        self.storages = Storages(device, tier)
        self.ledger = self.storages.ledger
        self.kernels = Kernels(device)
        self.interceptor = Interceptor(self.storages, self.kernels)
        split_list_operators(self.interceptor)
        self.compiled = CompiledCode(self.interceptor, self._is_here, lambda: self._is_on)
        self.is_bypassed = self.has_resumed_watching = False
        self.keeps_fast_paths = False  # attention's, so that a script's validation keeps its bits
        self.weights: list[Value] = []
        self._patches: ExitStack | None = None  # while it is prepared
        self._is_on = self._is_guarded = False
        self._thread: tuple[int, int] | None = None

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """PyTorch's settings and patches for ``on``. A caller that switches on and off in every step holds this."""
        if self._patches is not None:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self.compiled.allowed())
            # With a GPU, backward would run on two threads at once, one for each device, and the ledger has no lock.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # In validation a transformer layer would be one operator, larger than any that was planned for.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(self.keeps_fast_paths and torch.backends.mha.get_fastpath_enabled())
            self._patches, self._thread, self._is_guarded = stack, _this_thread(), False
            try:
                yield
            finally:
                self._patches = None

    @contextmanager
    def on(self, watching: bool = False) -> Iterator[None]:
        """Within this, any operator finds its inputs resident and the budget kept. It may be entered again.

        A bypassed runtime sees no operator, unless told ``watching``.
        """
        if self._is_on:
            if watching:
                self.resume_watching()
            yield
            return
        interceptor = self.interceptor
        with self.prepared(), ExitStack() as stack:
            self._is_on = True
            stack.callback(setattr, self, "_is_on", False)
            stack.callback(self.storages.unlock_after_operator)
            if self.is_bypassed and not watching:
                interceptor.is_bypassing = True
                stack.enter_context(interceptor.hook.bypassed(self.resume_watching))
            else:
                self._watch()
                stack.enter_context(interceptor.hook.on())
            stack.callback(interceptor.tiler.let_go)
            stack.callback(interceptor.end_launch, at_once=True)
            yield

    def resume_watching(self) -> None:
        """End the bypass for the rest of this ``on`` block, for work that a bypassed runtime did not expect."""
        if self._is_on and self.interceptor.is_bypassing and self._is_here() and self.interceptor.hook.resume():
            self._watch()

    @contextmanager
    def building(self) -> Iterator[None]:
        with (
            self.on(),
            loading_on_this_thread(),
            self.host_tensors() as host,
            self.interceptor.using(Builder(self.storages, self.kernels, host)),
        ):
            yield

    def host_tensors(self) -> AbstractContextManager[HostTensors | None]:
        """With a GPU, what keeps CPU tensors within ``host_budget``."""
        tier, is_gpu = self.storages.tier, self.device.asynchronous
        return closing(HostTensors(tier)) if is_gpu and isinstance(tier, StagedTier) else nullcontext()

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Take a model's parameters and buffers as the persistent values that plans name."""
        views: dict[Value, list[Tensor]] = {}
        with self.interceptor.paused():
            for tensor in filter(is_plain, chain.from_iterable(map(inner_tensors, tensors))):
                views.setdefault(self.storages.value_of(tensor), []).append(tensor)
            # Memory that is borrowed, as from a mapped checkpoint, is not ours to free.
            borrowed = [value for value in views if self.kernels.are_real and is_borrowed(value)]
            self._copy_in([(value, views[value]) for value in borrowed])
            self.weights = [self.storages.value_of(group[0]) for group in views.values()]
            for value in self.weights:
                self.storages.settle(value, self.ledger.persistent)

    def is_all_resident(self) -> bool:
        with self.interceptor.paused():
            return all(value.resident and not (value.pending or value.saved) for value in self.storages.values())

    def bring_all_back(self) -> bool:
        """Before the runtime is bypassed. Says whether every tensor is on the device, with no copy elsewhere."""
        with self.interceptor.paused():
            away = [value for value in self.storages.values() if value.live and (value.saved or not value.resident)]
        self.rehome(dict.fromkeys(away, False), reclaim=True)
        return self.is_all_resident()

    def rehome(self, homes: dict[Value, bool], reclaim: bool = False, keeping_copies: Collection[Value] = ()) -> None:
        """Put each value on the slow tier, where it maps to True, or else on the device.

        To ``reclaim`` is to give up the slow tier's copies of those on the device, but for ``keeping_copies``.
        """
        storages, ledger = self.storages, self.ledger
        with self.interceptor.paused():
            for value, is_absent in sorted(homes.items(), key=lambda home: not home[1]):
                queue = ledger.streamed if is_absent else ledger.persistent
                if value.queue is not queue:
                    storages.settle(value, queue)
                if is_absent:
                    ledger.spill(value)
                elif not value.resident or (reclaim and value.payload.slot and value not in keeping_copies):
                    ledger.acquire([value])
                    try:
                        if reclaim and value not in keeping_copies:
                            storages.reclaim(value)
                    finally:
                        ledger.unlock([value])
            if reclaim:  # A new plan has no room for what earlier steps have left.
                ledger.admit(0)

    def take_over_after_fork(self, tier: Tier) -> None:
        """Go on in a forked process, which reads the slow tier that it has inherited and writes to this one."""
        self.storages.tier, self._thread = tier, _this_thread()
        self.device.after_fork()
        self.interceptor.resume_after_fork()

    @contextmanager
    def naming_unseen_reads(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if ABSENT in str(error) or "data is not allocated yet" in str(error):
                raise Unsupported(f"{_UNSEEN_READ} Use {strategies('region', 'none')}.") from error
            raise

    def close(self, keep_tensors: bool) -> None:
        """With ``keep_tensors``, every tensor stays readable without the runtime, whatever memory that takes."""
        self.device.confine(float("inf"), float("inf"))
        self.ledger.limit = float("inf")
        with self.interceptor.paused():
            for value in self.storages.values() if keep_tensors else ():
                if value.pending or not (value.resident or value.payload.slot.addressable):
                    self.ledger.acquire([value])
        self.device.close()
        self.storages.tier.close()

    def _copy_in(self, borrowed: list[tuple[Value, list[Tensor]]]) -> None:
        reads = MappedReads()
        for value, _ in borrowed:
            self.ledger.resize(value, 0)  # Its pages are not resident until they are read.
        for value, tensors in borrowed:
            source = value.payload.storage
            self.ledger.make_room(source.nbytes(), min(source.nbytes(), READ_BETWEEN_SHEDS))
            copy = reads.clone(source)
            for tensor in tensors:
                tensor.data = View.of(tensor, 0).on(copy)
            self.storages.enter(copy, self.ledger.persistent)

    def _watch(self) -> None:
        assert self._patches is not None
        self.interceptor.is_bypassing, self.interceptor.thread = False, threading.get_ident()
        self.has_resumed_watching |= self.is_bypassed
        if not self._is_guarded:
            self._is_guarded = True
            self._patches.enter_context(guarded(self.interceptor, self.host_tensors))

    def _is_here(self) -> bool:
        return self._thread == _this_thread()


def _this_thread() -> tuple[int, int]:
    """A forked process has its parent's thread id."""
    return os.getpid(), threading.get_ident()
