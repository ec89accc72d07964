import os
import select
import signal
from functools import partial

import pytest
from toy_faults import (
    MarksItsReaders,
    die_at_disk_call,
    die_while_weights_are_written,
    kill_self,
    limit_file_size,
    signalled_model,
)
from toy_jobs import (
    after_steps,
    assert_identical,
    metric,
    noisy,
    result_of,
    run_apart,
    signal_group,
    trained,
    weights,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return trained(noisy(tmp_path_factory.mktemp("whole")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_exits(tmp_path, whole, number):
    stop = partial(after_steps, 5, partial(signal_group, number))
    assert run_apart(noisy(tmp_path / "stopped", workers=1), prepare=stop) == [128 + number]
    result = result_of(tmp_path / "stopped")
    assert (result["status"], result["steps"]) == ("interrupted", 5) and "resume=" in result["error"]
    assert_identical(trained(noisy(tmp_path / "resumed", resume=tmp_path / "stopped")), whole)


def test_a_signal_before_training_stops_at_once(tmp_path):
    assert run_apart(noisy(tmp_path, model=signalled_model)) == [143]
    assert result_of(tmp_path)["status"] == "interrupted" and not (tmp_path / "checkpoints").exists()


# A checkpoint is 47 calls: the early ones write tensors, and the last are the flushes, the rename and the pruning.
@pytest.mark.parametrize("call", [1, 12, *range(37, 48), 60])
def test_a_kill_in_the_middle_of_a_save_loses_no_finished_checkpoint(tmp_path, whole, call):
    arm = partial(after_steps, 6, partial(die_at_disk_call, call))
    assert run_apart(noisy(tmp_path / "killed", save_every=2), prepare=arm) == [-signal.SIGKILL]
    assert len(list((tmp_path / "killed" / "checkpoints").glob("step-*"))) >= 2
    assert_identical(trained(noisy(tmp_path / "resumed", resume=tmp_path / "killed")), whole)
    assert metric(tmp_path / "resumed", "step") == list(range(1, 10))


def test_a_kill_while_the_weights_are_saved_leaves_none_that_are_torn(tmp_path, whole):
    assert run_apart(noisy(tmp_path, save_every=100), prepare=die_while_weights_are_written) == [-signal.SIGKILL]
    assert list(tmp_path.glob(".*weights*/*.safetensors")) and not (tmp_path / "weights").exists()
    assert_identical(trained(noisy(tmp_path, resume=tmp_path)), whole)


def test_a_killed_job_takes_its_workers_with_it(tmp_path):
    os.mkfifo(tmp_path / "alive")
    pipe = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    job = noisy(tmp_path, data=partial(MarksItsReaders, tmp_path / "alive"), workers=2)
    assert run_apart(job, prepare=partial(after_steps, 2, kill_self)) == [-signal.SIGKILL]
    assert os.read(pipe, 100) == b"xx"
    assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 100) == b""  # every holder of the pipe is gone
    os.close(pipe)


def test_a_full_disk_costs_neither_the_run_nor_a_checkpoint(tmp_path, whole):
    full = tmp_path / "full"
    assert run_apart(noisy(full, save_every=2), prepare=partial(after_steps, 5, limit_file_size)) == [0]
    assert result_of(full)["saved_step"] == 4
    assert_identical(weights(full), whole)
    assert sorted(path.name for path in (full / "checkpoints").iterdir()) == ["step-00000002", "step-00000004"]
    trained(noisy(tmp_path / "resumed", resume=full))
    assert_identical(weights(tmp_path / "resumed"), whole)


def test_a_disk_that_fills_in_the_middle_of_a_line_leaves_whole_lines(tmp_path):
    job = noisy(tmp_path, steps=100)
    assert run_apart(job, prepare=partial(after_steps, 1, limit_file_size)) == [1]
    assert "metrics.jsonl" in result_of(tmp_path)["error"]
    assert metric(tmp_path, "step") == list(range(1, result_of(tmp_path)["steps"]))
