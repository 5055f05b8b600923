"""From SpargeAttn's arguments to ours. Errors use SpargeAttn's names."""

import math
from typing import Any

import torch

from sparge_rocm._api.attn import attn, backend_for, predict
from sparge_rocm._core import checks
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import SpargeConfig

Result = torch.Tensor | tuple[torch.Tensor, float]
"""The output, with its sparsity if that was asked for."""

PV_OFF = 50.0
"""SpargeAttn's default. No fp32 sum notices weights of 2^-50, so voting on them only costs time."""

_LAYOUTS = {"HND": "bhsd", "NHD": "bshd"}
_OUTPUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def layout(tensor_layout: str) -> str:
    checks.choice("tensor_layout", tensor_layout, tuple(_LAYOUTS))
    return _LAYOUTS[tensor_layout]


def operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """fp32 on a GPU becomes fp16, as in SpargeAttn. `attn` would run it dense."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, x)
    cast = checks.autocast(q, k, v)
    return tuple(x.half() if x.is_cuda and x.dtype == torch.float32 else x for x in cast)


def result_dtype(q: torch.Tensor, output_dtype: torch.dtype) -> torch.dtype:
    """The default, float16, leaves bfloat16 as it is: bfloat16 models rely on that."""
    if output_dtype not in _OUTPUT_DTYPES:
        raise TypeError(
            f"output_dtype={output_dtype!r} must be torch.float16, bfloat16, float32 or float64"
        )
    return q.dtype if (output_dtype, q.dtype) == (torch.float16, torch.bfloat16) else output_dtype


def pv_settings(pvthreshd: Threshold) -> dict[str, Any]:
    threshold = checks.threshold("pvthreshd", pvthreshd, 0.0, math.inf)
    if (min(threshold) if isinstance(threshold, tuple) else threshold) >= PV_OFF:
        return {}
    return {"pv_skip": "block", "pv_threshold": threshold}


def config(
    simthreshd1: Threshold,
    cdfthreshd: Threshold | None,
    topk: Threshold | None,
    pvthreshd: Threshold,
    *,
    smooth_k: bool,
    attention_sink: bool,
    is_causal: bool,
) -> SpargeConfig:
    """Under a causal mask the diagonal is kept, or a query could be left without its own key."""
    if (cdfthreshd is None) == (topk is None):
        raise ValueError(
            f"cdfthreshd={cdfthreshd!r} and topk={topk!r}; exactly one of them must be None"
        )
    checks.flag("is_causal", is_causal)
    similarity = checks.threshold("simthreshd1", simthreshd1, -math.inf, math.inf)
    values = similarity if isinstance(similarity, tuple) else (similarity,)
    return SpargeConfig(
        topk=topk,
        cdf=None if cdfthreshd is None else checks.threshold("cdfthreshd", cdfthreshd, 0.0, 1.0),
        predictor="mean",
        fill=False,
        sim_threshold=[max(-1.0, min(value, 1.0)) for value in values],
        smooth_k=smooth_k,
        attention_sink=attention_sink,
        keep_diagonal=is_causal,
        **pv_settings(pvthreshd),
    )


def attend(
    tensors: tuple[torch.Tensor, ...],
    dropout_p: float,
    dtype: torch.dtype,
    return_sparsity: bool,
    **arguments: Any,
) -> Result:
    """`arguments` are `attn`'s. Without a pattern among them, they are also `predict`'s."""
    checks.flag("return_sparsity", return_sparsity)
    if not return_sparsity:
        return attn(*tensors, dropout_p=dropout_p, **arguments).to(dtype)
    if backend_for(*tensors, dropout_p=dropout_p, **arguments) == "sdpa":
        return attn(*tensors, dropout_p=dropout_p, **arguments).to(dtype), 0.0
    if "pattern" not in arguments:
        arguments["pattern"] = predict(tensors[0], tensors[1], **arguments)
    return attn(*tensors, **arguments).to(dtype), 1 - arguments["pattern"].density
