"""What the forward and backward kernels share: a program's rows, and the steps of its stream.

Channels are cut into *parts*, each a power of two wide, and a tile is a tuple of such parts. So a
head size of 576 is not padded to 1024, and no operand of a product outgrows shared memory.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from sparge_rocm._call import count_blocks
from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends.triton._common import split_index, token_pointer
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._plan import Operand

GEOMETRY = (
    *("seq_q", "seq_k", "kv_heads", "group", "groups", "queries", "tile_rows", "width", "diagonal"),
    *("starts_batch", "starts_group", "starts_head", "lse_batch", "lse_head", "lse_token"),
)
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""


class Part(NamedTuple):
    start: tl.constexpr
    stop: tl.constexpr
    width: tl.constexpr
    step: tl.constexpr  # every stride is a multiple of it


class Shape(NamedTuple):
    """Compile-time sizes."""

    rows: tl.constexpr
    keys: tl.constexpr
    run: tl.constexpr
    v_is_k: tl.constexpr  # then V's parts are K's first
    k_parts: tuple[Part, ...]
    v_parts: tuple[Part, ...]
    extra_parts: tuple[Part, ...]


def padded_rows(rows: int) -> int:
    return max(16, 1 << (rows - 1).bit_length())


def shape_of(call: StreamCall, device: Device, tile: Tile, *others: torch.Tensor) -> Shape:
    """`others` are the kernel's further operands, unless they are dense."""
    dim, dim_v = call.k.shape[3], call.v.shape[3]
    shared = dim_v if call.v_is_k else 0
    step = 8 if all(is_aligned(x, 8) for x in (*call[:5], *others)) else 1
    # A thread works out the address of each key that it copies, and narrow parts give it few.
    widest = 128 if device.is_amd or call.widest > 256 else 64

    def part(start: int, stop: int) -> Part:
        return Part(*map(tl.constexpr, (start, stop, padded_rows(stop - start), step)))

    def parts(start: int, stop: int) -> tuple[Part, ...]:
        return tuple(part(at, min(at + widest, stop)) for at in range(start, stop, widest))

    return Shape(
        tl.constexpr(padded_rows(tile.rows)),
        tl.constexpr(tile.keys),
        tl.constexpr(call.streams.run),
        tl.constexpr(shared > 0),
        parts(0, shared) + parts(shared, dim),
        parts(0, dim_v),
        parts(0, 0 if call.k_extra is None else call.k_extra.shape[3]),
    )


def is_aligned(x: torch.Tensor | None, step: int = 16) -> bool:
    """Whether Triton can copy 16 bytes at a time. A `step` of 8 needs `offsets_of`."""
    if x is None:
        return True
    return not (x.data_ptr() % 16 or any(n % step for n in (x.shape[3], *Operand.of(x)[1:])))


def count_programs(call: StreamCall, tile: Tile) -> int:
    """Before any split."""
    batch, groups, kv_heads, _ = call.streams.starts.shape
    return batch * kv_heads * groups * count_blocks(call.streams.queries * call.group, tile.rows)


def arguments(call: StreamCall, tile: Tile, lse_strides: tuple[int, ...]) -> tuple[object, ...]:
    """What both kernels take first. It ends with the values of `GEOMETRY`."""
    streams, seq_q, seq_k = call.streams, call.q.shape[2], call.k.shape[2]
    _, groups, kv_heads, width = streams.starts.shape
    diagonal = seq_k if streams.diagonal is None else max(-seq_q, min(streams.diagonal, seq_k))
    return (
        *(None if x is None else Operand.of(x) for x in call[:5]),
        *streams[:4],
        call.scale,
        call.softcap or None,
        *(seq_q, seq_k, kv_heads, call.group, groups, streams.queries, tile.rows, width, diagonal),
        *streams.starts.stride()[:3],
        *lse_strides,
    )


def launch(device: Device, tile: Tile, kernel: Any, programs: int, *values: object) -> None:
    """With the deepest pipeline, up to the tile's, that fits in shared memory."""
    options = {"num_warps": tile.warps}
    if device.is_amd and tile.rows <= 64:  # at 32 rows a wave, some waves would have none
        options["matrix_instr_nonkdim"] = 16
    for stages in range(tile.stages, 1, -1):
        with contextlib.suppress(OutOfResources):
            return device.launch(kernel, programs, *values, num_stages=stages, **options)
    return device.launch(kernel, programs, *values, num_stages=1, **options)


class Stream(NamedTuple):
    """The kernel's arguments of the same names."""

    starts: Any
    spans: Any
    cuts: Any
    records: Any
    seq_q: Any
    seq_k: Any
    kv_heads: Any
    group: Any
    groups: Any
    queries: Any
    tile_rows: Any
    width: Any
    diagonal: Any
    starts_batch: Any
    starts_group: Any
    starts_head: Any


class Job(NamedTuple):
    """A tile of a group's rows, and its stream, whose *slots* are the keys of its entries."""

    batch: Any
    kv_head: Any
    first: Any  # the group's first query,
    stop: Any  # the one after its last,
    top: Any  # and the tile's first row
    offset: Any  # of the first entry in `starts` and `cuts`
    full: Any  # slots that need no mask
    slots: Any
    limit: Any  # keys from here on are skipped


class Rows(NamedTuple):
    queries: Any
    heads: Any
    real: Any


@triton.jit
def job_at(index: tl.tensor, p: Stream, RUN: tl.constexpr) -> Job:
    """KV heads come outermost, so that jobs that run together gather from one in the cache."""
    tiles = tl.cdiv(p.queries * p.group, p.tile_rows)
    batch, kv_head, group = split_index(index // tiles, p.kv_heads, p.groups)
    offset = batch.to(tl.int64) * p.starts_batch + group.to(tl.int64) * p.starts_group
    offset += kv_head.to(tl.int64) * p.starts_head
    if p.spans is None:
        first, stop, full, entries = group * p.queries, (group + 1) * p.queries, 0, p.width
    else:
        span = p.spans + 5 * group.to(tl.int64)
        first, stop, begin = tl.load(span), tl.load(span + 1), tl.load(span + 2)
        full, entries, offset = tl.load(span + 3) - begin, tl.load(span + 4) - begin, offset + begin
    stop, top = tl.minimum(stop, p.seq_q), index % tiles * p.tile_rows
    slots = tl.where(top < (stop - first) * p.group, entries * RUN, 0)
    limit = tl.minimum(p.seq_k, first + p.diagonal + 1)
    return Job(batch, kv_head, first, stop, top, offset, full * RUN, slots, limit)


@triton.jit
def rows_at(within: tl.tensor, job: Job, p: Stream) -> Rows:
    rows, group = (job.top + within).to(tl.uint32), p.group.to(tl.uint32)
    queries = job.first + (rows // group).to(tl.int32)
    heads = job.kv_head * p.group + (rows % group).to(tl.int32)
    return Rows(queries, heads, (within < p.tile_rows) & (queries < job.stop))


@triton.jit
def _entries_at(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Stream, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Most of the division is scalar, since a thread repeats the rest for each of its keys."""
    within = columns
    if columns.shape[0] % RUN:
        within += tl.cast(slot, tl.int32) % RUN
    places, within = job.offset + slot // RUN + within // RUN, within % RUN
    live = columns < job.slots - slot
    start = tl.load(p.starts + places, live)
    if p.spans is None or p.records is not None:
        live &= (start >= 0) & (start < job.limit - within)
    return start.to(tl.int32) + within, live, places


@triton.jit
def keys_at(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Stream, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys from `slot` on, and which of them are *live*: only those may be read."""
    keys, live, places = _entries_at(slot, columns, job, p, RUN)
    if p.records is not None and RUN > 1 and slot + columns.shape[0] > job.full:
        is_cut = live & (columns >= job.full - slot)  # such a run may overhang its record
        record = p.records + 6 * tl.load(p.cuts + places, is_cut).to(tl.int64)
        live &= ~is_cut | _within_record(keys, record, is_cut)
    return keys, live


@triton.jit
def _within_record(keys: tl.tensor, record: tl.tensor, is_cut: tl.tensor) -> tl.tensor:
    return (keys >= tl.load(record + 2, is_cut)) & (keys < tl.load(record + 3, is_cut))


@triton.jit
def viewers(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Stream, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Under records, the first and the last query that see each key from `slot` on."""
    keys, live, places = _entries_at(slot, columns, job, p, RUN)
    is_cut = live & (columns >= job.full - slot)
    record = p.records + 6 * tl.load(p.cuts + places, is_cut).to(tl.int64)
    first = tl.maximum(tl.load(record, is_cut), keys - tl.load(record + 5, is_cut))
    last = tl.minimum(tl.load(record + 1, is_cut) - 1, keys - tl.load(record + 4, is_cut))
    last = tl.where(_within_record(keys, record, is_cut), last, -1)
    return tl.where(is_cut, first, 0), tl.where(is_cut, last, tl.where(live, job.stop, -1))


@triton.jit
def hide(
    tiles: tl.tuple,
    filler: tl.constexpr,
    slot: tl.tensor,
    live: tl.tensor,
    queries: tl.tensor,
    job: Job,
    p: Stream,
    RUN: tl.constexpr,
) -> tl.tuple:
    """[rows, keys] tiles, with `filler` in the cells that do not count."""
    columns = tl.arange(0, live.shape[0])
    ALWAYS: tl.constexpr = p.spans is None or (p.cuts is not None and p.records is None)
    if ALWAYS or slot + live.shape[0] > job.full:
        if p.cuts is None:
            seen = live[None, :]
        elif p.records is None:
            bits = tl.load(p.cuts + _entries_at(slot, columns, job, p, RUN)[2], live, 0)
            seen = bits[None, :] & (1 << (queries - job.first & 31))[:, None] != 0
        else:
            first, last = viewers(slot, columns, job, p, RUN)
            seen = (queries[:, None] >= first[None, :]) & (queries[:, None] <= last[None, :])
        tiles = [tl.where(seen, tile, filler) for tile in tiles]
    return tiles


@triton.jit
def offsets_of(
    x: Operand, batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Triton notices only strides that are multiples of 16, though 8 allow the widest loads."""
    steps = Operand(
        0,
        x.batch_stride // STEP * STEP,
        x.head_stride // STEP * STEP,
        x.token_stride // STEP * STEP,
    )
    return token_pointer(steps, batch, heads, tokens)


@triton.jit
def part_of(pointers: tl.tensor, real: tl.tensor, PART: Part) -> tuple[tl.tensor, tl.tensor]:
    """From the address of each token, the addresses of a part of it and their mask."""
    channels, inside = PART.start + tl.arange(0, PART.width)[None, :], real[:, None]
    if PART.start + PART.width > PART.stop:
        inside &= channels < PART.stop
    return pointers[:, None] + channels, inside


@triton.jit
def load_parts(
    x: Operand,
    batch: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    PARTS: tl.tuple,
) -> tl.tuple:
    """Zeros stand in for tokens that are not `real`, and are not read."""
    parts: tl.tuple = ()
    sources = x.data + offsets_of(x, batch, heads, tokens, PARTS[0].step)
    for i in tl.static_range(len(PARTS)):
        pointers, inside = part_of(sources, real, PARTS[i])
        parts += (tl.load(pointers, inside, 0),)
    return parts


@triton.jit
def store_parts(
    x: Operand,
    batch: tl.tensor,
    rows: Rows,
    parts: tl.tuple,
    FIRST: tl.constexpr,
    PARTS: tl.tuple,
) -> None:
    """Write the parts from FIRST on."""
    tokens = x.data + offsets_of(x, batch, rows.heads, rows.queries, PARTS[0].step)
    for i in tl.static_range(len(PARTS)):
        pointers, inside = part_of(tokens, rows.real, PARTS[i])
        tl.store(pointers, parts[FIRST + i], inside)


@triton.jit
def load_scored(
    x: Operand,
    x_extra: Operand,
    batch: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    S: Shape,
) -> tl.tuple:
    """All the channels of q, or of k, that enter a score."""
    parts = load_parts(x, batch, heads, tokens, real, S.k_parts)
    if x_extra is not None:
        parts += load_parts(x_extra, batch, heads, tokens, real, S.extra_parts)
    return parts


@triton.jit
def products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """left @ right.T, over the parts that `left` has."""
    total = tl.dot(left[0], right[0].T)
    for i in tl.static_range(1, len(left)):
        total = tl.dot(left[i], right[i].T, total)
    return total
