"""Calls that go to PyTorch's dense attention."""

import math

import torch

from sparge_rocm import _blocks, _notice
from sparge_rocm._call import UNBOUNDED
from sparge_rocm._request import Request, break_even

_SHORT = "calls shorter than min_tokens run dense; pass topk=, cdf= or min_tokens=0 to skip blocks"


def applies(request: Request, dropout_p: float, return_lse: bool) -> bool:
    """Whether SDPA serves the request. Raises if only SDPA could, and it cannot."""
    if request.general_mask is None and dropout_p == 0:
        if not request.too_short:
            return False
        _notice.once(_SHORT)
        # Our kernels serve the rest with every block kept, and never build an Sq x Sk mask.
        return request.options.backend == "auto" and not return_lse and _is_plain(request)

    if request.general_mask is None:
        cause, remedy = "dropout_p > 0", "dropout_p=0"
    else:
        cause, remedy = "attn_mask other than key padding", "a bool [B, 1, 1, Sk] attn_mask"
    backend = request.options.backend
    for conflict, argument in (
        (backend not in ("auto", "torch"), f"backend={backend!r}"),
        (request.keep is not None, "pattern="),
        (return_lse, "return_lse=True"),
    ):
        if conflict:
            raise NotImplementedError(
                f"{cause} runs on dense SDPA, which cannot honour {argument}; "
                f"leave that out, or use {remedy}"
            )
    _notice.once(f"calls with {cause} run dense")
    return True


def shortcut(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_causal: bool,
    scale: float | None,
    layout: str,
) -> torch.Tensor | None:
    """SDPA for a short call with default settings, or None if it needs full validation.

    Validation can take longer than such a call, so this leaves to SDPA the checks that it makes.
    """
    if torch.compiler.is_compiling() or not type(q) is type(k) is type(v) is torch.Tensor:
        return None
    if type(is_causal) is not bool or layout not in ("bhsd", "bshd"):
        return None
    if scale is not None and not (type(scale) is float and 0 < scale < 1e30):
        return None
    try:
        if layout == "bshd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        (batch, heads_q, seq_q, dim), (batch_k, heads_k, seq_k, _) = q.shape, k.shape
        fits = batch == batch_k and k.shape == v.shape and dim and heads_q % heads_k == 0
        if not (fits and 0 < min(seq_q, seq_k) < break_even(q)):
            return None
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=heads_q != heads_k
        )
    except (ArithmeticError, IndexError, RuntimeError, ValueError):
        return None
    _notice.once(_SHORT)
    return (out.transpose(1, 2) if layout == "bshd" else out).contiguous()


def attend(request: Request, dropout_p: float) -> torch.Tensor:
    q, k, v = request.q, request.k, request.v
    assert v is not None
    plain = _is_plain(request)
    mask = None if plain else _mask(request)
    out = torch.nn.functional.scaled_dot_product_attention(
        q,
        k,
        v,
        mask,
        dropout_p,
        is_causal=plain and request.options.right == 0,
        scale=request.options.scale,
        enable_gqa=bool(q.shape[1] != k.shape[1]),
    )
    if mask is None:
        return out
    seen = mask if mask.dtype == torch.bool else mask != -math.inf
    return out.masked_fill(~seen.any(-1, keepdim=True), 0)  # SDPA's kernels differ on empty rows


def _is_plain(request: Request) -> bool:
    """Whether SDPA's `is_causal` expresses all of the request's masks."""
    options, seq_q, seq_k = request.options, request.q.shape[2], request.k.shape[2]
    if request.key_mask is not None or request.general_mask is not None or seq_k == 0:
        return False
    top_left = not options.bottom_right or seq_q == seq_k
    causal = options.right == 0 and top_left
    return options.left == UNBOUNDED and (options.right == UNBOUNDED or causal)


def _mask(request: Request) -> torch.Tensor:
    call, mask = request.call, request.general_mask
    seen = torch.ones(1, 1, 1, call.seq_k, dtype=torch.bool, device=call.q.device)
    if call.key_mask is not None:
        seen = call.key_mask[:, None, None]
    if call.options.left != UNBOUNDED or call.options.right != UNBOUNDED:
        queries, keys = (torch.arange(n, device=seen.device) for n in (call.seq_q, call.seq_k))
        seen = seen & _blocks.in_band(queries[:, None], keys, call.band)
    if mask is None:
        return seen
    return mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
