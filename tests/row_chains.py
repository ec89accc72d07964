"""Losses and layers, as models write them, and a way to run one whole or in tiles."""

from contextlib import contextmanager
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from tightfit.engine.memory.select import select_device
from tightfit.engine.runtime.runtime import Runtime
from tightfit.engine.runtime.tiling.outline import Kind
from tightfit.engine.runtime.tiling.rule import Rule
from tightfit.engine.runtime.tiling.sweep import Sweep
from tightfit.engine.spec.options import MemoryOptions

# The width is odd, so that rows start at every alignment and end in a part of a vector.
SMALL = (3, 61, 8, 1003)  # samples, positions, features, classes


def plain(logits, labels, **options):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **options)


def weights(logits):
    return torch.linspace(0.3, 1.7, logits.shape[-1], device=logits.device)


def picked(scores, labels):
    return scores.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def scaled_in_place(logits, labels):
    scaled = logits.float() * 3
    scaled /= 7
    return plain(scaled, labels)


def masked(logits, labels):
    is_padding = torch.arange(logits.shape[-1], device=logits.device) >= logits.shape[-1] - 3
    return plain(logits.masked_fill(is_padding, -1e4), labels)


LOSSES = {
    "plain": plain,
    "uncast": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
    "summed": lambda z, y: plain(z, y, reduction="sum"),
    "per_token": lambda z, y: plain(z, y, reduction="none").square().mean(),
    "ignoring_zero": lambda z, y: plain(z, y.clamp(min=0), ignore_index=0),
    "shifted": lambda z, y: plain(z[..., :-1, :].contiguous(), y[:, 1:]),
    "shifted_after_cast": lambda z, y: plain(z.float()[:, 1:], y[:, :-1]),
    "shifted_scores": lambda z, y: -picked(z.float().log_softmax(-1)[:, :-1], y[:, 1:]).mean(),
    "cut_to_vocabulary": lambda z, y: plain(z[..., :-3], y),
    "soft_capped": lambda z, y: plain(torch.tanh(z / 3) * 3, y),
    "clamped": lambda z, y: plain(z.clamp(-2, 2), y),
    "masked": masked,
    "scaled_in_place": scaled_in_place,
    "smoothed": lambda z, y: plain(z, y, label_smoothing=0.1),
    "weighted": lambda z, y: plain(z, y, weight=weights(z)),
    "weighted_and_smoothed": lambda z, y: plain(z, y, weight=weights(z), label_smoothing=0.1),
    "z_loss": lambda z, y: plain(z, y) + 1e-2 * z.float().logsumexp(-1).square().mean(),
    "entropy": lambda z, y: (z.float().softmax(-1) * z.float().log_softmax(-1)).sum(-1).mean(),
}


def dice(logits, labels):
    probabilities = logits.softmax(1)
    truth = torch.zeros_like(logits).scatter_(1, labels.clamp(min=0)[:, None], 1)
    places = tuple(range(2, logits.dim()))
    return -((probabilities * truth).sum(places) / (probabilities.sum(places) + truth.sum(places))).mean()


def class_weights(logits):
    return torch.linspace(0.3, 1.7, logits.shape[1], device=logits.device)


# Of logits that have their classes in the second dimension.
CHANNEL_LOSSES = {
    "plain": F.cross_entropy,
    "summed": lambda z, y: F.cross_entropy(z, y, reduction="sum"),
    "per_voxel": lambda z, y: F.cross_entropy(z, y, reduction="none").square().mean(),
    "weighted": lambda z, y: F.cross_entropy(z, y, class_weights(z)),
    "tempered": lambda z, y: F.cross_entropy(z.float() / 3, y),
    "picked": lambda z, y: -z.float().log_softmax(1).gather(1, y.clamp(min=0)[:, None]).mean(),
    "most_likely": lambda z, y: z.softmax(1).amax(1).mean(),
    "smoothed": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "dice": lambda z, y: dice(z, y) + F.cross_entropy(z, y),
}


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, as peft computes it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.a, self.b = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        result = self.base(x)
        return (result + self.b(self.a(x.float())) * 2).to(result.dtype)


class Gated(nn.Module):
    def __init__(self, width, inner, layer=nn.Linear):
        super().__init__()
        self.gate, self.up, self.down = layer(width, inner), layer(width, inner), layer(inner, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Halves(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.gelu(gate) * up


# Each maps rows of one width to the same, by way of wider ones.
MLPS = {
    "plain": lambda width, inner: nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)),
    "in_place": lambda width, inner: nn.Sequential(nn.Linear(width, inner), nn.ReLU(True), nn.Linear(inner, width)),
    "gated": Gated,
    "adapted": lambda width, inner: Gated(width, inner, Adapted),
    "halves": lambda width, inner: nn.Sequential(nn.Linear(width, inner), Halves(), nn.Linear(inner // 2, width)),
    "normed": lambda width, inner: nn.Sequential(
        nn.Linear(width, inner), nn.Mish(), nn.LayerNorm(inner), nn.Linear(inner, width)
    ),
    "rms_normed": lambda width, inner: nn.Sequential(
        nn.Linear(width, inner), nn.RMSNorm(inner), nn.Linear(inner, width)
    ),
    "deep": lambda width, inner: nn.Sequential(
        nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, inner), nn.Softplus(), nn.Linear(inner, width)
    ),
}


@contextmanager
def noting_sweeps():
    """Gives a list that gets, for each sweep that runs, the names of its operators."""
    seen, evaluate = [], Sweep._evaluate

    def noting(sweep, *args):
        seen.append([node.event.info.base for node in sweep.nodes if node.event])
        return evaluate(sweep, *args)

    with mock.patch.object(Sweep, "_evaluate", noting):
        yield seen


@contextmanager
def runtime_on(classes=SMALL[-1], device="cpu", products=False, tiles=32, rule=None):
    """With ``classes`` None and no ``rule``, nothing runs in tiles."""
    backend = select_device(device)
    runtime = Runtime(backend, backend.open_tier(MemoryOptions()))
    runtime.interceptor.tiler.follow(
        rule or (classes and Rule(frozenset({classes, classes - 3}), 2**40, products, tiles))
    )
    try:
        with runtime.on():
            yield runtime
    finally:
        runtime.close(keep_tensors=True)


def head(shape=SMALL, device="cpu"):
    samples, positions, features, classes = shape
    torch.manual_seed(0)
    layer = torch.nn.Linear(features, classes).to(device)
    inputs = (3 * torch.randn(samples, positions, features)).to(device).requires_grad_()
    labels = torch.randint(classes - 3, (samples, positions))
    labels[:, ::5] = -100
    return layer, inputs, labels.to(device)


def run(loss_of, in_tiles, autocast=None, shape=SMALL, device="cpu", **rule):
    """The loss and the gradients, and the tensors' peak in copies of the logits."""
    layer, inputs, labels = head(shape, device)
    with runtime_on(shape[-1] if in_tiles else None, device, **rule) as runtime:
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_of(layer(inputs), labels)
        loss.backward()
    one_copy = labels.numel() * shape[-1] * (autocast or torch.float32).itemsize
    tensors = [loss.detach(), inputs.grad, layer.weight.grad, layer.bias.grad]
    return SimpleNamespace(tensors=tensors, copies=runtime.ledger.peak_bytes / one_copy)


def run_layer(layer, inputs, rule=None, loss=lambda out: out.float().square().mean(), autocast=None):
    """Its loss and gradients, the tensors' peak, and the operators of each sweep."""
    device, given = inputs.device.type, inputs.detach().requires_grad_()
    with noting_sweeps() as sweeps, runtime_on(None, device, rule=rule) as runtime:
        with torch.autocast(device, autocast, enabled=autocast is not None):
            value = loss(layer(given))
        value.backward()
    tensors = [value.detach(), given.grad, *(weight.grad for weight in layer.parameters() if weight.requires_grad)]
    layer.zero_grad()
    return SimpleNamespace(tensors=tensors, peak=runtime.ledger.peak_bytes, sweeps=sweeps)


def rule_for(*keys, channels=(), products=True, tiles=8):
    """``keys`` are the widths of MLPs and the shapes of convolutions' weights."""
    large = dict.fromkeys(product(Kind, keys), 0)
    return Rule(frozenset(), 2**40, products, tiles, channels=frozenset(channels), large=large)


def assert_same_to_rounding(ours, theirs, tolerance=1e-5):
    for got, expected in zip(ours, theirs, strict=True):
        assert (type(got), got.dtype) == (torch.Tensor, expected.dtype)
        assert got.squeeze().stride() == expected.squeeze().stride()
        assert (got - expected).norm() <= tolerance * expected.norm()


def assert_same_bits(ours, theirs):
    assert [type(tensor) for tensor in ours] == [torch.Tensor] * len(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
