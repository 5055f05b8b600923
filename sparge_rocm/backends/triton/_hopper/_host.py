"""What the host needs to launch any Gluon kernel."""

import functools

import torch
import triton

# Gluon is experimental, and its interface changes with each Triton release.
HAS_GLUON = triton.__version__.startswith("3.6.")

if HAS_GLUON:
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

TMA_ALIGNMENT = 16


def suits_tma(x: torch.Tensor) -> bool:
    return x.data_ptr() % TMA_ALIGNMENT == 0 and all(
        size == 1 or (stride > 0 and stride * x.itemsize % TMA_ALIGNMENT == 0)
        for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)
    )


def descriptor(x: torch.Tensor, rows: int, columns: int, parts: int = 1) -> "TensorDescriptor":
    """Tiles of a [B, H, S, D] tensor, whose columns can be sliced into `parts`.

    The copy engine reads zeros outside the tensor, and drops writes there.
    """
    *outer, _ = zip(x.shape, x.stride(), strict=True)
    strides = [stride if size > 1 else TMA_ALIGNMENT for size, stride in outer]
    layout = _layout(columns // parts * x.itemsize, x.itemsize)
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, rows, columns], layout)


@functools.cache
def _layout(row_bytes: int, itemsize: int) -> "gl.NVMMASharedLayout":
    return gl.NVMMASharedLayout(min(row_bytes, 128), 8 * itemsize, rank=4)
