import io
import json
import re
import sys
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toy_jobs import (
    SGD,
    Points,
    Streamed,
    assert_close,
    assert_identical,
    memory,
    metric,
    mlp,
    noisy,
    noisy_mlp,
    result_of,
    run,
    toy,
    trained,
    with_validation,
)

from tightfit.engine.commands.summary import memory_summary
from tightfit.engine.control.controller import Controller
from tightfit.engine.data.info import DataInfo
from tightfit.engine.spec.budget import MIB, parse_size
from tightfit.engine.spec.errors import BudgetTooSmall
from tightfit.engine.spec.result import Result
from tightfit.engine.training import schedules
from tightfit.engine.training.whole_model import WholeModelRunner


def plain_loop(build, epochs, clip_norm=None):
    torch.manual_seed(0)
    model, losses = build(), []
    optimizer = SGD(model.parameters())
    for _ in range(epochs):
        for inputs, labels in DataLoader(Points(), 4, generator=torch.Generator()):
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return model.state_dict(), losses


def test_the_loop_is_an_ordinary_loop_bit_for_bit(tmp_path):
    expected, losses = plain_loop(noisy_mlp, epochs=2)
    # Validation between the epochs must disturb neither the dropout masks nor the statistics.
    job = toy(tmp_path, model=noisy_mlp, data=with_validation, steps=None, epochs=2, threads=None)
    assert_identical(trained(job), expected)
    assert metric(tmp_path, "loss") == losses
    assert metric(tmp_path, "step") == list(range(1, 13))


def test_clipping_uses_the_global_norm(tmp_path):
    assert_close(trained(toy(tmp_path, steps=6, clip_norm=0.3)), plain_loop(mlp, 1, clip_norm=0.3)[0])
    assert max(metric(tmp_path, "grad_norm")) > 0.3


@pytest.mark.parametrize(
    "keys",
    [
        {"batch_size": 8, "microbatches": 3},
        {"batch_size": 8, "microbatches": 8},
        {"batch_size": 4, "accumulate": 2},
        {"batch_size": 4, "accumulate": 2, "microbatches": 3, "data": Streamed},
    ],
)
def test_pieces_give_the_whole_batchs_update_also_when_the_last_is_short(tmp_path, keys):
    whole = trained(toy(tmp_path / "whole", batch_size=8))
    assert_close(trained(toy(tmp_path / "pieces", **keys)), whole)
    assert metric(tmp_path / "pieces", "loss") == pytest.approx(metric(tmp_path / "whole", "loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"steps": None}, 100),
        ({"steps": 2, "epochs": 5}, 2),
        ({"steps": None, "epochs": 2, "accumulate": 4}, 4),
        ({"steps": None, "epochs": 2, "data": Streamed}, 12),
    ],
)
def test_the_length_of_a_run(tmp_path, keys, steps):
    assert run(toy(tmp_path, **keys)).steps == steps == len(metric(tmp_path, "loss"))


def test_the_schedule_spans_the_run(tmp_path):
    trained(toy(tmp_path, steps=None, epochs=1, scheduler=partial(schedules.cosine, 2, 0.0)))
    assert metric(tmp_path, "lr") == pytest.approx([0.05, 0.1, 0.1, 0.085355, 0.05, 0.014645], abs=1e-6)


def test_validation_is_the_mean_over_samples(tmp_path):
    model, val = noisy_mlp(), Points(9)
    model.load_state_dict(trained(toy(tmp_path, model=noisy_mlp, data=with_validation, microbatches=2)))
    logits, result = model.eval()(val.inputs), result_of(tmp_path)
    assert result["val_loss"] == pytest.approx(F.cross_entropy(logits, val.labels).item(), rel=1e-5)
    assert result["val_accuracy"] == (logits.argmax(1) == val.labels).sum().item() / 9


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tmp_path, precision):
    # Small gradients: without the loss scale, fp16 would flush most of them to zero.
    small = {"loss": lambda: lambda out, y: 1e-7 * F.cross_entropy(out, y), "optimizer": partial(SGD, lr=1e6)}
    full, half = trained(toy(tmp_path / "a", **small)), trained(toy(tmp_path / "b", precision=precision, **small))
    torch.testing.assert_close(half, full, rtol=0, atol=4e-3)
    assert not torch.equal(half["0.weight"], full["0.weight"])


def test_an_overflow_skips_the_step_and_lowers_the_scale(tmp_path, capsys):
    large = {"loss": lambda: lambda out, y: 1e4 * F.cross_entropy(out, y), "precision": "fp16"}
    torch.manual_seed(0)
    untrained = mlp().state_dict()
    assert_identical(trained(toy(tmp_path, **large)), untrained)
    assert metric(tmp_path, "skipped") == [True] * 4
    assert metric(tmp_path, "loss_scale") == [2**16, 2**16, 2**15, 2**14]
    assert "4 of 4 steps overflowed" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "stopped_at"), [(50, 10), (3, 3), (1, 1)])
def test_a_loss_that_stays_non_finite_stops_the_run(tmp_path, capsys, steps, stopped_at):
    result = run(toy(tmp_path, steps=steps, loss=lambda: lambda out, y: out.sum() * torch.nan, save_every=1))
    assert (result.status, result.exit_code, result.steps) == ("failed", 1, stopped_at)
    assert "optimizer.lr" in capsys.readouterr().err
    assert "NaN," not in (tmp_path / "metrics.jsonl").read_text()
    assert not (tmp_path / "weights").exists() and not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("batch_size", [4, 2**16])
def test_planning_does_not_spoil_a_batch_that_the_model_writes_into(tmp_path, batch_size):
    def model():
        return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(6, 3))

    class Whole(Points):
        def __getitems__(self, rows):
            return self.inputs[rows], self.labels[rows]

        def collate_fn(self, items):
            return items

    torch.manual_seed(0)
    expected, points = model(), Whole(batch_size)
    loss = F.cross_entropy(expected(points.inputs.clone()), points.labels).item()
    result = run(toy(tmp_path, model=model, data=lambda: points, batch_size=batch_size, steps=1))
    assert result.loss == pytest.approx(loss, rel=1e-6)


class Growing(Points):
    """The fifth batch is longer than the first three."""

    def __getitem__(self, index):
        return self.inputs[index].repeat(9 if index // 4 == 4 else 2, 1), self.labels[index]


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d((1, 6)), nn.Flatten(), *noisy_mlp())


class Ranked(Growing):
    info = DataInfo(lengths=numpy.array([9 if index // 4 == 4 else 2 for index in range(len(Growing()))]))

    def collate_fn(self, rows):
        inputs, labels = zip(*rows, strict=True)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.stack(labels)


@pytest.mark.parametrize(
    ("strategy", "keys", "longest"),
    [
        ("offload", {"data": Growing}, [2, 9]),
        ("none", {"data": Growing}, [2]),
        ("offload", {"data": Ranked}, [9]),
        ("offload", {"data": Ranked, "steps": 4}, [2]),
    ],
    ids=["once more", "not where memory is ample", "ahead where the data knows it", "not if the run ends before"],
)
def test_a_larger_batch_is_traced(tmp_path, monkeypatch, strategy, keys, longest):
    plan, profiled = WholeModelRunner.plan, []

    def noting(self, batches, *more):
        profiled.append(max(batch.data[0].shape[1] for batch in batches))
        plan(self, batches, *more)

    monkeypatch.setattr(WholeModelRunner, "plan", noting)
    trained(toy(tmp_path, model=pooled, memory=memory(strategy), **{"steps": 12} | keys))
    assert profiled == longest


def test_a_share_outlasts_a_much_longer_batch(tmp_path):
    def data():
        return [(torch.full((256 if number < 5 else 4096, 16), number / 8), torch.tensor(0)) for number in range(8)]

    def model():
        layers = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(12))
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d((1, 3)), nn.Flatten())

    job = partial(toy, model=model, data=data, batch_size=1, steps=8, shuffle=False)
    assert_identical(trained(job(tmp_path / "ours", memory=memory("auto", "60%"))), trained(job(tmp_path / "plain")))


@pytest.mark.parametrize(("method", "allowed"), [("plan", 1), ("check", 3)])
def test_a_late_refusal_saves_a_checkpoint_and_names_the_new_minimum(tmp_path, monkeypatch, method, allowed):
    job = partial(noisy, model=pooled, data=Growing, shuffle=False, memory=memory("offload"))
    real, calls = getattr(Controller, method), []

    def refusing(self, *args):
        calls.append(method)
        if len(calls) > allowed:
            raise BudgetTooSmall("budget is too small.", 123456789)
        real(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Controller, method, refusing)
        result = run(job(tmp_path / "refused"))
    assert (result.status, result.exit_code, result.steps) == ("infeasible", 3, 4)
    assert result.minimum_budget_bytes == 123456789 and f"resume={tmp_path / 'refused'}" in result.error
    assert_identical(trained(job(tmp_path / "resumed", resume=tmp_path / "refused")), trained(job(tmp_path / "whole")))


def test_a_refusal_in_the_middle_of_a_step_saves_the_step_before(tmp_path, monkeypatch):
    job = partial(noisy, model=lambda: mlp().insert(2, nn.Dropout()), accumulate=2)
    backward, calls = Controller.backward, []

    def refusing(self, forward, last, size):
        calls.append(last)
        if len(calls) == 6:
            raise BudgetTooSmall("budget is too small.", 123456789)
        return backward(self, forward, last=last, size=size)

    with monkeypatch.context() as patch:
        patch.setattr(Controller, "backward", refusing)
        result = run(job(tmp_path / "refused"))
    assert result.exit_code == 3 and "Step 2 is saved" in result.error
    assert_identical(trained(job(tmp_path / "resumed", resume=tmp_path / "refused")), trained(job(tmp_path / "whole")))


class Unopened(Points):
    def __getitem__(self, index):
        return torch.load("no-such-sample")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data": lambda: []}, "no training samples"),
        ({"data": lambda: {"training": Points()}}, "`train`"),
        ({"data": lambda: (Points(), Points())}, "mapping with `train`"),
        ({"data": lambda: [Points(), Points()]}, "mapping with `train`"),
        ({"data": lambda: [{"x": torch.zeros(6), "y": 0}] * 4}, "keys x, y, which does not fit the model's forward"),
        ({"model": lambda: nn.Bilinear(6, 6, 3)}, "forward(input1, input2)"),
        ({"data": Unopened}, "cannot open no-such-sample"),
        ({"data": partial(Streamed, Unopened)}, "cannot open no-such-sample"),
        ({"data": partial(Points, 13), "model": noisy_mlp}, "Choose a batch_size"),
        ({"data": lambda: 3}, "must return a Dataset"),
        ({"data": lambda: [(torch.zeros(6), 0, 0)] * 4}, "(input, target)"),
        ({"data": lambda: [(torch.zeros(n), 0) for n in range(1, 5)]}, "collate_fn"),
        ({"data": lambda: [{"input": torch.zeros(6)}] * 4}, "must return a scalar"),
        ({"model": lambda: "text"}, "nn.Module"),
        ({"model": lambda: mlp().requires_grad_(False)}, "nothing to train"),
        ({"loss": partial(nn.CrossEntropyLoss, reduction="none")}, "one number per batch"),
        ({"scheduler": partial(schedules.step, 0)}, "scheduler.every"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, capsys, keys, words):
    assert run(toy(tmp_path, **keys)).exit_code == 2
    printed = capsys.readouterr().err
    assert words in printed and words in result_of(tmp_path)["error"] and "Traceback" not in printed


def test_running_out_of_memory_gets_advice_even_when_wrapped(tmp_path, capsys):
    def model():
        try:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        except RuntimeError as error:
            raise ValueError("Error in call to target") from error

    assert run(toy(tmp_path, model=model)).exit_code == 1
    assert result_of(tmp_path)["status"] == "oom" and "microbatches" in result_of(tmp_path)["error"]
    assert "Traceback" not in capsys.readouterr().err


def test_a_fault_in_the_users_code_shows_its_place(tmp_path, capsys):
    result = run(toy(tmp_path, model=lambda: 1 / 0))
    assert (result.status, result.error) == ("failed", "ZeroDivisionError: division by zero")
    assert __file__ in capsys.readouterr().err


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ((torch.zeros(6).double(), 0), "The model was given float64 [4, 6]"),
        ((torch.zeros(6), torch.zeros(2)), "the output float32 [4, 3] and the target float32 [4, 2]"),
    ],
)
def test_a_fault_in_the_model_or_the_loss_names_what_it_was_given(tmp_path, capsys, item, words):
    result = run(toy(tmp_path, data=lambda: [item] * 4))
    assert result.exit_code == 1 and words in result.error and "Traceback" in capsys.readouterr().err


def test_plan_trains_nothing(tmp_path):
    result = run(toy(tmp_path, command="plan", memory=memory("offload", slices=2)))
    assert (result.status, result.steps) == ("ok", 0) and result.predicted_peak_bytes > 0
    assert json.loads((tmp_path / "plan.json").read_text())
    assert not (tmp_path / "weights").exists() and not (tmp_path / "metrics.jsonl").exists()


def test_the_parts_of_the_predicted_peak_add_up(tmp_path, capsys):
    run(toy(tmp_path, command="plan"))
    [line] = re.findall("predicted peak: .*", capsys.readouterr().out)
    peak, floor, tensors, _, rest = (parse_size(size, "size") for size in re.findall(r"[\d.]+(?:[KMG]i)?B", line))
    assert peak == pytest.approx(floor + tensors + rest, abs=2 * MIB)


def test_the_summary_says_what_a_share_comes_to():
    result = Result(budget_bytes=900 * MIB)
    assert memory_summary(result, None) == "budget: 900MiB"
    assert memory_summary(result, 0.5) == "budget (50% of the tensors) as a whole process: 900MiB"


def test_a_log_gets_a_few_plain_lines_and_a_summary(tmp_path, capsys):
    trained(toy(tmp_path, steps=60, data=with_validation))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\r" not in printed and printed.count("\n") < 20
    for words in ("step 60/60 | loss", "valid accuracy: ", "samples/sec", "sec/epoch", "peak memory", str(tmp_path)):
        assert words in printed
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"checkpoints", "metrics.jsonl", "plan.json", "result.json", "weights"}


def test_a_terminal_gets_a_bar_and_its_cursor_back(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    trained(toy(tmp_path))
    shown = screen.getvalue()
    assert "━" in shown and "samples/s | memory" in shown
    assert shown.index("\x1b[?25l") < shown.rindex("\x1b[?25h") < shown.index("Trained 4 steps")


def test_tensorboard_gets_the_same_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = run(toy(tmp_path, logger="tensorboard", data=with_validation))
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in log.Scalars("loss")] == pytest.approx(metric(tmp_path, "loss"))
    assert log.Scalars("val_loss")[0].value == pytest.approx(result.val_loss)


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = mlp(), wrap

    def forward(self, x):
        return self.wrap(self.inner(x))


def test_a_built_in_loss_takes_the_logits_of_an_output(tmp_path):
    trained(toy(tmp_path / "tensor"))
    trained(toy(tmp_path / "output", model=lambda: Wrapped(lambda y: {"logits": y})))
    assert metric(tmp_path / "output", "loss") == metric(tmp_path / "tensor", "loss")


def test_an_output_that_the_loss_cannot_take_is_named(tmp_path):
    result = run(toy(tmp_path, model=lambda: Wrapped(lambda y: (y, y))))
    assert result.exit_code == 2 and "returned a tuple" in result.error


@pytest.mark.parametrize(("strategy", "notices"), [("offload", 1), ("none", 0)])
def test_a_run_says_once_what_a_step_writes_to_the_disk(tmp_path, capsys, strategy, notices):
    def wide():
        return nn.Sequential(mlp(), nn.LazyLinear(1024), nn.Linear(1024, 1024), nn.Linear(1024, 8))

    trained(toy(tmp_path, model=wide, memory=memory(strategy), steps=4))
    written = re.findall(
        r"A step writes ([\d.]+)MiB to the spill file.* up to [\d.,]+[GT]iB a day", capsys.readouterr().out
    )
    assert len(written) == notices and all(float(mib) >= 4 for mib in written)
