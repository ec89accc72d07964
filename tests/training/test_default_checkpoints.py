"""With no save_every, a run is saved by the clock and at its end, and never fails for it."""

import shutil
import time
from functools import partial
from types import SimpleNamespace

import torch
from toy_jobs import Points, assert_identical, memory, mlp, noisy, run, toy, trained

from tightfit.engine.training import recovery
from tightfit.engine.training.loop import Loop


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def test_a_finished_run_leaves_one_checkpoint_and_can_be_extended(tmp_path, capsys):
    trained(noisy(tmp_path / "first", steps=4))
    extended = trained(noisy(tmp_path / "longer", resume=tmp_path / "first"))
    assert "Trained 5 more steps, to step 9" in capsys.readouterr().out
    assert_identical(extended, trained(noisy(tmp_path / "whole", save_every=None)))
    assert [saved_steps(tmp_path / name) for name in ("first", "longer", "whole")] == [[4], [9], []]


def test_an_error_in_backward_costs_at_most_a_quarter_of_an_hour(tmp_path, monkeypatch):
    minutes, record = [0], Loop._record
    monkeypatch.setattr(recovery, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * sum(minutes)))
    monkeypatch.setattr(Loop, "_record", lambda *arguments: minutes.append(8) or record(*arguments))

    def fragile():
        def hook(module, inputs, output):
            if sum(minutes) == 7 * 8:
                output.register_hook(lambda _: 1 / 0)

        model = mlp()
        model[0].register_forward_hook(hook)
        return model

    job = partial(toy, steps=9, memory=memory("offload", slices=3))
    result = run(job(tmp_path / "failed", model=fragile))
    assert (result.steps, result.saved_step, saved_steps(tmp_path / "failed")) == (7, 6, [4, 6])
    assert_identical(trained(job(tmp_path / "then", resume=tmp_path / "failed")), trained(job(tmp_path / "whole")))
    assert saved_steps(tmp_path / "whole") == [9]


def test_a_disk_without_room_is_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    trained(toy(tmp_path))
    assert "has 4KiB free" in capsys.readouterr().err and not saved_steps(tmp_path)


def test_state_that_cannot_be_saved_stops_only_a_job_that_asked_for_checkpoints(tmp_path, capsys):
    class Odd(torch.optim.SGD):
        def step(self):
            super().step()
            self.state["note"] = object()

    trained(toy(tmp_path / "default", optimizer=Odd))
    assert "Step 4 has no checkpoint" in capsys.readouterr().err
    assert "cannot hold" in run(toy(tmp_path / "asked", optimizer=Odd, save_every=2)).error


def test_a_resume_with_no_step_left_says_so(tmp_path, capsys):
    trained(toy(tmp_path / "first"))
    capsys.readouterr()
    trained(toy(tmp_path / "then", steps=3, resume=tmp_path / "first"))
    printed = capsys.readouterr()
    assert "No step is left" in printed.err and "Trained nothing more; the run stays at step 4" in printed.out
    assert saved_steps(tmp_path / "then") == [4]


def test_a_resume_with_no_step_left_refuses_other_data(tmp_path):
    trained(toy(tmp_path / "first"))
    result = run(toy(tmp_path / "then", data=partial(Points, 9), resume=tmp_path / "first"))
    assert result.exit_code == 2 and "model.name" in result.error and not (tmp_path / "then/weights").exists()


def test_a_resume_notices_other_data_with_as_many_rows(tmp_path, capsys):
    trained(toy(tmp_path / "first", steps=2))
    trained(toy(tmp_path / "same", resume=tmp_path / "first"))
    assert "warning" not in capsys.readouterr().err
    relabelled = Points()
    relabelled.labels = (relabelled.labels + 1) % 3
    trained(toy(tmp_path / "other", data=lambda: relabelled, resume=tmp_path / "first"))
    assert "the data gave other samples" in capsys.readouterr().err
