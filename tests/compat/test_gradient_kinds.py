import importlib.util
from pathlib import Path

import torch

from tightfit.engine.compat.gradient_kinds import UnscalesItself, is_sharded, scaler_findings, uncoalesced_parts


def test_a_grad_scaler_leaves_the_unscaling_and_the_skipping_to_the_optimizer():
    class Watching(UnscalesItself, torch.optim.SGD):
        def step(self):
            seen.append(tuple(map(float, scaler_findings(self))))

    weight, seen = torch.ones(1, requires_grad=True), []
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight * torch.inf).backward()
    scaler.step(Watching([weight]))
    assert seen == [(1, 8)], "AdaScale no longer learns the loss scale, so its gain would be skewed"


def test_the_first_fsdp_still_marks_its_parameters():
    folder = Path(importlib.util.find_spec("torch.distributed").origin).parent / "fsdp"
    source = "".join(file.read_text() for file in folder.glob("*.py"))
    for mark in ("_fsdp_flattened", "_is_flat_param"):
        weight = torch.nn.Parameter(torch.ones(1))
        assert not is_sharded(weight)
        setattr(weight, mark, True)
        assert is_sharded(weight) and mark in source, "AdaScale would accept FSDP, and find a wrong gain"


def test_a_sparse_gradient_shows_its_repeated_rows():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    indices, values = uncoalesced_parts(table.weight.grad)
    assert indices.tolist() == [[1, 1]] and values.shape == (2, 2), "its norm now needs a coalesced copy"
