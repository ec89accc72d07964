"""Every strategy, on every hard model, reaches a plain loop's weights and buffers in less memory."""

import functools

import hard_models
import pytest
import torch
from harness import adamw, assert_identical, hard_case, train_fitted, train_plain
from late_device import WAITS, LateDevice

# A strategy's budget, its options, and the most that its tensors may take as a share of ordinary training's.
STRATEGIES = {
    "offload": ("auto", {"slices": 3}, 0.7),
    "checkpoint": ("auto", {}, 0.7),
    "region": ("95%", {}, 0.95),
    "dtr": ("80%", {}, 0.8),
    "auto": ("60%", {}, 0.6),
}


def small_case(name):
    return hard_case(name, steps=2, batch_size=4 if name == "tree" else 8)


@functools.lru_cache(1)
def baselines(name, device):
    return train_plain(*small_case(name), device=device), train_fitted(*small_case(name), "none", device=device)


@pytest.mark.parametrize("name", hard_models.CASES)
def test_each_strategy_is_exact_in_less_memory(name):
    plain, none = baselines(name, "cpu")
    assert_identical(none, plain)
    for strategy, (budget, options, share) in STRATEGIES.items():
        run = train_fitted(*small_case(name), strategy, budget, **options)
        assert_identical(run, plain)
        assert run.tensor_peak <= share * none.tensor_peak, strategy


@pytest.mark.parametrize("name", hard_models.CASES)
def test_it_is_exact_when_copies_complete_late(name):
    plain = train_plain(*small_case(name))
    for strategy, (budget, options, _) in STRATEGIES.items():
        device = LateDevice()
        assert_identical(train_fitted(*small_case(name), strategy, budget, backend=device, **options), plain)
        assert device.streams.copies > 10 or strategy not in ("offload", "auto")


@pytest.mark.parametrize("wait", WAITS, ids="_for_".join)
def test_the_late_device_notices_any_missing_wait(wait):
    case = hard_case("structured_io", steps=2, batch_size=2)
    run = train_fitted(*case, "offload", slices=3, backend=LateDevice(ignored_wait=wait))
    with pytest.raises(AssertionError):
        assert_identical(run, train_plain(*case))


@pytest.mark.parametrize("host_budget", [None, 2**21])
def test_the_host_can_take_the_step(host_budget):
    case, device = hard_case("tied_lm", steps=2, batch_size=2), LateDevice()
    run = train_fitted(*case, "offload", optimizer=adamw, backend=device, host_budget=host_budget, step_on_host=True)
    assert_identical(run, train_plain(*case, optimizer=adamw))
    assert device.streams.host_waits > 0 or host_budget  # State on the disk has no copy to wait for.


def test_the_late_device_notices_a_host_that_does_not_wait():
    case, device = hard_case("structured_io", steps=2, batch_size=2), LateDevice(("host", "download"))
    run = train_fitted(*case, "offload", backend=device, step_on_host=True)
    with pytest.raises(AssertionError):
        assert_identical(run, train_plain(*case))


def test_past_the_host_budget_the_disk_takes_over():
    case, device = hard_case("tied_lm", steps=2, batch_size=2), LateDevice()
    run = train_fitted(*case, "offload", optimizer=adamw, slices=3, backend=device, host_budget=2**21)
    assert_identical(run, train_plain(*case, optimizer=adamw))
    assert device.streams.copies > 0
    assert run.controller.runtime.storages.tier._overflow._mapped_bytes > 0


@pytest.mark.parametrize(
    "how", [{"passes": 2}, {"clip": 0.01}, {"autocast": torch.bfloat16}], ids=lambda how: next(iter(how))
)
def test_each_strategy_is_exact_with(how):
    case = hard_case("tied_lm", steps=4, batch_size=4)
    plain = train_plain(*case, optimizer=adamw, **how)
    for strategy, budget in [("offload", "auto"), ("region", "85%"), ("dtr", "75%"), ("auto", "35%")]:
        assert_identical(train_fitted(*case, strategy, budget, optimizer=adamw, **how), plain)


def test_bypassing_the_page_cache_changes_nothing():
    case = hard_case("lora", steps=2, batch_size=2)
    assert_identical(train_fitted(*case, "offload", spill_cache=False), train_plain(*case))


@pytest.mark.gpu
@pytest.mark.parametrize("name", hard_models.CASES)
def test_each_strategy_agrees_on_a_gpu(name):
    plain, none = baselines(name, "cuda")
    for strategy, (budget, options, share) in STRATEGIES.items():
        run = train_fitted(*small_case(name), strategy, budget, device="cuda", **options)
        assert run.losses == pytest.approx(plain.losses, rel=1e-4), strategy
        torch.testing.assert_close(run.state, plain.state, rtol=1e-3, atol=1e-5)
        assert run.tensor_peak <= share * none.tensor_peak, strategy
