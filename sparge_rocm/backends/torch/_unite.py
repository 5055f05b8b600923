"""The union of the keys that a group of queries lists, by sorting."""

import torch

_CELLS = 2**23  # entries sorted at a time


def unite(
    indices: torch.Tensor,
    seq_k: int,
    queries: int,
    keys: torch.Tensor,
    seen_by: torch.Tensor,
    spans: torch.Tensor,
) -> None:
    """For each group of `queries` rows: its keys in order, a bit for each row, and its span."""
    seq_q, listed = indices.shape
    first = torch.arange(0, seq_q, queries, device=indices.device)
    spans.zero_()
    spans[:, 0], spans[:, 1] = first, (first + queries).clamp_max(seq_q)
    member = torch.arange(queries, device=indices.device)[:, None]
    step = max(1, _CELLS // (queries * listed))
    for start in range(0, len(first), step):
        groups = slice(start, start + step)
        rows = indices[start * queries : (start + step) * queries].long()
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % queries), value=-1)
        rows = rows.where((rows >= 0) & (rows < seq_k), seq_k).unflatten(0, (-1, queries))
        cells = (rows * queries + member).flatten(1).sort().values
        key = cells // queries
        real = key < seq_k
        slot = (real & _differs(key)).cumsum(1) - 1
        spans[groups, 4] = slot[:, -1] + 1
        slot.clamp_min_(0)
        bit = (1 << cells % queries) * (real & _differs(cells))
        seen_by[groups].zero_().scatter_add_(1, slot, bit.int())
        keys[groups].fill_(-1).scatter_reduce_(1, slot, key.where(real, -1).int(), "amax")


def _differs(rows: torch.Tensor) -> torch.Tensor:
    """Which entries, none negative, differ from the one before them."""
    return rows != torch.nn.functional.pad(rows[:, :-1], (1, 0), value=-1)
