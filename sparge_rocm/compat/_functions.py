"""SpargeAttn's five functions, with its names, argument order and defaults."""

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.causal_bias import is_causal_bias
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.util import cdiv
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import parse
from sparge_rocm.compat import _translate
from sparge_rocm.compat._translate import Result

_MASK_BLOCKS = ((128, 64), (64, 128), (128, 128))  # SpargeAttn's, its own on Hopper, and ours


def spas_sage2_attn_meansim_topk_cuda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    simthreshd1: Threshold = -0.1,
    cdfthreshd: Threshold | None = None,
    topk: Threshold | None = 0.5,
    pvthreshd: Threshold = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Result:
    """Keep the `topk` share of each row's blocks with the highest pooled scores.

    Thresholds take a number or one value per query head. With `return_sparsity`, the result is
    (output, the share of visible blocks that were dropped).
    """
    config = _translate.config(
        simthreshd1,
        cdfthreshd,
        topk,
        pvthreshd,
        smooth_k=smooth_k,
        attention_sink=attention_sink,
        is_causal=is_causal_bias(attn_mask) or is_causal,
    )
    tensors = _translate.operands(q, k, v)
    return _translate.attend(
        tensors,
        dropout_p,
        _translate.result_dtype(tensors[0], output_dtype),
        return_sparsity,
        attn_mask=attn_mask,
        is_causal=is_causal,
        scale=scale,
        layout=_translate.layout(tensor_layout),
        config=config,
    )


def spas_sage2_attn_meansim_cuda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    simthreshd1: Threshold = 0.6,
    cdfthreshd: Threshold = 0.98,
    pvthreshd: Threshold = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Result:
    """Keep the fewest blocks whose pooled mass reaches `cdfthreshd`; otherwise as the top-k one."""
    leading = (q, k, v, attn_mask, dropout_p, is_causal, scale, smooth_k)
    trailing = (pvthreshd, attention_sink, tensor_layout, output_dtype, return_sparsity)
    return spas_sage2_attn_meansim_topk_cuda(*leading, simthreshd1, cdfthreshd, None, *trailing)


# SpargeAttn's two generations differ only in how they quantise, and these do not quantise.
spas_sage_attn_meansim_topk_cuda = spas_sage2_attn_meansim_topk_cuda
spas_sage_attn_meansim_cuda = spas_sage2_attn_meansim_cuda


def block_sparse_sage2_attn_cuda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask_id: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: Threshold = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Result:
    """Attend over the blocks where `mask_id`, [B|1, H|1, Nq, Nk], is not 0.

    Its shape tells whether the blocks are 128 x 64, 64 x 128 or 128 x 128.
    """
    tensors, layout = _translate.operands(q, k, v), _translate.layout(tensor_layout)
    config = SpargeConfig(
        smooth_k=smooth_k, attention_sink=attention_sink, **_translate.pv_settings(pvthreshd)
    )
    problem = parse(tensors[0], tensors[1], tensors[2], layout=layout).problem
    pattern = _pattern(mask_id, problem.seq_q, problem.seq_k, attention_sink)
    return _translate.attend(
        tensors,
        dropout_p,
        _translate.result_dtype(tensors[0], output_dtype),
        return_sparsity,
        scale=scale,
        layout=layout,
        config=config,
        pattern=pattern,
    )


def _pattern(mask_id: torch.Tensor | None, seq_q: int, seq_k: int, sink: bool) -> BlockPattern:
    checks.tensor("mask_id", mask_id)
    assert mask_id is not None
    grids = {(m, n): (cdiv(seq_q, m), cdiv(seq_k, n)) for m, n in _MASK_BLOCKS}
    for block_size, grid in grids.items():
        if tuple(mask_id.shape[2:]) == grid:
            keep = mask_id != 0
            if sink:
                keep[..., :1] = True
            return BlockPattern.from_mask(keep, block_size)
    shapes = ", or ".join(f"{grid} for blocks of {m} x {n}" for (m, n), grid in grids.items())
    raise ValueError(
        f"mask_id has shape {tuple(mask_id.shape)}; with {seq_q} queries and {seq_k} keys it must "
        f"be [B|1, H|1, Nq, Nk], where (Nq, Nk) is {shapes}"
    )
