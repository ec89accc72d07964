"""Two pipeline stages of one thread each against one process of one thread, on the CPU.

    python benchmarks/gpipe.py

With 8 micro-batches and no recomputation, two stages are busy 8/9 of the time. So the ideal is 8/9 of what two
independent processes achieve side by side, which is measured too: cores share caches and memory. torchgpipe is
included if it is installed. Prints a Markdown table; run it on an idle machine.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

LAYERS, LENGTH, CLASSES = 8, 128, 10
BATCH, MICROBATCHES, RATE = 32, 8, 1e-3
WARM_UP = 3
HERE = Path(__file__).resolve()


def build_model(width: int) -> nn.Sequential:
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(LAYERS)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(LENGTH * width, CLASSES))


def build_data(width: int) -> TensorDataset:
    return TensorDataset(torch.randn(BATCH, LENGTH, width), torch.randint(CLASSES, (BATCH,)))


def plain_passes(model: nn.Sequential, inputs: Tensor, targets: Tensor) -> None:
    for piece, target in zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True):
        (F.cross_entropy(model(piece), target) / MICROBATCHES).backward()


def rival(name: str, model: nn.Sequential, inputs: Tensor, targets: Tensor) -> tuple[nn.Module, Callable[[], object]]:
    """What this process trains, and a function that makes one batch's gradients."""
    half = LAYERS // 2
    if name == "plain":
        return model, lambda: plain_passes(model, inputs, targets)
    if name == "torchgpipe":
        from torchgpipe import GPipe

        pipe = GPipe(model, [half, len(model) - half], devices=["cpu"] * 2, chunks=MICROBATCHES, checkpoint="never")
        return pipe, lambda: F.cross_entropy(pipe(inputs), targets).backward()
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    part = model[half:] if rank else model[:half]
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), MICROBATCHES, loss_fn=F.cross_entropy)
    return part, lambda: schedule.step(target=targets) if rank else schedule.step(inputs)


def work(name: str, width: int, steps: int, folder: Path) -> None:
    """Train as a rival does, and leave the step times where `launch` leaves them."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    part, passes = rival(name, build_model(width), *build_data(width).tensors)
    optimizer = torch.optim.SGD(part.parameters(), lr=RATE)
    rows = []
    for _ in range(steps):
        started = time.perf_counter()
        passes()
        optimizer.step()
        optimizer.zero_grad()
        rows.append(json.dumps({"step_seconds": time.perf_counter() - started}))
    if os.environ.get("RANK", "0") == "0":
        (folder / "metrics.jsonl").write_text("\n".join(rows))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def command(contender: str, options: argparse.Namespace, folder: Path) -> list[str]:
    steps = WARM_UP + options.steps
    if not contender.startswith("strategy="):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        flags = [f"--worker={contender}", f"--width={options.width}", f"--steps={steps}", f"--folder={folder}"]
        return [sys.executable, *(torchrun if contender == "pipelining" else []), str(HERE), *flags]
    job = {group: {"_target_": f"{HERE.stem}.build_{group}", "width": options.width} for group in ("model", "data")}
    (folder / "job.yaml").write_text(json.dumps(job))
    keys = f"device=cpu threads=1 batch_size={BATCH} microbatches={MICROBATCHES} steps={steps} optimizer=sgd"
    keys += f" optimizer.lr={RATE} optimizer.momentum=0 optimizer.weight_decay=0 {contender}"
    return [
        sys.executable,
        "-m",
        "tightfit.launcher",
        str(folder / "job.yaml"),
        *keys.split(),
        f"hydra.run.dir={folder}",
    ]


def samples_per_second(contender: str, copies: int, options: argparse.Namespace) -> float:
    """The total of ``copies`` runs side by side, each by its median step."""
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in range(copies)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        runs = [subprocess.Popen(command(contender, options, f), env=environment, cwd=root, **pipes) for f in folders]
        outputs = [run.communicate()[0] for run in runs]
        if any(run.returncode for run in runs):
            raise SystemExit(f"{contender} failed:\n{''.join(outputs)[-3000:]}")
        rows = [(folder / "metrics.jsonl").read_text().splitlines()[WARM_UP:] for folder in folders]
    return sum(BATCH / statistics.median(json.loads(row)["step_seconds"] for row in run) for run in rows)


def compare(options: argparse.Namespace) -> None:
    pipeline = "strategy=gpipe stages=2 strategy.checkpoint=never"
    contenders = {
        "plain PyTorch, one process": ("plain", 1),
        "plain PyTorch, two independent processes": ("plain", 2),
        "`strategy=none`, one process": ("strategy=none", 1),
        "`strategy=gpipe`": (pipeline, 1),
        "`strategy=gpipe strategy.schedule=1f1b`": (f"{pipeline} strategy.schedule=1f1b", 1),
        "bare `torch.distributed.pipelining`": ("pipelining", 1),
    }
    if importlib.util.find_spec("torchgpipe"):
        contenders["torchgpipe (one process, both partitions on `cpu`)"] = ("torchgpipe", 1)
    # Whole rounds in turn, so that a slow minute falls on every contender alike.
    rounds = [[samples_per_second(*how, options) for how in contenders.values()] for _ in range(options.rounds)]
    speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
    ideal = speeds[1] * MICROBATCHES / (MICROBATCHES + 1)
    print(f"{LAYERS} layers of width {options.width}, torch {torch.__version__}, {os.cpu_count()} cores")
    print(f"ideal: {ideal:.1f} samples/s\n")
    print("| run | samples/s | range | speed-up | of the ideal |\n|---|---|---|---|---|")
    for name, speed, column in zip(contenders, speeds, zip(*rounds, strict=True), strict=True):
        spread = f"{min(column):.1f} to {max(column):.1f}"
        print(f"| {name} | {speed:.1f} | {spread} | {speed / speeds[0]:.2f}x | {speed / ideal:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=6, help="timed steps per run, after the warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.worker, options.width, options.steps, options.folder)
    else:
        compare(options)


if __name__ == "__main__":
    main()
