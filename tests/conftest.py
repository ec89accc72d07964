"""What all the tests share."""

import gc
import os
from pathlib import Path

import pytest
from tiers import tier_of

# Test processes share the cores, and OpenMP threads that spin while they wait would starve each other's.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of measured costs. Spill files need a real disk, so they go
    under the checkout where the temporary folder is in RAM."""
    from tightfit.engine.memory.spill_dir import filesystem_type

    folder = tmp_path_factory.mktemp("cache")
    if filesystem_type(folder) == "tmpfs":
        folder = Path(__file__).parent.parent / "outputs" / "test-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield


@pytest.fixture
def mode_hook(monkeypatch):
    """The runtime sees operators as it does on a torch that has no dispatch key to spare."""
    from tightfit.engine.compat import dispatch_hooks

    monkeypatch.setattr(dispatch_hooks, "_claim_key", list)


@pytest.fixture(params=["key", "mode"])
def either_hook(request):
    if request.param == "mode":
        request.getfixturevalue("mode_hook")


def pytest_collection_finish():
    """The libraries' millions of objects then stay out of each search for optimizers, and of each full collection."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if tier := tier_of(item.nodeid):
            item.add_marker(tier)
