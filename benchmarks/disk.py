"""The disk tier's speed against fio's on the same folder, and what a tenth of the memory costs with no page cache.

    python benchmarks/disk.py [--spill-dir DIR] [--device cuda] [--mib 1024] [--pairs 10] [--workloads wide gpt]

The first table moves tensors of 16 MiB to the disk and back as a plan does, in turns with fio (4 MiB requests, 8 in
flight, direct). The second times steps at 10% with spill_cache=false, in turns with a plain loop.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from time import monotonic, process_time
from typing import Any

import torch
from turns import in_turns
from workloads import build_data, build_model

from tightfit.engine import fit
from tightfit.engine.memory.select import select_device
from tightfit.engine.memory.spill_dir import choose_spill_dir
from tightfit.engine.spec.options import MemoryOptions

MIB, TENSOR_MIB, ROUNDS, WARM_UP = 2**20, 16, 5, 4
BATCH_SIZES = {"resnet50": 16, "gpt": 4, "wide": 32, "tiny": 8}


def fio(file: Path, direction: str, mib: int) -> float:
    """Bytes per second."""
    options = f"--rw={direction} --size={mib}m --bs=4m --direct=1 --ioengine=libaio --iodepth=8 --output-format=json"
    output = subprocess.check_output(["fio", "--name=disk", f"--filename={file}", *options.split()])
    return json.loads(output)["jobs"][0][direction]["bw_bytes"]


def compare_with_fio(folder: Path, device_name: str, mib: int) -> None:
    options = MemoryOptions(spill_dir=str(folder), spill_cache=False)
    rates: dict[str, list[tuple[float, float, float]]] = {"write": [], "read": []}
    with (
        closing(select_device(device_name)) as device,
        closing(device.open_tier(options)) as tier,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        slots = [tier.allocate(TENSOR_MIB * MIB, to_disk=True) for _ in range(mib // TENSOR_MIB)]
        noise = torch.rand(TENSOR_MIB * MIB // 4, device=device.torch_device)
        for _ in range(1 + ROUNDS):  # The first round writes to new blocks, which a job does only in its first step.
            pairs = [(slot, noise.clone().untyped_storage()) for slot in slots]
            for direction, start, finish in (("write", "write_behind", "vacate"), ("read", "fetch", "wait")):
                started, cpu = monotonic(), process_time()
                # A read's memory is taken as it starts, so reads start a few tensors ahead of their use.
                for ahead, behind in zip([*pairs, *[None] * 4], [*[None] * 4, *pairs], strict=True):
                    for pair, call in ((ahead, start), (behind, finish)):
                        if pair:
                            getattr(pair[0], call)(pair[1])
                device.synchronize()
                ours, cpu = mib * MIB / (monotonic() - started), (process_time() - cpu) / (mib * MIB)
                rates[direction].append((ours, fio(Path(scratch, "fio"), direction, mib), cpu))
    print("| | Tightfit GB/s | fio GB/s | share of fio | CPU seconds a GB |\n| --- | --- | --- | --- | --- |")
    for direction, (_, *rounds) in rates.items():
        ours, theirs, cpu = map(median, zip(*rounds, strict=True))
        share = median(ours / theirs for ours, theirs, _ in rounds)
        print(f"| {direction} | {ours / 1e9:.2f} | {theirs / 1e9:.2f} | {share:.0%} | {cpu * 1e9:.2f} |", flush=True)


@contextmanager
def stepper(workload: str, spill_dir: str | None) -> Iterator[Callable[[], object]]:
    """A plain loop's, with no ``spill_dir``."""
    batch = next(iter(torch.utils.data.DataLoader(build_data(workload), BATCH_SIZES[workload])))
    torch.manual_seed(0)
    model = build_model(workload)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def loss(batch: Any) -> torch.Tensor:
        if isinstance(batch, dict):
            return model(**batch).loss
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def own_step() -> None:
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    if spill_dir is None:
        yield own_step
        return
    budget = "50%" if workload == "tiny" else "10%"
    with fit(model, optimizer, budget, device="cpu", spill_dir=spill_dir, spill_cache=False) as fitted:
        yield partial(fitted.step, loss, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spill-dir")
    parser.add_argument("--device", default="cpu", help="of the first table")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--workloads", nargs="*", choices=BATCH_SIZES, default=["resnet50", "gpt", "wide"])
    args = parser.parse_args()
    folder = choose_spill_dir(args.spill_dir)
    compare_with_fio(folder, args.device, args.mib)
    print("\n| workload | plain s | step / plain | quartiles |\n| --- | --- | --- | --- |")
    for workload in args.workloads:
        pairs = in_turns(partial(stepper, workload, None), partial(stepper, workload, str(folder)), args.pairs, WARM_UP)
        low, middle, high = quantiles([second / first for first, second in pairs], n=4)
        seconds = median(first for first, _ in pairs)
        print(f"| {workload} | {seconds:.2f} | {middle:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
