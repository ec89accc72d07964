"""A scheduler's warning is noted by the job's process, and passed over by its forked children."""

import os
import signal

import pytest

from tightfit.engine.training.signals import Signals, StopNow


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_warning_stops_the_job_and_spares_its_data_loaders(number):
    signals = Signals()
    with signals.installed():
        if (child := os.fork()) == 0:
            try:
                signal.raise_signal(number)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(StopNow):
            signal.raise_signal(number)
    assert signals.received == number
