"""What the gather kernels share: a program's rows, and the steps of its list.

Channels are cut into *parts*, each a power of two wide, and a tile is a tuple of such parts. So a
head size of 576 is not padded to 1024, and no operand of a product outgrows shared memory.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem, strides_of
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import fp8, softmax
from sparge_rocm.backends.triton.common import Operand, is_aligned, split_index, token_pointer
from sparge_rocm.backends.triton.device import (
    MAX_POSITION,
    Device,
    unsupported_device,
    unsupported_scale,
)
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.backends.triton.launch import Recorder

GEOMETRY = (
    *(
        "seq_q",
        "seq_k",
        "kv_heads",
        "group",
        "num_groups",
        "group_size",
        "tile_rows",
        "width",
        "diagonal",
    ),
    *("indices_batch", "indices_group", "indices_head", "lse_batch", "lse_head", "lse_token"),
)
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""

_MAX_CHANNELS = 576
_INFINITY = tl.constexpr(float("inf"))

GatherRecorder = Recorder[GatherProblem]


class Part(NamedTuple):
    start: tl.constexpr
    stop: tl.constexpr
    width: tl.constexpr
    step: tl.constexpr  # every stride is a multiple of it


class Shape(NamedTuple):
    """Compile-time sizes."""

    tile_m: tl.constexpr
    tile_n: tl.constexpr
    run_length: tl.constexpr
    v_is_k: tl.constexpr  # then V's parts are K's first
    k_parts: tuple[Part, ...]
    v_parts: tuple[Part, ...]
    pe_parts: tuple[Part, ...]
    stepped: tuple[Part, ...]  # `stepped_parts` for `Device.depth`, or none


def unsupported(problem: GatherProblem) -> str | None:
    """The limits of every gather kernel."""
    if reason := unsupported_device(problem.q):
        return reason
    if (channels := problem.widest) > _MAX_CHANNELS:
        return f"the head size is {channels}; it takes up to {_MAX_CHANNELS}"
    if reason := unsupported_scale(problem.options.scale):
        return reason
    count = max(problem.q.shape[:3].numel(), problem.k.shape[2], problem.index_shape[3])
    if count > MAX_POSITION:
        return f"the call has {count} rows, keys or entries; it takes up to {MAX_POSITION}"
    return None


def unsupported_or_fp8(problem: GatherProblem) -> str | None:
    """`unsupported`, for the kernels that do not widen an fp8 cache."""
    return "it takes no fp8 cache" if problem.is_fp8 else unsupported(problem)


def padded_rows(rows: int) -> int:
    return max(16, 1 << (rows - 1).bit_length())


def has_wide_loads(problem: GatherProblem, *others: torch.Tensor) -> bool:
    """Whether all operands can be copied 8 channels at a time."""
    return all(is_aligned(x, 8) for x in (*problem[:5], *others))


def part(start: int, stop: int, step: int, width: int = 0) -> Part:
    """By default it is just wide enough."""
    return Part(*map(tl.constexpr, (start, stop, width or padded_rows(stop - start), step)))


def stepped_parts(problem: GatherProblem, step: int, depth: int) -> tuple[Part, ...]:
    """All the channels of k, v and k_pe, as `cache.multiply` takes them: `depth` at a time."""
    operands = problem.k, problem.v, problem.k_pe
    return tuple(part(0, 0 if x is None else x.shape[3], step, depth) for x in operands)


def _burden(problem: GatherProblem, step: int) -> int:
    """How many times its registers a channel costs, for all else that the kernel holds."""
    return 4 if problem.grads is not None else 2 if problem.is_fp8 or step == 1 else 1


def shape_of(
    problem: GatherProblem, device: Device, tile: TileConfig, *others: torch.Tensor
) -> Shape:
    """`others` are the kernel's further operands, unless they are dense."""
    dim, dim_v = problem.k.shape[3], problem.v.shape[3]
    shared = dim_v if problem.v_is_k else 0
    step = 8 if has_wide_loads(problem, *others) else 1
    # A thread works out the address of each key that it copies, and narrow parts give it few.
    widest = 128 if device.is_amd or problem.widest > 256 else 64
    depth = device.depth(problem.widest * _burden(problem, step))
    # On gfx950, 16 channels take a narrow MFMA, which LLVM chains to a wide one with no wait.
    narrowest = 32 if device.is_gfx950 else 16

    def parts(start: int, stop: int) -> tuple[Part, ...]:
        spans = ((at, min(at + widest, stop)) for at in range(start, stop, widest))
        return tuple(part(a, b, step, max(padded_rows(b - a), narrowest)) for a, b in spans)

    return Shape(
        tl.constexpr(padded_rows(tile.tile_m)),
        tl.constexpr(tile.tile_n),
        tl.constexpr(problem.key_index.run_length),
        tl.constexpr(shared > 0),
        parts(0, shared) + parts(shared, dim),
        parts(0, dim_v),
        parts(0, 0 if problem.k_pe is None else problem.k_pe.shape[3]),
        stepped_parts(problem, step, depth) if depth else (),
    )


def count_programs(problem: GatherProblem, tile: TileConfig) -> int:
    """Before any split."""
    batch, num_groups, kv_heads, _ = problem.index_shape
    return (
        batch
        * kv_heads
        * num_groups
        * cdiv(problem.key_index.group_size * problem.group, tile.tile_m)
    )


def arguments(recorder: GatherRecorder, tile: TileConfig, lse: torch.Tensor) -> tuple[object, ...]:
    """What every kernel takes first. It ends with the values of `GEOMETRY`."""
    problem, index = recorder.problem, recorder.problem.key_index
    seq_q, seq_k = problem.q.shape[2], recorder.size(problem.k, 2)
    _, num_groups, kv_heads, width = problem.index_shape
    diagonal, loadable = seq_k, functools.partial(fp8.loadable, device=recorder.device)
    if index.diagonal is not None:
        diagonal = Late(max, -seq_q, Late(min, recorder.late("key_index.diagonal"), seq_k))
    return (
        *(None if x is None else Operand.of(recorder.view(x, loadable)) for x in problem[:5]),
        *index[:5],
        problem.options.scale,
        problem.options.softcap or None,
        *(seq_q, seq_k, kv_heads, problem.group, num_groups, index.group_size, tile.tile_m),
        *(width, diagonal, *strides_of(index.indices.expand(problem.index_shape))[:3]),
        *lse.stride(),
    )


def launch(
    recorder: GatherRecorder,
    tile: TileConfig,
    kernel: Any,
    programs: int,
    *values: object,
    folds: bool = False,
) -> None:
    """With the deepest pipeline, up to the tile's, that fits in shared memory."""
    options: dict[str, Any] = {"num_warps": tile.num_warps, "folds": folds}
    if (
        recorder.device.is_amd and tile.tile_m <= 64
    ):  # at 32 rows a wave, some waves would have none
        options["matrix_instr_nonkdim"] = 16
    for stages in range(tile.num_stages, 1, -1):
        with contextlib.suppress(OutOfResources):
            return recorder.launch(kernel, programs, *values, num_stages=stages, **options)
    return recorder.launch(kernel, programs, *values, num_stages=1, **options)


class Params(NamedTuple):
    """The kernel's arguments of the same names."""

    indices: Any
    groups: Any
    query_bits: Any
    box_ids: Any
    boxes: Any
    seq_q: Any
    seq_k: Any
    kv_heads: Any
    group: Any
    num_groups: Any
    group_size: Any
    tile_rows: Any
    width: Any
    diagonal: Any
    indices_batch: Any
    indices_group: Any
    indices_head: Any


class Job(NamedTuple):
    """A tile of a group's rows, and its list, whose *slots* are the keys of its entries."""

    batch: Any
    kv_head: Any
    first: Any  # the group's first query,
    stop: Any  # the one after its last,
    top: Any  # and the tile's first row
    offset: Any  # of the first entry in `indices` and its masks
    full: Any  # slots that need no mask
    slots: Any
    limit: Any  # keys from here on are skipped


class Rows(NamedTuple):
    queries: Any
    heads: Any
    real: Any


@triton.jit
def job_at(index: tl.tensor, p: Params, RUN_LENGTH: tl.constexpr) -> Job:
    """KV heads come outermost, so that jobs that run together gather from one in the cache."""
    tiles = tl.cdiv(p.group_size * p.group, p.tile_rows)
    batch, kv_head, group = split_index(index // tiles, p.kv_heads, p.num_groups)
    offset = batch.to(tl.int64) * p.indices_batch + group.to(tl.int64) * p.indices_group
    offset += kv_head.to(tl.int64) * p.indices_head
    if p.groups is None:
        first, stop, full, entries = group * p.group_size, (group + 1) * p.group_size, 0, p.width
    else:
        fields = p.groups + 5 * group.to(tl.int64)
        first, stop, begin = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
        full, entries, offset = (
            tl.load(fields + 3) - begin,
            tl.load(fields + 4) - begin,
            offset + begin,
        )
    stop, top = tl.minimum(stop, p.seq_q), index % tiles * p.tile_rows
    slots = tl.where(top < (stop - first) * p.group, entries * RUN_LENGTH, 0)
    limit = tl.minimum(p.seq_k, first + p.diagonal + 1)
    return Job(batch, kv_head, first, stop, top, offset, full * RUN_LENGTH, slots, limit)


@triton.jit
def rows_at(within: tl.tensor, job: Job, p: Params) -> Rows:
    rows, group = (job.top + within).to(tl.uint32), p.group.to(tl.uint32)
    queries = job.first + (rows // group).to(tl.int32)
    heads = job.kv_head * p.group + (rows % group).to(tl.int32)
    return Rows(queries, heads, (within < p.tile_rows) & (queries < job.stop))


@triton.jit
def _entries_at(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Params, RUN_LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Most of the division is scalar, since a thread repeats the rest for each of its keys."""
    within = columns
    if columns.shape[0] % RUN_LENGTH:
        within += tl.cast(slot, tl.int32) % RUN_LENGTH
    places, within = job.offset + slot // RUN_LENGTH + within // RUN_LENGTH, within % RUN_LENGTH
    live = columns < job.slots - slot
    start = tl.load(p.indices + places, live)
    if p.groups is None or p.boxes is not None:
        live &= (start >= 0) & (start < job.limit - within)
    return start.to(tl.int32) + within, live, places


@triton.jit
def keys_at(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Params, RUN_LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys from `slot` on, and which of them are *live*: only those may be read."""
    keys, live, places = _entries_at(slot, columns, job, p, RUN_LENGTH)
    if p.boxes is not None and RUN_LENGTH > 1 and slot + columns.shape[0] > job.full:
        masked = live & (columns >= job.full - slot)  # such a run may overhang its box
        box = p.boxes + 6 * tl.load(p.box_ids + places, masked).to(tl.int64)
        live &= ~masked | _within_box(keys, box, masked)
    return keys, live


@triton.jit
def _within_box(keys: tl.tensor, box: tl.tensor, masked: tl.tensor) -> tl.tensor:
    return (keys >= tl.load(box + 2, masked)) & (keys < tl.load(box + 3, masked))


@triton.jit
def viewers(
    slot: tl.tensor, columns: tl.tensor, job: Job, p: Params, RUN_LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Under boxes, the first and the last query that see each key from `slot` on."""
    keys, live, places = _entries_at(slot, columns, job, p, RUN_LENGTH)
    masked = live & (columns >= job.full - slot)
    box = p.boxes + 6 * tl.load(p.box_ids + places, masked).to(tl.int64)
    first = tl.maximum(tl.load(box, masked), keys - tl.load(box + 5, masked))
    last = tl.minimum(tl.load(box + 1, masked) - 1, keys - tl.load(box + 4, masked))
    last = tl.where(_within_box(keys, box, masked), last, -1)
    return tl.where(masked, first, 0), tl.where(masked, last, tl.where(live, job.stop, -1))


@triton.jit
def apply_mask(
    tiles: tl.tuple,
    filler: tl.constexpr,
    slot: tl.tensor,
    live: tl.tensor,
    queries: tl.tensor,
    job: Job,
    p: Params,
    RUN_LENGTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> tl.tuple:
    """[rows, keys] tiles, with `filler` in the cells that do not count.

    CHAINED tiles pass through no branch, which on AMD would give the next product another layout.
    """
    if p.groups is None or p.query_bits is not None or (CHAINED and p.boxes is None):
        seen = _seen(slot, live, queries, job, p, RUN_LENGTH)
        tiles = [tl.where(seen, tile, filler) for tile in tiles]
    elif CHAINED:
        seen = tl.full(tiles[0].shape, True, tl.int1)
        if slot + live.shape[0] > job.full:
            seen = _seen(slot, live, queries, job, p, RUN_LENGTH)
        tiles = [tl.where(seen, tile, filler) for tile in tiles]
    elif slot + live.shape[0] > job.full:
        seen = _seen(slot, live, queries, job, p, RUN_LENGTH)
        tiles = [tl.where(seen, tile, filler) for tile in tiles]
    return tiles


@triton.jit
def _seen(
    slot: tl.tensor,
    live: tl.tensor,
    queries: tl.tensor,
    job: Job,
    p: Params,
    RUN_LENGTH: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, live.shape[0])
    if p.query_bits is None and p.boxes is None:
        seen = live[None, :]
    elif p.boxes is None:
        bits = tl.load(p.query_bits + _entries_at(slot, columns, job, p, RUN_LENGTH)[2], live, 0)
        seen = bits[None, :] & (1 << (queries - job.first & 31))[:, None] != 0
    else:
        first, last = viewers(slot, columns, job, p, RUN_LENGTH)
        seen = (queries[:, None] >= first[None, :]) & (queries[:, None] <= last[None, :])
    return seen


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
def addresses(
    x: Operand, tokens: tl.tuple, first: tl.tensor, PART: Part, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`part_of` for the channels from `first` on, with (batch, heads, tokens, real) along AXIS."""
    batch, heads, positions, real = tokens
    starts = tl.expand_dims(x.data + offsets_of(x, batch, heads, positions, PART.step), 1 - AXIS)
    channels = tl.expand_dims(first + tl.arange(0, PART.width), AXIS)
    return starts + channels, tl.expand_dims(real, 1 - AXIS) & (channels < PART.stop)


@triton.jit
def load_channels(
    x: Operand, tokens: tl.tuple, first: tl.tensor, PART: Part, AXIS: tl.constexpr
) -> tl.tensor:
    pointers, inside = addresses(x, tokens, first, PART, AXIS)
    return tl.load(pointers, inside, 0.0)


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
        parts += (tl.load(pointers, inside, 0.0),)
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
    x_pe: Operand,
    batch: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    S: Shape,
) -> tl.tuple:
    """All the channels of q, or of k, that enter a score."""
    parts = load_parts(x, batch, heads, tokens, real, S.k_parts)
    if x_pe is not None:
        parts += load_parts(x_pe, batch, heads, tokens, real, S.pe_parts)
    return parts


@triton.jit
def nan_if_infinite(scores: tl.tensor) -> tl.tensor:
    """So that neither a cap nor an empty row can absorb an infinite score. It is one FMA."""
    return scores * 0.0 + scores


@triton.jit
def checked_sum(row_sum: tl.tensor, sees: tl.tensor) -> tl.tensor:
    """0 for a row that `sees` no key, and NaN for one that does and whose scores were all -inf."""
    return tl.where(sees, tl.where(row_sum == 0, float("nan"), row_sum), 0.0)


@triton.jit
def finish(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`softmax.finish`, where an empty row's `acc` may hold anything."""
    result, lse = softmax.finish(acc, row_max, row_sum, 0)
    return tl.where((lse == -_INFINITY)[:, None], 0.0, result), lse


@triton.jit
def products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """left @ right.T, over the parts that `left` has."""
    total = tl.dot(left[0], right[0].T)
    for i in tl.static_range(1, len(left)):
        total = tl.dot(left[i], right[i].T, total)
    return total
