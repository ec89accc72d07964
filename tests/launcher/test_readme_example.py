"""The README's first command, with the real model, measured by the kernel and not by the job."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GIB = 2**30
# A process inherits its parent's peak, so the one that watches has to be small.
WATCH = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(code)
"""


@pytest.mark.slow
def test_the_chat_example_trains_in_one_gib_to_an_adapter_that_peft_loads(tmp_path):
    peft = pytest.importorskip("peft")
    launch = [sys.executable, "-P", "-m", "tightfit.launcher", "examples/chat_lora.yaml"]
    command = [sys.executable, "-c", WATCH, *launch, "steps=4", f"hydra.run.dir={tmp_path / 'run'}"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr

    result, peak = json.loads((tmp_path / "run/result.json").read_text()), int(run.stdout.split()[-1])
    assert (result["steps"], result["budget_bytes"]) == (4, GIB)
    assert GIB / 2 < peak <= GIB
    assert result["peak_bytes"] == pytest.approx(peak, rel=0.02)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/weights")
    trained = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert trained and all(weight.any() for weight in trained)
