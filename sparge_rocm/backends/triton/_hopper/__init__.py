"""Attention on Hopper: a persistent, warp-specialised Gluon kernel.

One program runs on each multiprocessor, in four roles. A scheduler claims rows of blocks from a
shared counter and loads their Q. A loader streams each row's K and V tiles into rings. Two
warpgroups attend, 64 queries each, so one multiplies while the other takes exponentials.
"""

import functools

import torch
import triton

from sparge_rocm._call import Call
from sparge_rocm.backends.triton._attend import weight_boost
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._plan import ROW_BUFFERS, Buffers, Plan, padded_dim

# Gluon is experimental, and its interface changes with each Triton release.
_HAS_GLUON = triton.__version__.startswith("3.6.")

if _HAS_GLUON:
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from sparge_rocm.backends.triton._hopper._kernel import attend_rows

_TMA_ALIGNMENT = 16


def serves(call: Call, device: Device) -> bool:
    options = call.options
    if not (_HAS_GLUON and device.is_hopper and call.v is not None):
        return False
    if (options.block_m, options.block_n) != (128, 128) or padded_dim(call) > 128:
        return False
    output_aligned = call.head_dim * call.q.itemsize % _TMA_ALIGNMENT == 0
    return output_aligned and all(map(_suits_tma, (call.q, call.k, call.v)))


def run(plan: Plan, buffers: Buffers, out: torch.Tensor, lse: torch.Tensor) -> None:
    call, options = plan.call, plan.call.options

    def source(pooled: bool) -> tuple[object, ...]:
        k, v, k_scales = plan.source(buffers, pooled)
        v_tile = (plan.dim, 128) if plan.fp8 else (128, plan.dim)
        return _descriptor(k, 128, plan.dim), _descriptor(v, *v_tile), k_scales

    plan.device.launch(
        attend_rows,
        min(plan.rows, plan.device.processors),
        _descriptor(buffers.get("q_int8", call.q), 64, plan.dim),
        *source(pooled=False),
        *(source(pooled=True) if plan.fills else (None, None, None)),
        _descriptor(out, 64, plan.dim),
        buffers["next_row"],
        lse,
        call.key_mask,
        *map(buffers.get, ROW_BUFFERS),
        plan.per_head(options.pv_threshold) if plan.skips else None,
        options.scale,
        plan.rows,
        *plan.geometry,
        VOTERS={"warp": 1, "block": 2}[options.pv_skip] if plan.skips else 0,
        BOOST=weight_boost(plan),
        num_warps=4,
        maxnreg=168,
    )


def _suits_tma(x: torch.Tensor) -> bool:
    return x.data_ptr() % _TMA_ALIGNMENT == 0 and all(
        size == 1 or (stride > 0 and stride * x.itemsize % _TMA_ALIGNMENT == 0)
        for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)
    )


def _descriptor(x: torch.Tensor, rows: int, columns: int) -> "TensorDescriptor":
    """The copy engine reads zeros outside the tensor, and drops writes there."""
    *outer, _ = zip(x.shape, x.stride(), strict=True)
    strides = [stride if size > 1 else _TMA_ALIGNMENT for size, stride in outer]
    layout = _layout(columns * x.itemsize, x.itemsize)
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, rows, columns], layout)


@functools.cache
def _layout(row_bytes: int, itemsize: int) -> "gl.NVMMASharedLayout":
    return gl.NVMMASharedLayout(min(row_bytes, 128), 8 * itemsize, rank=4)
