"""The pooled keys and values that stand in for dropped blocks."""

import math

import torch

from sparge_rocm.reference._call import Call
from sparge_rocm.reference._tensors import finite, in_blocks, middles

FILL_GROUP = 32
_MEAN_QUERY_ROWS = 32


def pool_groups(call: Call, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """Fill's keys and values [B, Hk, groups, D], and their log weights and spreads [B, Hk, groups].

    A group's keys are averaged by the softmax that the mean query gives them, and its weight is
    the exponential of their entropy. That is exact for the mean query, and for equal keys. A
    regrouped call adds the spread, for what other queries would find there.
    """
    sample = finite(call.q[:, :, middles(_MEAN_QUERY_ROWS, call.seq_q)])
    sample = sample.unflatten(1, (call.k.shape[1], -1)).flatten(2, 3)
    mean_q = sample.mean(2)
    # The mean query knows later tokens, and no soft cap.
    scale = 0 if call.right == 0 or call.softcap else call.scale
    scores = (scale * k @ mean_q[..., None])[..., 0].where(call.real_keys, -math.inf)
    weights = in_blocks(scores, FILL_GROUP, -math.inf).softmax(-1).nan_to_num()
    means = [(in_blocks(x.mT, FILL_GROUP) * weights[:, :, None]).sum(-1).mT for x in (k, v)]
    entropy = torch.special.entr(weights).sum(-1).where(weights.any(-1), -math.inf)
    apart = in_blocks(k.mT, FILL_GROUP) - means[0].mT[..., None]
    variance = torch.einsum("bhd,bhdgi,bhgi->bhg", sample.var(2, correction=0), apart**2, weights)
    spread = (scale**2 * variance / 4).clamp(max=1)
    bias = entropy if call.orders is None else entropy + spread
    return [*(x.to(call.q.dtype).double() for x in means), bias, spread]


def keys_and_values(call: Call) -> list[torch.Tensor]:
    """For each query head: K and V, each followed by any pooled groups; and those groups' bias."""
    assert call.v is not None
    k, v = (call.real_keys_only(x.double()) for x in (call.k, call.v))
    bias = k[:, :, :0, 0]
    if call.config.fill:
        pooled_k, pooled_v, bias, _ = pool_groups(call, k, v)
        k, v = torch.cat([k, pooled_k], 2), torch.cat([v, pooled_v], 2)
    return [call.for_query_heads(x) for x in (k, v, bias)]
