"""Reads of a tensor's memory that call no operator."""

import ctypes
import subprocess
import sys

import pytest
import torch
from torch import nn

from tightfit.engine import fit
from tightfit.engine.compat.memory import CAN_SWAP
from tightfit.engine.memory import disk
from tightfit.engine.memory.process import resident_bytes

SAVES = """
import sys, torch
from tightfit.engine import fit
from tightfit.engine.memory.process import peak_resident_bytes

def build():
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(60)))

with fit(build, lambda weights: torch.optim.SGD(weights, 0.01), strategy="offload", slices=30) as fitted:
    fitted.step(lambda x: fitted.model(x).square().mean(), torch.ones(4, 1024))
    before = peak_resident_bytes()
    for is_zip in (True, False):
        torch.save(fitted.model.state_dict(), sys.argv[1], _use_new_zipfile_serialization=is_zip)
    print((peak_resident_bytes() - before) >> 20)
    fitted.step(lambda x: fitted.model(x).square().mean(), torch.ones(4, 1024))
"""


def offloaded(width, depth):
    def build():
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        for number, layer in enumerate(model):
            layer.register_buffer("table", torch.full((width, width), number, dtype=torch.int32))
        return model

    return fit(build, lambda weights: torch.optim.SGD(weights, 0.01), strategy="offload", slices=depth)


def train(fitted):
    fitted.step(lambda x: fitted.model(x).square().mean(), torch.ones(4, fitted.model[0].in_features))


def test_saving_240_mib_of_weights_leaves_the_peak_alone(tmp_path):
    command = [sys.executable, "-c", SAVES, tmp_path / "weights.pt"]
    assert int(subprocess.run(command, capture_output=True, text=True, check=True).stdout) < 48


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("is_mapped", [True, False])
def test_what_is_saved_is_the_model(tmp_path, monkeypatch, is_zip, is_mapped):
    monkeypatch.setattr(disk, "CAN_SWAP", CAN_SWAP and is_mapped)
    with offloaded(256, 12) as fitted:
        train(fitted)
        model = fitted.model
        both = model.state_dict(), dict(model.named_parameters())
        torch.save(both, tmp_path / "weights.pt", _use_new_zipfile_serialization=is_zip)
    state, parameters = torch.load(tmp_path / "weights.pt")
    torch.testing.assert_close((state, parameters), (model.state_dict(), both[1]), rtol=0, atol=0)
    assert state["0.weight"].data_ptr() == parameters["0.weight"].data_ptr()


@pytest.mark.skipif(not CAN_SWAP, reason="this PyTorch cannot map a storage")
def test_weights_that_are_read_through_their_addresses_do_not_stay():
    with offloaded(1024, 40) as fitted:
        train(fitted)
        into, before = ctypes.create_string_buffer(4 * 2**20), resident_bytes()
        for weight in fitted.model.parameters():
            ctypes.memmove(into, weight.data_ptr(), weight.nbytes)
        assert resident_bytes() - before < 32 * 2**20
        for address, nbytes in [(weight.data_ptr(), weight.nbytes) for weight in fitted.model.parameters()]:
            ctypes.memmove(into, address, nbytes)
        torch.ones(1)
        assert resident_bytes() - before < 32 * 2**20


def test_memory_that_the_cuda_array_interface_gave_out_stays_where_it_is(monkeypatch):
    with offloaded(256, 6) as fitted:
        train(fitted)
        weight, asked = (fitted.model[number].weight.detach() for number in (2, 3))
        assert not hasattr(asked, "__cuda_array_interface__")
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            address, _ = weight.__cuda_array_interface__["data"]
        train(fitted)
        shared, refused = map(fitted._controller.runtime.storages.value_of, (weight, asked))
        assert shared.resident and not refused.resident
        assert weight.data_ptr() == address
