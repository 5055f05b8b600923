"""Typed views of the caller's workspace."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from sparge_rocm._core.util import cdiv

ALIGNMENT = 256


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        return cdiv(self.nbytes, ALIGNMENT) * ALIGNMENT


def total_bytes(buffers: Mapping[str, Buffer]) -> int:
    return sum(buffer.span for buffer in buffers.values())


def spans_of(buffers: Mapping[str, Buffer]) -> dict[str, slice]:
    """The bytes of each buffer, laid out in order."""
    spans, start = {}, 0
    for name, buffer in buffers.items():
        spans[name] = slice(start, start + buffer.nbytes)
        start += buffer.span
    return spans


def carve(workspace: torch.Tensor, buffers: Mapping[str, Buffer]) -> dict[str, torch.Tensor]:
    return {
        name: workspace[span].view(buffers[name].dtype).view(buffers[name].shape)
        for name, span in spans_of(buffers).items()
    }
