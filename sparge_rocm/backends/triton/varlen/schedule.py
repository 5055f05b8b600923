"""Check a ragged batch on the device, list its requests, and write the rows that none attends."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core.options import FILL_GROUP, UNBOUNDED
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.triton.block.plan import scored_rows
from sparge_rocm.backends.triton.request import FIELDS, FIRST_BLOCK, record_of
from sparge_rocm.backends.triton.varlen.recorder import VarlenRecorder

_UNBOUNDED = tl.constexpr(UNBOUNDED)
_SOUND, _BAD_REQUEST, _BAD_BATCH = (tl.constexpr(n) for n in range(3))
"""What `faults` holds: for each request, and after them the worst of all."""

_CHUNK, _PAGES = tl.constexpr(256), tl.constexpr(1024)  # at a time
_BLANK_TOKENS = tl.constexpr(16)
_TABLES = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "table_stride")


def buffers(problem: VarlenProblem) -> dict[str, Buffer]:
    return {
        "faults": Buffer((problem.batch + 1,), torch.int32),
        "long_requests": Buffer((problem.long_requests + 2, FIELDS.value), torch.int64),
        "short_requests": Buffer((problem.batch + 2, FIELDS.value), torch.int64),
        "k_head_scales": Buffer((problem.heads_k,), torch.float32),
        "v_head_scales": Buffer((problem.heads_k,), torch.float32),
    }


def run(recorder: VarlenRecorder, short_rows: int) -> None:
    """`short_rows` are those of a short request's tile."""
    given, options, faults = recorder.given, recorder.given.options, recorder.buffers["faults"]
    tables = (*given[3:7], recorder.stride(given.block_table, 0))
    sides = options.left, options.right
    recorder.launch(
        check_requests,
        given.batch,
        *(*tables, faults, given.tokens, given.max_seq_q, recorder.late("max_seq_k")),
        *(given.k.shape[0], recorder.page, options.left),
    )
    scales = [(x, recorder.stride(x, 0)) for x in (given.k_scale, given.v_scale)]
    recorder.launch(
        list_requests,
        1,
        *(
            *tables,
            given.batch,
            faults,
            recorder.buffers["long_requests"],
            *recorder.requests("short"),
        ),
        *(*scales[0], *scales[1], given.heads_k, given.heads_q // given.heads_k, *sides),
        *(given.long_requests, *(min(n, 2**62) for n in given.break_even)),
        *(options.block_m, options.block_n * FILL_GROUP, scored_rows(recorder.problem), short_rows),
    )
    recorder.launch(
        blank_rows,
        cdiv(given.tokens, _BLANK_TOKENS.value),
        *(given.cu_seqlens_q, faults, *recorder.results, given.batch, given.tokens),
        *(given.heads_q, recorder.channels_v),
    )


class _Lengths(NamedTuple):
    """As given, in 64 bits, so that no difference overflows."""

    q_start: Any
    seq_q: Any
    k_start: Any
    seq_k: Any
    room: Any  # the most keys that `cu_seqlens_k` allows


@triton.jit
def _span(
    cu_seqlens: tl.tensor, requests: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(cu_seqlens + requests, real, 0).to(tl.int64)
    return start, tl.load(cu_seqlens + requests + 1, real, 0) - start


@triton.jit
def _lengths(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    seqused_k: tl.tensor,
    requests: tl.tensor,
    real: tl.tensor,
) -> _Lengths:
    q_start, seq_q = _span(cu_seqlens_q, requests, real)
    if cu_seqlens_k is None:
        k_start, room = tl.zeros_like(seq_q), tl.load(seqused_k + requests, real, 0).to(tl.int64)
    else:
        k_start, room = _span(cu_seqlens_k, requests, real)
    seq_k = room if seqused_k is None else tl.load(seqused_k + requests, real, 0).to(tl.int64)
    return _Lengths(q_start, seq_q, k_start, seq_k, room)


@triton.jit
def _min_offset(given: _Lengths, left: tl.tensor) -> tl.tensor:
    """As in `Window.of`."""
    bounded = tl.maximum(given.seq_k - given.seq_q - left, -given.seq_q)
    return tl.where(left == _UNBOUNDED, -given.seq_q, bounded)


@triton.jit(
    do_not_specialize=(*_TABLES, "tokens", "max_seq_q", "max_seq_k", "cached", "page", "left")
)
def check_requests(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    seqused_k: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    faults: tl.tensor,
    tokens: tl.tensor,
    max_seq_q: tl.tensor,
    max_seq_k: tl.tensor,
    cached: tl.int64,
    page: tl.tensor,
    left: tl.tensor,
) -> None:
    """One program for each. K holds `cached` pages, or packed tokens."""
    index = tl.program_id(0)
    given = _lengths(cu_seqlens_q, cu_seqlens_k, seqused_k, index, True)
    bad = (given.seq_q > max_seq_q) | (given.seq_k < 0)
    bad |= given.seq_k > tl.minimum(given.room, max_seq_k)
    if block_table is None:
        bad |= (given.k_start < 0) | (given.k_start + given.seq_k > cached)
    else:
        first = tl.maximum(_min_offset(given, left), 0).to(tl.int32) // page
        stop = tl.where(bad | (given.seq_q <= 0), 0, tl.cdiv(given.seq_k.to(tl.int32), page))
        missing = tl.zeros([_PAGES], tl.int1)
        for start in range(tl.where(stop > 0, first, 0), stop, _PAGES):
            entries = start + tl.arange(0, _PAGES)
            pages = tl.load(block_table + index * table_stride + entries, entries < stop, 0)
            missing |= ((pages < 0) | (pages >= cached)) & (entries < stop)
        bad |= tl.max(missing.to(tl.int32)) != 0
    falls = (given.q_start < 0) | (given.seq_q < 0) | (given.q_start + given.seq_q > tokens)
    tl.store(faults + index, tl.where(falls, _BAD_BATCH, tl.where(bad, _BAD_REQUEST, _SOUND)))


@triton.jit
def _append(
    records: tl.tensor, totals: tl.tuple, fields: tl.tuple, sizes: tl.tuple, wanted: tl.tensor
) -> tl.tuple:
    """`totals` are the list's length so far, and the sum of each of `sizes`. Returns them anew."""
    record = record_of(records, totals[0] + tl.cumsum(wanted.to(tl.int32)) - 1)
    for i in tl.static_range(len(fields)):
        tl.store(record + i, fields[i], wanted)
    sums: tl.tuple = (totals[0] + tl.sum(wanted.to(tl.int32)),)
    for i in tl.static_range(len(sizes)):
        size = tl.where(wanted, sizes[i], 0)
        tl.store(record + FIRST_BLOCK + i, totals[1 + i] + tl.cumsum(size) - size, wanted)
        sums += (totals[1 + i] + tl.sum(size),)
    return sums


@triton.jit
def _close(records: tl.tensor, totals: tl.tuple, k_start: tl.tensor) -> None:
    """The list's length, and its empty request, whose row of the block table can be read."""
    tl.store(records, totals[0])
    fields = (0, k_start, 0, 0, 0, 0, totals[1], totals[2], totals[3])
    for i in tl.static_range(FIELDS):
        tl.store(record_of(records, totals[0]) + i, fields[i])


_SETTINGS = ("k_scale", "k_stride", "v_scale", "v_stride", "heads_k", "group", "left", "right")
_SIZES = (
    "most_long",
    "least_q",
    "least_k",
    "least_work",
    "block_m",
    "pooled_keys",
    "long_rows",
    "short_rows",
)


@triton.jit(do_not_specialize=(*_TABLES, "batch", *_SETTINGS, *_SIZES))
def list_requests(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    seqused_k: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    batch: tl.tensor,
    faults: tl.tensor,
    long_records: tl.tensor,
    short_records: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    k_scale: tl.tensor,
    k_stride: tl.tensor,
    v_scale: tl.tensor,
    v_stride: tl.tensor,
    heads_k: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    most_long: tl.tensor,
    least_q: tl.int64,
    least_k: tl.int64,
    least_work: tl.int64,
    block_m: tl.tensor,
    pooled_keys: tl.tensor,
    long_rows: tl.tensor,
    short_rows: tl.tensor,
) -> None:
    """Write the two `Ragged` lists, which leave out what is bad or has no queries.

    A long request's tiles are those that prediction scores, and a short one's those that attend.
    A pooled tile stands for `pooled_keys` keys.
    """
    places, found = tl.arange(0, _CHUNK), tl.zeros([_CHUNK], tl.int32)
    for start in range(0, batch, _CHUNK):
        found = tl.maximum(found, tl.load(faults + start + places, start + places < batch, _SOUND))
    for start in range(0, heads_k, _CHUNK):
        head, real = start + places, start + places < heads_k
        factor = 1.0 if k_scale is None else tl.load(k_scale + head * k_stride, real, 1.0)
        found = tl.where((factor > 0) & (factor < float("inf")), found, _BAD_BATCH)
        tl.store(k_scales + head, factor, real)
        factor = 1.0 if v_scale is None else tl.load(v_scale + head * v_stride, real)
        tl.store(v_scales + head, factor, real)
    worst = tl.max(found)
    tl.store(faults + batch, worst)

    table = tl.zeros([], tl.int64) if block_table is None else block_table.to(tl.int64)
    longs, shorts = (0, 0, 0, 0), (0, 0, 0, 0)
    for start in range(0, tl.where(worst == _BAD_BATCH, 0, batch), _CHUNK):
        requests = start + places
        sound = tl.load(faults + requests, requests < batch, _BAD_REQUEST) == _SOUND
        given = _lengths(cu_seqlens_q, cu_seqlens_k, seqused_k, requests, sound)
        q_start, seq_q, k_start, seq_k, _ = given
        if block_table is not None:
            k_start = table + 4 * table_stride * requests
        max_offset = tl.where(right == _UNBOUNDED, seq_k, tl.minimum(seq_k - seq_q + right, seq_k))
        fields = q_start, k_start, seq_q, seq_k, _min_offset(given, left), max_offset
        is_long = (seq_q >= least_q) & (seq_k >= least_k) & (seq_q * seq_k >= least_work)
        is_long &= (seq_q > 0) & (seq_k > 0) & (most_long > 0)
        queries = seq_q.to(tl.int32)
        blocks = tl.cdiv(queries, block_m)
        sizes = blocks, tl.cdiv(blocks * group, long_rows), tl.cdiv(seq_k, pooled_keys).to(tl.int32)
        longs = _append(long_records, longs, fields, sizes, is_long)
        sizes = blocks, tl.cdiv(queries * group, short_rows), tl.zeros_like(blocks)
        shorts = _append(short_records, shorts, fields, sizes, (seq_q > 0) & ~is_long)
    _close(long_records, longs, table)
    _close(short_records, shorts, table)


@triton.jit(do_not_specialize=("cu_seqlens_q", "batch", "tokens", "heads"))
def blank_rows(
    cu_seqlens_q: tl.tensor,
    faults: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """NaN where there is a fault, and an empty row's results where there is no request."""
    rows, worst = (
        tl.program_id(0) * _BLANK_TOKENS + tl.arange(0, _BLANK_TOKENS),
        tl.load(faults + batch),
    )
    start, stop = tl.load(cu_seqlens_q), tl.load(cu_seqlens_q + batch)
    unowned = (rows < start) | (rows >= stop)
    spoilt = tl.full([_BLANK_TOKENS], worst == _BAD_BATCH, tl.int1)
    if worst == _BAD_REQUEST:
        owners, step = tl.zeros_like(rows), 1 << 30
        while step > 0:
            later = owners + step
            reached = tl.load(cu_seqlens_q + later, later < batch, tokens) <= rows
            owners, step = tl.where(reached & (later < batch), later, owners), step // 2
        spoilt = (tl.load(faults + owners) != _SOUND) & ~unowned
    blank = ((spoilt | unowned) & (rows < tokens))[:, None]
    if tl.max(blank.to(tl.int32)) != 0:
        first = rows[:, None].to(tl.int64) * heads
        _fill(out + first * CHANNELS, heads * CHANNELS, tl.where(spoilt, float("nan"), 0.0), blank)
        _fill(lse + first, heads, tl.where(spoilt, float("nan"), float("-inf")), blank)


@triton.jit
def _fill(rows: tl.tensor, width: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    for start in range(0, width, 128):
        columns = start + tl.arange(0, 128)[None, :]
        tl.store(
            rows + columns,
            values[:, None].broadcast_to(rows.shape[0], 128),
            wanted & (columns < width),
        )
