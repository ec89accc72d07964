"""Run any command on the stand-in GPU: `python tests/standin launch strategy=offload`. A fault makes it fail."""

import subprocess
import sys
from pathlib import Path


def main(command):
    sys.path[0] = str(Path(__file__).parent.parent)
    from standin import describe_faults, take_faults
    from standin.environment import Unavailable, activated

    try:
        with activated():
            code, faults = subprocess.call(command), take_faults()
    except Unavailable as reason:
        return f"The stand-in GPU cannot run: {reason}."
    return describe_faults(faults) if faults else code


sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
