"""Races on global memory: planted in snippets, and in real kernels."""

import itertools

import numpy as np
import pytest
import torch
from snippets import descriptor, run

from sparge_rocm import attn, index_attn
from sparge_rocm.backends.triton.launch import Recorder
from sparge_rocm.emulator import _device, emulate
from sparge_rocm.emulator._device import Controls, emulate_with

READ = "global_load_dword v3, v1, s[4:5]"
WRITE = "global_store_dword v1, v2, s[4:5]"
ATOMIC = "global_atomic_add v1, v2, s[4:5]"
THREAD = np.arange(128)
LANE, HALF = THREAD % 64, THREAD // 64
PAIRS = {"workgroups": {"groups": 2}, "waves": {"waves": 2}}


def findings(first, second, between="", pair="workgroups", size=512, **registers):
    """One of two workgroups or waves runs `first`, and the other `second`, on the same words."""
    registers = {"v1": 4 * LANE, "v2": 1 + HALF, "v9": HALF, **registers}
    code = f"""{descriptor(size)} v_readfirstlane_b32 s8, v9
        s_cmp_eq_u32 s8, 0; s_cbranch_scc0 1f; {first}; 1: {between}
        s_cmp_eq_u32 s8, 1; s_cbranch_scc0 2f; {second}; 2:"""
    tensor = torch.zeros(128, dtype=torch.int32)
    return run(code, writes=tensor, **PAIRS[pair], **registers).findings


def races(*arguments, **options):
    kinds = {finding.kind for finding in findings(*arguments, **options)}
    assert kinds <= {"global race"}
    return bool(kinds)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product((READ, WRITE, ATOMIC), repeat=2))
)
def test_only_two_reads_or_two_atomics_commute(first, second, pair):
    assert races(first, second, pair=pair) == (first != second or first == WRITE)
    assert not races(first, second, pair=pair, v1=4 * THREAD)


@pytest.mark.parametrize("pair", PAIRS)
def test_writes_race_only_where_their_values_differ(pair):
    assert not races(WRITE, WRITE, pair=pair, v2=LANE)
    assert races(WRITE, WRITE, pair=pair, v2=LANE + (THREAD == 77) * (1 << 24))


def test_a_barrier_orders_waves_but_not_workgroups():
    """It needs no wait, and the compiler's `__syncthreads()` has none."""
    assert not races(WRITE, READ, "s_barrier", pair="waves")
    assert races(WRITE, READ, "s_waitcnt vmcnt(0)", pair="waves")
    assert races(WRITE, READ, "s_waitcnt vmcnt(0); s_barrier")


def test_a_wave_does_not_race_with_itself():
    assert not races(f"{WRITE}; {ATOMIC}; {READ}", "s_nop 0")


def test_a_race_spans_the_batches_of_a_launch(monkeypatch):
    monkeypatch.setattr(_device, "_BATCH_REGISTERS", 1)
    assert races(READ, WRITE)


@pytest.mark.parametrize(
    ("other", "shares_a_byte"),
    [
        ("global_store_byte v1, v2, s[4:5] offset:1", True),
        ("global_store_byte v1, v2, s[4:5] offset:2", False),
        ("global_load_ushort v3, v1, s[4:5] offset:2", False),
        ("global_load_ushort v3, v1, s[4:5] offset:3", True),
        ("buffer_load_dwordx2 v[4:5], v1, s[4:7], 0 offen", True),
        ("s_mov_b32 m0, 0; s_nop 0; buffer_load_dword v1, s[4:7], 0 offen lds", True),
        ("s_load_dword s9, s[4:5], 252", True),
        ("s_load_dword s9, s[4:5], 256", False),
        ("v_mov_b64 v[4:5], s[4:5]; flat_load_dword v3, v[4:5]", True),
    ],
)
def test_every_kind_of_access_is_compared_byte_by_byte(other, shares_a_byte):
    assert races("global_store_short v1, v2, s[4:5]", other) == shares_a_byte


def test_lanes_that_are_off_or_past_a_buffers_end_take_no_part():
    store, late = "buffer_store_dwordx2 v[2:3], v1, s[4:7], 0 offen", 4 * np.where(HALF, 1, 0)
    assert not races(store, READ, size=4, v1=late)
    assert races(store, READ, size=8, v1=late)
    offsets = np.where(LANE == 0, 0, 4 * THREAD)
    assert not races(f"s_mov_b64 exec, -2; {WRITE}", READ, v1=offsets)
    assert races(f"s_mov_b64 exec, 1; {WRITE}", READ, v1=offsets)


def test_a_finding_names_both_sides_and_the_place():
    by_text = {each.instruction: each.detail for each in findings(ATOMIC, READ, v1=4 * LANE + 8)}
    assert list(by_text) == [ATOMIC, READ]
    assert by_text[READ].startswith("workgroup 1's read of 0x")
    assert "offset 8 from a writable torch.int32 tensor of shape (128,)" in by_text[READ]
    assert f"is not ordered with workgroup 0's atomic, `{ATOMIC}`" in by_text[READ]


def listed_keys(queries, keys):
    """Every query lists the same keys."""
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, 2, 64), (4 * keys, 1, 64), (4 * keys, 1, 64)
    operands = [torch.randn(shape, generator=generator).half() for shape in shapes]
    return *operands, torch.arange(0, 4 * keys, 4).expand(queries, 1, keys).contiguous()


@pytest.mark.parametrize(
    "attend",
    [
        lambda *operands: index_attn(*operands, backend="triton"),
        lambda *x: attn(*(each.transpose(0, 1)[None] for each in x[:3]), topk=1.0, backend="ck"),
    ],
    ids=["dK and dV of a gather", "dQ over blocks"],
)
def test_gradients_that_are_stored_in_place_of_added_race(attend):
    def kinds(edit):
        q, k, v, indices = listed_keys(2, 128)
        with emulate_with(Controls(edit=edit)) as gpu:
            attend(q.requires_grad_(), k.requires_grad_(), v, indices).sum().backward()
        return {finding.kind for finding in gpu.findings}

    assert kinds(None) == set()
    assert kinds(lambda old: old.text.replace("atomic_add_f32", "store_dword")) == {"global race"}


@pytest.mark.parametrize("overlap", [0, 16])
def test_the_partial_results_of_a_split_list_race_if_they_overlap(overlap, monkeypatch):
    def closer_splits(recorder, x, dim, unused=0, stride=Recorder.stride):
        if dim == 0 and x is recorder.buffers["partial_out"]:
            return x.stride(0) - overlap
        return stride(recorder, x, dim, unused)

    monkeypatch.setattr(Recorder, "stride", closer_splits)
    with emulate() as gpu:
        index_attn(*listed_keys(1, 512), backend="triton")
    assert [launch.grid[0] for launch in gpu.launches] == [2, 1]
    found = {(finding.kind, finding.kernel) for finding in gpu.findings}
    assert found == ({("global race", "gather_fwd")} if overlap else set())
