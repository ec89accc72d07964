"""Choose where the GPU tests run, and fail those that have a fault on the stand-in.

The stand-in has to be loaded when a process starts, and then every `device="auto"` takes it. So a pytest run is either
of GPU tests alone, and starts again on the stand-in if it finds no GPU, or it hides all GPUs and skips their tests.
"""

import gc
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import _pytest.timing
import pytest

from . import describe_faults, is_active, take_faults
from .environment import Unavailable, activated

GPU_TESTS = Path(__file__).resolve().parent.parent / "gpu"
WHY_NO_GPU = pytest.StashKey[str]()
KNOBS = {
    "card_mib": "the card's size; PyTorch reads it once",
    "context_mib": "what a process holds beyond its allocations",
    "others_mib": "what other programs hold",
    "pinnable_mib": "the most RAM that the driver pins",
    "no_page_mapping": "1 for a driver that cannot expand segments, as under WSL",
    "integrated": "1 for a GPU that shares the RAM; PyTorch reads it once",
    "nvml": "host_pids, pid_clash, no_figure, no_permission, no_driver, unknown_gpu or mig",
    "tflops": "the rate of 16-bit matrix products",
    "memory_gbps": "the card's memory bandwidth",
    "link_gbps": "the link to pinned RAM, each way",
    "dry": "1 to skip the arithmetic and the bytes of large tensors, whose values then mean nothing",
}


def _asks_for_gpu_tests(config):
    if re.fullmatch(r"gpu( and (not )?\w+)*", config.option.markexpr.strip()):
        return True
    paths = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return all(path.resolve().is_relative_to(GPU_TESTS) for path in paths)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if not _asks_for_gpu_tests(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        config.stash[WHY_NO_GPU] = "GPU tests run by themselves: pytest -m gpu"
        return None
    if is_active():
        return None
    import torch

    if torch.cuda.is_available():
        return None
    try:
        with activated():
            return subprocess.call([sys.executable, "-P", "-m", "pytest", *config.invocation_params.args])
    except Unavailable as reason:
        config.stash[WHY_NO_GPU] = f"PyTorch finds no GPU, and the stand-in cannot run: {reason}"
        return None


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, real or the stand-in")
    config.addinivalue_line("markers", "real_gpu(lack): a GPU test that skips on the stand-in, which lacks this")
    if not is_active():
        return
    from .clock import real_perf_counter

    _pytest.timing.perf_counter = real_perf_counter  # so that --durations shows what the tests cost
    if hasattr(config, "workerinput"):  # A worker of xdist answers only for its own faults.
        os.environ["STANDIN_FOLDER"] = tempfile.mkdtemp(dir=os.environ["STANDIN_FOLDER"])


def pytest_report_header():
    return "GPU: the stand-in, whose times are modelled" if is_active() else None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and WHY_NO_GPU in config.stash:
            item.add_marker(pytest.mark.skip(reason=config.stash[WHY_NO_GPU]))
        elif (mark := item.get_closest_marker("real_gpu")) and is_active():
            item.add_marker(pytest.mark.skip(reason=f"the stand-in lacks {mark.args[0]}"))


@pytest.hookimpl(wrapper=True)
def _failing_on_faults():
    try:
        return (yield)
    finally:
        if is_active() and (faults := take_faults()):
            pytest.fail(describe_faults(faults), pytrace=False)


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _failing_on_faults


@pytest.fixture(autouse=True)
def _fresh_allocator(request):
    """What an earlier test has left on the GPU, or in its peak, would count against this one's budget."""
    torch = sys.modules.get("torch")
    if request.node.get_closest_marker("gpu") and torch and torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        if torch.cuda.memory_allocated() > 2**20:  # Collecting takes longer than most tests.
            gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def card(monkeypatch):
    """The stand-in, for a test that needs it: `card.set(context_mib=600)` turns KNOBS, and `card.counts()` reads."""
    if not is_active():
        pytest.skip("needs the stand-in's knobs and counters: python tests/standin pytest -m gpu")
    return Card(monkeypatch)


@pytest.fixture
def dry(monkeypatch):
    """For a test of sizes and times alone. The stand-in then skips large kernels, and a real GPU runs as ever."""
    monkeypatch.setenv("STANDIN_DRY", "1")


class Card:
    def __init__(self, monkeypatch):
        from . import library

        self._monkeypatch = monkeypatch
        self.counts, self.reset_peak, self.take_faults = library.counts, library.reset_peak, take_faults

    def set(self, **knobs):
        """They hold until the test ends, also in the processes that it starts."""
        for name, value in knobs.items():
            assert name in KNOBS, f"The stand-in has no knob {name}, only {', '.join(KNOBS)}."
            self._monkeypatch.setenv(f"STANDIN_{name.upper()}", str(value))
