"""From `attn_varlen`'s arguments to a `VarlenProblem`. No tensor's values are read."""

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.options import EXACT_ROWS, Options
from sparge_rocm._core.problem import with_unit_stride
from sparge_rocm._core.scales import FP8, Scale, head_scales
from sparge_rocm._core.varlen import PAGE_MULTIPLE, VarlenProblem
from sparge_rocm._validate.settings import Floats, WindowSize, read_settings, window_sides

_MAX_LENGTH = 2**29


def parse_varlen(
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
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    backend: str = "auto",
) -> VarlenProblem:
    paged = block_table is not None
    q, k, v = _operands(q, k, v, paged)
    _check_key_tables(cu_seqlens_k, seqused_k, paged)
    cu_seqlens_q = _table("cu_seqlens_q", cu_seqlens_q, q)
    batch = cu_seqlens_q.shape[0] - 1
    if cu_seqlens_k is not None:
        cu_seqlens_k = _table("cu_seqlens_k", cu_seqlens_k, q, batch + 1)
    if seqused_k is not None:
        seqused_k = _table("seqused_k", seqused_k, q, batch)
    room = k.shape[0]
    if block_table is not None:
        block_table = _table("block_table", block_table, q, batch, dims=2)
        room = block_table.shape[1] * k.shape[1]

    options, sign, break_even = varlen_settings(
        q, is_causal, window, scale, softcap, topk, cdf, config, backend
    )
    return VarlenProblem(
        q if sign == 1 else q * sign,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_k,
        block_table,
        head_scales("k_scale", k_scale, k),
        head_scales("v_scale", v_scale, v),
        options,
        break_even,
        _bound("max_seqlen_q", max_seqlen_q, q.shape[0]),
        _bound("max_seqlen_k", max_seqlen_k, room),
    )


def varlen_settings(
    q: torch.Tensor,
    is_causal: bool = False,
    window: WindowSize | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    backend: str = "auto",
) -> tuple[Options, int, BreakEven]:
    """The options, the scale's sign, and the size from which a request drops blocks.

    Only q's heads, head size, dtype and device count.
    """
    if isinstance(config, SpargeConfig):
        check_config(config, topk is None and cdf is None)
    options, _, sign, break_even, _ = read_settings(
        *(0.0, is_causal, scale, True, Floats.of(topk), Floats.of(cdf), config),
        *(*window_sides(window), "bottom_right", backend, False, False),
        *(q.shape[1], q.shape[2], False),
    )
    break_even = break_even or BreakEven.of_device(q, options)
    if softcap := checks.number("softcap", softcap, 0, checks.LARGEST):
        options = options._replace(softcap=softcap)
    return options, sign, break_even._replace(queries=max(break_even.queries, EXACT_ROWS + 1))


def check_config(config: SpargeConfig, has_its_rule: bool) -> None:
    for refused, setting, remedy in (
        (config.quant != "none", f"quant={config.quant!r}", "quant='none', and an fp8 cache"),
        (config.regroup, "regroup=True", "regroup=None"),
        (config.fidelity is not None and has_its_rule, "fidelity", "topk or cdf"),
    ):
        if refused:
            raise NotImplementedError(
                f"attn_varlen reads K and V in place and in order, so it cannot honour the "
                f"config's {setting}; use {remedy}"
            )


def _operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, paged: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, x)
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires a gradient, but attn_varlen has no backward pass; call it under "
                "torch.no_grad(), or train with range_attn and RangePlan.from_cu_seqlens"
            )
    if paged:  # autocast must not copy a cache
        q = q if q.dtype == k.dtype else checks.autocast(q)[0]
    else:
        q, k, v = checks.autocast(q, k, v)
    checks.operands(q, q, None, "thd")
    for name, x in (("k", k), ("v", v)):
        _check_cache(name, x, q, paged)
    if v.dtype != k.dtype:
        raise TypeError(f"v has dtype {v.dtype} but k has {k.dtype}; they must match")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v has shape {tuple(v.shape)} and k has {tuple(k.shape)}; "
            "all but the last dimension must match"
        )
    (_, heads_q, dim), (heads_k, dim_k) = q.shape, k.shape[-2:]
    if dim_k != dim:
        raise ValueError(f"k has head size {dim_k} but q has {dim}; they must match")
    if heads_q != heads_k and (heads_k == 0 or heads_q % heads_k):
        raise ValueError(
            f"q has {heads_q} heads and k, of shape {tuple(k.shape)}, has {heads_k}; "
            "q's must be a multiple of k's"
        )
    return with_unit_stride(q), with_unit_stride(k), with_unit_stride(v)


def _check_cache(name: str, x: torch.Tensor, q: torch.Tensor, paged: bool) -> None:
    if x.dim() != 3 + paged or x.shape[-1] == 0:
        form = "With block_table it is [pages, page, Hkv, D]"
        form = form if paged else "Without block_table it is [Tk, Hkv, D]"
        raise ValueError(f"{name} has shape {tuple(x.shape)}. {form}, with D of at least 1")
    if x.dtype != q.dtype and x.dtype not in FP8:
        raise TypeError(
            f"{name} has dtype {x.dtype}; use q's {q.dtype}, float8_e4m3fn or float8_e4m3fnuz"
            + ", to which .view() converts the bytes of an fp8 cache" * (x.dtype == torch.uint8)
        )
    checks.beside_q(name, x, q)
    if paged and (x.shape[1] == 0 or x.shape[1] % PAGE_MULTIPLE):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, so {x.shape[1]} tokens a page; it must be "
            f"[pages, page, Hkv, D], with a multiple of {PAGE_MULTIPLE}. "
            "Pass a [pages, Hkv, page, D] cache as .transpose(1, 2)"
        )
    if paged and x.shape[3] > 1 and x.stride(3) != 1:
        raise ValueError(
            f"{name} has strides {x.stride()}; a paged cache is read in place, "
            "so its last dimension must be contiguous"
        )


def _check_key_tables(cu_seqlens_k: object, seqused_k: object, paged: bool) -> None:
    if paged and cu_seqlens_k is not None:
        raise ValueError(
            "cu_seqlens_k is for packed keys, and block_table for paged ones; "
            "with block_table, give the lengths as seqused_k"
        )
    if paged and seqused_k is None:
        raise ValueError("block_table needs seqused_k, the number of keys in each request")
    if not paged and cu_seqlens_k is None:
        raise ValueError(
            "cu_seqlens_k=None and block_table=None; give cu_seqlens_k for packed keys, "
            "or block_table and seqused_k for paged ones"
        )


def _table(
    name: str, x: torch.Tensor, q: torch.Tensor, length: int | None = None, dims: int = 1
) -> torch.Tensor:
    """As int32. An entry that does not fit stays out of range."""
    checks.positions(name, x, q)
    if x.dim() != dims or (x.shape[0] == 0 if length is None else x.shape[0] != length):
        wanted = "[requests + 1]"
        if length is not None:
            wanted = f"[{length}{', pages' * (dims - 1)}], to match cu_seqlens_q"
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {wanted}")
    return with_unit_stride(x if x.dtype == torch.int32 else x.clamp(-1, 2**31 - 1).int())


def _bound(name: str, value: int, room: int) -> int:
    """No request is longer than its tensors have room for."""
    if isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be an integer, since reading a tensor waits for the device")
    if not isinstance(value, torch.SymInt):
        checks.count(name, value, 0)
    if (bound := min(value, room)) > _MAX_LENGTH:
        raise ValueError(f"{name}={value} is above the limit of {_MAX_LENGTH} tokens a request")
    return bound if isinstance(bound, int | torch.SymInt) else int(bound)
