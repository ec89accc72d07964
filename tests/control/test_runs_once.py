"""Tracing leaves no mark: whatever a loss function changes, it changes once per step, as in a plain loop."""

import contextlib
import itertools
import os
import random
import subprocess
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness import assert_identical, train_fitted, train_plain
from torch import nn
from toy_jobs import Points, mlp, toy, trained
from toy_jobs import assert_identical as assert_same_weights

from tightfit.engine import fit
from tightfit.engine.profiling.forking import call_in_fork

CALLS = 0


class Centred(nn.Module):
    """A criterion that binds its buffer anew, as DINO's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, y):
        loss = (y - self.centre).square().mean()
        self.centre = 0.5 * self.centre + y.detach().mean(0)
        return loss


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    uses: int = 0


def head_outside(model):
    head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return lambda x: head(model(x)).square().mean(), lambda: [head.state_dict(), head[0].weight.grad]


def head_in_a_reentrant_checkpoint(model):
    head = nn.Linear(4, 4)
    return lambda x: torch.utils.checkpoint.checkpoint(head, model(x), use_reentrant=True).sum(), lambda: head.bias.grad


def weight_that_only_the_graph_shows(model):
    hidden = threading.local()
    hidden.scale = torch.ones(4, requires_grad=True)
    return lambda x: (model(x) * hidden.scale).sum(), lambda: hidden.scale.grad


def sparse_gradient_outside(model):
    table = nn.Embedding(3, 4, sparse=True)
    table(torch.tensor([0])).sum().backward()
    return lambda x: (model(x) * table(torch.tensor([1]))).sum(), lambda: table.weight.grad.to_dense()


def weight_stepped_by_its_hook(model):
    scale = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.Adam([scale], 0.1)
    scale.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
    return lambda x: (model(x) * scale).square().mean(), lambda: scale


def lazy_head_outside(model):
    head = nn.LazyLinear(2)
    return lambda x: (head(model(x)) * torch.rand(2)).sum(), head.state_dict


def criterion_with_state(model):
    criterion = Centred()
    return lambda x: criterion(model(x)), criterion.state_dict


def counters(model):
    global CALLS
    CALLS, step, history, sums, chance = 0, 0, [], numpy.zeros(2), random.Random(0)

    class Schedule:
        calls = 0

        def weight(self):
            Schedule.calls += 1
            return Schedule.calls

    def loss(x, schedule=Schedule()):  # noqa: B008
        global CALLS
        nonlocal step
        step, CALLS = step + 1, CALLS + 1
        sums[0] += chance.random()
        history.append(step)
        return model(x).square().mean() / (step + CALLS + schedule.weight() + sums[0])

    return loss, lambda: [step, CALLS, Schedule.calls, history, sums]


def reshaped_buffers(model):
    model.register_buffer("seen", torch.zeros(0))
    model.register_buffer("turned", torch.arange(6.0).view(2, 3))
    model.register_buffer("graph", torch.eye(4).to_sparse(), persistent=False)

    def loss(x):
        model.seen.resize_(len(model.seen) + 2)[-2:] = x[0, :2]
        model.turned.t_().unsqueeze_(0).squeeze_(0)
        model.graph.mul_(0.5)
        return model(x).mean() * model.seen.sum() * model.turned[0].sum()

    return loss, lambda: model.graph.to_dense()


def hook_added_once(model):
    state = SimpleNamespace(is_hooked=False)

    def loss(x):
        if not state.is_hooked:
            state.is_hooked = True
            model[0].weight.register_hook(lambda gradient: gradient / 2)
        return model(x).square().mean()

    return loss, lambda: None


def train(case, is_fitted, wrap=lambda x: x, first=nn.Linear):
    torch.manual_seed(0)
    model = nn.Sequential(first(4, 4), nn.Tanh(), nn.Linear(4, 4))
    optimizer, (loss, state) = torch.optim.SGD(model.parameters(), 0.1), case(model)
    losses, batches = [], [torch.randn(rows, 4) for rows in (3, 3, 5)]
    with fit(model, optimizer, strategy="none") if is_fitted else contextlib.nullcontext() as fitted:
        for batch in map(wrap, batches):
            losses.append(fitted.step(loss, batch) if fitted else loss(batch))
            if not fitted:
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
    return losses, model.state_dict(), state(), batches, torch.get_rng_state()


def assert_as_plain(*case, **options):
    torch.testing.assert_close(train(*case, True, **options), train(*case, False, **options), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        head_outside,
        head_in_a_reentrant_checkpoint,
        weight_that_only_the_graph_shows,
        sparse_gradient_outside,
        weight_stepped_by_its_hook,
        lazy_head_outside,
        criterion_with_state,
        counters,
        reshaped_buffers,
        hook_added_once,
    ],
)
def test_state_ends_as_in_a_plain_loop(case):
    assert_as_plain(case)


def count_use(batch):
    batch.uses += 1
    return batch.x * batch.uses


BATCHES = {
    "popped from a dict": (lambda x: {"x": x}, lambda batch: batch.pop("x")),
    "popped from a UserDict": (lambda x: UserDict(x=x), lambda batch: batch.pop("x")),
    "popped from a nested list": (lambda x: ({"x": [x]},), lambda batch: batch[0]["x"].pop()),
    "a field in slots": (Slotted, count_use),
    "scaled in place": (lambda x: x, lambda x: x.mul_(2)),
    "reshaped in place": (lambda x: x, lambda x: x.unsqueeze_(0).squeeze(0)),
    "an index that would run out": (lambda x: (x, torch.tensor(0)), lambda b: b[0] * b[0][:2][b[1].add_(1)]),
    "an array": (lambda x: x.numpy().copy(), lambda array: torch.tensor(array.__imul__(2))),
}


@pytest.mark.parametrize(("wrap", "take"), BATCHES.values(), ids=BATCHES)
def test_a_loss_may_change_its_batch(wrap, take):
    assert_as_plain(lambda model: (lambda batch: model(take(batch)).square().mean(), lambda: None), wrap=wrap)


def test_the_pass_that_shapes_a_lazy_model_leaves_the_batch_alone():
    def case(model):
        return lambda batch: model(batch.pop("x").mul_(2)).square().mean(), lambda: None

    assert_as_plain(case, wrap=lambda x: {"x": x}, first=lambda _, width: nn.LazyLinear(width))


def test_a_graph_from_outside_the_loss_function_is_left_for_the_real_pass():
    def case(model):
        generator = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        made.append(generator)
        return lambda batch: model(batch.x).sum(), lambda: generator[0].weight.grad

    made = []
    assert_as_plain(case, wrap=lambda x: SimpleNamespace(x=made[-1](x)))


ITERATORS = {
    "list": lambda: iter([0] * 20),
    "generator": lambda: (number for number in range(20)),
    "count": itertools.count,
    "wrapped": lambda: enumerate(zip(range(20), itertools.repeat(0), strict=False)),
    "loader": lambda: iter(torch.utils.data.DataLoader(range(20))),
}


@pytest.mark.parametrize("make", ITERATORS.values(), ids=ITERATORS)
def test_a_loss_may_take_from_an_iterator(make):
    def case(model):
        iterator = make()
        return lambda x: (next(iterator), model(x).square().mean())[1], lambda: next(iterator)

    assert_as_plain(case)


class Drawing(nn.Linear):
    """Its output is scaled by whatever ``draw`` gives at each call."""

    def __init__(self, draw):
        super().__init__(4, 2)
        self.draw = draw

    def forward(self, x):
        return super().forward(x) / (1 + self.draw())


def counted_in(array):
    def draw():
        array[0] += 1
        return float(array[0])

    return draw


def from_a_file(folder, stack):
    (folder / "numbers").write_text("".join(f"{number}\n" for number in range(20)))
    file = stack.enter_context((folder / "numbers").open("rb", buffering=0))
    return lambda: int(file.readline())


def from_a_pipe(folder, stack):
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.write(writing, bytes(range(20)))
    os.close(writing)
    return lambda: os.read(reading, 1)[0]


def from_a_thread(folder, stack):
    pool, numbers = stack.enter_context(ThreadPoolExecutor(1)), itertools.count()
    pool.submit(int).result()
    return lambda: pool.submit(next, numbers).result()


def by_a_log(folder, stack):
    log = stack.enter_context((folder / "log").open("wb", buffering=0))
    return lambda: log.write(b"x") * (folder / "log").stat().st_size


DRAWS = {
    "generator": lambda *_: (number for number in range(20)).__next__,
    "array": lambda *_: counted_in(numpy.zeros(5_000_000, "f4")),
    "memmap": lambda folder, _: counted_in(numpy.memmap(folder / "bank", "f4", "w+", shape=8)),
    "file": from_a_file,
    "pipe": from_a_pipe,
    "thread": from_a_thread,
    "log": by_a_log,
}


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_a_dry_run_leaves_no_mark(make, tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit.engine.profiling.forking._STALLED_SECONDS", 1)
    batches = [(torch.randn(3, 4), torch.tensor([0, 1, 1]))] * 3
    with contextlib.ExitStack() as stack:
        plain = train_plain(lambda: Drawing(make(tmp_path, stack)), batches)
        assert_identical(train_fitted(lambda: Drawing(make(tmp_path, stack)), batches, "none"), plain)


def test_a_dry_run_does_not_write_to_the_buffers_that_have_left():
    def build():
        return nn.Sequential(nn.Linear(4, 4096), nn.BatchNorm1d(4096), *(nn.Linear(4096, 4096) for _ in range(2)))

    batches = [(torch.randn(3, 4), torch.tensor([0, 1, 1]))] * 2
    run = train_fitted(build, batches, "offload")
    assert run.controller.findings is not None
    assert_identical(run, train_plain(build, batches))


def test_a_fork_draws_what_this_process_will():
    assert call_in_fork(random.random) == random.random()


def test_a_fork_may_wait_for_a_program(monkeypatch):
    monkeypatch.setattr("tightfit.engine.profiling.forking._STALLED_SECONDS", 1)
    assert call_in_fork(lambda: subprocess.run(["sleep", "2.5"]).returncode) == 0


class Counting(nn.Module):
    """It writes to its batch, and its output depends on how often it was called."""

    def __init__(self):
        super().__init__()
        self.inner, self.calls = mlp(), itertools.count(1)

    def forward(self, x):
        return self.inner(x.div_(2)) / next(self.calls)


@pytest.mark.parametrize("keys", [{"workers": 1}, {"metrics": {"accuracy": None}}], ids=["workers", "metrics"])
def test_a_job_calls_its_model_only_to_train_and_to_validate(tmp_path, keys):
    job = partial(toy, model=Counting, data=lambda: {"train": Points(), "val": Points()}, microbatches=2, steps=3)
    assert_same_weights(trained(job(tmp_path / "with", **keys)), trained(job(tmp_path / "without")))


def test_a_dry_run_hands_on_how_a_hugging_face_model_counts_its_labels(tmp_path):
    transformers, modes = pytest.importorskip("transformers"), []

    def build():
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, use_cache=False, **shape))
        model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
        return model

    rows = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 8
    trained(toy(tmp_path, model=build, data=lambda: rows, batch_size=4, microbatches=2, steps=1))
    assert modes == [True, True]
