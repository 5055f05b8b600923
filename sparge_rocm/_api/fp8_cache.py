"""The fp8 caches of `index_attn` and `sparse_mla`: with scales, or as `fp8_ds_mla` rows."""

from typing import Any

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.ds_mla import LATENT, POSITIONAL, ROW_BYTES, has_rows
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.scales import FP8, Scale, head_scales


def check_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: str) -> None:
    """`checks.operands`, where k and v may be an fp8 cache. Packed q has the positions too."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, x)
    if has_rows(q, k):
        channels = LATENT + POSITIONAL if layout == "thd" else LATENT
        _check_rows(q, k, v, channels)
        k = k[..., :channels]
    checks.operands(q, k, v, layout, cache_dtypes=FP8)


def _check_rows(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, channels: int) -> None:
    rows = f"k has fp8_ds_mla rows of {ROW_BYTES} bytes"
    if k.dtype not in FP8:
        raise TypeError(
            f"{rows}, but its dtype {k.dtype} does not tell their format; pass k.view(dtype), with "
            "torch.float8_e4m3fnuz if they were written so (as on gfx942), or torch.float8_e4m3fn"
        )
    if q.dtype != torch.bfloat16:
        raise TypeError(f"{rows}, whose positions are bfloat16, but q has {q.dtype}; use bfloat16")
    if q.shape[-1:] != (channels,):
        raise ValueError(f"{rows}, but q has shape {tuple(q.shape)}; use head size {channels}")
    if v.shape[-1:] != (ROW_BYTES,):
        raise ValueError(f"{rows}, but v has shape {tuple(v.shape)}; pass the whole rows as v too")
    for name, x in (("k", k), ("v", v)):
        *outer, inner = x.stride()
        offset = 0 if torch.compiler.is_compiling() else x.storage_offset()
        if inner != 1 or any(step % 4 for step in (*outer, offset)):
            raise ValueError(
                f"{name} has strides {x.stride()} and storage offset {offset}, but fp8_ds_mla rows "
                f"must be contiguous and start on multiples of 4 bytes; pass {name}.clone()"
            )


def refuse_gradients(k: torch.Tensor, **inputs: Any) -> None:
    if k.dtype not in FP8 or not torch.is_grad_enabled():
        return
    for name, x in {"k": k, **inputs}.items():
        if isinstance(x, torch.Tensor) and x.requires_grad:
            raise NotImplementedError(
                f"{name} requires grad, but k has dtype {k.dtype}, and there is no backward pass "
                "through an fp8 cache; call under torch.no_grad(), or pass k and v in q's dtype"
            )


def with_scales(
    problem: GatherProblem, k_scale: Scale | None, v_scale: Scale | None
) -> GatherProblem:
    """Checks the caller's scales, and adds them to a problem with its checked tensors."""
    given = {"k_scale": k_scale, "v_scale": v_scale}
    if has_rows(problem.q, problem.k):
        for name, scale in given.items():
            if scale is not None:
                raise ValueError(f"{name} is given, but fp8_ds_mla rows hold theirs; leave it out")
        return problem
    cache, scales = problem.k.transpose(1, 2), {}
    for name, scale in given.items():
        if scale is not None and (of_heads := head_scales(name, scale, cache)) is not None:
            dense = of_heads if of_heads.stride(0) <= 1 else of_heads.contiguous()
            scales[name] = dense[None, :, None, None]  # a plan knows no other stride
    return problem._replace(k_scale=scales.get("k_scale"), v_scale=scales.get("v_scale"))
