"""Run a ``launch`` command, from its arguments to its result, in this process."""

import csv
import itertools
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
from toy_chats import write_lines
from toy_jobs import metric, run

from tightfit.engine.spec.result import Result
from tightfit.launcher.arguments import parse
from tightfit.launcher.config.catalog import Catalog
from tightfit.launcher.jobs.folder import begin
from tightfit.launcher.jobs.inputs import Inputs
from tightfit.launcher.jobs.worker import build_job
from tightfit.launcher.request import read_request
from tightfit.launcher.saved_runs import with_saved_job


@dataclass
class Ran:
    folder: Path
    result: Result
    output: str

    def ok(self):
        assert self.result.status == "ok", self.output
        return self

    def metric(self, name):
        return metric(self.folder, name)

    def predictions(self):
        with (self.ok().folder / "predictions.csv").open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))


@pytest.fixture(scope="session")
def catalog():
    return Catalog([])


@pytest.fixture
def launch(catalog, tmp_path, capsys):
    numbers = itertools.count()

    def command(*words):
        arguments = with_saved_job(parse([str(word) for word in words]), catalog)
        spec = replace(read_request(arguments, catalog).specs[0], folder=tmp_path / f"run{next(numbers)}")
        begin(spec)
        capsys.readouterr()
        result = run(build_job(json.loads(json.dumps(asdict(spec), default=str)), Inputs(spec.folder, tmp_path)))
        return Ran(spec.folder, result, "".join(capsys.readouterr()))

    return command


@pytest.fixture
def train(launch, tmp_path):
    """One step on all the rows, which are validated on too. Later keys win."""
    numbers = itertools.count()

    def command(base, data, rows, *keys):
        path = write_lines(tmp_path / f"rows{next(numbers)}.jsonl", rows) if isinstance(rows, list) else rows
        job = ["model=hf", f"model.name={base}", f"data={data}", f"data.path={path}", f"data.val_path={path}"]
        job += ["batch_size=8", "steps=1", "shuffle=false", "strategy=none", "device=cpu", "threads=1"]
        return launch(*job, *keys)

    return command
