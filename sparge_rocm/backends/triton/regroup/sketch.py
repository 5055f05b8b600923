"""Each token as a short unit vector: the main components of its scores with the other side."""

import triton
import triton.language as tl

from sparge_rocm._core import regrouping
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import Operand, finite_or_zero
from sparge_rocm.backends.triton.regroup import sequences
from sparge_rocm.backends.triton.regroup.locality import is_local
from sparge_rocm.backends.triton.regroup.samples import SAMPLES, load_own, load_sample
from sparge_rocm.backends.triton.regroup.sequences import SIZES, sequence_of

SIZE = tl.constexpr(regrouping.SKETCH_SIZE)
_STEPS = tl.constexpr(regrouping.SKETCH_STEPS)
_RIDGE = tl.constexpr(regrouping.RIDGE)
_TINY = tl.constexpr(1e-30)
_TILE_CHANNELS = 2**14  # 32 KiB


def run(recorder: BlockRecorder) -> None:
    """Write the buffer "sketches", and "members" in the order of "movable"."""
    problem, buffers, sizes = recorder.problem, recorder.buffers, sequences.sizes(recorder)
    count, rows = sequences.count(problem), _TILE_CHANNELS // recorder.dim
    tokens = Operand.of(problem.q), Operand.of(problem.k), buffers["movable"]
    tile = {"ROWS": rows // 2, "CHANNELS": problem.head_dim, "DIM": recorder.dim}
    basis = buffers["directions"], buffers["origins"]
    recorder.launch(
        find_directions,
        count,
        *(buffers["samples"], buffers["band_masses"], *basis, *sizes),
        ROWS=16 if recorder.device.is_radeon else rows,
        DIM=recorder.dim,
        DEPTH=recorder.device.depth(recorder.dim),
        num_warps=max(8, recorder.dim // 16) if recorder.device.is_radeon else 4,
        num_stages=1,
    )
    tiles = cdiv(sequences.longest(problem), tile["ROWS"])
    results = buffers["sketches"], buffers["members"]
    recorder.launch(sketch_tokens, count * tiles, *tokens, *basis, *results, tiles, *sizes, **tile)


@triton.jit
def _mean(sample: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    total = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, SAMPLES, ROWS):
        total += load_sample(sample, 1, start + tl.arange(0, ROWS), DIM)
    return tl.sum(total, 0) / SAMPLES


@triton.jit
def _inverse_factor(gram: tl.tensor) -> tl.tensor:
    """The inverse of its upper Cholesky factor."""
    columns = tl.arange(0, SIZE)
    diagonal = columns[:, None] == columns[None, :]
    gram, result = tl.where(diagonal, gram * (1 + _RIDGE) + _TINY, gram), diagonal.to(tl.float32)
    for j in range(SIZE):
        is_pivot = columns == j
        row = tl.sum(tl.where(is_pivot[:, None], gram, 0.0), 0)
        inverse = tl.rsqrt(tl.maximum(tl.sum(tl.where(is_pivot, row, 0.0)), _TINY))
        row = tl.where(columns > j, row * inverse, 0.0)
        column = tl.sum(tl.where(is_pivot[None, :], result, 0.0), 1)[:, None] * inverse
        result = tl.where(is_pivot[None, :], column, result - column * row[None, :])
        gram -= row[:, None] * row[None, :]
    return result


@triton.jit
def _project(rows: tl.tensor, units: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """`rows @ units`. With a DEPTH, waves share the channels out, so that none holds them all."""
    if DEPTH:
        PARTS: tl.constexpr = units.shape[0] // DEPTH
        parts = rows.reshape(rows.shape[0], PARTS, DEPTH).permute(1, 0, 2)
        scores = tl.sum(tl.dot(parts, units.reshape(PARTS, DEPTH, SIZE)), 0)
    else:
        scores = tl.dot(rows, units)
    return scores


@triton.jit
def _half_step(
    directions: tl.tensor,
    sample: tl.tensor,
    heads: tl.tensor,
    mean: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`rows.T @ orthonormal(rows @ directions)`, for the sample's rows less `mean`."""
    dtype: tl.constexpr = sample.dtype.element_ty
    largest = tl.maximum(tl.max(tl.abs(directions), 0), _TINY)
    units = (directions / (largest * directions.shape[0])[None, :]).to(
        dtype
    )  # fp16 holds the scores
    origin = tl.sum(mean[:, None] * units, 0)
    gram, found = tl.zeros([SIZE, SIZE], tl.float32), tl.zeros(directions.shape, tl.float32)
    totals = tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(0, SAMPLES, ROWS):
        rows = load_sample(sample, heads, start + tl.arange(0, ROWS), directions.shape[0])
        scores = (_project(rows, units, DEPTH) - origin[None, :]).to(dtype)
        gram, found = tl.dot(scores.T, scores, gram), tl.dot(rows.T, scores, found)
        totals += scores
    found -= mean[:, None] * tl.sum(totals, 0)[None, :]
    return tl.dot(found, _inverse_factor(gram), input_precision="ieee")


@triton.jit(do_not_specialize=SIZES)
def find_directions(
    samples: tl.tensor,
    band_masses: tl.tensor,
    all_directions: tl.tensor,
    origins: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Subspace iteration on the scores of a sequence's sample with the other side's.

    A local head is left with no tokens to sort.
    """
    number, group = tl.program_id(0).to(tl.int64), heads_q // heads_k
    own = sequence_of(tl.program_id(0), counts, items, heads_q, heads_k, seq_q, seq_k)
    kv_head = own.batch * heads_k + tl.where(own.is_keys, own.head, own.head // group)
    if is_local(band_masses, kv_head):
        tl.store(counts + number, 0)
        return
    partner = tl.where(own.is_keys, kv_head * group, items * heads_q + kv_head).to(tl.int64)
    partners = tl.where(own.is_keys, group, 1)
    mean = _mean(samples + number * SAMPLES * DIM, ROWS // 2, DIM)
    # What all keys share changes no weight, but what all queries share does.
    other_mean = tl.where(
        own.is_keys, 0.0, _mean(samples + partner * SAMPLES * DIM, ROWS // 2, DIM)
    )

    channels, columns = tl.arange(0, DIM), tl.arange(0, SIZE)
    middles = (2 * columns + 1) * SAMPLES // (2 * SIZE)
    first_rows = load_sample(samples + partner * SAMPLES * DIM, partners, middles, DIM)
    directions = (first_rows - other_mean[None, :]).T
    for step in range(2 * _STEPS):
        is_own = step % 2 == 0
        sample = samples + tl.where(is_own, number, partner) * SAMPLES * DIM
        heads, centre = tl.where(is_own, 1, partners), tl.where(is_own, mean, other_mean)
        directions = _half_step(directions, sample, heads, centre, ROWS, DEPTH)
    directions /= tl.maximum(tl.max(tl.abs(directions)), _TINY)
    rounded = directions.to(samples.dtype.element_ty)
    offsets = channels[:, None] * SIZE + columns[None, :]
    tl.store(all_directions + number * DIM * SIZE + offsets, rounded)
    tl.store(origins + number * SIZE + columns, tl.sum(mean[:, None] * rounded, 0))


@triton.jit(do_not_specialize=("tiles", *SIZES))
def sketch_tokens(
    q: Operand,
    k: Operand,
    movable: tl.tensor,
    all_directions: tl.tensor,
    origins: tl.tensor,
    sketches: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A token that is not finite gets zeros."""
    number, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    own = sequence_of(number, counts, items, heads_q, heads_k, seq_q, seq_k)
    if start >= own.count:
        return
    ranks, columns = start + tl.arange(0, ROWS), tl.arange(0, SIZE)
    inside = ranks < own.count
    tokens = tl.load(movable + own.listed + ranks, inside, 0)
    offsets = tl.arange(0, DIM)[:, None] * SIZE + columns[None, :]
    directions = tl.load(all_directions + number.to(tl.int64) * DIM * SIZE + offsets)
    points = tl.dot(load_own(q, k, own, tokens, CHANNELS, DIM), directions)
    points -= tl.load(origins + number.to(tl.int64) * SIZE + columns)[None, :]
    points = finite_or_zero(points * tl.rsqrt(tl.sum(points * points, 1))[:, None])
    rows = sketches + (own.first + tokens)[:, None] * SIZE
    tl.store(rows + columns[None, :], points, inside[:, None])
    tl.store(members + own.first + ranks, tokens, inside)
