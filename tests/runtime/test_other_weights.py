"""Weights that are not one optimizer's plain dense tensors."""

import pytest
import torch
from harness import adamw, assert_identical, train_fitted, train_plain
from torch import nn
from torch.nn import functional as F

from tightfit.engine import fit


def batches(count=6):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(64, 128, generator=generator), torch.randint(4, (64,), generator=generator)) for _ in range(count)
    ]


def mlp():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.GELU())), nn.Linear(128, 4))


def train(build, optimizers, **options):
    """The first optimizer is fit's, and the loop steps the others."""
    torch.manual_seed(0)
    model = build()
    first, *others = optimizers(model)

    def loop(step):
        losses = []
        for x, y in batches():
            losses.append(step(lambda x, y: F.cross_entropy(model(x), y), x, y).item())
            for other in others:
                other.step()
                other.zero_grad()
        return losses

    def plain(loss, *inputs):
        (value := loss(*inputs)).backward()
        first.step()
        first.zero_grad()
        return value

    if not options:
        return loop(plain)
    with fit(model, first, **options) as fitted:
        return loop(fitted.step)


WAYS = [{"strategy": "none"}, {"strategy": "offload"}, {"budget": "70%"}]


@pytest.mark.parametrize("options", WAYS)
def test_weights_of_a_second_optimizer_keep_their_gradients(options):
    def optimizers(model):
        vectors, matrices = ([weight for weight in model.parameters() if weight.dim() == dim] for dim in (1, 2))
        return torch.optim.AdamW(vectors), torch.optim.RMSprop(matrices)

    assert train(mlp, optimizers, **options) == train(mlp, optimizers)


@pytest.mark.parametrize("strategy", ["none", "offload"])
@pytest.mark.parametrize("cut", [lambda w: w[:, :128], lambda w: w[:, ::2], lambda w: w.t()[:128, :]])
def test_a_weight_with_gaps_trains_as_its_copy_does(strategy, cut):
    def build(copied):
        model = mlp()
        weight = cut(torch.randn(128, 256) / 12)
        model[2].weight = nn.Parameter(weight.contiguous() if copied else weight)
        return model

    ours, theirs = (
        train_fitted(lambda: build(False), batches(), strategy, optimizer=adamw),
        train_plain(lambda: build(True), batches(), adamw),
    )
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    torch.testing.assert_close(ours.state, theirs.state, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("kind", ["frozen int8", "trained int8", "8-bit optimizer"])
def test_torchaos_tensor_subclasses_train_exactly(kind, options):
    from torchao.optim import AdamW8bit
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        model = mlp()
        if kind == "frozen int8":
            quantize_(model[:4].requires_grad_(False), Int8WeightOnlyConfig())
        if kind == "trained int8":
            quantize_(model, int8_weight_only_quantized_training())
        return model

    def optimizers(model):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return [torch.optim.AdamW(weights) if kind == "frozen int8" else AdamW8bit(weights)]

    with torch.compiler.set_stance("force_eager"):  # The 8-bit optimizer would take a minute to compile.
        assert train(build, optimizers, **options) == train(build, optimizers)


def test_the_same_bits_whether_updates_are_batched_or_in_pieces():
    for optimizer in (
        lambda weights: torch.optim.Adam(weights, amsgrad=True),
        lambda weights: torch.optim.SGD(weights),
    ):
        ours = train_fitted(mlp, batches(), "region", "85%", optimizer, step_in_backward=False)
        assert_identical(ours, train_plain(mlp, batches(), optimizer))


@pytest.mark.parametrize("options", WAYS[:2])
@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.Adam])
def test_an_unfused_optimizer_steps_a_weight_with_gaps_as_in_a_plain_loop(optimizer, options):
    def build():
        model = mlp()
        model[2].weight = nn.Parameter((torch.randn(128, 256) / 12)[:, :128])
        return model

    def optimizers(model):
        return [optimizer(model.parameters())]

    assert train(build, optimizers, **options) == train(build, optimizers)
