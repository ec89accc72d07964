"""Every strategy, on every hard model, reaches a plain loop's weights and buffers in less memory."""

import functools

import hard_models
import pytest
import standin
import torch
from harness import adamw, assert_identical, hard_case, train_fitted, train_plain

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
        assert run.controller.findings is not None
        assert_identical(run, plain)
        assert run.tensor_peak <= share * none.tensor_peak, strategy


@pytest.mark.parametrize("name", hard_models.CASES)
def test_it_is_exact_when_the_first_real_pass_is_traced(name):
    plain, none = baselines(name, "cpu")
    for strategy in ("offload", "auto"):
        budget, options, share = STRATEGIES[strategy]
        run = train_fitted(*small_case(name), strategy, budget, dry_run=False, **options)
        assert_identical(run, plain)
        # A share is then of steps like the first one, and this model's second tree is smaller.
        is_of_first = name == "tree" and strategy == "auto"
        assert run.tensor_peak <= (run.controller.limits.share_bytes if is_of_first else share * none.tensor_peak)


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
    # On threads of its own, backward sums a second derivative in another order, with other last bits.
    with torch.autograd.set_multithreading_enabled(False):
        plain, none = baselines(name, "cuda")
    for strategy, (budget, options, share) in STRATEGIES.items():
        run = train_fitted(*small_case(name), strategy, budget, device="cuda", **options)
        if standin.is_active():  # Its kernels repeat.
            assert_identical(run, plain)
        assert run.losses == pytest.approx(plain.losses, rel=1e-4), strategy
        torch.testing.assert_close(run.state, plain.state, rtol=1e-3, atol=1e-5)
        assert run.tensor_peak <= share * none.tensor_peak, strategy
