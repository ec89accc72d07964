"""Whatever a model does with a tensor that is not computed yet, it finds the bytes that it would have had."""

import copy
import io
import pickle

import numpy
import pytest
import torch
from row_chains import assert_same_bits, head, plain, run, runtime_on
from torch.utils.checkpoint import checkpoint

from tightfit.engine.compat.memory import CAN_BAR
from tightfit.engine.runtime.tiling.deferred import Deferred
from tightfit.engine.spec.errors import Unsupported


def saved_and_loaded(tensor):
    torch.save({"scores": tensor}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["scores"]


def change_part(logits, scores):
    view = scores[1]
    scores[:, :, 5] = 1
    return view


def change_all(logits, scores):
    view = scores[1]
    scores.mul_(3)
    return view


def change_after_reading(logits, scores):
    later = scores * 2
    scores.add_(1)
    scores[0] = 0
    return later + scores


def change_through_numpy(logits, scores):
    logits.numpy()[:] = 0
    return scores


def change_own_numpy(logits, scores):
    scores.numpy()[0] = 0
    return scores


def borrow(logits, scores):
    array = logits.numpy()
    later = logits * 2
    array[:] = 0
    return later


USES = {
    "tolist": lambda _, s: torch.tensor(s[0, :2].tolist()),
    "numpy": lambda _, s: torch.from_numpy(numpy.asarray(s).copy()),
    "item": lambda _, s: torch.tensor(s[1, 2, 3].item()),
    "repr": lambda _, s: torch.tensor(list(f"{s!r} {s[0, 0, 0]:.3f}".encode())),
    "dlpack": lambda _, s: torch.from_dlpack(s),
    "save": lambda _, s: saved_and_loaded(s),
    "pickle": lambda _, s: pickle.loads(pickle.dumps(s)),
    "deepcopy": lambda _, s: copy.deepcopy(s),
    "other_type": lambda _, s: s.view(torch.int32),
    "other_rows": lambda _, s: s.view(-1, 61).log_softmax(-1),
    "transposed": lambda _, s: s.transpose(1, 2).log_softmax(1),
    "transposed_in_place": lambda _, s: s.transpose_(0, 1) * 2,
    "last_position": lambda _, s: s[:, -1].argmax(-1),
    "every_second": lambda _, s: s[:, ::2].amax(-1),
    "split": lambda _, s: torch.cat(s.unbind(0)[::-1]),
    "indexed": lambda _, s: s[s > -3],
    "by_own_element": lambda z, s: (lambda t: t / t[0, 0, 0])(z.cumsum(-1) * 2),
    "changed_by_own_element": lambda z, s: (lambda t: t.mul_(t[0, 0, 0] + 0))(z.cumsum(-1) * 2),
    "shape_only": lambda _, s: torch.ones_like(s).mT + s.new_ones(61),
    "as_out": lambda z, s: torch.add(z, 1, out=s),
    "part_changed": change_part,
    "all_changed": change_all,
    "changed_after_reading": change_after_reading,
    "own_numpy_changed": change_own_numpy,
    "input_changed": lambda z, s: (z.zero_(), s)[1],
    "input_changed_by_data": lambda z, s: (z.data[0].zero_(), s)[1],
    "input_changed_by_list": lambda z, s: (torch._foreach_zero_([z]), s)[1],
    "input_changed_by_numpy": change_through_numpy,
    "input_added_to": lambda z, s: z.add_(s) + s,
    "input_borrowed": borrow,
}


@pytest.mark.parametrize("name", USES)
def test_any_use_finds_the_right_bytes(name):
    def use(in_tiles):
        logits = torch.randn(3, 61, 1003, generator=torch.Generator().manual_seed(0))
        scores = (logits * 2).log_softmax(-1)
        assert isinstance(scores, Deferred) == in_tiles
        return USES[name](logits, scores).cumsum(-1)

    with runtime_on(tiles=4):
        ours = use(True)
    assert_same_bits([ours], [use(False)])


def keeping(kept, what):
    def loss(logits, labels):
        capped = torch.tanh(logits)
        kept.append(what(logits, capped))
        return plain(capped, labels)

    return loss


@pytest.mark.parametrize(
    "what", [lambda z, _: z, lambda z, _: z.detach()[1], lambda _, c: c, lambda _, c: c.detach().softmax(-1)]
)
def test_logits_that_are_kept_are_not_written_over(what):
    kept = []
    ours, whole = (run(keeping(kept, what), in_tiles, tiles=4) for in_tiles in (True, False))
    assert_same_bits(ours.tensors, whole.tensors)
    assert torch.equal(*kept)


def test_a_kept_product_has_the_weights_of_its_own_time():
    layer, inputs, _ = head()
    expected = layer(inputs).detach()
    with runtime_on(products=True, tiles=4):
        before, after = layer(inputs).detach(), None
        layer.weight.data.mul_(2)
        after, doubled = layer(inputs).detach(), inputs.detach() @ layer.weight.T + layer.bias
        doubled.data_ptr()
    layer.weight.data.zero_()
    torch.testing.assert_close(before + 0, expected)
    torch.testing.assert_close(after + 0, doubled + 0)


def twice(logits, labels):
    loss = plain(logits, labels)
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + gradient.square().sum()


def retained(logits, labels):
    loss = plain(logits, labels)
    loss.backward(retain_graph=True)
    return loss


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient / gradient.norm())
    return plain(logits, labels)


def changed_labels(logits, labels):
    keep = torch.ones_like(logits[..., :1])
    scores = logits.float() + keep
    keep.zero_()
    return plain(scores, labels)


def reversed_rows(logits, labels):
    """Each row's gradient needs an earlier row of the logits."""
    return (logits[:, :-1].detach().softmax(-1) * logits[:, 1:]).sum(-1).mean()


def recomputed(reentrant):
    return lambda logits, labels: checkpoint(plain, logits, labels, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "loss", [twice, retained, hooked, changed_labels, reversed_rows, recomputed(True), recomputed(False)]
)
def test_any_backward_has_the_same_bits(loss):
    assert_same_bits(*(run(loss, in_tiles, tiles=4).tensors for in_tiles in (True, False)))


def test_a_leaf_gets_an_ordinary_gradient():
    labels = head()[2]
    with runtime_on(tiles=4):
        leaves = [torch.randn(3, 61, 1003, generator=torch.manual_seed(0)).requires_grad_() for _ in range(2)]
        plain(leaves[0], labels).backward()
    plain(leaves[1], labels).backward()
    assert_same_bits([leaves[0].grad, leaves[0].detach()], [leaves[1].grad, leaves[1].detach()])


@pytest.mark.parametrize(
    "misuse", [lambda s: setattr(s, "data", torch.ones(3)), lambda s: s.resize_(5), lambda s: s.set_(torch.ones(3))]
)
def test_giving_it_other_memory_is_refused(misuse):
    with runtime_on(tiles=4), pytest.raises(Unsupported, match="computed in tiles"):
        misuse(torch.ones(64, 1003) * 2)


@pytest.mark.skipif(not CAN_BAR, reason="this torch cannot bar a storage")
def test_a_read_that_no_operator_shows_raises():
    other = torch.ones(64, 1003)
    with runtime_on(tiles=4), pytest.raises(RuntimeError, match=r"computed in tiles|incompatible tensor type"):
        other.data = torch.ones(64, 1003) * 2
        other.sum()


def test_kept_logits_leave_before_their_gradient_is_whole():
    layer, inputs, labels = head()
    one_copy = 4 * labels.numel() * layer.out_features
    with runtime_on() as runtime:
        runtime.interceptor.tiler.rule.room = runtime.ledger.limit = 1.4 * one_copy
        with runtime.building():
            logits = layer(inputs)
            plain(logits, labels).backward()
            assert runtime.ledger.peak_bytes <= 1.4 * one_copy
            assert torch.equal(logits, layer(inputs))
    assert_same_bits([inputs.grad, layer.weight.grad], run(plain, False).tensors[1:3])


def test_labels_are_taken_out_of_a_dataset_that_another_library_holds():
    dataset = torch.from_numpy(numpy.zeros(2**20, numpy.int64))
    logits = torch.randn(64, 1003, requires_grad=True)
    with runtime_on(tiles=4) as runtime:
        torch.nn.functional.cross_entropy(logits, dataset[:64]).backward()
    assert runtime.ledger.peak_bytes < dataset.nbytes / 4


def test_a_chain_is_not_extended_under_another_runtime():
    with runtime_on(tiles=4):
        scores = torch.ones(64, 1003) * 2
    with runtime_on(None):
        offset = torch.ones(64, 1003)
        total = scores + offset
        offset.zero_()
    assert torch.equal(total, torch.full((64, 1003), 3.0))
