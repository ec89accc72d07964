"""``launch plan`` for a card that is not here."""

import json
import re
from functools import partial

import pytest
import torch
from toy_jobs import ADAMW

from tightfit.engine.commands import dry_run
from tightfit.engine.commands.run import run_job
from tightfit.engine.data import synthetic
from tightfit.engine.models import adapters, hf
from tightfit.engine.profiling import shape_only
from tightfit.engine.spec.budget import MIB, parse_budget
from tightfit.engine.spec.job import Job
from tightfit.engine.spec.options import Hardware, MemoryOptions, Strategy
from tightfit.engine.training import schedules

transformers = pytest.importorskip("transformers")


@pytest.fixture
def plan(tmp_path):
    """Plans a Llama of which there is only the config, and returns its result and its plan.json."""

    def run(hardware, strategy="none", budget="auto", layers=1, dtype="bfloat16", context=1024, **keys):
        shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 512}
        transformers.LlamaConfig(num_hidden_layers=layers, **shape).save_pretrained(tmp_path / "llama")
        job = Job(
            "plan",
            tmp_path / "run",
            "hf",
            model=partial(hf.load, str(tmp_path / "llama"), dtype=dtype),
            data=partial(synthetic.tokens, 256, context, "causal_lm", 100, 0),
            optimizer=ADAMW,
            scheduler=schedules.constant,
            loss=torch.nn.CrossEntropyLoss,
            memory=MemoryOptions(Strategy(strategy), parse_budget(budget), hardware=hardware),
            **keys,
        )
        result = run_job(job)
        assert result.status == "ok", result.error
        return result, json.loads((job.folder / "plan.json").read_text())

    return run


def test_a_plan_says_what_it_takes_and_what_the_minimum_costs(plan, tmp_path, capsys):
    result, saved = plan(Hardware(gpu="rtx4090"), "auto", "1700MiB", layers=2, accumulate=2)
    assert result.predicted_host_bytes == saved["predicted_host_bytes"] > 0
    assert saved["predicted_disk_bytes"] == saved["predicted_disk_write_bytes"] == 0
    assert result.seconds_per_epoch == pytest.approx(7 * saved["predicted_step_seconds"])  # 100 samples, 16 a step
    output = capsys.readouterr().out
    assert re.search(r"offloading takes: [\d.]+[MG]iB of RAM and no disk", output)
    assert float(re.search(r"at that minimum: ([\d.]+)x", output)[1]) >= round(result.predicted_slowdown, 2) >= 1
    assert (tmp_path / "run" / "plan.png").stat().st_size > 10_000


def test_a_card_gives_the_budget_and_the_rates_unless_a_key_does(plan, capsys):
    named, _ = plan(Hardware(gpu="rtx4090"))
    assert 22 * 2**30 < named.budget_bytes < 24 * 2**30
    described, _ = plan(Hardware(tflops=160, memory_gbps=900))
    assert named.predicted_step_seconds == pytest.approx(described.predicted_step_seconds, rel=0.02)
    assert "larger card" not in capsys.readouterr().out
    slower, _ = plan(Hardware(gpu="rtx3070", tflops=16), budget="9GiB")
    assert "for a larger card: the rtx3070 has 8GiB" in capsys.readouterr().out
    assert slower.predicted_step_seconds > 5 * named.predicted_step_seconds and slower.budget_bytes == 9 * 2**30


def test_a_type_that_the_tensor_cores_lack_is_priced_so(plan):
    half, single, brain = (plan(Hardware(gpu="t4"), dtype=dtype)[1] for dtype in ("float16", "float32", "bfloat16"))
    seconds = [each["predicted_step_seconds"] for each in (half, single, brain)]
    assert min(seconds[1:]) > 3 * seconds[0]
    scores = 8 * 16 * 1024**2 * 4  # No fused attention takes bfloat16 there.
    assert brain["predicted_tensor_peak_bytes"] > half["predicted_tensor_peak_bytes"] + scores


def test_more_blocks_call_no_more_shape_functions(plan, monkeypatch):
    pytest.importorskip("torchao")
    calls, infer = [], shape_only.infer_outputs
    monkeypatch.setattr(shape_only, "infer_outputs", lambda *given: calls.append(1) or infer(*given))
    counts = []
    for layers in (2, 3):
        _, saved = plan(Hardware(gpu="t4"), layers=layers, dtype="float16", context=64, adapter=adapters.qlora)
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1] and saved["predicted_tensor_peak_bytes"] > 48 * MIB


def test_a_job_makes_no_fork_for_a_gpu_that_is_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(dry_run, "call_in_fork", lambda *_, **__: pytest.fail("It forked."))
    assert dry_run.dry_run_on_gpu(Job("train", *[None] * 7), None, None) is None
