"""Sharding with its tensors on a GPU. NCCL takes one process for each GPU, so two that share one talk over gloo."""

import pytest
import torch
import torch.distributed as dist
from sharded_jobs import Awkward, deep, run_together, share_one_gpu
from toy_jobs import ADAMW, assert_close, result_of, toy, weights

from tightfit.engine.distributed.reducing.exchange import Transfer
from tightfit.engine.distributed.reducing.schedule import Schedule, Span
from tightfit.engine.distributed.sharding.share import copies_of, start_exchange
from tightfit.engine.spec.options import MemoryOptions, Strategy

pytestmark = pytest.mark.gpu
NONE, OFFLOAD = (MemoryOptions(Strategy(name), device="cuda") for name in ("none", "offload"))


def test_two_processes_on_one_gpu_train_as_they_do_unsharded(tmp_path):
    halfway = tmp_path / "deep-offload/checkpoints/step-00000003"
    models = {"deep": {"model": deep, "optimizer": ADAMW}, "awkward": {"model": Awkward, "clip_norm": 0.5}}
    ways = {
        "whole": {"memory": NONE},
        "whole-offload": {"memory": OFFLOAD},
        "none": {"memory": NONE, "shard": True},
        "offload": {"memory": OFFLOAD, "shard": True, "save_every": 3},
    }
    keys = {f"{model}-{way}": models[model] | ways[way] for model in models for way in ways}
    keys["deep-resumed"] = keys["deep-none"] | {"resume": halfway}
    run_together([toy(tmp_path / name, nproc=2, steps=6, **keys[name]) for name in keys], 2, share_one_gpu)
    for name in keys:
        assert result_of(tmp_path / name)["status"] == "ok", result_of(tmp_path / name)["error"]
        assert_close(weights(tmp_path / name), weights(tmp_path / f"{name.partition('-')[0]}-whole"))


@pytest.mark.real_gpu("NCCL")
def test_nccl_takes_a_bucket_of_mixed_types_both_ways():
    sent = [torch.randn(100, device="cuda", dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    (bucket,) = Schedule([[0, 1]], [[Span(0, 0, 100)]] * 2, [2, 4], owners=1, lane=1024).buckets
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        transfer = Transfer(bucket, torch.zeros(2048, dtype=torch.uint8, device="cuda"))
        places = list(zip(bucket.pieces[0] + bucket.pieces[1], sent, strict=True))
        for piece, values in places:
            transfer.in_lane(piece, values.dtype).copy_(values)
        start_exchange(transfer, 0, to_owners=True)
        transfer.work.wait()
        for piece, values in places:
            copies_of(transfer, piece, values.dtype).mul_(2)
        start_exchange(transfer, 0, to_owners=False)
        transfer.work.wait()
        assert all(torch.equal(transfer.in_lane(piece, values.dtype), 2 * values) for piece, values in places)
    finally:
        dist.destroy_process_group()
