"""Checks on single arguments. Each error names the argument, its value and what would work."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

Threshold = float | Sequence[float] | torch.Tensor
"""A number, or one number per query head."""

LARGEST = torch.finfo(torch.float32).max
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_integer(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Not written with `in`, which under torch.compile takes a symbolic size for a mismatch."""
    return all(a == 1 or a == b for a, b in zip(shape, target, strict=True))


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


def operand(name: str, x: torch.Tensor, layout: str) -> None:
    """`layout` has a letter for each dimension."""
    tensor(name, x)
    if x.dim() != len(layout) or x.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; it needs {len(layout)} dimensions, "
            f"[{', '.join(layout.upper())}], with D of at least 1"
        )
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {x.dtype}; use float16, bfloat16, float32 or float64")


def like_q(name: str, x: torch.Tensor, q: torch.Tensor) -> None:
    if x.dtype != q.dtype:
        raise TypeError(f"{name} has dtype {x.dtype} but q has {q.dtype}; they must match")
    beside_q(name, x, q)


def beside_q(name: str, x: torch.Tensor, q: torch.Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but q is on {q.device}; they must match")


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


def entries(name: str, table: torch.Tensor, bad: torch.Tensor, rule: str) -> None:
    """Refuse the first entry, or row, of `table` that `bad` marks. This waits for the device."""
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} = {table[tuple(where)].tolist()} {rule}")


def positive_scale(scale: float | None, *queries: torch.Tensor) -> tuple[Any, ...]:
    """(scale, *queries), where the queries' channels together give the default scale.

    Kernels take a row's maximum before they scale it, so the sign moves into the queries.
    """
    if scale is None:
        return sum(q.shape[-1] for q in queries) ** -0.5, *queries
    scale = number("scale", scale, -LARGEST, LARGEST)
    if scale > 0:
        return scale, *queries
    return -scale or 1.0, *(-q if scale < 0 else q * 0 for q in queries)
