"""Small helpers with no other home."""

import logging
from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol, cast, overload

import torch

from sparge_rocm._core.torch_internals import run_while_tracing

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

SymInt = Annotated[int, "SymInt"]
"""An integer that may stay symbolic when `torch.compile` traces an op."""

_logger = logging.getLogger("sparge_rocm")
_warned: set[str] = set()


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def relative_l1(out: torch.Tensor, expected: torch.Tensor) -> float:
    """sum |out - expected| / sum |expected|: the error that the docs and commands report."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    error = (out.to(dtype) - expected).abs().sum()
    return float(error / expected.abs().sum(dtype=dtype).clamp(min=torch.finfo(dtype).tiny))


def finite_or_zero(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0, 0, 0)


def row_errors(out: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative L1 of each row, over the last dimension. Two rows of zeros give 0."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    error = (out.to(dtype) - expected).abs().sum(-1)
    return error / expected.abs().sum(-1, dtype=dtype).clamp(min=torch.finfo(dtype).tiny)


@run_while_tracing
def warn_once(message: str) -> None:
    """Say, through `logging`, that a call took a slower path."""
    if message not in _warned:
        _warned.add(message)
        _logger.warning("sparge_rocm: %s", message)


class Attention(Protocol):
    """A public attention function, whose result depends on `return_lse`."""

    @overload
    def __call__(
        self, *arguments: Any, return_lse: Literal[False] = False, **options: Any
    ) -> torch.Tensor: ...
    @overload
    def __call__(
        self, *arguments: Any, return_lse: Literal[True], **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]: ...


def attention(function: Callable[..., Result]) -> Attention:
    """The function itself."""
    return cast(Attention, function)
