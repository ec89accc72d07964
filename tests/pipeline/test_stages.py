"""Stages on separate copies of a model, driven in one process, against the uncut model.

Each micro-batch crosses all stages before the next starts, so dropout draws what it draws in the uncut model, and
every gradient and buffer can be compared.
"""

import copy
import random
import weakref
from collections import deque
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import hard_models
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from tightfit.engine.batches.batch import Batch
from tightfit.engine.pipeline.cutting.cutter import Cutter
from tightfit.engine.pipeline.cutting.trial import Trial
from tightfit.engine.pipeline.partial.cut import Handover
from tightfit.engine.pipeline.partial.module_hooks import ModuleHooks
from tightfit.engine.pipeline.running.dry_run import dry_run
from tightfit.engine.pipeline.running.envelope import Envelope, pack
from tightfit.engine.pipeline.running.stage import Stage
from tightfit.engine.profiling.units import find_units
from tightfit.engine.spec.errors import ConfigError, Unsupported
from tightfit.engine.spec.options import MemoryOptions, Strategy
from tightfit.engine.training.objective import Objective

CPU = torch.device("cpu")
OBJECTIVE = Objective(F.cross_entropy, "fp32", CPU)
UNCUTTABLE = {"tree": "order of its layers depends on the data", "critic": "differentiates inside its own forward"}
# Their usual widths are for memory budgets. Where a model can be cut does not depend on them.
NARROW = {
    "dense_concat": partial(hard_models.DenseConcatNet, depth=4, growth=4),
    "lora": partial(hard_models.LoraNet, 8),
    "moe": partial(hard_models.MoeNet, 8),
    "own_checkpoint": partial(hard_models.OwnCheckpointNet, 8),
    "ragged_lstm": partial(hard_models.RaggedTagger, 8),
    "shared_layer": partial(hard_models.SharedLayerNet, 8),
    "structured_io": partial(hard_models.StructuredNet, 8),
    "tied_lm": partial(hard_models.TiedLM, 8),
    "tree": partial(hard_models.TreeNet, 2, 8),
    "critic": partial(hard_models.Critic, 4),
    "view_writes": partial(hard_models.ViewWriteNet, 16),
}


@pytest.fixture(autouse=True)
def _private_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def loss_of(model, data):
    return OBJECTIVE.loss(OBJECTIVE.output(model, data), data)


def hooked_copy(model):
    model = copy.deepcopy(model)
    return model, ModuleHooks([unit.modules for unit in find_units(model)])


def cutter_for(model, pieces):
    model, hooks = hooked_copy(model)
    return Cutter(model, find_units(model), hooks, partial(loss_of, model), pieces, CPU)


def sent(handover):
    """As the next process gets it."""
    text, tensors = pack(handover)
    envelope = Envelope(text, CPU)
    for blank, tensor in zip(envelope.tensors, tensors, strict=True):
        blank.as_strided([blank.numel()], [1]).copy_(tensor.flatten())
    return envelope.open()


class Pipeline:
    def __init__(self, model, pieces, stages=2, cutter=None, **options):
        strategy = Strategy("gpipe", **{"balance": "size", **options})
        self.layout = (cutter or cutter_for(model, pieces)).layout(
            MemoryOptions(strategy), stages, len(pieces), 2.0, False
        )
        self.models, hooks = zip(*[hooked_copy(model) for _ in range(stages)], strict=True)
        self.stages = [Stage(self.models[i], hooks[i], self.layout, i, strategy, CPU) for i in range(stages)]
        self.crossed = []

    def train(self, pieces):
        losses = []
        for index, piece in enumerate(pieces):
            message = Handover()
            for model, stage in zip(self.models, self.stages, strict=True):
                data, recompute = (lambda piece=piece: piece.clone().data), stage.recomputes(index, len(pieces))
                with stage.batch_norm.counting():
                    message = stage.forward(index, partial(loss_of, model), data, message, recompute=recompute)
                if not stage.last:
                    message = sent(message)
                    self.crossed.append(message)
            losses.append(message)
        for index in range(len(pieces)):
            gradients = {}
            for stage in reversed(self.stages):
                gradients = sent(Handover(values=stage.backward(index, gradients))).values
        for stage in self.stages:
            stage.batch_norm.commit()
        return losses

    def gradient(self, name):
        parts = [self.models[stage].get_parameter(name).grad for stage in self.layout.holders[name]]
        parts = [part.to_dense() for part in parts if part is not None]
        return sum(parts) if parts else None

    def buffer(self, name):
        return self.models[self.layout.holders[name][0]].get_buffer(name)


def assert_trains_as_uncut(model, pieces, stages=2, **options):
    pipeline, plain = Pipeline(model, pieces, stages, **options), copy.deepcopy(model)
    torch.manual_seed(1)
    losses = pipeline.train(pieces)
    torch.manual_seed(1)
    for piece, loss in zip(pieces, losses, strict=True):
        expected = loss_of(plain, piece.clone().data)
        expected.backward()
        torch.testing.assert_close(loss, expected.detach())
    for name, weight in plain.named_parameters():
        expected = None if weight.grad is None else weight.grad.to_dense()
        torch.testing.assert_close(pipeline.gradient(name), expected, msg=lambda text, name=name: f"{name}: {text}")
    for name, buffer in plain.named_buffers():
        torch.testing.assert_close(pipeline.buffer(name), buffer, rtol=0, atol=0)
    return pipeline


def assert_every_cut_is_exact(model, pieces, **options):
    cutter, units = cutter_for(model, pieces), len(find_units(model))
    balance = tuple(stop - start for start, stop in pairwise([0, *cutter.cuts, units]))
    assert len(balance) > 1
    return assert_trains_as_uncut(model, pieces, len(balance), cutter=cutter, balance=balance, **options)


def hard_case(name):
    data = getattr(hard_models, f"{name}_data")()
    collate = getattr(data, "collate_fn", default_collate)
    build = NARROW.get(name) or getattr(hard_models, f"{name}_model")
    return build(), [Batch(collate([data[i]]), 1) for i in (0, 16)]


def flat_pieces(width=4, sizes=(3, 2)):
    return [Batch([torch.randn(rows, width), torch.randint(4, (rows,))], rows) for rows in sizes]


class Net(nn.Module):
    """Four layers, and the forward that a test gives them."""

    def __init__(self, run, block=lambda: nn.Linear(4, 4)):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(block() for _ in range(4))

    def forward(self, x):
        return self.run(self, x, *self.layers)


@pytest.mark.parametrize("name", sorted(hard_models.CASES.keys() - UNCUTTABLE.keys()))
def test_a_hard_model_is_exact_at_every_cut(name):
    assert_every_cut_is_exact(*hard_case(name))


@pytest.mark.parametrize(("name", "cause"), UNCUTTABLE.items())
def test_a_model_that_cannot_be_cut_is_refused_with_the_cause_and_a_strategy(name, cause):
    with pytest.raises(Unsupported, match=f"{cause}.*strategy=dtr"):
        Pipeline(*hard_case(name))


@pytest.mark.parametrize("kind", ["gpt2", "gpt2 with a cache", "gpt2 checkpointed", "bert"])
def test_hugging_face_models_are_exact_at_every_cut(kind):
    transformers = pytest.importorskip("transformers")
    if kind == "bert":
        shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **shape))
    else:
        shape = {"n_layer": 3, "n_embd": 16, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, use_cache="cache" in kind, **shape))
    if "checkpointed" in kind:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    pieces = []
    for length in (8, 5):
        tokens, mask = torch.randint(32, (2, length)), torch.ones(2, length, dtype=torch.long)
        mask[0, 5:] = 0
        pieces.append(Batch({"input_ids": tokens, "attention_mask": mask, "labels": tokens}, 2))
    pipeline = assert_every_cut_is_exact(model, pieces)
    assert sum(len(holders) > 1 for holders in pipeline.layout.holders.values()) == 1  # the embedding


@pytest.mark.parametrize("name", ["resnet18", pytest.param("mobilenet_v3_small", marks=pytest.mark.slow)])
def test_torchvision_classifiers_are_exact(name):
    import torchvision

    pieces = [Batch([torch.randn(2, 3, 32, 32), torch.tensor([0, 1])], 2) for _ in range(2)]
    assert_trains_as_uncut(torchvision.models.get_model(name, num_classes=4), pieces, 3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, as_view):
        return x.view_as(x) if as_view else x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def frozen_start(net, x, a, b, c, d):
    with torch.no_grad():
        x = b(a(x))
    return d(c(x))


def hooked(net, x, a, b, c, d):
    x = a(x)
    x.register_hook(lambda gradient: 3 * gradient)
    return d(c(b(x)))


def stale_view(net, x, a, b, c, d):
    whole = a(x)
    half = whole[:, :2]
    other = b(x)
    half.mul_(2)
    return d(c(whole + other))


def catching(net, x, a, b, c, d):
    try:
        x = torch.linalg.cholesky(-torch.eye(4))
    except torch.linalg.LinAlgError as error:
        x = a(x) * len(str(error))
    return d(c(b(x)))


FORWARDS = {
    "units called out of order": lambda net, x, a, b, c, d: a(c(b(d(x)))),
    "a unit that is never called": lambda net, x, a, b, c, d: d(b(a(x))),
    "a weight read from another stage": lambda net, x, a, b, c, d: d(c(b(a(x)))) @ a.weight.T,
    "another stage's dtype asked for": lambda net, x, a, b, c, d: d(c(b(a(x)))).to(a.weight.dtype),
    "forward called directly": lambda net, x, a, b, c, d: d.forward(c.forward(b.forward(a.forward(x)))),
    "the input overwritten": lambda net, x, a, b, c, d: d(c(b(a(x.mul_(2))))) + x,
    "a reversed gradient": lambda net, x, a, b, c, d: d(c(Reversed.apply(b(Reversed.apply(a(x), True)), True))),
    "a function that returns its input": lambda net, x, a, b, c, d: d(c(b(Reversed.apply(a(x), False)))),
    "a branch on a value": lambda net, x, a, b, c, d: d((b if len(x) == 3 else c)(a(x) * x.sum().item())),
    "a history asked for": lambda net, x, a, b, c, d: d(c(b(y * 2 if (y := a(x)).grad_fn is not None else y))),
    "rows taken one by one": lambda net, x, a, b, c, d: d(c(b(torch.stack([row * 2 for row in a(x)])))),
    "named results and arrays": lambda net, x, a, b, c, d: d(c(b(a(x) * x.max(0).values * float(x.numpy().std())))),
    "an error that is caught": catching,
    "a frozen start": frozen_start,
    "a tensor hook": hooked,
    "a write through a view": stale_view,
}


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("run", FORWARDS.values(), ids=FORWARDS.keys())
def test_unusual_forwards_are_exact_at_every_cut(run, checkpoint):
    assert_every_cut_is_exact(Net(run), flat_pieces(), checkpoint=checkpoint)


SPECIAL_TENSORS = {
    "coordinates": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "compressed rows": (lambda x: x.detach().to_sparse_csr(), torch.Tensor.to_dense),
    "blocks by columns": (lambda x: x.detach().to_sparse_bsc(1), torch.Tensor.to_dense),
    "quantized": (lambda x: torch.quantize_per_tensor(x.detach(), 0.03, 5, torch.qint8), torch.dequantize),
    "quantized by channel": (
        lambda x: torch.quantize_per_channel(x.detach(), torch.arange(1, 5) / 50, torch.arange(4), 1, torch.qint8),
        torch.dequantize,
    ),
    "jagged": (
        lambda x: torch.nested.nested_tensor_from_jagged(x.detach(), torch.tensor([0, 1, len(x)])),
        lambda nested: nested.values(),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "read"), SPECIAL_TENSORS.values(), ids=SPECIAL_TENSORS)
def test_a_tensor_that_is_not_dense_crosses_a_cut(make, read):
    def run(net, x, a, b, c, d):
        special = make(a(x))
        return d(c(b(x))) * read(special)

    assert_trains_as_uncut(Net(run), flat_pieces(), balance=(2, 2))


class Described(nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.uses, self.chain = uses, chain()

    def forward(self, x, y, describe):
        return F.cross_entropy(self.chain(x), y) * (describe() if self.uses else 1)


def test_a_part_of_a_batch_that_is_not_data_is_refused_only_if_the_model_uses_it():
    pieces = [Batch({"x": piece.data[0], "y": piece.data[1], "describe": lambda: 2}, 2) for piece in flat_pieces()]
    assert_trains_as_uncut(Described(uses=False), pieces)
    with pytest.raises(Unsupported, match="uses a function from before a cut"):
        Pipeline(Described(uses=True), pieces)


def test_nothing_is_left_on_the_modules_between_passes_or_after_a_refusal():
    def marks(module):
        return {name: len(value) if isinstance(value, dict) else type(value) for name, value in vars(module).items()}

    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    model = Net(lambda net, x, a, b, c, d: d(c(b(a(x)))) + (a[0].bias if len(x) == 5 else 0), block)
    pipeline = Pipeline(model, flat_pieces(), balance=(2, 2), deferred_batch_norm=True)
    pipeline.train(flat_pieces())
    with pytest.raises(Unsupported):
        pipeline.train(flat_pieces(sizes=[5]))
    for used in pipeline.models:
        assert list(map(marks, used.modules())) == list(map(marks, model.modules()))
        assert all(layer[1].track_running_stats for layer in used.layers)


class SideLoss(nn.Linear):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


def test_what_a_unit_leaves_in_an_attribute_reaches_later_stages():
    def run(net, x, a, b, c, d):
        return d(c(b(a(x)))) * sum(layer.penalty for layer in net.layers)

    assert_every_cut_is_exact(Net(run, lambda: SideLoss(4, 4)), flat_pieces())


def test_all_stages_see_the_same_draws_from_python():
    def run(net, x, a, b, c, d):
        scale = random.random() + 1
        return d(c(b(a(x * scale)))) / scale  # the scale cancels only if every stage has the same

    assert_every_cut_is_exact(Net(run, lambda: nn.Linear(4, 4, bias=False)), flat_pieces())


def test_no_cut_parts_changing_state_from_its_reader():
    def run(net, x, a, b, c, d):
        x = c(b(a(x) + net.carried))
        net.carried = x.detach().mean()
        return d(x)

    model = Net(run)
    model.register_buffer("carried", torch.zeros(()))
    assert cutter_for(model, flat_pieces()).cuts == [3]
    assert_every_cut_is_exact(model, flat_pieces())


def test_no_cut_parts_two_parameters_over_the_same_memory():
    model, hooks = hooked_copy(Net(lambda net, x, a, b, c, d: d(c(b(a(x))))))
    model.layers[2].weight.data = model.layers[0].weight.data
    assert Cutter(model, find_units(model), hooks, partial(loss_of, model), flat_pieces(), CPU).cuts == [3]


def test_a_counter_that_earlier_stages_would_never_see_change_is_refused():
    def run(net, x, a, b, c, d):
        x = d(c(b(a(x * min(1.0, 100 / net.calls)))))
        net.calls += 1
        return x

    model = Net(run)
    model.calls = 1
    with pytest.raises(Unsupported, match="calls changes in its forward, and may be used on both sides"):
        Pipeline(model, flat_pieces())


def test_a_counter_that_begins_after_the_first_pass_is_refused():
    def run(net, x, a, b, c, d):
        x = d(c(b(a(x * min(1.0, 100 / getattr(net, "short_batches", 1))))))
        if len(x) == 2:
            net.short_batches = getattr(net, "short_batches", 0) + 1
        return x

    with pytest.raises(Unsupported, match="short_batches changes in its forward"):
        Pipeline(Net(run), flat_pieces())


def test_no_stage_uses_the_history_of_a_tensor_from_an_earlier_one():
    def run(net, x, a, b, c, d):
        x = c(b(a(x)))
        x.grad_fn.register_prehook(lambda gradients: tuple(3 * gradient for gradient in gradients))
        return d(x)

    assert cutter_for(Net(run), flat_pieces()).cuts == [1, 2]
    assert_every_cut_is_exact(Net(run), flat_pieces())


@pytest.mark.parametrize(
    ("holder", "before", "after"),
    [("", 1.0, lambda old: old * 0.9), ("", True, lambda old: False), ("layers.0", 1.0, lambda old: old + 1)],
    ids=["an annealed float", "a flag for the first pass", "a unit's attribute"],
)
def test_no_cut_parts_the_read_of_a_python_value_from_its_later_write(holder, before, after):
    def run(net, x, a, b, c, d):
        owner = net.get_submodule(holder)
        x = c(b(a(x) * (1 + owner.value)))
        owner.value = after(owner.value)
        return d(x)

    model = Net(run)
    model.get_submodule(holder).value = before
    assert cutter_for(model, flat_pieces()).cuts == [3]
    assert_every_cut_is_exact(model, flat_pieces())
    assert "__getattribute__" not in vars(nn.Module)


def test_values_that_no_earlier_stage_reads_from_the_last_pass_bar_no_cut():
    def run(net, x, a, b, c, d):
        net.skips, net.total = [x], 0.0
        x = d(c(b(a(x)) + net.skips[0]))
        net.calls, net.last, net.skips = net.calls + 1, x.sum().item(), None
        net.total += net.last
        return x

    model = Net(run)
    model.calls, model.total = 0, 0.0
    assert cutter_for(model, flat_pieces()).cuts == [1, 2, 3]
    assert_every_cut_is_exact(model, flat_pieces())


def test_a_value_that_changes_only_in_a_later_batch_is_refused_then():
    def run(net, x, a, b, c, d):
        x = d(c(b(a(x * net.scale))))
        net.calls += 1
        net.scale *= 0.5 if net.calls % 8 == 0 else 1
        return x

    model = Net(run)
    model.calls, model.scale = 0, 1.0
    pipeline = assert_trains_as_uncut(model, flat_pieces())
    with pytest.raises(Unsupported, match="changed scale in stage 1"):
        pipeline.train(flat_pieces(sizes=[2] * 6))


HELPERS = {
    "a list": ([0.0], lambda held: held[-1], lambda held, x: held.append(x.mean().item())),
    "a tensor by key": (
        {"mean": torch.zeros(())},
        lambda held: held["mean"],
        lambda held, x: held.update(mean=x.mean().detach()),
    ),
    "a tensor in place": ([torch.zeros(())], lambda held: held[0].clone(), lambda held, x: held[0].add_(1)),
    "a flag": ({"ready": False}, lambda held: held["ready"], lambda held, x: held.update(ready=True)),
}


@pytest.mark.parametrize(("helper", "read", "write"), HELPERS.values(), ids=HELPERS.keys())
@pytest.mark.parametrize("matters", [True, False])
def test_a_helper_bars_cuts_only_where_the_loss_depends_on_what_it_carries(helper, read, write, matters):
    def run(net, x, a, b, c, d):
        held = read(net.helper)
        x = c(b(a(x) + (held if matters else 0)))
        write(net.helper, x)
        return d(x)

    model = Net(run)
    model.helper = copy.deepcopy(helper)
    assert cutter_for(model, flat_pieces()).cuts == ([3] if matters else [1, 2, 3])
    assert_every_cut_is_exact(model, flat_pieces())


def test_a_torchscript_activation_inside_a_block_is_no_obstacle():
    def block():
        return nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.GELU()))

    assert_every_cut_is_exact(Net(lambda net, x, a, b, c, d: d(c(b(a(x)))), block), flat_pieces())


class HookingItsInput(nn.Linear):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / 2)
        return super().forward(x)


def test_no_cut_keeps_a_part_of_a_gradient_from_its_hook():
    def run(net, x, a, b, c, d):
        hooked = a(x)
        x = c(b(hooked))
        hooked.register_hook(lambda gradient: gradient / 10)
        return d(x)

    assert cutter_for(Net(run), flat_pieces()).cuts == [1, 3]
    assert_every_cut_is_exact(Net(run), flat_pieces())
    chained = Net(lambda net, x, a, b, c, d: d(c(b(a(x)))), lambda: HookingItsInput(4, 4))
    assert len(assert_every_cut_is_exact(chained, flat_pieces()).stages) == 4


def test_a_counter_inside_a_helper_object_is_refused_too():
    def run(net, x, a, b, c, d):
        x = d(c(b(a(x * min(1.0, 100 / net.progress.counts["calls"])))))
        net.progress.counts["calls"] += 1
        return x

    model = Net(run)
    model.progress = SimpleNamespace(counts={"calls": 1})
    with pytest.raises(Unsupported, match=r"progress\.counts\.calls changes"):
        Pipeline(model, flat_pieces())


class Remembering(nn.Linear):
    """All its state lies below its own attributes."""

    def __init__(self):
        super().__init__(4, 4)
        self.recent, self.noise = deque([0.0], maxlen=5), torch.Generator().manual_seed(2)
        self.helper = SimpleNamespace(mean=torch.zeros(4), chance=random.Random(2))

    def forward(self, x):
        out = super().forward(x) * (1 + sum(self.recent)) + self.helper.mean + torch.rand(4, generator=self.noise)
        self.recent.append(self.helper.chance.random())
        self.helper.mean.add_(x.detach().mean(0))
        return out


@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_extra_passes_leave_no_mark_in_queues_generators_and_helper_objects(checkpoint):
    model = Net(lambda net, x, a, b, c, d: d(c(b(a(x)))), Remembering)
    analysed, hooks = hooked_copy(model)
    Cutter(analysed, find_units(analysed), hooks, partial(loss_of, analysed), flat_pieces(), CPU)
    data = flat_pieces()[0].data
    assert loss_of(analysed, data) == loss_of(copy.deepcopy(model), data)
    pipeline = assert_trains_as_uncut(model, flat_pieces(), checkpoint=checkpoint)
    assert len(pipeline.models[0].layers[0].recent) == 3


def large_bank(helper, y):
    y = y * (1 + helper.bank[:4].clone())
    helper.bank.add_(0.5)
    return y


def shared_memory(helper, y):
    helper.bank[:8].copy_(y.detach().sum())
    return y * helper.head.clone()


def noted_in_backward(helper, y):
    helper.notes.append("forward")
    if y.requires_grad:
        y.register_hook(lambda gradient: helper.notes.append("backward"))
    return torch.sparse.mm(helper.graph, y.T).T


@pytest.mark.parametrize("twist", [large_bank, shared_memory, noted_in_backward])
def test_recomputation_sees_a_helper_as_the_first_pass_did_and_changes_it_once(twist):
    class Helped(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            bank = torch.zeros(20000)
            self.helper = SimpleNamespace(bank=bank, head=bank[:4], notes=[], graph=torch.eye(4).to_sparse())
            self.table = {"constant": torch.ones(4)}

        def forward(self, x):
            return twist(self.helper, super().forward(x))

    pipeline = assert_trains_as_uncut(
        Net(lambda net, x, a, b, c, d: d(c(b(a(x)))), Helped), flat_pieces(), checkpoint="always"
    )
    assert pipeline.layout.mutable == [f"layers.{number}.helper" for number in range(4)]
    if twist is noted_in_backward:
        assert pipeline.models[0].layers[0].helper.notes == ["forward"] * 2 + ["backward"] * 2


def test_a_weight_that_only_a_later_batch_needs_is_refused_and_not_read_as_zeros():
    model = Net(lambda net, x, a, b, c, d: d(c(b(a(x)))) + (a.bias if len(x) == 1 else 0))
    pipeline = Pipeline(model, flat_pieces(), balance=(2, 2))
    with pytest.raises(Unsupported, match=r"layers\.0\.bias in stage 1"):
        pipeline.train(flat_pieces(sizes=[1]))


def test_a_model_that_fails_only_when_cut_is_refused():
    def run(net, x, a, b, c, d):
        hidden = a(x)
        with torch._C.DisableTorchFunction():  # as an extension's kernel, which no tape sees
            hidden = hidden @ torch.eye(4)
        return d(c(b(hidden)))

    with pytest.raises(Unsupported, match="fails when cut"):
        Pipeline(Net(run), flat_pieces())


def test_state_outside_the_model_is_refused():
    calls = []

    def run(net, x, a, b, c, d):
        calls.append(None)
        return d(c(b(a(x)))) * len(calls)

    with pytest.raises(Unsupported, match=r"whole and .* cut"):
        Pipeline(Net(run), flat_pieces())


def chain():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 5), nn.Linear(5, 4))


def test_only_live_tensors_cross_a_cut_and_a_stage_keeps_only_its_own_weights():
    pipeline = assert_trains_as_uncut(chain(), flat_pieces(), balance=(3, 1), checkpoint="never")
    assert sorted(tuple(value.shape) for value in pipeline.crossed[0].values.values()) == [(3,), (3, 4), (3, 5)]
    with torch._C.DisableTorchFunction():
        sizes = [weight.untyped_storage().nbytes() // 4 for weight in pipeline.models[1].parameters()]
    assert sizes == [1] * 6 + [20, 4]


@pytest.mark.parametrize(("checkpoint", "calls"), [("never", 3), ("except_last", 5), ("always", 6)])
def test_checkpoint_modes_count_the_real_micro_batches(checkpoint, calls):
    pieces, seen = flat_pieces(sizes=[2, 2, 1]), []
    pipeline = Pipeline(chain(), pieces, checkpoint=checkpoint)
    pipeline.models[1][-1].register_forward_hook(lambda *_: seen.append(None))
    pipeline.train(pieces)
    assert len(seen) == calls


@pytest.mark.parametrize("momentum", [0.1, None])
def test_deferred_batch_norm_updates_once_as_on_the_whole_batch(momentum):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=momentum), nn.Linear(4, 4))
    pipeline = Pipeline(model, flat_pieces(), balance=(1, 2), deferred_batch_norm=True)
    for sizes in ([3, 3, 2], [2]):
        pieces = flat_pieces(sizes=sizes)
        pipeline.train(pieces)
        model(torch.cat([piece.data[0] for piece in pieces]))
        for name, buffer in model.named_buffers():
            torch.testing.assert_close(pipeline.buffer(name), buffer)
    sample = torch.randn(3, 4)
    torch.testing.assert_close(pipeline.models[1][1].eval()(sample), model[1].eval()(sample))


def test_under_1f1b_a_dry_run_holds_no_more_for_more_micro_batches():
    pipeline = Pipeline(chain(), flat_pieces(), schedule="1f1b")
    pipeline.train(flat_pieces())
    stage, model, alive, held = pipeline.stages[1], pipeline.models[1], weakref.WeakSet(), []
    backward = stage.backward

    def watched(*args):
        gradients = backward(*args)
        alive.update(gradients.values())
        held.append(len(alive))
        return gradients

    stage.backward = watched
    dry_run(stage, 8, partial(loss_of, model), None, pipeline.crossed[0])
    assert held == [1] * 8


def test_a_balance_may_count_the_layers_of_a_sequential():
    assert Pipeline(chain(), flat_pieces(), balance=(2, 4)).layout.balance == [1, 3]


@pytest.mark.parametrize(
    ("stages", "balance", "message"),
    [(2, (1, 1000), "adds up to 1001, but the model has 4 units"), (3, (2, 2), "3 stages"), (5, "size", "the 4 that")],
)
def test_a_balance_or_stage_count_that_cannot_work_is_named(stages, balance, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(chain(), flat_pieces(), stages, balance=balance)


def test_time_balance_follows_the_measurement_and_keeps_it_for_the_next_run(monkeypatch):
    measurements = iter([[9.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 9.0]])
    monkeypatch.setattr(Trial, "seconds", lambda *_: next(measurements))
    assert [Pipeline(chain(), flat_pieces(), balance="time").layout.balance for _ in range(2)] == [[1, 3], [1, 3]]


def test_measuring_leaves_the_model_and_the_random_state_alone():
    model, hooks = hooked_copy(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)))
    pieces = flat_pieces()
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    cutter = Cutter(model, find_units(model), hooks, partial(loss_of, model), pieces, CPU)
    assert len(cutter.layout(MemoryOptions(Strategy("gpipe")), 2, 2, 2.0, True).seconds) == 3
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
