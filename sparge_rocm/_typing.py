"""The type of the public attention functions, whose result depends on `return_lse`."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, cast, overload

import torch

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Attention(Protocol):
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
