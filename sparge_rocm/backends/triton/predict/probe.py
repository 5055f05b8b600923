"""Block scores from the true softmax of a few queries of each block."""

import triton
import triton.language as tl

from sparge_rocm._core.options import FILL_GROUP, MASS_FLOOR, PROBE_ROWS
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    PROBE_BLOCKS,
    BlockRecorder,
)
from sparge_rocm.backends.triton.common import (
    Operand,
    finite_or_zero,
    load_rows,
    load_tokens,
    real_keys,
    split_index,
)
from sparge_rocm.backends.triton.predict.visible import Reach, reach_of

_ROWS = tl.constexpr(PROBE_ROWS)
_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_FLOOR = tl.constexpr(MASS_FLOOR)
_GROUP, _GROUPS = tl.constexpr(FILL_GROUP), tl.constexpr(64)  # keys; groups that a program takes
_MIN_SPAN, _MAX_SPAN = 2, 16
"""Key blocks that one program takes: as many as leave each processor four programs."""


def score_tiles(recorder: BlockRecorder, first: int, tiles: int) -> None:
    """Write the buffer "probe_lse", and any "pooled_lse", for so many tiles of probe rows."""
    problem, options = recorder.problem, recorder.problem.options
    span = tiles * problem.blocks_k // (4 * recorder.device.processors)
    span = max(_MIN_SPAN, min(span, _MAX_SPAN))
    recorder.launch(
        probe_keys,
        tiles * cdiv(problem.blocks_k, span),
        Operand.of(problem.q),
        Operand.of(problem.k),
        problem.key_mask,
        recorder.buffers["probe_lse"],
        options.scale,
        first,
        span,
        *recorder.geometry,
        CHANNELS=problem.head_dim,
        DIM=recorder.dim,
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
        num_warps=4,
        num_stages=2 if recorder.device.is_hopper else 1,
    )
    if "pooled_lse" in recorder.buffers:
        groups, biases = recorder.buffers["pooled_k"].shape[2], recorder.buffers["pooled_bias"]
        recorder.launch(
            probe_groups,
            tiles * cdiv(groups, _GROUPS.value),
            Operand.of(problem.q),
            *(recorder.buffers["pooled_k"], biases, recorder.buffers["pooled_lse"]),
            *(options.scale, first, problem.seq_q, groups, biases.shape[2]),
            *(problem.heads_q, problem.heads_q // problem.heads_k),
            CHANNELS=problem.head_dim,
            DIM=recorder.dim,
            BLOCK_M=options.block_m,
            BLOCK_N=options.block_n,
        )


@triton.jit
def _probe_queries(first_query: tl.tensor, seq_q: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, _BLOCKS * _ROWS)
    return tl.minimum(first_query + (2 * rows + 1) * BLOCK_M // (2 * _ROWS), seq_q - 1)


@triton.jit
def _places(results: tl.tensor, slot: tl.tensor, blocks_k: tl.tensor) -> tl.tensor:
    """Where each probe row of a tile has its result for the first key block."""
    rows = tl.arange(0, _BLOCKS * _ROWS)
    return results + (slot * _BLOCKS + rows // _ROWS) * blocks_k * _ROWS + rows % _ROWS


@triton.jit(do_not_specialize=(*GEOMETRY, "first_tile", "span"))
def probe_keys(
    q: Operand,
    k: Operand,
    key_mask: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    first_tile: tl.tensor,
    span: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """log2 of each probe row's sum of exponentials, over each key block.

    It is NaN for a block with a key that is not finite, whether or not the row sees that key.
    """
    blocks_k = tl.cdiv(seq_k, BLOCK_N)
    slot, _, part = split_index(tl.program_id(0), 1, tl.cdiv(blocks_k, span))
    batch, head, tile = split_index(first_tile + slot, heads, tl.cdiv(seq_q, BLOCK_M * _BLOCKS))
    reach = reach_of(
        batch, tile, seq_q, seq_k, min_offset, max_offset, None, 0, BLOCK_M * _BLOCKS, BLOCK_N
    )
    start, stop = tl.maximum(reach.start, part * span), tl.minimum(reach.stop, (part + 1) * span)
    if start >= stop:
        return
    queries, columns = _probe_queries(reach.first_query, seq_q, BLOCK_M), tl.arange(0, BLOCK_N)
    probes = finite_or_zero(load_rows(q, batch, head, queries, CHANNELS, DIM))
    places = _places(results, slot, blocks_k)
    log2_scale = scale * softmax.LOG2_E
    for block in range(start, stop):
        first = tl.cast(block, tl.int32) * BLOCK_N
        real = real_keys(first + columns, seq_k, key_mask, batch, mask_stride)
        keys = load_tokens(k, batch, head // group, first, real, BLOCK_N, CHANNELS, DIM)
        scores = tl.dot(probes, keys.T)
        zero_or_nan = tl.sum(scores * 0.0, 1)
        if key_mask is not None or (block < reach.full_start) | (block >= reach.full_stop):
            scores = softmax.apply_mask(
                scores, 1, queries, first, columns, real, seq_k, min_offset, max_offset
            )[0]
        tile_max = softmax.max_of(scores)
        weights, _rescale, row_max = softmax.online_softmax(
            scores, tile_max, log2_scale, softmax.LOWEST, 0
        )
        tl.store(places + block * _ROWS, row_max + tl.log2(tl.sum(weights, 1)) + zero_or_nan)


@triton.jit(do_not_specialize=("first_tile", "seq_q", "groups", "bias_stride", "heads", "group"))
def probe_groups(
    q: Operand,
    pooled_k: tl.tensor,
    biases: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    first_tile: tl.tensor,
    seq_q: tl.tensor,
    groups: tl.tensor,
    bias_stride: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """As `probe_keys`, over the pooled keys that would stand in for each block."""
    EACH: tl.constexpr = BLOCK_N // _GROUP
    slot, _, part = split_index(tl.program_id(0), 1, tl.cdiv(groups, _GROUPS))
    batch, head, tile = split_index(first_tile + slot, heads, tl.cdiv(seq_q, BLOCK_M * _BLOCKS))
    queries = _probe_queries(tile * BLOCK_M * _BLOCKS, seq_q, BLOCK_M)
    probes = finite_or_zero(load_rows(q, batch, head, queries, CHANNELS, DIM))
    kv_head = ((batch * heads + head) // group).to(tl.int64)
    numbers = tl.minimum(part * _GROUPS + tl.arange(0, _GROUPS), groups - 1)
    keys = tl.load(pooled_k + (kv_head * groups + numbers)[:, None] * DIM + tl.arange(0, DIM))
    bias = tl.load(biases + kv_head * bias_stride + numbers)
    scores = tl.dot(probes, keys.T) * (scale * softmax.LOG2_E) + bias[None, :]
    scores = scores.reshape(_BLOCKS * _ROWS, _GROUPS // EACH, EACH)
    largest = tl.maximum(tl.max(scores, 2), softmax.LOWEST)
    lse = largest + tl.log2(tl.sum(tl.exp2(scores - largest[:, :, None]), 2))
    blocks = (part * (_GROUPS // EACH) + tl.arange(0, _GROUPS // EACH))[None, :]
    places = _places(results, slot, groups // EACH)[:, None] + blocks * _ROWS
    tl.store(places, lse, blocks < groups // EACH)


@triton.jit
def write_masses(
    results: tl.tensor, pooled: tl.tensor, scores: tl.tensor, reach: Reach, blocks_k: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This program's row of blocks: normalise each probe row over the keys, and add them up.

    With `pooled`, a score is the mass that fill would miss. The results are then the number of
    blocks over which the mass is spread, and the mass of all pooled keys.
    """
    CHUNK: tl.constexpr = 128
    first = tl.program_id(0) * blocks_k * _ROWS
    squares, all_filled = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    row = results + first + tl.arange(0, _ROWS)[None, :]
    row_max, row_sum = tl.full([_ROWS], softmax.LOWEST, tl.float32), tl.zeros([_ROWS], tl.float32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = (start + tl.arange(0, CHUNK))[:, None]
        sums = tl.load(row + columns * _ROWS, columns < reach.stop, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(sums, 0))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(sums - new_max[None, :]), 0)
        row_max = new_max
    inverse = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    for start in range(reach.start, reach.stop, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        sums = tl.load(row + chunk[:, None] * _ROWS, chunk[:, None] < reach.stop, float("-inf"))
        mass = tl.sum(tl.exp2(sums - row_max[None, :]) * inverse[None, :], 1)
        if pooled is None:
            score = tl.log(tl.where(mass < _FLOOR, _FLOOR, mass))
        else:
            places = pooled + first + chunk[:, None] * _ROWS + tl.arange(0, _ROWS)[None, :]
            sums = tl.load(places, chunk[:, None] < reach.stop, float("-inf"))
            filled = tl.sum(tl.exp2(sums - row_max[None, :]) * inverse[None, :], 1)
            score, squares, all_filled = mass - filled, squares + mass * mass, all_filled + filled
        tl.store(scores + chunk, score, chunk < reach.stop)
    return _ROWS * _ROWS / tl.sum(squares), tl.sum(all_filled)
