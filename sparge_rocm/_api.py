"""The public functions: validate, then hand over to an op."""

from typing import Any, Literal, overload

import torch

from sparge_rocm import _checks, _dense, _ops
from sparge_rocm._call import Call
from sparge_rocm._checks import Threshold
from sparge_rocm._config import SpargeConfig
from sparge_rocm._pattern import BlockPattern
from sparge_rocm._request import Request, Window, parse
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._choose import choose


@overload
def attn(*arguments: Any, return_lse: Literal[False] = False, **options: Any) -> torch.Tensor: ...
@overload
def attn(
    *arguments: Any, return_lse: Literal[True], **options: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attn(  # type: ignore[misc]  # the overloads only tie the result to return_lse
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
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention that skips the blocks predicted not to matter.

    The arguments up to `enable_gqa` mean what they mean in `scaled_dot_product_attention`. A bool
    [B, 1, 1, Sk] `attn_mask` (key padding) stays sparse; other masks, and dropout, run dense.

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
    request, dense = _parse_attn(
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
    if dense:
        out = _dense.attend(request, dropout_p)
        return (out.transpose(1, 2) if bshd else out).contiguous()
    tensors = (request.q, request.k, request.v, request.key_mask, request.keep)
    # Autograd cannot record an op that writes to one of its arguments.
    records = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if workspace is None or records:
        out, lse = torch.ops.sparge_rocm.attn.default(*tensors, bshd, *request.options)
    else:
        out, lse = torch.ops.sparge_rocm.attn_with_workspace.default(
            workspace, *tensors, bshd, *request.options
        )
    return (out, lse) if return_lse else out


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
    served = _serve(*arguments, **options)
    return 0 if served is None else _ops.workspace_bytes(*served[1:])


def backend_for(*arguments: Any, **options: Any) -> str:
    """Which of "ck", "triton", "torch" and "sdpa" would serve `attn` with these arguments."""
    served = _serve(*arguments, **options)
    return "sdpa" if served is None else served[0]


def warmup(*arguments: Any, **options: Any) -> None:
    """Compile and load what `attn` needs for these arguments, by running it once."""
    with torch.no_grad():
        attn(*arguments, **options)


def _parse_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> tuple[Request, bool]:
    """The request, and whether it goes to dense SDPA."""
    _checks.tensor("v", v)
    _checks.flag("return_lse", return_lse)
    dropout_p = _checks.number("dropout_p", dropout_p, 0.0, 1.0)
    request = parse(q, k, v, attn_mask, is_causal, **options)
    if workspace is not None:
        _check_workspace(workspace, q.device)
    return request, _dense.applies(request, dropout_p, return_lse)


def _serve(*arguments: Any, **options: Any) -> tuple[str, Backend, Call] | None:
    """The back end and the call that it would get, or None if none would run."""
    request, dense = _parse_attn(*arguments, **options)
    if dense or _ops.is_empty(request.call):
        return None
    call = _ops.packed(request.call)
    with _ops.on_device(call.q.device):
        return *choose(call), call


def _check_workspace(workspace: torch.Tensor, device: torch.device) -> None:
    _checks.tensor("workspace", workspace)
    if workspace.dtype != torch.uint8:
        raise TypeError(f"workspace has dtype {workspace.dtype}; it must be torch.uint8")
    if workspace.dim() != 1 or not workspace.is_contiguous():
        raise ValueError(
            f"workspace has shape {tuple(workspace.shape)} and strides {workspace.stride()}; "
            "it must be a contiguous vector"
        )
    if workspace.device != device:
        raise ValueError(
            f"workspace is on {workspace.device} but q is on {device}; they must match"
        )
