"""Say once, through `logging`, that a call took a slower path."""

import logging

import torch

_logger = logging.getLogger("sparge_rocm")
_said: set[str] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # runs while tracing
def once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        _logger.warning("sparge_rocm: %s", message)
