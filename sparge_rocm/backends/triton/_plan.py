"""Which stages a call needs, and the buffers between them."""

from typing import Any, NamedTuple

import torch

from sparge_rocm._call import FILL_GROUP, PROBE_ROWS, Call, count_blocks
from sparge_rocm._tiles import Lists
from sparge_rocm.backends import _constants
from sparge_rocm.backends._workspace import Buffer, carve
from sparge_rocm.backends.triton._device import Device

Buffers = dict[str, torch.Tensor]

GEOMETRY = ("seq_q", "seq_k", "low", "high", "heads", "group", "mask_stride")
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""

LIST_STRIDES = ("list_batch", "list_head", "width")
"""`Lists.strides`, which are not specialised either."""

ROW_BUFFERS = ("filled", "pooled_bias", "q_scale", "v_scale", "q_bias")
"""What both attention kernels take, in this order. Those that a call lacks are None."""

MAX_TOKEN_STRIDE = 2**24 - 2**8  # offsets within a block are 32-bit

PROBE_BLOCKS = 128 // PROBE_ROWS
_PROBE_BYTES = 2**24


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
        self.mask_stride = 0 if call.key_mask is None else call.key_mask.stride(0)
        attends = call.v is not None
        given = call.keep is not None or call.rows is not None
        self.predicts = not given and not (options.keeps_all and attends)
        self.probes = self.predicts and options.predictor == "probe"
        self.fills = attends and options.fill and (self.predicts or call.keep is not None)
        self.tests_similarity = self.predicts and max(options.sim_threshold) >= 0
        self.int8 = attends and options.quant != "none"
        self.fp8 = attends and options.quant == "int8_fp8"
        # K's mean shifts all of a row's scores alike, so only these two stages notice it.
        self.centres = options.smooth_k and (self.tests_similarity or self.int8)
        self.skips = options.skips

    @property
    def geometry(self) -> tuple[int, ...]:
        """The values of `GEOMETRY`."""
        call = self.call
        low, high, _ = call.band
        group = call.heads_q // call.heads_k
        return call.seq_q, call.seq_k, low, high, call.heads_q, group, self.mask_stride

    def per_head(self, values: list[float]) -> float | torch.Tensor:
        return _constants.per_head(values, self.call.q.device)

    @property
    def buffers(self) -> dict[str, Buffer]:
        call, dim = self.call, self.dim
        q_heads, k_heads = (call.batch, call.heads_q), (call.batch, call.heads_k)
        q_blocks, k_blocks = (*q_heads, call.blocks_q), (*k_heads, call.blocks_k)
        buffers = {"next_row": Buffer((1,), torch.int32)}  # the persistent kernel's work counter
        if call.rows is None:
            # A row's kept full tiles, its kept masked ones and its pooled ones; first, its scores.
            buffers["tiles"] = Buffer(call.map_shape, torch.int32)
            buffers["counts"] = Buffer((*q_blocks, 3), torch.int32)  # where each of the three ends
        if call.key_mask is not None:
            buffers["key_counts"] = Buffer((call.batch, call.blocks_k), torch.int32)
        if self.predicts:
            buffers["keep"] = Buffer(call.map_shape, torch.bool)
        if self.probes:
            shape = (self.probe_batch * PROBE_BLOCKS, call.blocks_k, PROBE_ROWS)
            buffers["probe_lse"] = Buffer(shape, torch.float32)
        elif self.predicts:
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
            buffers["q_scale"] = Buffer((*q_heads, call.seq_q), torch.float32)
        if self.int8 and self.centres:
            buffers["q_bias"] = Buffer((*q_heads, call.seq_q), torch.float32)  # q . centre
        if self.fp8:
            buffers["v_scale"] = Buffer((*k_heads, dim), torch.float32)
        buffers |= self._quantised("", call.seq_k)
        if self.fills:
            groups = call.blocks_k * call.options.block_n // FILL_GROUP
            buffers["pooled_k"] = Buffer((*k_heads, groups, dim), call.q.dtype)
            buffers["pooled_v"] = buffers["pooled_k"]
            buffers["pooled_real"] = Buffer((call.batch, groups), torch.bool)
            buffers["tilt"] = Buffer((*k_heads, dim), torch.float32)
            # A pooled tile stands for 32 blocks. Each has a bit, set if the row fills it in.
            words = count_blocks(call.blocks_k, FILL_GROUP)
            buffers["filled"] = Buffer((*q_blocks, words), torch.int32)
            buffers["pooled_bias"] = Buffer((*k_heads, words * call.options.block_n), torch.float32)
            buffers |= self._quantised("pooled_", groups)
        return buffers

    def _quantised(self, prefix: str, tokens: int) -> dict[str, Buffer]:
        heads, block = (self.call.batch, self.call.heads_k), self.call.options.block_n
        blocks, buffers = count_blocks(tokens, block), {}
        if self.int8:
            buffers[f"{prefix}k_int8"] = Buffer((*heads, tokens, self.dim), torch.int8)
            buffers[f"{prefix}k_scale"] = Buffer((*heads, blocks), torch.float32)
        if self.fp8:
            assert self.device.fp8 is not None
            # Each block is transposed: 8-bit matrix instructions read along the keys.
            buffers[f"{prefix}v_fp8"] = Buffer((*heads, blocks * self.dim, block), self.device.fp8)
        return buffers

    @property
    def probe_tiles(self) -> int:
        """A probe tile holds the probe rows of PROBE_BLOCKS blocks of one head."""
        call = self.call
        return call.batch * call.heads_q * count_blocks(call.blocks_q, PROBE_BLOCKS)

    @property
    def probe_batch(self) -> int:
        """Probe tiles at a time. All their results at once would be four times the block table."""
        tile_bytes = PROBE_BLOCKS * PROBE_ROWS * self.call.blocks_k * 4
        return max(1, min(self.probe_tiles, _PROBE_BYTES // tile_bytes))

    def carve(self, workspace: torch.Tensor) -> Buffers:
        return carve(workspace, self.buffers)

    def lists(self, buffers: Buffers) -> Lists:
        """What the attention kernels walk: the call's own rows, or those listed for it."""
        return self.call.rows or Lists(buffers["tiles"], buffers["counts"])

    def source(
        self, buffers: Buffers, pooled: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """K, V and K's int8 scales (or None) for the attention kernels, or the pooled ones."""
        prefix = "pooled_" if pooled else ""
        k, v = (buffers["pooled_k"], buffers["pooled_v"]) if pooled else (self.call.k, self.call.v)
        get = buffers.get
        assert v is not None
        return get(f"{prefix}k_int8", k), get(f"{prefix}v_fp8", v), get(f"{prefix}k_scale")


def list_arguments(lists: Lists) -> tuple[Any, ...]:
    """Kernel arguments: entries, ends, cuts, limits, bits and `LIST_STRIDES`."""
    return lists.entries, lists.ends, lists.cuts, lists.limits, lists.bits, *lists.strides


def padded_dim(call: Call) -> int:
    """The head size inside kernels, which read the missing channels as zeros."""
    return max(64, 1 << (call.head_dim - 1).bit_length())
