"""The error measure that the docs, the benchmarks and the demo report."""

import torch


def relative_l1(out: torch.Tensor, expected: torch.Tensor) -> float:
    """sum |out - expected| / sum |expected|"""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    error = (out.to(dtype) - expected).abs().sum()
    return float(error / expected.abs().sum(dtype=dtype).clamp(min=torch.finfo(dtype).tiny))
