import numpy as np
import pytest
import torch
from snippets import LANE, LDS_BYTES, SCRATCH_BYTES, descriptor, run, run_clean


def words(count=256):
    return torch.arange(1, count + 1, dtype=torch.int32)


def test_a_buffer_load_gives_zero_for_each_dword_past_the_end():
    code = descriptor(24) + "buffer_load_dwordx4 v[4:7], v1, s[4:7], 0 offen"
    v = run_clean(code, reads=words(6), v1=16 * LANE)
    assert v[4:8, :3].T.tolist() == [[1, 2, 3, 4], [5, 6, 0, 0], [0, 0, 0, 0]]


def test_a_buffer_store_drops_each_dword_past_the_end():
    tensor = words(8)
    code = descriptor(20) + "buffer_store_dwordx2 v[2:3], v1, s[4:7], 0 offen"
    run_clean(code, writes=tensor, v1=8 * LANE, v2=-1, v3=-2)
    assert tensor.tolist() == [-1, -2, -1, -2, -1, 6, 7, 8]


def test_a_structured_buffer_checks_only_the_index():
    code = f"""{descriptor(3)} s_or_b32 s5, s5, {8 << 16}
        buffer_load_dword v2, v1, s[4:7], 4 idxen offset:8"""
    assert run_clean(code, reads=words(8), v1=LANE)[2].tolist() == [4, 6, 8] + [0] * 61


def test_a_direct_load_fills_lds_at_m0_plus_the_offset():
    code = f"""{descriptor(128)} s_movk_i32 m0, 512; s_nop 0
        buffer_load_dword v1, s[4:7], 0 offen offset:8 lds
        s_waitcnt vmcnt(0); ds_read_b32 v2, v1 offset:520"""
    assert run_clean(code, reads=words(32), v1=4 * LANE)[2].tolist() == [*range(3, 33)] + [0] * 34


def test_a_scalar_buffer_load_is_range_checked():
    code = f"""{descriptor(8)} s_buffer_load_dwordx2 s[8:9], s[4:7], 4; s_waitcnt lgkmcnt(0)
        v_mov_b64 v[2:3], s[8:9]"""
    assert run_clean(code, reads=words(2))[2:4, 0].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("width", "expected"),
    [("ubyte", 0x81), ("sbyte", 0xFFFFFF81), ("sshort", 0xFFFF8281), ("short_d16_hi", 0x82810000)],
)
def test_narrow_loads_extend(width, expected):
    tensor = torch.tensor([0x80, 0x81, 0x82], dtype=torch.uint8)
    v = run_clean(f"global_load_{width} v1, v2, s[4:5] offset:1", reads=tensor, v1=5)
    assert set(v[1]) == {expected}


def test_paired_lds_offsets_count_in_elements():
    code = """ds_write2st64_b32 v1, v2, v3 offset0:1 offset1:3; ds_read_b32 v4, v1 offset:768
        ds_read2_b32 v[6:7], v1 offset0:64 offset1:192"""
    v = run_clean(code, v1=4 * LANE, v2=LANE, v3=LANE + 100)
    np.testing.assert_array_equal(v[[4, 6, 7]], [LANE + 100, LANE, LANE + 100])


def test_flat_addresses_reach_lds_and_each_lanes_own_scratch():
    code = """
        s_mov_b64 s[8:9], src_shared_base; v_mov_b32 v3, s9; flat_store_dword v[2:3], v0
        s_mov_b64 s[8:9], src_private_base; v_mov_b32 v5, s9; flat_store_dword v[4:5], v0
        s_waitcnt vmcnt(0) lgkmcnt(0)
        ds_read_b32 v6, v2; scratch_load_dword v7, off, off offset:8"""
    np.testing.assert_array_equal(run_clean(code, v2=4 * LANE, v4=8)[6:8], [LANE, LANE])


@pytest.mark.parametrize(
    "atomic",
    [
        "global_atomic_add v2, v1, v2, s[4:5] sc0",
        descriptor(8) + "buffer_atomic_add v2, v1, s[4:7], 0 offen sc0",
    ],
)
def test_an_atomic_add_gives_every_thread_its_own_ticket(atomic):
    counters = torch.zeros(2, dtype=torch.int32)
    v = run_clean(atomic, writes=counters, waves=2, groups=3, v1=np.arange(384) % 2 * 4, v2=1)
    assert counters.tolist() == [192, 192]
    assert sorted(v[2, ::2]) == sorted(v[2, 1::2]) == list(range(192))


@pytest.mark.parametrize(
    ("atomic", "dtype", "data", "expected"),
    [
        ("add_f32 v1, v2", torch.float32, LANE / 2, [1008]),
        ("smin v1, v2", torch.int32, LANE - 9, [-9]),
        ("umax v1, v2", torch.int32, LANE - 9, [-1]),
        ("add_x2 v1, v[2:3]", torch.int64, 2**31, [2**37]),
        ("cmpswap v1, v[2:3]", torch.int32, 7, [7]),
        ("pk_add_f16 v1, v2", torch.float16, 0x40003C00, [64, 128]),
        ("pk_add_bf16 v1, v2", torch.bfloat16, 0x40003F80, [64, 128]),
    ],
)
def test_global_atomics(atomic, dtype, data, expected):
    cell = torch.zeros(len(expected), dtype=dtype)
    run_clean(f"global_atomic_{atomic}, s[4:5]", writes=cell, v2=data)
    assert cell.tolist() == expected


@pytest.mark.parametrize(
    ("atomic", "data", "expected"),
    [
        ("ds_add_u32 v1, v2", 3, 384),
        ("ds_max_rtn_i32 v5, v1, v2", np.arange(128) - 9, 118),
        ("ds_add_f32 v1, v2", 0.5, 0x42800000),
        ("ds_cmpst_b32 v1, v3, v2", 7, 7),
    ],
)
def test_lds_atomics_do_not_race_with_each_other(atomic, data, expected):
    meet = "s_waitcnt lgkmcnt(0); s_barrier"
    code = f"ds_write_b32 v1, v3; {meet}; {atomic}; {meet}; ds_read_b32 v4, v1"
    assert set(run_clean(code, waves=2, v2=data)[4]) == {expected}


def test_a_store_past_a_tensor_is_found_and_does_not_happen():
    storage = words(128)
    result = run("global_store_dword v1, v2, s[4:5]", writes=storage[:63], v1=4 * LANE)
    assert result.kinds == ["out of bounds"]
    assert "writes 4 bytes" in str(result.findings[0])
    assert "offset 252" in str(result.findings[0])
    assert storage.tolist() == [0] * 63 + [*range(64, 129)]


@pytest.mark.parametrize("code", ["global_store_dword", "global_atomic_add"])
def test_a_write_to_a_read_only_tensor_is_found_and_does_not_happen(code):
    tensor = words()
    assert run(f"{code} v1, v2, s[4:5]", reads=tensor, v2=5).kinds == ["out of bounds"]
    assert torch.equal(tensor, words())


@pytest.mark.parametrize(
    "code",
    [
        "global_load_dword v1, v1, s[4:5] offset:-4",
        "global_load_dwordx2 v[2:3], v1, s[4:5] offset:1020",
        "global_load_dword v1, v[2:3], off",
        "s_load_dword s8, s[4:5], 1024",
        descriptor(2048) + "buffer_load_dword v1, off, s[4:7], 0 offset:1024",
        f"ds_read_b64 v[2:3], v1 offset:{LDS_BYTES - 4}",
        "v_mov_b32 v1, -4; ds_write_b32 v1, v2",
        f"scratch_store_dword off, v1, off offset:{SCRATCH_BYTES}",
    ],
)
def test_an_access_out_of_bounds_is_found(code):
    assert run(code, reads=words()).kinds == ["out of bounds"]


def test_inactive_lanes_may_point_anywhere():
    code = "s_mov_b64 exec, 1; global_load_dword v2, v1, s[4:5]; ds_write_b32 v1, v0"
    assert run_clean(code, reads=words(1), v1=LANE << 20)[2, :2].tolist() == [1, 0]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(8, 8)[:, :3],
        lambda x: x.view(2, 4, 8)[:, 1:3, 2:6].transpose(0, 1),
        lambda x: x.view(4, 16)[:, ::4],
        lambda x: x.view(4, 1, 16)[:, :, :5].expand(4, 3, 5),
    ],
)
def test_only_the_elements_of_a_strided_view_can_be_reached(view):
    storage, expected = words(64), words(64)
    tensor = view(storage)
    expected[tensor.flatten().long() - 1] = 0
    code = "v_lshl_add_u64 v[2:3], v[2:3], 0, s[4:5]; global_store_dword v[2:3], v1, off"
    offsets = 4 * (LANE - tensor.storage_offset())
    assert run(code, writes=tensor, v2=offsets, v3=offsets >> 32).kinds == ["out of bounds"]
    assert storage.tolist() == expected.tolist()


def test_strides_may_pass_32_bits(tmp_path):
    stride = 2**30 + 16
    sparse = torch.from_numpy(np.memmap(tmp_path / "sparse", np.int32, "w+", shape=stride + 1))
    tensor = sparse[::stride].copy_(words(2))
    code = "v_lshl_add_u64 v[2:3], v[2:3], 2, s[4:5]; global_load_dword v1, v[2:3], off"
    assert run_clean(code, reads=tensor, v2=LANE % 2 * stride)[1, :2].tolist() == [1, 2]
    assert run(code, reads=tensor, v2=16).kinds == ["out of bounds"]
