"""A kernel that compiles in a tenth of a second, since it includes nothing of HIP or CK."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from sparge_rocm.codegen._spec import KernelSpec, labelled

HEADERS = {
    "kernels/toy.hpp": """
#pragma once
#include "detail/store.hpp"
#define __global__ __attribute__((global))
#define __launch_bounds__(threads, waves) __attribute__((amdgpu_flat_work_group_size(1, threads)))
template <int LdsWords>
struct Toy {
    using Args = int*;
    static constexpr int kThreads = 256, kMinWavesPerSimd = 1;
    static __attribute__((device)) void run(Args out) {
        __attribute__((shared)) volatile int lds[LdsWords];
        lds[*out] = 1;
        store(out, lds[out[1]]);
    }
};
""",
    "kernels/detail/store.hpp": """
#include "constant.hpp"
inline __attribute__((device)) void store(int* out, int value) { *out = value + kConstant; }
""",
    "constant.hpp": "constexpr int kConstant = 1234;\n",
    "unrelated.hpp": "// Nothing includes this.\n",
}


@dataclass(frozen=True)
class ToySpec(KernelSpec):
    family = "toy"
    header = "kernels/toy.hpp"

    lds_words: int = labelled("lds", 4)

    @property
    def kernel_type(self):
        return f"Toy<{self.lds_words}>"

    @property
    def flags(self):
        return ("-nogpuinc", "-nogpulib")


def start_build(hip_csrc, before="", wrapper=(), **environment):
    """Build ToySpec() in a new process, which prints the code object in hexadecimal."""
    code = f"""
import pathlib
from sparge_rocm.codegen import _build, _sources
from toy_kernel import ToySpec
_sources.HIP_CSRC = pathlib.Path({str(hip_csrc)!r})
{before}
print(_build.build(ToySpec()).hex())
"""
    here = Path(__file__).parent
    return subprocess.Popen(
        [*wrapper, sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": f"{here}:{here.parents[1]}", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish_build(process):
    """The code object, and what the process wrote to stderr."""
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return bytes.fromhex(stdout), stderr
