"""QSA at its production shape, beside dense causal attention."""

import functools
from collections.abc import Iterator

import torch

from sparge_rocm import qsa_attn
from sparge_rocm.cli._bench._contest import (
    PASSES,
    Attend,
    Contest,
    Entrant,
    dtype_on,
    passes_of,
    worst_error,
)
from sparge_rocm.cli._bench._peers import dense_entrant

HEADS, KV_HEADS, DIM, BLOCK = 24, 2, 256, 4
_SAMPLED_ROWS = 16
_CHUNK = 2560


def contests(device: torch.device) -> Iterator[Contest]:
    tokens, budget = (65536, 2048) if device.type == "cuda" else (512, 64)
    dtype = dtype_on(device)
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, d_out = (
        torch.randn(tokens, heads, DIM, generator=generator, device=device, dtype=dtype)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    picks = {
        name: random_picks(tokens, budget, lifetime, generator)
        for name, lifetime in (("uniform picks", 1), ("picks 90% shared", 10))
    }
    cells = int((picks["uniform picks"] >= 0).sum())  # the same for any picks
    case = f"{tokens} tokens, {HEADS}/{KV_HEADS} heads, d={DIM}, {budget} keys a query"
    heads_first = [x.transpose(0, 1)[None] for x in (q, k, v)]
    for passes in ("forward", "backward"):
        entrants, operations = [], 4 * cells * HEADS * DIM * PASSES[passes]
        for name, indices in picks.items():
            attend = functools.partial(qsa_attn, indices=indices, block_size=BLOCK)
            error = _error(attend, (q, k, v), indices, d_out, passes)
            run = passes_of(attend, (q, k, v), d_out, passes)
            entrants.append(Entrant(f"sparge, {name}", run, operations, error))
        entrants.append(dense_entrant(*heads_first, causal=True, passes=passes))
        yield Contest(case, passes, cells / (tokens * (tokens + 1) / 2), entrants)


def random_picks(
    tokens: int, budget: int, lifetime: int, generator: torch.Generator
) -> torch.Tensor:
    """Rows as the indexer makes them, but from random scores.

    A block's score is drawn anew every `lifetime` queries, at a different time for each block. So
    a query keeps about 1 - 1 / lifetime of the picks of the one before, wherever it stands.
    """
    device, blocks, kept = generator.device, tokens // BLOCK, budget // BLOCK
    block, within = torch.arange(blocks, device=device), torch.arange(BLOCK, device=device)
    rows = torch.empty(tokens, kept + 1, BLOCK, dtype=torch.int64, device=device)
    for first in range(0, tokens, _CHUNK):
        query = torch.arange(first, min(first + _CHUNK, tokens), device=device)[:, None]
        complete = (query + 1) // BLOCK
        draws = torch.rand(len(query) // lifetime + 2, blocks, generator=generator, device=device)
        scores = draws.gather(0, (query - first + block % lifetime) // lifetime)
        picks = scores.masked_fill_(block >= complete, -1).topk(kept).indices
        keys = (
            torch.cat((picks.where(picks < complete, -1), complete), 1)[..., None] * BLOCK + within
        )
        rows[query[:, 0]] = keys.where((keys >= 0) & (keys <= query[..., None]), -1)
    return rows.flatten(1)


def _error(
    attend: Attend,
    inputs: tuple[torch.Tensor, ...],
    indices: torch.Tensor,
    d_out: torch.Tensor,
    passes: str,
) -> float:
    """On evenly spaced rows. Only they get a gradient, so that all of dK and dV can be checked."""
    rows = slice(len(indices) // _SAMPLED_ROWS - 1, None, len(indices) // _SAMPLED_ROWS)
    listed = indices[rows]

    def exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = torch.einsum("thgd,tnhd->thgn", q.unflatten(1, (KV_HEADS, -1)), k[listed])
        weights = (scores * DIM**-0.5).masked_fill(listed[:, None, None] < 0, -torch.inf).softmax(3)
        return torch.einsum("thgn,tnhd->thgd", weights, v[listed]).flatten(1, 2)

    wide = (inputs[0][rows].double(), inputs[1].double(), inputs[2].double())
    sampled = torch.zeros_like(d_out)
    sampled[rows] = d_out[rows]
    ours, *of_keys = passes_of(attend, inputs, sampled, passes)()
    expected = passes_of(exact, wide, d_out[rows].double(), passes)()
    return worst_error((ours[rows], *of_keys), expected)
