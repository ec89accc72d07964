"""Python imports this as it starts, in each process of a script that ``launch run`` has put on the PYTHONPATH.

It waits for the script's own ``import torch``, before which a script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
from typing import Any


class AfterTorch:
    """An import hook."""

    def __init__(self) -> None:
        self._is_finding = False
        self._at_exit = contextlib.ExitStack()
        atexit.register(self._at_exit.close)  # Now, so that it comes after every exit handler of the script's.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.origin is not None:
            spec.loader.exec_module = functools.partial(self._load_and_begin, spec.loader.exec_module)
        return spec

    def _load_and_begin(self, load: Any, module: Any) -> None:
        load(module)
        sys.meta_path.remove(self)
        try:
            from tightfit.launcher.jobs.script_process import begin
        except ImportError as error:
            print(f"warning: No budget holds in {sys.executable}: {error}. Install tightfit there.", file=sys.stderr)
        else:
            begin(self._at_exit)


def import_the_hidden_one() -> None:
    """The system or the user may have a module of this name too."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        sys.meta_path.insert(0, AfterTorch())


import_the_hidden_one()
