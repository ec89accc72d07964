"""What a script's own step takes inside `with fit(model, budget=...)`.

    python benchmarks/own_script.py [--pairs 15] [--rows gpt wide] [--device cuda]

Under a share it is set against `fitted.step` with `step_in_backward=False`, on the same work and budget. Where
everything fits it is set against the same script with no block. A figure is the median ratio of steps taken in turns.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median, quantiles
from typing import Any, NamedTuple

from turns import in_turns

WARM_UP = 5


class Row(NamedTuple):
    label: str
    workload: str
    batch_size: int
    budget: str
    fused: bool = True
    accumulate: int = 1


ROWS = {
    "fits": Row("toy-width Llama, everything fits", "llama", 1, "auto"),
    "host": Row("toy-width Llama at 50%", "llama", 1, "50%"),
    "unfused": Row("toy-width Llama at 50%, AdamW's default kernels", "llama", 1, "50%", fused=False),
    "gpt": Row("GPT at 50%", "gpt", 1, "50%"),
    "wide": Row("weight-heavy at 50%", "wide", 4, "50%"),
    "wide_unfused": Row("weight-heavy at 25%, default kernels, 2 passes", "wide", 4, "25%", fused=False, accumulate=2),
}


def build(row: Row, device: str) -> tuple[Any, Any]:
    """The model, and a batch as its keywords or as an input and a target."""
    import host_time
    import torch
    import workloads

    torch.manual_seed(0)
    if row.workload == "llama":
        torch.set_num_threads(1)
        tokens = torch.randint(256, (row.batch_size, 32), device=device)
        return host_time.build(lora=False).to(device), {"input_ids": tokens, "labels": tokens}
    batch = next(iter(torch.utils.data.DataLoader(workloads.build_data(row.workload), row.batch_size)))
    on_device = {key: part.to(device) for key, part in batch.items()} if isinstance(batch, dict) else None
    return workloads.build_model(row.workload).to(device), on_device or [part.to(device) for part in batch]


@contextmanager
def training(way: str, row: Row, device: str) -> Iterator[Callable[[], None]]:
    import torch

    from tightfit.engine import fit

    model, batch = build(row, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=row.fused or None)

    def loss(batch: Any) -> torch.Tensor:
        is_mapping = isinstance(batch, dict)
        return model(**batch).loss if is_mapping else torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def step() -> None:
        for _ in range(row.accumulate):
            if way == "fitted":
                fitted.step(loss, batch)
            else:
                (loss(batch) / row.accumulate).backward()
        if way != "fitted":
            optimizer.step()
            optimizer.zero_grad()
        if device != "cpu":
            torch.cuda.synchronize()

    blocks: dict[str, Callable[[], Any]] = {
        "plain": nullcontext,
        "fitted": partial(fit, model, optimizer, row.budget, accumulate=row.accumulate, step_in_backward=False),
        "script": partial(fit, model, budget=row.budget, device=device),
    }
    with blocks[way]() as fitted:
        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| work | against | its ms | own script / that | quartiles |\n| --- | --- | --- | --- | --- |")
    for row in map(ROWS.__getitem__, args.rows):
        other, against = ("plain", "no block") if row.budget == "auto" else ("fitted", "`fitted.step`")
        first, second = (partial(training, way, row, args.device) for way in (other, "script"))
        pairs = in_turns(first, second, args.pairs, WARM_UP)
        low, middle, high = quantiles([ours / theirs for theirs, ours in pairs], n=4)
        milliseconds = 1000 * median(theirs for theirs, _ in pairs)
        print(f"| {row.label} | {against} | {milliseconds:.0f} | {middle:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
