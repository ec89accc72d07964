"""An unrolled GAN (Metz et al., "Unrolled Generative Adversarial Networks"), whose loss needs double backward."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.checks import require_counts


class UnrolledGAN(nn.Module):
    """Returns the generator's loss against a discriminator that has first taken ``unroll`` steps of SGD.

    The discriminator's gradient is that of its own loss, so one optimizer step moves both players the right way.
    """

    def __init__(self, noise: int = 256, hidden: int = 512, unroll: int = 10, unroll_lr: float = 0.01) -> None:
        super().__init__()
        require_counts("model", noise=noise, hidden=hidden)
        require_counts("model", least=0, unroll=unroll)
        self.unroll, self.unroll_lr = unroll, unroll_lr
        self.generator = _mlp(noise, hidden, 2)
        self.discriminator = _mlp(2, hidden, 1)

    def forward(self, real: Tensor, noise: Tensor) -> Tensor:
        fake = self.generator(noise)
        own = list(self.discriminator.parameters())
        own_loss = _discriminator_loss(own, real, fake.detach())
        # The inner steps need gradients even in validation.
        with torch.enable_grad():
            weights = [weight.detach().clone().requires_grad_() for weight in own]
            for _ in range(self.unroll):
                slopes = torch.autograd.grad(_discriminator_loss(weights, real, fake), weights, create_graph=True)
                weights = [weight - self.unroll_lr * slope for weight, slope in zip(weights, slopes, strict=True)]
        return _loss(weights, fake, label=1.0) + (own_loss - own_loss.detach())


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
    )


def _discriminator_loss(weights: Sequence[Tensor], real: Tensor, fake: Tensor) -> Tensor:
    return _loss(weights, real, label=1.0) + _loss(weights, fake, label=0.0)


def _loss(weights: Sequence[Tensor], points: Tensor, label: float) -> Tensor:
    """The discriminator's cross-entropy on ``points``, were ``weights`` its parameters."""
    x = functional.linear(points, *weights[:2]).tanh()
    x = functional.linear(x, *weights[2:4]).tanh()
    logits = functional.linear(x, *weights[4:])
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
