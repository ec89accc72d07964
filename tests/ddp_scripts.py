"""Scripts with a model in DistributedDataParallel, for each of two ranks to run."""

import contextlib
import copy
import functools
import os

import pytest
import torch
from late_device import LateDevice
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from tightfit.engine import BudgetTooSmall, Unsupported, fit
from tightfit.engine.control import controller

CASES = {
    "buckets": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "unused parameters": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
    "no_sync": {"passes": 3, "gradient_as_bucket_view": True},
    "communication hook": {"hook": fp16_compress_hook},
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU()) for _ in range(6))
        self.register_buffer("seen", torch.zeros(64, 64))

    def forward(self, x, skips):
        self.seen += x[:64]
        for block in self.blocks[skips:]:
            x = block(x)
        return x @ self.seen.clone()


def train(block, passes=1, hook=None, **options):
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    with block() as fitted:
        model = DistributedDataParallel(Net(), bucket_cap_mb=0.03, **options)
        if hook:
            model.register_comm_hook(None, hook)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            for left in reversed(range(passes)):
                with model.no_sync() if left else contextlib.nullcontext():
                    skips = (step + rank) % 2 if options.get("find_unused_parameters") else 0
                    model(torch.randn(256, 64), skips).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(model.state_dict()), fitted and fitted.describe()


def join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)


def compare(case):
    controller.select_device = lambda name: LateDevice()  # An absent tensor has no memory.
    expected, _ = train(contextlib.nullcontext, **CASES[case])
    found, description = train(functools.partial(fit, budget="40%"), **CASES[case])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return description


def refuse():
    with pytest.raises(BudgetTooSmall, match="Rerun with budget"):
        train(functools.partial(fit, budget="2MiB"))
    model = DistributedDataParallel(Net())
    with pytest.raises(Unsupported, match="with no optimizer"), fit(model, torch.optim.SGD(model.parameters())):
        pass
