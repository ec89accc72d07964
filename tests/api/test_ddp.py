"""A model in DistributedDataParallel trains inside a block as it does outside. Two ranks run all cases in turn."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import ddp_scripts
import pytest
import torch

from tightfit.engine.control import controller


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    store, spawn = tmp_path_factory.mktemp("ddp") / "store", multiprocessing.get_context("spawn")
    ranks = [ProcessPoolExecutor(1, spawn, ddp_scripts.join, (store, rank)) for rank in range(2)]
    with ranks[0], ranks[1]:
        yield lambda *call: [job.result(300) for job in [rank.submit(*call) for rank in ranks]]


@pytest.mark.parametrize("case", ["buckets", "bucket views"])
def test_a_lone_rank_keeps_its_result(case, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(controller, "select_device", controller.select_device)  # to have it put back
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert ddp_scripts.compare(case).endswith("3 of 5 steps followed a plan")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.long
@pytest.mark.parametrize("case", ddp_scripts.CASES)
def test_ddp_keeps_its_result(on_both, case):
    assert all("predicted peak" in description for description in on_both(ddp_scripts.compare, case))


@pytest.mark.long
def test_both_ranks_are_refused_and_neither_is_left_waiting(on_both):
    on_both(ddp_scripts.refuse)
