"""The kernel's entry: it lays out shared memory and starts the roles."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparge_rocm.backends.triton._gather import _copying
from sparge_rocm.backends.triton._gather._hopper_lists._accumulate import accumulate
from sparge_rocm.backends.triton._gather._hopper_lists._layout import (
    STRIP,
    TILE,
    Slots,
    Work,
    is_wide,
)
from sparge_rocm.backends.triton._gather._hopper_lists._load import load
from sparge_rocm.backends.triton._gather._hopper_lists._weigh import weigh
from sparge_rocm.backends.triton._gather._walk import GEOMETRY, Stream
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._plan import Operand


@gluon.jit
def _tiles(
    COUNT: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, TILE, COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _vectors(COUNT: gl.constexpr, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(do_not_specialize=(*GEOMETRY, "splits", "jobs"))
def attend_lists(
    q: Operand,
    k: Operand,
    v: Operand,
    q_extra: Operand,
    k_extra: Operand,
    starts: gl.tensor,
    spans: gl.tensor,
    cuts: gl.tensor,
    records: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    groups: gl.tensor,
    queries: gl.tensor,
    tile_rows: gl.tensor,
    width: gl.tensor,
    diagonal: gl.tensor,
    starts_batch: gl.tensor,
    starts_group: gl.tensor,
    starts_head: gl.tensor,
    lse_batch: gl.tensor,
    lse_head: gl.tensor,
    lse_token: gl.tensor,
    splits: gl.tensor,
    out: Operand,
    lse: gl.tensor,
    jobs: gl.tensor,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
    TAIL: gl.constexpr,
    V_IS_K: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """With TAIL, q and k have 64 channels more than DIM, which stand in for the extra ones."""
    p = Stream(
        *(starts, spans, cuts, records, seq_q, seq_k, kv_heads, group, groups, queries, tile_rows),
        *(width, diagonal, starts_batch, starts_group, starts_head),
    )
    DTYPE: gl.constexpr = q.data.dtype.element_ty
    keys = _tiles(SLOTS, DIM, DTYPE)
    values = keys if V_IS_K else _tiles(SLOTS, V_DIM, DTYPE)
    slots = Slots(
        keys,
        values,
        values._reinterpret(DTYPE, [SLOTS * V_DIM // STRIP, TILE, STRIP], values.layout),
        _tiles(SLOTS, TILE, DTYPE),
        _vectors(SLOTS, gl.float32 if cuts is None else gl.int32),
        _vectors(SLOTS, gl.float32),
    )
    BARRIERS: gl.constexpr = triton.next_power_of_2(SLOTS)
    WIDE: gl.constexpr = is_wide(V_DIM)
    loaded = _copying.make_ring(slots, BARRIERS, 2 if WIDE else 1)
    weighed = _rings.Ring(slots, _rings.barriers(BARRIERS, 1), loaded.released)
    sums = _rings.make_ring(_vectors(2, gl.float32), 1, 1)
    held, lses = _tiles(1, TILE, DTYPE).index(0), Operand(lse, lse_batch, lse_head, lse_token)
    EXTRA: gl.constexpr = TAIL or q_extra is not None
    work = Work(p, jobs, splits)
    gl.warp_specialize(
        [
            (weigh, (work, loaded, weighed, sums, held, scale, out, lses, EXTRA)),
            (accumulate, (work, weighed, sums, out)),
            (load, (work, loaded, q, k, v, q_extra, k_extra, TAIL, V_IS_K)),
        ],
        [4, 4],
        [224, 24] if WIDE else [200, 80],  # of 504 registers; `weigh` has the rest
    )
