import sys
from pathlib import Path

import pytest
from emulator.foreign_kernels import amd_code_object
from toy_kernel import ToySpec

from sparge_rocm.codegen._build import build
from sparge_rocm.codegen._code_object import CodeObject


def amd_kernel():
    return amd_code_object("fwd_hd128_bf16")


def test_it_reads_a_kernel_that_amd_assembled():
    code_object = CodeObject.parse(amd_kernel())
    kernel = code_object.kernel()
    assert (kernel.arch, kernel.vgprs, kernel.lds_bytes) == ("gfx942", 256, 65536)
    assert (kernel.scratch_bytes, kernel.max_threads, kernel.occupancy()) == (0, 512, 2)
    assert kernel.entry % 256 == 0
    assert any(code_object.image[kernel.entry : kernel.entry + 4])
    with pytest.raises(LookupError, match=kernel.name):
        code_object.kernel("other")


@pytest.mark.parametrize(
    ("kibibytes", "arch", "waves"),
    [(1, "gfx942", 8), (20, "gfx942", 3), (33, "gfx942", 1), (33, "gfx950", 4)],
)
def test_lds_limits_occupancy(hip_csrc, kibibytes, arch, waves):
    kernel = CodeObject.parse(build(ToySpec(256 * kibibytes), arch)).kernel()
    assert kernel.occupancy() == waves
    assert [argument.size for argument in kernel.arguments if not argument.hidden] == [8]


def test_other_files_are_refused():
    for data in (b"", b"text", amd_kernel()[:3000], Path(sys.executable).read_bytes()):
        with pytest.raises(ValueError, match="Not an AMDGPU code object"):
            CodeObject.parse(data)
