"""A torch outside the tested range gets one warning."""

import warnings

import pytest
import torch
from torch import nn

from tightfit.engine import balance_by_size


def warnings_under(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            balance_by_size(1, nn.Sequential(nn.Linear(2, 2)), torch.ones(2, 2), device="cpu")
    return [str(warning.message) for warning in caught if "is tested with" in str(warning.message)]


@pytest.mark.parametrize("version", ["2.9.1", "2.10.0+cu128", "2.15.0.dev20270101", "3.0.0a0+git1234"])
def test_an_untested_torch_is_named_once_with_the_range(monkeypatch, version):
    (message,) = warnings_under(monkeypatch, version)
    assert f"2.11 to 2.14, and this is torch {version}" in message


@pytest.mark.parametrize("version", ["2.11.0a0+gitabc", "2.14.9+cpu"])
def test_a_tested_torch_gets_no_warning(monkeypatch, version):
    assert warnings_under(monkeypatch, version) == []


def test_only_the_first_process_of_a_job_warns(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert warnings_under(monkeypatch, "2.99.0") == []
