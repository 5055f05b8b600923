"""Which stages a call needs, and the buffers between them."""

from typing import Any, NamedTuple

import torch

from sparge_rocm._call import PV_SKIP_OFF, Call
from sparge_rocm.backends import _constants
from sparge_rocm.backends._workspace import Buffer, carve
from sparge_rocm.backends.triton._device import Device

Buffers = dict[str, torch.Tensor]

GEOMETRY = ("seq_q", "seq_k", "low", "high", "heads", "group", "mask_stride")
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""


class Operand(NamedTuple):
    """A [B, H, S, D] tensor as kernels take it."""

    data: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any

    @classmethod
    def of(cls, x: torch.Tensor) -> "Operand":
        # A stride of a one-element dimension is arbitrary, and must not spoil the alignment.
        return cls(x, *(x.stride(i) if x.shape[i] > 1 else 0 for i in range(3)))


class Plan:
    def __init__(self, call: Call, device: Device, on_hopper: bool) -> None:
        options = call.options
        self.call, self.device, self.on_hopper = call, device, on_hopper
        self.dim = padded_dim(call)
        self.rows = call.batch * call.heads_q * call.blocks_q
        attends = call.v is not None
        self.predicts = call.keep is None and (min(options.amount) < 1 or not attends)
        self.tests_similarity = self.predicts and max(options.sim_threshold) >= 0
        self.int8 = attends and options.quant != "none"
        self.fp8 = attends and options.quant == "int8_fp8"
        # K's mean shifts all of a row's scores alike, so only these two stages can tell it is there.
        self.centres = options.smooth_k and (self.tests_similarity or self.int8)
        self.skips = options.pv_skip != "none" and min(options.pv_threshold) < PV_SKIP_OFF

    @property
    def geometry(self) -> tuple[int, ...]:
        """The values of `GEOMETRY`."""
        call = self.call
        low, high, _ = call.band
        group = call.heads_q // call.heads_k
        mask_stride = 0 if call.key_mask is None else call.key_mask.stride(0)
        return call.seq_q, call.seq_k, low, high, call.heads_q, group, mask_stride

    def per_head(self, values: list[float]) -> float | torch.Tensor:
        return _constants.per_head(values, self.call.q.device)

    @property
    def buffers(self) -> dict[str, Buffer]:
        call, dim = self.call, self.dim
        q_heads, k_heads = (call.batch, call.heads_q), (call.batch, call.heads_k)
        q_blocks, k_blocks = (*q_heads, call.blocks_q), (*k_heads, call.blocks_k)
        buffers = {
            # A row's kept full tiles, then its kept masked ones. Before that, its scores.
            "tiles": Buffer(call.map_shape, torch.int32),
            "counts": Buffer((*q_blocks, 2), torch.int32),  # full tiles, all tiles
            "next_row": Buffer((1,), torch.int32),  # the persistent kernel's work counter
        }
        if call.key_mask is not None:
            buffers["key_counts"] = Buffer((call.batch, call.blocks_k), torch.int32)
        if self.predicts:
            buffers["keep"] = Buffer(call.map_shape, torch.bool)
            buffers["q_mean"] = Buffer((*q_blocks, dim), torch.float32)
            buffers["k_mean"] = Buffer((*k_blocks, dim), torch.float32)
        if self.tests_similarity:
            buffers["q_similarity"] = Buffer(q_blocks, torch.float32)
            buffers["k_similarity"] = Buffer(k_blocks, torch.float32)
        if self.centres or self.fp8:
            buffers["partials"] = Buffer((*k_blocks, dim), torch.float32)
        if self.centres:
            buffers["centre"] = Buffer((*k_heads, dim), torch.float32)
        if self.int8:
            buffers["q_int8"] = Buffer((*q_heads, call.seq_q, dim), torch.int8)
            buffers["k_int8"] = Buffer((*k_heads, call.seq_k, dim), torch.int8)
            buffers["q_scale"] = Buffer((*q_heads, call.seq_q), torch.float32)
            buffers["k_scale"] = Buffer(k_blocks, torch.float32)
        if self.int8 and self.centres:
            buffers["q_bias"] = Buffer((*q_heads, call.seq_q), torch.float32)  # q . centre
        if self.fp8:
            assert self.device.fp8 is not None
            # Each block is transposed: 8-bit matrix instructions read along the keys.
            shape = (*k_heads, call.blocks_k * dim, call.options.block_n)
            buffers["v_fp8"] = Buffer(shape, self.device.fp8)
            buffers["v_scale"] = Buffer((*k_heads, dim), torch.float32)
        return buffers

    def carve(self, workspace: torch.Tensor) -> Buffers:
        return carve(workspace, self.buffers)

    def operands(self, buffers: Buffers) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Q, K and V as the attention kernels read them."""
        call = self.call
        assert call.v is not None
        get = buffers.get
        return get("q_int8", call.q), get("k_int8", call.k), get("v_fp8", call.v)


def padded_dim(call: Call) -> int:
    """The head size inside kernels, which read the missing channels as zeros."""
    return max(64, 1 << (call.head_dim - 1).bit_length())
