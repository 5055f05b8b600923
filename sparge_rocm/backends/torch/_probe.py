"""Block scores from the true softmax of a few queries in each block."""

import math

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import MASS_FLOOR, PROBE_ROWS, Call, count_blocks, evenly_spaced
from sparge_rocm.backends import _constants
from sparge_rocm.backends.torch import _tokens


def probe_scores(call: Call) -> torch.Tensor:
    """fp32 [B, Hq, Nq, Nk]: the log of the mass that a query block's probe rows give, summed."""
    options, device, block = call.options, call.q.device, call.options.block_n
    first, last = _blocks.block_bounds(call.seq_q, options.block_m, device)
    offsets = _constants.table(
        tuple(evenly_spaced(PROBE_ROWS, options.block_m)), first.dtype, device
    )
    probes = (first[:, None] + offsets).minimum(last[:, None])
    q = call.q[:, :, probes].float() * options.scale
    k = _tokens.in_blocks(call.k, block).flatten(2, 3).float()
    real = _tokens.real_tokens(call.k, block, call.key_mask).flatten(1)
    keys = torch.arange(k.shape[2], device=device)

    mass = q.new_zeros(call.map_shape)
    for item, heads, kv_heads, rows in _tokens.pieces(call, PROBE_ROWS * len(keys)):
        some, every = _tokens.reach(call, rows)
        if not some:
            continue
        start, stop = some.start // block * block, count_blocks(some.stop, block) * block
        queries, head_keys = q[item, heads, rows], k[item, kv_heads, start:stop]
        scores = queries.reshape(len(head_keys), -1, call.head_dim) @ head_keys.mT
        scores = scores.view(*queries.shape[:3], -1)
        edges = [(start, min(every.start, stop)), (max(every.stop, start), stop)]
        for left, right in edges if call.key_mask is None else [(start, stop)]:
            seen = _blocks.in_band(probes[rows, :, None], keys[left:right], call.band)
            hidden = ~(seen & real[item, left:right])
            scores[..., left - start : right - start].masked_fill_(hidden, -math.inf)
        by_block = scores.softmax(-1).unflatten(-1, (-1, block)).sum(-1)
        # A probe that sees nothing gives NaN.
        mass[item, heads, rows, start // block : stop // block] = by_block.nansum(2)
    return mass.clamp_(min=MASS_FLOOR).log_()
