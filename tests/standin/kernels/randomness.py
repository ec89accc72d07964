"""Random kernels draw on the CPU, from a seed that the CUDA generator decides. Its state so works as on a GPU."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import torch


class _PhiloxState(ctypes.Structure):
    _fields_ = ("seed", ctypes.c_uint64), ("offset", ctypes.c_uint64)


# at::CUDAGeneratorImpl::philox_engine_inputs, which real kernels call: it returns the state and moves it on.
_advance = ctypes.PYFUNCTYPE(_PhiloxState, ctypes.c_void_p, ctypes.c_uint64)(
    (
        "_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm",
        ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")),
    )
)
_SMALLEST_STEP = 4


def draw_seed(generator=None):
    state = _advance((generator or torch.cuda.default_generators[0])._cdata, _SMALLEST_STEP)
    return hash((state.seed, state.offset)) % 2**31


@contextmanager
def seeded(seed):
    """The CPU's generator is put back afterwards, since a GPU's kernel does not touch it. None seeds nothing."""
    if seed is None:
        yield
        return
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(int(seed))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
