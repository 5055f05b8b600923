"""Typed views of the caller's workspace."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

ALIGNMENT = 256


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


def total_bytes(buffers: Mapping[str, Buffer]) -> int:
    return sum(buffer.span for buffer in buffers.values())


def carve(workspace: torch.Tensor, buffers: Mapping[str, Buffer]) -> dict[str, torch.Tensor]:
    """One view per buffer, laid out in order."""
    views, start = {}, 0
    for name, buffer in buffers.items():
        views[name] = workspace[start : start + buffer.nbytes].view(buffer.dtype).view(buffer.shape)
        start += buffer.span
    return views
