"""Attention on Hopper: a persistent, warp-specialised Gluon kernel.

One program runs on each multiprocessor, in four roles. A scheduler claims rows of blocks from a
shared counter and loads their Q. A loader moves each row's K and V tiles into rings. Two
consumer warpgroups attend, 64 queries each, so one multiplies while the other takes exponentials.
"""

import math

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import predict
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    LUT_STRIDES,
    ROW_BUFFERS,
    BlockRecorder,
    forward_buffers,
    lut_arguments,
)
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.request import Ragged
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.block_fwd import producer
from sparge_rocm.backends.triton.sm90.block_fwd.consumer import Mode, Params, consume, look_up, mask
from sparge_rocm.backends.triton.sm90.common import descriptor
from sparge_rocm.backends.triton.sm90.common import unsupported as unsupported
from sparge_rocm.backends.triton.sm90.warpgroup import interleave_keys

OWN_BUFFERS = {"work_counter": Buffer((1,), torch.int32)}


def plan(problem: BlockProblem) -> Plan:
    device = device_for(problem.q)
    buffers = {**OWN_BUFFERS, **forward_buffers(problem, device)}
    return Launches(device, buffers, attend_listed, BlockRecorder).plan


def attend_listed(recorder: BlockRecorder, page: int = 0) -> None:
    """`page` is that of a ragged batch's cache."""
    problem, options, ragged = recorder.problem, recorder.problem.options, recorder.ragged
    predict.prepare(recorder, interleave_keys)
    if problem.q_to_kv is not None or ragged is not None:  # otherwise a LUT's first row has done so
        recorder.launch(reset_counter, 1, recorder.buffers["work_counter"], num_warps=1)

    def source(pooled: bool) -> tuple[object, ...]:
        if ragged is not None and not pooled:
            box = math.gcd(page, 128), producer.STRIP.value
            return *(descriptor(x, *box) for x in recorder.inputs[1:]), None
        k, v, k_scales = recorder.source(pooled)
        v_tile = (recorder.dim, 128) if recorder.stages.fp8_v else (128, recorder.dim)
        return descriptor(k, 128, recorder.dim), descriptor(v, *v_tile), k_scales

    rows, lead = recorder.attention_order(128)
    recorder.launch(
        block_fwd_sm90,
        min(rows, recorder.device.processors),
        descriptor(recorder.buffers.get("q_int8", recorder.inputs[0]), 64, recorder.dim),
        *source(pooled=False),
        *(source(pooled=True) if recorder.stages.fills else (None, None, None)),
        descriptor(recorder.out, 64, recorder.dim),
        recorder.buffers["work_counter"],
        recorder.results[1],
        ragged,
        None if ragged is None else Operand.of(recorder.out),
        problem.key_mask,
        *lut_arguments(recorder.q_to_kv),
        *map(recorder.buffers.get, ROW_BUFFERS),
        recorder.per_head(options.pv_threshold) if options.skips else None,
        recorder.softcap,
        options.scale,
        rows,
        lead,
        *recorder.geometry,
        VOTERS={"warp": 1, "block": 2}[options.pv_skip] if options.skips else 0,
        BOOST=recorder.weight_boost,
        PAGE=page,
        num_warps=4,
        maxnreg=168,
    )


@triton.jit
def reset_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@gluon.jit
def _make_ring(descriptor: tma.tensor_descriptor, TIMES: gl.constexpr) -> ring_buffer.Ring:
    """64 KiB of K or V tiles, each TIMES as tall as the descriptor's."""
    SLOTS: gl.constexpr = 2 if descriptor.block_type.nbytes * TIMES > 2**14 else 4
    return ring_buffer.make_ring(ring_buffer.allocate_tiles(descriptor, SLOTS, TIMES), SLOTS, 2)


@gluon.jit(do_not_specialize=(*GEOMETRY, *LUT_STRIDES, "rows", "lead"))
def block_fwd_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    k_scales: gl.tensor,
    pooled_k: tma.tensor_descriptor,
    pooled_v: tma.tensor_descriptor,
    pooled_k_scales: gl.tensor,
    out: tma.tensor_descriptor,
    work_counter: gl.tensor,
    lse: gl.tensor,
    ragged: Ragged,
    out_rows: Operand,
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
    filled: gl.tensor,
    pooled_biases: gl.tensor,
    q_scales: gl.tensor,
    v_scales: gl.tensor,
    q_biases: gl.tensor,
    pv_thresholds: gl.tensor,
    softcap: gl.tensor,
    scale: gl.tensor,
    rows: gl.tensor,
    lead: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    min_offset: gl.tensor,
    max_offset: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    mask_stride: gl.tensor,
    VOTERS: gl.constexpr,
    BOOST: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """VOTERS is the number of warpgroups that share a PV-skip vote, or 0 for no skipping."""
    jobs = producer.make_jobs(q)
    if ragged is None:
        keys, values = _make_ring(k, 1), _make_ring(v, 1)
    else:  # whose descriptors are for pieces of a tile
        keys, values = _make_ring(q, 2), _make_ring(q, 2)
    staging = ring_buffer.allocate_tiles(out, 2)
    fence_async_shared()
    p = Params(
        values,
        lse,
        ragged,
        out_rows,
        indices,
        mask_ids,
        boxes,
        bitmasks,
        width,
        key_mask,
        filled,
        pooled_biases,
        q_scales,
        k_scales,
        pooled_k_scales,
        v_scales,
        q_biases,
        pv_thresholds,
        softcap,
        scale,
        seq_q,
        seq_k,
        min_offset,
        max_offset,
        heads,
        group,
        mask_stride,
    )
    gl.warp_specialize(
        [
            (consume, (p, jobs, keys, values, out, staging, Mode(0, VOTERS, BOOST, look_up, mask))),
            (consume, (p, jobs, keys, values, out, staging, Mode(1, VOTERS, BOOST, look_up, mask))),
            (
                producer.load,
                (jobs, keys, values, k, v, pooled_k, pooled_v, indices, width, group, ragged, PAGE),
            ),
            (
                producer.schedule,
                (
                    jobs,
                    q,
                    counts,
                    starts,
                    work_counter,
                    ragged,
                    rows,
                    lead,
                    seq_q,
                    heads,
                    lut_batch,
                    lut_head,
                ),
            ),
        ],
        [4, 1, 1],
        [240, 24, 24] if v_scales is not None else [232, 40, 40],
    )
