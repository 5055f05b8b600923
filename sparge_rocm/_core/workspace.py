"""The caller's workspace: typed views of it, and what else lies in its memory."""

import math
import operator
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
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


class Carver:
    """Lays the buffers out once, for a plan that needs their views in every run."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        self._layout = [(name, span, *buffers[name]) for name, span in spans_of(buffers).items()]

    def carve(self, workspace: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: workspace[span].view(dtype).view(shape)
            for name, span, shape, dtype in self._layout
        }


def carve(workspace: torch.Tensor, buffers: Mapping[str, Buffer]) -> dict[str, torch.Tensor]:
    return Carver(buffers).carve(workspace)


def used_part(workspace: torch.Tensor, size: int) -> torch.Tensor:
    """The bytes that a call writes, if its `workspace_size` is `size`."""
    start = -workspace.data_ptr() % ALIGNMENT
    return workspace[start : start + size - ALIGNMENT]


def within_reach(
    written: torch.Tensor, tensors: Mapping[str, torch.Tensor | None]
) -> dict[str, torch.Tensor]:
    """The tensors whose first and last bytes do not both lie on one side of `written`."""
    found, first, stop = {}, written.data_ptr(), _end_of(written)
    for name, x in tensors.items():
        if x is not None and x.data_ptr() < stop and first < _end_of(x):
            found[name] = x
    return found


def _end_of(x: torch.Tensor) -> int:
    strides = x.stride()
    extent = sum(map(operator.mul, x.shape, strides)) - sum(strides) + 1
    return x.data_ptr() + extent * x.element_size()


def require_apart(name: str, written: torch.Tensor, read: Mapping[str, torch.Tensor]) -> None:
    for other, x in read.items():
        if written.numel() and _share_memory(written, x):
            raise ValueError(
                f"{name} shares memory with {other}, which this call would overwrite; "
                "give it bytes of its own"
            )


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exactly: one may lie in the gaps of the other."""
    return bool(np.shares_memory(_addresses(a), _addresses(b)))


def _addresses(x: torch.Tensor) -> Any:
    """An array at the addresses of `x`, which may be a GPU's. It must never be read."""
    size = x.element_size()
    interface = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(size * stride for stride in x.stride()),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
