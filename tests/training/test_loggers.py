"""Each logger for real: TensorBoard's files, W&B offline, and MLflow on SQLite."""

import json
import sqlite3
import sys
import threading
from functools import partial

import pytest
from toy_jobs import memory, metric, run, toy, trained, with_validation

from tightfit.engine.training.loggers import tracker
from tightfit.engine.training.loop import Loop

CONFIG = {"optimizer": {"lr": 0.1, "betas": [0.9, 0.99]}, "note": "<b>é</b>"}
logged = partial(toy, data=with_validation, eval_every=2, save_every=2, config=CONFIG)


def series(folder, name):
    return [(step, value) for step, value in enumerate(metric(folder, name), 1) if value is not None]


def test_tensorboard_has_each_metric_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trained(logged(tmp_path, logger="tensorboard"))
    trained(logged(tmp_path, logger="tensorboard", steps=6, resume=tmp_path))
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_loss"):
        assert {event.step: event.value for event in log.Scalars(name)} == pytest.approx(dict(series(tmp_path, name)))
    assert len(log.Scalars("loss")) == 6 and log.Scalars("result/peak_bytes")
    assert b'"lr": 0.1' in log.Tensors("config/text_summary")[-1].tensor_proto.string_val[0]


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # After the file's header, each record has a checksum, a length and a type. These all fit in the first block.
    [path] = (folder / "wandb").glob("offline-run-*/*.wandb")
    data, records = path.read_bytes()[7:], []
    while data:
        length = int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7 : 7 + length]))
        data = data[7 + length :]
    return records


def test_wandb_gets_the_config_and_every_metric(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "mine", "CACHE_DIR": tmp_path / "cache"}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    trained(logged(tmp_path / "first", logger="wandb"))
    trained(logged(tmp_path / "second", logger="wandb", steps=6, resume=tmp_path / "first"))
    first, second = (wandb_records(tmp_path / name) for name in ("first", "second"))
    [begun], [resumed] = ([record.run for record in own if record.HasField("run")] for own in (first, second))
    assert (begun.project, begun.display_name, begun.run_id) == ("mine", "first", resumed.run_id)
    assert CONFIG.items() <= {item.key: json.loads(item.value_json) for item in begun.config.update}.items()
    histories = (record.history.item for record in second if record.HasField("history"))
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in histories]
    for name in ("loss", "lr", "val_loss", "val_accuracy"):
        assert [(row["step"], row[name]) for row in rows if name in row] == series(tmp_path / "second", name)
    assert [record.exit.exit_code for record in first if record.HasField("exit")] == [0]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow") / "runs.db"


@pytest.fixture
def mlflow_runs(store, monkeypatch, request):
    """The client, and a function that gives this test's runs, oldest first."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.chdir(store.parent)
    client = pytest.importorskip("mlflow").MlflowClient()
    return client, lambda: client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])[::-1]


def points(client, found, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(found.info.run_id, name))


def test_mlflow_goes_on_in_the_same_run_unless_the_experiment_changes(tmp_path, mlflow_runs):
    client, runs = mlflow_runs
    trained(logged(tmp_path / "first", logger="mlflow", arguments={"adapter.suits.lr": 0.1}))  # as 0.1.0 named it
    keys = {"logger": "mlflow", "steps": 6, "resume": tmp_path / "first"}
    trained(logged(tmp_path / "second", config=CONFIG | {"note": "longer"}, arguments={"data.label": "label"}, **keys))
    trained(logged(tmp_path / "fork", arguments={"optimizer.lr": 0.2}, **keys))
    same, fork = runs()
    assert (same.info.status, same.info.run_name, fork.info.run_name) == ("FINISHED", "first", "fork")
    assert same.data.params == {"optimizer.lr": "0.1", "optimizer.betas": "[0.9, 0.99]", "note": "<b>é</b>"}
    assert same.data.tags["resumed.note"] == "longer" and same.data.metrics["result/steps"] == 6
    for name in ("loss", "lr", "val_loss"):
        assert points(client, same, name) == points(client, fork, name) == series(tmp_path / "second", name)


def test_a_passing_fault_at_a_resume_starts_no_second_run(tmp_path, mlflow_runs, monkeypatch, capsys):
    import mlflow

    client, runs = mlflow_runs
    trained(logged(tmp_path / "first", logger="mlflow"))
    get_run, faults = mlflow.MlflowClient.get_run, [mlflow.MlflowException("the server is restarting")]

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        return get_run(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "get_run", flaky)
    trained(logged(tmp_path / "second", logger="mlflow", steps=6, resume=tmp_path / "first"))
    assert "the server is restarting" in capsys.readouterr().err
    assert points(client, *runs(), "loss") == series(tmp_path / "second", "loss")


def test_a_run_that_the_environment_names_gets_every_metric_of_a_new_job(tmp_path, mlflow_runs, monkeypatch):
    client, runs = mlflow_runs
    trained(logged(tmp_path / "first", logger="mlflow", steps=1))
    monkeypatch.setenv("MLFLOW_RUN_ID", runs()[0].info.run_id)
    trained(logged(tmp_path / "second", logger="mlflow", steps=1, seed=1))
    assert points(client, *runs(), "loss") == sorted(
        series(tmp_path / "first", "loss") + series(tmp_path / "second", "loss")
    )


def test_mlflow_has_a_failed_run_for_a_refused_job_and_none_for_a_plan(tmp_path, mlflow_runs):
    assert run(logged(tmp_path, logger="mlflow", memory=memory(budget="1MiB"))).status == "infeasible"
    assert run(logged(tmp_path, logger="mlflow", command="plan")).status == "ok"
    assert [found.info.status for found in mlflow_runs[1]()] == ["FAILED"]


def test_a_logger_that_fails_warns_once_and_catches_up(tmp_path, mlflow_runs, store, monkeypatch, capsys):
    client, runs = mlflow_runs
    record, attempt, failures = Loop._record, tracker.Tracker._try, threading.Semaphore(0)

    def rename_table(old, new):
        with sqlite3.connect(store) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    def trying(self, *arguments):
        attempt(self, *arguments)
        if self._failure:
            failures.release()

    def recording(self, *arguments):
        if self._state.step == 0:
            rename_table("metrics", "away")
        record(self, *arguments)
        if self._state.step == 3:
            assert failures.acquire(timeout=60) and failures.acquire(timeout=60)
            rename_table("away", "metrics")

    monkeypatch.setattr(tracker, "SECONDS_BETWEEN_SENDS", 0.05)
    monkeypatch.setattr(tracker.Tracker, "_try", trying)
    monkeypatch.setattr(Loop, "_record", recording)
    trained(logged(tmp_path, logger="mlflow", steps=6))
    assert capsys.readouterr().err.count("warning: logger=mlflow failed") == 1
    assert points(client, runs()[0], "loss") == series(tmp_path, "loss")


def test_a_logger_that_cannot_start_is_named_before_training(tmp_path, mlflow_runs, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    result = run(logged(tmp_path, logger="mlflow"))
    assert (result.exit_code, result.steps) == (2, 0) and "logger=mlflow cannot start" in result.error


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    result = run(logged(tmp_path, logger=name))
    assert result.exit_code == 2 and f"pip install 'tightfit[{name}]'" in result.error
