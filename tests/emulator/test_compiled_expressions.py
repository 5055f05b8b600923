"""The same C++ expressions, compiled for each chip and for the host, must give the same bits.

The compiler picks the instructions, so it and the host's processor are the oracle.
"""

import ctypes
import functools
import subprocess

import numpy as np
import pytest

from sparge_rocm.codegen._toolchain import llvm_tool
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._cases._case import in_emulator
from sparge_rocm.emulator._cases._expressions import COUNT, SOURCE, TYPED, evaluate, operands

# The chips' scalar units are the same.
RUNS = [("gfx942", "vector"), ("gfx942", "scalar"), ("gfx950", "vector")]


@pytest.fixture(scope="module")
def host_code(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expressions")
    options = ["-x", "c++", "-std=c++20", "-O1", "-fwrapv", "-march=x86-64-v3", "-fPIC", "-w", "-c"]
    command = [llvm_tool("clang++"), *options, "-o", directory / "host.o", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    command = [llvm_tool("ld.lld"), "-shared", directory / "host.o", "-o", directory / "host.so"]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(directory / "host.so"))


@pytest.mark.parametrize("case", range(len(TYPED)), ids=[": ".join(case) for case in TYPED])
def test_an_expression_gives_the_hosts_result(case, host_code):
    inputs, expected = operands(TYPED[case][0]), np.zeros(COUNT, np.int64)
    host_code[f"host{case}"](inputs.ctypes, expected.ctypes, COUNT)
    for arch, unit in RUNS:
        with emulate(arch) as gpu:
            out = evaluate(case, unit, arch, functools.partial(in_emulator, gpu))
        assert gpu.findings == []
        np.testing.assert_array_equal(out, expected.view(out.dtype), arch + unit)
