"""Lists that hold much of a short sequence: neighbouring queries walk all of its keys together.

With few heads, gathering is bound by the cache's bandwidth, since every query loads its own keys.
Here a program first tallies how often each of its queries lists each key. The log of that count
then biases the scores, and a key is loaded once for all the queries.
"""

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends._workspace import Buffer
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather import _forward, _walk
from sparge_rocm.backends.triton._gather._walk import GEOMETRY, Job, Shape, Stream
from sparge_rocm.backends.triton._plan import Operand

_ROWS = 128
_MAX_CHANNELS = 192
_MIN_ENTRIES = 2**19  # with fewer, it saves less than its second launch costs
_MAX_KEYS = 2**20  # offsets in a tally are 32-bit
_CELLS = tl.constexpr(8192)  # of the tally, in one step


def serves(call: StreamCall, device: Device) -> bool:
    """The lists must hold 40% of the keys, or 80% for 32 heads. That also bounds the tally."""
    streams, group = call.streams, call.group
    plain = streams.spans is None and streams.queries == streams.run == 1 and not call.softcap
    if not plain or call.tile != Tile() or not (device.is_hopper or device.is_amd):
        return False
    if group not in (4, 8, 16, 32) or call.widest > _MAX_CHANNELS or call.v.shape[3] > _ROWS:
        return False
    dense = call.k.shape[2] * max(group, 16) <= 40 * streams.starts.shape[3]
    return (
        dense
        and call.k.shape[2] <= _MAX_KEYS
        and call.q.shape[2] * group >= _ROWS
        and streams.starts.numel() >= _MIN_ENTRIES
    )


def tiling(call: StreamCall, device: Device) -> Tile:
    tile = Tile(_ROWS, 32, 1, 4, 1) if device.is_amd else Tile(_ROWS, 64, 1, 8, 5)
    idle = device.processors // _count_programs(call, tile)
    return tile._replace(splits=max(1, min(idle, call.k.shape[2] // (4 * tile.keys))))


def buffers(call: StreamCall, tile: Tile) -> dict[str, Buffer]:
    """Each program's tally of its share of the keys: a row for each query, and one for them all."""
    share = count_blocks(call.k.shape[2], tile.splits * tile.keys) * tile.keys
    programs = _count_programs(call, tile) * tile.splits
    return {"tallies": Buffer((programs, tile.rows // call.group + 1, share), torch.float32)}


def attend(
    call: StreamCall,
    device: Device,
    tile: Tile,
    out: torch.Tensor,
    lse: torch.Tensor,
    tallies: torch.Tensor,
) -> None:
    _walk.launch(
        device,
        tile,
        sweep_keys,
        len(tallies),
        *_walk.arguments(call, tile, lse.stride()),
        tile.splits,
        Operand.of(out),
        lse,
        tallies,
        _walk.shape_of(call, device, tile),
        tile.rows // call.group,
    )


def _count_programs(call: StreamCall, tile: Tile) -> int:
    return call.k.shape[:2].numel() * count_blocks(call.q.shape[2] * call.group, tile.rows)


@triton.jit(do_not_specialize=(*GEOMETRY, "splits"))
def sweep_keys(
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
    tallies: tl.tensor,
    S: Shape,
    QUERIES: tl.constexpr,
) -> None:
    p = Stream(
        *(starts, spans, cuts, records, seq_q, seq_k, kv_heads, group, tl.cdiv(seq_q, QUERIES)),
        *(QUERIES, tile_rows, width, diagonal, starts_batch, starts_group.to(tl.int64) * QUERIES),
        starts_head,
    )
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # causal: the longest walks start first
    job, split = _walk.job_at(index // splits, p, 1), index % splits
    rows, batch = _walk.rows_at(tl.arange(0, S.rows), job, p), job.batch
    scale = scale * _softmax.LOG2_E
    q_parts = _walk.load_scored(q, q_extra, batch, rows.heads, rows.queries, rows.real, S)

    end = tl.maximum(tl.minimum(seq_k, job.stop + diagonal), 0)
    share = tl.cdiv(end, splits * S.keys) * S.keys
    room = tl.cdiv(seq_k, splits * S.keys) * S.keys
    tally = tallies + index.to(tl.int64) * (QUERIES + 1) * room
    first = split * share
    _tally(tally, first, share, job, p, starts_group, scale, QUERIES)

    state, columns = _forward.empty_state(S), tl.arange(0, S.keys)
    biases = tally + tl.arange(0, QUERIES)[:, None] * share + columns
    for at in range(0, tl.minimum(share, end - first), S.keys):
        keys, live = first + at + columns, tl.load(tally + QUERIES * share + at + columns) != 0
        k_parts = _walk.load_scored(k, k_extra, batch, job.kv_head, keys, live, S)
        scores = _walk.products(q_parts, k_parts).reshape(QUERIES, S.rows // QUERIES, S.keys)
        scores = (scores + tl.load(biases + at)[:, None, :]).reshape(S.rows, S.keys)
        state = _forward.add_tile(
            state, scores, scale, k_parts, v, batch, job.kv_head, keys, live, S
        )
    lses = Operand(lse, lse_batch, lse_head, lse_token)
    _forward.store_state(state, out, lses, batch * splits + split, rows, S)


@triton.jit
def _tally(
    tally: tl.tensor,
    first: tl.tensor,
    share: tl.tensor,
    job: Job,
    p: Stream,
    list_stride: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
) -> None:
    """For `share` keys from `first` on: each query's raw bias, then whether any lists the key."""
    STEP: tl.constexpr = _CELLS // QUERIES
    rows, columns = tally + tl.arange(0, QUERIES)[:, None] * share, tl.arange(0, STEP)
    for at in range(0, share, STEP):
        tl.store(rows + at + columns, 0.0, (at + columns < share)[None, :])
    tl.debug_barrier()
    # As one vector, the entries need not change threads between their load and their atomic add.
    owners, entries = tl.arange(0, _CELLS) // STEP, tl.arange(0, _CELLS) % STEP
    lists, queries = p.starts + job.offset + owners.to(tl.int64) * list_stride, job.first + owners
    stop = tl.minimum(tl.minimum(first + share, p.seq_k), queries + p.diagonal + 1)
    for at in range(0, p.width, STEP):
        keys = tl.load(lists + at + entries, (at + entries < p.width) & (queries < job.stop), -1)
        mine = (keys >= first) & (keys < stop)
        tl.atomic_add(
            tally + (owners * share + keys.to(tl.int32) - first), 1.0, mine, sem="relaxed"
        )
    tl.debug_barrier()
    for at in range(0, share, STEP):
        inside = at + columns < share
        counts = tl.load(rows + at + columns, inside[None, :], 0.0, volatile=True)
        most, biases = tl.max(counts, 0), tl.where(counts == 0, float("-inf"), 0.0)
        if tl.max(most) > 1:  # duplicates are rare, and logarithms slow
            biases = tl.log2(counts) * (1 / scale)
        tl.store(tally + QUERIES * share + at + columns, most, inside)
        tl.store(rows + at + columns, biases, inside[None, :])
    tl.debug_barrier()
