"""Profiling leaves no mark: whatever a loss function changes, it changes once per step, as in a plain loop."""

import contextlib
import itertools
import random
import threading
import warnings
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from tightfit.engine import fit
from tightfit.engine.profiling.reachable import reachable_outside
from tightfit.engine.profiling.rollback import Rollback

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
@pytest.mark.parametrize("takes", [True, False])
def test_a_loss_that_takes_from_an_iterator_is_warned(make, takes):
    model, iterator = nn.Linear(2, 2), make()
    rollback = Rollback(SimpleNamespace(interceptor=SimpleNamespace(paused=torch.no_grad), ledger=None), model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with rollback.trial(forward := lambda: takes and next(iterator)):
            forward()
    assert ["Call next() outside" in str(warning.message) for warning in caught] == [True] * takes


def test_state_that_is_shared_with_a_thread_or_a_loader_is_not_turned_back():
    class Logger:
        def __init__(self):
            self.pending, self.writer = [], threading.Thread()

    logger, batches, history = Logger(), iter(torch.utils.data.DataLoader(range(3))), []
    found = {id(item) for item in reachable_outside(nn.Identity(), lambda: (logger, batches, history))}
    assert [id(item) in found for item in (logger.pending, vars(batches), history)] == [False, False, True]
