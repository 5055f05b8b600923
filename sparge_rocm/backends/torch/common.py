"""What the kernels of this back end share: their plans, tokens in blocks, and 8-bit roundings."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from sparge_rocm._core.device import hadamard
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv, finite_or_zero
from sparge_rocm._core.workspace import Buffer, carve, total_bytes
from sparge_rocm.backends.kernel import Plan

_INT8_MAX = 127
_FP8 = torch.float8_e4m3fnuz
_WEIGHT_BOOST = 128  # lifts weights of at most 1 to the top of its range


def unsupported(problem: object) -> str | None:
    """These kernels take everything."""
    return None


def plan_of(function: Callable[..., None], buffers: Mapping[str, Buffer] | None = None) -> Plan:
    """Each run calls `function(problem, *results, *buffers)`, with autocast off."""

    def run(problem: Any, results: Sequence[torch.Tensor], workspace: torch.Tensor) -> None:
        with torch.autocast(problem[0].device.type, enabled=False):
            function(problem, *results, *carve(workspace, buffers or {}).values())

    return Plan(total_bytes(buffers or {}), run)


def refuse_capture(q: torch.Tensor) -> None:
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "backend='torch' cannot run under graph capture; "
            "use float16 or bfloat16 and a head size that backend='triton' supports"
        )


def capped(scores: torch.Tensor, problem: BlockProblem) -> torch.Tensor:
    """Scaled scores under any soft cap."""
    cap = problem.options.softcap
    return (scores / cap).tanh_().mul_(cap) if cap else scores


def add_rows(total: torch.Tensor, index: torch.Tensor, terms: torch.Tensor) -> None:
    """`total[index] += terms`, repeats included, in whichever way the device keeps in order."""
    if total.is_cpu:
        total.index_add_(0, index, terms)
    else:
        total.index_put_((index,), terms, accumulate=True)


def cells_at_once(problem: BlockProblem) -> int:
    """Scores to compute in one step: on a CPU, few enough for the operands to stay in cache."""
    return 2**21 if problem.q.is_cpu else 2**26


def pieces(
    problem: BlockProblem, cells_per_block: int
) -> Iterator[tuple[int, slice, slice, slice]]:
    """(batch item, query heads, their KV heads, query blocks), each with a step's worth of cells.

    `cells_per_block` counts one query block of one query head.
    """
    group = problem.heads_q // problem.heads_k
    blocks = max(1, cells_at_once(problem) // (group * cells_per_block))
    # Short runs of query blocks let a window leave out most of the keys that it hides.
    run = min(blocks, cdiv(problem.blocks_q, 8 if problem.masked else 1))
    heads = blocks // run
    for item, head, row in itertools.product(
        range(problem.batch), range(0, problem.heads_k, heads), range(0, problem.blocks_q, run)
    ):
        rows = slice(row, min(row + run, problem.blocks_q))
        yield item, slice(head * group, (head + heads) * group), slice(head, head + heads), rows


def reach(problem: BlockProblem, rows: slice) -> tuple[range, range]:
    """The keys that the window shows to some query of these blocks, and to all of them."""
    window, block = problem.window, problem.options.block_m
    first, last = rows.start * block, min(rows.stop * block, problem.seq_q) - 1
    some, every = (
        range(
            max(left + window.min_offset, 0),
            max(min(right + window.max_offset + 1, problem.seq_k), 0),
        )
        for left, right in ((first, last), (last, first))
    )
    return some, every


def in_blocks(x: torch.Tensor, block: int, real: torch.Tensor | None = None) -> torch.Tensor:
    """[B, H, S, D] as [B, H, N, block, D], with zeros for padding and wherever `real` is False."""
    if real is not None:
        x = torch.where(real[:, None, :, None], x, 0)
    if padding := -x.shape[2] % block:
        x = torch.nn.functional.pad(x, (0, 0, 0, padding))
    return x.unflatten(2, (-1, block))


def real_tokens(x: torch.Tensor, block: int, real: torch.Tensor | None = None) -> torch.Tensor:
    """bool [B, 1, N, block, 1]: the positions of `in_blocks(x, block, real)` that hold a token."""
    return in_blocks(x.new_ones(x.shape[0], 1, x.shape[2], 1, dtype=torch.bool), block, real) != 0


def centred_keys(
    problem: BlockProblem, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | float]:
    """K in blocks, less its mean if the call smooths; and what was subtracted.

    A block that is not finite leaves the mean, and so the other blocks, as they are.
    """
    k = in_blocks(problem.k, problem.options.block_n, problem.key_mask).to(dtype)
    if not problem.options.smooth_k:
        return k, 0.0
    real = real_tokens(problem.k, problem.options.block_n, problem.key_mask)
    mean = finite_or_zero(k.sum(3, keepdim=True)).sum(2, keepdim=True) / real.sum(
        (2, 3), keepdim=True
    ).clamp(min=1)
    return (k - mean) * real, mean


def through_int8(blocks: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """The values that int8 can hold after a Hadamard rotation, with one scale across `dims`."""
    channels = blocks.shape[-1]
    size = 1 << (channels - 1).bit_length()
    rotation = hadamard(size, blocks.dtype, blocks.device)[:channels] / size**0.5
    rotated = blocks @ rotation
    step = _step(rotated.abs().amax(dims, keepdim=True), _INT8_MAX)
    return (rotated / step).round() * step @ rotation.T


def through_fp8(blocks: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The values that e4m3 can hold, with the scale of each head and channel of V's blocks."""
    largest = finite_or_zero(v).abs().amax((2, 3), keepdim=True).to(blocks.dtype)
    step = _step(largest, torch.finfo(_FP8).max)
    return (blocks / step).to(_FP8).to(blocks.dtype) * step


def weights_through_fp8(weights: torch.Tensor, block: int, first: int = 0) -> torch.Tensor:
    """Those of keys `first` and on, as kernels round them: relative to each tile's largest."""
    before, count = first % block, weights.shape[-1]
    padded = torch.nn.functional.pad(weights, (before, -(before + count) % block))
    tiles = padded.unflatten(-1, (-1, block))
    step = _step(tiles.amax(-1, keepdim=True), _WEIGHT_BOOST)
    return ((tiles / step).to(_FP8).to(tiles.dtype) * step).flatten(-2).narrow(-1, before, count)


def _step(largest: torch.Tensor, levels: float) -> torch.Tensor:
    return (largest / levels).clamp(min=torch.finfo(largest.dtype).tiny)
