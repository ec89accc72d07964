import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from toy_jobs import (
    SGD,
    Augmented,
    Points,
    Streamed,
    assert_identical,
    memory,
    metric,
    mlp,
    noisy,
    noisy_mlp,
    run,
    toy,
    trained,
    weights,
)

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.job import AdaScaleOptions
from tightfit.engine.spec.result import Result

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"


class Remembering(nn.Module):
    """State outside the parameters: a buffer that ``state_dict`` omits, one that grows, and extra state."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(), 0
        self.register_buffer("mean", torch.zeros(6), persistent=False)
        self.register_buffer("history", torch.zeros(1))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        self.history = torch.cat([self.history, x[0, :1]])
        return self.body(x - self.mean + self.history.mean() + self.calls)

    def get_extra_state(self):
        return {"calls": (self.calls, "times")}

    def set_extra_state(self, state):
        self.calls = state["calls"][0]


@pytest.mark.parametrize(
    ("shared", "first", "then"),
    [
        ({}, {}, {"workers": 2}),
        ({}, {"memory": memory("offload", slices=3)}, {}),
        ({"optimizer": SGD}, {"workers": 1}, {"memory": memory("offload", slices=2)}),
        ({"optimizer": torch.optim.Adam, "model": Remembering}, {}, {}),
        ({"data": partial(Streamed, Augmented)}, {}, {}),
        ({"adascale": AdaScaleOptions(), "accumulate": 2, "precision": "fp16"}, {}, {"memory": memory("checkpoint")}),
    ],
    ids=["workers", "from-offload", "to-offload", "odd-state", "streamed", "adascale-fp16"],
)
def test_a_resumed_run_is_bit_identical(tmp_path, shared, first, then):
    whole = trained(noisy(tmp_path / "whole", **shared))
    trained(noisy(tmp_path / "first", **shared, **first, steps=4, save_every=4))
    # With another start, so that starting over cannot pass.
    other = partial(scrambled, shared.pop("model", noisy_mlp))
    assert_identical(trained(noisy(tmp_path / "then", **shared, **then, model=other, resume=tmp_path / "first")), whole)
    for name in ("step", "loss", "lr", "gain", "loss_scale"):
        assert metric(tmp_path / "then", name) == metric(tmp_path / "whole", name)


def scrambled(build):
    torch.manual_seed(99)
    return build()


def test_extra_state_comes_back(tmp_path):
    def counted():
        model = Remembering()
        model.calls = 3
        return model

    trained(toy(tmp_path / "first", model=counted, steps=1, save_every=1))
    resumed = trained(toy(tmp_path / "then", model=Remembering, resume=tmp_path / "first"))
    assert_identical(resumed, trained(toy(tmp_path / "whole", model=counted)))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    trained(noisy(folder, save_every=2))
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_the_last_two_checkpoints_are_kept(finished):
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["step-00000008", "step-00000009"]


def truncate(folder):
    path = folder / "state-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def flip_a_bit(folder):
    data = bytearray((folder / "state-00000.safetensors").read_bytes())
    data[-20] ^= 1
    (folder / "state-00000.safetensors").write_bytes(data)


def edit_manifest(old, new, folder):
    text = (folder / "checkpoint.json").read_text()
    assert old in text
    (folder / "checkpoint.json").write_text(text.replace(old, new))


DAMAGE = {
    "truncated": (truncate, "bytes"),
    "flipped": (flip_a_bit, "checksum"),
    "no tensors": (lambda folder: (folder / "state-00000.safetensors").unlink(), "cannot be read"),
    "no manifest": (lambda folder: (folder / "checkpoint.json").unlink(), "checkpoint.json"),
    "empty manifest": (lambda folder: (folder / "checkpoint.json").write_text(""), "checkpoint.json"),
    "edited": (partial(edit_manifest, '"bad_losses": 0', '"bad_losses": 1'), "checkpoint.json"),
    "newer": (partial(edit_manifest, '"format": 2', '"format": 3'), "newer format 3"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_named_and_the_last_good_one_is_used(finished, copy, tmp_path, capsys, kind):
    damage, words = DAMAGE[kind]
    damage(copy / "checkpoints" / "step-00000009")
    assert_identical(trained(noisy(tmp_path / "resumed", resume=copy)), weights(finished))
    printed = capsys.readouterr()
    assert "step-00000009" in printed.err and words in printed.err and "Resuming after step 8" in printed.out

    damage(copy / "checkpoints" / "step-00000008")
    result = run(noisy(tmp_path / "refused", resume=copy))
    assert result.exit_code == 2 and words in result.error and "step-00000008" in result.error


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": partial(noisy_mlp, 8)}, "another model: its 0.weight is [16, 6]"),
        ({"model": lambda: noisy_mlp().append(nn.Linear(3, 3))}, "it has no 5.weight"),
        ({"model": lambda: noisy_mlp()[:4]}, "this model has no 4."),
        ({"optimizer": SGD}, "optimizer AdamW"),
    ],
)
def test_a_checkpoint_of_another_job_is_refused(finished, tmp_path, keys, words):
    result = run(noisy(tmp_path, resume=finished, **keys))
    assert result.exit_code == 2 and words in result.error


def test_a_folder_without_checkpoints_is_named(tmp_path):
    assert "save_every" in run(noisy(tmp_path / "a", resume=tmp_path)).error
    assert "not a folder" in run(noisy(tmp_path / "b", resume=tmp_path / "absent")).error


def test_changed_settings_are_pointed_out(finished, tmp_path, capsys):
    trained(noisy(tmp_path, resume=finished, steps=10, batch_size=2, seed=5))
    assert "seed was 0, batch_size was 4" in capsys.readouterr().err


def test_a_run_resumes_in_its_own_folder_from_a_named_checkpoint(finished, copy):
    assert_identical(
        trained(noisy(copy, resume=copy / "checkpoints" / "step-00000008", save_every=2)), weights(finished)
    )
    assert metric(copy, "loss") == metric(finished, "loss")


def format_1_job(folder, **keys):
    """The job that wrote the fixture, which stopped after 2 steps. It draws nothing that a torch release may change."""
    settings = {"adascale": AdaScaleOptions(), "accumulate": 2, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
    points = [(torch.arange(6.0).add(n).sin(), n % 3) for n in range(22)]
    return toy(folder, model=partial(mlp, 4), data=lambda: points, **settings, **keys)


def test_format_1_still_opens(tmp_path):
    assert Result(**json.loads((FORMAT_1 / "result.json").read_text())).steps == 2
    trained(format_1_job(tmp_path, resume=FORMAT_1, steps=5, seed=0))
    expected = json.loads((FORMAT_1 / "continued.json").read_text())
    assert metric(tmp_path, "loss") == pytest.approx(expected["loss"], rel=1e-4)
    assert metric(tmp_path, "gain") == pytest.approx(expected["gain"], rel=1e-4)


class Unreadable(Points):
    def __getitem__(self, index):
        raise ConfigError("The image cannot be read.")


@pytest.mark.parametrize("length", [{"steps": 3}, {"steps": None, "epochs": 2}], ids=["final", "between_epochs"])
def test_an_error_in_validation_loses_no_training(tmp_path, length):
    result = run(toy(tmp_path / "failed", data=lambda: {"train": Points(), "validation": Unreadable()}, **length))
    assert result.exit_code == 2 and "continue with resume=" in result.error
    resumed = trained(toy(tmp_path / "resumed", resume=tmp_path / "failed", **length))
    assert_identical(resumed, trained(toy(tmp_path / "whole", **length)))


def test_a_model_with_lazy_layers_resumes(tmp_path):
    def lazy():
        return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3))

    trained(toy(tmp_path / "half", model=lazy, steps=2, save_every=2))
    resumed = trained(toy(tmp_path / "resumed", model=lazy, resume=tmp_path / "half"))
    assert_identical(resumed, trained(toy(tmp_path / "whole", model=lazy)))
