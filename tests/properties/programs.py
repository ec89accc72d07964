"""A training script as plain data, and the three ways to run it: as it is, and under each form of ``fit``."""

import contextlib
from collections import UserDict
from dataclasses import dataclass
from functools import partial

import torch
from properties.layers import VOCABULARY, Tagger
from torch import nn, optim
from torch.nn import functional as F

from tightfit.engine import fit

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05),
    "nesterov": partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    # With momentum, torch's own kernel fails on a weight whose first gradient comes late.
    "fused sgd": partial(optim.SGD, lr=0.05, weight_decay=0.01, fused=True),
    "adamw": partial(optim.AdamW, lr=0.01),
    "fused adamw": partial(optim.AdamW, lr=0.01, fused=True),
    "foreach amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "rmsprop": partial(optim.RMSprop, lr=0.002, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, lr=0.02),
    "adafactor": partial(optim.Adafactor, lr=0.01),
}


@dataclass
class Record:
    tokens: torch.Tensor
    labels: torch.Tensor


# How to put tokens and labels in a batch, and how the loss takes them out.
CONTAINERS = {
    "tuple": (lambda tokens, labels: (tokens, labels), lambda batch: batch),
    "popped dict": (lambda *pair: dict(zip("xy", pair, strict=True)), lambda batch: (batch["x"], batch.pop("y"))),
    "user dict": (lambda tokens, labels: UserDict(x=tokens, y=labels), lambda batch: batch.values()),
    "dataclass": (Record, lambda batch: (batch.tokens, batch.labels)),
    "changed in place": (lambda tokens, labels: [tokens + 1, labels], lambda batch: (batch[0].sub_(1), batch[1])),
}


@dataclass(frozen=True)
class Program:
    layers: tuple[str, ...]
    shapes: tuple[tuple[int, int], ...]  # each step's rows and length
    width: int = 32
    is_tied: bool = False
    optimizer: str = "sgd"
    has_groups: bool = False
    has_schedule: bool = False
    container: str = "tuple"
    accumulate: int = 1
    clip_norm: float | None = None
    autocast: bool = False
    validates_every: int | None = None
    has_classes_second: bool = False

    def build(self):
        torch.manual_seed(0)
        model = Tagger(self.layers, self.width, self.is_tied)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if self.optimizer.startswith("fused"):  # whose kernels ignore strides, so the plain loop would be no reference
            for weight in weights:
                weight.data = weight.data.contiguous()
        groups = [{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.003}]
        optimizer = OPTIMIZERS[self.optimizer](groups if self.has_groups else weights)
        return model, optimizer

    def batches(self, step):
        draw, shape = torch.Generator().manual_seed(step), self.shapes[step]
        for _ in range(self.accumulate):
            tokens, labels = (torch.randint(VOCABULARY, shape, generator=draw) for _ in range(2))
            labels[:, 1::3] = -100
            yield CONTAINERS[self.container][0](tokens, labels)

    def loss(self, model, batch):
        tokens, labels = CONTAINERS[self.container][1](batch)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            if self.has_classes_second:
                return F.cross_entropy(model(tokens).transpose(1, 2), labels)
            return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def own_step(program, model, optimizer, batches):
    losses = []
    for batch in batches:
        loss = program.loss(model, batch)
        (loss / program.accumulate).backward()
        losses.append(loss.item())
    if program.clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), program.clip_norm, foreach=False)
    optimizer.step()
    optimizer.zero_grad()
    return losses


@contextlib.contextmanager
def plainly(program, model, optimizer, has_fast_path=True):
    """Beside ``fitted.step`` a transformer layer validates by the operators that it trains by, not by its fast path."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(has_fast_path)
    try:
        yield partial(own_step, program, model, optimizer)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextlib.contextmanager
def around_the_script(program, model, optimizer, **options):
    with fit(model, **options):
        yield partial(own_step, program, model, optimizer)


@contextlib.contextmanager
def by_fitted_step(program, model, optimizer, **options):
    with fit(model, optimizer, accumulate=program.accumulate, clip_norm=program.clip_norm, **options) as fitted:
        yield lambda batches: [fitted.step(program.loss, model, batch).item() for batch in batches]


def train(program, form, **options):
    """All that a user could look at afterwards."""
    model, optimizer = program.build()
    schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5) if program.has_schedule else None
    losses, validations = [], []
    with form(program, model, optimizer, **options) as take_step:
        for step in range(len(program.shapes)):
            losses += take_step(program.batches(step))
            if schedule:
                schedule.step()
            if program.validates_every and (step + 1) % program.validates_every == 0:
                with torch.no_grad():
                    validations.append(program.loss(model.eval(), next(program.batches(0))).item())
                model.train()
    return {
        "losses": losses,
        "validations": validations,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "generator": torch.get_rng_state(),
    }
