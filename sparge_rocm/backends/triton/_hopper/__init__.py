"""Attention on Hopper: a persistent, warp-specialised Gluon kernel.

One program runs on each multiprocessor, in four roles. A scheduler claims rows of blocks from a
shared counter and loads their Q. A loader streams each row's K and V tiles into rings. Two
warpgroups attend, 64 queries each, so one multiplies while the other takes exponentials.
"""

import torch

from sparge_rocm._call import Backward, Call
from sparge_rocm.backends.triton._attend import weight_boost
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._hopper._backward import backward
from sparge_rocm.backends.triton._hopper._host import (
    HAS_GLUON,
    TMA_ALIGNMENT,
    descriptor,
    suits_tma,
)
from sparge_rocm.backends.triton._plan import ROW_BUFFERS, Buffers, Plan, list_arguments, padded_dim

if HAS_GLUON:
    from sparge_rocm.backends.triton._hopper._kernel import attend_rows

__all__ = ["backward", "run", "serves", "serves_backward"]


def serves(call: Call, device: Device) -> bool:
    options = call.options
    if not (HAS_GLUON and device.is_hopper and call.v is not None):
        return False
    if (options.block_m, options.block_n) != (128, 128) or padded_dim(call) > 128:
        return False
    output_aligned = call.head_dim * call.q.itemsize % TMA_ALIGNMENT == 0
    return output_aligned and all(map(suits_tma, (call.q, call.k, call.v)))


def serves_backward(problem: Backward, device: Device) -> bool:
    """dQ is summed in whatever order the programs reach it."""
    return not problem.deterministic and serves(problem.call, device)


def run(plan: Plan, buffers: Buffers, out: torch.Tensor, lse: torch.Tensor) -> None:
    call, options = plan.call, plan.call.options

    def source(pooled: bool) -> tuple[object, ...]:
        k, v, k_scales = plan.source(buffers, pooled)
        v_tile = (plan.dim, 128) if plan.fp8 else (128, plan.dim)
        return descriptor(k, 128, plan.dim), descriptor(v, *v_tile), k_scales

    plan.device.launch(
        attend_rows,
        min(plan.rows, plan.device.processors),
        descriptor(buffers.get("q_int8", call.q), 64, plan.dim),
        *source(pooled=False),
        *(source(pooled=True) if plan.fills else (None, None, None)),
        descriptor(out, 64, plan.dim),
        buffers["next_row"],
        lse,
        call.key_mask,
        *list_arguments(plan.lists(buffers)),
        *map(buffers.get, ROW_BUFFERS),
        plan.per_head(options.pv_threshold) if plan.skips else None,
        options.softcap or None,
        options.scale,
        plan.rows,
        *plan.geometry,
        VOTERS={"warp": 1, "block": 2}[options.pv_skip] if plan.skips else 0,
        BOOST=weight_boost(plan),
        num_warps=4,
        maxnreg=168,
    )
