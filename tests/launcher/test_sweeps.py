"""Sweeps and their reports, over the stub worker."""

import csv
import json
from pathlib import Path

import pytest

from tightfit.launcher.sweeps.report import fastest
from tightfit.launcher.sweeps.rows import read_rows

SWEEP = ("-m", "hydra.sweep.dir=sweep")


def column(name):
    with Path("sweep/summary.csv").open(encoding="utf-8", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def strategies_started():
    return [json.loads(line)[1] for line in Path("started.txt").read_text().splitlines()]


def test_a_budget_sweep_reports_what_memory_costs_and_report_rebuilds_it(stubbed):
    ran = stubbed(*SWEEP, "strategy=dtr,region", "budget=10%,50%", "steps=2")
    assert ran.code == 0 and "1.60x" in ran.output and "520MiB" in ran.output
    assert column("status") == ["infeasible", "ok"] * 2
    assert column("override.steps") == ["2"] * 4 and column("steps") == ["0", "2"] * 2
    assert strategies_started() == ["dtr", "dtr", "region", "region", "none"]
    rows = read_rows(Path("sweep"))
    assert [fastest(rows, budget) for budget in ("50%", "10%", "700MiB", "699MiB")] == [rows[1], None, rows[1], None]
    files = [Path("sweep", name) for name in ("summary.csv", "frontier.png", "report.html")]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    assert stubbed("report", "sweep").code == 0
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize(
    ("keys", "code", "statuses"),
    [
        (["+model.act=ok/die/ok"], 1, ["ok", "failed", "ok"]),
        (["+model.act=ok/die/ok", "fail_fast=true"], 1, ["ok", "failed", "not_run"]),
        (["+model.act=ok/unsupported/ok"], 3, ["ok", "unsupported", "ok"]),
        (["expect.loss=1"], 4, ["failed"] * 3),
        (["expect.loss=2", "budget=10%"], 4, ["infeasible"] * 3),
    ],
)
def test_a_failed_job_is_a_row_and_sets_the_exit_code(stubbed, keys, code, statuses):
    assert stubbed(*SWEEP, "seed=0,1,2", *keys).code == code
    assert column("status") == statuses


def test_a_longer_sweep_in_the_same_folder_runs_only_its_new_jobs(stubbed):
    stubbed(*SWEEP, "strategy=none,dtr")
    stubbed(*SWEEP, "strategy=region,none,dtr")
    assert strategies_started() == column("strategy") == ["none", "dtr", "region"]


def test_a_bench_sweep_measures_its_baseline_once(stubbed):
    assert "slowdown: 1.60x" in stubbed("bench", *SWEEP, "strategy=dtr", "budget=50%,80%").output
    assert strategies_started() == ["dtr", "none", "dtr"]


def test_a_sweep_of_plans_compares_what_each_card_takes(stubbed):
    ran = stubbed("plan", *SWEEP, "hardware.gpu=rtx3060,rtx4090")
    assert column("hardware.gpu") == ["rtx3060", "rtx4090"]
    assert column("predicted_disk_write_bytes") == [str(512 * 2**20), "0"]
    page = Path("sweep/report.html").read_text()
    for cell in ("rtx3060", "4.00 s", "10.0 h", "2.5 h", "2.0GiB", "10.5TiB"):
        assert cell in ran.output and f"<td>{cell}</td>" in page
    assert "no job ran" not in page


def test_text_from_users_stays_text(stubbed):
    ran = stubbed(*SWEEP, r"+model.note='<script>$\x$[/b]','=1+1','-3'")
    assert ran.code == 0 and "[/b]" in ran.output
    assert column("model.note") == [r"<script>$\x$[/b]", "'=1+1", "-3"]
    page = Path("sweep/report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "://" not in page


def test_report_names_a_torn_or_newer_result(stubbed):
    stubbed(*SWEEP, "seed=0,1,2")
    Path("sweep/0/result.json").write_text('{"format": 1, "sta')
    Path("sweep/1/result.json").write_text('{"format": 99, "status": "ok"}')
    assert stubbed("report", "sweep").code == 0
    torn, newer, whole = column("error")
    assert "cannot be read" in torn and "format 99" in newer and whole == ""
    assert stubbed("report", "sweep/2").code == 2


def test_a_sharded_job_is_not_taken_for_plain_training(stubbed):
    assert stubbed("-m", "strategy=none", "nproc=2", "shard=true,false", "hydra.sweep.dir=sweep").code == 0
    sharded, plain = read_rows(Path("sweep"))
    assert sharded.plain is plain.result
    assert "plain training" in stubbed("strategy=none", "nproc=2", "shard=true", "expect.slowdown=2").output
