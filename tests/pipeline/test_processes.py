"""Whole jobs on three real stage processes, against the same jobs in one process.

Run as a script, this file imports what is needed once, and forks the stages, which then run every job.
"""

import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import toy_text
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tightfit.engine.commands.run import run_job
from tightfit.engine.compat.compiler import import_compiler
from tightfit.engine.pipeline.running import links
from tightfit.engine.profiling.forking import call_in_fork
from tightfit.engine.spec.job import AdaScaleOptions, Job
from tightfit.engine.spec.options import MemoryOptions, Strategy
from tightfit.engine.training import schedules

STAGES = 3


class Tagger(nn.Module):
    """A tie from the first stage to the last, a skip and a mask across all, batch norm and an in-place ReLU."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.embedding = nn.Embedding(12, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(8, 8, 1, bias=False), nn.BatchNorm1d(8)) for _ in range(4)
        )
        self.head = nn.Linear(8, 12, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        mask, skip = tokens > 0, self.embedding(tokens)
        x = skip.transpose(1, 2) * 2
        for index, block in enumerate(self.blocks):
            x = block(x)
            if self.fault and index == 1 and tokens.shape == (2, 10):  # the third micro-batch of step 2
                x = self.fault(self, x)
        logits = self.head(((x.transpose(1, 2) + skip) * mask[..., None]).mean(1))
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


class Sentences(list):
    @staticmethod
    def collate_fn(items):
        return {"tokens": pad_sequence(items, batch_first=True), "labels": torch.stack([item[0] for item in items])}


def sentences():
    """Batches of 10, 10 and 2, each of another length."""
    draw = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 12, (4 + index // 3,), generator=draw) for index in range(22)]
    return {"train": Sentences(rows), "val": Sentences(rows[:13])}


class Jittered(Sentences):
    """The later stages' copies of a batch keep growing, as unseeded crops might."""

    calls = 0

    def collate_fn(self, items):
        batch, self.calls = Sentences.collate_fn(items), self.calls + 1
        return batch | {"tokens": F.pad(batch["tokens"], (0, self.calls * int(os.environ["RANK"])))}


def jittered_sentences():
    return Jittered(sentences()["train"])


def fill_the_process(model, x):
    """The middle stage finds its budget spent when its next message comes."""
    receive = links.Links.receive

    def receive_when_full(self, side, size):
        links.Links.receive, limits = receive, self._controller.limits
        limits.process.size = 1
        limits._device.confine(1, 1)
        return receive(self, side, size)

    if os.environ["RANK"] == "1":
        links.Links.receive = receive_when_full
    return x


def frozen_start():
    model = Tagger()
    model.embedding.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    return model


STRAYING = partial(Tagger, lambda model, x: x + model.embedding.weight.mean())
JOBS = {
    "gpipe": {"save_every": 2},
    "1f1b, adascale": {
        "strategy": {"schedule": "1f1b", "checkpoint": "never", "balance": "time"},
        "adascale": AdaScaleOptions(),
        "accumulate": 2,
        "steps": 2,
    },
    "a frozen stage, clipped, in bf16": {
        "strategy": {"checkpoint": "always"},
        "model": frozen_start,
        "clip_norm": 0.05,
        "precision": "bf16",
        "steps": 1,
    },
    "fine-tuning": {
        "strategy": {"balance": (1, 2, 1)},
        "model": toy_text.Causal,
        "data": toy_text.causal_data,  # whose rows have from none to six labels
        "batch_size": 8,
        "steps": 2,
        "param_groups": ({"match": "head.*", "lr": 0.5}, {"match": "blocks.*.1.*", "weight_decay": 0.5}),
        "metrics": {"f1": None, "perplexity": None},
        "eval_every": 1,
        "keep_best": "val_f1",
    },
}
OTHER_JOBS = {
    "resumed": {"strategy": {"balance": (1, 1, 4)}},
    "plan": {"command": "plan"},
    "eval": {"command": "eval"},
    "full while receiving": {"model": partial(Tagger, fill_the_process)},
    "refused late in 1f1b": {"model": STRAYING, "strategy": {"schedule": "1f1b"}},
}
SLOW_JOBS = {
    "other lengths in each process": {"data": jittered_sentences, "steps": 6},
    "refused late": {"model": STRAYING},
}


def make_job(root, name, strategy_name):
    changes = dict((JOBS | OTHER_JOBS | SLOW_JOBS)[name])
    options = {"stages": STAGES, "balance": (2, 2, 2), **changes.pop("strategy", {})}
    strategy = Strategy("gpipe", **options) if strategy_name == "gpipe" else Strategy("none")
    job = Job(
        command="train",
        folder=root / name,
        name="tagger",
        model=Tagger,
        data=sentences,
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
        scheduler=schedules.constant,
        loss=nn.CrossEntropyLoss,
        memory=MemoryOptions(strategy, device="cpu", spill_dir=str(root / "spill")),
        batch_size=10,
        microbatches=4,
        steps=4,
        shuffle=False,
        resume=root / "gpipe/checkpoints/step-00000002" if name == "resumed" else None,
        weights=root / "gpipe/weights" if name == "eval" else None,
    )
    return replace(job, **changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return on_stages(tmp_path_factory.mktemp("pipeline"), JOBS | OTHER_JOBS)


@pytest.fixture(scope="module")
def slow_runs(tmp_path_factory):
    return on_stages(tmp_path_factory.mktemp("pipeline"), SLOW_JOBS)


def on_stages(root, names):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    with (root / "output.txt").open("w") as output:
        command = [sys.executable, __file__, str(root), *names]
        script = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        try:
            assert script.wait(timeout=300) == 0, (root / "output.txt").read_text()
        finally:
            if script.poll() is None:
                os.killpg(script.pid, signal.SIGKILL)
    return root


def outcome(folder):
    result = json.loads((folder / "result.json").read_text())
    assert result["status"] == "ok", result["error"]
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "steps": [[row["loss"], row.get("gain") or 0.0, row.get("grad_norm") or 0.0] for row in rows],
        "validation": [figures(row) for row in (*rows, result)],
        **{kind: tensors_in(folder / kind) for kind in ("weights", "best")},
    }


def figures(row):
    return {name: value for name, value in row.items() if name.startswith(("val_", "best_"))}


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("name", JOBS)
def test_three_stages_train_validate_and_save_as_one_process_does(runs, tmp_path, name):
    run_job(make_job(tmp_path, name, "none"))
    torch.testing.assert_close(outcome(runs / name), outcome(tmp_path / name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("schedule", ["gpipe", pytest.param("1f1b", marks=pytest.mark.slow)])
def test_one_stage_needs_no_other_process(runs, tmp_path, schedule):
    job = make_job(tmp_path, "gpipe", "none")
    run_job(replace(job, memory=replace(job.memory, strategy=Strategy("gpipe", balance="size", schedule=schedule))))
    torch.testing.assert_close(outcome(job.folder), outcome(runs / "gpipe"), rtol=1e-4, atol=1e-5)


def test_a_fine_tune_has_its_metrics_at_each_validation_and_its_best_weights(runs):
    tuned = outcome(runs / "fine-tuning")
    assert all(row["val_f1"] >= 0 and row["val_perplexity"] > 1 for row in tuned["validation"])
    assert tuned["best"].keys() == toy_text.Causal().state_dict().keys()


def test_saved_weights_score_as_they_did_in_their_run(runs):
    scored, trained = (json.loads((runs / name / "result.json").read_text()) for name in ("eval", "gpipe"))
    assert scored["val_loss"] == pytest.approx(trained["val_loss"]), scored["error"]


def test_a_run_resumes_under_another_cut(runs):
    torch.testing.assert_close(outcome(runs / "resumed"), outcome(runs / "gpipe"), rtol=1e-4, atol=1e-5)


def test_the_plan_shows_each_stage_and_the_idle_share(runs):
    plan = json.loads((runs / "plan" / "plan.json").read_text())
    units = [["embedding", "blocks.0"], ["blocks.1", "blocks.2"], ["blocks.3", "head"]]
    assert [stage["units"] for stage in plan["stages"]] == units
    assert [stage["weight_bytes"] // 4 for stage in plan["stages"]] == [96 + 80, 80 + 80, 80 + 96]
    assert all(stage["microbatch_seconds"] > 0 for stage in plan["stages"])
    assert plan["shared"] == ["embedding.weight"]
    assert "strategy.balance=[2,2,2], idle share 33%" in (runs / "output.txt").read_text()


@pytest.mark.parametrize(
    ("where", "name"),
    [("runs", "refused late in 1f1b"), pytest.param("slow_runs", "refused late", marks=pytest.mark.slow)],
)
def test_a_refusal_in_a_middle_stage_ends_the_whole_job_with_its_cause(request, where, name):
    result = json.loads((request.getfixturevalue(where) / name / "result.json").read_text())
    assert (result["status"], result["exit_code"], result["steps"]) == ("unsupported", 3, 1)
    assert "embedding.weight in stage 1" in result["error"]


@pytest.mark.slow
def test_stages_whose_copies_of_a_batch_differ_plan_together(slow_runs):
    assert len(outcome(slow_runs / "other lengths in each process")["steps"]) == 6


def test_a_stage_that_runs_out_of_budget_while_receiving_saves_with_the_others(runs):
    result = json.loads((runs / "full while receiving" / "result.json").read_text())
    assert (result["status"], result["steps"]) == ("infeasible", 1), result["error"]
    assert (runs / "full while receiving" / "checkpoints" / "step-00000001").is_dir()


def test_no_stage_unpickles_anything_from_another(runs):
    assert [json.loads((runs / f"unpickled{rank}.json").read_text()) for rank in range(STAGES)] == [[]] * STAGES


def test_the_tensors_would_all_arrive_under_the_rules_of_nccl(runs):
    """Gloo lets any transfer pass another. NCCL ends a rank's batch, on both sides, before it begins the next."""
    queues = [deque(json.loads((runs / f"batches{rank}.json").read_text())) for rank in range(STAGES)]
    assert any({"isend", "irecv"} <= {way for way, _, _ in batch} for batch in list(queues[1])[1:])

    def match_one():
        for rank, queue in enumerate(queues):
            for way, peer, size in queue[0] if queue else ():
                if way == "isend" and queues[peer] and ["irecv", rank, size] in queues[peer][0]:
                    queue[0].remove([way, peer, size])
                    queues[peer][0].remove(["irecv", rank, size])
                    return True
        return False

    while match_one():
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()
    assert not any(queues)


def record_batches(batches):
    """All but the envelopes, which never travel on NCCL."""
    start, from_buffer, envelopes = links._start, torch.frombuffer, {}

    def marked(buffer, **options):
        tensor = from_buffer(buffer, **options)
        envelopes[tensor.data_ptr()] = buffer
        return tensor

    def recorded(transfers):
        batch = [[t.op.__name__, t.peer, len(t.tensor)] for t in transfers if t.tensor.data_ptr() not in envelopes]
        batches.extend([batch] if batch else [])
        return start(transfers)

    links._start, torch.frombuffer = recorded, marked


def record_unpickling(calls):
    """Python audits each name that a pickle looks up. One without names would come through torch's own function."""

    def audit(event, names):
        # A dry run's findings come from the stage's own fork, through a pipe that nothing else can write to.
        if event == "pickle.find_class" and sys._getframe(1).f_code is not call_in_fork.__code__:
            calls.append(names)

    sys.addaudithook(audit)
    read = dist.distributed_c10d._tensor_to_object
    dist.distributed_c10d._tensor_to_object = lambda *args: calls.append("an object") or read(*args)


def run_stage(root, names, rank, ports):
    os.environ.update(RANK=str(rank), MASTER_PORT=str(ports.get()))
    record_batches(batches := [])
    record_unpickling(unpickled := [])
    for name in names:
        run_job(make_job(root, name, "gpipe"))
    (root / f"batches{rank}.json").write_text(json.dumps(batches))
    (root / f"unpickled{rank}.json").write_text(json.dumps(unpickled))


def run_stages(root, names):
    import_compiler()
    for name in ("tightfit.engine.pipeline.running.runner", "torchmetrics.text"):
        importlib.import_module(name)
    os.environ.update(WORLD_SIZE=str(STAGES), MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    context = multiprocessing.get_context("fork")
    ports = context.SimpleQueue()
    stages = [context.Process(target=run_stage, args=(root, names, rank, ports)) for rank in range(STAGES)]
    for stage in stages:
        stage.start()
    # Only now, since its thread would not survive a fork. The socket keeps it to this machine.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    for _ in stages:
        ports.put(store.port)
    for stage in stages:
        stage.join()
    return any(stage.exitcode for stage in stages)


if __name__ == "__main__":
    sys.exit(run_stages(Path(sys.argv[1]), sys.argv[2:]))
