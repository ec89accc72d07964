"""Stands in for the job's process, without torch. ``+model.act=a/b/c`` scripts each seed's behaviour."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from tightfit.engine.spec.budget import MIB, parse_budget
from tightfit.engine.spec.result import Result

with open(int(sys.argv[1])) as pipe:
    order = json.load(pipe)
config, folder, rank = order["config"], Path(order["folder"]), os.environ.get("RANK", "0")
acts = config["model"].get("act", "ok").split("/")
act = acts[config["seed"] % len(acts)]
strategy, share = config["strategy"]["name"], parse_budget(config["budget"]).share or 1.0
with open("started.txt", "a") as log:
    print(json.dumps([folder.name, strategy, order["continues"]]), file=log)
(folder / "seen.json").write_text(
    json.dumps(order | {"environment": {name: os.environ.get(name) for name in ("MINE", "WANDB_RUN_GROUP")}})
)


def finish(**fields):
    result = Result(strategy=strategy, **fields)
    with open(int(sys.argv[2]), "w") as pipe:
        json.dump(asdict(result), pipe)
    sys.exit(result.exit_code)


def save_and_exit(number, frame):
    (folder / "checkpoints" / "step-1").mkdir(parents=True, exist_ok=True)
    error = f"Stopped by a signal. Step 1 is saved: continue with resume={folder}"
    print(f"last words\nerror: {error}", file=sys.stderr)
    if act == "loses_helper":
        finish(steps=1, saved_step=1, error=error.replace("Stopped by a signal", "BrokenPipeError"))
    finish(status="interrupted", saved_step=1, exit_code=128 + number, error=error)


if act == "die" or (act == "last_rank_dies" and rank != "0"):
    os.kill(os.getpid(), signal.SIGTERM)
if act in ("wait", "loses_helper", "deaf", "last_rank_dies") and not order["continues"]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, save_and_exit if act in ("wait", "loses_helper") else signal.SIG_IGN)
    loader = subprocess.Popen(["sleep", "600"])
    Path(f"pids-{rank}.partial").write_text(f"{os.getpid()} {loader.pid}")
    Path(f"pids-{rank}.partial").rename(f"pids-{rank}.txt")
    time.sleep(600)
if act == "fail":
    finish(error="RuntimeError: in the model.")
if act == "unsupported":
    finish(status="unsupported", exit_code=3, error="cannot be exact")
if share < 0.2:
    finish(status="infeasible", exit_code=3, error="too small", minimum_budget_bytes=520 * MIB)
if order["command"] == "plan":
    step = 4.0 if config["hardware"]["gpu"] == "rtx3060" else 1.0
    sizes = {"peak": 900, "host": 2048, "disk": 1024 * (step > 1), "disk_write": 512 * (step > 1)}
    sizes = {f"predicted_{name}_bytes": size * MIB for name, size in sizes.items()}
    finish(status="ok", exit_code=0, predicted_step_seconds=step, seconds_per_epoch=9000 * step, **sizes)
print("stub trained")
(folder / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n{"step": 2, "loss": 1.5}\n')
seconds = 0.1 if strategy == "none" else 0.1 + (1.1 - share) * (0.1 if strategy == "dtr" else 0.2)
peaks = {"peak_bytes": int((400 + 600 * share) * MIB), "tensor_peak_bytes": int(600 * share * MIB)}
if config["metrics"]:  # best at a rate of 0.3
    distance = abs(config["optimizer"]["lr"] - 0.3)
    peaks |= {"val_loss": distance, "metrics": {"val_f1": 1 - distance, "val_mse": 2.0}, "lower_is_better": ["val_mse"]}
finish(status="ok", exit_code=0, steps=2, loss=1.5, step_seconds=seconds, samples_per_second=8 / seconds, **peaks)
