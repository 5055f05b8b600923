"""A call's lists in batches. A "row" here is one (batch item, head, query tile)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparge_rocm import _blocks, _tiles
from sparge_rocm._call import Call
from sparge_rocm._tiles import Lists
from sparge_rocm.backends.torch import _tokens


class Step(NamedTuple):
    """Rows whose lists agree in their numbers of full and of masked entries."""

    rows: torch.Tensor  # flat [B, Hq, Nq] indices
    source: torch.Tensor  # the flat [B, Hk, Nk] indices of their entries, row by row
    seen: torch.Tensor | None  # bool [rows, block_m, keys of the masked entries], which come last

    def gather(self, tiles: torch.Tensor) -> torch.Tensor:
        """[rows, keys, D] from K or V as [B * Hk * Nk, block_n, D]."""
        return tiles.index_select(0, self.source).view(len(self.rows), -1, tiles.shape[-1])


def steps(call: Call, lists: Lists) -> Iterator[Step]:
    options = call.options
    real_keys = _tokens.real_tokens(call.k, options.block_n, call.key_mask)[:, 0, :, :, 0]
    index = torch.arange(lists.ends[..., 0].numel(), device=call.q.device)
    list_of = index.view(lists.ends.shape[:3]).expand(call.map_shape[:3]).flatten()
    full, listed, _ = lists.ends.flatten(0, 2)[list_of].long().unbind(1)
    bound = lists.entries.shape[3] + 1
    kinds, order = (listed * bound + full).sort(stable=True)
    distinct, sizes = kinds.unique_consecutive(return_counts=True)
    at_once = _tokens.cells_at_once(call) // (options.block_m * options.block_n)
    for kind, alike in zip(distinct.tolist(), order.split(sizes.tolist()), strict=True):
        stop, start = divmod(kind, bound)
        for rows in alike.split(max(1, at_once // stop)) if stop else ():
            tiles = lists.entries.flatten(0, 2)[list_of[rows], :stop].long()
            seen = _seen(call, real_keys, rows, tiles[:, start:]) if stop > start else None
            if seen is not None and lists.cuts is not None:
                cuts = lists.cuts.flatten(0, 2)[list_of[rows], start:stop]
                seen &= _recorded(call, lists, rows, tiles[:, start:], cuts)
            kv_head = rows // (call.blocks_q * (call.heads_q // call.heads_k))
            yield Step(rows, (kv_head[:, None] * call.blocks_k + tiles).flatten(), seen)


def queries_of(call: Call, rows: torch.Tensor) -> torch.Tensor:
    """Token positions, [rows, block_m, 1]."""
    return _positions(rows % call.blocks_q, call.options.block_m)[..., None]


def scores_of(
    call: Call, step: Step, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Scaled and capped scores, -inf where hidden; and the cap's derivative if there is one."""
    scores, slope = q @ k.mT * call.options.scale, None
    if softcap := call.options.softcap:
        tanh = (scores / softcap).tanh()
        scores, slope = softcap * tanh, 1 - tanh * tanh
    return hide(step, scores, -math.inf), slope


def hide(step: Step, cells: torch.Tensor, value: float) -> torch.Tensor:
    """In place."""
    if step.seen is not None:
        cells[..., -step.seen.shape[-1] :].masked_fill_(~step.seen, value)
    return cells


def _positions(tiles: torch.Tensor, size: int) -> torch.Tensor:
    return tiles[..., None] * size + torch.arange(size, device=tiles.device)


def _seen(
    call: Call, real_keys: torch.Tensor, rows: torch.Tensor, tiles: torch.Tensor
) -> torch.Tensor:
    keys = _positions(tiles, call.options.block_n).flatten(1)
    real = real_keys[rows[:, None] // (call.heads_q * call.blocks_q), tiles].flatten(1)
    return _blocks.in_band(queries_of(call, rows), keys[:, None], call.band) & real[:, None]


def _recorded(
    call: Call, lists: Lists, rows: torch.Tensor, tiles: torch.Tensor, cuts: torch.Tensor
) -> torch.Tensor:
    if lists.bits is not None:
        return _tiles.unpack_bits(lists.bits[cuts]).transpose(1, 2).flatten(2)
    assert lists.limits is not None
    queries = queries_of(call, rows)[..., None]
    keys = _positions(tiles, call.options.block_n)[:, None]
    return _tiles.within_limits(lists.limits[cuts][:, None, :, None], queries, keys).flatten(2)
