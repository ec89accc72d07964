"""Losses over channels, norms, MLPs and convolutions in tiles give what they give whole."""

import random

import pytest
import torch
from row_chains import CHANNEL_LOSSES, MLPS, assert_same_bits, assert_same_to_rounding, rule_for, run_layer
from torch import nn
from torch.nn import functional as F

CLASSES, INNER = 23, 200
HALVES = [None, torch.bfloat16]


@pytest.fixture(autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(getattr(request, "param", 1))
    yield
    torch.set_num_threads(before)


def segmented(name, shape, autocast=None, layout=torch.contiguous_format, **rule):
    """In tiles and whole, and the size of the logits."""
    torch.manual_seed(0)
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](2, CLASSES, 1)
    inputs = (3 * torch.randn(shape[0], 2, *shape[1:])).contiguous(memory_format=layout)
    labels = torch.randint(CLASSES, shape)
    labels[..., ::5] = -100
    rules = rule_for(channels=[CLASSES], tiles=16, **rule), None
    ours, whole = (run_layer(layer, inputs, r, lambda z: CHANNEL_LOSSES[name](z, labels), autocast) for r in rules)
    return ours, whole, 4 * CLASSES * labels.numel()


@pytest.mark.parametrize(
    ("shape", "threads", "autocast"),
    [((1, 3, 16, 16), 2, None), ((3, 21, 37), 2, torch.bfloat16), ((3, 21, 37), 1, None), ((40, 45), 1, None)],
    indirect=["threads"],
)
def test_a_loss_over_channels_has_the_same_bits(shape, threads, autocast):
    for name in CHANNEL_LOSSES:
        ours, whole, _ = segmented(name, shape, autocast, products=False)
        assert_same_bits(ours.tensors, whole.tensors)
        assert ours.sweeps or (name == "most_likely" and threads > 1)


@pytest.mark.parametrize("name", ["plain", "per_voxel", "tempered", "picked"])
@pytest.mark.parametrize("shape", [(1, 16, 16, 16), (3, 41, 47)])
def test_a_loss_per_voxel_holds_one_copy_of_the_logits_and_with_split_products_none(name, shape):
    ours, whole, logits = segmented(name, shape, products=False)
    assert ours.peak < 2 * logits < 0.7 * whole.peak
    ours, whole, _ = segmented(name, shape)
    assert_same_to_rounding(ours.tensors, whole.tensors)
    assert ours.peak < logits


@pytest.mark.parametrize("products", [False, True])
def test_logits_with_their_channels_last_are_tiled_too(products):
    for name in CHANNEL_LOSSES:
        ours, whole, _ = segmented(name, (3, 31, 32), layout=torch.channels_last, products=products)
        assert_same_to_rounding(ours.tensors, whole.tensors, 1e-5 * products)
        assert ours.sweeps


@pytest.mark.parametrize("autocast", HALVES)
def test_logits_that_are_transposed_for_the_loss_have_the_same_bits(autocast):
    layer, inputs, labels = nn.Linear(4, CLASSES), torch.randn(3, 700, 4), torch.randint(CLASSES, (3, 700))
    rules = rule_for(channels=[CLASSES], products=False), None
    ours, whole = (run_layer(layer, inputs, r, lambda z: F.cross_entropy(z.mT, labels), autocast) for r in rules)
    assert_same_bits(ours.tensors, whole.tensors)
    assert ours.peak < 0.8 * whole.peak


class RmsNorm(nn.Module):
    def forward(self, x):
        wide = (x * 2).float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def test_a_norm_s_float32_tensors_never_exist():
    inputs, weights = torch.randn(2, 3, 101, INNER, dtype=torch.bfloat16)
    rules = rule_for(INNER, products=False, tiles=32), None
    ours, whole = (run_layer(RmsNorm(), inputs, rule, lambda out: out.cumsum(0).mul(weights).sum()) for rule in rules)
    assert_same_bits(ours.tensors, whole.tensors)
    assert ours.peak < 0.6 * whole.peak


@pytest.mark.parametrize("activation", [F.mish, F.silu])
def test_an_activation_in_half_precision_has_the_same_bits(activation):
    """A CPU's scalar and vector code differ in one value of some ten thousand, and a narrow slice takes the scalar."""
    torch.manual_seed(0)
    inputs, weights = (2 * torch.randn(2, 2, 2**14, 32)).half()

    def loss(x):
        return activation((x * 1).float().half()[:, 1:, :15]).cumsum(0).mul(weights[:, 1:, :15]).float().sum()

    ours, whole = (run_layer(nn.Identity(), inputs, rule, loss) for rule in (rule_for(32, products=False), None))
    assert_same_bits(ours.tensors, whole.tensors)


@pytest.mark.parametrize("autocast", HALVES)
@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_s_inner_tensors_never_exist(name, autocast):
    torch.manual_seed(0)
    layer, inputs = MLPS[name](4, INNER), torch.randn(3, 1001, 4)
    ours, whole = (run_layer(layer, inputs, rule, autocast=autocast) for rule in (rule_for(INNER, tiles=32), None))
    assert_same_to_rounding(ours.tensors, whole.tensors, 2e-2 if autocast else 1e-5)
    assert ours.peak < 0.3 * whole.peak or (name == "normed" and autocast)  # A CPU's norm in bf16 runs whole.


@pytest.mark.parametrize("name", MLPS)
def test_without_split_products_an_mlp_has_the_same_bits(name):
    layer, inputs = MLPS[name](4, INNER), torch.randn(3, 101, 4)
    rules = rule_for(INNER, products=False), None
    ours, whole = (run_layer(layer, inputs, rule, autocast=torch.bfloat16) for rule in rules)
    assert_same_bits(ours.tensors, whole.tensors)
    assert not any({"mm", "addmm"} & set(sweep) for sweep in ours.sweeps)


def test_a_weight_s_gradient_is_not_summed_over_an_input_of_its_size():
    layer, inputs = MLPS["plain"](4, INNER).requires_grad_(False), torch.randn(INNER, 4)
    layer[0].weight.requires_grad_()
    detached = nn.Sequential(layer)
    detached.register_forward_pre_hook(lambda _, given: given[0].detach() * 2)
    ours, whole = (run_layer(detached, inputs, rule).tensors[2:] for rule in (rule_for(INNER), None))
    assert_same_to_rounding(ours, whole)


def random_convolution(draw):
    dims, is_transposed, groups = draw.randint(1, 3), draw.random() < 0.5, draw.choice([1, 1, 2])
    kernel, stride, dilation = ([draw.randint(1, most) for _ in range(dims)] for most in (4, 3, 2))
    options = {"padding": [draw.randint(0, 2) for _ in range(dims)], "groups": groups, "bias": draw.random() < 0.7}
    if is_transposed:
        options["output_padding"] = [draw.randrange(step) for step in stride]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{dims}d")
    layer = kind(2 * draw.randint(1, 3), 2 * draw.randint(1, 3), kernel, stride, dilation=dilation, **options)
    sizes = [draw.randint(20, 30), *(draw.randint(7, 9) for _ in range(dims - 1))]
    inputs = torch.randn(draw.choice([1, 2, 9]), layer.in_channels, *sizes)
    return layer, inputs.contiguous(memory_format=torch.channels_last) if dims == 2 and draw.random() < 0.3 else inputs


@pytest.mark.parametrize("seed", range(3))
def test_a_random_convolution_agrees_to_rounding(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(20):
        layer, inputs = random_convolution(draw)
        rule = rule_for(tuple(layer.weight.shape), tiles=draw.choice([2, 5, 40]))
        ours, whole = (run_layer(layer, inputs, each, lambda out: out.cumsum(1).sin().sum()) for each in (rule, None))
        assert_same_to_rounding(ours.tensors, whole.tensors, 5e-4)  # The whole kernel adds up a bias in a plain loop.
        assert {"convolution", "convolution_backward"} <= {name for sweep in ours.sweeps for name in sweep}, layer


class Joined(nn.Module):
    """A U-Net's way up, whose joined tensor is its largest."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 2, 2)
        self.wide, self.out = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 2, 3, padding=1)

    def forward(self, x):
        return self.out(self.wide(torch.cat([self.up(self.down(x)), x], 1)).relu_())


@pytest.mark.parametrize("samples", [1, 3, 16])
def test_convolutions_in_a_row_share_their_tiles(samples):
    layer, inputs = Joined(), torch.randn(samples, 4, 64, 10)
    rule = rule_for(*(tuple(weight.shape) for weight in layer.parameters()))
    ours, whole = (run_layer(layer, inputs, each) for each in (rule, None))
    assert_same_to_rounding(ours.tensors, whole.tensors)
    assert ["convolution", "relu", "convolution", "cat", "convolution"] in ours.sweeps


def test_without_split_products_no_convolution_is_tiled():
    layer = nn.Conv2d(2, 8, 3)
    assert not run_layer(layer, torch.randn(2, 2, 30, 30), rule_for((8, 2, 3, 3), products=False)).sweeps
