"""Whether anything sees this thread's operators."""

import pytest
import torch

from tightfit.engine.compat.dispatch import HOOK_KEY, count_modes
from tightfit.engine.compat.dispatch_hooks import KeyHook, make_dispatch_hook

needs_key = pytest.mark.skipif(
    type(make_dispatch_hook(print)) is not KeyHook, reason="this torch has no dispatch key to spare"
)


def is_watched():
    return count_modes() > 0 or torch._C._dispatch_tls_is_dispatch_key_included(HOOK_KEY)
