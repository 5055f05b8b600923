"""Checks on single arguments. Each error names the argument, its value and what would work."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
import torch

Threshold = float | Sequence[float] | torch.Tensor
"""A number, or one number per query head."""


def is_integer(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def choice(name: str, value: object, allowed: tuple[str, ...] | tuple[int, ...]) -> None:
    if not isinstance(value, type(allowed[0])) or value not in allowed:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False")


def tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a plain strided tensor, not a sparse or nested one")


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise TypeError(f"{name}={value!r} must be a number")
    result = float(value)
    if not low <= result <= high:  # NaN fails too
        raise ValueError(f"{name}={value!r} must lie between {low:g} and {high:g}")
    return result


def threshold(name: str, value: object, low: float, high: float) -> float | tuple[float, ...]:
    """A number stays a number; a sequence, array or tensor becomes a tuple."""
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str):
        return number(name, value, low, high)
    if not value:
        raise ValueError(f"{name}={value!r} is empty; give a number, or one per query head")
    return tuple(number(f"{name}[{head}]", item, low, high) for head, item in enumerate(value))
