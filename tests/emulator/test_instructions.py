"""Single instructions. Those that a GPU can run too are cases in the package."""

import numpy as np
import pytest
import torch
from snippets import run, run_clean

from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._cases import SUITES
from sparge_rocm.emulator._cases._case import Case, in_emulator

CASES = [
    pytest.param(arch, case, id=f"{arch} {case.name}")
    for arch in ("gfx942", "gfx950")
    for suite in SUITES.values()
    for case in suite(arch)
    if case.expected is not None
]


@pytest.mark.parametrize(("arch", "case"), CASES)
def test_a_case_gives_its_expected_values(arch, case):
    with emulate(arch) as gpu:
        found = case.observe(arch, lambda job: in_emulator(gpu, job))
    assert gpu.findings == []
    assert found.size > 0
    assert case.difference(found, case.expected) is None


def test_a_difference_is_found_in_the_last_bit_and_beside_nan():
    difference = Case("", None, None).difference
    large = np.array([2**63, 2**63 + 1], np.uint64)
    assert difference(large, large[:1]).startswith(
        "0x8000000000000001 for 0x8000000000000000 at [1]"
    )
    assert difference(np.array([np.nan, 1.0]), [np.nan, 1.0]) is None
    assert difference(np.array([np.nan, 1.0]), [1.0, np.nan]).endswith("2 of 2 values differ")


def test_registers_and_lds_start_as_nan_in_every_format():
    v = run_clean("v_mov_b32 v1, v50; v_mov_b32 v2, s50; ds_read_b32 v3, v4")
    unwritten = torch.from_numpy(v[1:4].view(np.int32))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert unwritten.view(dtype).isnan().all()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("v_cubeid_f32 v1, v2, v3, v4", "unknown mnemonic v_cubeid_f32"),
        ("v_add_f32_e64 v1, v2, v3 mul:2", "unknown modifier mul"),
        ("buffer_load_dword v1, v[2:3], s[4:7], 0 idxen offen", "unknown modifier offen"),
        ("v_mfma_f32_16x16x16_f16 v[4:7], v[2:3], v[2:3], 0 blgp:1", "unknown modifier blgp"),
        ("s_set_gpr_idx_on s2, gpr_idx(DST)", "only the first source"),
        ("s_mov_b32 s8, ttmp0", "unknown operand or modifier 'ttmp0'"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "only rounding to nearest"),
    ],
)
def test_what_is_not_modelled_raises(code, message):
    with pytest.raises(NotImplementedError, match=message):
        run(code)
