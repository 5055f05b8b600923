"""Compile the Triton kernels of a call for a GPU that is not here."""

from unittest import mock

from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm.backends import triton as backend
from sparge_rocm.backends.triton._device import Device, compile_for

GFX942 = GPUTarget("hip", "gfx942", 64)
SM90 = GPUTarget("cuda", 90, 32)


def compiled_kernels(target, *arguments, only="", **options):
    """{kernel name: compiled kernel} for `attn` with these arguments. Nothing runs."""
    kernels = {}

    class Compiling(Device):
        def launch(self, kernel, programs, *values, **settings):
            if kernel.__name__.startswith(only):
                kernels[kernel.__name__], _ = compile_for(target, kernel, *values, **settings)

    with mock.patch.object(backend, "device_for", lambda call: Compiling(target)):
        sparge_rocm.attn(*arguments, backend="triton", **options)
    return kernels
