"""Checks on arguments. Each error names the argument, its value and what would work."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from sparge_rocm._core.causal_bias import is_causal_bias

Threshold = float | Sequence[float] | torch.Tensor
"""A number, or one number per query head."""

BACKENDS = ("auto", "ck", "triton", "torch")
LARGEST = torch.finfo(torch.float32).max
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_AUTOCAST_DTYPES = _FLOATS[:3]
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps")


def is_integer(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Not written with `in`, which under torch.compile takes a symbolic size for a mismatch."""
    for size, wanted in zip(shape, target, strict=True):
        if size != 1 and size != wanted:
            return False
    return True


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


def settings(backend: object, **flags: object) -> None:
    if type(backend) is not str or backend not in BACKENDS:
        choice("backend", backend, BACKENDS)
    for name, value in flags.items():
        if type(value) is not bool:
            flag(name, value)


def autocast(*operands: Any) -> tuple[Any, ...]:
    """The operands, cast as autocast casts those of `scaled_dot_product_attention`.

    Anything but a float tensor passes through, so this comes before validation.
    """
    first = operands[0]
    if not isinstance(first, torch.Tensor):
        return operands
    device = "cuda" if first.is_cuda else first.device.type  # the latter is slow
    if device not in _AUTOCAST_DEVICES or not torch.is_autocast_enabled(device):
        return operands
    dtype, cast = torch.get_autocast_dtype(device), []
    for x in operands:
        is_float = isinstance(x, torch.Tensor) and x.dtype in _AUTOCAST_DTYPES
        cast.append(x.to(dtype) if is_float and x.dtype != dtype and not is_causal_bias(x) else x)
    return tuple(cast)


def operands(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    layout: str,
    enable_gqa: bool = True,
    cache_dtypes: Sequence[torch.dtype] = (),
) -> None:
    """q, k and any v, each alone and then together. `layout` has a letter for each dimension.

    k and v have q's dtype, or both the same one of `cache_dtypes`.
    """
    shapes, kinds = [], []
    for name, x in (("q", q), ("k", k)) if v is None or v is k else (("q", q), ("k", k), ("v", v)):
        if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested:
            tensor(name, x)
        shape, dtype = x.shape, x.dtype
        if len(shape) != len(layout) or shape[-1] == 0:
            raise ValueError(
                f"{name} has shape {tuple(shape)}; it needs {len(layout)} dimensions, "
                f"[{', '.join(layout.upper())}], with D of at least 1"
            )
        if name != "q" and k.dtype in cache_dtypes:
            if dtype != k.dtype:
                raise TypeError(f"v has dtype {dtype} but k has {k.dtype}; they must match")
            beside_q(name, x, q)
            shapes.append(tuple(shape))
            continue
        if dtype not in _FLOATS:
            raise TypeError(f"{name} has dtype {dtype}; use float16, bfloat16, float32 or float64")
        shapes.append(tuple(shape))  # whose slices are made much faster
        kinds.append((dtype, x.device))
        if kinds[-1] != kinds[0]:
            like_q(name, x, q)
    q_shape, k_shape, packed = shapes[0], shapes[1], layout == "thd"
    if packed and k_shape[2] != q_shape[2]:
        raise ValueError(f"k has head size {k_shape[2]} but q has {q_shape[2]}; they must match")
    if not packed and (k_shape[0] != q_shape[0] or k_shape[3] != q_shape[3]):
        raise ValueError(
            f"k has batch {k_shape[0]} and head size {k_shape[3]}; q's are {q_shape[0]} and "
            f"{q_shape[3]}, and they must match"
        )
    if v is not None and shapes[-1][:-1] != k_shape[:-1]:
        found, wanted = (
            tuple((x.transpose(1, 2) if layout == "bshd" else x).shape[:-1]) for x in (v, k)
        )
        sizes = "(tokens, heads)" if packed else "(batch, heads, tokens)"
        raise ValueError(f"v has {sizes} {found}; k's are {wanted}, and they must match")
    axis = 2 if layout == "bshd" else 1
    heads_q, heads_k = q_shape[axis], k_shape[axis]
    if heads_q == heads_k:
        return
    if heads_k == 0 or heads_q % heads_k:
        under = "" if packed else f" under layout={layout!r}"
        raise ValueError(
            f"q has {heads_q} heads and k has {heads_k}{under}; q's must be a multiple of k's"
        )
    if not enable_gqa and heads_k != 1:  # SDPA broadcasts a single head without being asked
        raise ValueError(
            f"q has {heads_q} heads and k has {heads_k}, but enable_gqa=False; pass enable_gqa=True"
        )


def packed_operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """[T, H, D] operands, cast if autocast is on."""
    tensor("v", v)
    q, k, v = autocast(q, k, v)
    operands(q, k, v, "thd")
    return q, k, v


def positions(name: str, x: torch.Tensor, q: torch.Tensor) -> None:
    """`x` can hold token positions that kernels read in place."""
    tensor(name, x)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; use int32 or int64")
    beside_q(name, x, q)


def workspace(workspace: torch.Tensor, q: torch.Tensor) -> None:
    tensor("workspace", workspace)
    if workspace.dtype != torch.uint8:
        raise TypeError(f"workspace has dtype {workspace.dtype}; it must be torch.uint8")
    if workspace.dim() != 1 or not workspace.is_contiguous():
        raise ValueError(
            f"workspace has shape {tuple(workspace.shape)} and strides {workspace.stride()}; "
            "it must be a contiguous vector"
        )
    beside_q("workspace", workspace, q)


def count(name: str, value: int, least: int) -> None:
    if not is_integer(value):
        raise TypeError(f"{name}={value!r} must be an integer")
    if value < least:
        raise ValueError(f"{name}={value} must be at least {least}")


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


def split_scale(scale: float | None, channels: int) -> tuple[float, int]:
    """A positive scale, and the sign (1, 0 or -1) by which to multiply the queries.

    Kernels take a row's maximum before they scale it, so the scale cannot keep its sign.
    """
    if scale is None:
        return channels**-0.5, 1
    scale = number("scale", scale, -LARGEST, LARGEST)
    if scale > 0:
        return scale, 1
    return -scale or 1.0, -1 if scale < 0 else 0
