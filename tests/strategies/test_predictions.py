"""Real steps of a small Llama, on the late device's clocks, take what their plan predicts."""

from contextlib import closing
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from harness import adamw, assert_identical, loss_of, train_fitted, train_plain
from late_device import TOY_GPU, KernelClock, LateDevice

from tightfit.engine.control.controller import Controller, StepShape
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.options import MemoryOptions

transformers = pytest.importorskip("transformers")
STEPS = 3


def llama():
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **shape))


def mostly_frozen():
    model = llama()
    model.model.layers.requires_grad_(False)
    return model


def batches():
    rows = torch.randint(128, (STEPS, 2, 48), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.fixture(autouse=True)
def in_sight_of_the_clock(mode_tap):
    pass


def last_step(budget, monkeypatch, build=llama, **shape):
    """What the last step took, beside the plan's outcome."""
    device, fused = LateDevice(), torch._fused_adamw_
    streams = device.streams

    def update(weights, *args, **kwargs):  # The runtime calls it unseen by any mode.
        streams.kernel(0, 7 * sum(weight.nbytes for weight in weights))
        with torch._C._DisableTorchDispatch():
            fused(weights, *args, **kwargs)

    monkeypatch.setattr(torch, "_fused_adamw_", update)
    with closing(Controller(MemoryOptions(budget=parse_budget(budget), hardware=TOY_GPU), device=device)) as controller:
        torch.manual_seed(0)
        model = controller.build(build)
        controller.attach(model, adamw([w for w in model.parameters() if w.requires_grad]), StepShape(**shape))
        forwards = [lambda batch=batch: loss_of(model, batch) for batch in batches()]
        controller.plan(forwards[:1], [1])
        losses = []
        for forward in forwards:
            started, copied, streams.stalled = streams.end_step(), dict(streams.copied), 0.0
            with KernelClock(streams):
                losses.append(controller.backward(forward, last=True).item())
                controller.step()
        return SimpleNamespace(
            losses=losses,
            seconds=streams.end_step() - started,
            stalled=streams.stalled,
            copied=[streams.copied[way] - copied[way] for way in ("upload", "download")],
            host_waits=streams.host_waits,
            forced=controller.runtime.ledger.forced_bytes,
            peak=controller.usage().tensor_peak_bytes,
            plan=controller._decision.plan,
            predicted=controller._decision.outcome,
        )


@pytest.fixture(scope="module")
def plain_losses():
    return train_plain(llama, batches(), adamw).losses


@pytest.mark.parametrize(
    ("budget", "shape"), [("70%", {}), ("40%", {}), ("20%", {}), ("35%", {"whole_gradients": True})], ids=str
)
def test_a_step_takes_its_predicted_time_and_has_no_wait_that_the_plan_lacks(budget, shape, monkeypatch, plain_losses):
    step = last_step(budget, monkeypatch, **shape)
    predicted = step.predicted
    assert step.losses == plain_losses
    assert step.seconds == pytest.approx(predicted.seconds, rel=0.1)
    assert step.copied == [predicted.uploaded_bytes, predicted.downloaded_bytes]
    assert step.stalled <= predicted.stalled_seconds + 0.02 * predicted.seconds
    assert step.host_waits == 0
    assert predicted.uploaded_bytes > 0


def test_frozen_weights_come_back_in_each_step_and_are_not_written_again(monkeypatch):
    step = last_step("25%", monkeypatch, mostly_frozen)
    assert step.copied == [step.predicted.uploaded_bytes, step.predicted.downloaded_bytes]
    assert step.copied[0] > step.copied[1]


def test_a_plan_still_recomputes_in_a_budget_that_the_largest_replays_pass(monkeypatch):
    step = last_step("20%", monkeypatch, mostly_frozen)
    assert step.plan.strategy == "auto" and step.predicted.recompute > 0 == step.forced


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_exactly_when_copies_complete_late():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["exceptions"], return_tensors="pt").input_ids
    rows = [{"input_ids": tokens[:, :96], "labels": tokens[:, :96]}] * STEPS

    def build():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()

    def optimizer(weights):
        return torch.optim.AdamW(weights, lr=1e-4, fused=True)

    device = LateDevice()
    run = train_fitted(build, rows, "auto", "30%", optimizer, backend=device)
    assert_identical(run, train_plain(build, rows, optimizer))
    assert run.losses[-1] < run.losses[0] and device.streams.copies > 100
