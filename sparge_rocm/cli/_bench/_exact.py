"""One head's results in float64, without a table of all its cells."""

import functools
from collections.abc import Callable, Sequence

import torch

from sparge_rocm.cli._bench._contest import passes_of

Seen = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Which keys the queries see, from positions that broadcast."""

_CELLS = 2**25  # at a time


def exact_head(seen: Seen, head: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """out, dQ, dK and dV, from one head's [S, D] Q, K, V and dO. Every query must see a key."""
    q, k, v, d_out = (x.double() for x in head)
    queries, keys = (torch.arange(len(x), device=x.device) for x in (q, k))
    out, d_q, d_k, d_v = (torch.zeros_like(x) for x in (d_out, q, k, v))
    for rows in queries.split(max(1, _CELLS // len(k))):
        mask = seen(rows[:, None], keys)
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask)
        out[rows] = attend(q[rows], k, v)
        d_q[rows], k_part, v_part = passes_of(attend, (q[rows], k, v), d_out[rows], "both")()
        d_k, d_v = d_k + k_part, d_v + v_part
    return [out, d_q, d_k, d_v]
