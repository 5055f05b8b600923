"""What the block kernels share on the host: their limits, buffers and common arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.device import per_head
from sparge_rocm._core.options import EXACT_ROWS, FILL_GROUP, PROBE_ROWS
from sparge_rocm._core.problem import BlockProblem, Grads, Stages
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import MAX_TOKEN_STRIDE, Operand, is_aligned
from sparge_rocm.backends.triton.device import (
    MAX_POSITION,
    Device,
    device_for,
    unsupported_device,
    unsupported_scale,
)
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.backends.triton.launch import Launches, Recorder
from sparge_rocm.backends.triton.request import Ragged

GEOMETRY = ("seq_q", "seq_k", "min_offset", "max_offset", "heads", "group", "mask_stride")
"""Kernel arguments that are never specialised, so that a new length compiles nothing."""

LUT_STRIDES = ("lut_batch", "lut_head", "width")
"""`BlockLut.strides`, which are not specialised either."""

ROW_BUFFERS = ("filled", "pooled_bias", "q_scale", "v_scale", "q_bias")
"""What both forward kernels take, in this order. Those that a problem lacks are None."""

PROBE_BLOCKS, MEAN_BLOCKS = 128 // PROBE_ROWS, 64
"""The rows of blocks that each predictor scores in one tile."""

_PROBE_BYTES = 2**24


def unsupported(problem: BlockProblem) -> str | None:
    if reason := unsupported_device(problem.q):
        return reason
    options, device = problem.options, device_for(problem.q)
    widest = max(x.shape[3] for x in problem[:3] if x is not None)
    if widest > 256:
        return f"the head size is {widest}; it takes up to 256"
    if widest > 128 and options.quant != "none":
        return f"the head size is {widest}; quant takes up to 128"
    if widest > 128 and options.skips and not (device.is_amd or device.is_hopper):
        return f"the head size is {widest}; on {device.name} pv_skip takes up to 128"
    if widest > 128 and options.skips and device.is_radeon and not is_aligned(problem.v):
        return (
            f"the head size is {widest}; on {device.name} pv_skip takes up to 128, unless v's head "
            "size and strides are multiples of 16"
        )
    if options.quant == "int8_fp8" and device.fp8 is None:
        return f"quant='int8_fp8' needs fp8, which {device.name} lacks; use quant='int8'"
    if reason := unsupported_scale(options.scale) or unsupported_strides(*problem[:3]):
        return reason
    if (tokens := max(problem.seq_q, problem.seq_k)) > MAX_POSITION:
        return f"the call has {tokens} tokens; it takes up to {MAX_POSITION}"
    return None


def unsupported_strides(*tensors: torch.Tensor | None) -> str | None:
    """Of Q, K and V, or the first of them, as [B, H, S, D] tensors."""
    for name, x in zip("qkv", tensors, strict=False):
        if x is not None and x.shape[2] > 1 and x.stride(2) > MAX_TOKEN_STRIDE:
            return f"{name}'s tokens are {x.stride(2)} elements apart; pass a contiguous copy"
    return None


class BlockRecorder(Recorder[BlockProblem]):
    """The forward pass takes only sizes and options from `problem`, and tensors from `operand`.

    So a ragged batch can pass for a problem, in which all requests share Q's one batch item.
    """

    ragged: Ragged | None = None

    def operand(self, x: torch.Tensor) -> Any:
        """A [B, H, S, D] tensor of the problem, or a buffer, as kernels take it."""
        return Operand.of(x)

    @functools.cached_property
    def stages(self) -> Stages:
        return Stages.of(self.problem)

    @property
    def dim(self) -> int:
        return padded_dim(self.problem)

    @property
    def inputs(self) -> Sequence[Any]:
        """Q, K and V as [B, H, S, D] tensors, or with pages in the place of B."""
        return self.problem[:3]

    @property
    def out(self) -> torch.Tensor:
        """As a [B, H, S, D] view."""
        return self.problem.heads_first(self.results[0])

    @property
    def channels_v(self) -> int:
        return channels_v(self.problem)

    @property
    def window(self) -> tuple[int | Late, ...]:
        """The fields of a `Window`."""
        return tuple(map(self.late("window").item, range(3)))

    @property
    def softcap(self) -> float | None:
        return self.problem.options.softcap or None

    def attention_order(self, tile_m: int) -> tuple[int, int | None]:
        """The programs that attend, and their `lead`. See `request.longest_first`."""
        problem, options = self.problem, self.problem.options
        tiles, parts = cdiv(problem.seq_q, tile_m), options.block_m // tile_m
        programs = problem.batch * problem.heads_q * tiles
        if not (self.stages.selects and options.exact_rows):
            return programs, None
        lead = (cdiv(EXACT_ROWS, options.block_m) + 1) * parts
        if self.ragged is None:
            return programs, min(lead, tiles - 1)
        return programs + problem.k.shape[0] * problem.heads_q * lead, lead

    @property
    def rows(self) -> int:
        """Of blocks, over the batch and the heads."""
        return math.prod(self.problem.map_shape[:3])

    @property
    def geometry(self) -> tuple[int | Late, ...]:
        """The values of `GEOMETRY`."""
        problem = self.problem
        return (
            *(problem.seq_q, self.size(problem.k, 2), *self.window[:2]),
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
    dim_v, requests = padded(channels_v(problem)), problem.k.shape[0]
    q_heads, k_heads = (problem.batch, problem.heads_q), (requests, problem.heads_k)
    q_blocks, k_blocks = (*q_heads, problem.blocks_q), (*k_heads, problem.blocks_k)
    buffers = {}

    def add_quantised(prefix: str, blocks: int) -> None:
        if stages.int8_qk:
            buffers[f"{prefix}k_int8"] = Buffer((*k_heads, blocks * block, dim), torch.int8)
            buffers[f"{prefix}k_scale"] = Buffer((*k_heads, blocks), torch.float32)
        if stages.fp8_v:
            assert device.fp8 is not None
            # Each block is transposed: 8-bit matrix instructions read along the keys.
            buffers[f"{prefix}v_fp8"] = Buffer((*k_heads, blocks * dim_v, block), device.fp8)

    if problem.q_to_kv is None:
        buffers["indices"] = Buffer(problem.map_shape, torch.int32)  # first, it holds the scores
        buffers["counts"] = Buffer((*q_blocks, 3), torch.int32)
    if problem.key_mask is not None:
        buffers["key_counts"] = Buffer((problem.batch, problem.blocks_k), torch.int32)
    if stages.selects and problem.v is not None:
        buffers["block_mask"] = Buffer(problem.map_shape, torch.bool)
    if stages.probes:
        shape = (probe_round(problem) * PROBE_BLOCKS, problem.blocks_k, PROBE_ROWS)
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
        buffers["partials"] = Buffer((*k_blocks, max(dim, dim_v)), torch.float32)
    if stages.centres_k:
        buffers["centre"] = Buffer((*k_heads, dim), torch.float32)
    if stages.int8_qk:
        buffers["q_int8"] = Buffer((*q_heads, problem.seq_q, dim), torch.int8)
        buffers["q_scale"] = Buffer((*q_heads, problem.seq_q), torch.float32)
    if stages.int8_qk and stages.centres_k:
        buffers["q_bias"] = Buffer((*q_heads, problem.seq_q), torch.float32)  # q . centre
    if stages.fp8_v:
        buffers["v_scale"] = Buffer((*k_heads, dim_v), torch.float32)
    add_quantised("", problem.blocks_k)
    if stages.fills:
        groups = problem.blocks_k * block // FILL_GROUP
        buffers["pooled_k"] = Buffer((*k_heads, groups, dim), problem.q.dtype)
        buffers["pooled_v"] = Buffer((*k_heads, groups, dim_v), problem.q.dtype)
        buffers["pooled_real"] = Buffer((requests, groups), torch.bool)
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


def scored_rows(problem: BlockProblem) -> int:
    return PROBE_BLOCKS if problem.options.predictor == "probe" else MEAN_BLOCKS


def scored_tiles(problem: BlockProblem) -> int:
    """The most tiles of `scored_rows` rows of blocks. See `request.find_rows`."""
    rows, sharing = scored_rows(problem), problem.k.shape[0] // problem.batch
    each = problem.blocks_q * problem.heads_q // problem.heads_k + sharing * (rows - 1)
    return problem.batch * problem.heads_k * (each // rows)


def probe_round(problem: BlockProblem) -> int:
    """How many tiles run at a time. The results of all would be four times the size of the LUT."""
    tile_bytes = PROBE_BLOCKS * PROBE_ROWS * problem.blocks_k * 4
    return max(1, min(scored_tiles(problem), _PROBE_BYTES // tile_bytes))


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


def lut_arguments(lut: BlockLut | None) -> tuple[Any, ...]:
    """Kernel arguments: the LUT's tensors, and `LUT_STRIDES`."""
    return (*[None] * len(BlockLut._fields), 0, 0, 0) if lut is None else (*lut, *lut.strides)


def channels_v(problem: BlockProblem) -> int:
    """K stands in for V where a problem only predicts."""
    return (problem.k if problem.v is None else problem.v).shape[3]


def padded(channels: int) -> int:
    """A head size inside kernels, which read the missing channels as zeros."""
    return max(64, 1 << (channels - 1).bit_length())


def padded_dim(problem: BlockProblem) -> int:
    return padded(problem.head_dim)
