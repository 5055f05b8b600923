"""From the user's ranges to checked slices."""

from collections.abc import Sequence

import numpy as np
import torch

from sparge_rocm._core import checks
from sparge_rocm._core.util import warn_once
from sparge_rocm._patterns.slices import FAR, Slices

Ranges = torch.Tensor | Sequence[Sequence[int]]
MaskTypes = torch.Tensor | Sequence[int | str] | int | str

MASK_TYPES = ("full", "causal", "inverse_causal", "bi_causal")
"""Bit 0 of a type hides what lies above the last cell's diagonal; bit 1, below the first's."""

_TYPE_RULE = f"must be 0, 1, 2 or 3, or one of {', '.join(map(repr, MASK_TYPES))}"


def integers(name: str, value: object) -> torch.Tensor:
    """An int64 tensor, from an integer tensor, array or nested sequence."""
    if not isinstance(value, torch.Tensor):
        if isinstance(value, np.ndarray):
            value = value.tolist()
        try:
            value = torch.tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            kind = ValueError if isinstance(value, list | tuple) else TypeError
            raise kind(
                f"{name} is a {type(value).__name__} that cannot be read ({error}); "
                "give an integer tensor, or lists of integers of equal length"
            ) from None
    checks.tensor(name, value)
    whole = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    if value.numel() and not whole:
        raise TypeError(f"{name} has dtype {value.dtype}; give integers, such as int32 or int64")
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device; a plan needs its values")
    return value.long()


def tables(
    q_ranges: Ranges, k_ranges: Ranges, mask_types: MaskTypes | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """[N, 2], [N, 2] and [N] tensors. Only their shapes are checked."""
    queries, keys = _pairs("q_ranges", q_ranges), _pairs("k_ranges", k_ranges)
    count = queries.shape[0]
    if keys.shape[0] != count:
        raise ValueError(
            f"q_ranges has {count} ranges and k_ranges has {keys.shape[0]}; "
            "each slice needs one of both"
        )
    types = integers("mask_types", _numbered(0 if mask_types is None else mask_types))
    if types.dim() and types.shape != (count,):
        raise ValueError(
            f"mask_types has shape {tuple(types.shape)}; "
            f"give one type, or one for each of the {count} slices"
        )
    return queries, keys, types.expand(count)


def slices(queries: torch.Tensor, keys: torch.Tensor, types: torch.Tensor) -> Slices:
    """The slices of `tables` on one device, in their order."""
    for name, ranges in (("q_ranges", queries), ("k_ranges", keys)):
        start, stop = ranges.unbind(1)
        bad = (start < 0) | (start > stop) | (stop > FAR)
        checks.entries(name, ranges, bad, f"must have 0 <= start <= stop <= {FAR}")
    checks.entries("mask_types", types, (types < 0) | (types > 3), _TYPE_RULE)
    (q_start, q_stop), (k_start, k_stop) = queries.unbind(1), keys.unbind(1)
    low = torch.where(types >= 2, k_start - q_start, -FAR)
    high = torch.where(types % 2 == 1, k_stop - q_stop, FAR)
    return Slices(q_start, q_stop, k_start, k_stop, low, high)


def documents(name: str, cu_seqlens: object) -> torch.Tensor:
    """The [N, 2] ranges between cumulative lengths."""
    edges = integers(name, cu_seqlens)
    if edges.dim() != 1 or not len(edges):
        raise ValueError(
            f"{name} has shape {tuple(edges.shape)}; give [N + 1] edges for N sequences"
        )
    steps = edges.diff(prepend=edges.new_zeros(1))
    checks.entries(name, edges, steps < 0, "must be at least 0, and at least the entry before it")
    if edges[0]:
        warn_once(
            f"{name} does not start with 0, so the tokens before its first entry belong to no "
            "sequence; N sequences need N + 1 edges, as in [0, 100, 300]"
        )
    return torch.stack([edges[:-1], edges[1:]], 1)


def _pairs(name: str, value: object) -> torch.Tensor:
    ranges = integers(name, value)
    if ranges.shape != (0,) and (ranges.dim() != 2 or ranges.shape[1] != 2):
        raise ValueError(
            f"{name} has shape {tuple(ranges.shape)}; it must be [N, 2]: (start, stop) pairs"
        )
    return ranges.reshape(ranges.shape[0], 2)


def _numbered(types: object) -> object:
    if isinstance(types, list | tuple):
        return [_numbered(x) if isinstance(x, str) else x for x in types]
    if isinstance(types, str) and types not in MASK_TYPES:
        raise ValueError(f"mask_types has {types!r}; a type {_TYPE_RULE}")
    return MASK_TYPES.index(types) if isinstance(types, str) else types
