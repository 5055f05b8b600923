"""The loop-K backward kernel: a tile of rows keeps dQ on chip, and scatter-adds dK and dV.

Float additions depend on their order, so a deterministic call runs it twice. The first pass finds
the largest term that each key receives. The second adds the terms as integers, in units of 2^-30
of that one, rounded up to a power of two. An int64 holds 2^33 such terms.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends.triton import _gradient, _softmax
from sparge_rocm.backends.triton._common import token_pointer
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather import _walk
from sparge_rocm.backends.triton._gather._walk import GEOMETRY, Shape, Stream
from sparge_rocm.backends.triton._plan import Operand

_FLOATS, _PEAKS, _INTEGERS = map(tl.constexpr, range(3))
_NOTHING = tl.constexpr(float("-inf"))
_UNIT_BITS = tl.constexpr(29)  # a unit's exponent lies this far below the peak's
_NOT_FINITE = 255  # as an fp32 exponent


def run(
    call: StreamCall,
    device: Device,
    tile: Tile,
    saved: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
    gradients: Sequence[torch.Tensor],
    deterministic: bool,
) -> None:
    """`saved` is out, lse and their gradients. lse's has its strides. `gradients` are dense."""
    out, lse, d_out, d_lse = saved
    d_queries, d_keys = gradients[::3], [*gradients[1:3], *gradients[4:]]
    dtype = torch.int64 if deterministic else torch.float32
    sums = [torch.zeros_like(x, dtype=dtype) for x in d_keys]
    peaks = [torch.zeros_like(x[..., 0], dtype=torch.int32) for x in d_keys if deterministic]
    with device.memory((*d_queries, *sums, *peaks)):
        for mode in (_PEAKS, _INTEGERS) if deterministic else (_FLOATS,):
            _walk.launch(
                device,
                tile,
                differentiate_stream,
                _walk.count_programs(call, tile),
                *_walk.arguments(call, tile, lse.stride()),
                *(Operand.of(out), Operand.of(d_out), lse, d_lse),
                tuple(map(Operand.of, d_queries)),
                tuple(map(Operand.of, sums)),
                tuple(peaks or sums),  # unused without a first pass
                _walk.shape_of(call, device, tile, out, d_out),
                mode.value,
            )
    for i, target in enumerate(d_keys):
        if deterministic:
            torch.mul(sums[i], _units(peaks[i])[..., None], out=target)
        else:
            target.copy_(sums[i])


def _units(peaks: torch.Tensor) -> torch.Tensor:
    exponents = peaks >> 23
    units = ((exponents - _UNIT_BITS.value).clamp_(min=1) << 23).view(torch.float32)
    return units.masked_fill_(exponents == _NOT_FINITE, torch.nan)


@triton.jit(do_not_specialize=GEOMETRY)
def differentiate_stream(
    q: Operand,
    k: Operand,
    v: Operand,
    q_extra: Operand,
    k_extra: Operand,
    starts: tl.tensor,
    spans: tl.tensor,
    cuts: tl.tensor,
    records: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    queries: tl.tensor,
    tile_rows: tl.tensor,
    width: tl.tensor,
    diagonal: tl.tensor,
    starts_batch: tl.tensor,
    starts_group: tl.tensor,
    starts_head: tl.tensor,
    lse_batch: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    out: Operand,
    d_out: Operand,
    lse: tl.tensor,
    d_lse: tl.tensor,
    d_queries: tl.tuple,  # of q and q_extra
    sums: tl.tuple,  # of k, v and k_extra, as are `peaks`
    peaks: tl.tuple,
    S: Shape,
    MODE: tl.constexpr,
) -> None:
    p = Stream(
        *(starts, spans, cuts, records, seq_q, seq_k, kv_heads, group, groups, queries, tile_rows),
        *(width, diagonal, starts_batch, starts_group, starts_head),
    )
    job = _walk.job_at(tl.program_id(0), p, S.run)
    rows = _walk.rows_at(tl.arange(0, S.rows), job, p)
    batch, heads, positions = job.batch, rows.heads, rows.queries
    log2_scale = scale * _softmax.LOG2_E
    where = token_pointer(Operand(0, lse_batch, lse_head, lse_token), batch, heads, positions)
    shift = tl.load(lse + where, rows.real, _NOTHING)
    active = shift != _NOTHING  # an empty row passes nothing on, whatever arrives for it
    shift = tl.where(active, -_softmax.LOG2_E * shift, _NOTHING)[:, None]
    q_parts = _walk.load_scored(q, q_extra, batch, heads, positions, active, S)
    d_out_parts = _walk.load_parts(d_out, batch, heads, positions, active, S.v_parts)
    out_parts = _walk.load_parts(out, batch, heads, positions, active, S.v_parts)
    delta = -tl.load(d_lse + where, active, 0)
    for i in tl.static_range(len(out_parts)):
        delta += tl.sum(out_parts[i].to(tl.float32) * d_out_parts[i].to(tl.float32), 1)
    acc: tl.tuple = ()
    for i in tl.static_range(len(q_parts)):
        acc += (tl.zeros(q_parts[i].shape, tl.float32),)

    for slot in range(0, job.slots, S.keys):
        keys, live = _walk.keys_at(slot, tl.arange(0, S.keys), job, p, S.run)
        k_parts = _walk.load_scored(k, k_extra, batch, job.kv_head, keys, live, S)
        if S.v_is_k:
            v_parts = k_parts
        else:
            v_parts = _walk.load_parts(v, batch, job.kv_head, keys, live, S.v_parts)
        scores, d_weights = _walk.products(q_parts, k_parts), _walk.products(d_out_parts, v_parts)
        if softcap is not None:
            scores, slopes = _softmax.cap(scores, log2_scale, softcap)
        weights = _gradient.weights_of(scores, log2_scale, shift)
        d_scores = _gradient.score_gradients(weights, d_weights, delta[:, None])
        if softcap is not None:
            d_scores *= slopes
        cells = (weights, d_scores)
        weights, d_scores = _walk.hide(cells, 0.0, slot, live, positions, job, p, S.run)
        weights, d_scores = weights.to(q_parts[0].dtype), d_scores.to(q_parts[0].dtype)
        if MODE != _PEAKS:
            added: tl.tuple = ()
            for i in tl.static_range(len(acc)):
                added += (tl.dot(d_scores, k_parts[i], acc[i]),)
            acc = added
        to = (job, keys, live)
        _scatter(to, sums[1], peaks[1], weights, d_out_parts, 1.0, 0, S.v_parts, MODE)
        _scatter(to, sums[0], peaks[0], d_scores, q_parts, scale, 0, S.k_parts, MODE)
        if k_extra is not None:
            FIRST: tl.constexpr = len(S.k_parts)
            _scatter(to, sums[2], peaks[2], d_scores, q_parts, scale, FIRST, S.extra_parts, MODE)

    if MODE != _PEAKS:
        results: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            results += (acc[i] * scale,)
        _walk.store_parts(d_queries[0], batch, rows, results, 0, S.k_parts)
        if q_extra is not None:
            _walk.store_parts(d_queries[1], batch, rows, results, len(S.k_parts), S.extra_parts)


@triton.jit
def _scatter(
    to: tl.tuple,
    sums: Operand,
    peaks: tl.tensor,
    cells: tl.tensor,
    parts: tl.tuple,
    factor: tl.tensor,
    FIRST: tl.constexpr,
    PARTS: tl.tuple,
    MODE: tl.constexpr,
) -> None:
    """Add factor * cells.T @ parts[FIRST:] to the sums of the live keys."""
    job, keys, live = to
    CHANNELS: tl.constexpr = PARTS[len(PARTS) - 1].stop
    offsets = _walk.offsets_of(sums, job.batch, job.kv_head, keys, PARTS[0].step)
    if MODE == _INTEGERS:
        exponents = tl.load(peaks + offsets // CHANNELS, live, 0) >> 23
        inverse = ((254 - tl.maximum(exponents - _UNIT_BITS, 1)) << 23).to(tl.float32, bitcast=True)
    for i in tl.static_range(len(PARTS)):
        terms = tl.dot(cells.T, parts[FIRST + i]) * factor
        if MODE == _PEAKS:  # as integers, magnitudes keep their order and NaN is the largest
            peak = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
            tl.atomic_max(peaks + offsets // CHANNELS, peak, live, sem="relaxed")
        else:
            if MODE == _INTEGERS:
                terms = (terms * inverse[:, None]).to(tl.int32).to(tl.int64)
            pointers, inside = _walk.part_of(sums.data + offsets, live, PARTS[i])
            tl.atomic_add(pointers, terms, inside, sem="relaxed")
