"""Compile the Triton kernels of a call for a GPU that is not here."""

import contextlib
import subprocess
from unittest import mock

import pytest
import triton
from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm.backends.triton import device
from sparge_rocm.backends.triton.internals import compile_for
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.codegen._code_object import CodeObject
from support.plans import planning_afresh

GFX942 = GPUTarget("hip", "gfx942", 64)
SM90 = GPUTarget("cuda", 90, 32)

needs_gluon = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="the Gluon kernels run on Triton 3.6 alone"
)


def missed_on_triton_3_9(reason):
    """A bound on registers or cycles that Triton 3.6 meets. Results are right on both."""
    is_3_9 = triton.__version__.startswith("3.9.")
    return pytest.mark.xfail(is_3_9, reason=reason, raises=AssertionError, strict=True)


@contextlib.contextmanager
def on_target(target, only=""):
    """Launches whose kernel's name starts with `only` are compiled into the dict. Nothing runs."""
    kernels = {}

    class Compiling(device.Device):
        launches_directly = False

        def compile(self, kernel, *values, **settings):
            if kernel.__name__.startswith(only):
                repeats = sum(name.rstrip("'") == kernel.__name__ for name in kernels)
                kernels[kernel.__name__ + "'" * repeats] = compile_for(
                    target, kernel, *values, **settings
                )

        def launch_step(self, compiled, programs, arguments):
            return Late(tuple)

    with planning_afresh(), mock.patch.object(device, "find_device", lambda q: Compiling(target)):
        yield kernels


def assert_fit_gfx942(kernels):
    """They use MFMA where they multiply, no scratch, and at most 64 KiB of LDS."""
    assert kernels
    for name, kernel in kernels.items():
        assert CodeObject.parse(kernel.asm["hsaco"]).kernel().scratch_bytes == 0, name
        assert kernel.metadata.shared <= 64 * 1024, name
        assert ("v_mfma" in kernel.asm["amdgcn"]) == ("tt.dot" in kernel.asm["ttir"]), name


def assert_fits_hopper(kernel, tmp_path):
    """It fits in shared memory, and ptxas does not serialise its wgmma. Returns ptxas's report."""
    from triton.backends.nvidia.compiler import get_ptxas  # AMD's tests must not need it

    assert kernel.metadata.shared <= 227 * 1024
    (tmp_path / "kernel.ptx").write_text(kernel.asm["ptx"])
    command = [get_ptxas(SM90.arch).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Performance Loss" not in report.stderr
    return report.stderr


def compiled_kernels(target, *arguments, only="", **options):
    with on_target(target, only) as kernels:
        sparge_rocm.attn(*arguments, backend="triton", **options)
    return kernels
