"""The kernel's entry: it lays out shared memory and starts the roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sparge_rocm.backends.triton._hopper import _feed, _rings
from sparge_rocm.backends.triton._hopper._consume import Mode, Problem, consume, look_up, mask
from sparge_rocm.backends.triton._plan import GEOMETRY, LIST_STRIDES


@gluon.jit
def _make_stream(descriptor: tma.tensor_descriptor) -> _rings.Ring:
    """64 KiB of K or V tiles."""
    SLOTS: gl.constexpr = 2 if descriptor.block_type.nbytes > 2**14 else 4
    return _rings.make_ring(_rings.allocate_tiles(descriptor, SLOTS), SLOTS, 2)


@gluon.jit(do_not_specialize=(*GEOMETRY, *LIST_STRIDES, "rows"))
def attend_rows(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    k_scales: gl.tensor,
    pooled_k: tma.tensor_descriptor,
    pooled_v: tma.tensor_descriptor,
    pooled_k_scales: gl.tensor,
    out: tma.tensor_descriptor,
    next_row: gl.tensor,
    lse: gl.tensor,
    key_mask: gl.tensor,
    tiles: gl.tensor,
    counts: gl.tensor,
    cuts: gl.tensor,
    limits: gl.tensor,
    bits: gl.tensor,
    list_batch: gl.tensor,
    list_head: gl.tensor,
    width: gl.tensor,
    filled: gl.tensor,
    pooled_biases: gl.tensor,
    q_scales: gl.tensor,
    v_scales: gl.tensor,
    q_biases: gl.tensor,
    pv_thresholds: gl.tensor,
    softcap: gl.tensor,
    scale: gl.tensor,
    rows: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    mask_stride: gl.tensor,
    VOTERS: gl.constexpr,
    BOOST: gl.constexpr,
) -> None:
    """VOTERS is the number of warpgroups that share a PV-skip vote, or 0 for no skipping."""
    jobs, keys, values = _feed.make_jobs(q), _make_stream(k), _make_stream(v)
    staging = _rings.allocate_tiles(out, 2)
    fence_async_shared()
    p = Problem(
        values,
        lse,
        tiles,
        cuts,
        limits,
        bits,
        width,
        key_mask,
        filled,
        pooled_biases,
        q_scales,
        k_scales,
        pooled_k_scales,
        v_scales,
        q_biases,
        pv_thresholds,
        softcap,
        scale,
        seq_q,
        seq_k,
        low,
        high,
        heads,
        group,
        mask_stride,
    )
    gl.warp_specialize(
        [
            (consume, (p, jobs, keys, values, out, staging, Mode(0, VOTERS, BOOST, look_up, mask))),
            (consume, (p, jobs, keys, values, out, staging, Mode(1, VOTERS, BOOST, look_up, mask))),
            (_feed.load, (jobs, keys, values, k, v, pooled_k, pooled_v, tiles, width, group)),
            (
                _feed.schedule,
                (jobs, q, counts, next_row, rows, seq_q, heads, list_batch, list_head),
            ),
        ],
        [4, 1, 1],
        [240, 24, 24] if v_scales is not None else [232, 40, 40],
    )
