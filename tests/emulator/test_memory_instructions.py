"""Accesses that miss their tensors."""

import numpy as np
import pytest
import torch
from snippets import run, run_clean

from sparge_rocm.emulator._cases._snippet import LANE, LDS_BYTES, SCRATCH_BYTES, descriptor, words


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
