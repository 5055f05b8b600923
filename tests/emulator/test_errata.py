"""A 64-bit shift by the last VGPR is found twice over: in the machine code, and when it runs."""

import pytest
from snippets import assemble, pointer

from sparge_rocm.codegen._errata import refuse_unsafe_shifts
from sparge_rocm.codegen._errors import BuildError
from sparge_rocm.emulator import emulate


def findings(code, arch):
    with emulate(arch) as gpu:
        gpu.launch(code, "snippet", (1, 1, 1), 64, 0, [pointer(None)] * 2)
    return gpu.findings


@pytest.mark.parametrize(
    ("arch", "shift", "vgprs"),
    [
        ("gfx942", "v_lshlrev_b64 v[2:3], v63, v[4:5]", 64),
        ("gfx942", "v_lshrrev_b64 v[10:11], v15, s[4:5]", 16),
        ("gfx950", "v_ashrrev_i64 v[254:255], v255, v[4:5]", 256),
    ],
)
def test_a_shift_by_the_last_vgpr_is_a_finding_and_fails_the_build(arch, shift, vgprs):
    code = assemble(f"s_nop 0; {shift}; s_endpgm", arch, vgprs)
    (finding,) = findings(code, arch)
    assert (finding.kind, finding.instruction) == ("hazard", shift)
    with pytest.raises(
        BuildError, match=f"by v{vgprs - 1}, its last VGPR, at {finding.address:#x}"
    ):
        refuse_unsafe_shifts(code)


@pytest.mark.parametrize(
    ("shifts", "vgprs"),
    [
        (
            """v_lshlrev_b64 v[2:3], v55, v[4:5]; v_lshlrev_b64 v[62:63], v62, v[62:63]
            v_lshlrev_b64 v[2:3], s63, v[4:5]; v_lshlrev_b32_e64 v2, v63, v4""",
            64,
        ),
        ("v_lshlrev_b64 v[2:3], v59, v[4:5]", 60),  # not at the end of a block of eight
    ],
)
def test_other_shifts_are_safe(shifts, vgprs):
    code = assemble(f"{shifts}; s_endpgm", vgprs=vgprs)
    assert findings(code, "gfx942") == []
    assert refuse_unsafe_shifts(code) == code
