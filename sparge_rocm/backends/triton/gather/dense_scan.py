"""Lists that hold much of a short sequence: neighbouring queries walk all of its keys together.

With few heads, gathering is bound by the cache's bandwidth, since every query loads its own keys.
Here a program first tallies how often each of its queries lists each key. The log of that count
then biases the scores, and a key is loaded once for all the queries.
"""

import math

import torch
import triton
import triton.language as tl

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.gather import common, fwd, split_kv
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Job, Params, Shape
from sparge_rocm.backends.triton.softmax import State

_ROWS = 128
_MAX_CHANNELS = 192
_MIN_ENTRIES = 2**19  # with fewer, it saves less than its second launch costs
_MAX_KEYS = 2**20  # offsets in a tally are 32-bit
_CELLS = tl.constexpr(8192)  # of the tally, in one step


def unsupported(problem: GatherProblem) -> str | None:
    """The lists must hold 40% of the keys, or 80% for 32 heads. That also bounds the tally."""
    if reason := common.unsupported_or_fp8(problem):
        return reason
    index, options, group, device = (
        problem.key_index,
        problem.options,
        problem.group,
        device_for(problem.q),
    )
    plain = index.groups is None and index.group_size == index.run_length == 1
    if not plain or options.softcap or options.tile != TileConfig():
        return "it takes one plain list for each query, and chooses its own tile"
    if not (device.is_hopper or device.is_amd) or device.is_radeon:
        return f"its tile does not fit {device.name}"
    if group not in (4, 8, 16, 32) or problem.widest > _MAX_CHANNELS or problem.v.shape[3] > _ROWS:
        return "it takes 4 to 32 narrow heads for each KV head"
    keys = problem.max_seq_k
    if keys * max(group, 16) > 40 * problem.index_shape[3] or keys > _MAX_KEYS:
        return "the lists hold too few of the keys"
    if problem.q.shape[2] * group < _ROWS or math.prod(problem.index_shape) < _MIN_ENTRIES:
        return "the call is too small"
    return None


def plan(problem: GatherProblem) -> Plan:
    tile = _tile_config(problem, device_for(problem.q))
    # Each program's tally of its split of the keys: a row for each query, and one for them all.
    span = cdiv(problem.max_seq_k, tile.num_splits * tile.tile_n) * tile.tile_n
    shape = _count_programs(problem, tile) * tile.num_splits, tile.tile_m // problem.group + 1, span
    return split_kv.plan(problem, tile, _attend, {"tallies": Buffer(shape, torch.float32)})


def _tile_config(problem: GatherProblem, device: Device) -> TileConfig:
    tile = TileConfig(_ROWS, 32, 1, 4, 1) if device.is_amd else TileConfig(_ROWS, 64, 1, 8, 5)
    idle = device.processors // _count_programs(problem, tile)
    return tile._replace(num_splits=max(1, min(idle, problem.k.shape[2] // (4 * tile.tile_n))))


def _attend(
    recorder: GatherRecorder, tile: TileConfig, out: torch.Tensor, lse: torch.Tensor
) -> None:
    problem, tallies = recorder.problem, recorder.buffers["tallies"]
    common.launch(
        recorder,
        tile,
        dense_scan,
        len(tallies),
        *common.arguments(recorder, tile, lse),
        tile.num_splits,
        Operand.of(out),
        lse,
        tallies,
        common.shape_of(problem, recorder.device, tile),
        tile.tile_m // problem.group,
    )


def _count_programs(problem: GatherProblem, tile: TileConfig) -> int:
    return problem.k.shape[:2].numel() * cdiv(problem.q.shape[2] * problem.group, tile.tile_m)


@triton.jit(do_not_specialize=(*GEOMETRY, "num_splits"))
def dense_scan(
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    indices: tl.tensor,
    groups: tl.tensor,
    query_bits: tl.tensor,
    box_ids: tl.tensor,
    boxes: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    num_groups: tl.tensor,
    group_size: tl.tensor,
    tile_rows: tl.tensor,
    width: tl.tensor,
    diagonal: tl.tensor,
    indices_batch: tl.tensor,
    indices_group: tl.tensor,
    indices_head: tl.tensor,
    lse_batch: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    num_splits: tl.tensor,
    out: Operand,
    lse: tl.tensor,
    tallies: tl.tensor,
    S: Shape,
    QUERIES: tl.constexpr,
) -> None:
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group),
        *(tl.cdiv(seq_q, QUERIES), QUERIES, tile_rows, width, diagonal, indices_batch),
        *(indices_group.to(tl.int64) * QUERIES, indices_head),
    )
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # causal: the longest walks start first
    job, split = common.job_at(index // num_splits, p, 1), index % num_splits
    rows, batch = common.rows_at(tl.arange(0, S.tile_m), job, p), job.batch
    scale = scale * softmax.LOG2_E
    q_parts = common.load_scored(q, q_pe, batch, rows.heads, rows.queries, rows.real, S)

    end = tl.maximum(tl.minimum(seq_k, job.stop + diagonal), 0)
    span = tl.cdiv(end, num_splits * S.tile_n) * S.tile_n
    room = tl.cdiv(seq_k, num_splits * S.tile_n) * S.tile_n
    tally = tallies + index.to(tl.int64) * (QUERIES + 1) * room
    first = split * span
    sees = _tally(tally, first, span, job, p, indices_group, scale, QUERIES)

    state, columns = fwd.empty_state(S), tl.arange(0, S.tile_n)
    biases = tally + tl.arange(0, QUERIES)[:, None] * span + columns
    for at in range(0, tl.minimum(span, end - first), S.tile_n):
        keys, live = first + at + columns, tl.load(tally + QUERIES * span + at + columns) != 0
        k_parts = common.load_scored(k, k_pe, batch, job.kv_head, keys, live, S)
        scores = common.products(q_parts, k_parts).reshape(QUERIES, S.tile_m // QUERIES, S.tile_n)
        scores = (scores + tl.load(biases + at)[:, None, :]).reshape(S.tile_m, S.tile_n)
        listed = batch, job.kv_head, keys, live
        state = fwd.add_tile(state, scores, scale, k_parts, v, None, listed, S)
    # A bias of -inf hides only a finite score, and is no different from a score of -inf.
    sees = sees[:, None].broadcast_to(QUERIES, S.tile_m // QUERIES).reshape(S.tile_m)
    state = State(state.acc, state.row_max, common.checked_sum(state.row_sum, sees))
    lses = Operand(lse, lse_batch, lse_head, lse_token)
    fwd.store_state(state, out, lses, batch * num_splits + split, rows, S)


@triton.jit
def _tally(
    tally: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    job: Job,
    p: Params,
    list_stride: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """For `span` keys from `first` on: each query's raw bias, then whether any lists the key.

    Returns whether each query lists any of them.
    """
    STEP: tl.constexpr = _CELLS // QUERIES
    rows, columns = tally + tl.arange(0, QUERIES)[:, None] * span, tl.arange(0, STEP)
    for at in range(0, span, STEP):
        tl.store(rows + at + columns, 0.0, (at + columns < span)[None, :])
    tl.debug_barrier()
    # As one vector, the entries need not change threads between their load and their atomic add.
    owners, entries = tl.arange(0, _CELLS) // STEP, tl.arange(0, _CELLS) % STEP
    lists, queries = p.indices + job.offset + owners.to(tl.int64) * list_stride, job.first + owners
    stop = tl.minimum(tl.minimum(first + span, p.seq_k), queries + p.diagonal + 1)
    for at in range(0, p.width, STEP):
        keys = tl.load(lists + at + entries, (at + entries < p.width) & (queries < job.stop), -1)
        mine = (keys >= first) & (keys < stop)
        tl.atomic_add(tally + (owners * span + keys.to(tl.int32) - first), 1.0, mine, sem="relaxed")
    tl.debug_barrier()
    listed = tl.zeros([QUERIES], tl.float32)
    for at in range(0, span, STEP):
        inside = at + columns < span
        counts = tl.load(rows + at + columns, inside[None, :], 0.0, volatile=True)
        listed += tl.sum(counts, 1)
        most, biases = tl.max(counts, 0), tl.where(counts == 0, float("-inf"), 0.0)
        if tl.max(most) > 1:  # duplicates are rare, and logarithms slow
            biases = tl.log2(counts) * (1 / scale)
        tl.store(tally + QUERIES * span + at + columns, most, inside)
        tl.store(rows + at + columns, biases, inside[None, :])
    tl.debug_barrier()
    return listed > 0
