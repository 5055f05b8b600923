"""A problem's LUT in batches. A "row" here is one (batch item, head, query tile)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import BlockLut, unpack_bits, within_boxes
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.torch import common


class Step(NamedTuple):
    """Rows whose lists agree in their numbers of full and of masked entries."""

    rows: torch.Tensor  # flat [B, Hq, Nq] indices
    source: torch.Tensor  # the flat [B, Hk, Nk] indices of their entries, row by row
    seen: torch.Tensor | None  # bool [rows, block_m, keys of the masked entries], which come last

    def gather(self, tiles: torch.Tensor) -> torch.Tensor:
        """[rows, keys, D] from K or V as [B * Hk * Nk, block_n, D]."""
        return tiles.index_select(0, self.source).view(len(self.rows), -1, tiles.shape[-1])


def steps(problem: BlockProblem, lut: BlockLut) -> Iterator[Step]:
    options = problem.options
    real_keys = common.real_tokens(problem.k, options.block_n, problem.key_mask)[:, 0, :, :, 0]
    index = torch.arange(lut.counts[..., 0].numel(), device=problem.q.device)
    list_of = index.view(lut.counts.shape[:3]).expand(problem.map_shape[:3]).flatten()
    full, listed, _ = lut.counts.flatten(0, 2)[list_of].long().unbind(1)
    starts = (index * lut.strides[2] if lut.starts is None else lut.starts.flatten())[list_of]
    bound = lut.indices.shape[-1] + 1
    kinds, order = (listed * bound + full).sort(stable=True)
    distinct, sizes = kinds.unique_consecutive(return_counts=True)
    at_once = common.cells_at_once(problem) // (options.block_m * options.block_n)
    for kind, alike in zip(distinct.tolist(), order.split(sizes.tolist()), strict=True):
        stop, start = divmod(kind, bound)
        for rows in alike.split(max(1, at_once // stop)) if stop else ():
            entries = starts[rows, None] + torch.arange(stop, device=rows.device)
            tiles = lut.indices.flatten()[entries].long()
            seen = _seen(problem, real_keys, rows, tiles[:, start:]) if stop > start else None
            if seen is not None and lut.mask_ids is not None:
                mask_ids = lut.mask_ids.flatten()[entries[:, start:]]
                seen &= _element_masks(problem, lut, rows, tiles[:, start:], mask_ids)
            kv_head = rows // (problem.blocks_q * (problem.heads_q // problem.heads_k))
            yield Step(rows, (kv_head[:, None] * problem.blocks_k + tiles).flatten(), seen)


def queries_of(problem: BlockProblem, rows: torch.Tensor) -> torch.Tensor:
    """Token positions, [rows, block_m, 1]."""
    return _positions(rows % problem.blocks_q, problem.options.block_m)[..., None]


def scores_of(
    problem: BlockProblem, step: Step, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Scaled and capped scores, -inf where hidden; and the cap's derivative if there is one."""
    scores, slope = q @ k.mT * problem.options.scale, None
    if softcap := problem.options.softcap:
        tanh = (scores / softcap).tanh()
        scores, slope = softcap * tanh, 1 - tanh * tanh
    return apply_mask(step, scores, -math.inf), slope


def apply_mask(step: Step, cells: torch.Tensor, value: float) -> torch.Tensor:
    """In place."""
    if step.seen is not None:
        cells[..., -step.seen.shape[-1] :].masked_fill_(~step.seen, value)
    return cells


def _positions(tiles: torch.Tensor, size: int) -> torch.Tensor:
    return tiles[..., None] * size + torch.arange(size, device=tiles.device)


def _seen(
    problem: BlockProblem, real_keys: torch.Tensor, rows: torch.Tensor, tiles: torch.Tensor
) -> torch.Tensor:
    keys = _positions(tiles, problem.options.block_n).flatten(1)
    real = real_keys[rows[:, None] // (problem.heads_q * problem.blocks_q), tiles].flatten(1)
    return problem.window.holds(queries_of(problem, rows), keys[:, None]) & real[:, None]


def _element_masks(
    problem: BlockProblem,
    lut: BlockLut,
    rows: torch.Tensor,
    tiles: torch.Tensor,
    mask_ids: torch.Tensor,
) -> torch.Tensor:
    if lut.bitmasks is not None:
        return unpack_bits(lut.bitmasks[mask_ids]).transpose(1, 2).flatten(2)
    assert lut.boxes is not None
    queries = queries_of(problem, rows)[..., None]
    keys = _positions(tiles, problem.options.block_n)[:, None]
    return within_boxes(lut.boxes[mask_ids][:, None, :, None], queries, keys).flatten(2)
