"""Print the simulated tables of docs/gpu.md, and with --write put them there. It needs no GPU and no download.

python benchmarks/simulated_plans.py [cards] [tiers] [shares] [contexts] [--write] [--layers 1]
"""

import argparse
import contextlib
import multiprocessing
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import LlamaConfig

from tightfit.engine.commands.plan import build_and_plan
from tightfit.engine.control.controller import Controller
from tightfit.engine.data import synthetic
from tightfit.engine.distributed.ranks import Ranks
from tightfit.engine.models import adapters, hf
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.cards import CARDS
from tightfit.engine.spec.errors import BudgetTooSmall
from tightfit.engine.spec.job import Job
from tightfit.engine.spec.options import Hardware, MemoryOptions, Strategy
from tightfit.engine.spec.words import rough_seconds
from tightfit.engine.training import schedules
from tightfit.engine.training.console import Console
from tightfit.engine.training.session import Session
from tightfit.engine.training.signals import Signals
from tightfit.engine.training.whole_model import WholeModelRunner

GIB = 2**30
PAGE = Path(__file__).parent.parent / "docs" / "gpu.md"
LLAMAS = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
CONTEXTS, CONTEXT_RAM = [1024 * count for count in (256, 192, 128, 64, 32, 16, 8)], 112


class Case(NamedTuple):
    model: str = "8B"
    gpu: str = "rtx4090"
    budget: str = "auto"
    ram: int | None = None  # GiB
    strategy: str = "auto"
    lora_context: int | None = None  # None trains every weight, on 4 x 2,048 tokens
    split_products: bool = False


class Prediction(NamedTuple):
    tensors: int
    ram: int
    disk: int
    written: int
    seconds: float
    slowdown: float


TIERS = [
    Case(budget="8GiB", ram=48),
    Case(budget="8GiB", ram=24),
    Case(budget="24GiB", ram=16, lora_context=8192),
    Case(budget="24GiB", ram=48, lora_context=78475, split_products=True),
]
SHARES = [
    *(Case("1B", "h100", "200GiB", strategy=strategy) for strategy in ("none", "checkpoint")),
    *(Case("1B", "h100", share) for share in ("60%", "41%", "23%", "12%")),
    Case("1B", budget="12%"),
    Case(budget="200GiB", strategy="none"),
    Case(budget="20%"),
]


def predict(case: Case, layers: int | None) -> Prediction | int:
    """What ``launch plan`` predicts, or the minimum budget if it refuses."""
    precision, half = ("bf16", "bfloat16") if CARDS[case.gpu].is_ampere_or_later else ("fp16", "float16")
    strategy, hardware = Strategy(case.strategy, split_products=case.split_products), Hardware(case.gpu, disk_gbps=3)
    memory = MemoryOptions(
        strategy, parse_budget(case.budget), host_budget=case.ram and case.ram * GIB, hardware=hardware
    )
    shape = LLAMAS[case.model] | ({"num_hidden_layers": layers} if layers else {})
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        LlamaConfig(vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, **shape).save_pretrained(folder)
        job = Job(
            "plan",
            Path(folder),
            case.model,
            model=partial(hf.load, folder, dtype="float32" if case.model == "1B" else half),
            data=partial(synthetic.tokens, 128256, case.lora_context or 2048, "causal_lm", 16, 0),
            optimizer=partial(torch.optim.AdamW, fused=True),
            scheduler=schedules.constant,
            loss=torch.nn.CrossEntropyLoss,
            adapter=partial(adapters.lora, r=32) if case.lora_context else None,
            memory=memory,
            batch_size=1 if case.lora_context else 4,
            precision=precision,
        )
        controller = cleanup.enter_context(contextlib.closing(Controller(memory, plan_only=True)))
        try:
            build_and_plan(
                Session(job, controller, Ranks(), Console(speaks=False), Signals(), cleanup, WholeModelRunner)
            )
        except BudgetTooSmall as refusal:
            return refusal.minimum_bytes or 0
        decision = controller.limits.decision
        assert decision
        step = decision.step
        return Prediction(
            step.peak, step.host_bytes, step.disk_bytes, step.disk_write_bytes, step.seconds, decision.slowdown
        )


def longest_contexts(layers: int | None) -> list[list[str]]:
    """A card holds what a smaller one does, so each context is planned for the smallest card that may hold it."""
    left, rows = sorted(CARDS, key=lambda name: CARDS[name].usable_bytes), []
    for context in CONTEXTS:
        candidates = left
        while candidates:
            case = Case(gpu=candidates[0], ram=CONTEXT_RAM, lora_context=context, split_products=True)
            found = predict(case, layers)
            if isinstance(found, Prediction) and not found.disk:
                rows.append([f"{context:,}", ", ".join(f"`{name}`" for name in candidates), *_cells(found)])
                left = left[: -len(candidates)]
                break
            least = max(CARDS[case.gpu].usable_bytes + 1, found if isinstance(found, int) else 0)
            candidates = [name for name in candidates if CARDS[name].usable_bytes >= least]
    return rows


def _cells(found: Prediction | int) -> list[str]:
    if isinstance(found, int):
        return [f"refused: needs {found / GIB:.1f} GiB", "", "", ""]
    disk = f"{found.disk / GIB:.1f} GiB, {found.written / GIB:.1f} written a step" if found.disk else "none"
    sizes = (f"{size / GIB:.1f} GiB" if size else "none" for size in (found.tensors, found.ram))
    return [*sizes, disk, f"{rough_seconds(found.seconds)}, {found.slowdown:.2f}x"]


def _job(case: Case) -> str:
    job = f"LoRA, {case.lora_context:,} tokens" if case.lora_context else "full, 4 x 2,048 tokens"
    return job + ", `split_products`" * case.split_products


def _card(name: str) -> list[str]:
    card = CARDS[name]
    rates = [(card.half_tflops, card.flops() / 1e12), (card.float32_tflops, card.flops("float32") / 1e12)]
    pairs = [(card.gigabytes, card.usable_bytes / GIB), *rates, (card.memory_gbps, card.bandwidth / 1e9)]
    return [
        f"`{name}`",
        *(f"{rated:g} / {taken:.{int(taken < 100)}f}" for rated, taken in pairs),
        f"{card.link_gbps:g}",
    ]


def _show(headings: list[str], rows: list[list[str]], write: bool) -> None:
    """In the page, it replaces the table that has the same headings."""
    first, *others = (f"| {' | '.join(row)} |\n" for row in (headings, *rows))
    table = "".join([first, "|---" * len(headings) + "|\n", *others])
    print(table, flush=True)
    if write:
        PAGE.write_text(re.sub(rf"{re.escape(first)}(\|.*\n)+", table, PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["cards", "tiers", "shares", "contexts"])
    parser.add_argument("--layers", type=int, help="fewer than the models have, to try the script")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    tables, predicted = arguments.tables, ["tensors", "RAM taken", "disk", "step"]
    each, show = partial(predict, layers=arguments.layers), partial(_show, write=arguments.write)
    with multiprocessing.get_context("fork").Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        contexts = pool.apply_async(longest_contexts, (arguments.layers,)) if "contexts" in tables else None
        if "cards" in tables:
            headings = ["card", "GiB", "16-bit TFLOP/s", "float32 TFLOP/s", "memory GB/s", "link GB/s"]
            show(headings, [_card(name) for name in CARDS])
        if "tiers" in tables:
            found = zip(TIERS, pool.imap(each, TIERS), strict=True)
            rows = [[_job(case), case.budget, f"{case.ram}GiB", *_cells(result)] for case, result in found]
            show(["job", "`budget`", "`host_budget`", *predicted], rows)
        if "shares" in tables:
            plans = [f"`budget={c.budget}`" if c.strategy == "auto" else f"`strategy={c.strategy}`" for c in SHARES]
            found = zip(SHARES, plans, pool.imap(each, SHARES), strict=True)
            show(["model", "card", "plan", *predicted], [[c.model, c.gpu, plan, *_cells(r)] for c, plan, r in found])
        if contexts:
            show(["tokens", "cards", *predicted], contexts.get())


if __name__ == "__main__":
    main()
