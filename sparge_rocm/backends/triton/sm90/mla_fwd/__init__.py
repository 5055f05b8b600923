"""Token-level selection on Hopper: a persistent Gluon kernel for wide heads, 64 rows at a time.

One program runs on each multiprocessor, in three roles of one warpgroup each. The producer gathers
rows into a ring. The QK consumer holds Q and turns each tile of keys into weights. The PV consumer
multiplies the weights by the values.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import Operand, is_aligned
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.gather import split_kv
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Params
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.mla_fwd.layout import STRIP, TILE, Slots, Work, is_wide
from sparge_rocm.backends.triton.sm90.mla_fwd.producer import load
from sparge_rocm.backends.triton.sm90.mla_fwd.pv_consumer import accumulate
from sparge_rocm.backends.triton.sm90.mla_fwd.qk_consumer import score

_TILE = TileConfig(64, 64, num_splits=1)
_WIDTHS = (128, 256, 512)
_PE_DIM = 64
_RING_CHANNELS = 1728  # 216 KiB, which leaves room for Q's extra channels and the small arrays
_MIN_SLOTS, _MAX_SLOTS = 3, 5
_MIN_STEPS = 2


def unsupported(problem: GatherProblem) -> str | None:
    if reason := gather.unsupported_or_fp8(problem):
        return reason
    index, options = problem.key_index, problem.options
    if (
        options.tile != TileConfig()
        or options.softcap
        or index.run_length != 1
        or index.boxes is not None
    ):
        return "it takes lists of single keys with no soft cap, and chooses its own tile"
    if not _is_faster(problem):
        return "the portable kernel is as fast"
    pe_dim = (
        problem.q.shape[3]
        - _width(problem)
        + (0 if problem.q_pe is None else problem.q_pe.shape[3])
    )
    if (
        _width(problem) not in _WIDTHS
        or problem.v.shape[3] not in _WIDTHS
        or pe_dim not in (0, _PE_DIM)
    ):
        return f"it takes head sizes of {_WIDTHS}, and {_PE_DIM} further channels"
    if _slots(problem) < _MIN_SLOTS or not all(map(is_aligned, problem[:5])):
        return "it takes aligned heads that fit in shared memory"
    return None


def plan(problem: GatherProblem) -> Plan:
    return split_kv.plan(problem, _tile_config(problem, device_for(problem.q)), _launch)


def _tile_config(problem: GatherProblem, device: Device) -> TileConfig:
    """Lists are split only as far as there are idle processors."""
    if problem.key_index.groups is not None:
        return _TILE
    steps = cdiv(problem.index_shape[3], _TILE.tile_n)
    most = max(1, device.processors // gather.count_programs(problem, _TILE))
    return _TILE._replace(num_splits=cdiv(steps, max(cdiv(steps, most), _MIN_STEPS)))


def _launch(
    recorder: GatherRecorder, tile: TileConfig, out: torch.Tensor, lse: torch.Tensor
) -> None:
    problem = recorder.problem
    jobs = gather.count_programs(problem, tile) * tile.num_splits
    recorder.launch(
        mla_fwd_sm90,
        min(jobs, recorder.device.processors),
        *gather.arguments(recorder, tile, lse),
        tile.num_splits,
        Operand.of(out),
        lse,
        jobs,
        DIM=_width(problem),
        V_DIM=problem.v.shape[3],
        TAIL=problem.q.shape[3] != _width(problem),
        V_IS_K=_loads_once(problem),
        SLOTS=_slots(problem),
        num_warps=4,
        maxnreg=168,
    )


def _is_faster(problem: GatherProblem) -> bool:
    """Here 16 rows cost as much as 64, so at narrow heads the portable kernel keeps up."""
    index = problem.key_index
    is_sparse_load = index.groups is not None and index.query_bits is None
    return not is_sparse_load and (problem.widest > 256 or index.group_size * problem.group > 16)


def _width(problem: GatherProblem) -> int:
    """Of q and k, without the 64 channels that may follow a power of two, as in 576."""
    return problem.q.shape[3] & ~_PE_DIM


def _loads_once(problem: GatherProblem) -> bool:
    return problem.v_is_k and problem.v.shape[3] == _width(problem)


def _slots(problem: GatherProblem) -> int:
    channels = _width(problem) + _PE_DIM + (0 if _loads_once(problem) else problem.v.shape[3])
    return min(_RING_CHANNELS // channels, _MAX_SLOTS)


@gluon.jit
def _tiles(
    COUNT: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, TILE, COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _vectors(COUNT: gl.constexpr, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(do_not_specialize=(*GEOMETRY, "num_splits", "jobs"))
def mla_fwd_sm90(
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    indices: gl.tensor,
    groups: gl.tensor,
    query_bits: gl.tensor,
    box_ids: gl.tensor,
    boxes: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    num_groups: gl.tensor,
    group_size: gl.tensor,
    tile_rows: gl.tensor,
    width: gl.tensor,
    diagonal: gl.tensor,
    indices_batch: gl.tensor,
    indices_group: gl.tensor,
    indices_head: gl.tensor,
    lse_batch: gl.tensor,
    lse_head: gl.tensor,
    lse_token: gl.tensor,
    num_splits: gl.tensor,
    out: Operand,
    lse: gl.tensor,
    jobs: gl.tensor,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
    TAIL: gl.constexpr,
    V_IS_K: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """With TAIL, q and k have 64 channels more than DIM, which stand in for the extra ones."""
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
    )
    DTYPE: gl.constexpr = q.data.dtype.element_ty
    keys = _tiles(SLOTS, DIM, DTYPE)
    values = keys if V_IS_K else _tiles(SLOTS, V_DIM, DTYPE)
    slots = Slots(
        keys,
        values,
        values._reinterpret(DTYPE, [SLOTS * V_DIM // STRIP, TILE, STRIP], values.layout),
        _tiles(SLOTS, TILE, DTYPE),
        _vectors(SLOTS, gl.float32 if query_bits is None else gl.int32),
        _vectors(SLOTS, gl.float32),
    )
    BARRIERS: gl.constexpr = triton.next_power_of_2(SLOTS)
    WIDE: gl.constexpr = is_wide(V_DIM)
    loaded = ring_buffer.make_gathered_ring(slots, BARRIERS, 2 if WIDE else 1)
    weighed = ring_buffer.Ring(slots, ring_buffer.barriers(BARRIERS, 1), loaded.released)
    sums = ring_buffer.make_ring(_vectors(2, gl.float32), 1, 1)
    held, lses = _tiles(1, TILE, DTYPE).index(0), Operand(lse, lse_batch, lse_head, lse_token)
    HAS_PE: gl.constexpr = TAIL or q_pe is not None
    work = Work(p, jobs, num_splits)
    gl.warp_specialize(
        [
            (score, (work, loaded, weighed, sums, held, scale, out, lses, HAS_PE)),
            (accumulate, (work, weighed, sums, out)),
            (load, (work, loaded, q, k, v, q_pe, k_pe, TAIL, V_IS_K)),
        ],
        [4, 4],
        [224, 24] if WIDE else [200, 80],  # of 504 registers; `score` has the rest
    )
