"""Model code that would make a naive offload or replay give another result."""

import random
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness import adamw, assert_identical, sgd, train_fitted, train_plain
from torch import nn
from torch.fx.immutable_collections import immutable_dict
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from watching import needs_key

from tightfit.engine import Unsupported
from tightfit.engine.compat.memory import CAN_BAR

WIDTH = 48
WAYS = [("offload", "auto"), ("dtr", "70%"), ("auto", "50%")]


class Net(nn.Module):
    """Eight residual layers, with ``twist(net, layer, h)`` applied inside each."""

    def __init__(self, twist):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.head = nn.Linear(WIDTH, 4)
        self.register_buffer("memory", torch.ones(256, WIDTH))
        self.twist, self.calls = twist, 0
        self.extra = SimpleNamespace(queue=deque(maxlen=20), counts={"seen": [numpy.ones(WIDTH, "f")]})
        self.frozen = immutable_dict(width=WIDTH)
        self.generator, self.python_random = torch.Generator().manual_seed(3), random.Random(3)

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = x + self.twist(self, layer, torch.tanh(layer(x))).sin()
        return self.head(x)


def batches(count=3, rows=256):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(rows, WIDTH, generator=generator), torch.arange(rows) % 4) for _ in range(count)]


def through_numpy(net, layer, h):
    scale = torch.ones_like(h)
    scale.numpy()[::2] = 0.5
    return h * scale


def rebinds_a_buffer(net, layer, h):
    out = h * net.memory
    net.memory = 0.9 * net.memory + 0.1 * h.detach()
    return out


def writes_a_buffer_that_was_read(net, layer, h):
    out = h + net.memory.cos()
    net.memory.add_(h.detach(), alpha=0.1)
    return out


def clamps_its_weight(net, layer, h):
    layer.weight.data.clamp_(-0.1, 0.1)
    return h


def grows_an_out_argument(net, layer, h):
    return h * torch.add(h.detach(), 1, out=torch.empty(0))


def fills_an_empty_tensor_in_parts(net, layer, h):
    out = torch.empty_like(h)
    out[:100], out[100:] = h[:100], 2 * h[100:]
    return out


def keeps_a_queue(net, layer, h):
    net.extra.queue.append(h.detach().mean(0))
    return h + sum(net.extra.queue)


def counts_in_numpy(net, layer, h):
    net.extra.counts["seen"][0] += 1
    net.memory.numpy()[:] += 1
    return h / torch.tensor(net.extra.counts["seen"][0]) * net.memory.clone()


def hooks_its_weight(net, layer, h):
    if net.calls == 1:
        layer.weight.register_hook(lambda gradient: 2 * gradient)
    return h


def switches_the_default_dtype(net, layer, h):
    torch.set_default_dtype(torch.float64)
    noise = torch.rand(h.shape)
    torch.set_default_dtype(torch.float32)
    return h * noise.float()


def lists_its_elements(net, layer, h):
    element, is_positive = h.detach()[0, 0], h.gt(0)
    return h.sin().sin().sin() * torch.tensor([element, is_positive[0, 1], h.detach()[1, 1]]).sum()


def clips_at_a_quantile(net, layer, h):
    size = h.abs()
    return h.sin().sin().clamp(max=size.quantile(0.9, 0) + torch.nanquantile(size.detach(), 0.5))


def splits_at_computed_places(net, layer, h):
    places = torch.arange(1200).view(2, 600).clamp(max=len(h))
    return torch.cat(h.sin().sin().tensor_split(places[0]))


def scripts_a_quantile(net, layer, h):
    def median(x):
        return torch.quantile(x, 0.5, 0)

    size = h.abs()
    return h.sin().sin() * torch.jit.script(median)(size)


def takes_a_batch_of_gradients(net, layer, h):
    out = F.dropout(h.sin(), 0.2).sin().sum(0)[:2]
    return h + torch.autograd.grad(out, h, torch.eye(2), retain_graph=True, is_grads_batched=True)[0].sum(0)


def views_a_sparse_tensor(net, layer, h):
    mask = (h.detach() > 0.5).float().to_sparse()
    return h + torch.sparse.mm(mask.t(), h).mean() + mask[3].to_dense() + mask.unsqueeze(0).to_dense()[0]


def checkpoints_selectively(net, layer, h):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(lambda x: layer(x).tanh(), h, use_reentrant=False, context_fn=contexts)


TWISTS = {
    "takes_a_jvp": lambda net, layer, h: sum(torch.func.jvp(lambda x: layer(x).tanh(), (h,), (torch.ones_like(h),))),
    "counts_its_calls": lambda net, layer, h: h * (1 + 0.1 * net.calls),
    "own_generator": lambda net, layer, h: h * torch.rand(h.shape, generator=net.generator),
    "python_random": lambda net, layer, h: h * net.python_random.random(),
    "reads_a_weight_into_python": lambda net, layer, h: h * (1 + net.layers[0].weight.tolist()[1][2]),
    "prints_a_weight": lambda net, layer, h: h * (len(repr(net.layers[0].weight)) / 300),
    "uses_a_detached_weight": lambda net, layer, h: h @ net.layers[-1].weight.detach(),
    "reentrant_checkpoint_of_a_shared_layer": lambda net, layer, h: checkpoint(layer, h, use_reentrant=True),
    "conjugates": lambda net, layer, h: (torch.complex(h, h.cos()).conj() * torch.complex(h, h)).imag,
    "rrelu": lambda net, layer, h: F.rrelu(h, training=True),
    "sparse_operand": lambda net, layer, h: torch.sparse.mm(torch.eye(len(h)).to_sparse(), h),
    "data_dependent_shape": lambda net, layer, h: h * h[h > 0].mean(),
    **{
        twist.__name__: twist
        for twist in (
            through_numpy,
            lists_its_elements,
            clips_at_a_quantile,
            checkpoints_selectively,
            keeps_a_queue,
            counts_in_numpy,
            hooks_its_weight,
            switches_the_default_dtype,
            rebinds_a_buffer,
            writes_a_buffer_that_was_read,
            clamps_its_weight,
            grows_an_out_argument,
            fills_an_empty_tensor_in_parts,
        )
    },
}


@pytest.mark.parametrize("name", TWISTS)
def test_a_model_trains_exactly_though_it(name, either_hook):
    def build():
        return Net(TWISTS[name])

    plain = train_plain(build, batches())
    for strategy, budget in WAYS:
        pins_memory = name in ("through_numpy", "sparse_operand", "grows_an_out_argument")
        assert_identical(train_fitted(build, batches(), strategy, "90%" if pins_memory else budget), plain)


@pytest.mark.parametrize(
    "twist", [lists_its_elements, clips_at_a_quantile, scripts_a_quantile, splits_at_computed_places]
)
def test_what_pytorch_reads_with_no_operator_is_there_though_all_is_dropped(twist):
    case = lambda: Net(twist), batches(2)
    assert_identical(train_fitted(*case, "checkpoint"), train_plain(*case))


def test_a_draw_is_replayed_inside_a_batched_backward():
    case = lambda: Net(takes_a_batch_of_gradients), batches(2)
    assert_identical(train_fitted(*case, "checkpoint"), train_plain(*case))


def test_views_of_a_sparse_tensor_keep_to_the_plan():
    case = lambda: Net(views_a_sparse_tensor), batches()
    ours = train_fitted(*case, "checkpoint")
    assert_identical(ours, train_plain(*case))
    assert ours.controller.plans.kinds[None].follower.has_kept_to_plan


def drops_layers(net, layer, h):
    return h if net.python_random.random() < 0.5 else layer(h).tanh().cos()


SHARES = {
    "rebinds_a_buffer": (rebinds_a_buffer, (256, 256, 256)),
    "does_more_in_its_first_step": (lambda net, layer, h: layer(h).tanh() if net.calls == 1 else h, (256, 256, 256)),
    "drops_layers": (drops_layers, (256, 256, 256)),
    "starts_with_its_largest_batch": (lambda net, layer, h: h, (256, 128, 192)),
    "reads_its_labels_at_the_peak": (lambda net, layer, h: h, (8192,) * 5),
}


@pytest.mark.parametrize("name", SHARES)
def test_a_share_holds_for_a_model_that(name):
    twist, rows = SHARES[name]
    case = lambda: Net(twist), [batch for count in rows for batch in batches(1, count)]
    none = train_fitted(*case, "none", optimizer=adamw)
    for strategy, share in (("dtr", 0.8), ("dtr", 0.77), ("auto", 0.6)):
        assert train_fitted(*case, strategy, share, optimizer=adamw).tensor_peak <= share * none.tensor_peak


@torch.library.custom_op("traps::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return (x.T @ x).float()


def calls_a_kernel_that_autocast_reaches(net, layer, h):
    with torch.autocast("cpu"):
        return h * square(h.detach()).mean(0).tanh()


OTHER_UNDER_A_MODE = {
    "prod": lambda net, layer, h: h * (1 + 0.1 * h).prod(1, keepdim=True),
    "masked_fill": lambda net, layer, h: h.masked_fill(h > 0.2, layer.bias[0]),
    "autocast": calls_a_kernel_that_autocast_reaches,
}


@needs_key
@pytest.mark.parametrize("name", OTHER_UNDER_A_MODE)
def test_what_pytorch_computes_otherwise_under_a_mode_keeps_its_plain_bits(name):
    case = lambda: Net(OTHER_UNDER_A_MODE[name]), batches(5)
    plain = train_plain(*case)
    for strategy, budget in [("none", "auto"), *WAYS]:
        assert_identical(train_fitted(*case, strategy, budget), plain)


def test_no_strategy_keeps_the_bits_of_the_others_after_it_stops_counting(either_hook):
    """The gradient of prod takes another formula while a dispatch mode is on."""

    def build():
        return Net(lambda net, layer, h: h * (1 + 0.1 * h).prod(1, keepdim=True))

    none = train_fitted(build, batches(6), "none")
    assert none.controller.runtime.is_bypassed
    assert_identical(train_fitted(build, batches(6), "offload"), none)


def test_profiling_leaves_the_global_generators_alone():
    def build():
        random.seed(1)
        numpy.random.seed(1)
        return Net(lambda net, layer, h: F.dropout(h, 0.2) * random.random() * numpy.random.rand())

    assert_identical(train_fitted(build, batches(), "auto", "50%"), train_plain(build, batches()))


def test_a_weight_read_after_its_early_update_is_refused_with_the_fix():
    def build():
        return Net(lambda net, layer, h: h @ net.layers[-1].weight.detach() if net.calls == 4 else h)

    with pytest.raises(Unsupported, match="step_in_backward=false"):
        train_fitted(build, batches(4), "offload")
    fixed = train_fitted(build, batches(4), "offload", step_in_backward=False)
    assert_identical(fixed, train_plain(build, batches(4)))


@pytest.mark.skipif(not CAN_BAR, reason="this PyTorch cannot bar a storage for a while")
def test_a_dropped_tensor_that_another_thread_reads_is_an_error_and_no_crash():
    kept = []

    def peek(net, layer, h):
        kept.append(h.detach())
        if net.calls == 4 and layer is net.layers[-1]:
            with ThreadPoolExecutor(1) as pool:
                for earlier in kept:
                    pool.submit(earlier.neg).result()
        if layer is net.layers[-1]:
            kept.clear()
        return h

    with pytest.raises(Unsupported, match="in another thread"):
        train_fitted(lambda: Net(peek), batches(4), "dtr", "70%")


def test_a_replay_chain_may_be_deeper_than_the_recursion_limit():
    def long_chain(net, layer, h):
        for _ in range(sys.getrecursionlimit() + 50 if layer is net.layers[1] else 0):
            h = h + 1e-4
        return h

    case = lambda: Net(long_chain), batches(1)
    assert_identical(train_fitted(*case, "checkpoint"), train_plain(*case))


OPTIMIZERS = {
    "sgd": sgd,
    "plain_sgd": lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1),
    "nesterov": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, nesterov=True),
    "dampened": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, dampening=0.5),
    "adam": lambda p: torch.optim.Adam(p, 1e-3, weight_decay=0.1),
    "amsgrad": lambda p: torch.optim.AdamW(p, 1e-3, amsgrad=True),
    "fused_adamw": adamw,
    "rmsprop": lambda p: torch.optim.RMSprop(p, 1e-3),
    "adafactor": lambda p: torch.optim.Adafactor(p, 1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_in_pieces_equals_the_optimizers_own(name):
    def build():  # The middle weight spans two pieces, and ends off any vector boundary.
        return nn.Sequential(nn.Linear(WIDTH, 1031), nn.Linear(1031, 1033), nn.Linear(1033, 4))

    case = build, batches(rows=8)
    run = train_fitted(*case, "offload", optimizer=OPTIMIZERS[name])
    assert_identical(run, train_plain(*case, optimizer=OPTIMIZERS[name]))


def test_channels_last_weights_are_updated_in_their_own_order():
    def build():
        layers = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 4, 4), nn.Flatten()]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    data = [(torch.full((4, 3, 8, 8), 0.1 * step).cumsum(2), torch.arange(4)) for step in range(1, 4)]
    assert_identical(train_fitted(build, data, "offload"), train_plain(build, data))


def test_lazy_modules_get_their_weights_before_the_plan():
    def build():
        return nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(4))

    assert_identical(train_fitted(build, batches(), "offload"), train_plain(build, batches()))
