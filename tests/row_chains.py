"""Losses on logits, as models write them, and a way to run one whole or in tiles."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.nn import functional as F

from tightfit.engine.memory.select import select_device
from tightfit.engine.runtime.runtime import Runtime
from tightfit.engine.runtime.tiling.rule import Rule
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


@contextmanager
def runtime_on(classes=SMALL[-1], device="cpu", products=False, tiles=32):
    """With ``classes`` None, nothing runs in tiles."""
    backend = select_device(device)
    runtime = Runtime(backend, backend.open_tier(MemoryOptions()))
    runtime.interceptor.tiler.follow(classes and Rule(frozenset({classes, classes - 3}), 2**40, products, tiles))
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


def assert_same_bits(ours, theirs):
    assert [type(tensor) for tensor in ours] == [torch.Tensor] * len(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
