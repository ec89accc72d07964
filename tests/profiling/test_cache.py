"""The cache of measurements."""

import pytest

from tightfit.engine.profiling.cache import recall, remember


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "tightfit"


def test_a_value_comes_back_under_its_own_subject_and_key_only():
    remember("times", ("model", 2), [1.5])
    asked = [("times", ("model", 2)), ("times", ("model", 3)), ("costs", ("model", 2))]
    assert [recall(subject, key, list) for subject, key in asked] == [[1.5], None, None]


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe{", b"3", b'{"other": 1}'])
def test_a_damaged_entry_is_missing(folder, damage):
    remember("costs", "key", {"rate": 1})
    next(folder.glob("costs/*.json")).write_bytes(damage)
    assert recall("costs", "key", lambda stored: stored["rate"]) is None


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("not a folder")
    remember("costs", "key", 1)
    assert recall("costs", "key", int) is None
