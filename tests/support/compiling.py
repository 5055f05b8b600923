"""Compile the Triton kernels of a call for a GPU that is not here."""

import contextlib
from unittest import mock

from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm.backends import triton as backend
from sparge_rocm.backends.triton._device import Device, compile_for

GFX942 = GPUTarget("hip", "gfx942", 64)
SM90 = GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def on_target(target, only=""):
    """Launches whose kernel's name starts with `only` are compiled into the dict. Nothing runs."""
    kernels = {}

    class Compiling(Device):
        def launch(self, kernel, programs, *values, **settings):
            if kernel.__name__.startswith(only):
                compiled, _ = compile_for(target, kernel, *values, **settings)
                repeats = sum(name.startswith(kernel.__name__) for name in kernels)
                kernels[kernel.__name__ + "'" * repeats] = compiled

    with mock.patch.object(backend, "device_for", lambda call: Compiling(target)):
        yield kernels


def compiled_kernels(target, *arguments, only="", **options):
    with on_target(target, only) as kernels:
        sparge_rocm.attn(*arguments, backend="triton", **options)
    return kernels
