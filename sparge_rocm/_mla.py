"""Sparse multi-head latent attention: listed keys, with a positional term in the score."""

from collections.abc import Mapping

import torch

from sparge_rocm import _autocast, _checks
from sparge_rocm._packed import check_positions
from sparge_rocm._request import BACKENDS, check_together
from sparge_rocm._stream_ops import attend_streams
from sparge_rocm._streams import Streams, Tile
from sparge_rocm._typing import Result, attention

_TILE_KEYS = ("TILE_H", "TILE_N")
_TABLED, _SEARCHED = Tile(), Tile(search=1)


@attention
def sparse_mla(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    qpe: torch.Tensor,
    kpe: torch.Tensor,
    is_causal: bool = True,
    scaling: float | None = None,
    kernel_configs: Mapping[str, int] | None = None,
    *,
    align: str = "top_left",
    autotune: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention over each query's listed keys, scored by `scaling * (q . k + qpe . kpe)`.

    It is differentiable in q, k, v, qpe and kpe.

    Args:
        q: [B, H, S, D], where H is a multiple of Hkv.
        k: [B, Hkv, Skv, D]. Keys that no query sees are never read.
        v: [B, Hkv, Skv, Dv]. If it is `k`, each key is loaded once.
        indices: int32 or int64 [B, S, Hkv, topk], or [B, S, 1, topk] for all heads, in any order.
            Entries outside range(Skv) are skipped. A key that is listed twice counts twice.
        qpe: [B, H, S, Dpe].
        kpe: [B, 1, Skv, Dpe], or [B, Hkv, Skv, Dpe].
        is_causal: Skip the entries that lie after their query.
        scaling: The factor on the scores; by default (D + Dpe) ** -0.5.
        kernel_configs: `{"TILE_H": heads, "TILE_N": keys}` that a program takes at a time. Both
            are powers of two; TILE_H divides H / Hkv, and TILE_N divides topk.
        align: Query s stands at key s ("top_left") or at key s + Skv - S ("bottom_right").
        autotune: Without `kernel_configs`, time the candidate tiles on the first call of each
            shape, and keep the fastest. Otherwise a tuned table gives the tile.
        backend: "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [B, H, S].

    Returns:
        A contiguous [B, H, S, Dv] tensor. A row that sees no key is 0, with lse = -inf.
    """
    _checks.choice("align", align, ("top_left", "bottom_right"))
    _checks.choice("backend", backend, BACKENDS)
    _checks.flag("is_causal", is_causal)
    _checks.flag("autotune", autotune)
    _checks.flag("return_lse", return_lse)
    if scaling is not None:
        scaling = _checks.number("scaling", scaling, -_checks.LARGEST, _checks.LARGEST)
    q, k, v, qpe, kpe = _autocast.cast(q, k, v, qpe, kpe)
    for name, x in (("q", q), ("k", k), ("v", v)):
        _checks.operand(name, x, "bhsd")
    check_together(q, k, v, True, "bhsd")
    _check_positional(q, k, qpe, kpe)
    _check_indices(q, k, indices)
    tile = _SEARCHED if autotune else _TABLED
    if kernel_configs is not None:
        tile = _tile(kernel_configs, q.shape[1] // max(k.shape[1], 1), indices.shape[3])
    diagonal = k.shape[2] - q.shape[2] if align == "bottom_right" else 0
    streams = Streams(indices, diagonal=diagonal if is_causal else None)
    out, lse = attend_streams(
        q, k, v, streams, extra=(qpe, kpe), scale=scaling, tile=tile, backend=backend
    )
    return (out, lse.float()) if return_lse else out


def _check_positional(
    q: torch.Tensor, k: torch.Tensor, qpe: torch.Tensor, kpe: torch.Tensor
) -> None:
    for name, x in (("qpe", qpe), ("kpe", kpe)):
        _checks.tensor(name, x)
        _checks.like_q(name, x, q)
    if qpe.shape[:-1] != q.shape[:3]:
        raise ValueError(
            f"qpe has shape {tuple(qpe.shape)}; it must be [B, H, S, Dpe], "
            f"with q's (B, H, S) = {tuple(q.shape[:3])}"
        )
    (batch, heads, tokens, _), channels = k.shape, qpe.shape[3]
    shared, own = (batch, 1, tokens, channels), (batch, heads, tokens, channels)
    if kpe.shape != shared and kpe.shape != own:
        raise ValueError(
            f"kpe has shape {tuple(kpe.shape)}; it must be [B, 1, Skv, Dpe] = {shared}, "
            f"or have k's Hkv = {heads} heads"
        )


def _check_indices(q: torch.Tensor, k: torch.Tensor, indices: torch.Tensor) -> None:
    check_positions("indices", indices, q)
    (batch, _, tokens, _), heads, leading = q.shape, k.shape[1], indices.shape[:-1]
    if leading != (batch, tokens, heads) and leading != (batch, tokens, 1):
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it must be [B, S, Hkv, topk] or "
            f"[B, S, 1, topk], with (B, S, Hkv) = {(batch, tokens, heads)}"
        )


def _tile(configs: Mapping[str, int], group: int, topk: int) -> Tile:
    if not isinstance(configs, Mapping):
        raise TypeError(f"kernel_configs={configs!r} must be a dict with TILE_H and TILE_N")
    if set(configs) != set(_TILE_KEYS):
        raise ValueError(
            f"kernel_configs={configs!r} must have the keys TILE_H and TILE_N, and no others"
        )
    rules = ((group, "the query heads of a KV head, H / Hkv"), (topk, "topk"))
    for key, (whole, meaning) in zip(_TILE_KEYS, rules, strict=True):
        size = configs[key]
        if not _checks.is_integer(size):
            raise TypeError(f"kernel_configs[{key!r}]={size!r} must be an integer")
        if size < 1 or size & (size - 1) or whole % size:
            raise ValueError(
                f"kernel_configs[{key!r}]={size} must be a power of two that divides {meaning} = "
                f"{whole}; {whole & -whole or 1} would work"
            )
    return Tile(int(configs["TILE_H"]), int(configs["TILE_N"]))
