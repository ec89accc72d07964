"""Small layers to compose models from. Each maps (rows, length, width) to the same, and has one awkward habit."""

import torch
from row_chains import MLPS
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

VOCABULARY = 96


class Layer(nn.Module):
    """Two linear maps and a buffer, and a forward that is given."""

    def __init__(self, run, width):
        super().__init__()
        self.run, self.calls = run, 0
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        self.calls += self.training
        return self.run(self, x)


def writes_through_views(layer, x):
    hidden = layer.a(x)
    hidden[..., ::2].mul_(0.5)
    hidden.transpose(1, 2)[:, :4].add_(1)
    return x + layer.b(hidden.relu_())


def updates_a_buffer(layer, x):
    out = x + layer.a(x - layer.mean)
    layer.mean.lerp_(x.detach().mean((0, 1)), 0.2)
    return out


def rebinds_a_buffer(layer, x):
    layer.mean = 0.9 * layer.mean + 0.1 * x.detach().mean((0, 1))
    return x + layer.a(x) * layer.mean


def routes_by_data(layer, x):
    chosen, out = x[..., 0] > 0, x.clone()
    out[chosen] = layer.a(x[chosen]).tanh().to(x.dtype)
    return out


def gates(layer, x):
    first, second = torch.cat([layer.a(x), layer.b(x)], -1).chunk(2, -1)
    return x + F.silu(first) * second


def reads_late(layer, x):
    """Backward needs the weight after its gradient is whole."""
    return x + layer.a(F.linear(x, layer.a.weight.detach()).tanh())


FORWARDS = {
    "linear": lambda layer, x: layer.a(x),
    "dropout": lambda layer, x: x + layer.b(F.dropout(F.gelu(layer.a(x)), 0.2, layer.training)),
    "noise": lambda layer, x: x + layer.a(x * torch.rand_like(x)),
    "gate": gates,
    "called twice": lambda layer, x: x + layer.a(layer.a(x).tanh()),
    "branch on a value": lambda layer, x: x + (layer.a if x[0, 0, 0].item() > 0 else layer.b)(x),
    "branch on a count": lambda layer, x: x + (layer.b(layer.a(x).sin()) if layer.calls % 5 == 0 else layer.a(x)),
    "dropped at random": lambda layer, x: x + layer.a(x) if torch.rand(()) > 0.3 else x,
    "own checkpoint": lambda layer, x: x + checkpoint(lambda y: F.dropout(layer.a(y), 0.1), x, use_reentrant=False),
    "running sum": lambda layer, x: x + layer.a(x).softmax(-1).cumsum(1),
    "views": writes_through_views,
    "buffer updated": updates_a_buffer,
    "buffer rebound": rebinds_a_buffer,
    "routed": routes_by_data,
    "weight read late": reads_late,
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class AlongLength(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x.transpose(1, 2)).transpose(1, 2)


class Recurrent(nn.GRU):
    def forward(self, x):
        return x + super().forward(x[:, :4])[0][:, -1:]


def strided(width):
    """A weight that is cut from a larger tensor."""
    layer = nn.Linear(width, width)
    layer.weight = nn.Parameter((torch.randn(width, 2 * width) / width)[:, :width])
    return Residual(layer)


LAYERS = {
    **{name: lambda width, run=run: Layer(run, width) for name, run in FORWARDS.items()},
    "wide": lambda width: Residual(
        nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.GELU(), nn.Linear(8 * width, width)
    ),
    "attention": lambda width: nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True),
    "batch norm": lambda width: AlongLength(
        nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU(inplace=True)
    ),
    "recurrent": lambda width: Recurrent(width, width, batch_first=True),
    "frozen": lambda width: Residual(nn.Linear(width, width).requires_grad_(False), nn.Tanh()),
    "spectral norm": lambda width: Residual(spectral_norm(nn.Linear(width, width))),
    "weight norm": lambda width: Residual(weight_norm(nn.Linear(width, width))),
    "strided weight": strided,
}


# With tensors so much larger than the others' that a budget needs them in tiles.
LARGE_LAYERS = {
    **{f"{name} mlp": lambda width, mlp=mlp: Residual(mlp(width, 16 * width)) for name, mlp in MLPS.items()},
    "convolutions": lambda width: AlongLength(
        nn.Conv1d(width, 16 * width, 3, padding=1), nn.GELU(), nn.ConvTranspose1d(16 * width, width, 3, padding=1)
    ),
}
del LARGE_LAYERS["deep mlp"]  # Its weight is larger than its activations.


class Tagger(nn.Module):
    def __init__(self, names, width, is_tied):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*((LAYERS | LARGE_LAYERS)[name](width) for name in names))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))))
