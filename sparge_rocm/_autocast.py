"""Autocast, as it treats `scaled_dot_product_attention`."""

from typing import Any

import torch

_CAST = (torch.float32, torch.float16, torch.bfloat16)
_DEVICES = ("cuda", "cpu", "xpu", "mps")


def cast(*operands: Any) -> tuple[Any, ...]:
    """The operands, with float tensors other than float64 in autocast's dtype where it is on.

    Anything else passes through, so this comes before validation.
    """
    first = operands[0]
    if not isinstance(first, torch.Tensor):
        return operands
    device = "cuda" if first.is_cuda else first.device.type  # the latter is slow
    if device not in _DEVICES or not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in _CAST else x for x in operands
    )
