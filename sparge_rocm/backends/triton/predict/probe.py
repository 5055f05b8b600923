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
)
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.predict.visible import Reach, reach_of
from sparge_rocm.backends.triton.request import Ragged, find_rows, request_at, scale_of
from sparge_rocm.backends.triton.tiles import (
    Cache,
    load_parts,
    load_queries,
    products,
    query_addresses,
    readable,
    stepped_products,
    tile_addresses,
)

_ROWS = tl.constexpr(PROBE_ROWS)
_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_FLOOR = tl.constexpr(MASS_FLOOR)
_CHUNK = tl.constexpr(128)
_MIN_SPAN, _MAX_SPAN = 2, 16
"""Key blocks that one program takes: as many as leave each processor four programs."""


def score_tiles(recorder: BlockRecorder, first: int, tiles: int) -> None:
    """Write the buffer "probe_lse" for so many tiles of probe rows."""
    problem, options = recorder.problem, recorder.problem.options
    span = tiles * problem.blocks_k // (4 * recorder.device.processors)
    span = max(_MIN_SPAN, min(span, _MAX_SPAN))
    recorder.launch(
        probe_keys,
        tiles * cdiv(problem.blocks_k, span),
        recorder.operand(problem.q),
        recorder.operand(problem.k),
        recorder.ragged,
        problem.key_mask,
        recorder.buffers["probe_lse"],
        recorder.softcap,
        options.scale,
        first,
        span,
        *recorder.geometry,
        CHANNELS=problem.head_dim,
        DIM=recorder.dim,
        DEPTH=recorder.device.depth(4 * recorder.dim),  # a whole block's keys leave little room
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
        num_warps=16 if recorder.device.is_radeon else 4,
        num_stages=2 if recorder.device.is_hopper else 1,
    )


@triton.jit(do_not_specialize=(*GEOMETRY, "first_tile", "span"))
def probe_keys(
    q: Operand,
    k: Operand | Cache,
    ragged: Ragged,
    key_mask: tl.tensor,
    results: tl.tensor,
    softcap: tl.tensor,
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
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """log2 of each probe row's sum of exponentials, over each key block.

    It is NaN for a block with a key that is not finite, whether or not the row sees that key.
    """
    blocks_q, blocks_k = tl.cdiv(seq_q, BLOCK_M), tl.cdiv(seq_k, BLOCK_N)
    slot, part = (
        tl.program_id(0) // tl.cdiv(blocks_k, span),
        tl.program_id(0) % tl.cdiv(blocks_k, span),
    )
    batch, kv_head, top = find_rows(ragged, first_tile + slot, heads, group, blocks_q, _BLOCKS)
    request = request_at(ragged, batch, seq_q, seq_k, min_offset, max_offset)
    _, _, _, seq_q, seq_k, min_offset, max_offset = request
    first_query, stop_query = top // group * BLOCK_M, tl.cdiv(top + _BLOCKS, group) * BLOCK_M
    reach = reach_of(request, first_query, stop_query, None, 0, BLOCK_N)
    start, stop = tl.maximum(reach.start, part * span), tl.minimum(reach.stop, (part + 1) * span)
    if start >= stop:
        return
    rows, columns = tl.arange(0, _BLOCKS * _ROWS), tl.arange(0, BLOCK_N)
    numbers, within = top + rows // _ROWS, (2 * (rows % _ROWS) + 1) * BLOCK_M // (2 * _ROWS)
    queries = tl.minimum(numbers // group * BLOCK_M + within, seq_q - 1)
    members = kv_head * group + numbers % group
    if DEPTH:
        probes = query_addresses(q, request, members, queries, DEPTH)
    else:
        probes = load_queries(q, request, members, queries, CHANNELS, DIM, True)
    places = results + (slot * _BLOCKS + rows // _ROWS) * blocks_k * _ROWS + rows % _ROWS
    log2_scale = scale_of(ragged, kv_head, scale) * softmax.LOG2_E
    for block in range(start, stop):
        first = tl.cast(block, tl.int32) * BLOCK_N
        real = readable(k, request, first + columns, seq_k, key_mask, mask_stride)
        if DEPTH:
            keys = tile_addresses(k, request, kv_head, first, BLOCK_N, DEPTH)
            scores = stepped_products(probes, None, keys, real, CHANNELS, True)
        else:
            keys = load_parts(k, request, kv_head, first, real, BLOCK_N, CHANNELS, DIM)
            scores = products(probes, keys)
        zero_or_nan = tl.sum(scores * 0.0, 1)
        if softcap is not None:
            scores = softmax.cap(scores, log2_scale, softcap)[0]
        if key_mask is not None or (block < reach.full_start) | (block >= reach.full_stop):
            scores = softmax.apply_mask(
                scores, 1, queries, first, columns, real, seq_k, min_offset, max_offset
            )[0]
        tile_max = softmax.max_of(scores)
        weights, _rescale, row_max = softmax.online_softmax(
            scores, tile_max, log2_scale, softmax.LOWEST, 0
        )
        tl.store(places + block * _ROWS, row_max + tl.log2(tl.sum(weights, 1)) + zero_or_nan)


@triton.jit
def probe_totals(row: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Probe rows' largest result in these key blocks, and 1 over their sum relative to it.

    `row` is [1, n] pointers to their results for the first block.
    """
    row_max = tl.full([row.shape[1]], softmax.LOWEST, tl.float32)
    row_sum = tl.zeros([row.shape[1]], tl.float32)
    for first in range(start, stop, _CHUNK):
        columns = (first + tl.arange(0, _CHUNK))[:, None]
        sums = tl.load(row + columns * _ROWS, columns < stop, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(sums, 0))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(sums - new_max[None, :]), 0)
        row_max = new_max
    return row_max, tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def write_masses(
    results: tl.tensor, survey: tl.tensor, scores: tl.tensor, reach: Reach, blocks_k: tl.tensor
) -> tl.tensor:
    """This program's row of blocks: normalise each probe row over the keys, and add them up.

    With `survey`, a score is the block's need. Returns over how many blocks the mass is spread.
    """
    first, squares = tl.program_id(0) * blocks_k, tl.zeros([_CHUNK], tl.float32)
    row = results + first * _ROWS + tl.arange(0, _ROWS)[None, :]
    row_max, inverse = probe_totals(row, reach.start, reach.stop)
    for start in range(reach.start, reach.stop, _CHUNK):
        chunk = start + tl.arange(0, _CHUNK)
        sums = tl.load(row + chunk[:, None] * _ROWS, chunk[:, None] < reach.stop, float("-inf"))
        mass = tl.sum(tl.exp2(sums - row_max[None, :]) * inverse[None, :], 1)
        if survey is None:
            score = tl.log(tl.where(mass < _FLOOR, _FLOOR, mass))
        else:
            score = mass + tl.load(survey + first + chunk, chunk < reach.stop)
        squares += mass * mass
        tl.store(scores + chunk, score, chunk < reach.stop)
    return _ROWS * _ROWS / tl.sum(squares)
