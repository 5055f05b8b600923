"""Halve every cluster, level by level, without sorting: a split needs only a median."""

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
_BITS = tl.constexpr(8)
_BINS = tl.constexpr(2**8)
"""Places along an axis are rounded to so many bins, which span 8 standard deviations."""

_ONE_WAVE_UP_TO = 2048  # tokens in a cluster


class _Cluster(NamedTuple):
    sketches: Any  # of its whole sequence, by token
    members: Any
    next_members: Any  # after the split
    size: Any
    left: Any  # how many go first


def run(recorder: BlockRecorder) -> torch.Tensor:
    """Returns the buffer that then holds each sequence's tokens in their new order."""
    problem, buffers = recorder.problem, recorder.buffers
    tables = [buffers["members"], buffers["next_members"]]
    block = max(problem.options.block_m, problem.options.block_n)
    for clusters, unit, largest, in_blocks in _levels(sequences.longest(problem), block):
        sample = min(triton.next_power_of_2(largest), regrouping.SPLIT_SAMPLES)
        waves = 1 if largest <= _ONE_WAVE_UP_TO else 8
        recorder.launch(
            split_clusters,
            sequences.count(problem) * clusters,
            *(buffers["sketches"], *tables),
            buffers["bins"] if largest > sample else None,
            *(clusters, unit, int(in_blocks), *sequences.sizes(recorder)),
            SAMPLE=sample,
            CHUNK=sample * waves,
            num_warps=waves,
            num_stages=1,
        )
        tables.reverse()
    return tables[0]


def _levels(tokens: int, block: int) -> Iterator[tuple[int, int, int, bool]]:
    """The clusters of a sequence, the unit of their halves, their size, and if that is a block."""
    blocks = cdiv(tokens, block)
    for level in range((blocks - 1).bit_length()):
        yield 2**level, block, cdiv(blocks, 2**level) * block, True
    while block > FILL_GROUP:
        yield cdiv(tokens, block), block // 2, block, False
        block //= 2


@triton.jit
def _load_points(cluster: _Cluster, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    tokens = tl.load(cluster.members + rows, inside, 0)
    offsets = tokens[:, None].to(tl.int64) * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(cluster.sketches + offsets, inside[:, None], 0.0)


@triton.jit
def _bins_per_unit(places: tl.tensor, count: tl.tensor) -> tl.tensor:
    """For centred places. Where all are equal, any number will do."""
    return (_BINS / 8) * tl.rsqrt(tl.maximum(tl.sum(places * places) / count, 1e-30))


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
    cut, taken = 0, 0
    for step in range(_BITS):
        bar = cut + (_BINS // 2 >> step)
        if bins.dtype.is_ptr():
            counts = tl.zeros([CHUNK], tl.int32)
            for start in range(0, size, CHUNK):
                rows = start + tl.arange(0, CHUNK)
                counts += (tl.load(bins + rows, rows < size, _BINS - 1) < bar).to(tl.int32)
        else:
            counts = (bins < bar).to(tl.int32)
        below = tl.sum(counts)
        cut, taken = tl.where(below <= wanted, bar, cut), tl.where(below <= wanted, below, taken)
    return cut, wanted - taken


@triton.jit
def _find_axis(
    points: tl.tensor, inside: tl.tensor, count: tl.tensor, left: tl.tensor
) -> tl.tensor:
    """The principal direction of centred points, refined by balanced 2-means."""
    weights = tl.where(tl.arange(0, points.shape[0]) == 0, 1.0, 0.0)
    axis = tl.sum(points * weights[:, None], 0)
    for step in range(_POWER_STEPS + _MEANS_STEPS):
        weights = tl.sum(points * axis[None, :], 1)
        scale = _bins_per_unit(weights, count)
        if step < _POWER_STEPS:
            weights *= scale
        else:
            bins = _to_bins(weights, scale, inside)
            cut, ties = _find_cut(bins, count, left, 0)
            share = 1 - ties / tl.maximum(tl.sum((bins == cut).to(tl.int32)), 1)
            weights = tl.where(bins == cut, share, (bins > cut).to(tl.float32))
        axis = tl.sum(points * weights[:, None], 0)
    return axis


@triton.jit
def _move(
    cluster: _Cluster,
    rows: tl.tensor,
    bins: tl.tensor,
    cut: tl.tensor,
    ties: tl.tensor,
    moved: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each side keeps its order. `moved` rows have gone left before these, and `ties` still may.

    Returns those two numbers for the next rows.
    """
    inside = rows < cluster.size
    marks = tl.where(inside, (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16), 0)
    so_far, total = tl.cumsum(marks), tl.sum(marks)
    goes_left = (bins < cut) | ((bins == cut) & (so_far >> 16 <= ties))
    lefts = moved + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties)
    targets = tl.where(goes_left, lefts - 1, cluster.left + rows - lefts)
    tl.store(cluster.next_members + targets, tl.load(cluster.members + rows, inside), inside)
    tied = tl.minimum(total >> 16, ties)
    return ties - tied, moved + (total & 0xFFFF) + tied


@triton.jit(do_not_specialize=("clusters", "unit", "in_blocks", *SIZES))
def split_clusters(
    sketches: tl.tensor,
    members: tl.tensor,
    next_members: tl.tensor,
    all_bins: tl.tensor,
    clusters: tl.tensor,
    unit: tl.tensor,
    in_blocks: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    SAMPLE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each cluster. Without `all_bins`, a cluster is its own sample."""
    own = sequence_of(tl.program_id(0) // clusters, counts, items, heads_q, heads_k, seq_q, seq_k)
    units = tl.where(in_blocks != 0, tl.cdiv(own.count, unit), 2 * clusters).to(tl.int64)
    half = 2 * (tl.program_id(0) % clusters)
    start = tl.minimum(half * units // (2 * clusters) * unit, own.count)
    size = (tl.minimum((half + 2) * units // (2 * clusters) * unit, own.count) - start).to(tl.int32)
    left = (tl.minimum((half + 1) * units // (2 * clusters) * unit, own.count) - start).to(tl.int32)
    if size == 0:
        return
    first = own.first + start
    cluster = _Cluster(
        sketches + own.first * SIZE, members + first, next_members + first, size, left
    )

    rows, count = tl.arange(0, SAMPLE), tl.minimum(size, SAMPLE)
    inside = rows < count
    if all_bins is not None:
        rows = tl.where(size > SAMPLE, spread(rows, size, SAMPLE), rows)
    sample = _load_points(cluster, rows, inside).to(tl.float32)
    mean = tl.sum(sample, 0) / count
    centred = tl.where(inside[:, None], sample - mean[None, :], 0.0)
    axis = _find_axis(centred, inside, count, (left.to(tl.int64) * count // size).to(tl.int32))
    places = tl.sum(centred * axis[None, :], 1)
    scale = _bins_per_unit(places, count)
    if all_bins is None:
        bins = _to_bins(places, scale, inside)
        cut, ties = _find_cut(bins, size, left, 0)
        _move(cluster, rows, bins, cut, ties, 0)
    else:
        _split_in_chunks(cluster, all_bins + first, axis, tl.sum(mean * axis), scale, CHUNK)


@triton.jit
def _split_in_chunks(
    cluster: _Cluster,
    bins: tl.tensor,
    axis: tl.tensor,
    origin: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    for start in range(0, cluster.size, CHUNK):
        rows = start + tl.arange(0, CHUNK)
        inside = rows < cluster.size
        places = tl.sum(_load_points(cluster, rows, inside) * axis[None, :], 1) - origin
        tl.store(bins + rows, _to_bins(places, scale, inside), inside)
    tl.debug_barrier()
    cut, ties = _find_cut(bins, cluster.size, cluster.left, 4 * CHUNK)
    moved = 0
    for start in range(0, cluster.size, 2 * CHUNK):
        some = start + tl.arange(0, 2 * CHUNK)
        own_bins = tl.load(bins + some, some < cluster.size).to(tl.int32)
        ties, moved = _move(cluster, some, own_bins, cut, ties, moved)
