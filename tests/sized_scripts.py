"""Scripts whose tensors are large enough for a budget in bytes to matter, and how to hold them to one."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from tightfit.engine import BudgetTooSmall, fit
from tightfit.engine.memory import process
from tightfit.engine.spec.budget import MIB


def warm_up():
    torch.set_num_threads(1)
    process.import_torch_lean()


def floor():
    process.trim_heap()
    process.shed_library_pages()
    return process.resident_bytes()


def within(script, budget=None, room=None):
    """Run the script under a budget, or with room above the floor. Returns the minimum, if it is refused.

    Either way the process must keep to the budget. A process's peak never falls, so each run has a fork of its own.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        budget, peak, minimum = fork.submit(_measured, script, budget, room).result()
    assert peak <= budget, f"the peak was {peak / MIB:.0f} MiB, under a budget of {budget / MIB:.0f}"
    return minimum


def _measured(script, budget, room):
    floor_bytes, minimum = floor(), None
    budget = budget or floor_bytes + room
    try:
        script(budget)
    except BudgetTooSmall as refusal:
        minimum = refusal.minimum_bytes
    return budget, process.peak_resident_bytes(), minimum


def keeps_to(script, room):
    assert within(script, room=room) is None


def refused_and_then_enough(script, room):
    minimum = within(script, room=room)
    assert minimum is not None
    assert within(script, budget=minimum) is None


def ignoring_its_budget(budget):
    torch.ones(64 * MIB, dtype=torch.uint8)


def deep(width, depth):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def saving_and_loading(budget):
    """Weights of 128 MiB, with twice that in state."""
    with tempfile.TemporaryDirectory() as name, fit(lambda: deep(1024, 32), budget=budget) as fitted:
        model, folder = fitted.model, Path(name)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(torch.randn(2, 1024)).sum().backward()
        optimizer.step()
        safetensors.torch.save_file(model.state_dict(), folder / "weights")
        torch.save(optimizer.state_dict(), folder / "optimizer")
        model.load_state_dict(safetensors.torch.load_file(folder / "weights"))
        optimizer.load_state_dict(torch.load(folder / "optimizer"))


def wide_activations(budget):
    """The loss needs more than any of the model's operators, and its gradient more again. It cannot be tiled."""
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 4096))
    optimizer = torch.optim.AdamW(model.parameters())
    with fit(model, budget=budget):
        for _ in range(3):
            model(torch.randn(6144, 2)).log_softmax(0).mean().backward()
            optimizer.step()


def large_update(budget, is_fitted):
    """Rprop's step takes seven times its weight."""
    model, x = nn.Linear(4096, 3072), torch.randn(2, 4096)
    optimizer, before = torch.optim.Rprop(model.parameters()), model.bias.clone()
    try:
        with fit(model, optimizer if is_fitted else None, budget) as fitted:
            if is_fitted:
                fitted.step(lambda: model(x).sum())
            else:
                model(x).sum().backward()
                optimizer.step()
    except BudgetTooSmall:
        assert torch.equal(model.bias, before) and not optimizer.state
        raise


def large_update_by_script(budget):
    large_update(budget, is_fitted=False)


def large_update_by_fitted(budget):
    large_update(budget, is_fitted=True)


def long_validation(budget):
    model = nn.Sequential(nn.Linear(2, 1024), nn.Tanh(), nn.Linear(1024, 2048), nn.Tanh())
    with fit(model, torch.optim.SGD(model.parameters()), budget) as fitted:
        for _ in range(4):
            fitted.step(lambda: model(torch.randn(2, 2)).sum())
        with torch.no_grad():
            assert model[:2](torch.ones(65536, 2))[-1].any()
