"""What gfx950 has that gfx942 lacks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ._case import Array, Case
from ._layouts import FORMATS, HALVES, fields, operand_matrix, result_tile, unpacked
from ._snippet import LANE, SATURATE, WAIT, descriptor, leaves, words

# The conversion, its selects, and the elements that these pick.
_WIDENINGS = [
    ("pk_f32_fp8", "op_sel:[1,0,0]", [2, 3]),
    ("pk_f16_bf8", "", [0, 1]),
    ("pk_bf16_fp8", "op_sel:[1,0,0]", [2, 3]),
    ("pk_bf16_fp4", "op_sel:[0,1,0]", [4, 5]),
    ("f32_fp8", "op_sel:[1,1,0]", [3]),
    ("f32_bf8", "op_sel:[1,0,0]", [1]),
]
# A value, and what it becomes without and with saturation. Ties go to even.
_NARROWINGS = [
    ("fp8", 1.0625, 1.0, 1.0),
    ("fp8", -1.1875, -1.25, -1.25),
    ("fp8", 3 * 2.0**-10, 2.0**-8, 2.0**-8),
    ("fp8", 464.0, 448, 448),
    ("fp8", -465.0, math.nan, -448),
    ("fp8", math.nan, math.nan, math.nan),
    ("bf8", 1.375, 1.5, 1.5),
    ("bf8", 61440.0, math.inf, 57344),
]
# An instruction, the registers from v1 on, and v4 afterwards.
_ONE_LANE = [
    ("v_cvt_f32_bf16 v4, v1", [0x1234C040], 0xC0400000),
    ("v_cvt_f32_bf16_sdwa v4, v1 src0_sel:WORD_1", [0x3F80C040], 0x3F800000),
    ("v_dot2_f32_bf16 v4, v1, v2, v3", [0x40003F80, 0x40804040, 0x3F800000], 0x41400000),
    ("v_dot2c_f32_bf16 v4, v1, v2", [0x40003F80, 0x40804040, 0, 0x3F800000], 0x41400000),
    ("v_maximum3_f32 v4, v1, v2, v3", [0x3F800000, 0x40000000, 0], 0x40000000),
    ("v_minimum3_f32 v4, v1, v2, v3", [0x3F800000, 0x7FC00000, 0], 0x7FC00000),
    ("v_pk_maximum3_f16 v4, v1, v2, v3", [0x3C007E00, 0x40003C00, 0], 0x40007E00),
    ("v_ashr_pk_i8_i32 v4, v1, v2, v3", [0xFFFFF000, 0x50, 4, 0x11112222], 0x11110580),
    ("v_ashr_pk_u8_i32 v4, v1, v2, v3", [0xFFFFF000, 0x5000, 4, 0], 0xFF00),
    ("v_prng_b32 v4, v1", [0x80000001], 2 ^ 197),
    ("v_bitop3_b16 v4, v1, v2, v3 bitop3:0x96", [0xF0F0, 0xCCCC, 0xAAAA, 0], 0x9696),
]
_BIT_FUNCTIONS: list[Callable[[Any, Any, Any], Any]] = [
    lambda a, b, c: a & b | ~a & c,
    lambda a, b, c: (a | ~b) ^ c,
    lambda a, b, c: a & ~a,
]
_MFMAS = [
    *(f"f32_{shape}_{half}" for shape in ("32x32x16", "16x16x32") for half in HALVES),
    "i32_32x32x32_i8",
    "i32_16x16x64_i8",
    "f32_32x32x16_fp8_bf8",
]
# The tile's side, the formats of A and B, and whether they are scaled.
_MIXED_MFMAS = [
    (32, ("fp8", "bf8"), False),
    (16, ("fp8", "fp4"), True),
    (32, ("fp6", "fp8"), True),
    (16, ("fp4", "bf6"), False),
]
# A load of so many dwords, and its lanes that are in range.
WIDE_LOADS = [
    ("global_load_lds_dwordx{} v1, s[4:5] offset:16", 64),
    ("buffer_load_dwordx{} v1, s[4:7], 0 offen offset:16 lds", 60),
]


def cases(arch: str) -> Iterator[Case]:
    if arch != "gfx950":
        return
    yield from _widenings()
    yield from _narrowings()
    for code, sources, result in _ONE_LANE:
        yield leaves(code, 4, result, v1=np.repeat([sources], 64, 0).T)
    for function in _BIT_FUNCTIONS:
        operands, table = _random_words(3), function(0xF0, 0xCC, 0xAA) & 255
        code = f"v_bitop3_b32 v4, v1, v2, v3 bitop3:{table}"
        yield leaves(code, 4, function(*operands), v1=operands)
    yield from _swaps()
    yield from map(_mfma, _MFMAS)
    yield from (_mixed_mfma(*each) for each in _MIXED_MFMAS)
    yield from map(_transposing_read, (4, 8, 16))
    yield from (wide_load(*each, dwords) for each in WIDE_LOADS for dwords in (3, 4))


def _random_words(count: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(0, 1 << 32, (count, 64), np.uint32)


def _read_as(name: str, first: int, count: int = 1) -> Callable[[Array], Array]:
    return lambda v: unpacked(v[first : first + count], name)


def _widenings() -> Iterator[Case]:
    every_byte = (4 * LANE * 0x01010101 + 0x03020100)[None].astype(np.uint32)
    for name in ("fp8", "bf8"):
        code = f"""v_cvt_pk_f32_{name} v[2:3], v1
            v_cvt_pk_f32_{name}_sdwa v[4:5], v1 src0_sel:WORD_1
            v_cvt_f32_{name}_sdwa v6, v1 src0_sel:BYTE_2"""
        expected = unpacked(every_byte, name)[:, [0, 1, 2, 3, 2]]
        yield leaves(code, _read_as("f32", 2, 5), expected, v1=every_byte)
    for instruction, selects, elements in _WIDENINGS:  # only the scale's exponent counts
        *_, wide, narrow = instruction.split("_")
        source, count = _random_words(1), 2 if instruction.startswith("pk_f32") else 1
        code = f"v_cvt_scalef32_{instruction} {'v[4:5]' if count == 2 else 'v4'}, v1, v2 {selects}"
        expected = unpacked(source, narrow)[:, elements] / 4
        yield leaves(code, _read_as(wide, 4, count), expected, v1=source, v2=-0.3)
    code = "v_cvt_scalef32_f16_fp8 v4, v1, 2.0 op_sel:[1,0,1]"  # it keeps the other half
    yield leaves(code, 4, 0x40002222, v1=0x3800, v4=0x11112222)


def _narrowings() -> Iterator[Case]:
    for name, value, *results in _NARROWINGS:
        code = SATURATE.join(
            f"""v_cvt_pk_{name}_f32 v{first}, v1, v1
            v_cvt_scalef32_pk_{name}_f32 v{first + 1}, v2, v2, 4.0 op_sel:[0,0,0,1];"""
            for first in (4, 6)
        )
        expected = np.ravel([[x, x, 0, 0, 0, 0, x, x] for x in results])
        case = leaves(code, _read_as(name, 4, 4), expected, v1=value, v2=4 * value)
        yield case._replace(name=f"{value} through {case.name}")

    # Only the scaled one saturates infinity.
    code = f"{SATURATE} v_cvt_pk_fp8_f32 v4, v1, v1; v_cvt_scalef32_pk_fp8_f32 v5, v1, v1, 1.0"
    yield leaves(code, [4, 5], [[0x7F7F], [0x7E7E]], v1=math.inf)

    code = """v_cvt_scalef32_pk_fp8_f16 v4, v1, 0.5; s_nop 0
        v_cvt_scalef32_pk_fp8_bf16 v4, v2, 0.5 op_sel:[0,0,1]"""  # of 1, -3, 0.5 and 5
    yield leaves(code, _read_as("fp8", 4), [2, -6, 1, 10], v1=0xC2003C00, v2=0x40A03F00)

    values = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e5, math.inf, math.nan, 3.4e38]
    values[0, : len(edges)] = torch.tensor(edges)
    for name, dtype in (("f16", torch.float16), ("bf16", torch.bfloat16)):
        pairs = (values.T * torch.tensor([1, -1])).to(dtype).double().numpy()
        yield leaves(
            f"v_cvt_pk_{name}_f32 v3, v1, -v2", _read_as(name, 3), pairs, v1=values.numpy()
        )


def _swaps() -> Iterator[Case]:
    rows = np.arange(128).reshape(8, 16)
    for width, order in ((16, [0, 4, 2, 6, 1, 5, 3, 7]), (32, [0, 1, 4, 5, 2, 3, 6, 7])):
        code = f"v_permlane{width}_swap_b32 v1, v2"
        yield leaves(code, [1, 2], rows[order].reshape(2, 64), v1=rows.reshape(2, 64))
    for modifier, received in (("", 100), ("bound_ctrl:1", 0), ("fi:1", 32)):  # of an inactive lane
        code = f"s_mov_b64 exec, 1; v_permlane32_swap_b32_e64 v1, v2 {modifier}"
        expected = np.array([LANE, [received, *(100 + LANE[1:])]])
        yield leaves(code, [1, 2], expected, v1=LANE, v2=100 + LANE)


def _mfma(name: str) -> Case:
    result, shape, *elements = name.split("_")
    size, _, depth = map(int, shape.split("x"))
    types = {"f16": torch.half, "bf16": torch.bfloat16, "i8": torch.int8}
    types |= {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2}
    values = np.random.default_rng(0).integers(-7, 8, (2, 64, size * depth // 64))
    a, b = (
        torch.from_numpy(each).to(types[element]).view(torch.int32).numpy().T
        for each, element in zip(values, 2 * elements, strict=False)
    )
    last = 23 + size * size // 64
    operands = (
        f"v[24:{last}], v[4:{3 + len(a)}], v[8:{7 + len(b)}], {'1.0' if result == 'f32' else 1}"
    )
    expected = operand_matrix(values[0], size) @ operand_matrix(values[1], size).T + 1

    def product(v: Array) -> Array:
        return result_tile(v[24 : last + 1], size, f"{result[0]}4")

    return leaves(f"v_mfma_{name} {operands}", product, expected, v4=a, v8=b)


def _mixed_mfma(size: int, formats: tuple[str, str], scaled: bool) -> Case:
    """Each 32 of K have their own scale."""
    widths = [1 + sum(FORMATS[name]) for name in formats]
    operands = [_random_words(width, seed) for seed, width in enumerate(widths)]
    operands = [each & 0xBFBFBFBF if len(each) == 8 else each for each in operands]  # below 2
    scales = _random_words(2, 2) & 0x03030303 | 0x7C7C7C7C
    factors = []
    for each, name, exponents, byte in zip(operands, formats, scales, (1, 2), strict=True):
        factors.append(operand_matrix(unpacked(each, name), size, runs=2 if len(each) == 8 else 1))
        for lane in range(64 * scaled):
            block = factors[-1][lane % size, lane // size * 32 :][:32]
            block *= 2.0 ** (fields(exponents[lane, None], 8)[byte] - 127)
    last, (cbsz, blgp) = 23 + size * size // 64, map(list(FORMATS).index, formats)
    code = (
        f"v_mfma{'_scale' * scaled}_f32_{size}x{size}x{2048 // size}_f8f6f4 v[24:{last}], "
        f"v[8:{7 + widths[0]}], v[16:{15 + widths[1]}], 0"
        f"{', v1, v2 op_sel:[1,0,0] op_sel_hi:[0,1,0]' * scaled} cbsz:{cbsz} blgp:{blgp}"
    )

    def product(v: Array) -> Array:
        return result_tile(v[24 : last + 1], size, "f4")

    expected = factors[0] @ factors[1].T
    return leaves(code, product, expected, exact=False, v1=scales, v8=operands[0], v16=operands[1])


def _transposing_read(bits: int) -> Case:
    """Each of 16 lanes gets a column."""
    written, count = _random_words(2), 64 // bits
    expected = []
    for lane in range(64):
        first, column = lane - lane % 16, lane % 16
        sources = [first + (16 * row + column) // count for row in range(count)]
        expected.append([fields(written[:, source], bits)[column % count] for source in sources])

    def columns(v: Array) -> Array:
        return np.array([fields(lane, bits) for lane in v[4:6].T])

    code = f"ds_write_b64 v1, v[2:3] offset:8; ds_read_b64_tr_b{bits} v[4:5], v1 offset:8"
    return leaves(code, columns, expected, v1=24 * LANE[::-1], v2=written)


def wide_load(load: str, lanes: int, dwords: int, wait: str = WAIT) -> Case:
    """It puts lanes 16 bytes apart in LDS. The buffer ends before the last four."""
    code = f"""ds_write_b128 v2, v[4:7] offset:528; {WAIT} {descriptor(16 + 60 * 20)}
        s_mov_b32 m0, 512; s_nop 0; {load.format(dwords)}
        {wait} ds_read_b128 v[4:7], v2 offset:528"""
    expected = np.where(lanes > LANE, 5 + 5 * LANE + np.arange(4)[:, None], 0)
    expected[dwords:] = 7777
    return leaves(
        code, slice(4, 8), expected, reads=words(999), v1=20 * LANE, v2=16 * LANE, v7=7777
    )
