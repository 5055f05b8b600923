"""A consumer: one warpgroup, and 64 keys of each column."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import real_keys
from sparge_rocm.backends.triton.sm90 import ring_buffer, warpgroup
from sparge_rocm.backends.triton.sm90.block_bwd.producer import Inbox, read_column, read_step
from sparge_rocm.backends.triton.sm90.common import BLOCK, HALF, clear_padding
from sparge_rocm.backends.triton.sm90.warpgroup import accumulator, as_left


class Params(NamedTuple):
    """The kernel's arguments of the same names."""

    dq_sums: Any
    dk: Any
    dv: Any
    key_mask: Any
    boxes: Any
    bitmasks: Any
    softcap: Any
    scale: Any
    seq_q: Any
    seq_k: Any
    min_offset: Any
    max_offset: Any
    mask_stride: Any


@builtin
def _add_to_global(descriptor: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """The copy engine's atomic addition, which Gluon compiles but does not export."""
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD,
        descriptor.handle,
        _semantic._convert_to_ir_values(corner, require_i64=False),
        tile.handle,
    )


@gluon.jit
def _start_product(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor
) -> warpgroup_mma_accumulator:
    COLUMNS: gl.constexpr = right.shape[1]
    unused = gl.zeros([HALF, COLUMNS], gl.float32, accumulator(COLUMNS, right.dtype))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_sum(
    acc: gl.tensor, left: gl.tensor, right: gl.shared_memory_descriptor
) -> warpgroup_mma_accumulator:
    return warpgroup_mma(as_left(left, acc, right.dtype), right, acc, is_async=True)


@gluon.jit
def _apply_mask(
    p: Params, inbox: Inbox, slot: gl.tensor, weights: gl.tensor, SIDE: gl.constexpr
) -> gl.tensor:
    """Hiding weights, not scores, puts the branch between the exponentials and the next wait.

    The assembler would otherwise move that wait ahead of them.
    """
    layout: gl.constexpr = weights.type.layout
    column, step = read_column(inbox), read_step(inbox, slot)
    keys = column.block * BLOCK + SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(1, layout))
    real = real_keys(keys, p.seq_k, p.key_mask, column.batch, p.mask_stride)
    hidden, _ = softmax.apply_mask(
        weights,
        p.scale,
        keys,
        step.first,
        gl.arange(0, weights.shape[1], gl.SliceLayout(0, layout)),
        None,
        gl.where(real, p.seq_q, 0),  # padding meets no queries
        -p.max_offset,
        -p.min_offset,
        step.mask_id,
        p.boxes,
        p.bitmasks,
    )
    return gl.maximum(hidden, 0.0)


@gluon.jit
def _score_gradients(
    p: Params,
    inbox: Inbox,
    slot: gl.tensor,
    k: gl.shared_memory_descriptor,
    v: gl.shared_memory_descriptor,
    q: gl.shared_memory_descriptor,
    d_out: gl.shared_memory_descriptor,
    SIDE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """P and dS as [keys, queries], which is how they multiply from registers."""
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator(q.shape[0], q.dtype))
    CAPS: gl.constexpr = p.softcap is not None
    scores_token = _start_product(k, q.permute((1, 0)))
    if not CAPS:
        d_weights_token = _start_product(v, d_out.permute((1, 0)))
    masked, scale = read_step(inbox, slot).mask_id >= 0, p.scale * softmax.LOG2_E
    shift = inbox.terms.index(2 * slot).load(BY_QUERY)
    scores = warpgroup_mma_wait(0 if CAPS else 1, deps=[scores_token])
    if CAPS:
        scores, slope = softmax.cap(scores, scale, p.softcap)
    weights = softmax.exp_scores(scores, scale, shift[None, :])
    if masked:
        weights = _apply_mask(p, inbox, slot, weights, SIDE)
    factors = weights
    if CAPS:  # only once the slope is folded in, and P packed, are there registers for dP
        factors = gl.where(weights == 0, 0.0, weights * slope)
        weights = warpgroup.from_words(warpgroup.to_words(weights.to(q.dtype)), q.dtype)
        d_weights_token = _start_product(v, d_out.permute((1, 0)))
    delta = inbox.terms.index(2 * slot + 1).load(BY_QUERY)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights_token])
    d_scores = softmax.score_gradients(factors, d_weights, delta[None, :])
    if masked:  # dP may overflow in a hidden cell. An opaque zero keeps this a real branch.
        zero = warpgroup.opaque(0).to(gl.float32, bitcast=True)
        d_scores = gl.where(factors == zero, 0.0, d_scores)
    return weights.to(q.dtype), d_scores.to(q.dtype)


@gluon.jit
def _add_dq(
    p: Params,
    flat: gl.tensor,
    dq: gl.tensor,
    staging: gl.shared_memory_descriptor,
    SIDE: gl.constexpr,
) -> None:
    """The sums keep the order of the registers, so each thread stores 16 bytes at a time."""
    # The axes: warp, eight rows, row; eight columns, thread, column.
    ordered = dq.reshape(4, 2, 8, dq.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    ring_buffer.stage(staging, ordered.reshape(staging.shape[2], staging.shape[3]))
    _add_to_global(p.dq_sums, [flat, SIDE, 0, 0], staging)


@gluon.jit
def _step(
    p: Params,
    inbox: Inbox,
    exchange: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    n: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    SIDE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The warpgroups exchange dS, so that each makes half of dQ from all 128 keys."""
    n = warpgroup.opaque(n)
    slot, only = warpgroup.opaque(ring_buffer.slot_of(inbox.q, n)), warpgroup.opaque(0)
    k, v = (
        ring_buffer.as_matrix(inbox.k.data.index(only)),
        ring_buffer.as_matrix(inbox.v.data.index(only)),
    )
    ring_buffer.wait_for_item(inbox.q, n)
    q, d_out = (
        ring_buffer.as_matrix(inbox.q.data.index(slot)),
        ring_buffer.as_matrix(inbox.d_out.index(slot)),
    )
    own_k, own_v = k.slice(SIDE * HALF, HALF), v.slice(SIDE * HALF, HALF)
    weights, d_scores = _score_gradients(p, inbox, slot, own_k, own_v, q, d_out, SIDE)
    dv_token = _start_sum(dv, weights, d_out)

    # Neither side gets here before the other has finished step n - 2, so two buffers are enough.
    both = exchange.index(n & 1)
    both.slice(SIDE * HALF, HALF).store(d_scores)
    fence_async_shared()
    warpgroup.meet()
    if q.shape[0] == BLOCK:
        dq_token = _start_product(both.slice(SIDE * HALF, HALF, 1).permute((1, 0)), k)
    else:
        CHANNELS: gl.constexpr = k.shape[1] // 2
        dq_token = _start_product(both.permute((1, 0)), k.slice(SIDE * CHANNELS, CHANNELS, 1))
    dk_token = _start_sum(dk, d_scores, q)
    flat = read_step(inbox, slot).flat
    dv, dq = warpgroup_mma_wait(1, deps=[dv_token, dq_token])
    _add_dq(p, flat, dq, staging, SIDE)
    dk = warpgroup_mma_wait(0, deps=[dk_token])
    ring_buffer.release(inbox.q, n)
    return dk, dv


@gluon.jit
def consume(
    p: Params,
    inbox: Inbox,
    exchange: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    SIDE: gl.constexpr,
) -> None:
    DIM: gl.constexpr = p.dk.block_shape[3]
    ring_buffer.wait_for_item(inbox.v, gl.to_tensor(0))
    while read_column(inbox).number >= 0:
        column = read_column(inbox)
        dk = gl.zeros([HALF, DIM], gl.float32, accumulator(DIM, p.dk.dtype))
        dv = gl.zeros_like(dk)
        ring_buffer.wait_for_item(inbox.k, column.number)
        if p.key_mask is not None:  # V's padding reaches only cells that are then hidden
            n, first = warpgroup.opaque(column.number), column.block * BLOCK
            clear_padding(inbox.k, n, first, p.seq_k, p.key_mask, column.batch, p.mask_stride)
        for i in range(column.start, column.stop):
            dk, dv = _step(p, inbox, exchange, staging.index(SIDE), i, dk, dv, SIDE)
        column = read_column(inbox)
        ring_buffer.release(inbox.v, column.number)
        ring_buffer.release(inbox.k, column.number)
        corner = [column.batch, column.split, column.block * BLOCK + SIDE * HALF, 0]
        tile = staging.index(warpgroup.opaque(SIDE))
        tile = tile._reinterpret(p.dk.dtype, p.dk.block_shape, p.dk.layout)
        ring_buffer.stage(tile, dv)
        tma.async_copy_shared_to_global(p.dv, corner, tile)
        ring_buffer.stage(tile, dk * p.scale)
        tma.async_copy_shared_to_global(p.dk, corner, tile)
        ring_buffer.wait_for_item(inbox.v, column.number + 1)
    tma.store_wait(0)
