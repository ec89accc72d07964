import csv
import statistics
from functools import partial

import pytest
from torch import nn
from toy_jobs import Points, memory, run, toy

from tightfit.engine.commands.bench import interval_of_mean
from tightfit.engine.spec.job import BenchOptions


def deep():
    return nn.Sequential(nn.Linear(6, 32), *(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Tanh()) for _ in range(8)))


def measured(folder, **keys):
    result = run(toy(folder, command="bench", model=deep, data=partial(Points, 512), batch_size=256, **keys))
    assert result.status == "ok", result.error
    with (folder / "bench.csv").open() as file:
        return result, list(csv.DictReader(file))


def test_there_is_a_row_per_measured_repetition_in_the_stated_units(tmp_path, capsys):
    result, rows = measured(tmp_path, bench=BenchOptions(dry_run=1, n_reps=3, n_inputs=2))
    assert [(row["input"], row["rep"]) for row in rows] == [(i, r) for i in "01" for r in "012"]
    assert result.step_seconds == pytest.approx(statistics.median(float(row["time"]) for row in rows) / 1000)
    inputs, parameters = 256 * (6 * 4 + 8), sum(p.numel() * 4 for p in deep().parameters())
    for row in rows:
        assert float(row["input_mem"]) == inputs / 1e6
        assert float(row["model_mem"]) == pytest.approx((inputs + parameters) / 1e6, rel=0.05)
        assert float(row["total_mem"]) > float(row["model_mem"])
        assert float(row["ips"]) == pytest.approx(256_000 / float(row["time"]))
        assert float(row["base_compute_time"]) > 0 == float(row["remat_compute_time"])
        assert (row["memory_budget"], row["strategy"], row["batch_size"]) == ("-1", "none", "256")
    assert "median" in capsys.readouterr().out and not (tmp_path / "weights").exists()


def test_recomputation_shows_in_time_and_memory(tmp_path):
    _, plain = measured(tmp_path / "none")
    result, rows = measured(tmp_path / "dtr", memory=memory("dtr", "70%"))
    for row in rows:
        assert float(row["remat_compute_time"]) > 0 and float(row["total_mem"]) < 0.75 * float(plain[0]["total_mem"])
        assert (int(row["memory_budget"]), row["ratio"]) == (result.budget_bytes, "0.7")


@pytest.mark.parametrize("asked", [False, True])
def test_the_optimizer_steps_only_when_asked(tmp_path, asked):
    made = []

    def optimizer(parameters):
        made.append(toy(tmp_path).optimizer(parameters))
        return made[-1]

    measured(tmp_path, optimizer=optimizer, bench=BenchOptions(0, 1, optimizer_step=asked))
    assert any(made[0].state.values()) == asked


def test_the_interval_is_close_to_the_normal_one():
    values = [float(value) for value in range(40)]
    reach = 1.96 * statistics.pstdev(values) / 40**0.5
    assert interval_of_mean(values) == pytest.approx((19.5 - reach, 19.5 + reach), abs=0.15)
