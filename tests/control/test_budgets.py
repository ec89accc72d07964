"""The budget promise, as the kernel sees it, and planning without weights."""

import json
import os
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest
import torch
from torch import nn

from tightfit.engine import fit
from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.memory import process
from tightfit.engine.planning.step import StepShape
from tightfit.engine.spec.budget import MIB, Budget
from tightfit.engine.spec.options import Hardware, MemoryOptions, Strategy
from tightfit.engine.strategies import auto, region
from tightfit.engine.strategies.problem import Room

MODEL = """
import torch
from torch import nn

def model(width=1024):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(20)), nn.Linear(width, 4))

def huge():
    swell = [nn.Unflatten(1, (1, 8)), nn.Upsample(2**23), nn.AvgPool1d(2**21), nn.Flatten()]
    return nn.Sequential(nn.Linear(1024, 8), *swell)

def costly_to_plan():
    from tightfit.engine.strategies import auto, problem

    def plan(*args, real=auto.plan):
        tables = b"x" * (200 * 2**20)
        return real(*args)

    auto.plan, problem.Problem.solver_bytes = plan, 200 * 2**20
    return model()

def data():
    return torch.utils.data.TensorDataset(torch.ones(64, 1024), torch.arange(64) % 4)
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)

    def run(*keys, model="model"):
        (tmp_path / "job.yaml").write_text(f"model: {{_target_: mine.{model}}}\ndata: {{_target_: mine.data}}\n")
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        command = [
            os.path.join(os.path.dirname(sys.executable), "launch"),
            "job.yaml",
            "threads=1",
            "device=cpu",
            *keys,
        ]
        done = subprocess.run([*command, f"hydra.run.dir={folder}"], cwd=tmp_path, capture_output=True, text=True)
        return done, json.loads((folder / "result.json").read_text())

    return run


@pytest.mark.parametrize("strategy", ["auto", "region"])
def test_the_budget_named_in_a_refusal_trains_and_is_tight(launch, strategy):
    refused, result = launch(f"strategy={strategy}", "budget=1MiB", "batch_size=64")
    least = result["minimum_budget_bytes"]
    assert (refused.returncode, result["status"]) == (3, "infeasible")
    for words in (f"budget={least // MIB}MiB", "floor", "weights", "optimizer state", "activations", "largest unit"):
        assert words in refused.stdout + refused.stderr
    done, result = launch(f"strategy={strategy}", f"budget={least}B", "batch_size=64", "steps=5")
    assert done.returncode == 0, done.stderr
    assert 0.85 * least < result["peak_bytes"] <= least
    assert result["predicted_peak_bytes"] == pytest.approx(result["peak_bytes"], rel=0.1)
    # Ordinary training holds 320 MiB of weights, gradients and state.
    assert least < result["floor_bytes"] + 200 * MIB


def test_tensors_make_way_for_the_solver(launch):
    least = launch("budget=1MiB", "batch_size=64", model="costly_to_plan")[1]["minimum_budget_bytes"]
    done, result = launch(f"budget={least}B", "batch_size=64", "steps=2", model="costly_to_plan")
    assert done.returncode == 0, done.stderr
    assert least - 60 * MIB < result["peak_bytes"] <= least


def test_the_solver_takes_no_more_memory_than_is_kept_for_it(monkeypatch):
    taken = []

    def plan(problem, room, real=auto.plan):
        tracemalloc.start()
        result = real(problem, room)
        taken.append(tracemalloc.get_traced_memory()[1] / problem.solver_bytes)
        tracemalloc.stop()
        return result

    monkeypatch.setattr(auto, "plan", plan)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(60)))
    with fit(model, torch.optim.Adam(model.parameters()), budget="40%") as fitted:
        fitted.step(lambda: model(torch.ones(256, 64)).sum())
    assert 0.3 < max(taken) <= 1


def test_an_operator_larger_than_the_budget_is_refused_without_passing_it(launch):
    done, result = launch("budget=900MiB", "batch_size=64", model="huge")
    assert done.returncode == 3, done.stderr
    assert result["peak_bytes"] <= 900 * MIB and result["minimum_budget_bytes"] > 2048 * MIB


def test_memory_does_not_creep():
    with closing(Controller(MemoryOptions(Strategy("dtr"), Budget(share=0.8), "cpu"))) as controller:
        model = controller.build(
            lambda: torch.nn.Sequential(
                *(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(8))
            )
        )
        controller.attach(model, torch.optim.AdamW(model.parameters()), StepShape())
        forwards = [lambda rows=rows: model(torch.ones(rows, 16)).square().mean() for rows in range(512, 480, -1)]
        controller.plan(Work(forwards[:1]))
        used = []
        for step in range(1000):
            controller.backward(forwards[step % len(forwards)], last=True)
            controller.step()
            if step in (40, 999):
                process.trim_heap()
                used.append((process.resident_bytes(), len(controller.runtime.storages.values())))
    assert used[1][0] < used[0][0] + 4 * MIB and used[1][1] <= used[0][1] + 2


def wide_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=8192, n_layer=2, n_head=32, vocab_size=1024, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).half()


def wide_bert():
    from transformers import BertConfig, BertLMHeadModel

    shape = {"hidden_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 32, "max_position_embeddings": 8192}
    return BertLMHeadModel(BertConfig(vocab_size=1024, attn_implementation="eager", **shape)).half()


@pytest.mark.parametrize("solver", ["syn", "asyn"])
@pytest.mark.parametrize(("build", "length", "count"), [(wide_gpt2, 8, 1_627_619_328), (wide_bert, 64, 1_418_040_320)])
def test_the_wide_models_are_planned_under_4000_mib_with_no_weights_allocated(build, length, count, solver):
    pytest.importorskip("transformers")
    hardware = Hardware(upload_gbps=12, download_gbps=12, tflops=78)
    before = process.resident_bytes()
    options = MemoryOptions(Strategy("region", solver=solver), Budget(2**36), "cpu", hardware=hardware)
    with closing(Controller(options, plan_only=True, in_own_process=False)) as controller:
        model = controller.build(build)
        assert sum(weight.numel() for weight in model.parameters()) == count
        controller.attach(model, torch.optim.Adam(model.parameters()), StepShape())
        tokens = torch.randint(1024, (64, length))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        controller.plan(Work([lambda: model(**inputs).logits.sum()]))
        problem = controller.limits.decision.problem
        plan = region.plan(problem, Room(0.95 * 4000 * MIB, counts_workspace=False))
        assert problem.simulate(plan).peak < 4000 * MIB < problem.ordinary.peak
        assert any("need_offload: True" in line for line in plan.lines)
        assert process.resident_bytes() < before + 400 * MIB
