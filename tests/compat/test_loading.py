"""What we assume of ``torch.load``."""

import pytest
import torch

from tightfit.engine.compat.loading import ZIP_LOADER, maps_the_file
from tightfit.engine.compat.patching import replaced


@pytest.mark.parametrize("mmap", [False, True])
def test_a_zip_file_goes_through_the_loader_that_we_wrap(tmp_path, mmap):
    load, calls = getattr(torch.serialization, ZIP_LOADER), []

    def noted(*args, **kwargs):
        calls.append(maps_the_file(kwargs))
        return load(*args, **kwargs)

    torch.save(torch.ones(2), tmp_path / "file")
    with replaced(torch.serialization, {ZIP_LOADER: noted}):
        torch.load(tmp_path / "file", mmap=mmap)
    assert calls == [mmap], "torch.load reads a zip file in another way, so a script's own loading can pass its budget"
