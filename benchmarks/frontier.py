"""Peak memory against step time: every strategy beside plain PyTorch and other ways to save memory.

    python benchmarks/frontier.py --out results
    python benchmarks/frontier.py --out results --workloads gpt --points auto:35 compile:0.5
    python benchmarks/frontier.py --out results-gpu --device cuda
    python benchmarks/frontier.py --out results-gpu --device cuda --short
    python benchmarks/frontier.py --out results-gpu --device cuda --rows llama1b/plain llama1b/auto:41

Each point is a fresh process, watched from outside; run it on an idle machine. A point is exact if its weights and
buffers end bit-equal to its baseline's: a peer's to the plain loop's, a strategy's to those of strategy=none.
The Llamas' attention does not repeat to the bit on a GPU, so they show their last loss instead.
A strategy's row also has the peak and the step time that its plan predicted.
A shared CPU's speed drifts by a quarter within seconds, so there each timed step takes turns with one of a plain
loop, the other being paused, and the figure is the median ratio of those pairs.
Runs are added to frontier.csv as they end, and those already there with the same settings are not made again.

A point is a strategy (none, checkpoint, offload, region, dtr, auto) with an optional share in percent, as in dtr:50;
uncached:SHARE, which is auto with spill_cache=false; fit:SHARE, which is auto in a plain loop's own process; or a peer:
plain, torch_checkpoint:EVERY, selective, compile:BUDGET, save_on_cpu, fsdp, fairscale.
"""

import argparse
import csv
import hashlib
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from frontier_report import NONE, PLAIN, Row, draw, summarize, table
from frontier_watch import Meter, Training, gpu_meter, resident_peak, watch
from safetensors import safe_open

WARM_UP, RATE = 3, 1e-4
# Optimizer, batch size, and the points that depend on whether weights or activations dominate.
WORKLOADS = {
    "resnet50": ("sgd", 16, ("offload", "region:90", "dtr:60")),
    "gpt": ("adamw", 4, ("offload", "region:95", "dtr:50")),
    "wide": ("adamw", 32, ("offload", "region:60", "dtr:80")),
    "resnet50_large": ("sgd", 128, ("dtr:60",)),
    "gpt_large": ("adamw", 16, ("dtr:50",)),
    "wide_large": ("adamw", 64, ("offload", "region:60")),
    "tiny": ("adamw", 16, ("offload", "region:95", "dtr:60")),  # to try the script out
}
LLAMA_PEERS = ("torch_checkpoint:1", "selective", "fsdp")
# All their points. Plain training of the 8B needs 106 GiB.
LLAMAS = {
    "llama1b": ("adamw", 4, ("auto:60", "auto:41", "auto:23", "auto:12", "checkpoint", *LLAMA_PEERS)),
    "llama1b_lora": ("adamw", 4, ("auto:50", "auto:20", *LLAMA_PEERS)),
    "llama8b": ("adamw", 4, ("auto:57", "auto:20", "auto:7", *LLAMA_PEERS)),
    "llama_tiny": ("adamw", 4, ("auto:50", "selective")),
}
WORKLOADS |= LLAMAS
SHORT = (
    *(f"llama1b/{point}" for point in ("plain", "auto:41", "auto:12", "torch_checkpoint:1", "selective")),
    *("llama1b_lora/plain", "llama1b_lora/auto:20", "llama8b/auto:7", "llama1b/fsdp"),
)
SHORT_SECONDS = 465
COMMON = ("auto:50", "auto:25", "auto:10", "uncached:25", "torch_checkpoint:1", "torch_checkpoint:2", "checkpoint")
GPU_PEERS = ("save_on_cpu", "fsdp", "fairscale")
STRATEGIES = (NONE, "checkpoint", "offload", "region", "dtr", "auto", "uncached")
LABELS = {
    PLAIN: "plain PyTorch",
    "torch_checkpoint": "torch checkpoint, every {} blocks",
    "torch_checkpoint:1": "torch checkpoint, every block",
    "torch_checkpoint:2": "torch checkpoint, every other",
    "fit": "auto {}%, through fit",
    "selective": "selective checkpoint",
    "compile": "torch.compile, budget {}",
    "save_on_cpu": "save_on_cpu",
    "fsdp": "FSDP CPU offload",
    "fairscale": "fairscale OffloadModel",
}
COLUMNS = [
    *("settings", "workload", "point", "repeat", "label", "family", "status", "peak_mib", "step_seconds", "ratio"),
    *("digest", "error", "loss", "predicted_peak_mib", "predicted_seconds"),
]


def describe(point: str) -> Row:
    kind, _, setting = point.partition(":")
    if kind not in STRATEGIES:
        return {"label": LABELS.get(point, LABELS[kind]).format(setting), "family": "fit" if kind == "fit" else "peer"}
    share = f" {setting}%" if setting else ""
    label = f"auto{share}, no page cache" if kind == "uncached" else kind + share
    return {"label": label, "family": kind if kind in ("auto", "uncached") else "strategy"}


def command(workload: str, point: str, folder: Path, args: argparse.Namespace) -> list[str]:
    optimizer, batch_size, _ = WORKLOADS[workload]
    kind, _, share = point.partition(":")
    keys = {"optimizer": optimizer, "batch_size": batch_size}
    keys |= {"steps": args.steps, "threads": args.threads, "device": args.device}
    if kind not in STRATEGIES:
        keys |= {"workload": workload, "peer": point.removeprefix("torch_"), "lr": RATE, "out": "run"}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]
        return [sys.executable, str(Path(__file__).resolve().with_name("peers.py")), *flags]
    for group in ("model", "data"):
        (folder / "options" / group).mkdir(parents=True)
        option = {"_target_": f"workloads.build_{group}", "name": workload}
        option |= {"device": args.device} if group == "model" else {}
        (folder / "options" / group / "measured.yaml").write_text(json.dumps(option))
        keys[group] = "measured"
    keys |= {"optimizer.lr": RATE, "shuffle": "false", "strategy": kind, "hydra.run.dir": "run"}
    keys |= {"optimizer.momentum": 0.9} if optimizer == "sgd" else {}
    keys |= {"precision": "bf16"} if workload in LLAMAS else {}
    keys |= {"budget": f"{share}%"} if share else {}
    keys |= {"strategy": "auto", "spill_cache": "false"} if kind == "uncached" else {}
    keys |= {"slices": 12} if kind == "offload" and workload.startswith("wide") else {}
    overrides = [f"{key}={value}" for key, value in keys.items()]
    return [sys.executable, "-m", "tightfit.launcher", f"--config-dir={folder / 'options'}", *overrides]


def saved_digest(run: Path) -> str:
    shards = sorted((run / "weights").glob("*.safetensors"))
    total = hashlib.sha256()
    for shard in shards:
        with safe_open(shard, "numpy") as tensors:
            for name in sorted(tensors.keys()):
                total.update(name.encode() + tensors.get_tensor(name).tobytes())
    return total.hexdigest() if shards else ""


@contextmanager
def pacing(workload: str, args: argparse.Namespace) -> Iterator[Training | None]:
    """A plain loop that waits to be advanced. On a GPU it would spoil the meter."""
    if args.device != "cpu":
        yield None
        return
    endless = argparse.Namespace(**vars(args) | {"steps": 10**6})
    with (
        tempfile.TemporaryDirectory(prefix="frontier-") as name,
        closing(Training(command(workload, PLAIN, Path(name), endless), Path(name))) as pacer,
    ):
        pacer.advance(WARM_UP + 1)
        yield pacer


def predictions(run: Path) -> Row:
    if not (run / "plan.json").exists():
        return {}
    plan = json.loads((run / "plan.json").read_text())
    peak, seconds = plan["predicted_peak_bytes"] / 2**20, plan["predicted_step_seconds"]
    return {"predicted_peak_mib": f"{peak:.1f}", "predicted_seconds": f"{seconds:.5f}"}


def result_of(folder: Path) -> dict[str, str]:
    try:
        return json.loads((folder / "run" / "result.json").read_text())
    except FileNotFoundError:
        return {"status": "failed", "error": (folder / "console.txt").read_text(errors="replace")[-160:]}


def measure(workload: str, point: str, meter: Meter, pacer: Training | None, args: argparse.Namespace) -> Row:
    limit = args.compile_timeout if point.startswith("compile") else args.timeout
    limit = min(limit, args.deadline - time.monotonic())
    with tempfile.TemporaryDirectory(prefix="frontier-") as name:
        folder = Path(name)
        with closing(Training(command(workload, point, folder, args), folder)) as job:
            seen = watch(job, meter, range(WARM_UP + 1, args.steps + 1), limit, pacer, cut=workload in LLAMAS)
        is_cut = workload in LLAMAS and job.progress()[0] == args.steps
        result = {"status": "ok"} if is_cut else result_of(folder)
        if seen.timed_out or result["status"] != "ok":
            shutil.copy(folder / "console.txt", args.out / f"{workload}-{point.replace(':', '-')}.txt")
        if seen.timed_out:
            return {"status": "timed out", "error": f"over {limit:.0f} s"}
        if result["status"] != "ok":
            return {"status": result["status"], "error": " ".join(str(result["error"]).split())[:160]}
        digest = "" if is_cut else result.get("digest") or saved_digest(folder / "run")
        found = {"digest": digest, "loss": f"{job.last_loss():.4f}", **predictions(folder / "run")}
    if not seen.seconds:
        return {"status": "failed", "error": "the steps were too quick to time; raise --steps"}
    times = {"step_seconds": f"{median(seen.seconds):.5f}", "ratio": f"{median(seen.ratios):.3f}" if pacer else ""}
    return {"status": "ok", "peak_mib": f"{seen.peak / 2**20:.1f}", **times, **found}


def points_of(workload: str, args: argparse.Namespace) -> list[str]:
    """The baselines that the chosen points need come first."""
    if workload in LLAMAS:
        return list(dict.fromkeys([PLAIN, *(args.points or LLAMAS[workload][2])]))
    usual = [*COMMON, *WORKLOADS[workload][2], *(GPU_PEERS if args.device != "cpu" else ("fit:50", "fit:10"))]
    points = [*(args.points or usual), *(["compile:0.5"] if args.compile else [])]
    needs_none = any(point.partition(":")[0] in STRATEGIES for point in points)
    return list(dict.fromkeys([PLAIN, *([NONE] if needs_none else []), *points]))


def read_rows(file: Path, settings: str) -> list[Row]:
    """A file of an earlier version lacks the last columns."""
    if not file.exists():
        file.write_text(",".join(COLUMNS) + "\n")
    with file.open(newline="") as lines:
        return [row for row in csv.DictReader(lines, COLUMNS, restval="") if row["settings"] == settings]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/frontier"))
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="by default, those that suit the device")
    parser.add_argument("--points", nargs="+", help="instead of the usual ones")
    parser.add_argument("--rows", nargs="+", metavar="WORKLOAD/POINT", help="only these, in this order")
    parser.add_argument("--short", action="store_true", help="nine rows of the Llamas, stopped before 8 minutes")
    parser.add_argument("--repeats", type=int, default=1, help="0 only reports the runs that are in the CSV")
    parser.add_argument("--steps", type=int, help=f"the first {WARM_UP} are not timed; 8 on the CPU, 10 on a GPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=180, help="seconds for a point")
    parser.add_argument("--compile", action="store_true", help="add compile:0.5, which takes minutes")
    parser.add_argument("--compile-timeout", type=float, default=300, help="seconds for a torch.compile point")
    args = parser.parse_args()
    args.steps = args.steps or (8 if args.device == "cpu" or args.short else 10)
    args.deadline = time.monotonic() + (SHORT_SECONDS if args.short else math.inf)
    size = "" if args.device == "cpu" else "_large"
    llamas = [] if args.device == "cpu" else ["llama1b", "llama1b_lora", "llama8b"]
    args.workloads = args.workloads or [*(name + size for name in ("resnet50", "gpt", "wide")), *llamas]
    args.rows = [tuple(row.partition("/")[::2]) for row in args.rows or (SHORT if args.short else ())]
    if unknown := [workload for workload, _ in args.rows if workload not in WORKLOADS]:
        parser.error(f"{unknown[0]} is not a workload; --help lists them")
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be above the {WARM_UP} of warm-up")
    points = [*(args.points or ()), *(point for _, point in args.rows)]
    if unknown := [p for p in points if p.partition(":")[0] not in (*STRATEGIES, *LABELS)]:
        parser.error(f"{unknown[0]} is not a point; --help lists them")
    return args


def main() -> None:
    args = parse_arguments()
    meter = resident_peak if args.device == "cpu" else gpu_meter(args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    file, settings = args.out / "frontier.csv", f"device={args.device} threads={args.threads} steps={args.steps}"
    done = {(row["repeat"], row["workload"], row["point"]) for row in read_rows(file, settings)}
    rows = args.rows or [(workload, point) for workload in args.workloads for point in points_of(workload, args)]
    runs = [(str(repeat), *row) for repeat in range(args.repeats) for row in rows]
    for workload, group in itertools.groupby((run for run in runs if run not in done), key=lambda run: run[1]):
        with pacing(workload, args) as pacer:
            for repeat, _, point in group:
                if time.monotonic() > args.deadline:
                    print(workload, point, "left out: the short form's time is up", file=sys.stderr)
                    continue
                found = measure(workload, point, meter, pacer, args)
                row = {"settings": settings, "workload": workload, "point": point, "repeat": repeat, **describe(point)}
                with file.open("a", newline="") as lines:
                    csv.DictWriter(lines, COLUMNS, lineterminator="\n").writerow(row | found)
                print(workload, point, *(f"{k}={v}" for k, v in found.items() if k != "digest"), file=sys.stderr)
    summaries = summarize(read_rows(file, settings))
    print(f"{settings}\n\n{table(summaries)}")
    draw(summaries, args.out / "frontier.png")


if __name__ == "__main__":
    main()
