"""The disk behind a GPU, and what offload takes of the RAM."""

import errno
import gc
import os
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import adamw, assert_identical, train_fitted, train_plain
from safetensors.torch import load_file, save_file
from torch import nn

from tightfit.engine import fit
from tightfit.engine.api import leaving
from tightfit.engine.compat.memory import release_pinned_cache
from tightfit.engine.control.controller import Controller
from tightfit.engine.memory import process
from tightfit.engine.memory.cuda import Cuda
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.select import select_device
from tightfit.engine.memory.spill_file import SpillFile
from tightfit.engine.runtime.builder import Builder
from tightfit.engine.runtime.storages import Storages
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.options import MemoryOptions

pytestmark = pytest.mark.gpu
MIB = 2**20


@pytest.fixture
def storages():
    with (
        closing(select_device("cuda")) as device,
        closing(device.open_tier(MemoryOptions(host_budget=8 * MIB))) as tier,
    ):
        yield Storages(device, tier)


def numbered(storages, nbytes, to_disk):
    tensor = torch.arange(nbytes // 4, dtype=torch.int32, device="cuda")
    value = storages.value_of(tensor, storages.ledger.transient)
    value.to_disk = to_disk
    return tensor, value


def assert_numbered(storages, tensor, value, first=0):
    storages.ledger.acquire([value])
    storages.ledger.unlock([value])
    assert torch.equal(tensor.cpu(), torch.arange(first, first + len(tensor), dtype=torch.int32))


def test_the_host_waits_for_no_write_to_the_disk_and_for_no_read_ahead(storages, monkeypatch):
    tensor, value = numbered(storages, MIB, to_disk=True)
    go, write = threading.Event(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *args: go.wait(20) and write(*args))
    storages.ledger.spill(value)
    storages.ledger.fetch(value)
    assert value.pending and not go.is_set()
    go.set()
    assert_numbered(storages, tensor, value)
    assert (storages.tier.disk.written_bytes, storages.tier.disk.read_bytes, storages.tier.ram.peak_bytes) == (
        MIB,
        MIB,
        0,
    )


@pytest.mark.parametrize("on_host", [True, False])
def test_windows_on_the_disk_may_start_anywhere(storages, on_host):
    tensor, value = numbered(storages, 3_000_000, to_disk=True)
    storages.ledger.spill(value)
    spans = [range(start, start + 600_000) for start in range(0, 3_000_000, 600_000)]
    for piece in value.payload.slot.windows(spans, write=True, on_host=on_host):
        piece.view(torch.int32).add_(5)
    assert_numbered(storages, tensor, value, first=5)


def test_a_write_that_fails_after_the_tensor_has_left_is_raised_when_it_is_needed(storages):
    _tensor, value = numbered(storages, 4096, to_disk=True)
    with mock.patch("os.pwritev", side_effect=OSError(errno.EIO, "Input/output error")):
        storages.ledger.spill(value)
        with pytest.raises(TightfitError, match="Input/output error"):
            storages.ledger.acquire([value])


def test_a_copy_moves_to_the_tier_that_a_plan_chooses_and_stays_there(storages):
    tensor, value = numbered(storages, 5 * MIB, to_disk=False)
    storages.ledger.spill(value)
    for to_disk in (True, False):
        storages.assign(value, to_disk)
        for _ in range(4):
            storages.end_pass()
        assert (storages.tier.disk.used_bytes, storages.tier.ram.used_bytes) == (
            5 * MIB * to_disk,
            5 * MIB * (not to_disk),
        )
    assert_numbered(storages, tensor, value)


def test_what_the_driver_cannot_pin_stays_in_ordinary_ram_before_it_goes_to_the_disk(card, storages, caplog):
    card.set(pinnable_mib=0)
    tensors = [numbered(storages, 2 * MIB, to_disk=False) for _ in range(4)]
    for _, value in tensors:
        storages.ledger.spill(value)
    assert [value.payload.slot.is_on_disk for _, value in tensors] == [False, False, False, True]
    for tensor, value in tensors:
        assert_numbered(storages, tensor, value)
    assert len(caplog.records) == 1


def test_training_through_ram_and_disk_is_exact_and_pins_no_more_than_host_budget(card, monkeypatch):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(8)))

    batches, pinned, step = [(torch.randn(16, 512), torch.arange(16)) for _ in range(3)], [], Controller.step
    gc.collect()
    release_pinned_cache()  # What earlier tests left pinned would be reused, and not counted.
    expected, before = train_plain(build, batches, adamw, device="cuda"), card.counts()
    monkeypatch.setattr(
        Controller, "step", lambda own: (step(own), pinned.append((card.counts() - before).pinned_bytes))
    )
    run = train_fitted(build, batches, "auto", "30%", adamw, device="cuda", host_budget=8 * MIB)
    assert_identical(run, expected)
    assert 6 * MIB < max(pinned) <= 8 * MIB and run.controller.runtime.storages.tier.disk.read_bytes > 0


@pytest.mark.parametrize("source", ["random", "checkpoint", "converted checkpoint"])
def test_a_model_is_built_within_host_budget(monkeypatch, tmp_path, source):
    """The stand-in's own memory is the process's too. A share keeps 32 MiB on it while the model is built."""

    def weights():
        torch.manual_seed(0)
        return (torch.empty(MIB).uniform_() for _ in range(64))

    def build():
        if source == "random":
            return nn.ParameterList(weights())
        return nn.ParameterList(tensor.float() for _, tensor in sorted(load_file(tmp_path / "weights").items()))

    dtype, sizes, call = torch.bfloat16 if "converted" in source else torch.float32, [], Builder._call
    if source != "random":
        save_file({f"{number:02}": weight.to(dtype) for number, weight in enumerate(weights())}, tmp_path / "weights")
    monkeypatch.setattr(Builder, "_call", lambda *args: (call(*args), sizes.append(process.resident_bytes()))[0])
    with closing(
        Controller(MemoryOptions(budget=parse_budget("10%"), device="cuda", host_budget=32 * MIB))
    ) as controller:
        controller.build(lambda: nn.Embedding(4, 4), moves=False)  # The first one imports and loads code.
        process.trim_heap()
        sizes.clear()
        before = process.resident_bytes()
        model = controller.build(build)
        assert max(sizes) - before < 128 * MIB
        with controller.managed():
            ends = [weight[-4:].cpu() for weight in model]
    assert all(torch.equal(end, weight[-4:].to(dtype).float()) for end, weight in zip(ends, weights(), strict=True))


def reset_peak():
    process.trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    return process.resident_bytes()


def test_a_drawn_weight_that_is_larger_than_host_budget_is_never_in_memory_whole():
    def build():
        torch.manual_seed(0)
        return nn.Embedding(32 * 1024, 1024)

    with closing(Controller(MemoryOptions(device="cuda", host_budget=64 * MIB))) as controller:
        controller.build(lambda: nn.Embedding(4, 4), moves=False)  # The first one imports and loads code.
        before = reset_peak()
        model = controller.build(build, moves=False)
        assert process.peak_resident_bytes() - before < 64 * MIB
    assert torch.equal(model.weight, build().weight)


def test_pinned_ram_leaves_room_for_a_checkpoint_s_pages_while_a_model_is_built():
    def build():
        return nn.ParameterList(torch.ones(MIB, device="cuda") for _ in range(20))

    options = MemoryOptions(budget=parse_budget("10%"), device="cuda", host_budget=32 * MIB)
    with closing(Controller(options)) as controller:
        controller.build(build)
        tier = controller.runtime.storages.tier
        assert tier.disk.used_bytes and tier.pools.pinned_bytes <= 18 * MIB and tier.pools.budget == 24 * MIB


@pytest.mark.parametrize("spill_cache", [True, False])
def test_weights_that_wait_in_a_file_are_in_the_page_cache_only_if_it_may_be_used(monkeypatch, spill_cache):
    dropped, uncache = [], SpillFile.uncache
    monkeypatch.setattr(SpillFile, "uncache", lambda *args: (uncache(*args), dropped.append(args[2])))
    with closing(Controller(MemoryOptions(device="cuda", host_budget=0, spill_cache=spill_cache))) as controller:
        weight = controller.build(lambda: nn.ParameterList([torch.ones(MIB)]))[0]
    assert set(dropped) == (set() if spill_cache else {4 * MIB}) and weight.eq(1).all()


@pytest.mark.slow
def test_save_pretrained_keeps_no_copy_of_the_model_in_ram(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=8, n_embd=512, n_head=8, vocab_size=512, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).cuda()
    with fit(model, host_budget=16 * MIB):
        before = reset_peak()
        model.save_pretrained(tmp_path)
        assert process.peak_resident_bytes() - before < 64 * MIB  # The weights take 99 MiB.
    saved = type(model).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, model.cpu().state_dict(), rtol=0, atol=0)


def test_torch_save_keeps_no_tensor_in_ram_that_host_budget_has_no_room_for(tmp_path):
    model = nn.Embedding(32 * 1024, 1024).cuda()
    with fit(model, budget="50%", host_budget=16 * MIB):
        torch.save(model.weight[:1].clone(), tmp_path / "first")  # It imports and loads code.
        before = reset_peak()
        torch.save(model.state_dict(), tmp_path / "weights")
        assert process.peak_resident_bytes() - before < 64 * MIB  # The weight takes 128 MiB.
    assert torch.equal(torch.load(tmp_path / "weights")["weight"], model.weight)


def test_torch_save_needs_no_disk_for_a_spill_file(monkeypatch, tmp_path):
    model = nn.Embedding(4096, 1024).cuda()
    with fit(model, budget="50%", host_budget=32 * MIB):
        monkeypatch.setattr(DiskTier, "take", mock.Mock(side_effect=ConfigError("There is no local disk.")))
        torch.save(model.state_dict(), tmp_path / "weights")
    assert DiskTier.take.called and torch.equal(torch.load(tmp_path / "weights")["weight"], model.weight)


@pytest.mark.long
def test_lightning_does_not_make_its_checkpoint_in_ram(monkeypatch, tmp_path):
    writers, model = pytest.importorskip("lightning.fabric.plugins.io.torch_io"), nn.Linear(4, 4).cuda()
    monkeypatch.setattr(writers, "_atomic_save", lambda *args: pytest.fail("This saves to a buffer first."))
    with fit(model):
        writers.TorchCheckpointIO().save_checkpoint(model.state_dict(), tmp_path / "last.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "last.ckpt"), model.state_dict(), rtol=0, atol=0)


def test_a_model_that_fits_neither_the_gpu_nor_the_ram_ends_in_a_file(monkeypatch):
    def build():
        return nn.ParameterList(torch.full([MIB], float(number), device="cuda") for number in range(16))

    with fit(build, torch.optim.AdamW, "10%", device="cuda", host_budget=MIB) as fitted:
        monkeypatch.setattr(Cuda, "free_bytes", lambda device: 0)
        monkeypatch.setattr(leaving, "available_ram", lambda: 0)
    spill_files = [range(start, end) for start, end, _, path in process.mappings() if path.endswith("(deleted)")]
    for number, weight in enumerate(fitted.model):
        assert weight.is_cpu and any(weight.data_ptr() in file for file in spill_files) and weight.eq(number).all()
