"""The timing model's rules, on assembled snippets, and what it reports for real launches."""

import math
import subprocess
import sys

import pytest
import torch
from snippets import LDS_BYTES, assemble, pointer
from support import random_qkv
from support.cycles import prediction_cycles, row_of

import sparge_rocm
from sparge_rocm.cli import _row_timing, main
from sparge_rocm.cli._row_timing import Row
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._device import Controls, emulate_with
from sparge_rocm.emulator._timing._parameters import ATOMIC_REQUEST_CYCLES

MFMA = "v_mfma_f32_16x16x16_f16 a[0:3], v[2:3], v[4:5], 0;"
LONG_MFMA = "v_mfma_f32_32x32x8_f16 a[0:15], v[2:3], v[4:5], 0;"
WIDE_MFMA = "v_mfma_f32_32x32x16_f16 a[0:15], v[8:11], v[12:15], 0;"
FMA = "v_fma_f32 v6, v7, v7, v7;"
EXP = "v_exp_f32 v6, v7;"
PACKED = "v_pk_fma_f32 v[6:7], v[8:9], v[8:9], v[8:9];"
DOT = "v_dot2_f32_f16 v6, v7, v7, v7;"
POINTER = "s_load_dwordx2 s[4:5], s[0:1], 0; s_waitcnt lgkmcnt(0);"


def timing_of(body, tensor=None, *, waves=4, resident=1, groups=1, controls=None, arch="gfx942"):
    """LDS lets `resident` workgroups share the unit."""
    device = emulate_with(controls) if controls else emulate(arch, timing=True)
    with device as gpu, gpu.memory([], [] if tensor is None else [tensor]):
        code, more_lds = assemble(f"{body}; s_endpgm", arch), gpu.lds_bytes // resident - LDS_BYTES
        gpu.launch(code, "snippet", (groups, 1, 1), 64 * waves, more_lds, [pointer(tensor)] * 2)
    return gpu.launches[0].timing


def period(stream, setup="", *arguments, **options):
    """The cycles that each further repeat of `stream` adds."""
    short, long = (timing_of(setup + stream * n, *arguments, **options) for n in (40, 140))
    return (long.cycles - short.cycles) / 100


@pytest.mark.parametrize(
    ("stream", "measured"),
    [
        (MFMA, 16),
        (MFMA + 2 * FMA, 16),
        (MFMA + PACKED, 28),
        (MFMA + DOT, 28),
        (MFMA + 4 * PACKED, 40),
    ],
    ids=["alone", "two fma", "packed", "dot", "four packed"],
)
def test_the_streams_that_were_timed_on_hardware(stream, measured):
    assert period(stream) == pytest.approx(measured, abs=0.1)


@pytest.mark.parametrize(
    ("stream", "cycles"),
    [
        (LONG_MFMA + 7 * FMA, 32),
        (LONG_MFMA + 8 * FMA, 36),
        (LONG_MFMA + EXP + 3 * FMA, 32),
        (LONG_MFMA + 2 * EXP, 36),
        ("v_mfma_f32_32x32x2_f32 a[0:15], v2, v4, 0;", 64),
        ("v_mfma_i32_32x32x16_i8 a[0:15], v[2:3], v[4:5], 0;", 32),
        ("s_nop 3;", 16),
        ("s_branch 1; s_nop 15;", 20),
    ],
)
def test_what_fits_behind_an_mfma_and_what_holds_a_wave(stream, cycles):
    assert period(stream) == pytest.approx(cycles, abs=0.1)


@pytest.mark.parametrize(
    ("stream", "cycles"),
    [
        (WIDE_MFMA + 6 * FMA, 32),
        (WIDE_MFMA + 7 * FMA, 36),
        (WIDE_MFMA + 3 * EXP, 32),
        (WIDE_MFMA + 4 * EXP, 40),
        (WIDE_MFMA + PACKED, 44),
        (LONG_MFMA + 7 * FMA, 32),
        ("v_mfma_i32_16x16x64_i8 a[0:3], v[8:11], v[12:15], 0;", 16),
        ("v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[8:15], v[16:23], 0;", 64),
        ("v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[8:11], v[16:19], 0 cbsz:4 blgp:4;", 32),
    ],
)
def test_what_fits_behind_gfx950s_mfmas(stream, cycles):
    assert period(stream, arch="gfx950") == pytest.approx(cycles, abs=0.1)


@pytest.mark.parametrize(
    ("read", "stride", "cycles"),
    [
        ("ds_read_b128 v[4:7], v1", 16, 16),
        ("ds_read_b128 v[4:7], v1", 32, 32),
        ("ds_read_b64 v[4:5], v1", 8, 8),
        ("ds_read_b64_tr_b16 v[4:5], v1", 8, 8),
    ],
)
def test_the_published_intervals_of_gfx950s_lds_reads_on_four_simds(read, stride, cycles):
    setup = f"v_mul_u32_u24 v1, {stride}, v0;"
    assert period(f"{read};", setup, arch="gfx950") == pytest.approx(cycles, rel=0.02)


def test_a_second_workgroup_fills_the_first_ones_gaps():
    body = (LONG_MFMA + "s_nop 13;") * 200
    alone, shared = (timing_of(body, resident=n) for n in (1, 2))
    assert (alone.resident, shared.resident) == (1, 2)
    assert alone.mfma_busy == pytest.approx(32 / 60, rel=0.05)
    assert shared.mfma_busy > 0.9


def test_registers_limit_the_resident_workgroups():
    assert timing_of(FMA, resident=16).resident == 512 // 96


@pytest.mark.parametrize(
    ("access", "stride", "cycles"),
    [
        ("ds_read_b32 v2, v1", 4, 2),
        ("ds_read_b32 v2, v1", 0, 2),
        ("ds_read_b32 v2, v1", 8, 4),
        ("ds_read_b32 v2, v1", 128, 64),
        ("ds_read_u16 v2, v1", 2, 2),
        ("ds_read2_b32 v[2:3], v1 offset1:64", 4, 4),
        ("ds_read_b64 v[2:3], v1", 8, 4),
        ("ds_read_b128 v[4:7], v1", 16, 8),
        ("ds_read_b128 v[4:7], v1", 64, 32),
        ("ds_write_b128 v1, v[4:7]", 16, 8),
        ("ds_add_u32 v1, v2", 0, 64),
        ("ds_bpermute_b32 v2, v1, v0", 128, 2),
        ("s_mov_b64 exec, 15; ds_read_b32 v2, v1", 128, 5),
    ],
)
def test_lds_bank_cycles(access, stride, cycles):
    timing = timing_of(f"v_mul_u32_u24 v1, {stride}, v0; {access}", waves=1)
    assert timing.lds_busy * timing.cycles == pytest.approx(cycles)


def test_a_16_byte_read_pairs_lanes_0_to_3_with_20_to_23():
    """Lanes 16 to 31 swap their fours, which makes no difference to a write."""
    addresses = """v_lshrrev_b32 v1, 2, v0; v_and_b32 v1, 4, v1; v_xor_b32 v1, v1, v0
        v_lshlrev_b32 v1, 4, v1;"""
    for access, cycles in (("ds_read_b128 v[4:7], v1", 16), ("ds_write_b128 v1, v[4:7]", 8)):
        timing = timing_of(addresses + access, waves=1)
        assert timing.lds_busy * timing.cycles == pytest.approx(cycles)


@pytest.mark.parametrize(
    ("load", "counter", "cause", "latency"),
    [
        ("ds_read_b32 v2, v1", "lgkmcnt", "lds", 50),
        ("global_load_dword v2, v1, s[4:5]", "vmcnt", "memory", 120),
        ("scratch_load_dword v2, off, off", "vmcnt", "memory", 120),
    ],
)
def test_a_wait_takes_the_latency_and_the_blame(load, counter, cause, latency):
    setup, stream = POINTER + "v_lshlrev_b32 v1, 2, v0;", f"{load}; s_waitcnt {counter}(0);"
    tensor = torch.zeros(256)
    assert latency <= period(stream, setup, tensor, waves=1) <= latency + 10
    timing = timing_of(setup + stream * 140, tensor)
    assert timing.stalls[cause] > 0.75 * timing.cycles
    assert period(f"{load};", setup, tensor, waves=1) < 10


def test_new_lines_take_longer_than_those_in_the_l1():
    setup = POINTER + "v_lshlrev_b32 v1, 2, v0;"
    stream = "global_load_dword v2, v1, s[4:5]; v_add_u32 v1, 8192, v1; s_waitcnt vmcnt(0);"
    assert 215 < period(stream, setup, torch.zeros(140 * 2048), waves=1) < 280


def test_a_barrier_waits_for_the_slowest_wave():
    body = "v_readfirstlane_b32 s3, v0; s_cmp_eq_u32 s3, 0; s_cbranch_scc0 100;"
    timing = timing_of(body + "s_nop 15;" * 100 + "s_barrier")
    assert timing.cycles == pytest.approx(100 * 64 + 500, rel=0.02)
    assert timing.stalls["barrier"] == pytest.approx(0.75 * 100 * 64, rel=0.02)


def test_a_launch_reports_its_longest_workgroup_and_the_sum_of_all():
    """Workgroup n makes n + 1 rounds."""
    loop = f"again:; {LONG_MFMA * 50} s_sub_u32 s2, s2, 1; s_cbranch_scc0 again"
    timing, shortest = timing_of(loop, groups=24), timing_of(loop)
    assert timing.cycles * timing.mfma_busy == pytest.approx(24 * 50 * 32)
    assert timing.cycles * timing.mfma_busy + sum(timing.stalls.values()) == pytest.approx(
        timing.cycles
    )
    assert timing.total_cycles == pytest.approx(12 * (shortest.cycles + timing.cycles), rel=0.01)

    first_only = Controls(workgroups=lambda *_: [0], timed=lambda _: True)
    assert timing_of(loop, groups=24, controls=first_only).total_cycles == 24 * shortest.cycles


def test_a_launch_that_only_streams_is_bound_by_the_fabric():
    load = "global_load_dwordx4 v[4:7], v1, s[4:5]; v_add_u32 v1, 4096, v1;"
    tensor = torch.zeros(100 * 1024)
    timing = timing_of(POINTER + "v_lshlrev_b32 v1, 4, v0;" + load * 100, tensor, resident=4)
    assert timing.total_cycles == pytest.approx(tensor.nbytes / (11.9e12 / 304 / 2.1e9), rel=0.01)
    assert timing.total_cycles > 2 * timing.cycles


def test_the_result_does_not_depend_on_where_the_host_put_a_tensor():
    body = POINTER + "v_lshlrev_b32 v1, 4, v0; global_load_dwordx4 v[4:7], v1, s[4:5]"
    memory = bytearray(8192)
    tensors = [torch.frombuffer(memory, dtype=torch.uint8, offset=n) for n in (0, 16, 64)]
    tensors.append(tensors[0][192:])  # as a workspace is aligned within its allocation
    first, *others = (timing_of(body + "; s_waitcnt vmcnt(0)", tensor) for tensor in tensors)
    assert others == [first] * 3


@pytest.mark.parametrize("instruction", ["s_sleep 2", "buffer_wbl2 sc1", "s_icache_inv"])
def test_an_instruction_without_a_known_cost_is_an_error(instruction):
    with pytest.raises(NotImplementedError, match=f"timing model has no cost for `{instruction}`"):
        timing_of(instruction)
    assert timing_of(instruction, controls=Controls()) is None


def test_timing_must_be_a_flag():
    with pytest.raises(TypeError, match="timing='yes' must be True or False"):
        emulate(timing="yes")


def test_the_emulator_imports_without_the_replay_extension():
    code = "import sys, sparge_rocm.emulator; sys.exit(any('._replay' in x for x in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.default_cases("ck")
@pytest.mark.parametrize("backend", ["ck", "triton"])
def test_every_launch_of_a_default_call_is_timed_and_its_result_is_the_same(backend):
    inputs, results = random_qkv(512, dim=128), []
    for timing in (False, True):
        with emulate("gfx942", timing=timing) as gpu:
            results.append(sparge_rocm.attn(*inputs, topk=0.5, backend=backend))
        assert {launch.timing is not None for launch in gpu.launches} == {timing}
    assert torch.equal(*results)
    for launch in gpu.launches:
        timing = launch.timing
        assert (timing.mfma_busy > 0) == any("mfma" in name for name in launch.instructions)
        assert sum(timing.stalls.values()) == pytest.approx((1 - timing.mfma_busy) * timing.cycles)
        assert timing.cycles <= timing.total_cycles < math.inf
    priced = prediction_cycles(sparge_rocm.SpargeConfig(topk=0.5), 512, backend=backend)
    assert priced == [(each.kernel, each.timing.total_cycles) for each in gpu.launches[:-1]]


@pytest.mark.parametrize(
    ("shift", "requests"), [(2, 4), (3, 8), (6, 64)], ids=["adjacent", "every other", "scattered"]
)
def test_atomics_are_limited_by_their_requests(shift, requests):
    setup = f"{POINTER} v_lshlrev_b32 v1, {shift}, v0;"
    atomic, tensor = "global_atomic_add_f32 v1, v2, s[4:5];", torch.zeros(4096)
    assert period(atomic, setup, tensor) == pytest.approx(4 * requests * ATOMIC_REQUEST_CYCLES)


def test_atomics_below_the_limit_hide_behind_products():
    setup = f"{POINTER} v_lshlrev_b32 v1, 2, v0;"
    stream = "global_atomic_add_f32 v1, v2, s[4:5];" + 30 * MFMA
    assert period(stream, setup, torch.zeros(256)) == pytest.approx(30 * 16, rel=0.01)


def products(result):
    """In tiles of 128 x 128 cells at d = 128."""
    return result.timing.mfma_busy * result.timing.cycles / 4096


def test_a_row_has_the_tiles_that_were_asked_for():
    filling, skipping = AttentionSpec(masked=True, fill=True), AttentionSpec(pv_skip="warp")
    plain, masked = row_of(filling, tiles=6), row_of(filling, tiles=6, masked=0.5)
    assert [products(plain), products(masked)] == pytest.approx([6, 6])
    assert masked.launch.instructions.total() > plain.launch.instructions.total()
    assert products(row_of(filling, tiles=6, kept=0.1)) == pytest.approx(6 + 2)  # 240 groups
    assert products(row_of(skipping, tiles=6)) == pytest.approx(6)
    assert products(row_of(skipping, tiles=6, skipped=1 / 3)) == pytest.approx(6 - 2 / 2)


FILLING = "attention_vsa_fp16_d128_m128_masked_fill"


def report(capsys, *arguments):
    assert main(["codegen", "report", FILLING, "mfma16=false", "--tiles", "6", *arguments]) == 0
    return capsys.readouterr().out.split("\n\n")


def test_report_sets_cycles_beside_amds_assembly_and_stock_ck(capsys):
    counts, _, modelled, _ = report(capsys)
    assert [line.split()[6] for line in counts.splitlines()[1:]] == ["512"] * 2  # MFMAs
    rows = {name: cells for name, *cells in map(str.split, modelled.splitlines()[1:])}
    assert list(rows) == ["amd_assembly_bf16_d128", "stock_ck_dense_m128_mfma32", FILLING]
    for _, cycles, busy, *stalls, _, findings in rows.values():
        assert float(cycles) * float(busy) / 100 == pytest.approx(4096, rel=0.002)
        assert sum(map(float, [busy, *stalls])) == pytest.approx(100, abs=0.4)
        assert findings == "0"


@pytest.mark.full
def test_report_takes_gfx950(capsys):
    instance = ["attention_vsa_bf16_d128_m128_masked_fill", "mfma16=false"]
    assert main(["codegen", "report", *instance, "--cycles", "--tiles=6", "--arch=gfx950"]) == 0
    _, _, cycles, *_, findings = capsys.readouterr().out.splitlines()[1].split()
    spec, by_chip = AttentionSpec("vsa", "bf16", 128, 128, True, fill=True), {}
    for arch in ("gfx942", "gfx950"):
        with emulate(arch):
            by_chip[arch] = f"{_row_timing.time_instance(spec, Row(6)).tile_cycles:.0f}"
    assert by_chip["gfx942"] != cycles == by_chip["gfx950"]
    assert findings == "0"


def test_reports_listing_accounts_for_every_idle_cycle(capsys):
    listing, summary, *_ = report(capsys, "--loop")
    _, titles, *lines = listing.splitlines()
    end = titles.index("idle %") + len("idle %")
    idle = sum(float(line[end - 6 : end].strip() or 0) for line in lines)
    assert idle == pytest.approx(100 - float(summary.splitlines()[1].split()[3]), abs=1)
    assert sum("v_mfma" in line for line in lines) >= 128


def test_report_sets_a_call_beside_triton_and_amds_assembly(capsys):
    assert main(["codegen", "report", "--call", "mla_16"]) == 0
    _, _, *lines = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert [line.split()[0] for line in lines if line[0] != " "] == ["ck", "triton", "assembly"]
    _, _, cycles, busy, *_ = lines[-1].split()
    products = 16 * 128 * (576 + 512) // 1024  # a unit multiplies 1024 pairs a cycle
    assert float(cycles) * float(busy) / 100 == pytest.approx(products, rel=0.003)


@pytest.mark.full
def test_report_models_any_other_instance_in_its_trial(capsys):
    assert main(["codegen", "report", "keybits", "--cycles"]) == 0
    total, launch = (line.split() for line in capsys.readouterr().out.splitlines()[2:4])
    assert total == ["keybits", launch[2], "0"]
    assert sum(map(float, launch[3:-1])) == pytest.approx(100, abs=0.4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FILLING, "--kept", "0"], "kept=0.0 must be a share"),
        ([FILLING, "--skipped", "nan"], "skipped=nan must be a share"),
        ([FILLING, "--cycles", "--no-counts"], "--no-counts"),
        (["keybits", "--backend", "triton"], "no attention instance"),
        (["keybits", "--cycles", "--tiles", "3"], "no attention instance"),
        (["keybits", "--call", "mla_8"], "--call fixes the instances"),
    ],
)
def test_report_refuses_a_row_that_it_cannot_run(arguments, message, capsys):
    assert main(["codegen", "report", *arguments]) == 1
    assert message in capsys.readouterr().err
