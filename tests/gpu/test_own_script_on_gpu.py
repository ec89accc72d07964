"""`with fit(model, budget=...)` on a GPU, around scripts that move their model there themselves."""

import contextlib

import pytest
import standin
import torch
from torch import nn

from tightfit.engine import BudgetTooSmall, fit
from tightfit.engine.memory.select import select_device
from tightfit.engine.spec.budget import MIB

pytestmark = pytest.mark.gpu
# The stand-in computes on the CPU, so its models are smaller.
WIDTH, LAYERS, ROOM = (1024, 24, 220 * MIB) if standin.is_active() else (4096, 24, 1400 * MIB)


@pytest.fixture
def budget():
    """Room for part of what ``large`` takes in training, and for the kernels that load."""
    torch.ones(8, 8, device="cuda").matmul(torch.ones(8, 8, device="cuda"))
    torch.cuda.empty_cache()
    with contextlib.closing(select_device("cuda")) as device:
        return device.used_bytes() + ROOM


def large():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS)))


def train(model, options):
    model.to("cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4, **options), torch.amp.GradScaler()
    for step in range(5):
        x = torch.full((16, WIDTH), 1.0 + step, device="cuda")
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_model_larger_than_the_budget_is_moved_and_trained(budget, options):
    model = large()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with fit(model, budget=budget) as fitted:
        got = train(model, options)
        assert torch.cuda.max_memory_reserved() - before <= ROOM
        assert "predicted peak" in fitted.describe()
    torch.testing.assert_close(got, train(large(), options))


def test_a_model_that_the_gpu_cannot_hold_ends_on_the_host(budget, monkeypatch):
    model = large()
    with fit(model, budget=budget):
        got = train(model, {"fused": True})
        monkeypatch.setattr("tightfit.engine.memory.cuda.Cuda.free_bytes", lambda self: 0)
    torch.testing.assert_close(model.state_dict(), got, rtol=0, atol=0)


def test_a_refusal_names_a_budget_that_works(budget, dry):
    def script(budget):
        model = nn.Sequential(nn.Linear(8, 4096), nn.Tanh())
        optimizer = torch.optim.AdamW(model.parameters())
        with fit(model, budget=budget, device="cuda"):
            for _ in range(3):
                model(torch.ones(65536, 8, device="cuda")).square().mean().backward()
                optimizer.step()

    with pytest.raises(BudgetTooSmall) as refusal:
        script(budget)
    script(refusal.value.minimum_bytes)


def test_a_tied_model_is_saved_within_the_budget(budget, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=8, n_embd=max(WIDTH // 2, 1024), n_head=8, vocab_size=512, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with fit(model, budget=budget):
        model.to("cuda").save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), expected, rtol=0, atol=0)
