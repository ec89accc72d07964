"""Real steps of a small Llama, on the stand-in GPU's modelled clocks, take what their plan predicts."""

import time
from contextlib import closing
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from harness import adamw, assert_identical, loss_of, train_fitted, train_plain

from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.planning.step import StepShape
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.options import Hardware, MemoryOptions

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu
STEPS = 3
# As slow beside a toy model as a GPU is beside a large one.
TOY_GPU = Hardware(upload_gbps=0.02, download_gbps=0.02, tflops=0.004, memory_gbps=1.0)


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


@pytest.fixture
def toy_gpu(card):
    # The stand-in's rate is that of 16-bit products, which it takes to be ten times as fast.
    card.set(tflops=10 * TOY_GPU.tflops, memory_gbps=TOY_GPU.memory_gbps, link_gbps=TOY_GPU.upload_gbps)
    return card


def last_step(budget, toy_gpu, build=llama, **shape):
    """What the last step took, beside the plan's outcome."""
    on_gpu = [{name: tensor.cuda() for name, tensor in batch.items()} for batch in batches()]
    plain = build().cuda()
    before = toy_gpu.counts()
    plain(**on_gpu[0])
    models_own = toy_gpu.counts() - before  # It reads a flag from the GPU, to choose its mask.
    del plain
    with closing(Controller(MemoryOptions(budget=parse_budget(budget), device="cuda", hardware=TOY_GPU))) as controller:
        torch.manual_seed(0)
        model = controller.build(build)
        controller.attach(model, adamw([w for w in model.parameters() if w.requires_grad]), StepShape(**shape))
        forwards = [lambda batch=batch: loss_of(model, batch, "cuda") for batch in on_gpu]
        controller.plan(Work(forwards[:1], [1]))
        losses = []
        for forward in forwards:
            torch.cuda.current_stream().synchronize()
            started, before = time.perf_counter(), toy_gpu.counts()
            forced = controller.runtime.ledger.forced_bytes
            losses.append(controller.backward(forward, last=True))
            controller.step()
            counts = toy_gpu.counts() - before - models_own
        torch.cuda.current_stream().synchronize()
        return SimpleNamespace(
            seconds=time.perf_counter() - started,
            losses=[loss.item() for loss in losses],
            stalled=counts.stalled_nanoseconds / 1e9,
            copied=[counts.uploaded_bytes, counts.downloaded_bytes],
            host_waits=counts.host_waits + counts.device_waits,
            forced=controller.runtime.ledger.forced_bytes - forced,
            peak=controller.report.usage().tensor_peak_bytes,
            plan=controller.limits.decision.plan,
            predicted=controller.limits.decision.outcome,
        )


@pytest.fixture(scope="module")
def plain_losses():
    return train_plain(llama, batches(), adamw, device="cuda").losses


@pytest.mark.parametrize(
    ("budget", "shape"),
    [("70%", {}), ("40%", {}), ("20%", {}), ("35%", {"whole_gradients": True})],
    ids=str,
)
def test_a_step_takes_its_predicted_time_and_has_no_wait_that_the_plan_lacks(budget, shape, toy_gpu, plain_losses):
    step = last_step(budget, toy_gpu, **shape)
    predicted = step.predicted
    assert step.losses == plain_losses
    assert step.seconds == pytest.approx(predicted.seconds, rel=0.1)
    assert step.copied == [predicted.uploaded_bytes, predicted.downloaded_bytes]
    assert step.stalled <= predicted.stalled_seconds + 0.02 * predicted.seconds
    assert step.host_waits == 0
    assert predicted.uploaded_bytes > 0


def test_frozen_weights_come_back_in_each_step_and_are_not_written_again(toy_gpu):
    step = last_step("25%", toy_gpu, mostly_frozen)
    assert step.copied == [step.predicted.uploaded_bytes, step.predicted.downloaded_bytes]
    assert step.copied[0] > step.copied[1]


def test_a_plan_still_recomputes_in_a_budget_that_the_largest_replays_pass(toy_gpu):
    step = last_step("20%", toy_gpu, mostly_frozen)
    assert step.plan.strategy == "auto" and step.predicted.recompute > 0 == step.forced


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_exactly(card):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["exceptions"], return_tensors="pt").input_ids
    rows = [{"input_ids": tokens[:, :96], "labels": tokens[:, :96]}] * STEPS

    def build():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()

    def optimizer(weights):
        return torch.optim.AdamW(weights, lr=1e-4, fused=True)

    before = card.counts()
    run = train_fitted(build, rows, "auto", "30%", optimizer, device="cuda")
    assert_identical(run, train_plain(build, rows, optimizer, device="cuda"))
    assert run.losses[-1] < run.losses[0] and (card.counts() - before).uploaded_bytes > 2**30
