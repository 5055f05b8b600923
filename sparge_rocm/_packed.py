"""Validation that the functions over packed [T, H, D] input share."""

import torch

from sparge_rocm import _autocast, _checks
from sparge_rocm._request import BACKENDS


def check_packed(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **settings: object
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """q, k and v, cast if autocast is on. `settings` are `backend` and flags, by their names."""
    for name, value in settings.items():
        if name == "backend":
            _checks.choice(name, value, BACKENDS)
        else:
            _checks.flag(name, value)
    q, k, v = _autocast.cast(q, k, v)
    for name, x in (("q", q), ("k", k), ("v", v)):
        _checks.operand(name, x, "thd")
        _checks.like_q(name, x, q)
    (_, heads_q, dim_q), (tokens_k, heads_k, dim_k) = q.shape, k.shape
    if dim_k != dim_q:
        raise ValueError(f"k has head size {dim_k} but q has {dim_q}; they must match")
    if v.shape[0] != tokens_k or v.shape[1] != heads_k:
        raise ValueError(
            f"v has (tokens, heads) {tuple(v.shape[:2])}; k's are {(tokens_k, heads_k)}, "
            "and they must match"
        )
    if heads_q != heads_k and (heads_k == 0 or heads_q % heads_k):
        raise ValueError(
            f"q has {heads_q} heads and k has {heads_k}; q's must be a multiple of k's"
        )
    return q, k, v


def check_positions(name: str, x: torch.Tensor, q: torch.Tensor) -> None:
    """`x` can hold token positions that kernels read in place."""
    _checks.tensor(name, x)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; use int32 or int64")
    _checks.beside_q(name, x, q)
