"""The pinned tier: its pools, and the order of its copies."""

import gc
import traceback
import weakref
from contextlib import closing

import pytest
import torch

from tightfit.engine.memory import pinned, staged
from tightfit.engine.memory.cuda import _CudaStreams
from tightfit.engine.memory.disk import DiskTier

pytestmark = pytest.mark.gpu
GPU, MIB = torch.device("cuda", 0), 2**20


def open_tier(streams=None, host_budget=MIB):
    return closing(staged.StagedTier(GPU, streams or _CudaStreams(GPU), host_budget, DiskTier(GPU, None)))


class Forgetful(_CudaStreams):
    """Leaves out the ordering call at one place in the tier's code, and notes all such places."""

    def __init__(self, forgotten=None):
        super().__init__(GPU)
        self.forgotten, self.places = forgotten, set()

    def mark(self, stream):
        return stream, super().mark(stream)

    def wait(self, stream, event):
        if self._is_kept(stream):
            super().wait(stream, event[1])

    def wait_on_host(self, event):
        if self._is_kept(event[0]):
            super().wait_on_host(event[1])

    def _is_kept(self, stream):
        lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == staged.__file__]
        place = stream, *(lines if stream == "compute" else lines[-1:])  # Kernels wait through one line, by many ways.
        self.places.add(place)
        return place != self.forgotten


def reuse(address):
    """A kernel writes to memory that was freed, as the next tensor's would."""
    taken = []
    while not taken or taken[-1].data_ptr() != address:
        taken.append(torch.empty(256, dtype=torch.uint8, device=GPU))
        assert len(taken) < 2**14
    taken[-1].zero_()


def exercise(streams):
    def spilled(number):
        tensor, slot = torch.full((256,), number, dtype=torch.uint8, device=GPU), tier.allocate(256)
        address = tensor.data_ptr()
        slot.write(tensor.untyped_storage())
        slot.vacate(tensor.untyped_storage())
        reuse(address)
        return tensor, tensor.untyped_storage(), slot

    with open_tier(streams) as tier:
        tensor, storage, slot = spilled(1)
        slot.fetch(storage)
        slot.wait(storage)
        assert tensor.eq(1).all()

        tensor, storage, slot = spilled(2)
        with slot.window(0, 256, write=True) as piece:
            address = piece.add_(1).data_ptr()
        del piece
        reuse(address)
        with slot.window(0, 256, write=False, on_host=True) as piece:
            assert piece.eq(3).all()

        slot.fetch(storage)  # The host writes while an upload is queued.
        with slot.window(0, 256, write=True, on_host=True) as piece:
            piece.add_(1)
        slot.wait(storage)
        assert tensor.eq(3).all()

        tensor, storage, slot = spilled(5)  # It is fetched ahead, and leaves again before its use.
        slot.fetch(storage)
        address = storage.data_ptr()
        slot.vacate(storage)
        reuse(address)

        tensor, storage, slot = spilled(6)  # It dies on its way back.
        slot.fetch(storage)
        address = storage.data_ptr()
        del tensor, storage
        reuse(address)

        tensor, storage, slot = spilled(7)  # More pieces than the ring has buffers.
        addends = iter(range(8))
        for piece in slot.windows([range(start, start + 32) for start in range(0, 256, 32)], write=True):
            address = piece.add_(next(addends)).data_ptr()
        del piece
        reuse(address)
        slot.fetch(storage)
        slot.wait(storage)
        assert tensor.tolist() == [7 + place // 32 for place in range(256)]


def is_noticed(card, forgotten):
    torch.cuda.synchronize()
    try:
        exercise(Forgetful(forgotten))
        is_wrong = False
    except AssertionError:
        is_wrong = True
    torch.cuda.synchronize()
    return bool(card.take_faults()) or is_wrong


def test_every_wait_is_needed(card):
    streams = Forgetful()
    exercise(streams)
    assert len(streams.places) >= 9 and not card.take_faults()
    assert [place for place in streams.places if not is_noticed(card, place)] == []


def test_the_end_of_an_earlier_pool_is_used_before_the_disk(monkeypatch):
    monkeypatch.setattr(pinned, "_POOL", 4 * MIB)
    with open_tier(host_budget=8 * MIB) as tier:
        for size in (3, 3, 1, 1):
            tier.allocate(size * MIB)
        assert tier.disk.used_bytes == 0
        tier.allocate(MIB)
        assert tier.disk.used_bytes > 0


def test_a_closed_tier_lets_its_pools_go_at_once():
    gc.disable()
    try:
        with open_tier() as tier:
            pool = weakref.ref(tier.allocate(512)._parts[0].untyped_storage())
        assert pool() is None
    finally:
        gc.enable()


def test_a_pool_that_was_opened_in_inference_mode_serves_training():
    with open_tier() as tier:
        with torch.inference_mode():
            slot = tier.allocate(512)
        ones = torch.ones(128, device=GPU)
        slot.write(ones.untyped_storage())
        with slot.window(0, 512, write=False) as piece:
            assert piece.view(torch.float32).eq(1).all()
