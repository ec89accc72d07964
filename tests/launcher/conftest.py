"""Run the launch command in this process, from an empty folder."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tightfit.launcher import cli
from tightfit.launcher.config.catalog import Catalog
from tightfit.launcher.jobs import processes

PROGRAMS = Path(__file__).parent / "programs"


@functools.cache
def built_in_catalog():
    """Shared between tests for the compositions that it remembers."""
    return Catalog([])


@dataclass
class Ran:
    code: int
    output: str


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(PROGRAMS), os.environ.get("PYTHONPATH")])))
    monkeypatch.setattr(cli, "Catalog", lambda dirs: Catalog(dirs) if dirs else built_in_catalog())

    def run(*arguments):
        capfd.readouterr()
        code = cli.main(list(arguments))
        return Ran(code, "".join(capfd.readouterr()))

    return run


@pytest.fixture
def stubbed(launch, monkeypatch):
    """``launch`` with jobs that run the stub worker."""
    monkeypatch.setattr(processes, "WORKER", "stub_worker")
    return launch


@pytest.fixture
def configs(launch):
    """The config of each job that the arguments ask for."""

    def read(*arguments):
        ran = launch(*arguments, "--cfg", "job")
        assert ran.code == 0, ran.output
        return list(yaml.safe_load_all(ran.output))

    return read


@pytest.fixture
def refusal(launch):
    """The one message with which the arguments are refused."""

    def read(*arguments):
        ran = launch(*arguments, "--cfg", "job")
        assert ran.code == 2 and ran.output.count("error:") == 1, ran.output
        return ran.output

    return read
