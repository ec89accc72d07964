"""``python -m tightfit.launcher``, for callers such as torchrun that start a module."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
