"""The public functions: validate, then hand over to an op."""

from typing import Any

import torch

from sparge_rocm import _autocast, _checks, _dense, _ops, _serve
from sparge_rocm._checks import Threshold
from sparge_rocm._config import SpargeConfig
from sparge_rocm._pattern import BlockPattern
from sparge_rocm._request import Window, parse
from sparge_rocm._typing import Result, attention


@attention
def attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = True,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    pattern: BlockPattern | None = None,
    window: Window | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attention that skips the blocks predicted not to matter.

    The arguments up to `enable_gqa` mean what they mean in `scaled_dot_product_attention`. A bool
    [B, 1, 1, Sk] `attn_mask` (key padding) stays sparse. Other masks, dropout, head sizes above
    256 and fp32 on a GPU run dense, and say so once.

    Args:
        topk: Keep this fraction of each row's visible blocks. Replaces the config's rule.
        cdf: Keep the fewest blocks whose predicted mass reaches this. Replaces the config's rule.
        config: All other settings.
        pattern: Attend over these blocks, within the call's masks, and predict nothing.
        window: (left, right) keys that a query sees around its diagonal; -1 or None is no limit.
        align: The diagonal starts at the "top_left" or ends at the "bottom_right".
        layout: "bhsd" or "bshd", for q, k, v and the output.
        backend: "ck", "triton", "torch", or "auto" for the first that supports the call.
        workspace: A uint8 vector of `workspace_size(...)` bytes, to use in place of allocating.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [B, Hq, Sq].

    Returns:
        A contiguous tensor in q's dtype and layout. A row that sees no key is 0, with lse = -inf.
    """
    extras = (attn_mask, topk, cdf, config, pattern, window, workspace)
    settings = (dropout_p, enable_gqa, align, backend, return_lse)
    if all(x is None for x in extras) and settings == (0, True, "top_left", "auto", False):
        out = _dense.shortcut(q, k, v, is_causal, scale, layout)
        if out is not None:
            return out
    request = _serve.checked(
        q,
        k,
        v,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        topk=topk,
        cdf=cdf,
        config=config,
        pattern=pattern,
        window=window,
        align=align,
        layout=layout,
        backend=backend,
        workspace=workspace,
        return_lse=return_lse,
    )
    bshd = layout == "bshd"
    if request.by_sdpa:
        out = _dense.attend(request)
        return (out.transpose(1, 2) if bshd else out).contiguous()
    out, lse = _serve.attend(request, bshd, workspace)
    return (out, lse.float()) if return_lse else out


def predict(
    q: torch.Tensor,
    k: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    window: Window | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
) -> BlockPattern:
    """The blocks that `attn` keeps with the same arguments.

    To attend over them, give `attn` the pattern together with the same masks.
    """
    _checks.tensor("q", q)
    _checks.tensor("k", k)
    q, k = _autocast.cast(q, k)
    request = parse(
        q.detach(),
        k.detach(),
        None,
        attn_mask,
        is_causal,
        scale=scale,
        topk=topk,
        cdf=cdf,
        config=config,
        window=window,
        align=align,
        layout=layout,
        backend=backend,
    )
    if request.general_mask is not None:
        raise NotImplementedError(
            f"attn_mask is {request.general_mask.dtype} {tuple(request.general_mask.shape)}; "
            "predict takes only key padding, a bool [B, 1, 1, Sk] mask"
        )
    q, k, options = request.q, request.k, request.options
    keep, visible = torch.ops.sparge_rocm.predict(q, k, request.key_mask, *options)
    return BlockPattern(keep, (options.block_m, options.block_n), (q.shape[2], k.shape[2]), visible)


def workspace_size(*arguments: Any, **options: Any) -> int:
    """Bytes of the uint8 vector to pass as `workspace=`. Takes `attn`'s arguments."""
    served = _serve.backend_of(_serve.checked(*arguments, **options))
    return 0 if served is None else _ops.workspace_bytes(*served[1:])


def backend_for(*arguments: Any, **options: Any) -> str:
    """Which of "ck", "triton", "torch" and "sdpa" would serve `attn` with these arguments."""
    served = _serve.backend_of(_serve.checked(*arguments, **options))
    return "sdpa" if served is None else served[0]


def warmup(*arguments: Any, **options: Any) -> None:
    """Compile and load what `attn` needs for these arguments, by running it once."""
    with torch.no_grad():
        attn(*arguments, **options)
