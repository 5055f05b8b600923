"""Block scores from the true softmax of a few queries of each block."""

import triton
import triton.language as tl

from sparge_rocm._core.options import MASS_FLOOR, PROBE_ROWS
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    PROBE_BLOCKS,
    BlockRecorder,
    probe_tiles,
)
from sparge_rocm.backends.triton.common import (
    Operand,
    load_rows,
    load_tokens,
    real_keys,
    split_index,
)
from sparge_rocm.backends.triton.predict.visible import reach_of

_ROWS = tl.constexpr(PROBE_ROWS)
_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_FLOOR = tl.constexpr(MASS_FLOOR)
_SPAN = tl.constexpr(16)
"""Key blocks that one program takes."""


def score(recorder: BlockRecorder) -> None:
    """Write the scores of the visible blocks over `recorder.buffers["indices"]`."""
    problem, options = recorder.problem, recorder.problem.options
    blocks = {"BLOCK_M": options.block_m, "BLOCK_N": options.block_n}
    count, at_once = probe_tiles(problem)
    for first in range(0, count, at_once):
        tiles = min(at_once, count - first)
        recorder.launch(
            probe_keys,
            tiles * cdiv(problem.blocks_k, _SPAN.value),
            Operand.of(problem.q),
            Operand.of(problem.k),
            problem.key_mask,
            recorder.buffers["probe_lse"],
            options.scale,
            first,
            *recorder.geometry,
            CHANNELS=problem.head_dim,
            DIM=recorder.dim,
            **blocks,
            num_warps=4,
            num_stages=2 if recorder.device.is_hopper else 1,
        )
        recorder.launch(
            probe_masses,
            tiles * PROBE_BLOCKS,
            recorder.buffers["probe_lse"],
            recorder.buffers["indices"].view(recorder.buffers["probe_lse"].dtype),
            first,
            *recorder.geometry,
            **blocks,
            num_warps=1,
        )


@triton.jit(do_not_specialize=(*GEOMETRY, "first_tile"))
def probe_keys(
    q: Operand,
    k: Operand,
    key_mask: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    first_tile: tl.tensor,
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
    """log2 of each probe row's sum of exponentials, over each key block."""
    blocks_k = tl.cdiv(seq_k, BLOCK_N)
    slot, _, span = split_index(tl.program_id(0), 1, tl.cdiv(blocks_k, _SPAN))
    batch, head, tile = split_index(first_tile + slot, heads, tl.cdiv(seq_q, BLOCK_M * _BLOCKS))
    reach = reach_of(
        batch, tile, seq_q, seq_k, min_offset, max_offset, None, 0, BLOCK_M * _BLOCKS, BLOCK_N
    )
    start, stop = tl.maximum(reach.start, span * _SPAN), tl.minimum(reach.stop, (span + 1) * _SPAN)
    if start >= stop:
        return
    rows, columns = tl.arange(0, _BLOCKS * _ROWS), tl.arange(0, BLOCK_N)
    queries = tl.minimum(reach.first_query + (2 * rows + 1) * BLOCK_M // (2 * _ROWS), seq_q - 1)
    probes = load_rows(q, batch, head, queries, CHANNELS, DIM)
    places = results + (slot * _BLOCKS + rows // _ROWS) * blocks_k * _ROWS + rows % _ROWS
    log2_scale = scale * softmax.LOG2_E
    for block in range(start, stop):
        first = tl.cast(block, tl.int32) * BLOCK_N
        inside = first + columns < seq_k
        keys = load_tokens(k, batch, head // group, first, inside, BLOCK_N, CHANNELS, DIM)
        scores = tl.dot(probes, keys.T)
        if key_mask is not None or (block < reach.full_start) | (block >= reach.full_stop):
            real = real_keys(first + columns, seq_k, key_mask, batch, mask_stride)
            scores = softmax.apply_mask(
                scores, 1, queries, first, columns, real, seq_k, min_offset, max_offset
            )[0]
        tile_max = softmax.max_of(scores)
        weights, _rescale, row_max = softmax.online_softmax(
            scores, tile_max, log2_scale, softmax.LOWEST, 0
        )
        tl.store(places + block * _ROWS, row_max + tl.log2(tl.sum(weights, 1)))


@triton.jit(do_not_specialize=(*GEOMETRY, "first_tile"))
def probe_masses(
    results: tl.tensor,
    scores: tl.tensor,
    first_tile: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One row of blocks: normalise each probe row over the key blocks, and add them up."""
    CHUNK: tl.constexpr = 128
    blocks_q, blocks_k = tl.cdiv(seq_q, BLOCK_M), tl.cdiv(seq_k, BLOCK_N)
    index = first_tile * _BLOCKS + tl.program_id(0)
    head, _, block = split_index(index, 1, tl.cdiv(blocks_q, _BLOCKS) * _BLOCKS)
    if block >= blocks_q:
        return
    reach = reach_of(0, block, seq_q, seq_k, min_offset, max_offset, None, 0, BLOCK_M, BLOCK_N)
    row = results + tl.program_id(0) * blocks_k * _ROWS + tl.arange(0, _ROWS)[None, :]
    row_max, row_sum = tl.full([_ROWS], softmax.LOWEST, tl.float32), tl.zeros([_ROWS], tl.float32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = (start + tl.arange(0, CHUNK))[:, None]
        sums = tl.load(row + columns * _ROWS, columns < reach.stop, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(sums, 0))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(sums - new_max[None, :]), 0)
        row_max = new_max
    inverse = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    scores += (head.to(tl.int64) * blocks_q + block) * blocks_k
    for start in range(reach.start, reach.stop, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        sums = tl.load(row + chunk[:, None] * _ROWS, chunk[:, None] < reach.stop, float("-inf"))
        mass = tl.sum(tl.exp2(sums - row_max[None, :]) * inverse[None, :], 1)
        tl.store(scores + chunk, tl.log(tl.where(mass < _FLOOR, _FLOOR, mass)), chunk < reach.stop)
