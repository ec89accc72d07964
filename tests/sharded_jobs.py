"""For tests across processes: models that are awkward to divide, and a way to run many jobs in the same processes."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_jobs import free_port, mlp, run, run_apart

from tightfit.engine.distributed.ranks import Ranks
from tightfit.engine.training import session

WIDTH = 256  # A square weight of this side is cut among up to four processes.
wide = partial(mlp, WIDTH)


def deep():
    return nn.Sequential(nn.Linear(6, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(8)), nn.Linear(WIDTH, 3))


class Awkward(nn.Module):
    """Its weights are tied, frozen, unused, used by some batches, reached twice, and laid out in every way."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.tied, self.again, self.twice, self.frozen, self.unused = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.again.weight = self.tied.weight
        self.frozen.requires_grad_(False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / WIDTH)
        self.with_gaps = nn.Parameter(torch.randn(WIDTH, 8)[:, :3])
        self.precise = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
        self.on_the_same_memory = nn.Parameter(self.first.bias.data)
        self.table = nn.Embedding(WIDTH, WIDTH, sparse=True)

    def forward(self, x):
        choice = int(x[0, :3].argmax())
        h = self.first(x) + self.on_the_same_memory + self.table(x.argmax(1))
        h = self.again(self.frozen(self.tied(h).tanh()))
        for _ in range(2):
            h = checkpoint(self.twice, h, use_reentrant=True).tanh()
        layers = [self.experts[choice], lambda h: h @ self.transposed]
        for layer in layers if x[0, 4] > 0 else reversed(layers):
            h = h + layer(h)
        return self.last((h * self.precise).float()) + h @ self.with_gaps / WIDTH


class SharesGradients(nn.Module):
    """Autograd gives two weights views of one gradient, which the layers before them have yet to read."""

    def __init__(self):
        super().__init__()
        self.body, self.last = deep()[:-1], nn.Linear(WIDTH, 3)
        self.one, self.other = (nn.Parameter(torch.zeros(WIDTH * WIDTH)) for _ in range(2))  # a bucket each

    def forward(self, x):
        h = self.body(x[:1]).repeat(WIDTH, 1)
        h = h + self.one.view(h.shape) + self.other.view(h.shape)
        return self.last(h.tanh())[: len(x)]


class NotesExchanges(nn.Module):
    """As backward reaches its first layer, it writes down how many all-reduces have started in that pass."""

    def __init__(self, folder):
        super().__init__()
        self.body, self.file = deep(), folder / f"exchanges-{os.environ['RANK']}"

    def forward(self, x):
        before, h = len(STARTED), self.body[0](x)
        if h.requires_grad:
            h.register_hook(lambda _: self.file.write_text(str(len(STARTED) - before)) and None)
        return self.body[1:](h)


STARTED = []


def count_exchanges():
    all_reduce = dist.all_reduce

    def counted(tensor, *args, async_op=False, **kwargs):
        STARTED.extend([tensor.nbytes] * async_op)
        return all_reduce(tensor, *args, async_op=async_op, **kwargs)

    dist.all_reduce = counted


def matrices():
    return nn.Sequential(*(nn.Linear(*sides, bias=False) for sides in [(6, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)]))


def lazy():
    return nn.Sequential(nn.LazyLinear(WIDTH), nn.Tanh(), nn.LazyLinear(WIDTH), nn.LazyLinear(3))


class Magnified(nn.Module):
    """A loss that overflows fp16 until the loss scale has come down."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, output, target):
        return self.factor * nn.functional.cross_entropy(output, target)


class FailsOnOneProcess(nn.Module):
    """In the middle of the third step's backward, when some buckets have been sent."""

    def __init__(self):
        super().__init__()
        self.body = deep()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = self.body[:5](x)
        if self.calls > 3 and os.environ.get("RANK") == "1":
            h.register_hook(_fail)
        return self.body[5:](h)


def _fail(gradient):
    raise ValueError("the cause")


def note_listening_addresses(folder):
    sockets = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(link))
    tables = (Path(f"/proc/net/{name}").read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table]
    listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    (folder / f"listening-{os.environ['RANK']}").write_text(" ".join(listening))


def share_one_gpu():
    join = Ranks.join
    Ranks.join = lambda ranks, cuda: join(ranks, cuda=False)
    session.name_for_process = lambda *_: "cuda:0"


def run_together(jobs, processes, prepare=None):
    """Each job leaves its result in its folder. Starting the processes once saves most of the time."""
    ports = [free_port() for _ in jobs]
    run_apart(jobs[-1], processes, partial(_run_each, jobs[:-1], ports, prepare))


def _run_each(jobs, ports, prepare):
    if prepare:
        prepare()
    for job, port in zip(jobs, ports, strict=False):
        os.environ["MASTER_PORT"] = str(port)
        run(job)
    os.environ["MASTER_PORT"] = str(ports[-1])
