"""Tiny jobs for the loop's tests, and ways to run them here or in processes of their own."""

import contextlib
import json
import multiprocessing
import os
import random
import socket
import sys
from functools import partial
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from tightfit.engine.commands.run import run_job
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.job import Job
from tightfit.engine.spec.options import MemoryOptions, Strategy
from tightfit.engine.training import schedules

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=0.01, fused=True)


def mlp(width=16):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))


def noisy_mlp(width=16):
    """Has buffers and draws random numbers, so a resume that forgets either goes astray."""
    return nn.Sequential(
        nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, width), nn.Linear(width, 3)
    )


class Summing(nn.Module):
    """Its state depends on the batches that its process has seen."""

    def __init__(self):
        super().__init__()
        self.body, self.total = mlp(), 0.0

    def forward(self, x):
        self.total += x.sum().item()
        return self.body(x + self.total / 10)


class Points(Dataset):
    def __init__(self, count=22):
        self.inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
        self.labels = self.inputs[:, :3].argmax(1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Augmented(Points):
    """Draws from all three global generators."""

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + float(numpy.random.rand())
        return self.inputs[index] + 0.1 * noise, self.labels[index]


class Streamed(IterableDataset):
    def __init__(self, kind=Points):
        self.points = kind()

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


def with_validation():
    return {"train": Points(), "val": Points(9)}


def memory(strategy="none", budget="auto", **options):
    return MemoryOptions(Strategy(strategy, **options), parse_budget(budget), device="cpu")


def toy(folder, **keys):
    defaults = {
        "command": "train",
        "name": "toy",
        "model": mlp,
        "data": Points,
        "optimizer": SGD,
        "scheduler": schedules.constant,
        "loss": nn.CrossEntropyLoss,
        "memory": memory(),
        "batch_size": 4,
        "steps": 4,
        "shuffle": False,
        "threads": 1,
    }
    return Job(folder=Path(folder), **(defaults | keys))


def noisy(folder, **keys):
    """Everything that a checkpoint must hold matters to this job, whose 9 steps cross an epoch's end."""
    defaults = {
        "model": noisy_mlp,
        "data": Augmented,
        "optimizer": ADAMW,
        "scheduler": partial(schedules.step, 2, 0.7),
        "shuffle": True,
        "steps": 9,
    }
    return toy(folder, **(defaults | keys))


def run(job):
    threads = torch.get_num_threads()
    try:
        return run_job(job)
    finally:
        torch.set_num_threads(threads)


def trained(job):
    """The weights of a job that must succeed."""
    result = run(job)
    assert result.status == "ok", result.error
    return weights(job.folder)


def weights(folder):
    files = sorted((folder / "weights").glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def metric(folder, name):
    return [json.loads(line).get(name) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def assert_identical(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def assert_close(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=1e-4, atol=2e-6)


def _in_child(job, environment, prepare):
    os.setpgid(0, 0)
    os.environ.update(environment)
    torch.set_num_threads(1)
    if prepare is not None:
        prepare()
    sys.exit(run_job(job).exit_code)


def run_apart(job, processes=1, prepare=None):
    """Exit codes by rank. The processes fork from a server that has imported torch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tightfit.engine.commands.run", "torch._dynamo"])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(processes)}
    children = [
        context.Process(target=_in_child, args=(job, shared | {"RANK": str(rank)}, prepare))
        for rank in range(processes)
    ]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(600)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.is_alive():
                child.kill()


def free_port():
    """One below those that the kernel hands to connections, of which any could take it before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_768)))
            return probe.getsockname()[1]


def after_steps(count, action, rank=None):
    """Make this process call ``action`` once step ``count`` is recorded; pass it to ``run_apart`` as ``prepare``."""
    from tightfit.engine.training.loop import Loop

    record = Loop._record

    def recording(self, *arguments):
        record(self, *arguments)
        if self._state.step == count and rank in (None, int(os.environ["RANK"])):
            action()

    Loop._record = recording


def signal_group(number):
    """As a terminal does: the job and its loader workers all get it."""
    os.killpg(os.getpid(), number)
