"""Loads, stores and atomics."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from ._case import Array, Case
from ._snippet import LANE, WAIT, descriptor, leaves, stores, words

_NARROW_LOADS = {
    "ubyte": 0x81,
    "sbyte": 0xFFFFFF81,
    "sshort": 0xFFFF8281,
    "short_d16_hi": 0x82810000,
}
# The operation, the cell's type, each lane's data, and what a zeroed cell becomes.
_GLOBAL_ATOMICS: list[tuple[str, torch.dtype, ArrayLike, list[int]]] = [
    ("add_f32 v1, v2", torch.float32, LANE / 2, [1008]),
    ("smin v1, v2", torch.int32, LANE - 9, [-9]),
    ("umax v1, v2", torch.int32, LANE - 9, [-1]),
    ("add_x2 v1, v[2:3]", torch.int64, 2**31, [2**37]),
    ("cmpswap v1, v[2:3]", torch.int32, 7, [7]),
    ("pk_add_f16 v1, v2", torch.float16, 0x40003C00, [64, 128]),
    ("pk_add_bf16 v1, v2", torch.bfloat16, 0x40003F80, [64, 128]),
]
_LDS_ATOMICS: list[tuple[str, ArrayLike, int]] = [
    ("ds_add_u32 v1, v2", 3, 384),
    ("ds_max_rtn_i32 v5, v1, v2", np.arange(128) - 9, 118),
    ("ds_add_f32 v1, v2", 0.5, 0x42800000),
    ("ds_cmpst_b32 v1, v3, v2", 7, 7),
]


def cases(arch: str) -> Iterator[Case]:
    yield from _buffers()
    yield from _addressing()
    yield from _atomics()


def _buffers() -> Iterator[Case]:
    """Past the end, each dword loads as zero, and is not stored."""
    code = descriptor(24) + "buffer_load_dwordx4 v[4:7], v1, s[4:7], 0 offen"
    loaded = [[1, 2, 3, 4], [5, 6, 0, 0], *[[0] * 4] * 62]
    yield leaves(code, slice(4, 8), np.transpose(loaded), reads=words(6), v1=16 * LANE)

    code = descriptor(20) + "buffer_store_dwordx2 v[2:3], v1, s[4:7], 0 offen"
    yield stores(code, words(8), [-1, -2, -1, -2, -1, 6, 7, 8], v1=8 * LANE, v2=-1, v3=-2)

    # A structured buffer checks only the index.
    code = f"""{descriptor(3)} s_or_b32 s5, s5, {8 << 16}
        buffer_load_dword v2, v1, s[4:7], 4 idxen offset:8"""
    yield leaves(code, 2, [4, 6, 8] + [0] * 61, reads=words(8), v1=LANE)

    # A direct load fills LDS at m0 plus the offset.
    code = f"""{descriptor(128)} s_movk_i32 m0, 512; s_nop 0
        buffer_load_dword v1, s[4:7], 0 offen offset:8 lds
        s_waitcnt vmcnt(0); ds_read_b32 v2, v1 offset:520"""
    yield leaves(code, 2, [*range(3, 33)] + [0] * 34, reads=words(32), v1=4 * LANE)

    code = f"""{descriptor(8)} s_buffer_load_dwordx2 s[8:9], s[4:7], 4; s_waitcnt lgkmcnt(0)
        v_mov_b64 v[2:3], s[8:9]"""
    yield leaves(code, [2, 3], [[2], [0]], reads=words(2))


def _addressing() -> Iterator[Case]:
    tensor = torch.tensor([0x80, 0x81, 0x82], dtype=torch.uint8)
    for width, extended in _NARROW_LOADS.items():
        yield leaves(
            f"global_load_{width} v1, v2, s[4:5] offset:1", 1, extended, reads=tensor, v1=5
        )

    # Paired offsets count in elements.
    code = """ds_write2st64_b32 v1, v2, v3 offset0:1 offset1:3; ds_read_b32 v4, v1 offset:768
        ds_read2_b32 v[6:7], v1 offset0:64 offset1:192"""
    yield leaves(
        code, [4, 6, 7], [LANE + 100, LANE, LANE + 100], v1=4 * LANE, v2=LANE, v3=LANE + 100
    )

    # Flat addresses reach LDS, and each lane's own scratch.
    code = f"""
        s_mov_b64 s[8:9], src_shared_base; v_mov_b32 v3, s9; flat_store_dword v[2:3], v0
        s_mov_b64 s[8:9], src_private_base; v_mov_b32 v5, s9; flat_store_dword v[4:5], v0
        {WAIT} ds_read_b32 v6, v2; scratch_load_dword v7, off, off offset:8"""
    yield leaves(code, [6, 7], LANE, v2=4 * LANE, v4=8)

    # Inactive lanes may point anywhere.
    code = "s_mov_b64 exec, 1; global_load_dword v2, v1, s[4:5]; ds_write_b32 v1, v0"
    yield leaves(code, 2, [1] + [0] * 63, reads=words(1), v1=LANE << 20)


def _atomics() -> Iterator[Case]:
    def tickets(v: Array) -> Array:  # which thread gets which is not defined
        return np.sort(v[2].reshape(-1, 2).T)

    counters, offsets = torch.zeros(2, dtype=torch.int32), np.arange(384) % 2 * 4
    for code in (
        "global_atomic_add v2, v1, v2, s[4:5] sc0",
        descriptor(8) + "buffer_atomic_add v2, v1, s[4:7], 0 offen sc0",
    ):
        yield leaves(
            code, tickets, range(192), writes=counters, waves=2, groups=3, v1=offsets, v2=1
        )
        yield stores(code, counters, [192, 192], waves=2, groups=3, v1=offsets, v2=1)
    for atomic, dtype, data, totals in _GLOBAL_ATOMICS:
        cell = torch.zeros(len(totals), dtype=dtype)
        yield stores(f"global_atomic_{atomic}, s[4:5]", cell, totals, v2=data)
    meet = "s_waitcnt lgkmcnt(0); s_barrier"
    for atomic, data, total in _LDS_ATOMICS:
        code = f"ds_write_b32 v1, v3; {meet}; {atomic}; {meet}; ds_read_b32 v4, v1"
        yield leaves(code, 4, total, waves=2, v2=data)
