"""What the pooled keys add to the probe's masses, to make them each block's need."""

import triton
import triton.language as tl

from sparge_rocm._core import options
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import PROBE_BLOCKS, BlockRecorder
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.predict.probe import probe_totals
from sparge_rocm.backends.triton.request import Request, find_rows, request_at
from sparge_rocm.backends.triton.tiles import (
    load_parts,
    load_queries,
    products,
    query_addresses,
    stepped_products,
    tile_addresses,
)

_ROWS, _PROBES = tl.constexpr(options.SURVEY_ROWS), tl.constexpr(options.PROBE_ROWS)
_WEIGHT = tl.constexpr(options.SURVEY_WEIGHT * options.PROBE_ROWS / options.SURVEY_ROWS)
_TILE_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_BLOCKS = tl.constexpr(4)  # of queries in a program


def run(recorder: BlockRecorder, first: int, tiles: int) -> None:
    """Write the buffers "survey" and "pooled_mass" for so many tiles of probe rows."""
    problem, buffers = recorder.problem, recorder.buffers
    recorder.launch(
        survey_groups,
        tiles * PROBE_BLOCKS // _BLOCKS.value,
        *map(Operand.of, (problem.q, buffers["pooled_k"])),
        *(buffers[f"pooled_{name}"] for name in ("bias", "spread")),
        *(buffers[name] for name in ("probe_lse", "survey", "pooled_mass")),
        *(problem.options.scale, first, problem.seq_q, problem.blocks_k),
        *(buffers["pooled_bias"].shape[2], problem.heads_q, problem.heads_q // problem.heads_k),
        CHANNELS=problem.head_dim,
        DIM=recorder.dim,
        DEPTH=recorder.device.depth(recorder.dim),
        BLOCK_M=problem.options.block_m,
        EACH=problem.options.block_n // options.FILL_GROUP,
        GROUPS=32 if recorder.device.is_radeon else 64,  # in a step
        num_warps=16 if recorder.device.is_radeon else 4,
        num_stages=3 if recorder.device.is_hopper else 1,
    )


@triton.jit
def _score_groups(
    queries: tl.tuple | tl.tensor,  # with a DEPTH, their addresses
    keys: Operand,
    biases: tl.tensor,
    request: Request,
    kv_head: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Raw scores, which have a row for each group if TURNED, and the groups' biases."""
    first = tl.cast(start, tl.int32)
    real = first + tl.arange(0, GROUPS) < count
    bias = tl.load(biases + first + tl.arange(0, GROUPS), real, float("-inf"))
    if DEPTH:
        sources = tile_addresses(keys, request, kv_head, first, GROUPS, DEPTH)
        scores = stepped_products(queries, None, sources, real, CHANNELS, True)
        scores = scores.T if TURNED else scores
    else:
        parts = load_parts(keys, request, kv_head, first, real, GROUPS, CHANNELS, DIM)
        scores = products(parts, queries) if TURNED else products(queries, parts)
    return scores, bias


@triton.jit(do_not_specialize=("first_tile", "seq_q", "blocks_k", "bias_stride", "heads", "group"))
def survey_groups(
    q: Operand,
    pooled_k: Operand,
    pooled_bias: tl.tensor,
    pooled_spread: tl.tensor,
    probe_lse: tl.tensor,
    results: tl.tensor,
    pooled_masses: tl.tensor,
    scale: tl.tensor,
    first_tile: tl.tensor,
    seq_q: tl.tensor,
    blocks_k: tl.tensor,
    bias_stride: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EACH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """One pass finds each query's sum over the groups, and a second adds up the shares of it.

    A probe is among the queries, and its share counts less by the mass that it stands for.
    """
    slot = tl.program_id(0) * _BLOCKS
    tile, blocks_q = first_tile + slot // _TILE_BLOCKS, tl.cdiv(seq_q, BLOCK_M)
    batch, kv_head, top = find_rows(None, tile, heads, group, blocks_q, _TILE_BLOCKS)
    request, top = request_at(None, batch, seq_q, 0), top + slot % _TILE_BLOCKS
    if top // group * BLOCK_M >= seq_q:
        return
    rows = tl.arange(0, _BLOCKS * _ROWS)
    owners, log2_scale = top + rows // _ROWS, scale * softmax.LOG2_E
    tokens = owners // group * BLOCK_M + rows % _ROWS * (BLOCK_M // _ROWS)
    tokens, members = tl.minimum(tokens, seq_q - 1), kv_head * group + owners % group
    if DEPTH:
        queries = query_addresses(q, request, members, tokens, DEPTH)
    else:
        queries = load_queries(q, request, members, tokens, CHANNELS, DIM, True)
    flat_head, groups = (batch * heads // group + kv_head).to(tl.int64), blocks_k * EACH
    biases = pooled_bias + flat_head * bias_stride
    spreads = pooled_spread + flat_head * groups

    row_max = tl.full([_BLOCKS * _ROWS], softmax.LOWEST, tl.float32)
    row_sum = tl.zeros([_BLOCKS * _ROWS], tl.float32)
    for start in range(0, groups, GROUPS):
        scores, bias = _score_groups(
            *(queries, pooled_k, biases, request, kv_head, start, groups),
            *(GROUPS, CHANNELS, DIM, DEPTH, False),
        )
        scores = scores * log2_scale + bias[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(
            tl.exp2(scores - new_max[:, None]), 1
        )
        row_max = new_max

    APART: tl.constexpr = _ROWS // _PROBES
    probes = tl.arange(0, _BLOCKS * _PROBES)
    places = probe_lse + (slot + probes // _PROBES) * blocks_k * _PROBES + probes % _PROBES
    true_max, true_inverse = probe_totals(places[None, :], 0, blocks_k)
    true_max = true_max[:, None].broadcast_to(probes.shape[0], APART).ravel()
    true_inverse = true_inverse[:, None].broadcast_to(probes.shape[0], APART).ravel()
    # Rounding can put a huge pooled score far above the true ones, and exp2 must not overflow.
    filled = tl.exp2(tl.minimum(row_max - true_max, 32.0)) * true_inverse
    filled = tl.where(rows % APART == APART // 2, filled, 0.0)
    weights = _WEIGHT / tl.maximum(row_sum, 1.0)
    slots = slot + tl.arange(0, _BLOCKS)
    tl.store(pooled_masses + slots, tl.sum((filled * row_sum).reshape(_BLOCKS, _ROWS), 1))

    for start in range(0, groups, GROUPS):
        turned, bias = _score_groups(
            *(queries, pooled_k, biases, request, kv_head, start, groups),
            *(GROUPS, CHANNELS, DIM, DEPTH, True),
        )
        turned = turned * log2_scale + bias[:, None]
        numbers = start + tl.arange(0, GROUPS)
        spread = tl.load(spreads + numbers, numbers < groups, 0.0)
        shares = tl.exp2(tl.minimum(turned - row_max[None, :], 0.0))
        shares *= spread[:, None] * weights[None, :] - filled[None, :]
        by_group = tl.sum(shares.reshape(GROUPS, _BLOCKS, _ROWS), 2)
        by_block = tl.sum(by_group.reshape(GROUPS // EACH, EACH, _BLOCKS), 1)
        columns = (start // EACH + tl.arange(0, GROUPS // EACH))[:, None]
        tl.store(results + slots[None, :] * blocks_k + columns, by_block, columns < blocks_k)
