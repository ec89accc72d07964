"""Slots in the spill files, in the page cache and past it."""

import ctypes
import errno
import fcntl
import math
import os
import random
import resource
import signal
import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import pytest
import torch

from tightfit.engine.compat.memory import CAN_SWAP
from tightfit.engine.memory import process, transfers
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.spill_dir import choose_spill_dir
from tightfit.engine.memory.spill_file import DiskFull, SpillFile
from tightfit.engine.profiling.forking import call_in_fork
from tightfit.engine.spec.errors import TightfitError

CPU, MIB = torch.device("cpu"), 2**20
needs_mapping = pytest.mark.skipif(not CAN_SWAP, reason="this PyTorch copies slots, and maps none")


def open_tier(cached=False, mapped=True, folder=None):
    return closing(DiskTier(CPU, folder, math.inf if cached else 0, mapped=mapped))


@pytest.fixture(params=["direct", "direct copies", "cache", "cache copies"])
def tier(request):
    with open_tier("cache" in request.param, "copies" not in request.param) as tier:
        yield tier


def spill(tier, tensor):
    storage = tensor.untyped_storage()
    slot = tier.allocate(storage.nbytes())
    slot.write(storage)
    slot.vacate(storage)
    return slot


def load(slot, tensor):
    slot.fetch(tensor.untyped_storage())
    slot.wait(tensor.untyped_storage())
    return tensor


@contextmanager
def files_of_at_most(nbytes):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_spilled_tensor_leaves_memory_and_comes_back_with_what_a_window_wrote(tier):
    tensor = torch.arange(10 * MIB, dtype=torch.int32)
    process.trim_heap()
    before = process.resident_bytes()
    slot = spill(tier, tensor)
    process.trim_heap()
    assert process.resident_bytes() < before - 24 * MIB
    with slot.window(8, 16, write=True) as piece:
        piece.view(torch.int32).neg_()
    assert load(slot, tensor)[:5].tolist() == [0, 1, -2, -3, 4] and tensor[-1] == 10 * MIB - 1
    meter = tier.disk if slot.is_on_disk else tier.ram
    assert (meter.written_bytes, meter.read_bytes, meter.peak_bytes) == (40 * MIB + 8, 40 * MIB + 8, 40 * MIB)


def test_any_order_of_copies_of_any_size_keeps_the_bytes(tier):
    rng, generator, held = random.Random(0), torch.Generator().manual_seed(0), {}
    for _ in range(60):
        if (key := rng.randrange(4)) not in held:
            tensor = torch.randint(
                200, [rng.choice([4097, 8192, 70_001, MIB, 4 * MIB + 5])], generator=generator
            ).byte()
            held[key] = tensor, tensor.clone(), spill(tier, tensor)
        tensor, expected, slot = held[key]
        action = rng.choice(["windows", "change", "release"])
        if action == "windows":
            cuts = sorted(rng.sample(range(len(tensor) + 1), 4))
            for piece in slot.windows(list(map(range, cuts, cuts[1:])), write=True):
                piece.add_(1)
            expected[cuts[0] : cuts[-1]] += 1
            continue
        assert torch.equal(load(slot, tensor), expected)
        slot.expect_write()
        tensor.add_(3)
        expected.add_(3)
        slot.write_behind(tensor.untyped_storage())
        if action == "change":
            slot.vacate(tensor.untyped_storage())
        else:
            held.pop(key)[2].release()


@needs_mapping
def test_the_host_goes_on_while_several_aligned_direct_requests_are_in_flight(monkeypatch):
    tensor, together, go, requests = torch.ones(8 * MIB - 1024), threading.Barrier(3, timeout=20), threading.Event(), []

    def held_up(call):
        def request(descriptor, buffers, offset):
            requests.append(
                (
                    round(sum(map(len, buffers)) / MIB),
                    offset % 4096,
                    bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT),
                )
            )
            together.wait()
            go.wait(20)
            return call(descriptor, buffers, offset)

        return request

    with open_tier() as tier:
        storage, slot = tensor.untyped_storage(), tier.allocate(tensor.nbytes)
        if not tier._files[False].is_direct:
            pytest.skip("this file system has no direct I/O")
        monkeypatch.setattr(os, "pwritev", held_up(os.pwritev))
        monkeypatch.setattr(os, "preadv", held_up(os.preadv))
        for start, finish in ((slot.write_behind, slot.vacate), (slot.fetch, slot.wait)):
            go.clear()
            start(storage)
            together.wait()
            go.set()
            finish(storage)
    assert requests == [(16, 0, True)] * 4 and tensor.eq(1).all()


@needs_mapping
@pytest.mark.parametrize("lead", [0, 64, 4032])
@pytest.mark.parametrize("nbytes", [MIB, MIB + 64, 16 * MIB + 100])
def test_only_a_tensor_s_two_ends_are_copied_on_their_way(monkeypatch, lead, nbytes):
    whole, copied, memmove = (
        torch.randint(256, [nbytes + 8192], dtype=torch.uint8).untyped_storage(),
        [],
        ctypes.memmove,
    )
    start = (lead - whole.data_ptr()) % 4096
    expected = (tensor := torch.empty(0, dtype=torch.uint8).set_(whole[start : start + nbytes])).clone()
    monkeypatch.setattr(ctypes, "memmove", lambda *args: (copied.append(args[2]), memmove(*args)))
    with open_tier() as tier:
        slot = spill(tier, tensor)
        assert torch.equal(tensor, expected)  # through the mapping
        assert torch.equal(load(slot, tensor), expected) and sum(copied) < 4 * 4096


def test_a_request_that_is_served_in_part_goes_on_where_it_stopped(monkeypatch):
    for name in ("pwritev", "preadv"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda file, parts, at, call=call: call(file, [parts[0][: MIB // 4]], at))
    with open_tier() as tier:
        tensor = torch.arange(100_001)
        assert torch.equal(load(spill(tier, tensor), tensor), torch.arange(100_001))


@pytest.mark.parametrize("refuses", ["the flag", "requests"])
def test_a_file_system_with_no_direct_io_works_and_is_named_once(monkeypatch, caplog, refuses):
    folder, write, set_flags = choose_spill_dir(None) / refuses, os.pwritev, fcntl.fcntl

    def refuse_flag(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return set_flags(descriptor, command, flags)

    def refuse_request(descriptor, *args):
        refuse_flag(descriptor, fcntl.F_GETFL, set_flags(descriptor, fcntl.F_GETFL))
        return write(descriptor, *args)

    monkeypatch.setattr(*((fcntl, "fcntl", refuse_flag) if refuses == "the flag" else (os, "pwritev", refuse_request)))
    with open_tier(folder=str(folder)) as tier:
        for count in (5000, 1027):
            tensor = torch.arange(count)
            assert torch.equal(load(spill(tier, tensor), tensor), torch.arange(count))
    assert ["no direct I/O" in record.getMessage() for record in caplog.records] == [True]


def test_the_page_cache_takes_only_what_the_ram_has_room_for():
    with closing(DiskTier(CPU, None, ram_bytes=(process.resident_bytes() + 100 * MIB) / 0.95)) as tier:
        slots = [tier.allocate(40 * MIB) for _ in range(3)] + [tier.allocate(MIB, to_disk=True), tier.allocate(MIB)]
        assert [slot.is_on_disk for slot in slots] == [False, False, True, True, False]


@pytest.mark.parametrize("cached", [True, False])
def test_the_spill_file_has_no_name_and_stops_growing(cached):
    folder = choose_spill_dir(None) / "private"
    with open_tier(cached, folder=str(folder)) as tier:
        sizes = []
        for step in range(200):
            tier.allocate(1_200_000 + 4000 * (step % 50)).release()
            sizes.append(tier._files[cached].length)
        assert list(folder.iterdir()) == [] and sizes[-1] == sizes[50]


def test_an_erased_place_is_used_again_and_gets_its_blocks_anew():
    with open_tier(cached=True) as tier:
        first = tier.take(4 * MIB, is_cached=True)
        first.file.erase(first)
        assert os.fstat(first.file.descriptor).st_blocks * 512 < MIB
        assert tier.take(4 * MIB, is_cached=True).offset == first.offset
        assert os.fstat(first.file.descriptor).st_blocks * 512 >= 4 * MIB


def test_a_full_disk_is_named_before_anything_is_written(tier):
    with files_of_at_most(16 * MIB), pytest.raises(DiskFull, match=r"is full.*16MiB.*spill_dir"):
        tier.allocate(32 * MIB)


def test_a_write_that_fails_behind_is_raised_and_the_tensor_stays(tier):
    tensor = torch.arange(MIB)
    storage, slot = tensor.untyped_storage(), tier.allocate(8 * MIB)
    with mock.patch("os.pwritev", side_effect=OSError(errno.EIO, "Input/output error")):
        slot.write_behind(storage)
        for _ in range(2):
            with pytest.raises(TightfitError, match=r"spill_dir=.* cannot keep tensors \(Input/output error\)"):
                slot.vacate(storage)
    assert torch.equal(tensor, torch.arange(MIB))


@pytest.mark.parametrize("answer", [OSError(errno.EIO, "Input/output error"), [0]])
def test_a_read_that_fails_ahead_is_raised_where_the_tensor_is_needed(answer):
    with open_tier() as tier:
        slot = spill(tier, tensor := torch.ones(4096))
        with mock.patch("os.preadv", side_effect=answer), pytest.raises(TightfitError, match="cannot keep tensors"):
            load(slot, tensor)


def test_a_fork_inherits_finished_copies_and_reads_with_threads_of_its_own(monkeypatch):
    write = SpillFile.write
    with open_tier() as tier:
        fetched, written = torch.arange(5000), torch.arange(7000)
        ahead, behind = spill(tier, fetched), tier.allocate(written.nbytes)
        monkeypatch.setattr(SpillFile, "write", lambda *args: (time.sleep(0.05), write(*args)))
        behind.write_behind(written.untyped_storage())
        ahead.fetch(fetched.untyped_storage())

        def sums():
            ahead.wait(fetched.untyped_storage())
            behind.vacate(written.untyped_storage())
            return int(fetched.sum()), int(load(behind, written).sum()), behind.is_inherited

        assert call_in_fork(sums) == (sum(range(5000)), sum(range(7000)), True)
        assert sums() == (sum(range(5000)), sum(range(7000)), False)


def test_a_read_waits_for_a_write_that_began_while_another_thread_forked(monkeypatch):
    write, wait, go = SpillFile.write, transfers.wait, threading.Event()
    with open_tier() as tier:
        place, ones = tier.take(4096, is_cached=False), torch.ones(4096, dtype=torch.uint8)
        monkeypatch.setattr(SpillFile, "write", lambda *args: (go.wait(20), write(*args)))
        with monkeypatch.context() as patch:
            patch.setattr(
                transfers, "wait", lambda futures: (wait(futures), tier.transfers.start(place, range(4096), ones, True))
            )
            tier.transfers.drain()
        read = tier.transfers.start(place, range(4096), found := torch.zeros_like(ones), is_write=False)
        threading.Timer(0.1, go.set).start()
        read.finish()
    assert torch.equal(found, ones)


@needs_mapping
def test_a_tensor_on_the_disk_can_be_used_unseen_and_after_the_job():
    with open_tier() as tier:
        slot = spill(tier, tensor := torch.ones(5000))
        assert tensor.add_(1).eq(2).all()
        with slot.window(0, tensor.nbytes, write=True) as piece:
            piece.view(torch.float32).add_(1)
    assert tensor.eq(3).all()


@needs_mapping
@pytest.mark.parametrize(("answer", "expected"), [([BlockingIOError], [8 * MIB]), ([1], [])])
def test_a_cached_slot_is_read_ahead_if_the_kernel_has_evicted_it(monkeypatch, answer, expected):
    """The kernel's answer is given: a read that must not wait may still be served by a disk that is fast enough."""
    asked, tensor = [], torch.arange(MIB)
    monkeypatch.setattr(SpillFile, "read_ahead", lambda _, offset, nbytes: asked.append(nbytes))
    with open_tier(cached=True) as tier:
        slot = spill(tier, tensor)
        with mock.patch("os.preadv", side_effect=answer):
            slot.fetch(tensor.untyped_storage())
    assert asked == expected


@needs_mapping
def test_pages_that_the_disk_cannot_supply_raise_before_they_are_touched():
    with open_tier(cached=True) as tier:
        slot = spill(tier, tensor := torch.ones(MIB))
        os.ftruncate(tier._files[True].descriptor, 0)
        with pytest.raises(TightfitError, match="full or does not answer"):
            slot.wait(tensor.untyped_storage())
