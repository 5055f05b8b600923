"""Each fault is found, and the least that repairs it is enough."""

import numpy as np
import pytest
import torch
from snippets import descriptor, run, with_gap

from sparge_rocm.emulator import EmulationError
from sparge_rocm.emulator._device import Controls

LOAD = "global_load_dword {}, v1, s[4:5]"
TO_LDS = descriptor(256) + "s_mov_b32 m0, 0; s_nop 0; buffer_load_dword v1, s[4:7], 0 offen lds"
MFMA = "v_mfma_f32_32x32x8_f16 v[8:23], v[2:3], v[4:5], v[24:39]"
SMALL_MFMA = "v_mfma_i32_16x16x32_i8 v[8:11], v[2:3], v[4:5], 0"
WAIT = "s_waitcnt lgkmcnt(0)"
THREAD = np.arange(128)


def kinds(code, **arguments):
    return run(code, writes=torch.zeros(64, dtype=torch.int32), **arguments).kinds


@pytest.mark.parametrize(
    ("code", "enough", "too_little"),
    [
        (f"{LOAD.format('v2')}; @; v_mov_b32 v3, v2", "vmcnt(0)", "lgkmcnt(0)"),
        (f"{LOAD.format('v2')}; @; v_mov_b32 v2, 0", "vmcnt(0)", "vmcnt(1)"),
        (f"{LOAD.format('v2')}; {LOAD.format('v3')}; @; v_mov_b32 v4, v2", "vmcnt(1)", "vmcnt(2)"),
        (f"{LOAD.format('v2')}; @; ds_read_b32 v2, v1", "vmcnt(0)", "lgkmcnt(0)"),
        ("ds_read_b32 v2, v1; ds_write_b32 v1, v3; @; v_mov_b32 v4, v2",
         "lgkmcnt(1)", "lgkmcnt(2)"),
        # Scalar loads return in any order.
        ("s_load_dword s8, s[4:5], 0; ds_read_b32 v2, v1; @; v_mov_b32 v3, s8",
         "lgkmcnt(0)", "lgkmcnt(1)"),
        ("ds_read_b32 v2, v1; s_load_dword s8, s[4:5], 0; @; v_mov_b32 v3, v2",
         "lgkmcnt(0)", "lgkmcnt(1)"),
        (f"{TO_LDS}; s_barrier; @; ds_read_b32 v2, v1", "vmcnt(0)", "lgkmcnt(0)"),
    ],
)  # fmt: skip
def test_a_missing_wait_is_found(code, enough, too_little):
    assert kinds(code.replace("@", f"s_waitcnt {enough}")) == []
    assert kinds(code.replace("@", f"s_waitcnt {too_little}")) == ["missing wait"]


def test_loads_on_one_counter_may_share_a_destination():
    assert kinds(f"{LOAD.format('v2')}; {LOAD.format('v2')}") == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ds_write_b32 v2, v0", "ds_read_b32 v4, v3"),
        ("ds_read_b32 v4, v3", "ds_write_b32 v2, v0"),
        ("ds_write_b32 v2, v0", "ds_write_b8 v3, v0"),
        ("ds_add_u32 v2, v0", "ds_read_b32 v4, v3"),
    ],
)
def test_waves_need_both_a_wait_and_a_barrier_between_their_accesses(first, second):
    def with_between(between):
        code = f"{first}; {between}; {second}"
        return set(kinds(code, waves=2, groups=2, v2=own, v3=own ^ 256))

    own = np.tile(4 * THREAD, 2)
    assert with_between(f"{WAIT}; s_barrier") == set()
    for too_little in (WAIT, "s_barrier", f"s_barrier; {WAIT}", "s_barrier; s_barrier"):
        assert with_between(too_little) == {"LDS race"}


def test_one_waves_wait_does_not_cover_anothers_direct_load():
    code = f"""v_readfirstlane_b32 s8, v0; s_cmp_eq_u32 s8, 0; s_cbranch_scc1 reader
        {TO_LDS}; @; s_barrier; s_branch done
        reader: s_waitcnt vmcnt(0); s_barrier; ds_read_b32 v2, v1
        done:"""
    assert kinds(code.replace("@", "s_waitcnt vmcnt(0)"), waves=2) == []
    assert kinds(code.replace("@", ""), waves=2) == ["LDS race"]


def test_waves_may_write_neighbouring_bytes_or_the_same_value():
    assert kinds("ds_write_b8 v2, v0", waves=2, v2=THREAD % 64 * 2 + THREAD // 64) == []
    assert kinds("ds_write_b32 v1, v2", waves=2, v2=7) == []
    assert kinds("ds_write_b32 v1, v2", waves=2, v2=THREAD // 64) == ["LDS race"]


@pytest.mark.parametrize(
    ("first", "second", "wait_states"),
    [
        (MFMA, "v_mov_b32 v1, v23", 11),
        (MFMA, "ds_write_b32 v1, v8", 11),
        (MFMA, "v_mov_b32 v8, 0", 11),
        (MFMA, "v_mov_b32 v39, 0", 7),
        (MFMA, "v_mfma_f32_32x32x8_f16 a[0:15], v[8:9], v[4:5], 0", 11),
        (MFMA, "v_mfma_f32_16x16x16_f16 v[24:27], v[2:3], v[4:5], v[8:11]", 9),
        (MFMA, "v_mfma_f32_32x32x8_bf16 v[8:23], v[2:3], v[4:5], v[8:23]", 9),
        (SMALL_MFMA, "v_mov_b32 v1, v8", 7),
        ("v_mfma_f32_32x32x2_f32 v[8:23], v2, v3, 0", "v_mov_b32 v1, v8", 18),
        ("v_mov_b32 v2, 0", MFMA, 2),
        ("v_mov_b32 v2, 0", "v_mov_b32_dpp v3, v2 row_shr:1", 2),
        ("v_mov_b32 v2, 0", "v_readfirstlane_b32 s8, v2", 1),
        ("v_exp_f32 v2, v3", "v_add_f32 v4, v2, v2", 1),
        ("v_mov_b32_sdwa v2, v3 dst_sel:WORD_1", "v_mov_b32 v4, v2", 1),
        ("v_dot4_i32_i8 v2, v3, v4, 0", "v_mov_b32 v5, v2", 3),
        ("v_readfirstlane_b32 s8, v1", "v_mov_b32 v2, s8", 2),
        ("v_readfirstlane_b32 s8, v1", "v_readlane_b32 s9, v2, s8", 4),
        (descriptor(4) + "v_readfirstlane_b32 s8, v1", "buffer_load_dword v2, off, s[4:7], s8", 5),
        ("v_cmp_eq_u32 vcc, 0, v1", "v_cndmask_b32 v2, v3, v4, vcc", 2),
        ("v_cmp_eq_u32 vcc, 0, v1", "v_div_fmas_f32 v2, v3, v4, v5", 4),
        ("v_cmpx_eq_u32 vcc, 0, v1", "v_mov_b32_dpp v3, v2 row_shr:1", 5),
        ("v_cmpx_eq_u32 vcc, 0, v1", MFMA, 4),
        (descriptor(4) + "s_mov_b32 m0, 0", "buffer_load_dword v1, s[4:7], 0 offen lds", 1),
        ("s_mov_b32 m0, 0", "global_load_lds_dword v1, s[4:5]", 1),
        ("global_store_dwordx4 v1, v[4:7], s[4:5]", "v_mov_b32 v7, 0", 2),
        (descriptor(16) + "buffer_store_dwordx4 v[4:7], off, s[4:7], s2", "v_mov_b32 v7, 0", 1),
    ],
)
def test_a_hazard_needs_exactly_its_wait_states(first, second, wait_states):
    assert kinds(with_gap(first, wait_states, second)) == []
    assert kinds(with_gap(first, wait_states - 1, second)) == ["hazard"]


def test_mfmas_may_accumulate_back_to_back():
    assert kinds("v_mfma_f32_32x32x8_f16 v[8:23], v[2:3], v[4:5], v[8:23];" * 2) == []


@pytest.mark.parametrize(("moved", "expected"), [("v[6:9]", []), ("v[12:15]", ["hazard"])])
def test_an_addend_waits_only_for_the_last_mfma_that_wrote_it(moved, expected):
    mfma = "v_mfma_f32_16x16x16_f16 {}, v[2:3], v[4:5], {};".format
    first, last = mfma("v[8:11]", 0), mfma("v[6:9]", "v[6:9]")
    assert kinds(first + mfma(moved, "v[8:11]") + last) == expected


def test_a_hazard_is_found_only_on_the_path_that_has_it():
    code = f"s_cmp_eq_u32 s2, 1; {MFMA}; s_cbranch_scc1 use; s_nop 15; use: v_mov_b32 v1, v8"
    assert kinds(code, groups=1) == []
    assert kinds(code, groups=2) == ["hazard"]


def test_a_finding_names_its_instruction_once():
    code = f"""s_mov_b32 s8, 3
        again: {LOAD.format("v2")}; v_mov_b32 v3, v2; s_sub_u32 s8, s8, 1; s_cbranch_scc0 again"""
    (finding,) = run(code, reads=torch.zeros(1), waves=2, groups=2).findings
    assert (finding.kernel, finding.instruction) == ("snippet", "v_mov_b32_e32 v3, v2")
    assert f"{finding.address:#x}" in str(finding)
    assert f"`{LOAD.format('v2')}` at {finding.address - 8:#x}" in finding.detail


def test_an_endless_loop_ends_in_an_error():
    with pytest.raises(EmulationError, match=r"loop for ever.* over 1000 instructions"):
        run("again: s_branch again", controls=Controls(instruction_limit=1000))


def test_a_barrier_that_some_waves_miss_is_an_error():
    code = """v_readfirstlane_b32 s8, v0; s_mul_i32 s8, s8, s2; s_cmp_eq_u32 s8, 64
        s_cbranch_scc1 done; s_barrier; done:"""
    with pytest.raises(EmulationError, match="barrier mismatch in snippet, workgroup 1"):
        run(code, waves=2, groups=2)


def test_a_trap_is_an_error():
    with pytest.raises(EmulationError, match="aborted"):
        run("s_trap 2")
