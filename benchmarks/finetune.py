"""Peak memory and step time of examples/chat_lora.yaml on the CPU, beside the same job under the Hugging Face Trainer.

    python benchmarks/finetune.py lora|full [--budget SIZE] [--pairs N]

The Trainer runs plain and with gradient checkpointing. All three get the same batches, in float32 with fused AdamW and
no clipping, and take their steps in turn so that the machine's drift cancels. A peak is the largest process's resident
memory from start to saved weights, read from outside. Without --budget, LoRA gets the example's, and a full fine-tune
just under a third of the plain Trainer's peak.
"""

import argparse
import contextlib
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import yaml
from frontier_watch import Training, resident_peak

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples" / "chat_lora.yaml"
MIB = 2**20
WARM_UP = 3
RATES = {"lora": 5e-4, "full": 5e-5}


def train_with_trainer(args: argparse.Namespace) -> None:
    import peft
    import torch
    import transformers

    from tightfit.engine.data import chat

    class Progress(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict, **__: object) -> None:
            if "loss" in logs:
                with open("run/metrics.jsonl", "a") as file:
                    print(json.dumps({"loss": logs["loss"]}), file=file)

    torch.set_num_threads(args.threads)
    rows = chat.load(args.data, args.model, args.context, val_fraction=0, pack=True)["train"]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.kind == "lora":
        adapter = yaml.safe_load((ROOT / "conf/adapter/lora.yaml").read_text())
        shape = {"r": adapter["r"], "lora_alpha": adapter["alpha"], "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **shape))
    settings = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=args.batch_size,
        max_steps=args.steps,
        learning_rate=RATES[args.kind],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        weight_decay=0.0,
        max_grad_norm=0.0,
        gradient_checkpointing=args.trainer == "checkpointing",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, settings, rows.collate_fn, rows, callbacks=[Progress()])
    trainer.train()
    trainer.save_model()


def our_command(args: argparse.Namespace, budget: str | None) -> list[str]:
    keys = {
        "model.name": args.model,
        "model.context": args.context,
        "data.path": args.data,
        "data.pack": "true",
        "data.val_fraction": 0,
        "adapter": "lora" if args.kind == "lora" else "none",
        "optimizer.lr": RATES[args.kind],
        "optimizer.weight_decay": 0,
        "scheduler": "constant",
        "batch_size": args.batch_size,
        "steps": args.steps,
        "shuffle": "false",
        "threads": args.threads,
        "device": "cpu",
        "budget": budget,
        "hydra.run.dir": "run",
    }
    given = [f"{key}={value}" for key, value in keys.items() if value is not None]
    return [sys.executable, "-m", "tightfit.launcher", str(EXAMPLE), *given]


class Side:
    """A training process that is paused between its steps."""

    def __init__(self, command: list[str], cleanup: contextlib.ExitStack) -> None:
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.training = Training(command, self.folder)
        cleanup.callback(self.training.close)
        self.seconds: list[float] = []
        self.peak = 0
        self.advance(WARM_UP)

    def advance(self, steps: int = 1) -> float:
        try:
            seconds = self.training.advance(steps)
        except SystemExit:
            sys.exit((self.folder / "console.txt").read_text()[-2000:])
        self.peak = max(self.peak, resident_peak(self.training.process.pid))
        return seconds

    def finish(self) -> None:
        self.training.send(signal.SIGCONT)
        while self.training.process.poll() is None:
            self.peak = max(self.peak, resident_peak(self.training.process.pid))
            time.sleep(0.02)
        if self.training.process.returncode:
            sys.exit((self.folder / "console.txt").read_text()[-2000:])

    def losses(self) -> list[float]:
        return [json.loads(line)["loss"] for line in (self.folder / "run/metrics.jsonl").read_text().splitlines()]


def compare(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as cleanup:
        trainer = [sys.executable, str(Path(__file__).resolve()), *sys.argv[1:], "--data", args.data, "--trainer"]
        plain = Side([*trainer, "plain"], cleanup)
        budget = args.budget or (f"{int(0.33 * plain.peak / MIB)}MiB" if args.kind == "full" else None)
        sides = {
            "Trainer": plain,
            "Trainer, gradient checkpointing": Side([*trainer, "checkpointing"], cleanup),
            "launch" + f" budget={budget}" * bool(budget): Side(our_command(args, budget), cleanup),
        }
        for _ in range(args.pairs):
            for side in sides.values():
                side.seconds.append(side.advance())
        print(f"{args.model}, {args.kind}, {args.batch_size} x {args.context} tokens, {args.threads} threads\n")
        print("| | peak, MiB | of the Trainer's | step, s | paired ratio | first loss | last loss |")
        print("|---|---|---|---|---|---|---|")
        for name, side in sides.items():
            side.finish()
            seconds = statistics.median(side.seconds)
            ratio = statistics.median(ours / theirs for ours, theirs in zip(side.seconds, plain.seconds, strict=True))
            print(
                f"| {name} | {side.peak / MIB:,.0f} | {side.peak / plain.peak:.0%} | {seconds:.2f} "
                f"| {ratio:.2f}x | {side.losses()[0]:.4f} | {side.losses()[-1]:.4f} |"
            )


def main() -> None:
    example = yaml.safe_load(EXAMPLE.read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=RATES)
    parser.add_argument("--budget")
    parser.add_argument("--pairs", type=int, default=5, help="timed steps of each side")
    parser.add_argument("--model", default=example["model.name"], help="a name on the hub, or an absolute path")
    parser.add_argument("--data", default=ROOT / example["data.path"])
    parser.add_argument("--context", type=int, default=256, help="rows are packed to this many tokens")
    parser.add_argument("--batch-size", type=int, default=example["batch_size"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trainer", choices=["plain", "checkpointing"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.data, args.steps = str(Path(args.data).resolve()), WARM_UP + args.pairs + 1
    (train_with_trainer if args.trainer else compare)(args)


if __name__ == "__main__":
    main()
