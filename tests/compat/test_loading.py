"""What we assume of ``torch.load``."""

import pytest
import torch

from tightfit.engine.compat import loading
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


@pytest.mark.parametrize("map_location", [None, "cpu", lambda storage, location: storage])
def test_what_is_read_can_be_freed_where_storages_cannot_be_repointed(tmp_path, monkeypatch, map_location):
    monkeypatch.setattr(loading, "CAN_SWAP", False)
    whole = torch.arange(8.0)
    torch.save([whole, whole[4:]], tmp_path / "file")
    with loading.reading_into_own_memory():
        got, view = torch.load(tmp_path / "file", map_location=map_location)
    assert got.untyped_storage().resizable() and view.untyped_storage() is got.untyped_storage()
    assert torch.equal(got, whole) and torch.equal(view, whole[4:])
