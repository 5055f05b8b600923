"""What the Hopper kernels over blocks share: their limits, TMA descriptors, and key padding."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.triton.block import plan
from sparge_rocm.backends.triton.common import real_keys
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring

BLOCK = gl.constexpr(128)
HALF = gl.constexpr(64)
"""The rows of one consumer warpgroup."""

TMA_ALIGNMENT = 16
_ROWS = gl.constexpr(32)


def unsupported(problem: BlockProblem) -> str | None:
    return plan.unsupported(problem) or unsupported_tiles(problem, problem[:3])


def unsupported_tiles(problem: BlockProblem, inputs: Sequence[Any]) -> str | None:
    """`inputs` are Q, K and V, as their descriptors would have them."""
    if (problem.options.block_m, problem.options.block_n) != (128, 128) or problem.head_dim > 128:
        return "it takes blocks of 128 x 128, and a head size of up to 128"
    if plan.channels_v(problem) != problem.head_dim:
        return "it takes one head size for q and v"
    aligned = problem.head_dim * problem.q.itemsize % TMA_ALIGNMENT == 0
    if not (aligned and all(map(suits_tma, inputs))):
        return f"the copy engine takes tokens that start on multiples of {TMA_ALIGNMENT} bytes"
    return None


def suits_tma(x: torch.Tensor) -> bool:
    return x.data_ptr() % TMA_ALIGNMENT == 0 and all(
        size == 1 or (stride > 0 and stride * x.itemsize % TMA_ALIGNMENT == 0)
        for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)
    )


def descriptor(x: torch.Tensor, rows: int, columns: int, parts: int = 1) -> TensorDescriptor:
    """Tiles of a [B, H, S, D] tensor, whose columns can be sliced into `parts`.

    The copy engine reads zeros outside the tensor, and drops writes there.
    """
    *outer, _ = zip(x.shape, x.stride(), strict=True)
    strides = [stride if size > 1 else TMA_ALIGNMENT for size, stride in outer]
    layout = _layout(columns // parts * x.itemsize, x.itemsize)
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, rows, columns], layout)


@functools.cache
def _layout(row_bytes: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(row_bytes, 128), 8 * itemsize, rank=4)


@gluon.jit
def clear_padding(
    ring: Ring,
    n: gl.tensor,
    first: gl.tensor,
    seq_k: gl.tensor,
    key_mask: gl.tensor,
    batch: gl.tensor,
    mask_stride: gl.tensor,
    first_real: gl.tensor = None,
) -> None:
    """Zero the padded rows of tile n, whose keys start at `first`, and those before `first_real`.

    They may hold NaN, which a weight of zero does not keep out of a product. Both warpgroups write
    the same values, so neither has to wait for the other.
    """
    IN_EACH_WARP: gl.constexpr = gl.SliceLayout(
        0, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    )
    positions = first + gl.arange(0, BLOCK, IN_EACH_WARP)
    real = real_keys(positions, seq_k, key_mask, batch, mask_stride, first_real)
    if gl.min(real.to(gl.int32), 0) == 0:
        ring_buffer.wait_for_item(ring, n)
        # A tile is strips of columns, one after another, and the swizzle stays within their rows.
        tile = ring.data.index(ring_buffer.slot_of(ring, n))
        WORDS: gl.constexpr = tile.layout.swizzle_byte_width // 4
        PARTS: gl.constexpr = tile.numel // (2 * WORDS * _ROWS)
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        parts = tile._reinterpret(gl.int32, [PARTS, _ROWS, WORDS], plain)
        layout: gl.constexpr = gl.BlockedLayout([1, 4], [128 // WORDS, WORDS // 4], [4, 1], [1, 0])
        for i in range(PARTS):
            keys = first + i * _ROWS % BLOCK + gl.arange(0, _ROWS, gl.SliceLayout(1, layout))
            keep = real_keys(keys, seq_k, key_mask, batch, mask_stride, first_real)[:, None]
            parts.index(i).store(gl.where(keep, parts.index(i).load(layout), 0))
        fence_async_shared()
        gl.thread_barrier()
