"""Dropout masks that are kept as bits."""

import pytest
import torch
from harness import assert_identical, train_fitted, train_plain
from torch import nn

from tightfit.engine.planning.operator_log import read_log
from tightfit.engine.residency.trace import Trace
from tightfit.engine.runtime import packed_masks
from tightfit.engine.runtime.operators import describe


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("count", [40_001, 2**21 + 3])
def test_a_mask_comes_back_from_its_bits(dtype, count):
    mask = torch.empty(count, dtype=dtype).bernoulli_(0.7)
    bits, again = packed_masks.pack(mask), torch.full_like(mask, 5)
    unpacking = packed_masks.Unpacking(describe(torch.ops.aten.bernoulli_.float), dtype)
    unpacking.run([bits.untyped_storage(), again.untyped_storage()])
    assert torch.equal(again, mask) and bits.nbytes == -(-count // 8)
    assert mask.untyped_storage().resizable() and bits.untyped_storage().resizable()


def build():
    layers = [nn.Sequential(nn.Linear(63, 63), nn.Dropout(0.3), nn.Dropout(0.1, inplace=True)) for _ in range(8)]
    return nn.Sequential(*layers, nn.Linear(63, 4))


def batches():
    return [(torch.linspace(-1, step, rows * 63).view(rows, 63), torch.arange(rows) % 4) for step, rows in SIZES]


SIZES = list(enumerate([1001, 1001, 1001, 777, 5]))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_dtr_replays_masks_from_bits_exactly_and_within_its_share(monkeypatch, autocast):
    replays, run = [], packed_masks.Unpacking.run
    monkeypatch.setattr(Trace, "packings", (True,))
    monkeypatch.setattr(packed_masks.Unpacking, "run", lambda self, storages: replays.append(1) or run(self, storages))
    # The limit on replays is by the clock, which other processes disturb.
    fitted = train_fitted(build, batches(), "dtr", "50%", autocast=autocast, max_recompute=100)
    assert_identical(fitted, train_plain(build, batches(), autocast=autocast))
    assert replays and fitted.tensor_peak <= train_fitted(build, batches(), "none", autocast=autocast).tensor_peak / 2
    assert not [value for value in fitted.controller.runtime.storages.values() if value.payload.strong is not None]


def test_a_log_keeps_what_a_mask_costs_to_replay(tmp_path):
    controller = train_fitted(build, batches()[:2], "dtr", "60%", save_log=True).controller
    controller.report.write_plan(tmp_path)
    masks = [operator for operator in read_log(tmp_path / "operators.jsonl").operators if operator.packing]
    assert [(operator.needs, operator.packing.nbytes) for operator in masks] == [((), 7883)] * 16
