"""The backward pass on Hopper, in five products where the portable kernels take seven.

One program runs on each multiprocessor. A producer claims a column of tiles, and loads its queries
in steps. Two consumers hold dK and dV of 64 keys each in registers, and add their share of dQ
to fp32 sums in global memory.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.workspace import Buffer, carve
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    LUT_STRIDES,
    BlockRecorder,
    backward_plan,
    lut_arguments,
    padded_dim,
)
from sparge_rocm.backends.triton.block.row_terms import terms_buffer, write_terms
from sparge_rocm.backends.triton.common import MAX_TOKEN_STRIDE, Operand, split_index, store_tokens
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.sm90 import common, ring_buffer
from sparge_rocm.backends.triton.sm90.block_bwd.consumer import Params, consume
from sparge_rocm.backends.triton.sm90.block_bwd.producer import Source, load, make_inbox
from sparge_rocm.backends.triton.sm90.common import BLOCK, HALF, descriptor, suits_tma

_COLUMNS_EACH = 6  # with fewer for each program, the longest column decides the time


def _head_splits(problem: BlockProblem, device: Device) -> int:
    """Into how many parts to cut each group of query heads, so that there are enough columns."""
    group, columns = (
        problem.heads_q // problem.heads_k,
        problem.batch * problem.heads_k * problem.blocks_k,
    )
    needed = _COLUMNS_EACH * device.processors / columns
    return next((n for n in range(1, group) if group % n == 0 and n >= needed), group)


def unsupported(problem: BlockProblem) -> str | None:
    if problem.options.deterministic:
        return "dQ is summed in whatever order the programs reach it"
    return common.unsupported(problem)


def plan(problem: BlockProblem) -> Plan:
    assert problem.grads is not None
    device, terms, dim = device_for(problem.q), terms_buffer(problem), padded_dim(problem)
    splits = _head_splits(problem, device)
    # One fill clears the sums of dQ, and the work counter after them.
    zeros = Buffer((math.prod(terms.shape[1:]) * dim + 1,), torch.float32)
    buffers = {"zeros": zeros, "terms": terms}
    if splits > 1:
        shape = (2, problem.batch, problem.heads_k * splits, *problem.k.shape[2:])
        buffers["partials"] = Buffer(shape, problem.k.dtype)
    d_out = problem.heads_first(problem.grads.d_out)
    copies = d_out.stride(2) > MAX_TOKEN_STRIDE or not suits_tma(d_out)
    launches = backward_plan(Launches(device, buffers, _describe, BlockRecorder), copies)

    def run(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        workspace[: zeros.span].view(torch.float32).zero_()
        launches.run(problem, results, workspace)
        if splits > 1:
            for parts, total in zip(
                carve(workspace, buffers)["partials"], results[1:], strict=True
            ):
                torch.sum(parts.unflatten(1, (-1, splits)), 2, out=problem.heads_first(total))

    return launches._replace(run=run)


def _describe(recorder: BlockRecorder) -> None:
    problem, dim, buffers = recorder.problem, recorder.dim, recorder.buffers
    assert problem.v is not None and problem.kv_to_q is not None
    # A whole tile of queries in each step is faster, where the registers can hold it.
    step = 128 if dim == 64 and not problem.options.softcap else 64
    lines = step * dim // 64  # of 32 sums, from each warpgroup
    dq_sums = buffers["zeros"][:-1].view(-1, 2, lines, 32)
    dq, dk, dv = map(problem.heads_first, recorder.results)
    if "partials" in buffers:
        dk, dv = buffers["partials"]
    columns = math.prod(dk.shape[:2]) * problem.blocks_k
    write_terms(recorder)
    recorder.launch(
        block_bwd_sm90,
        min(columns, recorder.device.processors),
        descriptor(problem.q, step, dim),
        descriptor(problem.k, 128, dim, parts=128 // step),
        descriptor(problem.v, 128, dim),
        descriptor(recorder.grads.d_out, step, dim),
        descriptor(dq_sums, lines, 32),
        descriptor(dk, 64, dim),
        descriptor(dv, 64, dim),
        buffers["zeros"][-1:].view(torch.int32),
        *buffers["terms"],
        problem.key_mask,
        *lut_arguments(problem.kv_to_q),
        problem.options.softcap or None,
        problem.options.scale,
        columns,
        dk.shape[1] // problem.heads_k,
        *recorder.geometry,
        num_warps=4,
        maxnreg=168,
    )
    recorder.launch(
        finish_dq,
        buffers["terms"][0].numel() // 64,
        dq_sums,
        Operand.of(dq),
        problem.options.scale,
        problem.seq_q,
        problem.heads_q,
        CHANNELS=problem.head_dim,
        DIM=dim,
    )


@gluon.jit(do_not_specialize=(*GEOMETRY, *LUT_STRIDES, "columns", "head_splits"))
def block_bwd_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    dq_sums: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    work_counter: gl.tensor,
    shifts: gl.tensor,
    deltas: gl.tensor,
    key_mask: gl.tensor,
    indices: gl.tensor,
    counts: gl.tensor,
    mask_ids: gl.tensor,
    boxes: gl.tensor,
    bitmasks: gl.tensor,
    starts: gl.tensor,
    lut_batch: gl.tensor,
    lut_head: gl.tensor,
    width: gl.tensor,
    softcap: gl.tensor,
    scale: gl.tensor,
    columns: gl.tensor,
    head_splits: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    min_offset: gl.tensor,
    max_offset: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    mask_stride: gl.tensor,
) -> None:
    source = Source(
        q,
        k,
        v,
        d_out,
        shifts,
        deltas,
        indices,
        counts,
        mask_ids,
        starts,
        lut_batch,
        lut_head,
        width,
        seq_q,
        seq_k,
        heads,
        group,
        head_splits,
    )
    inbox, staging = make_inbox(source), ring_buffer.allocate_tiles(dq_sums, 2)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    exchange = gl.allocate_shared_memory(q.dtype, [2, BLOCK, q.block_shape[2]], swizzled)
    fence_async_shared()
    p = Params(
        dq_sums,
        dk,
        dv,
        key_mask,
        boxes,
        bitmasks,
        softcap,
        scale,
        seq_q,
        seq_k,
        min_offset,
        max_offset,
        mask_stride,
    )
    gl.warp_specialize(
        [
            (consume, (p, inbox, exchange, staging, gl.constexpr(0))),
            (consume, (p, inbox, exchange, staging, gl.constexpr(1))),
            (load, (inbox, source, work_counter, columns)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit(do_not_specialize=("seq_q", "heads"))
def finish_dq(
    sums: tl.tensor,
    dq: Operand,
    scale: tl.tensor,
    seq_q: tl.tensor,
    heads: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Undo the order in which `consumer._add_dq` leaves 64 queries' sums."""
    batch, head, half = split_index(tl.program_id(0), heads, 2 * tl.cdiv(seq_q, BLOCK))
    x = tl.load(sums + tl.program_id(0).to(tl.int64) * (HALF * DIM) + tl.arange(0, HALF * DIM))
    x = (x * scale).to(dq.data.dtype.element_ty)
    x = x.reshape(DIM // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(HALF, DIM)
    store_tokens(dq, batch, head, half * HALF, seq_q, x, CHANNELS)
