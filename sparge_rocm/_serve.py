"""`attn` in two steps, which `distributed` takes apart: check a request, and run it."""

import dataclasses
from typing import Any

import torch

from sparge_rocm import _autocast, _checks, _dense, _listing, _ops
from sparge_rocm._call import Call
from sparge_rocm._request import Request, parse
from sparge_rocm.backends._base import Backend
from sparge_rocm.backends._choose import choose


def checked(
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
) -> Request:
    """Takes `attn`'s arguments."""
    _checks.tensor("v", v)
    _checks.flag("return_lse", return_lse)
    dropout_p = _checks.number("dropout_p", dropout_p, 0.0, 1.0)
    q, k, v, attn_mask = _autocast.cast(q, k, v, attn_mask)
    request = parse(q, k, v, attn_mask, is_causal, **options)
    if workspace is not None:
        _check_workspace(workspace, q)
    if dropout_p:
        request = request._replace(dropout_p=dropout_p)
    return _dense.route(request, return_lse)


def attend(
    request: Request, bshd: bool, workspace: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """(out, lse) from our own kernels."""
    q, k, v = request.q, request.k, request.v
    assert v is not None
    records = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return _ops.attend(op_arguments(request, records, bshd), None if records else workspace)


def op_arguments(request: Request, records: bool, bshd: bool) -> tuple[Any, ...]:
    """Lists are added where a backward pass or a `mask_mod` needs them."""
    q, k, v, key_mask, keep, options = request[:6]
    rows: tuple[Any, ...] = _ops.NO_LISTS
    columns = rows
    if request.cells is not None or (records and not options.approximations):
        if keep is None and not options.keeps_all:
            keep, _ = torch.ops.sparge_rocm.predict(q.detach(), k.detach(), key_mask, *options)
        rows, columns = _listing.lists_of(request._replace(keep=keep))
        if request.cells is not None:
            keep = None
        elif keep is None:  # every back end takes a table, but not every one takes lists
            keep = q.new_ones(rows.ends.shape[2], columns.ends.shape[2], dtype=torch.bool)
            keep, options = keep.expand(*q.shape[:2], -1, -1), options._replace(fill=False)
    return q, k, v, key_mask, keep, *rows, *columns, bshd, *options


def backend_of(request: Request) -> tuple[str, Backend, Call] | None:
    """The back end and the call that it would get, or None if none would run."""
    if request.by_sdpa or request.call.is_empty:
        return None
    call = _ops.packed(request.call)
    if request.cells is not None:
        call = dataclasses.replace(call, keep=None, rows=_listing.lists_of(request)[0])
    with _ops.on_device(call.q.device):
        return *choose(call), call


def _check_workspace(workspace: torch.Tensor, q: torch.Tensor) -> None:
    _checks.tensor("workspace", workspace)
    if workspace.dtype != torch.uint8:
        raise TypeError(f"workspace has dtype {workspace.dtype}; it must be torch.uint8")
    if workspace.dim() != 1 or not workspace.is_contiguous():
        raise ValueError(
            f"workspace has shape {tuple(workspace.shape)} and strides {workspace.stride()}; "
            "it must be a contiguous vector"
        )
    _checks.beside_q("workspace", workspace, q)
