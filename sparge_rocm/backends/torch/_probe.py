"""Block scores from the true softmax of a few queries in each block."""

import math

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import MASS_FLOOR, PROBE_ROWS, Call, evenly_spaced
from sparge_rocm.backends import _constants
from sparge_rocm.backends.torch import _tokens


def probe_scores(call: Call) -> torch.Tensor:
    """fp32 [B, Hq, Nq, Nk]: the log of the mass that a query block's probe rows give, summed."""
    options, device = call.options, call.q.device
    first, last = _blocks.block_bounds(call.seq_q, options.block_m, device)
    offsets = _constants.table(
        tuple(evenly_spaced(PROBE_ROWS, options.block_m)), first.dtype, device
    )
    probes = (first[:, None] + offsets).minimum(last[:, None])
    q = call.q[:, :, probes].float() * options.scale
    k = _tokens.in_blocks(call.k, options.block_n).flatten(2, 3).float()
    real = _tokens.real_tokens(call.k, options.block_n, call.key_mask).flatten(1)
    keys = torch.arange(k.shape[2], device=device)

    mass = q.new_empty(call.map_shape)
    for item, heads, kv_heads, rows in _tokens.pieces(call, PROBE_ROWS * len(keys)):
        queries, head_keys = q[item, heads, rows], k[item, kv_heads]
        scores = queries.reshape(len(head_keys), -1, call.head_dim) @ head_keys.mT
        scores = scores.view(*queries.shape[:3], -1)
        if call.masked:
            seen = _blocks.in_band(probes[rows, :, None], keys, call.band) & real[item]
            scores.masked_fill_(~seen, -math.inf)
        else:
            scores[..., call.seq_k :] = -math.inf
        by_block = scores.softmax(-1).unflatten(-1, (-1, options.block_n)).sum(-1)
        mass[item, heads, rows] = by_block.nansum(2)  # a probe that sees nothing gives NaN
    return mass.clamp_(min=MASS_FLOOR).log_()
