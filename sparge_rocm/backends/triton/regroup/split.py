"""Halve every cluster, level by level, without sorting: a split needs only a median.

Tensors are [clusters, tokens] or [clusters, tokens, SIZE]. In that order Triton gives a wave's
lanes to different clusters first, so that most of a sum over tokens stays within a lane.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core import regrouping
from sparge_rocm._core.options import FILL_GROUP
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.regroup import sequences
from sparge_rocm.backends.triton.regroup.sequences import SIZES, sequence_of, spread
from sparge_rocm.backends.triton.regroup.sketch import SIZE

_POWER_STEPS = tl.constexpr(regrouping.POWER_STEPS)
_MEANS_STEPS = tl.constexpr(regrouping.MEANS_STEPS)
_BITS = tl.constexpr(6)
_BINS = tl.constexpr(2**6)
"""Places along an axis are rounded to so many bins, which span 4 standard deviations."""

BIN_ALIGNMENT = tl.constexpr(16)
"""A cluster's bins start on a multiple of this and are padded to one, so that loads are wide."""


class _Level(NamedTuple):
    clusters: int  # of a sequence
    largest: int  # tokens in one
    unit: int  # each half has a whole number of these
    depth: int  # the halves share a sequence's units in 2**depth parts; with 0, each has one


class _Clusters(NamedTuple):
    sketches: Any  # of their whole sequence, by token
    members: Any
    next_members: Any  # after the split
    size: Any
    left: Any  # how many go first


def run(recorder: BlockRecorder) -> torch.Tensor:
    """Returns the buffer that then holds each sequence's tokens in their new order."""
    problem, buffers = recorder.problem, recorder.buffers
    tables = [buffers["members"], buffers["next_members"]]
    block = max(problem.options.block_m, problem.options.block_n)
    for level in _levels(sequences.longest(problem), block):
        sample = min(triton.next_power_of_2(level.largest), regrouping.SPLIT_SAMPLES)
        together = regrouping.SPLIT_SAMPLES // sample
        programs = cdiv(level.clusters, together)
        waves = _waves(level)
        recorder.launch(
            split_clusters,
            sequences.count(problem) * programs,
            *(buffers["sketches"], *tables),
            buffers["bins"] if level.largest > sample else None,
            *(programs, level.unit, level.depth, *sequences.sizes(recorder)),
            SAMPLE=sample,
            TOGETHER=together,
            CHUNK=regrouping.SPLIT_SAMPLES * waves,
            num_warps=waves,
            num_stages=1,
        )
        tables.reverse()
    return tables[0]


def _waves(level: _Level) -> int:
    """They set the order of sums, so the number of heads has no say.

    Every call that regroups by default uses all three, so that a longer one compiles nothing.
    """
    if level.largest <= 1024:
        return 1
    return 4 if level.largest <= (4096 if level.clusters == 1 else 12288) else 16


def _levels(tokens: int, block: int) -> Iterator[_Level]:
    blocks = cdiv(tokens, block)
    for depth in range((blocks - 1).bit_length()):
        yield _Level(2**depth, cdiv(blocks, 2**depth) * block, block, depth + 1)
    while block > FILL_GROUP:
        yield _Level(cdiv(tokens, block), block, block // 2, 0)
        block //= 2


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _rows_of(clusters: _Clusters, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Pointers to the sketches of those members. The first token stands in for any others."""
    tokens = tl.load(clusters.members + rows, inside, 0)
    return clusters.sketches + tokens[:, :, None].to(tl.int64) * SIZE


@triton.jit
def _load_sample(clusters: _Clusters, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A sketch's two halves are loaded apart and interleaved, so that one lane has all of it."""
    halves = _rows_of(clusters, rows, inside) + tl.arange(0, SIZE // 2)
    low = tl.load(halves, inside[:, :, None], 0.0)
    high = tl.load(halves + SIZE // 2, inside[:, :, None], 0.0)
    return tl.join(low, high).reshape(inside.shape[0], inside.shape[1], SIZE).to(tl.float32)


@triton.jit
def _bins_per_unit(places: tl.tensor, count: tl.tensor) -> tl.tensor:
    """For centred places. Where all are equal, any number will do."""
    return (_BINS / 4) * tl.rsqrt(tl.maximum(_total(places * places) / tl.maximum(count, 1), 1e-30))


@triton.jit
def _to_bins(places: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> tl.tensor:
    bins = tl.minimum(tl.maximum(places * scale + _BINS / 2, 0.0), _BINS - 1.0)
    return tl.where(inside, bins.to(tl.int32), _BINS)


@triton.jit
def _find_cut(
    bins: tl.tensor, size: tl.tensor, wanted: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bin in which the `wanted` lowest end, and how many they take from it.

    `bins` are values, or point to `size` of them.
    """
    cut, taken = tl.zeros_like(wanted), tl.zeros_like(wanted)
    for step in range(_BITS):
        bar = cut + (_BINS // 2 >> step)
        if CHUNK > 0:
            counts = tl.zeros([1, CHUNK], tl.int32)
            for start in range(0, size, CHUNK):
                rows = start + tl.arange(0, CHUNK)[None, :]
                counts += (tl.load(bins + rows, rows < size, _BINS) < bar).to(tl.int32)
        else:
            counts = (bins < bar).to(tl.int32)
        below = _total(counts)
        cut, taken = tl.where(below <= wanted, bar, cut), tl.where(below <= wanted, below, taken)
    return cut, wanted - taken


@triton.jit
def _find_axis(
    points: tl.tensor, inside: tl.tensor, count: tl.tensor, left: tl.tensor
) -> tl.tensor:
    """The principal direction of centred points, refined by balanced 2-means."""
    axis = _total(tl.where(tl.arange(0, points.shape[1])[None, :, None] == 0, points, 0.0))
    for step in range(_POWER_STEPS + _MEANS_STEPS):
        weights = tl.sum(points * axis, 2)
        scale = _bins_per_unit(weights, count)
        if step < _POWER_STEPS:
            weights *= scale
        else:
            bins = _to_bins(weights, scale, inside)
            cut, ties = _find_cut(bins, count, left, 0)
            share = 1 - ties / tl.maximum(_total((bins == cut).to(tl.int32)), 1)
            weights = tl.where(bins == cut, share, (bins > cut).to(tl.float32))
        axis = _total(points * weights[:, :, None])
    return axis


@triton.jit
def _move(
    clusters: _Clusters,
    rows: tl.tensor,
    bins: tl.tensor,
    cut: tl.tensor,
    ties: tl.tensor,
    moved: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each side keeps its order. `moved` rows have gone left before these, and `ties` still may.

    Returns those two numbers for the next rows.
    """
    inside = rows < clusters.size
    marks = tl.where(inside, (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16), 0)
    so_far, total = tl.cumsum(marks, 1), _total(marks)
    goes_left = (bins < cut) | ((bins == cut) & (so_far >> 16 <= ties))
    lefts = moved + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties)
    targets = tl.where(goes_left, lefts - 1, clusters.left + rows - lefts)
    tl.store(clusters.next_members + targets, tl.load(clusters.members + rows, inside), inside)
    tied = tl.minimum(total >> 16, ties)
    return ties - tied, moved + (total & 0xFFFF) + tied


@triton.jit
def _start_of(half: tl.tensor, count: tl.tensor, unit: tl.tensor, depth: tl.tensor) -> tl.tensor:
    units = tl.where(depth > 0, tl.cdiv(count, unit), 1).to(tl.int64)
    return tl.minimum((half * units >> depth).to(tl.int32) * unit, count)


@triton.jit(do_not_specialize=("programs", "unit", "depth", *SIZES))
def split_clusters(
    sketches: tl.tensor,
    members: tl.tensor,
    next_members: tl.tensor,
    all_bins: tl.tensor,
    programs: tl.tensor,
    unit: tl.tensor,
    depth: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    SAMPLE: tl.constexpr,
    TOGETHER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program splits TOGETHER clusters. Without `all_bins`, each is its own sample."""
    number, half = tl.program_id(0) // programs, tl.program_id(0) % programs * 2 * TOGETHER
    own = sequence_of(number, counts, items, heads_q, heads_k, seq_q, seq_k)
    if _start_of(half, own.count, unit, depth) == own.count:
        return
    if TOGETHER > 1:
        half += 2 * tl.arange(0, TOGETHER)[:, None]
    start = _start_of(half, own.count, unit, depth)
    size = _start_of(half + 2, own.count, unit, depth) - start
    left = _start_of(half + 1, own.count, unit, depth) - start
    first = own.first + start
    clusters = _Clusters(
        sketches + own.first * SIZE, members + first, next_members + first, size, left
    )
    rows, each = tl.arange(0, SAMPLE)[None, :], tl.zeros([TOGETHER, 1], tl.int32)
    count, sampled_left = each + tl.minimum(size, SAMPLE), each + left
    inside = rows < count
    if all_bins is not None:
        rows = tl.where(size > SAMPLE, spread(rows, size, SAMPLE), rows)
        sampled_left = (left.to(tl.int64) * count // tl.maximum(size, 1)).to(tl.int32)
    elif TOGETHER == 1 and left * (size - left) == 0:  # common on the last level of whole blocks
        tl.store(clusters.next_members + rows, tl.load(clusters.members + rows, inside), inside)
        return

    sample = _load_sample(clusters, rows, inside)
    mean = _total(sample) * (1 / tl.maximum(count, 1))[:, :, None]
    centred = tl.where(inside[:, :, None], sample - mean, 0.0)
    axis = _find_axis(centred, inside, count, sampled_left)
    places = tl.sum(centred * axis, 2)
    scale = _bins_per_unit(places, count)
    if all_bins is None:
        bins = _to_bins(places, scale, inside)
        cut, ties = _find_cut(bins, size, sampled_left, 0)
        _move(clusters, rows, bins, cut, ties, 0)
    else:
        bins = all_bins + (first // BIN_ALIGNMENT + number) * BIN_ALIGNMENT
        _split_in_chunks(clusters, bins, axis, tl.sum(mean * axis, 2), scale, CHUNK)


@triton.jit
def _split_in_chunks(
    cluster: _Clusters,
    bins: tl.tensor,
    axis: tl.tensor,
    origin: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    padded = tl.cdiv(cluster.size, BIN_ALIGNMENT) * BIN_ALIGNMENT
    channels = tl.arange(0, SIZE)
    axis = axis.reshape(SIZE // 2, 2).trans().reshape(1, 1, SIZE)  # undoes the interleaving
    for start in range(0, cluster.size, CHUNK):
        rows = start + tl.arange(0, CHUNK)[None, :]
        inside = rows < cluster.size
        points = tl.load(_rows_of(cluster, rows, inside) + channels, inside[:, :, None], 0.0)
        places = tl.sum(points * axis, 2) - origin
        tl.store(bins + rows, _to_bins(places, scale, inside), rows < padded)
    tl.debug_barrier()
    cut, ties = _find_cut(bins, padded, tl.full([1, 1], cluster.left, tl.int32), 4 * CHUNK)
    moved = tl.zeros_like(cut)
    for start in range(0, cluster.size, CHUNK):
        some = start + tl.arange(0, CHUNK)[None, :]
        own_bins = tl.load(bins + some, some < padded).to(tl.int32)
        ties, moved = _move(cluster, some, own_bins, cut, ties, moved)
