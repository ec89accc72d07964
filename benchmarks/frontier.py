"""Peak memory against step time: every strategy beside plain PyTorch and other ways to save memory.

    python benchmarks/frontier.py --out results
    python benchmarks/frontier.py --out results --workloads gpt --points auto:35 compile:0.5
    python benchmarks/frontier.py --out results-gpu --device cuda

Each point is a fresh process, watched from outside; run it on an idle machine. A point is exact if its weights and
buffers end bit-equal to its baseline's: a peer's to the plain loop's, a strategy's to those of strategy=none.
A shared CPU's speed drifts by a quarter within seconds, so there each timed step takes turns with one of a plain
loop, the other being paused, and the figure is the median ratio of those pairs.
Runs are added to frontier.csv as they end, and those already there with the same settings are not made again.

A point is a strategy (none, checkpoint, offload, region, dtr, auto) with an optional share in percent, as in dtr:50;
uncached:SHARE, which is auto with spill_cache=false; or a peer: plain, torch_checkpoint:EVERY, compile:BUDGET,
save_on_cpu, fsdp, fairscale.
"""

import argparse
import csv
import hashlib
import itertools
import json
import os
import sys
import tempfile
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
COMMON = ("auto:50", "auto:25", "auto:10", "uncached:25", "torch_checkpoint:1", "torch_checkpoint:2", "checkpoint")
GPU_PEERS = ("save_on_cpu", "fsdp", "fairscale")
STRATEGIES = (NONE, "checkpoint", "offload", "region", "dtr", "auto", "uncached")
LABELS = {
    PLAIN: "plain PyTorch",
    "torch_checkpoint": "torch checkpoint, every {} blocks",
    "torch_checkpoint:1": "torch checkpoint, every block",
    "torch_checkpoint:2": "torch checkpoint, every other",
    "compile": "torch.compile, budget {}",
    "save_on_cpu": "save_on_cpu",
    "fsdp": "FSDP CPU offload",
    "fairscale": "fairscale OffloadModel",
}
COLUMNS = "settings workload point repeat label family status peak_mib step_seconds ratio digest error".split()  # noqa: SIM905


def describe(point: str) -> Row:
    kind, _, setting = point.partition(":")
    if kind not in STRATEGIES:
        return {"label": LABELS.get(point, LABELS[kind]).format(setting), "family": "peer"}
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
        (folder / "options" / group / "measured.yaml").write_text(
            f"_target_: workloads.build_{group}\nname: {workload}"
        )
        keys[group] = "measured"
    keys |= {"optimizer.lr": RATE, "shuffle": "false", "strategy": kind, "hydra.run.dir": "run"}
    keys |= {"optimizer.momentum": 0.9} if optimizer == "sgd" else {}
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


def measure(workload: str, point: str, meter: Meter, pacer: Training | None, args: argparse.Namespace) -> Row:
    limit = args.compile_timeout if point.startswith("compile") else args.timeout
    with tempfile.TemporaryDirectory(prefix="frontier-") as name:
        folder = Path(name)
        with closing(Training(command(workload, point, folder, args), folder)) as job:
            seen = watch(job, meter, range(WARM_UP + 1, args.steps + 1), limit, pacer)
        if seen.timed_out:
            return {"status": "timed out", "error": f"over {limit:g} s"}
        try:
            result = json.loads((folder / "run" / "result.json").read_text())
        except FileNotFoundError:
            result = {"status": "failed", "error": (folder / "console.txt").read_text(errors="replace")[-160:]}
        if result["status"] != "ok":
            return {"status": result["status"], "error": " ".join(str(result["error"]).split())[:160]}
        digest = result.get("digest") or saved_digest(folder / "run")
    if not seen.seconds:
        return {"status": "failed", "error": "the steps were too quick to time; raise --steps"}
    times = {"step_seconds": f"{median(seen.seconds):.5f}", "ratio": f"{median(seen.ratios):.3f}" if pacer else ""}
    return {"status": "ok", "peak_mib": f"{seen.peak / 2**20:.1f}", **times, "digest": digest}


def points_of(workload: str, args: argparse.Namespace) -> list[str]:
    """The baselines that the chosen points need come first."""
    usual = [*COMMON, *WORKLOADS[workload][2], *(GPU_PEERS if args.device != "cpu" else ())]
    points = [*(args.points or usual), *(["compile:0.5"] if args.compile else [])]
    needs_none = any(point.partition(":")[0] in STRATEGIES for point in points)
    return list(dict.fromkeys([PLAIN, *([NONE] if needs_none else []), *points]))


def read_rows(file: Path, settings: str) -> list[Row]:
    if not file.exists():
        file.write_text(",".join(COLUMNS) + "\n")
    with file.open(newline="") as lines:
        return [row for row in csv.DictReader(lines) if row["settings"] == settings]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/frontier"))
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="by default, three that suit the device")
    parser.add_argument("--points", nargs="+", help="instead of the usual ones")
    parser.add_argument("--repeats", type=int, default=1, help="0 only reports the runs that are in the CSV")
    parser.add_argument("--steps", type=int, help=f"the first {WARM_UP} are not timed; 8 on the CPU, 10 on a GPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=180, help="seconds for a point")
    parser.add_argument("--compile", action="store_true", help="add compile:0.5, which takes minutes")
    parser.add_argument("--compile-timeout", type=float, default=300, help="seconds for a torch.compile point")
    args = parser.parse_args()
    args.steps = args.steps or (8 if args.device == "cpu" else 10)
    size = "" if args.device == "cpu" else "_large"
    args.workloads = args.workloads or [name + size for name in ("resnet50", "gpt", "wide")]
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be above the {WARM_UP} of warm-up")
    if unknown := [p for p in args.points or () if p.partition(":")[0] not in (*STRATEGIES, *LABELS)]:
        parser.error(f"{unknown[0]} is not a point; --help lists them")
    return args


def main() -> None:
    args = parse_arguments()
    meter = resident_peak if args.device == "cpu" else gpu_meter(args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    file, settings = args.out / "frontier.csv", f"device={args.device} threads={args.threads} steps={args.steps}"
    done = {(row["repeat"], row["workload"], row["point"]) for row in read_rows(file, settings)}
    runs = [(str(n), w, p) for n in range(args.repeats) for w in args.workloads for p in points_of(w, args)]
    for workload, group in itertools.groupby((run for run in runs if run not in done), key=lambda run: run[1]):
        with pacing(workload, args) as pacer:
            for repeat, _, point in group:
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
