"""Tokens along an axis: in blocks, in another order, or sampled."""

import math

import torch


def in_blocks(x: torch.Tensor, block: int, padding: float = 0) -> torch.Tensor:
    """[..., S] as [..., N, block]."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block), value=padding)
    return padded.unflatten(-1, (-1, block))


def in_order(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return x.take_along_dim(order[..., None] if x.dim() == 4 else order, 2)


def middles(parts: int, tokens: int) -> list[int]:
    return [math.floor((part + 0.5) * tokens / parts) for part in range(parts)]


def finite(x: torch.Tensor) -> torch.Tensor:
    """Prediction reads NaN and infinity as 0."""
    return x.double().where(x.isfinite(), 0)
