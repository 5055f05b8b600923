"""What the block kernels share on the host: their limits, buffers and common arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.device import per_head
from sparge_rocm._core.options import FILL_GROUP, PROBE_ROWS
from sparge_rocm._core.problem import BlockProblem, Grads, Stages
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import MAX_TOKEN_STRIDE
from sparge_rocm.backends.triton.device import (
    MAX_POSITION,
    Device,
    device_for,
    unsupported_device,
    unsupported_scale,
)
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.backends.triton.launch import Launches, Recorder

GEOMETRY = ("seq_q", "seq_k", "min_offset", "max_offset", "heads", "group", "mask_stride")
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""

LUT_STRIDES = ("lut_batch", "lut_head", "width")
"""`BlockLut.strides`, which are not specialised either."""

ROW_BUFFERS = ("filled", "pooled_bias", "q_scale", "v_scale", "q_bias")
"""What both forward kernels take, in this order. Those that a problem lacks are None."""

PROBE_BLOCKS = 128 // PROBE_ROWS
_PROBE_BYTES = 2**24


def unsupported(problem: BlockProblem) -> str | None:
    if reason := unsupported_device(problem.q):
        return reason
    options, device = problem.options, device_for(problem.q)
    if problem.head_dim > 256:
        return f"the head size is {problem.head_dim}; it takes up to 256"
    if problem.head_dim > 128 and (options.quant, options.pv_skip) != ("none", "none"):
        return f"the head size is {problem.head_dim}; quant and pv_skip take up to 128"
    if problem.v is not None and problem.v.shape[3] != problem.head_dim:
        return f"v's head size is {problem.v.shape[3]}; it must equal q's, {problem.head_dim}"
    if options.quant == "int8_fp8" and device.fp8 is None:
        return f"quant='int8_fp8' needs fp8, which {device.name} lacks; use quant='int8'"
    if reason := unsupported_scale(options.scale):
        return reason
    for name, x in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if x is not None and x.shape[2] > 1 and x.stride(2) > MAX_TOKEN_STRIDE:
            return f"{name}'s tokens are {x.stride(2)} elements apart; pass a contiguous copy"
    if (tokens := max(problem.seq_q, problem.seq_k)) > MAX_POSITION:
        return f"the call has {tokens} tokens; it takes up to {MAX_POSITION}"
    return None


class BlockRecorder(Recorder[BlockProblem]):
    @functools.cached_property
    def stages(self) -> Stages:
        return Stages.of(self.problem)

    @property
    def dim(self) -> int:
        return padded_dim(self.problem)

    @property
    def rows(self) -> int:
        """Of blocks, over the batch and the heads."""
        return math.prod(self.problem.map_shape[:3])

    @property
    def geometry(self) -> tuple[int | Late, ...]:
        """The values of `GEOMETRY`."""
        problem, window = self.problem, self.late("window")
        return (
            *(problem.seq_q, self.size(problem.k, 2), window.item(0), window.item(1)),
            *(
                problem.heads_q,
                problem.heads_q // problem.heads_k,
                self.stride(problem.key_mask, 0),
            ),
        )

    @property
    def q_to_kv(self) -> BlockLut:
        """What the forward kernels walk: the problem's own LUT, or the one built for it."""
        return self.problem.q_to_kv or BlockLut(self.buffers["indices"], self.buffers["counts"])

    @property
    def grads(self) -> Grads:
        """With out and d_out as [B, H, S, D] views."""
        assert self.problem.grads is not None
        out, lse, d_out, d_lse = self.problem.grads
        out, d_out = (self.view(x, self.problem.heads_first) for x in (out, d_out))
        return Grads(out, lse, d_out, d_lse)

    @property
    def weight_boost(self) -> int:
        """log2 of the factor that lifts weights of at most 1 to the top of fp8's range."""
        fp8 = self.device.fp8
        return int(math.log2(torch.finfo(fp8).max)) if self.stages.fp8_v and fp8 else 0

    def per_head(self, values: Sequence[float]) -> float | torch.Tensor:
        return per_head(values, self.problem.q.device)

    def source(self, pooled: bool) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """K, V and K's int8 scales (or None) for the forward kernels, or the pooled ones."""
        prefix, get = "pooled_" if pooled else "", self.buffers.get
        k, v = (self.buffers["pooled_k"], self.buffers["pooled_v"]) if pooled else self.problem[1:3]
        assert v is not None
        return get(f"{prefix}k_int8", k), get(f"{prefix}v_fp8", v), get(f"{prefix}k_scale")


def forward_buffers(problem: BlockProblem, device: Device) -> dict[str, Buffer]:
    """Those of prediction and of the forward pass. They depend on K's blocks, not on its length."""
    stages, dim, block = Stages.of(problem), padded_dim(problem), problem.options.block_n
    q_heads, k_heads = (problem.batch, problem.heads_q), (problem.batch, problem.heads_k)
    q_blocks, k_blocks = (*q_heads, problem.blocks_q), (*k_heads, problem.blocks_k)
    buffers = {}

    def add_quantised(prefix: str, blocks: int) -> None:
        if stages.int8_qk:
            buffers[f"{prefix}k_int8"] = Buffer((*k_heads, blocks * block, dim), torch.int8)
            buffers[f"{prefix}k_scale"] = Buffer((*k_heads, blocks), torch.float32)
        if stages.fp8_v:
            assert device.fp8 is not None
            # Each block is transposed: 8-bit matrix instructions read along the keys.
            buffers[f"{prefix}v_fp8"] = Buffer((*k_heads, blocks * dim, block), device.fp8)

    if problem.q_to_kv is None:
        buffers["indices"] = Buffer(problem.map_shape, torch.int32)  # first, it holds the scores
        buffers["counts"] = Buffer((*q_blocks, 3), torch.int32)
    if problem.key_mask is not None:
        buffers["key_counts"] = Buffer((problem.batch, problem.blocks_k), torch.int32)
    if stages.selects and problem.v is not None:
        buffers["block_mask"] = Buffer(problem.map_shape, torch.bool)
    if stages.probes:
        shape = (probe_tiles(problem)[1] * PROBE_BLOCKS, problem.blocks_k, PROBE_ROWS)
        buffers["probe_lse"] = Buffer(shape, torch.float32)
        if stages.surveys:
            buffers["survey"] = Buffer(shape[:2], torch.float32)
            buffers["pooled_mass"] = Buffer(shape[:1], torch.float32)
    elif stages.selects:
        buffers["q_mean"] = Buffer((*q_blocks, dim), torch.float32)
        buffers["k_mean"] = Buffer((*k_blocks, dim), torch.float32)
    if stages.tests_similarity:
        buffers["q_similarity"] = Buffer(q_blocks, torch.float32)
        buffers["k_similarity"] = Buffer(k_blocks, torch.float32)
    if stages.centres_k or stages.fp8_v:
        buffers["partials"] = Buffer((*k_blocks, dim), torch.float32)
    if stages.centres_k:
        buffers["centre"] = Buffer((*k_heads, dim), torch.float32)
    if stages.int8_qk:
        buffers["q_int8"] = Buffer((*q_heads, problem.seq_q, dim), torch.int8)
        buffers["q_scale"] = Buffer((*q_heads, problem.seq_q), torch.float32)
    if stages.int8_qk and stages.centres_k:
        buffers["q_bias"] = Buffer((*q_heads, problem.seq_q), torch.float32)  # q . centre
    if stages.fp8_v:
        buffers["v_scale"] = Buffer((*k_heads, dim), torch.float32)
    add_quantised("", problem.blocks_k)
    if stages.fills:
        groups = problem.blocks_k * block // FILL_GROUP
        buffers["pooled_k"] = buffers["pooled_v"] = Buffer((*k_heads, groups, dim), problem.q.dtype)
        buffers["pooled_real"] = Buffer((problem.batch, groups), torch.bool)
        buffers["mean_query"] = Buffer((*k_heads, dim), torch.float32)
        if stages.spreads or stages.surveys:  # one kernel, so that a reused pattern rounds alike
            buffers["pooled_spread"] = Buffer((*k_heads, groups), torch.float32)
            buffers["query_deviation"] = buffers["mean_query"]
        # A pooled tile stands for 32 blocks. Each has a bit, set if the row fills it in.
        words = cdiv(problem.blocks_k, FILL_GROUP)
        buffers["filled"] = Buffer((*q_blocks, words), torch.int32)
        buffers["pooled_bias"] = Buffer((*k_heads, words * block), torch.float32)
        add_quantised("pooled_", words)
    return buffers


def probe_tiles(problem: BlockProblem) -> tuple[int, int]:
    """How many there are, and how many run at a time.

    A tile holds the probe rows of PROBE_BLOCKS blocks of one head. The results of all of them would
    be four times the size of the LUT.
    """
    tiles = problem.batch * problem.heads_q * cdiv(problem.blocks_q, PROBE_BLOCKS)
    tile_bytes = PROBE_BLOCKS * PROBE_ROWS * problem.blocks_k * 4
    return tiles, max(1, min(tiles, _PROBE_BYTES // tile_bytes))


def backward_plan(launches: Launches[BlockRecorder], copies_d_out: bool) -> Plan:
    """With `copies_d_out`, the launches get a contiguous copy of it."""

    def run(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        assert problem.grads is not None
        d_out = problem.grads.d_out.clone(memory_format=torch.contiguous_format)
        launches.run(
            problem._replace(grads=problem.grads._replace(d_out=d_out)), results, workspace
        )

    return launches.plan._replace(run=run) if copies_d_out else launches.plan


def lut_arguments(lut: BlockLut) -> tuple[Any, ...]:
    """Kernel arguments: the LUT's tensors, and `LUT_STRIDES`."""
    return *lut, *lut.strides


def padded_dim(problem: BlockProblem) -> int:
    """The head size inside kernels, which read the missing channels as zeros."""
    return max(64, 1 << (problem.head_dim - 1).bit_length())
