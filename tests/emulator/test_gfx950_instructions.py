"""What gfx950 has that gfx942 lacks. Expected values are worked out element by element."""

import itertools
import math

import numpy as np
import pytest
import torch
from snippets import LANE, assemble, descriptor, run, run_clean, with_gap

from sparge_rocm.emulator._device import Controls
from sparge_rocm.emulator._program import load_module, program_of

GFX950 = Controls(arch="gfx950")
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1;"
WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0);"
# Bits of exponent and of mantissa, in the order of cbsz and blgp
FORMATS = {"fp8": (4, 3), "bf8": (5, 2), "fp6": (2, 3), "bf6": (3, 2), "fp4": (2, 1)}
HALVES = {"f16": (5, 10), "bf16": (8, 7)}
WIDE_MFMA = "v_mfma_f32_32x32x16_bf16 v[8:23], v[0:3], v[4:7], v[24:39]"
FP8_MFMA = "v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[8:15], v[16:23], 0"
FP4_MFMA = "v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[8:11], v[16:19], 0 cbsz:4 blgp:4"


def registers(body, **arguments):
    return run_clean(body, controls=GFX950, **arguments)


def random_words(count, seed=0):
    return np.random.default_rng(seed).integers(0, 1 << 32, (count, 64), np.uint32)


def number(bits, name):
    """As the OCP's specifications define each format."""
    exponent_bits, mantissa_bits = (FORMATS | HALVES)[name]
    rest, mantissa = divmod(int(bits), 1 << mantissa_bits)
    sign, exponent = divmod(rest, 1 << exponent_bits)
    if name == "fp8" and (exponent, mantissa) == (15, 7):
        return math.nan
    if name in ("bf8", *HALVES) and exponent == (1 << exponent_bits) - 1:
        return math.nan if mantissa else (-1) ** sign * math.inf
    bias = (1 << exponent_bits - 1) - 1
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    return (-1) ** sign * significand * 2.0 ** (max(exponent, 1) - bias)


def fields(words, width):
    """The numbers of `width` bits in one lane's registers, lowest first."""
    whole = sum(int(word) << 32 * index for index, word in enumerate(words))
    return [whole >> start & (1 << width) - 1 for start in range(0, 32 * len(words), width)]


def unpacked(words, name):
    """[lane, element] of registers [register, lane]."""
    if name == "f32":
        return words.view(np.float32).T
    width = 1 + sum((FORMATS | HALVES)[name])
    return np.array([[number(bits, name) for bits in fields(lane, width)] for lane in words.T])


def test_fp8_is_ocps():
    words = (4 * LANE * 0x01010101 + 0x03020100)[None].astype(np.uint32)  # every byte
    for name in ("fp8", "bf8"):
        v = registers(
            f"""v_cvt_pk_f32_{name} v[2:3], v1; v_cvt_pk_f32_{name}_sdwa v[4:5], v1 src0_sel:WORD_1
            v_cvt_f32_{name}_sdwa v6, v1 src0_sel:BYTE_2""",
            v1=words,
        )
        expected = unpacked(words, name)[:, [0, 1, 2, 3, 2]]
        np.testing.assert_array_equal(unpacked(v[2:7], "f32"), expected)


@pytest.mark.parametrize(
    ("instruction", "selects", "elements"),
    [
        ("pk_f32_fp8", "op_sel:[1,0,0]", [2, 3]),
        ("pk_f16_bf8", "", [0, 1]),
        ("pk_bf16_fp8", "op_sel:[1,0,0]", [2, 3]),
        ("pk_bf16_fp4", "op_sel:[0,1,0]", [4, 5]),
        ("f32_fp8", "op_sel:[1,1,0]", [3]),
        ("f32_bf8", "op_sel:[1,0,0]", [1]),
    ],
)
def test_widening_multiplies_by_the_scales_exponent(instruction, selects, elements):
    *_, wide, narrow = instruction.split("_")
    words, count = random_words(1), 2 if instruction.startswith("pk_f32") else 1
    target = "v[4:5]" if count == 2 else "v4"
    v = registers(f"v_cvt_scalef32_{instruction} {target}, v1, v2 {selects}", v1=words, v2=-0.3)
    expected = unpacked(words, narrow)[:, elements] / 4
    np.testing.assert_array_equal(unpacked(v[4 : 4 + count], wide), expected)


def test_widening_to_one_half_keeps_the_other():
    code = "v_cvt_scalef32_f16_fp8 v4, v1, 2.0 op_sel:[1,0,1]"
    assert set(registers(code, v1=0x3800, v4=0x11112222)[4]) == {0x40002222}


@pytest.mark.parametrize(
    ("name", "value", "plain", "saturated"),
    [
        ("fp8", 1.0625, 1.0, 1.0),
        ("fp8", -1.1875, -1.25, -1.25),
        ("fp8", 3 * 2.0**-10, 2.0**-8, 2.0**-8),
        ("fp8", 464.0, 448, 448),
        ("fp8", -465.0, math.nan, -448),
        ("fp8", math.nan, math.nan, math.nan),
        ("bf8", 1.375, 1.5, 1.5),
        ("bf8", 61440.0, math.inf, 57344),
    ],
)
def test_narrowing_to_fp8_rounds_to_even_and_overflows_by_the_mode(name, value, plain, saturated):
    def narrowing(first):
        return f"""v_cvt_pk_{name}_f32 v{first}, v1, v1
            v_cvt_scalef32_pk_{name}_f32 v{first + 1}, v2, v2, 4.0 op_sel:[0,0,0,1];"""

    v = registers(narrowing(4) + SATURATE + narrowing(6), v1=value, v2=4 * value)
    expected = [[x, x, 0, 0, 0, 0, x, x] for x in (plain, saturated)]
    np.testing.assert_array_equal(unpacked(v[4:8], name)[0].reshape(2, 8), expected)


def test_only_the_scaled_narrowing_saturates_infinity():
    code = "v_cvt_pk_fp8_f32 v4, v1, v1; v_cvt_scalef32_pk_fp8_f32 v5, v1, v1, 1.0"
    v = registers(SATURATE + code, v1=math.inf)
    assert (v[4, 0], v[5, 0]) == (0x7F7F, 0x7E7E)


def test_narrowing_pairs_of_halves():
    v = registers(
        """v_cvt_scalef32_pk_fp8_f16 v4, v1, 0.5; s_nop 0
        v_cvt_scalef32_pk_fp8_bf16 v4, v2, 0.5 op_sel:[0,0,1]""",
        v1=0xC2003C00,  # 1 and -3
        v2=0x40A03F00,  # 0.5 and 5
    )
    assert unpacked(v[4:5], "fp8")[0].tolist() == [2, -6, 1, 10]


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_two_floats_become_a_pair_of_halves(name, dtype):
    values = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e5, math.inf, math.nan, 3.4e38]
    values[0, : len(edges)] = torch.tensor(edges)
    v = registers(f"v_cvt_pk_{name}_f32 v3, v1, -v2", v1=values.numpy())
    expected = (values.T * torch.tensor([1, -1])).to(dtype).double()
    np.testing.assert_array_equal(unpacked(v[3:4], name), expected)


@pytest.mark.parametrize(
    ("instruction", "sources", "result"),
    [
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
    ],
)
def test_one_lanes_arithmetic(instruction, sources, result):
    assert set(registers(instruction, v1=np.repeat([sources], 64, 0).T)[4]) == {result}


@pytest.mark.parametrize(
    "function",
    [lambda a, b, c: a & b | ~a & c, lambda a, b, c: (a | ~b) ^ c, lambda a, b, c: a & ~a],
)
def test_bitop3_computes_the_function_whose_table_it_is_given(function):
    words, table = random_words(3), function(0xF0, 0xCC, 0xAA) & 255
    v = registers(f"v_bitop3_b32 v4, v1, v2, v3 bitop3:{table}", v1=words)
    np.testing.assert_array_equal(v[4], function(*words))


@pytest.mark.parametrize(
    ("width", "first", "second"),
    [(16, [0, 4, 2, 6], [1, 5, 3, 7]), (32, [0, 1, 4, 5], [2, 3, 6, 7])],
)
def test_two_registers_swap_rows(width, first, second):
    rows = np.arange(128).reshape(8, 16)
    v = registers(f"v_permlane{width}_swap_b32 v1, v2", v1=rows.reshape(2, 64))
    np.testing.assert_array_equal(v[1:3].reshape(8, 16), rows[first + second])


def test_a_swap_into_any_register_is_read_back():
    swaps = [f"v_permlane{16 << r % 2}_swap_b32_e32 v{r}, v{255 - r}" for r in range(256)]
    lines = [*swaps, "v_add3_u32 v1, v2, v3, v4"]
    code = assemble(";".join(lines), "gfx950", vgprs=256)
    program = program_of(load_module(code).function("snippet"))
    assert [each.text for each in program.instructions.values()][:257] == lines


@pytest.mark.parametrize(("modifier", "received"), [("", 100), ("bound_ctrl:1", 0), ("fi:1", 32)])
def test_a_swap_with_an_inactive_lane(modifier, received):
    code = f"s_mov_b64 exec, 1; v_permlane32_swap_b32_e64 v1, v2 {modifier}"
    v = registers(code, v1=LANE, v2=100 + LANE)
    assert (v[1].tolist(), v[2].tolist()) == ([*LANE], [received, *(100 + LANE[1:])])


def result_tile(words, size, dtype):
    tile = np.zeros((size, size))
    for register, lane in itertools.product(range(len(words)), range(64)):
        row = register // 4 * (256 // size) + lane // size * 4 + register % 4
        tile[row, lane % size] = words[register].view(dtype)[lane]
    return tile


def operand_matrix(elements, size, runs=1):
    """[row, K] of [lane, element]. A lane has `runs` runs of K, one from each part of it."""
    length = elements.shape[1] // runs
    matrix = np.zeros((size, elements.size // size))
    for lane, run_ in itertools.product(range(64), range(runs)):
        start = run_ * matrix.shape[1] // runs + lane // size * length
        matrix[lane % size, start : start + length] = elements[lane, run_ * length :][:length]
    return matrix


@pytest.mark.parametrize(
    "name",
    [
        *(f"f32_{shape}_{half}" for shape in ("32x32x16", "16x16x32") for half in HALVES),
        "i32_32x32x32_i8",
        "i32_16x16x64_i8",
        "f32_32x32x16_fp8_bf8",
    ],
)
def test_an_mfma_multiplies(name):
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
    v = registers(f"v_mfma_{name} {operands}", v4=a, v8=b)
    expected = operand_matrix(values[0], size) @ operand_matrix(values[1], size).T + 1
    np.testing.assert_array_equal(result_tile(v[24 : last + 1], size, f"{result[0]}4"), expected)


@pytest.mark.parametrize(
    ("size", "formats", "scaled"),
    [
        (32, ("fp8", "bf8"), False),
        (16, ("fp8", "fp4"), True),
        (32, ("fp6", "fp8"), True),
        (16, ("fp4", "bf6"), False),
    ],
)
def test_an_mfma_of_mixed_formats_scales_each_32_of_k(size, formats, scaled):
    widths = [1 + sum(FORMATS[name]) for name in formats]
    words = [random_words(width, seed) for seed, width in enumerate(widths)]
    words = [each & 0xBFBFBFBF if len(each) == 8 else each for each in words]  # below 2
    scales = random_words(2, 2) & 0x03030303 | 0x7C7C7C7C
    factors = []
    for each, name, exponents, byte in zip(words, formats, scales, (1, 2), strict=True):
        factors.append(operand_matrix(unpacked(each, name), size, runs=2 if len(each) == 8 else 1))
        for lane in range(64 * scaled):
            block = factors[-1][lane % size, lane // size * 32 :][:32]
            block *= 2.0 ** (fields([exponents[lane]], 8)[byte] - 127)
    last, (cbsz, blgp) = 23 + size * size // 64, map(list(FORMATS).index, formats)
    code = (
        f"v_mfma{'_scale' * scaled}_f32_{size}x{size}x{2048 // size}_f8f6f4 v[24:{last}], "
        f"v[8:{7 + widths[0]}], v[16:{15 + widths[1]}], 0"
        f"{', v1, v2 op_sel:[1,0,0] op_sel_hi:[0,1,0]' * scaled} cbsz:{cbsz} blgp:{blgp}"
    )
    v = registers(code, v1=scales, v8=words[0], v16=words[1])
    product = result_tile(v[24 : last + 1], size, "f4")
    np.testing.assert_allclose(product, factors[0] @ factors[1].T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_transposing_read_gives_each_of_16_lanes_a_column(bits):
    words, count = random_words(2), 64 // bits
    code = f"""ds_write_b64 v1, v[2:3] offset:8; ds_read_b64_tr_b{bits} v[4:5], v1 offset:8"""
    v = registers(code, v1=24 * LANE[::-1], v2=words)
    for lane in range(64):
        first, column = lane - lane % 16, lane % 16
        sources = [first + (16 * row + column) // count for row in range(count)]
        expected = [fields(words[:, source], bits)[column % count] for source in sources]
        assert fields(v[4:6, lane], bits) == expected


@pytest.mark.parametrize("fault", ["s_mov_b32 exec_lo, 0", "v_mov_b32 v1, 4"])
def test_a_transposing_read_needs_every_lane_and_aligned_addresses(fault):
    assert run(f"{fault}; ds_read_b64_tr_b16 v[4:5], v1", controls=GFX950).kinds == ["hazard"]


@pytest.mark.parametrize("dwords", [3, 4])
@pytest.mark.parametrize(
    ("load", "lanes"),
    [
        ("global_load_lds_dwordx{} v1, s[4:5] offset:16", 64),
        ("buffer_load_dwordx{} v1, s[4:7], 0 offen offset:16 lds", 60),
    ],
)
def test_a_wide_load_to_lds_puts_lanes_16_bytes_apart(load, lanes, dwords):
    """The buffer ends before the last four lanes."""
    memory = torch.arange(1, 1000, dtype=torch.int32)
    code = f"""ds_write_b128 v2, v[4:7] offset:528; {WAIT} {descriptor(16 + 60 * 20)}
        s_mov_b32 m0, 512; s_nop 0; {load.format(dwords)}; @ ds_read_b128 v[4:7], v2 offset:528"""
    given = {"reads": memory, "v1": 20 * LANE, "v2": 16 * LANE, "v7": 7777}
    expected = np.where(lanes > LANE, 5 + 5 * LANE + np.arange(4)[:, None], 0)
    expected[dwords:] = 7777
    np.testing.assert_array_equal(registers(code.replace("@", WAIT), **given)[4:8], expected)
    assert run(code.replace("@", ""), controls=GFX950, **given).kinds == ["missing wait"]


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
