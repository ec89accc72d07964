"""Python runs this at start-up, also in the processes that a job starts: it sets the clock, and later the kernels.

The kernels wait until something imports torch. A job sets its process up before that, and the launcher never does it.
"""

import importlib.util
import sys
from pathlib import Path


class InstallKernelsAfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            load = spec.loader.exec_module

            def load_and_install(module):
                load(module)
                importlib.import_module("standin.kernels").install()

            spec.loader.exec_module = load_and_install
        return spec


def import_standin():
    """By its path: with tests/ on sys.path, a job would find the tests' other modules too."""
    spec = importlib.util.spec_from_file_location("standin", Path(__file__).parent.parent / "__init__.py")
    sys.modules["standin"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


import_standin()
importlib.import_module("standin.clock").install()
sys.meta_path.insert(0, InstallKernelsAfterTorch())
