"""The kernel's entry, and the small kernel that finishes dQ after it."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sparge_rocm.backends.triton._common import split_index, store_tokens
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._hopper._backward._consume import Problem, consume
from sparge_rocm.backends.triton._hopper._backward._load import Source, load, make_inbox
from sparge_rocm.backends.triton._hopper._feed import BLOCK, HALF
from sparge_rocm.backends.triton._plan import GEOMETRY, LIST_STRIDES, Operand


@gluon.jit(do_not_specialize=(*GEOMETRY, *LIST_STRIDES, "columns", "shares"))
def differentiate_columns(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    dq_sums: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    next_column: gl.tensor,
    shifts: gl.tensor,
    deltas: gl.tensor,
    key_mask: gl.tensor,
    entries: gl.tensor,
    ends: gl.tensor,
    cuts: gl.tensor,
    limits: gl.tensor,
    bits: gl.tensor,
    list_batch: gl.tensor,
    list_head: gl.tensor,
    width: gl.tensor,
    softcap: gl.tensor,
    scale: gl.tensor,
    columns: gl.tensor,
    shares: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    mask_stride: gl.tensor,
) -> None:
    source = Source(
        q,
        k,
        v,
        d_out,
        shifts,
        deltas,
        entries,
        ends,
        cuts,
        list_batch,
        list_head,
        width,
        seq_q,
        seq_k,
        heads,
        group,
        shares,
    )
    inbox, staging = make_inbox(source), _rings.allocate_tiles(dq_sums, 2)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    exchange = gl.allocate_shared_memory(q.dtype, [2, BLOCK, q.block_shape[2]], swizzled)
    fence_async_shared()
    p = Problem(
        dq_sums,
        dk,
        dv,
        key_mask,
        limits,
        bits,
        softcap,
        scale,
        seq_q,
        seq_k,
        low,
        high,
        mask_stride,
    )
    gl.warp_specialize(
        [
            (consume, (p, inbox, exchange, staging, gl.constexpr(0))),
            (consume, (p, inbox, exchange, staging, gl.constexpr(1))),
            (load, (inbox, source, next_column, columns)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit(do_not_specialize=("seq_q", "heads"))
def finish_dq(
    sums: tl.tensor,
    dq: Operand,
    scale: tl.tensor,
    seq_q: tl.tensor,
    heads: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Undo the order in which `_consume._add_dq` leaves 64 queries' sums."""
    batch, head, half = split_index(tl.program_id(0), heads, 2 * tl.cdiv(seq_q, BLOCK))
    x = tl.load(sums + tl.program_id(0).to(tl.int64) * (HALF * DIM) + tl.arange(0, HALF * DIM))
    x = (x * scale).to(dq.data.dtype.element_ty)
    x = x.reshape(DIM // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(HALF, DIM)
    store_tokens(dq, batch, head, half * HALF, seq_q, x, CHANNELS)
