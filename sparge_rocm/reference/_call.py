"""What the caller's arguments mean: the masks, the scale, the defaults and the tokens' order."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import parse
from sparge_rocm.reference._regroup import find_orders
from sparge_rocm.reference._tensors import in_order

_DEFAULT_CDF, _DEFAULT_CAUSAL_CDF = 0.94, 0.99
_DEFAULT_FIDELITY = 0.6
_CPU_SIDE, _GPU_SIDE = 4096, 8192
_REGROUP_FROM, _REGROUP_FROM_CHANNELS = 6144, 32

_Rows = slice | list[int]


@dataclass(frozen=True)
class Call:
    """The caller's arguments, with every default filled in."""

    q: torch.Tensor  # [B, H, S, D]
    k: torch.Tensor
    v: torch.Tensor | None
    real_keys: torch.Tensor  # bool [B, 1|Hk, Sk]: not padding, and in some query's window
    scale: float
    left: float  # keys that a query sees on each side of its diagonal; may be infinite
    right: float
    diagonal: int  # query 0's diagonal key
    config: SpargeConfig  # with its rule and its tile size
    rounds_up: bool
    given: BlockPattern | None
    softcap: float
    orders: tuple[torch.Tensor, torch.Tensor] | None = None  # in which the tensors now are

    @property
    def seq_q(self) -> int:
        return self.q.shape[2]

    @property
    def seq_k(self) -> int:
        return self.k.shape[2]

    @property
    def map_shape(self) -> tuple[int, ...]:
        rows, columns = self.seq_q / self.config.block_m, self.seq_k / self.config.block_n
        return *self.q.shape[:2], math.ceil(rows), math.ceil(columns)

    @property
    def is_empty(self) -> bool:
        return 0 in self.map_shape

    def query_blocks(self) -> list[slice]:
        block = self.config.block_m
        return [
            slice(start, min(start + block, self.seq_q)) for start in range(0, self.seq_q, block)
        ]

    def real_keys_only(self, x: torch.Tensor) -> torch.Tensor:
        return torch.where(self.real_keys[..., None], x, 0)

    def in_window(self, rows: _Rows) -> torch.Tensor:
        """bool [rows, Sk]"""
        queries, keys = (torch.arange(n, device=self.q.device) for n in (self.seq_q, self.seq_k))
        ahead = keys - (queries[rows, None] + self.diagonal)
        return (-ahead.double() <= float(self.left)) & (ahead.double() <= float(self.right))

    def seen(self, rows: _Rows) -> torch.Tensor:
        """bool [B, 1|Hq, rows, Sk]: the pairs that the masks allow."""
        real = self.real_keys if self.orders is None else self.for_query_heads(self.real_keys)
        return self.in_window(rows) & real[:, :, None]

    def scores(self, rows: _Rows, k: torch.Tensor) -> torch.Tensor:
        return self.capped(self.scale * self.q[:, :, rows].double() @ k.mT)

    def capped(self, scores: torch.Tensor) -> torch.Tensor:
        return self.softcap * (scores / self.softcap).tanh() if self.softcap else scores

    def for_query_heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)

    def per_head(self, values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.q.device).reshape(-1, 1, 1)


def read_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    chosen: BlockPattern | None = None,
    orders: tuple[torch.Tensor, torch.Tensor] | None = None,
    softcap: float = 0.0,
    **options: Any,
) -> Call:
    problem = parse(q, k, v, attn_mask, is_causal=is_causal, **options).problem
    if attn_mask is not None and problem.key_mask is None:
        raise NotImplementedError("attn_mask must be key padding: a bool [B, 1, 1, Sk] mask")
    if options.get("layout") == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), None if v is None else v.transpose(1, 2)
    if chosen is not None:
        parse(q, k, None, pattern=chosen)
    real_keys = q.new_ones(len(q), 1, k.shape[2], dtype=torch.bool)
    if attn_mask is not None:
        real_keys = attn_mask.expand(*q.shape[:3], k.shape[2])[:, :1, 0]
    left, right = (
        math.inf if side is None or side == -1 else int(side)
        for side in options.get("window") or (None, None)
    )
    right = 0 if is_causal else right
    scale = options.get("scale")
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    diagonal = k.shape[2] - q.shape[2] if options.get("align") == "bottom_right" else 0
    ahead = torch.arange(k.shape[2], device=q.device).double() - diagonal  # of the first query
    real_keys = real_keys & (ahead >= -left) & (ahead < q.shape[2] + right)
    may_regroup = v is not None and left == right == math.inf
    config, rounds_up = _settle_config(q, k, right, diagonal, may_regroup, options)
    given = options.get("pattern") if chosen is None else chosen
    call = Call(q, k, v, real_keys, scale, left, right, diagonal, config, rounds_up, given, softcap)
    if given is not None:
        orders = given.orders
    elif not config.regroup or q.numel() == 0 or k.numel() == 0:
        orders = None
    elif orders is None:
        orders = find_orders(q, k, real_keys[:, 0], scale, config)
    return call if orders is None else _regrouped(call, orders)


def _regrouped(call: Call, orders: tuple[torch.Tensor, torch.Tensor]) -> Call:
    q_order, k_order = orders
    return replace(
        call,
        q=in_order(call.q, q_order),
        k=in_order(call.k, k_order),
        v=None if call.v is None else in_order(call.v, k_order),
        real_keys=in_order(call.real_keys.expand(k_order.shape), k_order),
        config=replace(call.config, keep_diagonal=False),
        orders=orders,
    )


def _settle_config(
    q: torch.Tensor,
    k: torch.Tensor,
    right: float,
    diagonal: int,
    may_regroup: bool,
    options: dict[str, Any],
) -> tuple[SpargeConfig, bool]:
    """The config that the call runs with, and whether nearly full rows are rounded up."""
    config = options.get("config") or SpargeConfig()
    if (pattern := options.get("pattern")) is not None:
        block_m, block_n = (
            128 if size % 64 else math.gcd(size, 128) for size in pattern.block_size
        )
        if pattern.block_size == (256, 64) and pattern._flex_blocks is None:
            block_m = max(config.block_m, 128)  # only a PV-skip vote shows the difference
        fill = options.get("fill", False)
        return replace(config, fidelity=None, fill=fill, block_m=block_m, block_n=block_n), False
    topk, cdf = options.get("topk"), options.get("cdf")
    if topk is not None or cdf is not None:
        config = replace(config, topk=topk, cdf=cdf, fidelity=None)
    rules = [x for x in (config.topk, config.cdf, config.fidelity) if x is not None]
    has_rule, seq_q, causal = bool(rules), q.shape[2], right == 0
    if has_rule or config.min_tokens is not None:
        short = min(seq_q, k.shape[2]) < (config.min_tokens or 0)
    else:
        side = _CPU_SIDE if q.is_cpu else _GPU_SIDE
        keys = min(k.shape[2], seq_q + diagonal + right)  # up to the last that is seen
        short = keys < side or seq_q * keys < side**2 or 8 * seq_q < side
    if short:
        dense = replace(config, topk=1.0, cdf=None, fidelity=None, fill=False, pv_skip="none")
        return replace(dense, regroup=False), False
    probes_and_fills = config.predictor == "probe" and config.fill
    if config.regroup is None:
        drops = not has_rule or bool((torch.tensor(rules[0], dtype=torch.float64) < 1).any())
        large = (
            min(q.shape[2], k.shape[2]) >= _REGROUP_FROM and q.shape[3] >= _REGROUP_FROM_CHANNELS
        )
        config = replace(config, regroup=may_regroup and probes_and_fills and drops and large)
    if has_rule:
        return config, False
    if config.regroup and probes_and_fills:
        return replace(config, fidelity=_DEFAULT_FIDELITY), True
    cdf = _DEFAULT_CAUSAL_CDF if causal else _DEFAULT_CDF
    return replace(config, cdf=cdf), config.predictor == "probe"
