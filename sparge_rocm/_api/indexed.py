"""Attention over the keys that each query lists: `index_attn`, and sparse MLA."""

from collections.abc import Mapping
from functools import partial

import torch

from sparge_rocm._api import fp8_cache
from sparge_rocm._api.sinks import add_sinks, sink_logits
from sparge_rocm._core import checks, ds_mla
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions, TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.scales import FP8, Scale
from sparge_rocm._core.util import Result, attention
from sparge_rocm._ops import gather
from sparge_rocm._ops.repeat import look_up


@attention
def index_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    deterministic: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention in which each query sees exactly the keys that it lists.

    It is differentiable, unless k and v are an fp8 cache: both float8_e4m3fn or float8_e4m3fnuz.
    For `fp8_ds_mla` rows, pass them as both k and v, [Tk, Hkv, 656], with D = 576. Dv is 512.

    Args:
        q: [T, Hq, D], where Hq is a multiple of Hkv.
        k: [Tk, Hkv, D]. Keys that nobody lists are never read.
        v: [Tk, Hkv, Dv]. If it is `k[..., :Dv]`, each key is loaded once (on CK, if Dv is 512).
        indices: int32 or int64 [T, Hkv, n], or [T, 1, n] for all heads, in any order. Entries
            outside range(Tk) are skipped. A key that is listed twice counts twice.
        scale: The factor on the scores; by default D ** -0.5.
        sink: Logits that only add to the softmax's denominator, and so to lse: [Hq], [n, Hq] or
            [T, n, Hq]. They are not scaled, and may be infinite.
        k_scale: What an fp8 k is multiplied by: a positive number, or a tensor on q's device with
            one element or Hkv. None means 1.
        v_scale: The same for v, also where that is a view of k.
        deterministic: Make the gradients of k and v the same in every run, at some cost in time.
            `torch.use_deterministic_algorithms(True)` does so too.
        backend: "ck", "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [T, Hq].

    Returns:
        A contiguous [T, Hq, Dv] tensor. A row that sees no key is 0; without a sink, its lse is
        -inf.
    """
    q, k, v = checks.autocast(q, k, v)
    scales, kinds = _scale_tensors(k_scale, v_scale)
    settings = scale, kinds, deterministic, backend, return_lse
    repeat = look_up((q, k, v, indices, *scales), "index_attn", *settings)
    if repeat is None or (options := repeat.options) is None:
        checks.settings(backend, deterministic=deterministic, return_lse=return_lse)
        _check_packed(q, k, v, indices)
        fp8_cache.refuse_gradients(k, q=q, v=v, k_scale=k_scale, v_scale=v_scale)
        scale, sign = checks.split_scale(scale, q.shape[2])
        if sign != 1:
            q, repeat = q * sign, None
        options = GatherOptions(backend, scale, deterministic=deterministic)
    sinks = None if sink is None else sink_logits(sink, q)
    complete = None
    if kinds or k.dtype in FP8:
        complete = partial(fp8_cache.with_scales, k_scale=k_scale, v_scale=v_scale)
    out, lse = gather.attend_packed(q, k, v, KeyIndex(indices), options, repeat, complete)
    if sinks is not None:
        out, lse = add_sinks(out, lse, sinks)
    return (out, lse.float()) if return_lse else out


def _scale_tensors(k_scale: object, v_scale: object) -> tuple[list[torch.Tensor], str]:
    """What tells calls apart: the scales that are tensors, and the kinds of both, if any."""
    if k_scale is None and v_scale is None:
        return [], ""
    tensors = [x for x in (k_scale, v_scale) if isinstance(x, torch.Tensor)]
    return tensors, f"{type(k_scale).__name__} {type(v_scale).__name__}"


def _check_packed(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, indices: torch.Tensor) -> None:
    fp8_cache.check_operands(q, k, v, "thd")
    checks.positions("indices", indices, q)
    shape, tokens, heads = indices.shape, q.shape[0], k.shape[1]
    if len(shape) != 3 or shape[0] != tokens or (shape[1] != 1 and shape[1] != heads):
        raise ValueError(
            f"indices has shape {tuple(shape)}; it must be [T, Hkv, n] or [T, 1, n], "
            f"with q's T = {tokens} and k's Hkv = {heads}"
        )


_TILE_KEYS = ("TILE_H", "TILE_N")


@attention
def sparse_mla(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    qpe: torch.Tensor,
    kpe: torch.Tensor | None,
    is_causal: bool = True,
    scaling: float | None = None,
    kernel_configs: Mapping[str, int] | None = None,
    *,
    align: str = "top_left",
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    autotune: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention over each query's listed keys, scored by `scaling * (q . k + qpe . kpe)`.

    It is differentiable in q, k, v, qpe and kpe, unless k and v are an fp8 cache, as `index_attn`
    takes. `fp8_ds_mla` rows go in as both k and v, with D = 512, Dpe = 64 and `kpe=None`.

    Args:
        q: [B, H, S, D], where H is a multiple of Hkv.
        k: [B, Hkv, Skv, D]. Keys that no query sees are never read.
        v: [B, Hkv, Skv, Dv]. If it is `k`, each key is loaded once (on CK, if D is 512).
        indices: int32 or int64 [B, S, Hkv, topk], or [B, S, 1, topk] for all heads, in any order.
            Entries outside range(Skv) are skipped. A key that is listed twice counts twice.
        qpe: [B, H, S, Dpe].
        kpe: [B, 1, Skv, Dpe], or [B, Hkv, Skv, Dpe]. Beside an fp8 k it has either k's dtype and
            scale, or q's dtype and no scale.
        is_causal: Skip the entries that lie after their query.
        scaling: The factor on the scores; by default (D + Dpe) ** -0.5.
        kernel_configs: `{"TILE_H": heads, "TILE_N": keys}` that a program takes at a time. Both
            are powers of two; TILE_H divides H / Hkv, and TILE_N divides topk. Like `autotune`, it
            is about Triton's tiles, and so rules CK out.
        align: Query s stands at key s ("top_left") or at key s + Skv - S ("bottom_right").
        k_scale: What an fp8 k is multiplied by, as in `index_attn`.
        v_scale: The same for v, also where that is k.
        autotune: Without `kernel_configs`, time the candidate tiles on the first call of each
            shape, and keep the fastest. Otherwise a tuned table gives the tile.
        backend: "ck", "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [B, H, S].

    Returns:
        A contiguous [B, H, S, Dv] tensor. A row that sees no key is 0, with lse = -inf.
    """
    q, k, v, qpe, kpe = checks.autocast(q, k, v, qpe, kpe)
    scales, kinds = _scale_tensors(k_scale, v_scale)
    settings = is_causal, scaling, kernel_configs, align, kinds, autotune, backend, return_lse
    tensors = q, k, v, indices, qpe, k if kpe is None else kpe, *scales
    repeat = look_up(tensors, "sparse_mla", kpe is None, *settings)
    if repeat is None or (options := repeat.options) is None:
        checks.choice("align", align, ("top_left", "bottom_right"))
        checks.settings(backend, is_causal=is_causal, autotune=autotune, return_lse=return_lse)
        if scaling is not None:
            scaling = checks.number("scaling", scaling, -checks.LARGEST, checks.LARGEST)
        fp8_cache.check_operands(q, k, v, "bhsd")
        _check_positional(q, k, qpe, kpe)
        _check_indices(q, k, indices)
        fp8_cache.refuse_gradients(k, q=q, v=v, qpe=qpe, kpe=kpe, k_scale=k_scale, v_scale=v_scale)
        scale, sign = checks.split_scale(scaling, q.shape[3] + qpe.shape[3])
        if sign != 1:
            q, qpe, repeat = q * sign, qpe * sign, None
        if kernel_configs is None:
            options = GatherOptions(backend, scale, autotune=autotune)
        else:
            tile = _tile(kernel_configs, q.shape[1] // max(k.shape[1], 1), indices.shape[3])
            options = GatherOptions(backend, scale, tile=tile)
    diagonal = k.shape[2] - q.shape[2] if align == "bottom_right" else 0
    index = KeyIndex(indices, diagonal=diagonal if is_causal else None)
    problem = GatherProblem(q, k, v, qpe, kpe, index, options)
    if kinds or k.dtype in FP8:
        problem = fp8_cache.with_scales(problem, k_scale, v_scale)
    out, lse = gather.attend(problem, repeat)
    return (out, lse.float()) if return_lse else out


def _check_positional(
    q: torch.Tensor, k: torch.Tensor, qpe: torch.Tensor, kpe: torch.Tensor | None
) -> None:
    checks.tensor("qpe", qpe)
    checks.like_q("qpe", qpe, q)
    if qpe.shape[:-1] != q.shape[:3]:
        raise ValueError(
            f"qpe has shape {tuple(qpe.shape)}; it must be [B, H, S, Dpe], "
            f"with q's (B, H, S) = {tuple(q.shape[:3])}"
        )
    (batch, heads, tokens, _), channels = k.shape, qpe.shape[3]
    if ds_mla.has_rows(q, k):
        if kpe is not None or channels != ds_mla.POSITIONAL:
            raise ValueError(
                f"k has fp8_ds_mla rows, which hold {ds_mla.POSITIONAL} positional channels; "
                f"pass kpe=None, and a qpe with so many (it has {channels})"
            )
        return
    checks.tensor("kpe", kpe)
    assert kpe is not None
    (checks.beside_q if kpe.dtype == k.dtype else checks.like_q)("kpe", kpe, q)
    shared, own = (batch, 1, tokens, channels), (batch, heads, tokens, channels)
    if kpe.shape != shared and kpe.shape != own:
        raise ValueError(
            f"kpe has shape {tuple(kpe.shape)}; it must be [B, 1, Skv, Dpe] = {shared}, "
            f"or have k's Hkv = {heads} heads"
        )


def _check_indices(q: torch.Tensor, k: torch.Tensor, indices: torch.Tensor) -> None:
    checks.positions("indices", indices, q)
    (batch, _, tokens, _), heads, leading = q.shape, k.shape[1], indices.shape[:-1]
    if leading != (batch, tokens, heads) and leading != (batch, tokens, 1):
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it must be [B, S, Hkv, topk] or "
            f"[B, S, 1, topk], with (B, S, Hkv) = {(batch, tokens, heads)}"
        )


def _tile(configs: Mapping[str, int], group: int, topk: int) -> TileConfig:
    if not isinstance(configs, Mapping):
        raise TypeError(f"kernel_configs={configs!r} must be a dict with TILE_H and TILE_N")
    if set(configs) != set(_TILE_KEYS):
        raise ValueError(
            f"kernel_configs={configs!r} must have the keys TILE_H and TILE_N, and no others"
        )
    rules = ((group, "the query heads of a KV head, H / Hkv"), (topk, "topk"))
    for key, (whole, meaning) in zip(_TILE_KEYS, rules, strict=True):
        size = configs[key]
        if not checks.is_integer(size):
            raise TypeError(f"kernel_configs[{key!r}]={size!r} must be an integer")
        if size < 1 or size & (size - 1) or whole % size:
            raise ValueError(
                f"kernel_configs[{key!r}]={size} must be a power of two that divides {meaning} = "
                f"{whole}; {whole & -whole or 1} would work"
            )
    return TileConfig(int(configs["TILE_H"]), int(configs["TILE_N"]))
