"""A GPU's memory as nvidia-smi shows it."""

import logging
import os
from typing import Any

log = logging.getLogger(__name__)


class GpuMeter:
    """Each figure is None where NVML cannot give it; the caller then falls back. For the process's, this says so."""

    def __init__(self, uuid: str) -> None:
        self._warned = False
        self._handle: Any = None
        try:
            import pynvml

            self._nvml = pynvml
            pynvml.nvmlInit()
            # NVML numbers the GPUs in its own order and ignores CUDA_VISIBLE_DEVICES; a UUID means the same to both.
            self._handle = self._find(uuid.removeprefix("GPU-").removeprefix("MIG-"))
        except Exception as error:  # no package, no driver, or a driver of another version
            self._fall_back(f"NVML is not available ({error})")

    def free_bytes(self) -> int | None:
        if self._handle is None:
            return None
        try:
            return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).free)
        except self._nvml.NVMLError:  # MIG without privileges, or a GPU that shares the RAM
            return None

    def process_bytes(self, at_least: int) -> int | None:
        """NVML may list the ids of a container's host, so a figure that is too small is another process's."""
        if self._handle is None:
            return None
        try:
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except self._nvml.NVMLError:
            processes = []
        for process in processes:
            if process.pid == os.getpid() and (process.usedGpuMemory or 0) >= max(at_least, 1):
                return int(process.usedGpuMemory)
        self._fall_back("NVML shows no figure for this process, as in many containers and under WSL")
        return None

    def _find(self, uuid: str) -> Any:
        try:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except self._nvml.NVMLError:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

    def _fall_back(self, cause: str) -> None:
        if not self._warned:
            log.warning("%s. GPU memory is taken from PyTorch's allocator, plus an estimate of the context.", cause)
        self._warned = True
