"""Run CK's own dense attention kernel on a simulated device."""

import math
import struct

import torch

from sparge_rocm._core.device import SimulatedDevice
from sparge_rocm.codegen import _build
from sparge_rocm.codegen._attention import StockDenseSpec

# FmhaFwdKernel::Kargs in batch mode: pointers, sizes, scale, token strides, head strides, batch
# strides, and two optional tables of lengths.
_ARGUMENTS = struct.Struct("<4Q 6i f 4i 4i 4x 4i 16x")


def attend(
    device: SimulatedDevice, spec: StockDenseSpec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    """Unmasked attention over fp16 [B, H, S, 128] tensors, with Sk a multiple of 128."""
    batch, heads, seq_q, dim = q.shape
    out = q.new_empty(q.shape)
    tensors = (q, k, v, out)
    arguments = _ARGUMENTS.pack(
        *(tensor.data_ptr() for tensor in tensors),
        *(seq_q, k.shape[2], dim, dim, heads, heads // k.shape[1]),
        math.log2(math.e) / math.sqrt(dim),
        *(tensor.stride(axis) for axis in (2, 1, 0) for tensor in tensors),
    )
    grid = (heads, math.ceil(seq_q / spec.block_m), batch)
    with device.memory((q, k, v), (out,)):
        device.launch(
            _build.build(spec, device.arch), spec.name, grid, spec.threads, 0, [arguments]
        )
    return out
