"""Whether anything sees this thread's operators."""

import pytest
import torch

from tightfit.engine.compat.dispatch import TAP_KEY, count_modes
from tightfit.engine.compat.taps import KeyTap, open_tap

needs_key = pytest.mark.skipif(type(open_tap(print)) is not KeyTap, reason="this torch has no dispatch key to spare")


def is_watched():
    return count_modes() > 0 or torch._C._dispatch_tls_is_dispatch_key_included(TAP_KEY)
