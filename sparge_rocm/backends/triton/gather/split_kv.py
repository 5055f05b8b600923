"""Split-KV: several programs share a list, and a second kernel combines their partial results."""

import functools
from collections.abc import Callable, Mapping

import torch
import triton
import triton.language as tl

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, split_index, token_pointer
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.gather.common import GatherRecorder
from sparge_rocm.backends.triton.launch import Launches, Recorder

Attend = Callable[[GatherRecorder, TileConfig, torch.Tensor, torch.Tensor], None]
"""Launches a forward kernel into (out, lse), which count each split as a batch item."""

_COMBINED_ROWS = 8


def plan(
    problem: GatherProblem,
    tile: TileConfig,
    attend: Attend,
    scratch: Mapping[str, Buffer] | None = None,
) -> Plan:
    buffers = dict(scratch or {})
    if tile.num_splits > 1:
        rows = (len(problem.q) * tile.num_splits, *problem.q.shape[1:3])
        buffers["partial_out"] = Buffer((*rows, problem.v.shape[3]), torch.float32)
        buffers["partial_lse"] = Buffer(rows, torch.float32)
    describe = functools.partial(_describe, tile=tile, attend=attend)
    return Launches(device_for(problem.q), buffers, describe, Recorder).plan


def _describe(recorder: GatherRecorder, tile: TileConfig, attend: Attend) -> None:
    out, lse = map(recorder.problem.heads_first, recorder.results)
    if tile.num_splits == 1:
        attend(recorder, tile, out, lse)
        return
    partials = recorder.buffers["partial_out"], recorder.buffers["partial_lse"]
    attend(recorder, tile, *partials)
    batch, heads, tokens, channels = out.shape
    recorder.launch(
        combine_splits,
        batch * cdiv(heads * tokens, _COMBINED_ROWS),
        *(*partials, Operand.of(out), lse, *lse.stride()),
        *(heads, tokens, tile.num_splits),
        ROWS=_COMBINED_ROWS,
        CHANNELS=channels,
        DIM=triton.next_power_of_2(channels),
    )


@triton.jit(
    do_not_specialize=("lse_batch", "lse_head", "lse_token", "heads", "seq_q", "num_splits")
)
def combine_splits(
    outs: tl.tensor,
    lses: tl.tensor,
    out: Operand,
    lse: tl.tensor,
    lse_batch: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    heads: tl.tensor,
    seq_q: tl.tensor,
    num_splits: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A split enters the softmax as one key, whose score is its lse."""
    count = heads * seq_q
    batch, _, tile = split_index(tl.program_id(0), 1, tl.cdiv(count, ROWS))
    rows, channels = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    inside = (rows < count)[:, None] & (channels < CHANNELS)
    row_max, row_sum = tl.full([ROWS], softmax.LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc, scale = tl.zeros([ROWS, DIM], tl.float32), tl.full([], softmax.LOG2_E, tl.float32)
    for split in tl.range(num_splits, loop_unroll_factor=4):  # so that the loads overlap
        sources = (batch * num_splits + split).to(tl.int64) * count + rows
        score = tl.load(lses + sources, rows < count, 0)
        partial = tl.load(outs + sources[:, None] * CHANNELS + channels, inside, 0)
        weight, rescale, row_max = softmax.online_softmax(score[:, None], score, scale, row_max, 0)
        row_sum, acc = (
            row_sum * rescale + tl.sum(weight, 1),
            acc * rescale[:, None] + weight * partial,
        )
    result, row_lse = softmax.finish(acc, row_max, row_sum, 0)
    head, token, lse = rows // seq_q, rows % seq_q, Operand(lse, lse_batch, lse_head, lse_token)
    tl.store(token_pointer(out, batch, head, token)[:, None] + channels, result, inside)
    tl.store(token_pointer(lse, batch, head, token), row_lse, rows < count)
