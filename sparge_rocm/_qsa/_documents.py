"""Packed documents, each with a grid of blocks that starts at its first token."""

from typing import NamedTuple

import torch

from sparge_rocm import _checks, _packed


class Grid(NamedTuple):
    """Complete blocks are numbered through all documents. Every field is int64 [T]."""

    positions: torch.Tensor  # each token's place in its document
    firsts: torch.Tensor  # its document's first block
    stops: torch.Tensor  # the number of blocks that end at this token or before


def check_grid(block_size: int, cu_seqlens: torch.Tensor | None, q: torch.Tensor) -> None:
    """Everything but the values in `cu_seqlens`, which only an op may read."""
    check_count("block_size", block_size, 1)
    if cu_seqlens is None:
        return
    _checks.tensor("cu_seqlens", cu_seqlens)
    _packed.check_positions("cu_seqlens", cu_seqlens, cu_seqlens if cu_seqlens.is_cpu else q)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be [documents + 1]"
        )


def check_count(name: str, value: int, least: int) -> None:
    if not _checks.is_integer(value):
        raise TypeError(f"{name}={value!r} must be an integer")
    if value < least:
        raise ValueError(f"{name}={value} must be at least {least}")


def check_boundaries(cu_seqlens: torch.Tensor, tokens: int) -> None:
    """On a GPU the check runs there, since reading the values would make the host wait."""
    rule = f"it must start at 0, never fall, and end at the number of tokens, {tokens}"
    rises = (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    valid = rises & (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens)
    if not cu_seqlens.is_cpu:
        torch._assert_async(valid, f"cu_seqlens is malformed; {rule}")
    elif not valid:
        raise ValueError(f"cu_seqlens is {cu_seqlens.numpy()}; {rule}")


def grid_of(
    tokens: int, block_size: int, cu_seqlens: torch.Tensor | None, device: torch.device
) -> Grid:
    positions = torch.arange(tokens, device=device)
    if cu_seqlens is not None:
        starts = cu_seqlens.to(device, torch.int64, non_blocking=True).contiguous()
        positions = positions - starts[torch.searchsorted(starts, positions, right=True) - 1]
    stops = ((positions + 1) % block_size == 0).cumsum(0)
    return Grid(positions, stops - (positions + 1) // block_size, stops)
