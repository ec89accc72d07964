"""DTR's heuristics, its limits, and its operator log."""

import json
import math

import pytest
import torch
from harness import assert_identical, hard_case, train_fitted, train_plain

from tightfit.engine import BudgetTooSmall, ConfigError
from tightfit.engine.planning.operator_log import read_log
from tightfit.engine.planning.what_if import chain, replay
from tightfit.engine.spec.options import HEURISTICS


def case():
    return hard_case("inplace_bn", steps=2, batch_size=4)


@pytest.mark.parametrize("heuristic", HEURISTICS)
def test_each_heuristic_is_exact_by_replay_alone(heuristic):
    run = train_fitted(*case(), "dtr", "70%", heuristic=heuristic)
    assert_identical(run, train_plain(*case()))
    ledger = run.controller.runtime.ledger
    assert ledger.replay_seconds > 0 and ledger.forced_bytes == 0


def test_past_the_recompute_ratio_it_names_a_budget_that_works():
    with pytest.raises(BudgetTooSmall, match=r"as a share, \d+%") as refusal:
        train_fitted(*case(), "dtr", "45%", max_recompute=0.01)
    share = str(refusal.value).partition("as a share, ")[2].partition(")")[0]
    assert_identical(train_fitted(*case(), "dtr", share, max_recompute=0.01), train_plain(*case()))


def test_a_saved_log_replays_to_the_peak_of_the_run(tmp_path):
    run = train_fitted(*case(), "dtr", "100%", optimizer=lambda p: torch.optim.SGD(p, 0.1), save_log=True)
    run.controller.report.write_plan(tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "operators.jsonl").read_text().splitlines()]
    assert {"ANNOTATE", "CONSTANT", "CALL", "MEMORY", "ALIAS", "MUTATE", "RELEASE"} == {x["INSTRUCTION"] for x in lines}
    trace = read_log(tmp_path / "operators.jsonl")
    whole, half = replay(trace, "dtr_eq", 1.0), replay(trace, "dtr_eq", 0.5)
    assert whole.peak == pytest.approx(run.tensor_peak, rel=0.05) and whole.overhead == 1
    assert half.status == "ok" and half.peak <= whole.peak / 2 and 1 < half.overhead < 2
    assert replay(trace, "dtr_eq", 0.01).status == "out of memory"


def test_a_log_with_views_and_copies_of_names_is_read(tmp_path):
    lines = [
        {"INSTRUCTION": "RELEASE", "NAME": "before the start"},
        {"INSTRUCTION": "ANNOTATE", "ANNOTATION": "START"},
        {"INSTRUCTION": "CALL", "NAME": "ones", "ARGS": [], "RESULT": ["a"], "TIME": "5"},
        {"INSTRUCTION": "MEMORY", "NAME": "a", "MEMORY": "8192"},
        {"INSTRUCTION": "ALIAS", "NAME": "a", "ALIAS": "-1"},
        {"INSTRUCTION": "CALL", "NAME": "view", "ARGS": ["a"], "RESULT": ["b"], "TIME": "1"},
        {"INSTRUCTION": "MEMORY", "NAME": "b", "MEMORY": "8192"},
        {"INSTRUCTION": "ALIAS", "NAME": "b", "ALIAS": "0"},
        {"INSTRUCTION": "COPY", "DST": "c", "SRC": "b"},
        {"INSTRUCTION": "RELEASE", "NAME": "a"},
        {"INSTRUCTION": "RELEASE", "NAME": "b"},
        {"INSTRUCTION": "MUTATE", "NAME": "relu_", "ARGS": ["c"], "MUTATE": [0], "TIME": "1"},
        {"INSTRUCTION": "RELEASE", "NAME": "c"},
    ]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    trace = read_log(tmp_path / "log")
    assert [operator.frees for operator in trace.operators] == [(), (), (0,)]
    assert replay(trace, "lru", 1.0).peak == 8192


def test_a_broken_log_is_named_by_its_line(tmp_path):
    (tmp_path / "log").write_text('{"INSTRUCTION": "ANNOTATE", "ANNOTATION": "START"}\n{"INSTRUCTION": "CALL"}\n')
    with pytest.raises(ConfigError, match="line 2"):
        read_log(tmp_path / "log")


@pytest.mark.parametrize("layers", [64, 256, 1024])
def test_a_chain_trains_in_twice_the_root_of_its_length_with_linear_work(layers):
    trace = chain(layers)
    run = replay(trace, "dtr", 2 * math.sqrt(layers) / layers)
    assert run.status == "ok" and run.overhead < 2
