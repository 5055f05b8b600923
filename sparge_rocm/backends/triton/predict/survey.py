"""What the pooled keys add to the probe's masses, to make them each block's need."""

import triton
import triton.language as tl

from sparge_rocm._core import options
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import PROBE_BLOCKS, BlockRecorder
from sparge_rocm.backends.triton.common import Operand, finite_or_zero, load_rows, split_index
from sparge_rocm.backends.triton.predict.probe import probe_totals

_ROWS, _PROBES = tl.constexpr(options.SURVEY_ROWS), tl.constexpr(options.PROBE_ROWS)
_WEIGHT = tl.constexpr(options.SURVEY_WEIGHT * options.PROBE_ROWS / options.SURVEY_ROWS)
_TILE_BLOCKS = tl.constexpr(PROBE_BLOCKS)
_BLOCKS, _GROUPS = tl.constexpr(4), tl.constexpr(64)  # of queries in a program, and keys in a step


def run(recorder: BlockRecorder, first: int, tiles: int) -> None:
    """Write the buffers "survey" and "pooled_mass" for so many tiles of probe rows."""
    problem, buffers = recorder.problem, recorder.buffers
    recorder.launch(
        survey_groups,
        tiles * PROBE_BLOCKS // _BLOCKS.value,
        Operand.of(problem.q),
        *(buffers[f"pooled_{name}"] for name in ("k", "bias", "spread")),
        *(buffers[name] for name in ("probe_lse", "survey", "pooled_mass")),
        *(problem.options.scale, first, problem.seq_q, problem.blocks_k),
        *(buffers["pooled_bias"].shape[2], problem.heads_q, problem.heads_q // problem.heads_k),
        CHANNELS=problem.head_dim,
        DIM=recorder.dim,
        BLOCK_M=problem.options.block_m,
        EACH=problem.options.block_n // options.FILL_GROUP,
        num_stages=3 if recorder.device.is_hopper else 1,
    )


@triton.jit
def _load_groups(
    keys: tl.tensor, biases: tl.tensor, start: tl.tensor, count: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    numbers = start + tl.arange(0, _GROUPS)
    rows = tl.minimum(numbers, count - 1).to(tl.int64)[:, None] * DIM
    bias = tl.load(biases + numbers, numbers < count, float("-inf"))
    return tl.load(keys + rows + tl.arange(0, DIM)), bias


@triton.jit(do_not_specialize=("first_tile", "seq_q", "blocks_k", "bias_stride", "heads", "group"))
def survey_groups(
    q: Operand,
    pooled_k: tl.tensor,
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
    BLOCK_M: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """One pass finds each query's sum over the groups, and a second adds up the shares of it.

    A probe is among the queries, and its share counts less by the mass that it stands for.
    """
    slot, padded = tl.program_id(0) * _BLOCKS, tl.cdiv(seq_q, BLOCK_M * _TILE_BLOCKS) * _TILE_BLOCKS
    batch, head, block = split_index(first_tile * _TILE_BLOCKS + slot, heads, padded)
    if block * BLOCK_M >= seq_q:
        return
    rows, log2_scale = tl.arange(0, _BLOCKS * _ROWS), scale * softmax.LOG2_E
    tokens = tl.minimum(block * BLOCK_M + rows * (BLOCK_M // _ROWS), seq_q - 1)
    queries = finite_or_zero(load_rows(q, batch, head, tokens, CHANNELS, DIM))
    kv_head, groups = ((batch * heads + head) // group).to(tl.int64), blocks_k * EACH
    all_keys, biases = pooled_k + kv_head * groups * DIM, pooled_bias + kv_head * bias_stride

    row_max = tl.full([_BLOCKS * _ROWS], softmax.LOWEST, tl.float32)
    row_sum = tl.zeros([_BLOCKS * _ROWS], tl.float32)
    for start in range(0, groups, _GROUPS):
        keys, bias = _load_groups(all_keys, biases, start, groups, DIM)
        scores = tl.dot(queries, keys.T) * log2_scale + bias[None, :]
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

    for start in range(0, groups, _GROUPS):
        keys, bias = _load_groups(all_keys, biases, start, groups, DIM)
        turned = tl.dot(keys, queries.T) * log2_scale + bias[:, None]
        numbers = start + tl.arange(0, _GROUPS)
        spread = tl.load(pooled_spread + kv_head * groups + numbers, numbers < groups, 0.0)
        shares = tl.exp2(tl.minimum(turned - row_max[None, :], 0.0))
        shares *= spread[:, None] * weights[None, :] - filled[None, :]
        by_group = tl.sum(shares.reshape(_GROUPS, _BLOCKS, _ROWS), 2)
        by_block = tl.sum(by_group.reshape(_GROUPS // EACH, EACH, _BLOCKS), 1)
        columns = (start // EACH + tl.arange(0, _GROUPS // EACH))[:, None]
        tl.store(results + slots[None, :] * blocks_k + columns, by_block, columns < blocks_k)
