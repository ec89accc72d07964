import os
from pathlib import Path

import pytest

from tightfit.engine.distributed.ranks import Ranks
from tightfit.engine.saving.staging import staged


def write(folder, text):
    with staged(folder, Ranks()) as partial:
        (partial / "file").write_text(text)


def test_files_reach_the_disk_before_any_folder_is_renamed(tmp_path, monkeypatch):
    write(tmp_path / "best", "old")
    events, rename = [], Path.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.readlink(f"/proc/self/fd/{descriptor}")))
    monkeypatch.setattr(Path, "rename", lambda path, target: events.append("rename") or rename(path, target))
    write(tmp_path / "best", "new")
    assert events.index(str(tmp_path / ".best.partial/file")) < events.index("rename")
    assert [path.name for path in tmp_path.iterdir()] == ["best"] and (tmp_path / "best/file").read_text() == "new"


def test_the_old_folder_survives_a_failure_and_a_kill_between_the_renames(tmp_path):
    write(tmp_path / "best", "old")
    (tmp_path / "best").rename(tmp_path / ".best.replaced")
    with pytest.raises(TypeError):
        write(tmp_path / "best", None)
    assert [path.name for path in tmp_path.iterdir()] == ["best"] and (tmp_path / "best/file").read_text() == "old"
