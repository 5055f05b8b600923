"""Instructions and modifiers that plain C++ expressions do not reach."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from ._case import Array, Case
from ._snippet import LANE, SATURATE, leaves

ROW, COLUMN = LANE // 16, LANE % 16
OLD = 999

# Instructions, v2, v3, and what v1 becomes from 0xAAAAAAAA.
_ONE_LANE: list[tuple[str, float, float, int]] = [
    # Selectors 8 to 11 spread a sign, 12 is zero and 13 is all ones.
    ("s_mov_b32 s8, 0x0d0c0b08; v_perm_b32 v1, v2, v3, s8", 0x80000000, 0x7FFF, 0xFF00FF00),
    ("s_mov_b32 s8, 0x00070403; v_perm_b32 v1, v2, v3, s8", 0x77665544, 0x33221100, 0x774433),
    ("v_add_u16 v1, v2, v3", 0x1FFFF, 2, 1),
    ("v_mad_u16 v1, v2, v3, 1 op_sel:[1,0,0,1]", 0x30000, 5, 0x10AAAA),
    ("v_fma_f16 v1, v2, v3, 1.0", 0x4000, 0x4200, 0xAAAA4700),
    ("v_pack_b32_f16 v1, v2, -v3 op_sel:[1,0,0]", 0x3C000000, 0x4000, 0xC0003C00),
    ("v_fma_mixhi_f16 v1, v2, v3, 0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", 2**30, 1.5, 0x4200AAAA),
    ("v_add_u32_sdwa v1, v2, sext(v3) src0_sel:WORD_1 src1_sel:BYTE_1", 0x50000, 0xFE00, 3),
    ("v_mov_b32_sdwa v1, v2 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE", 0x1FF, 0, 0xAAFFAAAA),
    ("v_mov_b32_sdwa v1, v2 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", 0x80, 0, 0xFFFF8000),
    ("v_mov_b32_sdwa v1, v2 dst_sel:BYTE_1 dst_unused:UNUSED_PAD", 0x180, 0, 0x8000),
    ("v_cvt_pkrtz_f16_f32 v1, v2, v3", 1e6, -1.0009, 0xBC007BFF),
    ("v_cvt_i32_f32 v1, v2", -1e20, 0, 0x80000000),
    ("v_cvt_u32_f32 v1, v2", np.nan, 0, 0),
    ("v_cvt_pk_u8_f32 v1, v2, 1, v3", 300.0, 0x11223344, 0x1122FF44),
    ("v_exp_f32 v1, v2", -130.0, 0, 0),
    ("v_rcp_f32 v1, v2", 0x00400000, 0, 0x7F800000),
    ("v_med3_f32 v1, v2, v3, 4.0", np.nan, 2.0, 0x40000000),
    ("v_dot4_i32_i8 v1, v2, v3, 7", 0xFF020304, 0x7F010101, 2**32 - 111),
    ("v_dot2_f32_f16 v1, v2, v3, 1.0", 0x40003C00, 0x42004400, 0x41300000),
    ("v_mov_b32 v1, 1.0; v_dot2c_f32_f16 v1, v2, v3", 0x40003C00, 0x42004400, 0x41300000),
    # e4m3fnuz: 240 is the largest value, 0x80 is NaN, and there is no negative zero.
    ("v_cvt_pk_fp8_f32 v1, v2, v3", 240.0, -1.0, 0xAAAAC07F),
    ("v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", 260.0, -1e-9, 0x0080AAAA),
    ("v_cvt_pk_fp8_f32 v1, v2, v3", 1.0625, 2.0**-10, 0xAAAA0140),
    (f"{SATURATE} v_cvt_pk_fp8_f32 v1, v2, v3", -260.0, np.inf, 0xAAAA80FF),
    (f"{SATURATE} v_cvt_f16_f32 v1, v2", 1e6, 0, 0x7BFF),
    (f"{SATURATE} v_pk_add_f16 v1, v2, v2", 0x7C007BFF, 0, 0x7C007BFF),
    ("v_cvt_f32_fp8_sdwa v1, v2 src0_sel:BYTE_2", 0x7F0000, 0, 0x43700000),
    (
        "v_cvt_pk_f32_fp8_sdwa v[4:5], v2 src0_sel:WORD_1; v_mov_b32 v1, v5",
        2**30,
        0,
        0x3F800000,
    ),
    ("v_accvgpr_write_b32 a2, v3; v_accvgpr_read_b32 v1, a2; v_add_u32 v1, v1, v2", 1, 4, 5),
    ("s_mov_b32 s8, 0x7fffffff; s_addk_i32 s8, 1; v_mov_b32 v1, src_scc", 0, 0, 1),
    ("s_mov_b32 s8, -2; s_cmpk_lt_i32 s8, 0xffff; v_mov_b32 v1, src_scc", 0, 0, 1),
    ("s_mov_b64 s[8:9], 0xffffff00; v_mov_b32 v1, s9", 0, 0, 0),
    ("s_mov_b64 s[8:9], -16; v_mov_b32 v1, s9", 0, 0, 0xFFFFFFFF),
    ("s_bfm_b64 s[8:9], 8, 28; v_mov_b32 v1, s9", 0, 0, 15),
    ("s_mov_b64 s[8:9], 0; s_ff1_i32_b64 s8, s[8:9]; v_mov_b32 v1, s8", 0, 0, 0xFFFFFFFF),
]
_DPP = [
    ("quad_perm:[1,0,3,2]", LANE ^ 1),
    ("row_shr:3", np.where(COLUMN >= 3, LANE - 3, OLD)),
    ("row_shl:2 bound_ctrl:1", np.where(COLUMN < 14, LANE + 2, 0)),
    ("row_ror:1", np.where(COLUMN == 0, LANE + 15, LANE - 1)),
    ("row_mirror", 16 * ROW + 15 - COLUMN),
    ("row_half_mirror bank_mask:0x3", np.where(COLUMN < 8, 16 * ROW + 7 - COLUMN, OLD)),
    ("row_bcast:15 row_mask:0xa", np.array([OLD, 15, OLD, 47])[ROW]),
    ("row_bcast:31 row_mask:0xc", np.array([OLD, OLD, 31, 31])[ROW]),
    ("row_newbcast:5", 16 * ROW + 5),
    ("wave_shr:1", np.where(LANE > 0, LANE - 1, OLD)),
]
_EXCHANGES: list[tuple[str, ArrayLike]] = [
    ("ds_bpermute_b32 v1, v2, v0 offset:4", (LANE + 4) % 64),
    ("ds_permute_b32 v1, v2, v0", (LANE - 3) % 64),
    ("ds_swizzle_b32 v1, v0 offset:swizzle(SWAP,16)", LANE ^ 16),
    ("ds_swizzle_b32 v1, v0 offset:swizzle(BROADCAST,8,2)", LANE // 8 * 8 + 2),
    ("ds_swizzle_b32 v1, v0 offset:swizzle(QUAD_PERM,3,2,1,0)", LANE ^ 3),
    ("s_mov_b32 exec_hi, 0; ds_bpermute_b32 v1, v2, v0", [*range(3, 32), 0, 0, 0] + [OLD] * 32),
    ("s_mov_b32 exec_lo, 0; v_readfirstlane_b32 s8, v0; s_nop 1; v_mov_b32 v1, s8",
     [OLD] * 32 + [32] * 32),
    ("v_readlane_b32 s8, v0, 41; s_nop 1; v_writelane_b32 v1, s8, 0", [41] + [OLD] * 63),
    ("v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, -1, v1", LANE),
    ("v_cmpx_gt_u32 vcc, 5, v0; v_mov_b32 v1, 7", [7] * 5 + [OLD] * 59),
]  # fmt: skip
_MFMAS = [
    ("f32_32x32x8_f16", 32, 8, torch.float16),
    ("f32_16x16x16_bf16", 16, 16, torch.bfloat16),
    ("i32_32x32x16_i8", 32, 16, torch.int8),
    ("i32_16x16x32_i8", 16, 32, torch.int8),
    ("f32_32x32x16_fp8_fp8", 32, 16, torch.float8_e4m3fnuz),
    ("f32_16x16x32_bf8_bf8", 16, 32, torch.float8_e5m2fnuz),
    ("f32_32x32x2_f32", 32, 2, torch.float32),
    ("f32_16x16x4_f32", 16, 4, torch.float32),
]

_LOOPS_THAT_MEET_AT_A_BARRIER = """
    v_readfirstlane_b32 s8, v0; s_lshr_b32 s8, s8, 6; s_add_u32 s8, s8, s2
    again: v_add_u32 v1, 10, v1; s_sub_u32 s8, s8, 1; s_cbranch_scc0 again
    v_lshlrev_b32 v2, 2, v0; ds_write_b32 v2, v1; s_waitcnt lgkmcnt(0); s_barrier
    v_xor_b32 v2, 256, v2; ds_read_b32 v3, v2"""
_EACH_WAVE_INDEXES_ITS_OWN_REGISTER = """
    s_set_gpr_idx_on s2, gpr_idx(SRC0); v_add_u32 v1, v4, v2; s_set_gpr_idx_off; v_mov_b32 v3, v4"""


def cases(arch: str) -> Iterator[Case]:
    def applies(code: str) -> bool:  # gfx950's 8-bit floats are others, which its own suite has
        return arch == "gfx942" or not ("fp8" in code or "bf8" in code)

    for code, v2, v3, result in _ONE_LANE:
        if applies(code):
            yield leaves(code, 1, result, v1=0xAAAAAAAA, v2=v2, v3=v3)
    for control, sources in _DPP:
        yield leaves(f"v_mov_b32_dpp v1, v0 {control}", 1, sources, v1=OLD)
    for code, values in _EXCHANGES:
        yield leaves(code, 1, values, v1=OLD, v2=4 * (LANE + 3))
    yield from (_mfma(*each) for each in _MFMAS if applies(each[0]))
    counts = np.repeat([20, 10, 30, 20, 40, 30], 64)
    yield leaves(_LOOPS_THAT_MEET_AT_A_BARRIER, 3, counts, waves=2, groups=3)
    sums = np.repeat([[11, 21, 31], [10, 10, 10]], 64, 1)
    yield leaves(
        _EACH_WAVE_INDEXES_ITS_OWN_REGISTER, [1, 3], sums, groups=3, v2=1, v4=10, v5=20, v6=30
    )


def _mfma(name: str, size: int, depth: int, dtype: torch.dtype) -> Case:
    """It multiplies matrices in AMD's layout."""
    generator = torch.Generator().manual_seed(0)
    limit, large = (128, 2**30) if dtype == torch.int8 else (8, 1000)
    a, b = torch.randint(-limit, limit, (2, size, depth), generator=generator)
    c = torch.randint(-large, large, (size, size), generator=generator)
    groups, count = 64 // size, size * size // 64
    register = np.arange(count)[:, None]
    rows = 4 * groups * (register // 4) + 4 * (LANE // size) + register % 4

    def factor(matrix: torch.Tensor) -> Array:
        by_lane = matrix.view(size, groups, -1).transpose(0, 1).reshape(64, -1)
        return by_lane.to(dtype).view(torch.int32).numpy().T

    def accumulator(matrix: torch.Tensor) -> Array:
        return matrix.numpy()[rows, LANE % size].astype("i4" if dtype == torch.int8 else "f4")

    factors = "v2, v4" if dtype == torch.float32 else "v[2:3], v[4:5]"
    code = f"v_mfma_{name} v[8:{7 + count}], {factors}, v[24:{23 + count}]"
    expected = accumulator(a @ b.T + c)

    def product(v: Array) -> Array:
        return v[8 : 8 + count].view(expected.dtype)

    return leaves(code, product, expected, v2=factor(a), v4=factor(b), v24=accumulator(c))
