"""AdaScale against golden values from fairscale, and everything else that needs two ranks, in one spawn.

A case's model is a chain of linear layers. ``origin`` says whether fairscale's tests publish the numbers, or they were
recorded from it.
"""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from tightfit.engine import AdaScale, AdaScaleWrapper, Unsupported

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
CASES = {case["name"]: case for case in GOLDEN["cases"]}
RANKS = 2


def assert_golden(got, want):
    got, want = (torch.as_tensor(value, dtype=torch.float64) for value in (got, want))
    torch.testing.assert_close(got, want, rtol=GOLDEN["rtol"], atol=GOLDEN["atol"])


def linear(layer):
    module = nn.Linear(layer["in"], layer["out"], bias=layer["has_bias"])
    for name in ("weight", "bias"):
        if layer[name] is not None:
            getattr(module, name).data.copy_(torch.tensor(layer[name]))
    return module


def around_sgd(parameters, case):
    return AdaScale(SGD(parameters, **case["sgd"]), **case["adascale"])


def around_zero(parameters, case):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return AdaScale(ZeroRedundancyOptimizer(list(parameters), SGD, **case["sgd"]), **case["adascale"])


def wrapper_of_zero(parameters, case):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    options = case["adascale"] | case["sgd"]
    return AdaScaleWrapper(list(parameters), optim_cls=ZeroRedundancyOptimizer, optimizer_class=SGD, **options)


def run_passes(model, inputs, divisor, sync=True):
    for index, x in enumerate(inputs):
        quiet = isinstance(model, DDP) and not (sync and index == len(inputs) - 1)
        with model.no_sync() if quiet else contextlib.nullcontext():
            (model(torch.as_tensor(x)).sum() / divisor).backward()


def check_before_step(expect, optimizer, model):
    if "gain" in expect:
        assert_golden(optimizer.gain(), expect["gain"])
    for group, gain in enumerate(expect.get("group_gains", [])):
        assert_golden(optimizer.gain(group), gain)
    if "grads" in expect:
        for parameter, gradient in zip(model.parameters(), expect["grads"], strict=True):
            assert_golden(parameter.grad, gradient)


def run_case(case, rank=0, build=around_sgd, ddp_first=True):
    model = nn.Sequential(*map(linear, case["layers"][: case["initial_layers"]]))
    wrap = DDP if case["world_size"] > 1 else lambda module: module
    trained = wrap(model) if ddp_first else None
    shards = case.get("shards", [])
    optimizer = build([model[index].weight for index in shards[rank]] if shards else model.parameters(), case)
    trained = trained if ddp_first else wrap(model)
    for step in case["steps"]:
        for action, argument in step["before"]:
            if action == "add_layer":
                model.append(linear(case["layers"][argument]))
                optimizer.add_param_group({"params": model[-1].parameters()})
            else:
                getattr(optimizer, action)(argument)
        run_passes(trained, step["inputs"][rank], step["loss_divisor"])
        if step["divide_grads"]:
            optimizer.scale_grad_by_num_grads_to_accum()
        check_before_step(step["expect"], optimizer, model)
        optimizer.step()
        model.zero_grad() if shards else optimizer.zero_grad()
        for owner, layers in enumerate(shards):
            for index in layers:
                dist.broadcast(model[index].weight.data, owner)
        if "mean_weight" in step["expect"]:
            assert_golden(
                sum(layer.weight.mean().item() for layer in model) / len(model), step["expect"]["mean_weight"]
            )


class Branches(nn.Module):
    """Uses ``rare`` only for inputs that start with a positive number, and ``never`` not at all."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.rare, self.never = (nn.Linear(3, 3) for _ in range(4))
        self.reentrant = reentrant

    def forward(self, x):
        hidden = self.first(x).tanh()
        if self.reentrant:
            return checkpoint(self.last, hidden, use_reentrant=True).square()
        return self.last(self.rare(hidden) if x[0] > 0 else hidden).square()


def assert_same_as_one_process(rank, windows, passes, reentrant=False):
    """Train on ``windows[step][rank][pass]`` with DDP, and on the same inputs alone."""
    models = Branches(reentrant), Branches(reentrant)
    if reentrant:
        for model in models:
            del model.rare, model.never
    groups = [[{"params": child.parameters()} for child in model.children()] for model in models]
    together = AdaScale(SGD(groups[0], lr=0.01), num_gradients_to_accumulate=passes)
    alone = AdaScale(SGD(groups[1], lr=0.01), world_size=1, num_gradients_to_accumulate=RANKS * passes)
    ddp = DDP(models[0], find_unused_parameters=not reentrant)
    for window in windows:
        run_passes(ddp, window[rank], passes, sync=len(window[rank]) == passes)
        run_passes(models[1], window.flatten(0, 1), RANKS * passes)
        for optimizer in (together, alone):
            optimizer.close_window()
            if window.isfinite().all():
                optimizer.step()
            optimizer.zero_grad()
        gains = [None] * RANKS
        dist.all_gather_object(gains, together.gain())
        assert gains[0] == gains[1]
        for group in (None, *range(len(groups[0]))):
            assert together.gain(group) == pytest.approx(alone.gain(group), rel=1e-5)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert together.gain(0) > 1.1
    return together


def inputs(*shape):
    return torch.randn(*shape, 3, generator=torch.Generator().manual_seed(1))


def parameters_unused_on_one_rank_count_as_zero(rank):
    windows = inputs(3, RANKS, 2)
    windows[:, 0, :, 0], windows[:, 1, :, 0] = 1, -1
    assert assert_same_as_one_process(rank, windows, 2).gain(3) == 1


def a_nan_on_one_rank_is_dropped_on_all(rank):
    windows = inputs(3, RANKS, 2)
    windows[1, 1, 0, 1] = torch.nan
    assert assert_same_as_one_process(rank, windows, 2).dropped_windows == 1


def a_short_window_is_reduced_and_rescaled(rank):
    short = inputs(RANKS, 2)
    short[0, :, 0], short[1, :, 0] = 1, -1
    assert_same_as_one_process(rank, [inputs(RANKS, 3), short, inputs(RANKS, 1), inputs(RANKS, 3)], 3)


def reentrant_checkpointing_ends_after_the_reduction(rank):
    assert_same_as_one_process(rank, inputs(2, RANKS, 2), 2, reentrant=True)


def the_sharder_around_adascale_warns(rank):
    with pytest.warns(UserWarning, match="around any sharded optimizer"):
        run_case(CASES["ddp_four_layers_estimator_per_shard"], rank)


def fsdp_is_refused(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    flat = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    for shard in (
        partial(fully_shard, mesh=init_device_mesh("cpu", (RANKS,))),
        flat,
        partial(flat, use_orig_params=True),
    ):
        with pytest.raises(Unsupported, match="FSDP"):
            AdaScale(SGD(shard(nn.Linear(4, 4)).parameters(), lr=0.1))


TWO_RANK_CHECKS = {name: partial(run_case, case) for name, case in CASES.items() if case["world_size"] == RANKS} | {
    "ddp_after_the_optimizer": partial(run_case, CASES["ddp_four_layers"], ddp_first=False),
    "around_zero": partial(run_case, CASES["ddp_four_layers"], build=around_zero),
    "wrapper_of_zero": partial(run_case, CASES["ddp_four_layers"], build=wrapper_of_zero),
    **{
        check.__name__: check
        for check in (
            parameters_unused_on_one_rank_count_as_zero,
            a_nan_on_one_rank_is_dropped_on_all,
            a_short_window_is_reduced_and_rescaled,
            reentrant_checkpointing_ends_after_the_reduction,
            the_sharder_around_adascale_warns,
            fsdp_is_refused,
        )
    },
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=RANKS, rank=rank)
    outcomes = {}
    for name, check in TWO_RANK_CHECKS.items():
        try:
            check(rank)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down around them


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in range(RANKS)]
    try:
        assert [process.wait(timeout=600) for process in ranks] == [0] * RANKS
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["world_size"] == 1])
def test_in_one_process(name):
    run_case(CASES[name])


@pytest.mark.parametrize("name", TWO_RANK_CHECKS)
def test_on_two_ranks(outcomes, name):
    for outcome in outcomes:
        assert outcome[name] == "passed", outcome[name]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
