"""What a job does about the size and the speed of its slow tiers, on the CPU."""

import ctypes
import itertools
import re
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from harness import adamw, assert_identical, train_fitted, train_plain
from torch import nn

from tightfit.engine.control import report
from tightfit.engine.control.controller import Controller
from tightfit.engine.memory import cpu, process, spill_file
from tightfit.engine.profiling import hardware
from tightfit.engine.spec.budget import MIB, parse_budget, parse_size
from tightfit.engine.spec.errors import BudgetTooSmall
from tightfit.engine.spec.options import Hardware, MemoryOptions

BATCHES = [(torch.randn(16, 512), torch.arange(16)) for _ in range(3)]


def build():
    return nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(8)))


@pytest.fixture
def small_disk(monkeypatch):
    """A disk with so many bytes for spill files, once the machine's speeds have been measured."""
    Controller(MemoryOptions()).close()

    def limit(nbytes):
        taken = []

        def reserve(file, offset, length):
            if not isinstance(file, spill_file.Void):
                if sum(taken) + length > nbytes:
                    raise OSError(28, "No space left on device")
                taken.append(length)

        monkeypatch.setattr(spill_file.SpillFile, "_reserve", reserve)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=nbytes - sum(taken)))

    return limit


def needed(refusal):
    return parse_size(re.search(r"needs (\S+) there", str(refusal.value))[1], "the disk")


@pytest.mark.parametrize("is_short", [True, False])
def test_a_machine_that_is_short_of_ram_bypasses_the_page_cache_by_itself(monkeypatch, is_short):
    def open_tier(device, options):
        with monkeypatch.context() as patch:
            # What earlier tests have left in the process would be free for the page cache once it is given back.
            patch.setattr(cpu, "available_ram", lambda: -process.resident_bytes() if is_short else 2**40)
            return own(device, options)

    own = cpu.Cpu.open_tier
    monkeypatch.setattr(cpu.Cpu, "open_tier", open_tier)
    run = train_fitted(build, BATCHES, "auto", "30%", adamw)
    assert_identical(run, train_plain(build, BATCHES, adamw))
    tier = run.controller.runtime.storages.tier
    assert (tier.disk.read_bytes > 0, tier.ram.read_bytes > 0) == (is_short, not is_short)


def test_host_budget_bounds_the_page_cache(monkeypatch):
    monkeypatch.setattr(hardware, "_speed_of", lambda folder: 2e9)
    run = train_fitted(build, BATCHES, "auto", "30%", adamw, host_budget=4 * MIB)
    assert_identical(run, train_plain(build, BATCHES, adamw))
    tier = run.controller.runtime.storages.tier
    assert 0 < tier.ram.peak_bytes <= 4 * MIB < tier.disk.peak_bytes
    assert run.controller.limits.decision.outcome.host_bytes <= 4 * MIB


@pytest.mark.parametrize("spill_cache", [True, False])
def test_the_disk_is_timed_only_if_a_plan_may_need_it(monkeypatch, spill_cache):
    monkeypatch.setattr(hardware, "_speed_of", lambda folder: 2e9)
    costs = train_fitted(
        build, BATCHES[:1], "auto", "50%", spill_cache=spill_cache
    ).controller.limits.decision.problem.costs
    assert (costs.disk == 2e9, costs.host_bytes == 0) == (not spill_cache, not spill_cache)


def test_the_disk_s_speed_is_measured_past_the_cache_by_the_first_jobs_only(monkeypatch):
    files, write = set(), spill_file.SpillFile.write
    monkeypatch.setattr(spill_file.SpillFile, "write", lambda file, *args: (files.add(file), write(file, *args)))
    monkeypatch.setattr(hardware, "_DISK_PROBES", 1)
    for _ in range(8):
        hardware._speed_of.cache_clear()
        assert hardware.disk_speed(MemoryOptions(hardware=Hardware(disk_gbps=3))) == 3e9
        monkeypatch.setattr(hardware, "_FORMAT", "of this test")
        assert hardware.disk_speed(MemoryOptions()) > 0
    hardware._speed_of.cache_clear()
    assert [file.is_cached for file in files] == [False] * hardware._JOBS


def test_a_disk_that_was_busy_whenever_it_was_timed_is_timed_again_the_next_day(monkeypatch):
    def speed(day, real):
        monkeypatch.setattr(hardware, "time", SimpleNamespace(time=lambda: day * 86400))
        monkeypatch.setattr(hardware, "_measure_disk", lambda folder: real)
        hardware._speed_of.cache_clear()
        found = hardware.disk_speed(MemoryOptions())
        hardware._speed_of.cache_clear()
        return found

    monkeypatch.setattr(hardware, "_FORMAT", "of a busy disk")
    assert [speed(0, 1e8) for _ in range(hardware._JOBS)][-1] == speed(0.5, 2e9) == 1e8
    assert speed(2, 2e9) == speed(4, 1e8) == 2e9


@pytest.mark.parametrize("spill_cache", [True, False])
def test_an_address_that_was_taken_of_an_absent_weight_stays_its_address(spill_cache):
    with closing(Controller(MemoryOptions(spill_cache=spill_cache))) as controller:
        weight, storages = (
            controller.build(lambda: nn.ParameterList([torch.ones(4096)]))[0],
            controller.runtime.storages,
        )
        with controller.runtime.interceptor.paused():
            storages.ledger.spill(value := storages.value_of(weight))
        with controller.managed(), torch.no_grad():
            address = weight.data_ptr()
            torch.ones(1)  # An operator shows that the address outlives its launch.
            with controller.runtime.interceptor.paused():
                storages.assign(value, to_disk=spill_cache)
            weight.add_(1)
            ctypes.c_float.from_address(address).value += 1
            assert weight[:2].tolist() == [3, 2]


def test_a_script_that_has_written_much_is_told_once_what_that_is_in_a_day(monkeypatch, caplog):
    monkeypatch.setattr(report, "_WORTH_A_WARNING", MIB)
    monkeypatch.setattr(report, "perf_counter", itertools.count(step=86400 / 1024).__next__)
    train_fitted(build, BATCHES * 2, "offload", optimizer=adamw)
    [(step, day)] = re.findall(r"A step writes (\S+)MiB .* up to (\S+)GiB a day", caplog.text)
    assert float(step) == float(day) > 16


def test_the_wear_is_that_of_all_the_processes_that_share_the_disk():
    with closing(Controller(MemoryOptions(local_processes=4))) as controller:
        for _ in range(3):
            controller.runtime.storages.tier.disk.written_bytes += 512 * MIB
            controller.report.note_step()
        assert re.match(r"A step writes 2(\.0+)?GiB", controller.report.disk_notice())


@pytest.mark.parametrize("spill_cache", [True, False])
def test_too_little_disk_for_the_plan_is_refused_with_a_size_that_works(small_disk, spill_cache):
    small_disk(10 * MIB)
    with pytest.raises(BudgetTooSmall, match=r"spill_dir=.* is too small: the plan needs") as refusal:
        train_fitted(build, BATCHES, "auto", "30%", adamw, spill_cache=spill_cache)
    small_disk(needed(refusal))
    assert len(train_fitted(build, BATCHES, "auto", "30%", adamw, spill_cache=spill_cache).losses) == 3


def test_too_little_disk_for_the_model_is_refused_with_a_size_that_works(small_disk):
    def load():
        with closing(Controller(MemoryOptions(budget=parse_budget("10%")))) as controller:
            with controller.limits.tiers.sizing_the_model():
                model = controller.build(lambda: nn.ParameterList(torch.ones(MIB) for _ in range(64)))
            with controller.managed():
                return [weight[-1].item() for weight in model]

    small_disk(16 * MIB)
    with pytest.raises(BudgetTooSmall, match="is too small: building the model needs") as refusal:
        load()
    small_disk(needed(refusal))
    assert load() == [1] * 64
