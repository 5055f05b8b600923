"""The portable forward kernel: a tile of rows walks a stream, or its share of one."""

import torch
import triton
import triton.language as tl

from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends._workspace import Buffer
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._attend import State
from sparge_rocm.backends.triton._common import split_index, token_pointer
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather import _walk
from sparge_rocm.backends.triton._gather._tiling import tiling as tiling
from sparge_rocm.backends.triton._gather._walk import GEOMETRY, Rows, Shape, Stream
from sparge_rocm.backends.triton._plan import Operand

_HIDDEN = tl.constexpr(float("-inf"))
_MERGED_ROWS = 8


def buffers(call: StreamCall, tile: Tile) -> dict[str, Buffer]:
    """The results of each share of a split stream, as if it were a batch item of its own."""
    if tile.splits == 1:
        return {}
    rows = (len(call.q) * tile.splits, *call.q.shape[1:3])
    return {
        "outs": Buffer((*rows, call.v.shape[3]), torch.float32),
        "lses": Buffer(rows, torch.float32),
    }


def attend(
    call: StreamCall, device: Device, tile: Tile, out: torch.Tensor, lse: torch.Tensor
) -> None:
    """With splits, `out` and `lse` are the `buffers`."""
    _walk.launch(
        device,
        tile,
        attend_stream,
        _walk.count_programs(call, tile) * tile.splits,
        *_walk.arguments(call, tile, lse.stride()),
        tile.splits,
        Operand.of(out),
        lse,
        _walk.shape_of(call, device, tile),
    )


def merge(
    device: Device, shares: dict[str, torch.Tensor], out: torch.Tensor, lse: torch.Tensor
) -> None:
    batch, heads, tokens, channels = out.shape
    device.launch(
        merge_shares,
        batch * triton.cdiv(heads * tokens, _MERGED_ROWS),
        *(shares["outs"], shares["lses"], Operand.of(out), lse, *lse.stride()),
        *(heads, tokens, len(shares["outs"]) // batch),
        ROWS=_MERGED_ROWS,
        CHANNELS=channels,
        DIM=triton.next_power_of_2(channels),
    )


@triton.jit(do_not_specialize=(*GEOMETRY, "splits"))
def attend_stream(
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
    splits: tl.tensor,
    out: Operand,
    lse: tl.tensor,
    S: Shape,
) -> None:
    p = Stream(
        *(starts, spans, cuts, records, seq_q, seq_k, kv_heads, group, groups, queries, tile_rows),
        *(width, diagonal, starts_batch, starts_group, starts_head),
    )
    job, split = _walk.job_at(tl.program_id(0) // splits, p, S.run), tl.program_id(0) % splits
    rows = _walk.rows_at(tl.arange(0, S.rows), job, p)
    batch = job.batch
    scale = scale * _softmax.LOG2_E
    q_parts = _walk.load_scored(q, q_extra, batch, rows.heads, rows.queries, rows.real, S)
    state = empty_state(S)
    share = tl.cdiv(job.slots, splits * S.keys) * S.keys
    for slot in range(split * share, tl.minimum((split + 1) * share, job.slots), S.keys):
        keys, live = _walk.keys_at(slot, tl.arange(0, S.keys), job, p, S.run)
        k_parts = _walk.load_scored(k, k_extra, batch, job.kv_head, keys, live, S)
        scores = _walk.products(q_parts, k_parts)
        if softcap is not None:
            scores, _ = _softmax.cap(scores, scale, softcap)
        (scores,) = _walk.hide((scores,), _HIDDEN, slot, live, rows.queries, job, p, S.run)
        state = add_tile(state, scores, scale, k_parts, v, batch, job.kv_head, keys, live, S)
    lses = Operand(lse, lse_batch, lse_head, lse_token)
    store_state(state, out, lses, batch * splits + split, rows, S)


@triton.jit
def empty_state(S: Shape) -> State:
    """Its `acc` is a tuple of parts."""
    acc: tl.tuple = ()
    for i in tl.static_range(len(S.v_parts)):
        acc += (tl.zeros([S.rows, S.v_parts[i].width], tl.float32),)
    return State(
        acc, tl.full([S.rows], _softmax.LOWEST, tl.float32), tl.zeros([S.rows], tl.float32)
    )


@triton.jit
def add_tile(
    state: State,
    scores: tl.tensor,
    scale: tl.tensor,
    k_parts: tl.tuple,
    v: Operand,
    batch: tl.tensor,
    kv_head: tl.tensor,
    keys: tl.tensor,
    live: tl.tensor,
    S: Shape,
) -> State:
    weights, decay, top = _softmax.absorb(scores, _softmax.peak_of(scores), scale, state.top, 0)
    total = state.total * decay + tl.sum(weights, 1)
    v_parts = k_parts if S.v_is_k else _walk.load_parts(v, batch, kv_head, keys, live, S.v_parts)
    weights = weights.to(v_parts[0].dtype)
    acc: tl.tuple = ()
    for i in tl.static_range(len(state.acc)):
        acc += (tl.dot(weights, v_parts[i], state.acc[i] * decay[:, None]),)
    return State(acc, top, total)


@triton.jit
def store_state(
    state: State, out: Operand, lse: Operand, item: tl.tensor, rows: Rows, S: Shape
) -> None:
    results: tl.tuple = ()
    for i in tl.static_range(len(state.acc)):
        result, row_lse = _softmax.finish(state.acc[i], state.top, state.total, 0)
        results += (result,)
    _walk.store_parts(out, item, rows, results, 0, S.v_parts)
    tl.store(token_pointer(lse, item, rows.heads, rows.queries), row_lse, rows.real)


@triton.jit(do_not_specialize=("lse_batch", "lse_head", "lse_token", "heads", "seq_q", "splits"))
def merge_shares(
    outs: tl.tensor,
    lses: tl.tensor,
    out: Operand,
    lse: tl.tensor,
    lse_batch: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    heads: tl.tensor,
    seq_q: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A share enters the softmax as one key, whose score is its lse."""
    count = heads * seq_q
    batch, _, tile = split_index(tl.program_id(0), 1, tl.cdiv(count, ROWS))
    rows, channels = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    inside = (rows < count)[:, None] & (channels < CHANNELS)
    top, total = tl.full([ROWS], _softmax.LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc, scale = tl.zeros([ROWS, DIM], tl.float32), tl.full([], _softmax.LOG2_E, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):  # so that the loads overlap
        sources = (batch * splits + split).to(tl.int64) * count + rows
        score = tl.load(lses + sources, rows < count, 0)
        share = tl.load(outs + sources[:, None] * CHANNELS + channels, inside, 0)
        weight, decay, top = _softmax.absorb(score[:, None], score, scale, top, 0)
        total, acc = total * decay + tl.sum(weight, 1), acc * decay[:, None] + weight * share
    result, row_lse = _softmax.finish(acc, top, total, 0)
    head, token, lse = rows // seq_q, rows % seq_q, Operand(lse, lse_batch, lse_head, lse_token)
    tl.store(token_pointer(out, batch, head, token)[:, None] + channels, result, inside)
    tl.store(token_pointer(lse, batch, head, token), row_lse, rows < count)
