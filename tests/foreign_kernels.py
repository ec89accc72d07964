"""One kernel that works on addresses, the ways to call it, and models that use it as real ones do."""

import ctypes
import functools
import importlib.util
import subprocess
import sysconfig
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import standin
import torch
from torch import nn

from tightfit.engine import fit

WIDTH = 64
# An extension that calls a Python function, which can then do what C++ would. With PyTorch's headers it would take a
# minute to compile.
EXTENSION = """
#include <Python.h>
static PyObject* call(PyObject* self, PyObject* args) {
  PyObject* rest = PyTuple_GetSlice(args, 1, PyTuple_Size(args));
  PyObject* result = PyObject_CallObject(PyTuple_GetItem(args, 0), rest);
  Py_DECREF(rest);
  return result;
}
static PyMethodDef functions[] = {{"call", call, METH_VARARGS, 0}, {0}};
static PyType_Slot methods[] = {{Py_tp_methods, functions}, {0}};
static PyType_Spec caller = {"opaque.Caller", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, methods};
static int add_class(PyObject* module) { return PyModule_AddObject(module, "Caller", PyType_FromSpec(&caller)); }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_class}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "opaque", 0, 0, functions, slots};
PyMODINIT_FUNC PyInit_opaque(void) { return PyModuleDef_Init(&module); }
"""
LIBRARIES = Path(torch.__file__).parent / "lib"
unseen_address = torch._C.TensorBase.data_ptr


def build_extension(name, source, compiler, *flags):
    with tempfile.TemporaryDirectory() as folder:
        file, library = Path(folder, "source.c"), Path(folder, f"{name}.so")
        file.write_text(source)
        linked = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES},--no-as-needed", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        include = f"-I{sysconfig.get_path('include')}"
        subprocess.run([compiler, *flags, "-w", "-shared", "-fPIC", include, file, *linked, "-o", library], check=True)
        # As cpp_extension.load does, which leaves it out of sys.modules.
        spec = importlib.util.spec_from_file_location(name, library)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


@functools.cache
def extension():
    return build_extension("opaque", EXTENSION, "gcc")


def kernel(target, source, count, scale, is_cuda):
    """``target += scale * source``, on two addresses."""
    arrays = []
    for address, writes in ((source, False), (target, True)):
        if is_cuda:
            from standin import library

            assert standin.is_active()
            stream = torch.cuda.current_stream().cuda_stream
            library.enqueue(stream, 0.0)
            library.check_access(stream, int(address), 4 * count, writes and bool(scale), b"foreign")
            address = library.shadow_address(int(address))
        arrays.append(np.ctypeslib.as_array((ctypes.c_float * count).from_address(address)))
    arrays[1] += np.float32(scale) * arrays[0]


def as_triton(target, source, scale):
    kernel(int(target.data_ptr()), int(source.data_ptr()), source.numel(), scale, source.is_cuda)


def as_ctypes(target, source, scale):
    """Operators that need room come between taking an address and using it."""
    pointer = ctypes.cast(ctypes.c_void_p(target.data_ptr()), ctypes.POINTER(ctypes.c_float))
    address = source.data_ptr() + 0
    torch.cat([source.detach()] * 4)
    kernel(ctypes.addressof(pointer.contents), address, source.numel(), scale, source.is_cuda)


def in_cpp(target, source, scale):
    kernel(unseen_address(target), unseen_address(source), source.numel(), scale, source.is_cuda)


def as_extension(target, source, scale):
    extension().call(in_cpp, target, source, scale)


_LIBRARY = torch.library.Library("foreign", "DEF")
_LIBRARY.define("add(Tensor target, Tensor source, float scale) -> Tensor")  # It does not say that it writes.
for key in ("CPU", "CUDA"):
    _LIBRARY.impl("add", lambda target, source, scale: in_cpp(target, source, scale) or source.new_zeros(1), key)


def as_operator(target, source, scale):
    with torch.no_grad():
        torch.ops.foreign.add(target, source, scale)


WAYS = {"triton": as_triton, "ctypes": as_ctypes, "extension": as_extension, "operator": as_operator}


class OverwritesSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, add):
        ctx.add = add
        ctx.save_for_backward(x)
        add(result := torch.zeros_like(x), x, 0.5)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.add(x, gradient.contiguous(), 2.0)
        return x * gradient, None


class Block(nn.Module):
    """Every use at once: each would be wrong by itself, if its write were missed."""

    def __init__(self, add):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH, WIDTH))
        self.add, self.calls = add, 0

    def forward(self, x):
        self.calls += 1
        hidden = self.first(x) + x @ self.average.clone()
        before = hidden.sin()
        extra = hidden.detach() * 2 + self.average[0]
        self.add(extra, before, 0.25 * (self.calls > 3))  # The traced passes show no write.
        self.add(self.average, self.first.weight, 0.01 * (self.calls > 3))  # Recipes have read it.
        hidden = OverwritesSaved.apply(before + 0.0, self.add) * extra.tanh()
        if hidden.requires_grad:
            hidden.register_hook(self.scaled)
        return x + self.second(hidden)

    def scaled(self, gradient):
        self.add(gradient := gradient.clone(), gradient, -0.5)
        return gradient


class Sgd(torch.optim.Optimizer):
    def __init__(self, weights, add):
        super().__init__(weights, {})
        self.add = add

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.add(weight, weight.grad, -0.05)


def train(way, device="cpu", is_driven=False, **how):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(WAYS[way]) for _ in range(3))).to(device)
    optimizer = Sgd(model.parameters(), WAYS[way])
    with fit(model, optimizer if is_driven else None, **how) if how else nullcontext() as fitted:
        for x in torch.rand(5, 128, WIDTH):
            x = x.to(device, copy=True)
            if is_driven:
                fitted.step(lambda x: model(x).square().mean(), x)
            else:
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return torch.cat([tensor.cpu().flatten() for tensor in model.state_dict().values()])
