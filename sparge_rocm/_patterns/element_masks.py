"""What a `mask_mod` keeps of each tile, and the tokens that it leaves unseen.

Those may hold anything, and a weight of zero does not keep NaN out of a product.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import WORD, unpack_bits
from sparge_rocm._core.problem import BlockProblem

ABSENT, WHOLE = -1, 0
"""Mask ids of a tile that keeps no cell, and of one that keeps all. Bitmask 0 is all ones."""

_NEVER = 2**31 - 1  # the least offset of a token that keeps no cell; its greatest is -_NEVER
_TILES_AT_ONCE = 256
_WORDS_AT_ONCE = 2**23


class ElementMasks(NamedTuple):
    mask_ids: torch.Tensor  # int32 [B|1, H|1, Nq, layers, Nk]; a layer for each time listed
    by_query: torch.Tensor  # bitmasks for `q_to_kv`
    by_key: torch.Tensor  # and for `kv_to_q`
    offsets: torch.Tensor  # [B|1, H|1, 2, Nk, tile]: each key's least and greatest `key - query`
    all_seen: tuple[int, int]  # a one-sided window that reaches down and up to these hides no key
    empty_rows: bool  # whether a query sees no key

    @classmethod
    def of(
        cls,
        mask_ids: torch.Tensor,
        by_query: torch.Tensor,
        by_key: torch.Tensor,
        lengths: tuple[int, int],
    ) -> "ElementMasks":
        seq_q, seq_k = lengths
        offsets = _offsets(mask_ids, by_key, seq_q)
        if (offsets == offsets[:, :1]).all():
            offsets = offsets[:, :1].clone()
        least, greatest = offsets.flatten(3)[..., :seq_k].unbind(2)
        of_queries = _offsets(mask_ids.transpose(2, 4), by_query, seq_k).flatten(3)[..., :seq_q]
        all_seen = int(greatest.min()), int(least.max())
        return cls(mask_ids, by_query, by_key, offsets, all_seen, int(of_queries.max()) == _NEVER)

    def to(self, device: torch.device) -> "ElementMasks":
        mask_ids, by_query, by_key, offsets = (x.to(device) for x in self[:4])
        return ElementMasks(mask_ids, by_query, by_key, offsets, self.all_seen, self.empty_rows)

    def part(
        self, cut: Callable[[torch.Tensor], torch.Tensor], whole: BlockProblem
    ) -> "ElementMasks":
        """`cut` takes [B|1, H|1, Nq, ..., Nk]. Keys count as seen if the whole call sees them."""
        if (seen := self._seen(whole)) is None:
            return self._replace(mask_ids=cut(self.mask_ids), all_seen=(_NEVER, -_NEVER))
        seen = cut(seen.mT[:, :, None].expand(-1, -1, self.mask_ids.shape[2], -1, -1))[:, :, 0].mT
        least = torch.where(seen, -_NEVER, _NEVER)
        return self._replace(
            mask_ids=cut(self.mask_ids),
            offsets=torch.stack([least, -least], 2),
            all_seen=(-_NEVER, _NEVER),
        )

    def hide_unseen(self, problem: BlockProblem) -> BlockProblem:
        """Keys that no head sees become padding. Those that only some KV heads see, 0 elsewhere."""
        _, k, v, key_mask, _, options = problem[:6]
        if self.empty_rows or options.has_window or key_mask is not None:
            problem = problem._replace(options=options._replace(empty_rows=True))
        if (seen := self._seen(problem)) is None:
            return problem
        seen = seen.flatten(2)[..., : problem.seq_k]
        if seen.shape[1] > 1 and problem.heads_k > 1:
            assert v is not None
            by_kv_head = seen.unflatten(1, (problem.heads_k, -1)).any(2)[..., None]
            k, v = k.where(by_kv_head, 0), v.where(by_kv_head, 0)
        real = seen.any(1).expand(problem.batch, -1)
        return problem._replace(k=k, v=v, key_mask=real if key_mask is None else real & key_mask)

    def _seen(self, problem: BlockProblem) -> torch.Tensor | None:
        """bool [B|1, H|1, Nk, tile]: the keys that are seen within the window. None is all."""
        low, high, _ = problem.window
        if problem.is_empty:
            return None
        if low > 1 - problem.seq_q and high < problem.seq_k - 1:
            return self._seen_between(low, high, problem.seq_q)
        if low <= self.all_seen[0] and high >= self.all_seen[1]:
            return None
        least, greatest = self.offsets.unbind(2)
        return (least <= high) & (greatest >= low)

    def _seen_between(self, low: int, high: int, seq_q: int) -> torch.Tensor:
        """A window of two sides may fall between a key's queries, so this reads its bitmasks."""
        items, heads, rows, _, columns = self.mask_ids.shape
        (_, tile_n, words), device = self.by_key.shape, self.by_key.device
        tile_m, column = words * WORD, torch.arange(columns, device=device)[:, None]
        keys = column * tile_n + torch.arange(tile_n, device=device)
        start, stop = (keys - high).clamp(min=0), (keys - low + 1).clamp(max=seq_q)
        seen = keys.new_zeros(items, heads, columns, tile_n, dtype=torch.bool)
        crossed = torch.arange(min((high - low + tile_n) // tile_m + 2, rows), device=device)
        for steps in crossed.split(max(1, _WORDS_AT_ONCE // (seen.numel() * words))):
            row = start[:, :1] // tile_m + steps
            ids = self.mask_ids[:, :, :, 0][:, :, row.clamp(max=rows - 1), column]
            first = row[..., None, None] * tile_m + torch.arange(0, tile_m, WORD, device=device)
            before, through = ((x[:, None, :, None] - first).clamp(0, WORD) for x in (start, stop))
            inside = (2**through - 2**before).clamp(min=0).int()
            kept = (self.by_key[ids.clamp(min=WHOLE)] & inside != 0).any(-1)
            seen = seen | (kept & (ids != ABSENT)[..., None]).any(3)
        return seen


def _offsets(mask_ids: torch.Tensor, bitmasks: torch.Tensor, others: int) -> torch.Tensor:
    """[B, H, 2, N, tile]: the extremes of `own - other`, for the tokens along the last axis."""
    whole = mask_ids == WHOLE
    rank = whole.cumsum(2, dtype=torch.int32)
    outermost = whole & ((rank == 1) | (rank == rank[:, :, -1:]))
    items, heads, _, _, tiles = mask_ids.shape
    size = bitmasks.shape[1]
    extremes = mask_ids.new_full((items * heads * tiles, 2, size), _NEVER)  # the second is negated
    for where in ((mask_ids > WHOLE) | outermost).nonzero().split(_TILES_AT_ONCE):
        batch, head, other, _, own = where.T[..., None]
        cells = unpack_bits(bitmasks[mask_ids[where.unbind(1)]]).to(torch.uint8)
        (kept, ahead), behind, width = cells.max(2), cells.flip(2).argmax(2), cells.shape[2]
        # Cells past the end repeat the last.
        first = other * width + ahead
        last = ((other + 1) * width - 1 - behind).clamp(max=others - 1)
        tokens = own * size + torch.arange(size, device=own.device)
        found = torch.stack([tokens - last, first - tokens], 1).where(kept[:, None] > 0, _NEVER)
        target = ((batch * heads + head) * tiles + own)[..., None].expand_as(found)
        extremes.scatter_reduce_(0, target, found.int(), "amin")
    least, negated = extremes.view(items, heads, tiles, 2, size).unbind(3)
    return torch.stack([least, -negated], 2)
