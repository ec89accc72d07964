"""`shard=true` beside unsharded data parallelism and PyTorch's FSDP, on the weight-heavy model with two processes.

    python benchmarks/sharding.py
    python benchmarks/sharding.py --only shard=false ddp --rounds 3

Every contender trains the same model with fused AdamW on the CPU, over gloo, with one thread and a batch of 2 in each
process. The tensor peak is the most that live storages take in the first three steps, in the larger process. Prints a
Markdown table; run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import build_data, build_model

from tightfit.engine.compat.dispatch import DispatchMode
from tightfit.engine.compat.tensors import storage_of, tree_leaves
from tightfit.engine.memory.process import peak_resident_bytes

PROCESSES, BATCH, RATE = 2, 2, 1e-4
WARM_UP = 3
MIB = 2**20
HERE = Path(__file__).resolve()
OURS = {"`nproc=2`": "shard=false", "`nproc=2 shard=true`": "shard=true"}
PEERS = {
    "`DistributedDataParallel`": "ddp",
    "FSDP, `reshard_after_forward=False`": "fsdp-keeping",
    "FSDP": "fsdp",
}


class LiveBytes(DispatchMode):
    """Follows every storage that an operator touches. FSDP frees and refills storages by resizing them."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It runs first, and the operators on its local shards come here.
        result = func(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves((args, result)) if type(leaf) in (Tensor, nn.Parameter))
        storages = {storage_of(tensor) for tensor in tensors if tensor.is_cpu}
        if not all(storage in self._storages for storage in storages):
            self._storages.update(storages)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def wrapped(peer: str, model: nn.Module) -> nn.Module:
    if peer == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (PROCESSES,))
    for module in (*(block for block in model.children() if isinstance(block, nn.TransformerEncoderLayer)), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=peer == "fsdp")
    return model


def work(peer: str, name: str, steps: int, rank: int, folder: Path) -> None:
    """Train as a peer does, and leave the figures where `launch` leaves them."""
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    model, data = wrapped(peer, build_model(name)), build_data(name)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    live, rows = LiveBytes(), []
    for step in range(steps):
        first = (step * PROCESSES + rank) * BATCH % len(data)
        inputs, targets = (tensor.clone() for tensor in data[first : first + BATCH])
        started = time.perf_counter()
        with live if step < WARM_UP else nullcontext():
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        rows.append(json.dumps({"step_seconds": time.perf_counter() - started}))
    peaks = torch.tensor([live.peak, peak_resident_bytes()])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    if rank == 0:
        (folder / "metrics.jsonl").write_text("\n".join(rows))
        (folder / "result.json").write_text(
            json.dumps({"tensor_peak_bytes": int(peaks[0]), "peak_bytes": int(peaks[1])})
        )
    dist.destroy_process_group()


def commands(contender: str, options: argparse.Namespace, folder: Path) -> list[list[str]]:
    steps = WARM_UP + options.steps
    if contender in PEERS.values():
        flags = [f"--worker={contender}", f"--model={options.model}", f"--steps={steps}", f"--folder={folder}"]
        return [[sys.executable, str(HERE), *flags, f"--rank={rank}"] for rank in range(PROCESSES)]
    job = {group: {"_target_": f"workloads.build_{group}", "name": options.model} for group in ("model", "data")}
    (folder.parent / "job.yaml").write_text(json.dumps(job))
    keys = f"device=cpu threads=1 nproc={PROCESSES} batch_size={BATCH} steps={steps} shuffle=false strategy=none"
    keys += f" optimizer=adamw optimizer.lr={RATE} {contender}"
    return [[sys.executable, "-m", "tightfit.launcher", "job.yaml", *keys.split(), f"hydra.run.dir={folder}"]]


def measure(contender: str, options: argparse.Namespace) -> tuple[float, float, float]:
    """The tensor peak, the process's peak and the median step."""
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "run")).mkdir()
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        runs = [subprocess.Popen(c, env=environment, cwd=root, **pipes) for c in commands(contender, options, folder)]
        outputs = [run.communicate()[0] for run in runs]
        if any(run.returncode for run in runs):
            raise SystemExit(f"{contender} failed:\n{''.join(outputs)[-3000:]}")
        result = json.loads((folder / "result.json").read_text())
        rows = (folder / "metrics.jsonl").read_text().splitlines()[WARM_UP:]
    seconds = statistics.median(json.loads(row)["step_seconds"] for row in rows)
    return result["tensor_peak_bytes"], result["peak_bytes"], seconds


def compare(options: argparse.Namespace) -> None:
    contenders = {name: key for name, key in (OURS | PEERS).items() if key in options.only}
    # Whole rounds in turn, so that a slow minute falls on every contender alike.
    rounds = [[measure(contender, options) for contender in contenders.values()] for _ in range(options.rounds)]
    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    print(f"{options.model}, torch {torch.__version__}, {os.cpu_count()} cores, median of {options.rounds} rounds\n")
    print("| run | tensor peak | of unsharded | process peak | step | of unsharded |\n|---|---|---|---|---|---|")
    for name, (tensors, process, seconds) in zip(contenders, medians, strict=True):
        print(
            f"| {name} | {tensors / MIB:.0f} MiB | {tensors / medians[0][0]:.0%} | {process / MIB:.0f} MiB | "
            f"{seconds * 1000:.0f} ms | {seconds / medians[0][2]:.2f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["wide", "tiny"], default="wide")
    parser.add_argument("--steps", type=int, default=10, help="timed steps per run, after the warm-up")
    parser.add_argument("--rounds", type=int, default=1)
    keys = list((OURS | PEERS).values())
    parser.add_argument("--only", nargs="+", choices=keys, default=keys, help="the contenders to run")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.worker, options.model, options.steps, options.rank, options.folder)
    else:
        compare(options)


if __name__ == "__main__":
    main()
