"""Which blocks a window and key padding leave visible or full, and a block mask as lists."""

import torch

from sparge_rocm._core.options import UNBOUNDED
from sparge_rocm._core.problem import BlockProblem


def block_bounds(
    tokens: int, block: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first and the last real token of every block."""
    first = torch.arange(0, tokens, block, device=device)
    return first, (first + block - 1).clamp(max=tokens - 1)


def classify(problem: BlockProblem, rows: slice = slice(None)) -> tuple[torch.Tensor, torch.Tensor]:
    """(visible, full) as bool [B|1, 1, rows, Nk].

    A visible tile holds a pair that the masks allow. A full one needs no masking at all.
    """
    device, window, block_n = problem.q.device, problem.window, problem.options.block_n
    first_q, last_q = (
        bound[rows, None] for bound in block_bounds(problem.seq_q, problem.options.block_m, device)
    )
    first_k, last_k = block_bounds(problem.seq_k, block_n, device)

    def real_keys(first: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        if problem.key_mask is None:
            return (last + 1 - first)[None, None]
        before = torch.nn.functional.pad(problem.key_mask.cumsum(-1, dtype=torch.int32), (1, 0))
        return (before[:, (last + 1).clamp(min=0)] - before[:, first.clamp(max=problem.seq_k)])[
            :, None
        ]

    visible = (
        real_keys(
            first_k.maximum(first_q + window.min_offset), last_k.minimum(last_q + window.max_offset)
        )
        > 0
    )
    return visible, uncut(problem, rows) & (real_keys(first_k[None], last_k[None]) == block_n)


def classify_all(problem: BlockProblem) -> tuple[torch.Tensor, torch.Tensor]:
    visible, full = zip(*(classify(problem, rows) for rows in row_chunks(problem)), strict=True)
    return torch.cat(visible, 2), torch.cat(full, 2)


def uncut(problem: BlockProblem, rows: slice) -> torch.Tensor:
    """bool [rows, Nk]: the tiles that lie wholly inside the window."""
    first_q, last_q = block_bounds(problem.seq_q, problem.options.block_m, problem.q.device)
    first_k, last_k = block_bounds(problem.seq_k, problem.options.block_n, problem.q.device)
    window = problem.window
    return (last_k - first_q[rows, None] <= window.max_offset) & (
        first_k - last_q[rows, None] >= window.min_offset
    )


def exact_queries(problem: BlockProblem) -> torch.Tensor:
    """bool [B|1, Sq]: the last `exact_rows` queries, and the last so many that are not padding.

    A query is padding if its diagonal key is.
    """
    count, queries = (
        problem.options.exact_rows,
        torch.arange(problem.seq_q, device=problem.q.device),
    )
    last = (queries >= problem.seq_q - count)[None]
    if problem.key_mask is None:
        return last
    keys = queries + problem.window.diagonal
    inside = keys.clamp(0, problem.seq_k - 1)
    real = problem.key_mask[:, inside] | (keys != inside)
    return last | (real & (real.sum(1, keepdim=True) - real.cumsum(1) < count))


def rows_holding(queries: torch.Tensor, block_m: int) -> torch.Tensor:
    """bool [B, Sq] as [B, 1, Nq, 1]: the rows of blocks that hold any of these queries."""
    padded = torch.nn.functional.pad(queries, (0, -queries.shape[1] % block_m))
    return padded.unflatten(1, (-1, block_m)).any(2)[:, None, :, None]


def hide_unseen_keys(problem: BlockProblem) -> BlockProblem:
    """Keys that no query sees may hold anything, so they become padding, which no kernel reads.

    The window can leave some. So can a block mask, whose dropped blocks only 8 bits would read.
    """
    options, seen = problem.options, problem.key_mask
    if options.left != UNBOUNDED or options.right != UNBOUNDED:
        (first, max_offset, _), seq_k = problem.window, problem.k.shape[2]
        stop = problem.q.shape[2] + max_offset
        if first > 0 or stop < seq_k:
            reached = problem.q.new_zeros(1, seq_k, dtype=torch.bool)
            reached[:, max(first, 0) : max(stop, 0)] = True
            seen = reached if seen is None else seen & reached
    in_place = not (options.fill or options.regroup)  # or the blocks' keys count, or lie elsewhere
    if options.quant != "none" and problem.block_mask is not None and in_place:
        kept = problem.block_mask.any((1, 2)).repeat_interleave(options.block_n, 1)
        seen = kept[:, : problem.seq_k] if seen is None else seen & kept[:, : problem.seq_k]
    if seen is problem.key_mask or seen is None:
        return problem
    return problem._replace(key_mask=seen.expand(problem.q.shape[0], -1))


def true_first(mask: torch.Tensor) -> torch.Tensor:
    """Each row's True columns in ascending order, followed by its False ones."""
    return torch.argsort(~mask, dim=-1, stable=True)


def count_listed(columns: torch.Tensor, counts: torch.Tensor, width: int) -> torch.Tensor:
    """int32 [..., width]: how often each column is among the first `counts[...]` of a row."""
    live = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    columns = torch.where(live, columns, width).long()  # the rest may be junk
    table = columns.new_zeros(*columns.shape[:-1], width + 1, dtype=torch.int32)
    return table.scatter_add_(-1, columns, live.int().expand_as(columns))[..., :width]


def row_chunks(problem: BlockProblem) -> list[slice]:
    """Ranges of query blocks that keep temporaries small, however long the sequence."""
    step = max(1, 2**22 // (problem.batch * problem.heads_q * problem.blocks_k))
    return [slice(start, start + step) for start in range(0, problem.blocks_q, step)]


def count_visible(problem: BlockProblem) -> torch.Tensor:
    """Visible blocks over the whole batch and all heads, without waiting for the device."""
    counts = [classify(problem, rows)[0].sum((1, 2, 3)) for rows in row_chunks(problem)]
    return torch.stack(counts).sum(0).expand(problem.batch).sum() * problem.heads_q
