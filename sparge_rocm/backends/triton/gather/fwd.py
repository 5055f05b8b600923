"""The portable forward kernel: a tile of rows walks a list of keys, or its split of one."""

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, program_index, token_pointer
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.gather import cache, common, split_kv
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Params, Rows, Shape
from sparge_rocm.backends.triton.gather.common import unsupported as unsupported
from sparge_rocm.backends.triton.gather.config import forward_config
from sparge_rocm.backends.triton.softmax import State

_HIDDEN = tl.constexpr(float("-inf"))
_MIN_KEYS = 16  # the matrix instructions take no fewer
_MAX_SCORES = 128 * 256
_MAX_GATHERED = 128 * 1024


def plan(problem: GatherProblem) -> Plan:
    given, device = problem.options.tile, device_for(problem.q)
    keys = given.tile_n and max(given.tile_n, _MIN_KEYS)
    if (
        common.padded_rows(given.tile_m) * keys > _MAX_SCORES
        or keys * problem.widest > _MAX_GATHERED
    ):
        # Compiling a tile so large would take minutes, and be of no use.
        raise _too_large(problem, device, "registers")
    return split_kv.plan(
        problem, forward_config(problem, device, given._replace(tile_n=keys)), _attend
    )


def _attend(
    recorder: GatherRecorder, tile: TileConfig, out: torch.Tensor, lse: torch.Tensor
) -> None:
    problem, device = recorder.problem, recorder.device
    try:
        common.launch(
            recorder,
            tile,
            gather_fwd,
            common.count_programs(problem, tile) * tile.num_splits,
            *common.arguments(recorder, tile, lse),
            tile.num_splits,
            *cache.scales(problem),
            Operand.of(out),
            lse,
            common.shape_of(problem, device, tile),
            folds=True,
        )
    except OutOfResources as error:
        if not problem.options.tile.tile_n:
            raise
        need = f"{error.name} ({error.required} bytes, where the limit is {error.limit})"
        raise _too_large(problem, device, need) from None


def _too_large(problem: GatherProblem, device: Device, need: str) -> ValueError:
    tile = problem.options.tile
    return ValueError(
        f"kernel_configs with TILE_H={tile.tile_m} and TILE_N={tile.tile_n} needs more {need} than "
        f"{device.name} has at a head size of {problem.widest}; use smaller tiles, or None"
    )


@triton.jit(do_not_specialize=(*GEOMETRY, "num_splits"))
def gather_fwd(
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
    k_scale: Operand,
    v_scale: Operand,
    k_token_scales: Operand,
    v_token_scales: Operand,
    out: Operand,
    lse: tl.tensor,
    S: Shape,
) -> None:
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
    )
    job, split = (
        common.job_at(program_index() // num_splits, p, S.run_length),
        program_index() % num_splits,
    )
    rows = common.rows_at(tl.arange(0, S.tile_m), job, p)
    batch = job.batch
    scale = scale * softmax.LOG2_E
    own = batch, rows.heads, rows.queries, rows.real
    DTYPE: tl.constexpr = q.data.dtype.element_ty  # of the products
    if len(S.stepped) == 0:
        q_parts = common.load_scored(q, q_pe, *own, S)
    state = empty_state(S)
    span = tl.cdiv(job.slots, num_splits * S.tile_n) * S.tile_n
    for slot in range(split * span, tl.minimum((split + 1) * span, job.slots), S.tile_n):
        keys, live = common.keys_at(slot, tl.arange(0, S.tile_n), job, p, S.run_length)
        listed = batch, job.kv_head, keys, live
        if len(S.stepped) == 0:
            k_parts = cache.load(k, k_token_scales, listed, DTYPE, S.k_parts)
            scores = cache.scores(q_parts, k_parts, k, k_pe, k_scale, listed, S)
        else:
            scores = cache.stepped_scores(q, q_pe, own, k, k_pe, listed, S, k_scale, k_token_scales)
            k_parts = cache.load(k, k_token_scales, listed, DTYPE, S.k_parts)  # if they are V's
        scores = common.nan_if_infinite(scores)
        if softcap is not None:
            scores, _ = softmax.cap(scores, scale, softcap)
        (scores,) = common.apply_mask(
            (scores,), _HIDDEN, slot, live, rows.queries, job, p, S.run_length
        )
        state = add_tile(state, scores, scale, k_parts, v, v_token_scales, listed, S)
    lses = Operand(lse, lse_batch, lse_head, lse_token)
    if v_scale is not None:
        factor = cache.head_scale(v_scale, job.kv_head)
        state = State([part * factor for part in state.acc], state.row_max, state.row_sum)
    store_state(state, out, lses, batch * num_splits + split, rows, S)


@triton.jit
def empty_state(S: Shape) -> State:
    """Its `acc` is a tuple of parts."""
    acc: tl.tuple = ()
    for i in tl.static_range(len(S.v_parts)):
        acc += (tl.zeros([S.tile_m, S.v_parts[i].width], tl.float32),)
    return State(
        acc, tl.full([S.tile_m], softmax.LOWEST, tl.float32), tl.zeros([S.tile_m], tl.float32)
    )


@triton.jit
def add_tile(
    state: State,
    scores: tl.tensor,
    scale: tl.tensor,
    k_parts: tl.tuple,
    v: Operand,
    v_token_scales: Operand,
    listed: tl.tuple,
    S: Shape,
) -> State:
    weights, rescale, row_max = softmax.online_softmax(
        scores, softmax.max_of(scores), scale, state.row_max, 0
    )
    row_sum = state.row_sum * rescale + tl.sum(weights, 1)
    weights = weights.to(k_parts[0].dtype)
    v_parts = (
        k_parts if S.v_is_k else cache.load(v, v_token_scales, listed, weights.dtype, S.v_parts)
    )
    acc: tl.tuple = ()
    for i in tl.static_range(len(state.acc)):
        acc += (tl.dot(weights, v_parts[i], state.acc[i] * rescale[:, None]),)
    return State(acc, row_max, row_sum)


@triton.jit
def store_state(
    state: State, out: Operand, lse: Operand, item: tl.tensor, rows: Rows, S: Shape
) -> None:
    results: tl.tuple = ()
    for i in tl.static_range(len(state.acc)):
        result, row_lse = common.finish(state.acc[i], state.row_max, state.row_sum)
        results += (result,)
    common.store_parts(out, item, rows, results, 0, S.v_parts)
    tl.store(token_pointer(lse, item, rows.heads, rows.queries), row_lse, rows.real)
