"""The launch command over the stub worker, for tests that signal the launcher itself."""

import sys

from tightfit.launcher import cli
from tightfit.launcher.jobs import processes

processes.WORKER = "stub_worker"
sys.exit(cli.main())
