"""Systems on which a budget cannot be held say so before anything else fails."""

import subprocess
import sys

import pytest

from tightfit import engine
from tightfit.engine.spec.budget import parse_budget, parse_size
from tightfit.engine.spec.errors import ConfigError, Unsupported
from tightfit.engine.spec.options import Hardware, MemoryOptions


def test_launch_on_windows_names_wsl_before_it_imports_what_windows_lacks():
    script = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import tightfit.launcher.cli"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert run.returncode == 3 and "WSL" in run.stderr and "Traceback" not in run.stderr


def test_fit_on_windows_names_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(Unsupported, match="WSL"):
        _ = engine.fit
    assert engine.Unsupported is Unsupported


def test_macos_refuses_a_size_but_takes_a_share_and_plans_for_a_gpu(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Unsupported, match="budget=50%"):
        MemoryOptions(budget=parse_budget("1GiB"))
    assert MemoryOptions(budget=parse_budget("50%")).budget.share == 0.5
    assert MemoryOptions(budget=parse_budget("8GiB"), hardware=Hardware(tflops=160)).budget.size == 8 * 2**30


@pytest.mark.parametrize("given", ["0", "0GiB", "50%", "auto", "16"])
def test_a_bad_size_is_not_told_to_be_a_share(given):
    with pytest.raises(ConfigError, match=f"host_budget={given} must be a size above zero with a unit"):
        parse_size(given, "host_budget")
