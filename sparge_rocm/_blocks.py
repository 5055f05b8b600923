"""Block tables in plain PyTorch: which tiles a mask touches, and the list form of a table."""

import torch

from sparge_rocm._call import Band, Call


def block_bounds(
    tokens: int, block: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first and the last real token of every block."""
    first = torch.arange(0, tokens, block, device=device)
    return first, (first + block - 1).clamp(max=tokens - 1)


def classify(call: Call, rows: slice = slice(None)) -> tuple[torch.Tensor, torch.Tensor]:
    """(visible, full) as bool [B|1, 1, rows, Nk].

    A visible tile holds a pair that the masks allow. A full one needs no masking at all.
    """
    device, band, block_n = call.q.device, call.band, call.options.block_n
    first_q, last_q = (
        bound[rows, None] for bound in block_bounds(call.seq_q, call.options.block_m, device)
    )
    first_k, last_k = block_bounds(call.seq_k, block_n, device)

    def real_keys(first: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        if call.key_mask is None:
            return (last + 1 - first)[None, None]
        before = torch.nn.functional.pad(call.key_mask.cumsum(-1, dtype=torch.int32), (1, 0))
        return (before[:, (last + 1).clamp(min=0)] - before[:, first.clamp(max=call.seq_k)])[
            :, None
        ]

    visible = real_keys(first_k.maximum(first_q + band.low), last_k.minimum(last_q + band.high)) > 0
    return visible, uncut(call, rows) & (real_keys(first_k[None], last_k[None]) == block_n)


def classify_all(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    visible, full = zip(*(classify(call, rows) for rows in row_chunks(call)), strict=True)
    return torch.cat(visible, 2), torch.cat(full, 2)


def uncut(call: Call, rows: slice) -> torch.Tensor:
    """bool [rows, Nk]: the tiles that lie wholly inside the band."""
    first_q, last_q = block_bounds(call.seq_q, call.options.block_m, call.q.device)
    first_k, last_k = block_bounds(call.seq_k, call.options.block_n, call.q.device)
    band = call.band
    return (last_k - first_q[rows, None] <= band.high) & (first_k - last_q[rows, None] >= band.low)


def in_band(queries: torch.Tensor, keys: torch.Tensor, band: Band) -> torch.Tensor:
    return (keys >= queries + band.low) & (keys <= queries + band.high)


def true_first(mask: torch.Tensor) -> torch.Tensor:
    """Each row's True columns in ascending order, followed by its False ones."""
    return torch.argsort(~mask, dim=-1, stable=True)


def count_listed(columns: torch.Tensor, counts: torch.Tensor, width: int) -> torch.Tensor:
    """int32 [..., width]: how often each column is among the first `counts[...]` of a row."""
    live = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    columns = torch.where(live, columns, width).long()  # the rest may be junk
    table = columns.new_zeros(*columns.shape[:-1], width + 1, dtype=torch.int32)
    return table.scatter_add_(-1, columns, live.int().expand_as(columns))[..., :width]


def row_chunks(call: Call) -> list[slice]:
    """Ranges of query blocks that keep temporaries small, however long the sequence."""
    step = max(1, 2**22 // (call.batch * call.heads_q * call.blocks_k))
    return [slice(start, start + step) for start in range(0, call.blocks_q, step)]


def count_visible(call: Call) -> torch.Tensor:
    """Visible blocks over the whole batch and all heads, without waiting for the device."""
    counts = [classify(call, rows)[0].sum((1, 2, 3)) for rows in row_chunks(call)]
    return torch.stack(counts).sum(0).expand(call.batch).sum() * call.heads_q
