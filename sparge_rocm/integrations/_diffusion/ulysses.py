"""One call of a layer whose tokens a framework has split over ranks, as one device would run it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F

from sparge_rocm._core import checks
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm.distributed._balance import Balance
from sparge_rocm.distributed._exchange import Exchange
from sparge_rocm.distributed._joint import Shares
from sparge_rocm.distributed._shards import eager, stand_in, whole_call
from sparge_rocm.distributed._ulysses import Return, assignment, kept_blocks
from sparge_rocm.integrations._layers import Layer


class Ring(Protocol):
    """Ranks that compute the same heads for other tokens, and pass their K and V round."""

    @property
    def group(self) -> dist.ProcessGroup: ...
    def attend(
        self, layer: Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor: ...


@eager
def attend(
    layer: Layer,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None,
    shares: Shares,
    balance: Balance,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
    length: int | None = None,
    ring: Ring | None = None,
) -> torch.Tensor | None:
    """Takes and gives this rank's tokens of all heads, as [B, H, S, D] views.

    The layer's text and `attn_mask` describe the whole sequence, in one device's order. None, on
    every rank, leaves the call to the framework's dense attention.

    Args:
        length: Later tokens only pad the sequence to a multiple of the ranks. They give zeros.
    """
    q, k, v = checks.autocast(q, k, v)
    config, ranks = layer.full_config(), len(shares.runs)
    trade = _Trade(group, shares, shares.length if length is None else length)
    masks: dict[str, Any] = {"attn_mask": attn_mask, "is_causal": False, "scale": scale}
    if config is None:
        layer.ran_dense()
        return None
    if layer.log is not None and ring is None:
        with torch.no_grad():
            everything = [trade.to_heads(x, [list(range(x.shape[1]))] * ranks) for x in (q, k, v)]
        if layer.log.observe(layer, *everything, masks) is None:
            return None
        layer = layer._replace(log=None)
    shapes = (stand_in(x, trade.length) for x in (q, k, v))
    whole = whole_call(*shapes, config=config, backend=layer.backend, **masks)
    if whole.by_sdpa or whole.too_short:
        layer.ran_dense()
        return None

    def measure() -> Sequence[float]:
        if ranks == 1 or (isinstance(config.topk, float) and config.sim_threshold is None):
            return [1] * q.shape[1]
        padding = attn_mask
        if padding is not None:
            padding = shares.by_rank(F.pad(padding, (0, shares.length - trade.length)), -1)
        settings: dict[str, Any] = {"config": config, "backend": layer.backend, "scale": scale}
        costs = kept_blocks(q, k, padding, group=group, shards=shares.tokens, **settings)
        if ring is None:
            return costs
        total = torch.tensor(costs, device=q.device)
        dist.all_reduce(total, group=ring.group)
        return total.tolist()

    heads = assignment(whole.problem, ranks, balance.costs((shares, q.shape[1]), measure))
    q, k, v = trade.to_heads(q, heads.q), trade.to_heads(k, heads.kv), trade.to_heads(v, heads.kv)
    layer = layer._replace(config=_for_heads(layer.config, heads.q[trade.rank]))
    if not heads.q[trade.rank]:
        out = q.sum(-1, keepdim=True) + (k.sum() + v.sum()).expand(v.shape[3])  # for autograd
    elif ring is None:
        out = layer.attend(q, k, v, tokens_first=True, **masks)
    else:
        out = ring.attend(layer, q, k, v)
    if trade.length < shares.length:
        out = F.pad(out, (0, 0, 0, shares.length - trade.length))
    if ranks == 1:
        return out
    out = shares.by_rank(out.permute(2, 0, 1, 3), 0).transpose(0, 1)
    out, _ = Return.apply(trade.exchange(heads.q), whole.problem.options, out, None)  # type: ignore[no-untyped-call]
    return out.transpose(1, 2)


class _Trade(NamedTuple):
    group: dist.ProcessGroup | None
    shares: Shares
    length: int

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if len(self.shares.runs) > 1 else 0

    def exchange(self, heads: list[list[int]]) -> Exchange:
        return Exchange(self.group, self.rank, self.shares.tokens, heads, bshd=True)

    def to_heads(self, x: torch.Tensor, heads: list[list[int]]) -> torch.Tensor:
        """Every token of my heads, in one device's order."""
        if len(heads) > 1:
            x = self.exchange(heads).differentiably_to_heads(x)
            x = self.shares.in_order(x.permute(2, 0, 1, 3), 0).permute(1, 2, 0, 3)
        return x[:, :, : self.length]


def _for_heads(config: SpargeConfig | None, heads: list[int]) -> SpargeConfig | None:
    """With only these heads' thresholds."""
    if config is None or not heads:
        return config
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    mine: dict[str, Any] = {
        name: tuple(value[head] for head in heads)
        for name, value in values.items()
        if name != "dense_tokens" and isinstance(value, tuple) and len(value) > 1
    }
    return replace(config, **mine) if mine else config
