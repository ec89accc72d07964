import random
from functools import partial

import pytest
import torch
from torch import nn

from tightfit.engine.distributed.reducing.schedule import ALIGNMENT, Schedule, merge_orders
from tightfit.engine.distributed.sharding.independence import require_independence
from tightfit.engine.distributed.sharding.partition import Weight, partition
from tightfit.engine.distributed.sharding.shards import Shards
from tightfit.engine.spec.errors import Unsupported


@pytest.mark.parametrize("processes", [2, 3, 8])
def test_every_element_is_in_one_lane_of_one_bucket(processes):
    draw, lane = random.Random(processes), 4096 * ALIGNMENT
    sizes = [0, 1, *(int(10 ** draw.uniform(0, 6)) for _ in range(60))]
    weights = [Weight(size, draw.choice([2, 4, 8]), index, index % 5 > 0) for index, size in enumerate(sizes)]
    itemsizes = [weight.itemsize for weight in weights]
    schedule = Schedule([range(len(weights))], partition(weights, processes), itemsizes, processes, lane)
    spans = [[] for _ in weights]
    for place, bucket in enumerate(schedule.buckets):
        ends = [0] * processes
        for weight, (owner, start, stop), offset in (piece for pieces in bucket.pieces.values() for piece in pieces):
            assert offset >= ends[owner] and offset % ALIGNMENT == 0 and place in schedule.places[weight]
            ends[owner] = offset + (stop - start) * itemsizes[weight]
            spans[weight].append((start, stop))
        assert all(end <= length <= lane for end, length in zip(ends, bucket.lanes, strict=True))
    for size, ranges in zip(sizes, map(sorted, spans), strict=True):
        assert [0, *(stop for _, stop in ranges)] == [*(start for start, _ in ranges), size]


def test_one_large_weight_is_shared_evenly_unless_the_optimizer_needs_it_whole():
    def shares(kind):
        return Shards(kind([nn.Parameter(torch.zeros(rows, 512)) for rows in (1024, 8, 8, 8)]), 4, 0).share_bytes

    assert max(shares(torch.optim.AdamW)) < 1.04 * min(shares(torch.optim.AdamW))
    assert sorted(shares(torch.optim.Muon)) == [8 * 512 * 4] * 3 + [1024 * 512 * 4]


def test_weights_have_one_owner_only_if_they_overlap():
    memory = torch.zeros(300_000)
    weights = [nn.Parameter(memory[start:stop]) for start, stop in [(0, 100_000), (100_000, 200_001), (200_000, None)]]
    apart, first, second = Shards(torch.optim.SGD(weights), 2, 0).spans
    assert len(apart) == 2 and len(first) == len(second) == 1 and first[0].owner == second[0].owner


def test_orders_merge_around_the_weights_that_they_share():
    assert merge_orders([[9, 5, 1], [8, 9, 6, 7, 1], [9, 5, 1, 0]]) == [8, 9, 6, 7, 5, 1, 0]


class Adaptive(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"squares": 1e-8})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["squares"] += sum(weight.grad.square().sum().item() for weight in group["params"])
            for weight in group["params"]:
                weight.sub_(weight.grad, alpha=group["squares"] ** -0.5)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad + torch.randn_like(weight))


def clipping(weights):
    def clip(optimizer, args, kwargs):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)

    optimizer = torch.optim.SGD(weights)
    optimizer.register_step_pre_hook(clip)
    return optimizer


@pytest.mark.parametrize("make", [torch.optim.Adafactor, partial(torch.optim.Adagrad, lr_decay=0.1), Noisy])
def test_an_optimizer_that_updates_each_weight_by_itself_is_accepted_with_no_draws_lost(make):
    optimizer, before = make(list(nn.Linear(20, 20).parameters())), torch.get_rng_state()
    require_independence(optimizer, make)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("make", [Adaptive, clipping, torch.optim.LBFGS])
def test_an_optimizer_that_looks_at_all_gradients_is_refused(make):
    with pytest.raises(Unsupported, match="shard=false"):
        require_independence(make(list(nn.Linear(20, 20).parameters())), make)
