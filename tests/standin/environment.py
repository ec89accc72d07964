"""Build the stand-in's library, and set the variables under which new processes load it."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parent.parent / "build" / "standin"
LIBRARY = "libcuda.so.1"
# CUDA's types come with the runtime's wheel, and the macros that they need with Triton's. torch installs both.
HEADERS = {"nvidia-cuda-runtime": "nvidia/cu13/include", "triton": "triton/backends/nvidia/include"}


class Unavailable(Exception):
    pass


@contextmanager
def activated():
    """Processes that start in this block see the stand-in. This one cannot: the library has to be loaded first."""
    built = build()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with tempfile.TemporaryDirectory(prefix="standin-") as folder:
        variables = {
            "STANDIN_FOLDER": folder,
            "LD_PRELOAD": _before("LD_PRELOAD", LIBRARY),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", built),
            "PYTHONPATH": _before("PYTHONPATH", HERE / "startup"),
            "TORCH_DISABLE_NATIVE_JIT": "1",  # Some of PyTorch's operators would compile GPU kernels.
            "OMP_NUM_THREADS": "1",
            # Modelled rates must stay out of the user's cache of measured ones. Downloaded models are shared.
            "XDG_CACHE_HOME": str(built / "cache"),
            "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
        }
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            yield


def build():
    """The folder that holds the library, which is compiled once for each state of its sources."""
    includes = [f"-isystem{_header_folder(package, path)}" for package, path in HEADERS.items()]
    sources = sorted((HERE / "native").iterdir())
    folder = BUILDS / hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    if (folder / LIBRARY).exists():
        return folder
    if not shutil.which("g++"):
        raise Unavailable("it is built with g++, which is not installed")
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"partial-{os.getpid()}"
    flags = ["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{LIBRARY}"]
    units = [source for source in sources if source.suffix == ".cpp"]
    subprocess.run(["g++", *flags, *includes, *units, "-o", partial], check=True)
    # NVML is opened by its own name, and has to find the same state.
    link = partial.with_suffix(".link")
    link.symlink_to(LIBRARY)
    link.replace(folder / "libnvidia-ml.so.1")
    partial.replace(folder / LIBRARY)
    return folder


def _header_folder(package, path):
    try:
        folder = Path(importlib.metadata.distribution(package).locate_file(path))
    except importlib.metadata.PackageNotFoundError:
        folder = None
    if folder is None or not folder.is_dir():
        raise Unavailable(f"it needs PyTorch's wheel for CUDA 13, the one on PyPI, and {package} is missing")
    return folder


def _before(variable, entry):
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))
