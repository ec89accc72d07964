"""Ways for a job's own process to go wrong. They live apart from the tests so that child processes can import them."""

import itertools
import os
import resource
import shutil
import signal
import time
import zlib

import torch
from torch import nn
from toy_jobs import Augmented, Points, mlp

from tightfit.engine.batches.iterator import Window
from tightfit.engine.control.controller import Controller
from tightfit.engine.saving import weights
from tightfit.engine.spec.errors import BudgetTooSmall


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def break_down():
    raise ValueError("the cause")


def die_at_disk_call(number):
    calls = itertools.count(1)

    def counted(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                kill_self()
            return function(*args, **kwargs)

        return call

    for module, name in ((zlib, "crc32"), (os, "fsync"), (os, "rename"), (shutil, "rmtree")):
        setattr(module, name, counted(getattr(module, name)))


def die_while_weights_are_written():
    weights._describe = lambda *_: kill_self()


class KillsItsWorker(Points):
    def __getitem__(self, index):
        if index == 17 and torch.utils.data.get_worker_info():
            time.sleep(1)  # for the batches before this one to arrive
            kill_self()
        return super().__getitem__(index)


def limit_file_size():
    """Writes past 3000 bytes fail as on a full disk: in part, and then with an error."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


def refuse_from_now_on():
    def check(self):
        raise BudgetTooSmall("budget is too small.", 1000 + int(os.environ["RANK"]))

    Controller.check = check


def read_no_batch_ahead():
    """As with batches of many megabytes."""
    Window.read_ahead.__defaults__ = (1,)


def signalled_model():
    os.kill(os.getpid(), signal.SIGTERM)
    return mlp()


class MarksItsReaders(Augmented):
    """Each process that reads it holds a pipe open for as long as it lives."""

    def __init__(self, pipe):
        super().__init__()
        self.pipe, self.marked = pipe, False

    def __getitem__(self, index):
        if not self.marked:
            self.marked = os.write(os.open(self.pipe, os.O_WRONLY), b"x")
        return super().__getitem__(index)


class Branching(nn.Module):
    """A batch uses one of two heads and never the third; the norms follow two different rules."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None))
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))
        self.large = nn.Parameter(torch.zeros(600_000))  # more than a bucket

    def forward(self, x):
        return self.heads[int(x[0, 0] > 0)](self.stem(x)) * (1 + self.large[::100_000].sum())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("seen", torch.zeros(6))
        self.register_buffer("unversioned", torch.zeros(6))
        self.register_buffer("cache", None, persistent=False)
        self.frozen = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, x):
        for total in (self.seen, self.unversioned.data, self.frozen):
            total += x.sum(0)
        self.cache = torch.zeros(1 + int(os.environ["RANK"]))
        return self.body(x + self.seen + self.unversioned + self.frozen)


class Spoiled(Points):
    def __init__(self, count=22, unreadable=None):
        super().__init__(count)
        self.unreadable = unreadable

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError(f"sample {index} cannot be read")
        return super().__getitem__(index)


def spoiled_data(train=None, val=None):
    return {"train": Spoiled(22, train), "val": Spoiled(9, val)}


class Widening(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        wide = super().forward(x).repeat(1, 1, 2**12)
        return torch.cat([wide, wide], 1).mean(1)[:, :4]


def longer_in_validation():
    def rows(length):
        return [(torch.ones(length, 4), 0)] * 8

    return {"train": rows(1), "val": rows(1) + rows(200) + rows(300)}
