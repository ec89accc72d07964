import os
import time

import pytest

from tightfit.engine.spec import progress
from tightfit.engine.spec.progress import announce_stages, stage


@pytest.fixture
def heard(monkeypatch):
    """heard(open) announces into a pipe or a terminal, and gives a function that reads what has come."""
    monkeypatch.setattr(progress, "_announcer", None)
    for name, seconds in {"_QUIET_SECONDS": 0.0, "_GRACE_SECONDS": 0.0, "_TICK_SECONDS": 0.01}.items():
        monkeypatch.setattr(progress, name, seconds)
    monkeypatch.setenv("TERM", "xterm")

    def listen(open_ends):
        outlet, inlet = open_ends()
        announce_stages(inlet)

        def read(until):
            text = ""
            while until not in text:
                text += os.read(outlet, 4096).decode()
            return text

        return read

    return listen


def test_a_stage_is_named_once_and_reminds_of_itself_with_its_detail(heard):
    read = heard(os.pipe)
    with stage("Tokenizing", lambda: "12 rows"):
        assert read("s\n").startswith("Tokenizing\nTokenizing | 12 rows | 0 s\n")
    with stage("Tokenizing"), stage("Saving", only_if_slow=True):
        assert not {"Tokenizing", "Saving"} & {*read("Saving | 0 s\n").splitlines()}


def test_on_a_terminal_reminders_replace_one_another(heard):
    read = heard(os.openpty)
    with stage("Planning", only_if_slow=True):
        assert "\n" not in read("Planning | 0 s\r\x1b[KPlanning")


def test_nothing_is_shown_unless_asked_for(capfd):
    with stage("Planning"):
        time.sleep(0.02)
    assert capfd.readouterr() == ("", "")
