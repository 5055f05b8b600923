"""`attn_varlen`: predicted sparsity for a ragged batch, on packed or paged keys."""

from typing import Any

import torch

from sparge_rocm._api.sinks import add_sinks_in_place, sink_logits
from sparge_rocm._core import checks
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.scales import Scale
from sparge_rocm._core.util import Result, attention, warn_once
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm._ops import varlen
from sparge_rocm._validate import WindowSize
from sparge_rocm._validate.varlen import parse_varlen

_SHORT = (
    "attn_varlen runs short requests and decodes dense; for more than 128 queries, "
    "pass topk=, cdf= or min_tokens=0 to skip blocks"
)


@attention
def attn_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    *,
    max_seqlen_q: int,
    max_seqlen_k: int,
    cu_seqlens_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    is_causal: bool = False,
    window: WindowSize | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: torch.Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """`attn` for each request of a ragged batch, aligned bottom-right. It has no backward pass.

    Lengths stay on the device, and K and V are read in place. A request of at most 128 queries is
    exact. Lengths or pages that do not fit the tensors give NaN in the rows that they concern.

    Args:
        q: [T, Hq, D].
        k: [Tk, Hkv, D] with `cu_seqlens_k`, or [pages, page, Hkv, D] with `block_table`, where a
            page holds a multiple of 16 tokens. It has q's dtype, float8_e4m3fn or float8_e4m3fnuz.
        v: Likewise, with Dv channels.
        cu_seqlens_q: [B + 1]: where each request's queries start, and the last one's end.
        max_seqlen_q: No request has more queries.
        max_seqlen_k: No request has more keys. The workspace grows with it.
        cu_seqlens_k: [B + 1]: the same for packed keys.
        seqused_k: [B]: how many keys each request has, new ones included. Optional if packed.
        block_table: [B, n]: each request's pages, in order.
        window: (left, right) keys that a query sees around its diagonal; -1 or None is no limit.
        softcap: Unless it is 0, a scaled score s becomes `softcap * tanh(s / softcap)`.
        sink: As in `range_attn`.
        k_scale: What an fp8 K is multiplied by: a positive number, or a tensor with one or Hkv.
        v_scale: Likewise.
        topk: As in `attn`, like `cdf`, `config`, `backend` and `workspace`.
        out: Where to write the result.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [T, Hq].

    Returns:
        [T, Hq, Dv] in q's dtype. A row that sees no key, or is in no request, is 0.
    """
    problem = parse_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
        block_table=block_table,
        is_causal=is_causal,
        window=window,
        scale=scale,
        softcap=softcap,
        k_scale=k_scale,
        v_scale=v_scale,
        topk=topk,
        cdf=cdf,
        config=config,
        backend=backend,
    )
    checks.flag("return_lse", return_lse)
    q = problem.q
    sinks = None if sink is None else sink_logits(sink, q).detach()
    if workspace is not None:
        checks.workspace(workspace, q)
    out = _output(out, problem)
    if not (torch.compiler.is_compiling() or problem.options.keeps_all or problem.long_requests):
        warn_once(_SHORT)
    lse = varlen.attend(varlen.WithOutput(out, workspace, problem))
    if sinks is not None:
        lse = add_sinks_in_place(out, lse, sinks)
    return (out, lse.float()) if return_lse else out


def parse_arguments(*arguments: Any, **options: Any) -> VarlenProblem:
    """Those of `attn_varlen`."""
    for name in ("sink", "out", "workspace", "return_lse"):
        options.pop(name, None)
    return parse_varlen(*arguments, **options)


def _output(out: torch.Tensor | None, problem: VarlenProblem) -> torch.Tensor:
    q = problem.q
    shape = (*q.shape[:2], problem.v.shape[-1])
    if out is None:
        return q.new_empty(shape)
    checks.tensor("out", out)
    checks.like_q("out", out, q)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be [T, Hq, Dv] = {shape}")
    return out
