"""Block scores from the true softmax of a few queries of each block."""

import triton
import triton.language as tl

from sparge_rocm._call import MASS_FLOOR, PROBE_ROWS, count_blocks
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import load_rows, load_tokens, real_keys, split_index
from sparge_rocm.backends.triton._plan import GEOMETRY, PROBE_BLOCKS, Buffers, Operand, Plan
from sparge_rocm.backends.triton._reach import reach_of

_ROWS = tl.constexpr(PROBE_ROWS)
_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_FLOOR = tl.constexpr(MASS_FLOOR)
_SPAN = tl.constexpr(16)
"""Key blocks that one program takes."""


def score(plan: Plan, buffers: Buffers) -> None:
    """Write the scores of the visible blocks over `buffers["tiles"]`."""
    call, options = plan.call, plan.call.options
    blocks = {"BLOCK_M": options.block_m, "BLOCK_N": options.block_n}
    for first in range(0, plan.probe_tiles, plan.probe_batch):
        tiles = min(plan.probe_batch, plan.probe_tiles - first)
        plan.device.launch(
            probe_keys,
            tiles * count_blocks(call.blocks_k, _SPAN.value),
            Operand.of(call.q),
            Operand.of(call.k),
            call.key_mask,
            buffers["probe_lse"],
            options.scale,
            first,
            *plan.geometry,
            CHANNELS=call.head_dim,
            DIM=plan.dim,
            **blocks,
            num_warps=4,
            num_stages=2 if plan.device.is_hopper else 1,
        )
        plan.device.launch(
            probe_masses,
            tiles * PROBE_BLOCKS,
            buffers["probe_lse"],
            buffers["tiles"].view(buffers["probe_lse"].dtype),
            first,
            *plan.geometry,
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
    low: tl.tensor,
    high: tl.tensor,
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
    reach = reach_of(batch, tile, seq_q, seq_k, low, high, None, 0, BLOCK_M * _BLOCKS, BLOCK_N)
    start, stop = tl.maximum(reach.start, span * _SPAN), tl.minimum(reach.stop, (span + 1) * _SPAN)
    if start >= stop:
        return
    rows, columns = tl.arange(0, _BLOCKS * _ROWS), tl.arange(0, BLOCK_N)
    queries = tl.minimum(reach.first_query + (2 * rows + 1) * BLOCK_M // (2 * _ROWS), seq_q - 1)
    probes = load_rows(q, batch, head, queries, CHANNELS, DIM)
    places = results + (slot * _BLOCKS + rows // _ROWS) * blocks_k * _ROWS + rows % _ROWS
    log2_scale = scale * _softmax.LOG2_E
    for block in range(start, stop):
        first = tl.cast(block, tl.int32) * BLOCK_N
        inside = first + columns < seq_k
        keys = load_tokens(k, batch, head // group, first, inside, BLOCK_N, CHANNELS, DIM)
        scores = tl.dot(probes, keys.T)
        if key_mask is not None or (block < reach.full_start) | (block >= reach.full_stop):
            real = real_keys(first + columns, seq_k, key_mask, batch, mask_stride)
            scores = _softmax.hide(scores, 1, queries, first, columns, real, seq_k, low, high)[0]
        peak = _softmax.peak_of(scores)
        weights, _decay, top = _softmax.absorb(scores, peak, log2_scale, _softmax.LOWEST, 0)
        tl.store(places + block * _ROWS, top + tl.log2(tl.sum(weights, 1)))


@triton.jit(do_not_specialize=(*GEOMETRY, "first_tile"))
def probe_masses(
    results: tl.tensor,
    scores: tl.tensor,
    first_tile: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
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
    reach = reach_of(0, block, seq_q, seq_k, low, high, None, 0, BLOCK_M, BLOCK_N)
    row = results + tl.program_id(0) * blocks_k * _ROWS + tl.arange(0, _ROWS)[None, :]
    top, total = tl.full([_ROWS], _softmax.LOWEST, tl.float32), tl.zeros([_ROWS], tl.float32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = (start + tl.arange(0, CHUNK))[:, None]
        sums = tl.load(row + columns * _ROWS, columns < reach.stop, float("-inf"))
        new_top = tl.maximum(top, tl.max(sums, 0))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(sums - new_top[None, :]), 0)
        top = new_top
    inverse = tl.where(total == 0, 0.0, 1 / total)
    scores += (head.to(tl.int64) * blocks_q + block) * blocks_k
    for start in range(reach.start, reach.stop, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        sums = tl.load(row + chunk[:, None] * _ROWS, chunk[:, None] < reach.stop, float("-inf"))
        mass = tl.sum(tl.exp2(sums - top[None, :]) * inverse[None, :], 1)
        tl.store(scores + chunk, tl.log(tl.where(mass < _FLOOR, _FLOOR, mass)), chunk < reach.stop)
