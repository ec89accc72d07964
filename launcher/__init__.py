"""The `launch` command: configuration, one process per job, sweeps and reports."""

import sys

from tightfit.engine.spec.errors import Unsupported
from tightfit.engine.spec.systems import refuse_windows

try:
    refuse_windows()
except Unsupported as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
