"""Ulysses: trade tokens for heads, attend over whole sequences, and trade back."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from sparge_rocm._api import dense
from sparge_rocm._api.attn import execute
from sparge_rocm._core import checks, regrouping
from sparge_rocm._core.block_mask import classify_all
from sparge_rocm._core.options import Options
from sparge_rocm._core.problem import BlockProblem, Orders
from sparge_rocm._core.util import warn_once
from sparge_rocm._ops import block
from sparge_rocm._validate import Request
from sparge_rocm.distributed._balance import Assignment, assign
from sparge_rocm.distributed._exchange import Exchange, runs
from sparge_rocm.distributed._shards import Shards, agree, eager, with_tables

Costs = Sequence[float] | torch.Tensor


@eager
def ulysses_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    group: dist.ProcessGroup | None = None,
    balance: bool | Costs = False,
    shards: Sequence[int] | None = None,
    **attn_arguments: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """This rank's tokens of what `attn` gives on one device, and likewise for gradients.

    Every rank of the group calls it with its own consecutive tokens of q, k and v, in rank order.
    All other arguments are the same on every rank, and describe the whole sequence and all heads.

    Args:
        group: The ranks that share the sequence; all of them by default.
        balance: A cost for each query head, such as `kept_blocks` gives, to even out over the
            ranks. True measures those first. False gives the ranks equal numbers of heads.
        shards: Each rank's number of tokens. Without it the ranks compare their lengths and
            arguments, and the host waits for that.
        attn_arguments: Any of `attn`'s but `workspace`.
    """
    arguments = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    arguments |= attn_arguments
    own = {"the function": "ulysses_attn", "balance": balance}
    call = agree(checks.autocast(q, k, v), group, shards, arguments, own)
    bshd, return_lse = arguments.get("layout") == "bshd", arguments.get("return_lse", False)
    mask = call.whole.general_mask
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "attn_mask has requires_grad=True, but a rank has only its own heads' share of that "
            "gradient; pass attn_mask.detach()"
        )
    heads = assignment(call.whole.problem, call.ranks, _costs(call, balance))
    request = _my_heads(call, heads, call.local, bshd)
    if request.by_sdpa:
        out, lse = dense.attend(request).transpose(1, 2), None
    else:
        out, lse = execute(request.with_problem(bshd=True))
    back = Exchange(group, call.rank, call.tokens_q, heads.q, bshd)
    results = out, lse if return_lse else None
    out, lse = Return.apply(back, call.whole.problem.options, *results)  # type: ignore[no-untyped-call]
    return (out, lse.float()) if return_lse else out


@eager
def kept_blocks(
    q: torch.Tensor,
    k: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    group: dist.ProcessGroup | None = None,
    shards: Sequence[int] | None = None,
    **attn_arguments: Any,
) -> list[int]:
    """How many blocks `ulysses_attn` keeps in each query head, on every rank. The host waits."""
    arguments = {"attn_mask": attn_mask, "is_causal": is_causal, **attn_arguments}
    own = {"the function": "kept_blocks"}
    return _kept_blocks(agree(checks.autocast(q, k, k), group, shards, arguments, own))


@torch.no_grad()
def _kept_blocks(call: Shards) -> list[int]:
    whole = call.whole.problem
    count = whole.heads_q
    if whole.is_empty:
        return [0] * count
    if whole.block_mask is not None or whole.options.keeps_all:
        kept = classify_all(regrouping.as_sorted(whole))[0].expand(whole.map_shape)
        return (
            (kept if whole.block_mask is None else kept & whole.block_mask).sum((0, 2, 3)).tolist()
        )
    heads = assignment(whole, call.ranks, [1] * count)
    mine = _my_heads(call, heads, call.local[:2], bshd=False)
    kept, _ = block.predict(mine.problem)
    counts = kept.new_zeros(count, dtype=torch.int64)
    counts[heads.q[call.rank]] = kept.sum((0, 2, 3))
    dist.all_reduce(counts, group=call.group)
    return counts.tolist()


def _costs(call: Shards, balance: bool | Costs) -> Sequence[float]:
    count = call.whole.problem.heads_q
    if isinstance(balance, bool):
        return _kept_blocks(call) if balance else [1] * count
    costs = checks.threshold("balance", balance, 0.0, sys.float_info.max)
    if not isinstance(costs, tuple) or len(costs) != count:
        raise ValueError(
            f"balance={balance!r} must be True, False or a cost for each of {count} query heads"
        )
    return costs


def assignment(whole: BlockProblem, ranks: int, costs: Sequence[float]) -> Assignment:
    options = whole.options
    group = max(1, whole.q.shape[1] // max(1, whole.k.shape[1]))
    # Fill pools a KV head's keys by a query that is the mean over all of its query heads.
    # Regrouping sorts them by all of those too.
    pools = options.fill and not options.keeps_all and whole.mean_query_scale != 0
    heads = assign(costs, group, ranks, pools or options.regroup)
    if not all(heads.q):
        warn_once(
            "ulysses_attn leaves ranks idle: there are fewer heads than ranks (KV heads, for a "
            "call that regroups, or fills and is not causal); use fewer ranks, fill=False or "
            "ring_attn"
        )
    return heads


def _my_heads(
    call: Shards, heads: Assignment, tensors: Sequence[torch.Tensor], bshd: bool
) -> Request:
    """This rank's share of the work. Without a V among the tensors, it only predicts."""
    queries = Exchange(call.group, call.rank, call.tokens_q, heads.q, bshd)
    keys = queries._replace(tokens=call.tokens_k, heads=heads.kv)
    q, k, *v = ((keys if i else queries).differentiably_to_heads(x) for i, x in enumerate(tensors))
    whole, mine = call.whole, heads.q[call.rank]

    def pick(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(values[head] for head in mine) if len(values) > 1 and mine else values[:1]

    def cut(table: torch.Tensor, own: list[int] = mine) -> torch.Tensor:
        if table.shape[1] == 1:
            return table[:, : len(own)]
        return torch.cat([table[:, :0], *(table[:, run] for _, run in runs(own))], 1)

    mask, options = whole.general_mask, whole.problem.options
    request = with_tables(whole, cut)._replace(general_mask=None if mask is None else cut(mask))
    if (orders := whole.problem.orders) is not None:
        own_orders = Orders(cut(orders.q), cut(orders.k, heads.kv[call.rank]))
        request = request.with_problem(orders=own_orders)
    return request.with_problem(
        q=q,
        k=k,
        v=v[0] if v else None,
        options=options._replace(
            threshold=pick(options.threshold),
            sim_threshold=pick(options.sim_threshold),
            pv_threshold=pick(options.pv_threshold),
        ),
    )


class Return(torch.autograd.Function):
    """From [B, S, my heads, D] to my tokens. Its backward is the first step of the call's."""

    @staticmethod
    def forward(
        ctx: Any, back: Exchange, options: Options, out: torch.Tensor, lse: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.back, ctx.options = back, options
        out = back.to_tokens(out.transpose(1, 2))
        if lse is not None:
            lse = back._replace(bshd=False).to_tokens(lse[..., None])[..., 0].detach()
        return (out.transpose(1, 2) if back.bshd else out).detach(), lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        block.require_exact(ctx.options)  # on every rank, even one whose own heads are exact
        back = ctx.back
        d_out = back.to_heads(d_out.transpose(1, 2) if back.bshd else d_out).transpose(1, 2)
        return None, None, d_out, None if d_lse is None else back.to_heads(d_lse[..., None])[..., 0]
