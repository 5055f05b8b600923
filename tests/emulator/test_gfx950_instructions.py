"""gfx950's hazards and encodings. What its instructions compute is among the package's cases."""

import pytest
from snippets import run, with_gap

from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._cases._case import in_emulator
from sparge_rocm.emulator._cases._gfx950 import WIDE_LOADS, wide_load
from sparge_rocm.emulator._cases._snippet import assemble
from sparge_rocm.emulator._device import Controls
from sparge_rocm.emulator._program import load_module, program_of

GFX950 = Controls(arch="gfx950")
WIDE_MFMA = "v_mfma_f32_32x32x16_bf16 v[8:23], v[0:3], v[4:7], v[24:39]"
FP8_MFMA = "v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[8:15], v[16:23], 0"
FP4_MFMA = "v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[8:11], v[16:19], 0 cbsz:4 blgp:4"


def test_a_swap_into_any_register_is_read_back():
    swaps = [f"v_permlane{16 << r % 2}_swap_b32_e32 v{r}, v{255 - r}" for r in range(256)]
    lines = [*swaps, "v_add3_u32 v1, v2, v3, v4"]
    code = assemble(";".join(lines), "gfx950", vgprs=256)
    program = program_of(load_module(code).function("snippet"))
    assert [each.text for each in program.instructions.values()][:257] == lines


@pytest.mark.parametrize("fault", ["s_mov_b32 exec_lo, 0", "v_mov_b32 v1, 4"])
def test_a_transposing_read_needs_every_lane_and_aligned_addresses(fault):
    assert run(f"{fault}; ds_read_b64_tr_b16 v[4:5], v1", controls=GFX950).kinds == ["hazard"]


@pytest.mark.parametrize("dwords", [3, 4])
@pytest.mark.parametrize(("load", "lanes"), WIDE_LOADS)
def test_a_wide_load_to_lds_needs_a_wait(load, lanes, dwords):
    with emulate("gfx950") as gpu:
        wide_load(load, lanes, dwords, wait="").observe("gfx950", lambda x: in_emulator(gpu, x))
    assert [finding.kind for finding in gpu.findings] == ["missing wait"]


@pytest.mark.parametrize(
    ("first", "second", "wait_states"),
    [
        (WIDE_MFMA, "v_mov_b32 v1, v23", 12),
        (WIDE_MFMA, "v_mov_b32 v39, 0", 7),
        (WIDE_MFMA, FP8_MFMA, 12),
        (WIDE_MFMA, "v_mfma_f32_16x16x32_f16 v[24:27], v[0:3], v[4:7], v[8:11]", 10),
        (WIDE_MFMA, "v_mfma_scale_f32_32x32x64_f8f6f4 a[0:15], v[0:7], v[0:7], 0, v1, v8", 12),
        ("v_mfma_f32_16x16x16_f16 v[8:11], v[2:3], v[4:5], 0", "v_mov_b32 v1, v8", 8),
        ("v_mfma_f32_32x32x2_f32 v[8:23], v2, v3, 0", "v_mov_b32 v1, v8", 18),
        (FP8_MFMA, "v_accvgpr_read_b32 v1, a0", 20),
        (FP4_MFMA, "v_accvgpr_read_b32 v1, a0", 8),
        ("v_mov_b32 v2, 0", "v_permlane32_swap_b32 v2, v3", 2),
        ("v_mov_b32 v3, 0", "v_permlane16_swap_b32 v2, v3", 2),
        ("v_cmpx_eq_u32 vcc, 0, v1", "v_permlane16_swap_b32 v2, v3", 4),
        ("v_cvt_scalef32_pk_fp8_f32 v2, v3, v4, 1.0 op_sel:[0,0,0,1]", "v_mov_b32 v5, v2", 1),
    ],
)
def test_gfx950s_wait_states(first, second, wait_states):
    assert run(with_gap(first, wait_states, second), controls=GFX950).kinds == []
    assert run(with_gap(first, wait_states - 1, second), controls=GFX950).kinds == ["hazard"]


@pytest.mark.parametrize(
    "instruction",
    [
        WIDE_MFMA,
        FP8_MFMA,
        "v_bitop3_b32 v4, v1, v2, v3 bitop3:1",
        "v_cvt_pk_bf16_f32 v3, v1, v2",
        "v_cvt_scalef32_f32_fp8 v3, v1, v2",
        "v_maximum3_f32 v4, v1, v2, v3",
        "v_pk_maximum3_f16 v4, v1, v2, v3",
        "v_dot2_f32_bf16 v4, v1, v2, v3",
        "v_permlane32_swap_b32 v2, v3",
        "ds_read_b64_tr_b16 v[4:5], v1",
        "buffer_load_dwordx4 v1, s[4:7], 0 offen lds",
        "buffer_atomic_pk_add_bf16 v1, v2, s[4:7], 0 offen",
    ],
)
def test_gfx942_refuses_gfx950s_instructions(instruction):
    controls = Controls(edit=lambda old: instruction if old.mnemonic == "v_nop" else old.text)
    with pytest.raises(NotImplementedError, match="exists on gfx950, and not on gfx942"):
        run("v_nop", controls=controls)


@pytest.mark.parametrize(
    ("arch", "words"),
    [("gfx942", "0x7E28B115"), ("gfx950", "0xD3BE0000, 0x02020D04")],
    ids=["v_prng_b32", "v_mfma_f32_16x16x8_xf32"],
)
def test_the_other_chips_encodings_are_refused(arch, words):
    with pytest.raises(NotImplementedError, match=f"no such instruction of {arch}"):
        run(f".long {words}", controls=Controls(arch=arch))
