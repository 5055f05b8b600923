"""Qwen Sparse Attention over packed documents: the indexer, and attention over its lists."""

from typing import Any

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.block_lut import WORD
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import UnionProblem
from sparge_rocm._core.util import Result, attention
from sparge_rocm._ops import gather, qsa
from sparge_rocm._ops.repeat import look_up


@torch.no_grad()
def qsa_select(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    block_size: int,
    budget: int,
    cu_seqlens: torch.Tensor | None = None,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    rope: float | tuple[torch.Tensor, torch.Tensor] | None = None,
    rotary_dim: int | None = None,
    dtype: torch.dtype = torch.int64,
    backend: str = "auto",
) -> torch.Tensor:
    """The rows of `indices` for `qsa_attn`, from the indexer's raw q [T, H, d] and k [T, 1, d].

    A row holds the tokens of the query's `budget // block_size` best complete blocks, best first,
    then -1 for blocks that its document does not have yet, then `block_size` slots for the tokens
    from its last complete block up to itself. Blocks start at each document of `cu_seqlens`.
    A block whose score is not finite ranks first.

    Queries and the blocks' mean keys are RMS-normalised with the gains 1 + `q_weight` and
    1 + `k_weight`, then rotated. `rope` is None for no rotation; or the base of the frequencies,
    for the first `rotary_dim` channels (by default all) at positions within the document; or the
    (cos, sin) tables of every token, each [T, rotary_dim], as transformers makes them.
    """
    checks.tensor("k", k)
    k = k[:, None] if k.dim() == 2 else k
    checks.settings(backend)
    q, k, _ = checks.packed_operands(q, k, k)
    tokens, heads, channels = q.shape
    if heads == 0 or k.shape[0] != tokens or k.shape[1] != 1:
        raise ValueError(
            f"q has shape {tuple(q.shape)} and k has {tuple(k.shape)}; "
            "they must be [T, H, d] with H of at least 1, and [T, 1, d]"
        )
    _check_grid(block_size, cu_seqlens, q)
    checks.count("budget", budget, 0)
    if dtype not in (torch.int32, torch.int64):
        raise TypeError(f"dtype={dtype!r} must be torch.int32 or torch.int64")
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            _check_table(name, weight, (channels,), q)
    rotation = _rotation(rope, rotary_dim, q)
    eps = checks.number("eps", eps, 1e-30, 1e30)
    return qsa.select(
        qsa.Indexer(
            q, k, block_size, budget, dtype, cu_seqlens, q_weight, k_weight, *rotation, eps, backend
        )
    )


def _check_table(name: str, x: torch.Tensor, shape: tuple[int, ...], q: torch.Tensor) -> None:
    checks.tensor(name, x)
    if not x.is_floating_point():
        raise TypeError(f"{name} has dtype {x.dtype}; use a floating-point one")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {shape}")
    checks.beside_q(name, x, q)


def _rotation(
    rope: Any, rotary_dim: int | None, q: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None, float | None, int]:
    """cos, sin, the base and the number of rotated channels."""
    if rope is None:
        if rotary_dim is not None:
            raise ValueError(f"rotary_dim={rotary_dim!r} needs rope, a base such as 1e7")
        return None, None, None, 0
    tables = isinstance(rope, tuple | list)
    if tables and (len(rope) != 2 or not all(torch.is_tensor(x) and x.dim() == 2 for x in rope)):
        raise TypeError("rope's tables must be two tensors, (cos, sin), each [T, rotary_dim]")
    if rotary_dim is None:
        rotary_dim = rope[0].shape[1] if tables else q.shape[2]
    checks.count("rotary_dim", rotary_dim, 2)
    if rotary_dim % 2 or rotary_dim > q.shape[2]:
        raise ValueError(f"rotary_dim={rotary_dim} must be even and at most d, {q.shape[2]}")
    if not tables:
        return None, None, checks.number("rope", rope, 1, 1e30), rotary_dim
    for name, table in zip(("rope's cos", "rope's sin"), rope, strict=True):
        _check_table(name, table, (q.shape[0], rotary_dim), q)
    return rope[0], rope[1], None, rotary_dim


_ROWS = 64
"""(Query, head) pairs that share a list on a GPU, as measured in docs/results/benchmarks.md."""


@attention
def qsa_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    *,
    block_size: int,
    cu_seqlens: torch.Tensor | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention of each query over exactly the set of keys in its row of `indices`.

    q is [T, Hq, D], k is [Tk, Hkv, D] and v is [Tk, Hkv, Dv]. `indices` is int32 or int64 [T, n]
    and serves every head. A key that is listed twice counts once, and entries outside [0, Tk) are
    skipped. The output is [T, Hq, Dv], and lse is fp32 [T, Hq]. Both are differentiable.

    `block_size` and `cu_seqlens` describe the grid that the rows were chosen on. The result holds
    for every grid, because rows are read key by key: nothing is rounded to blocks or clipped to
    documents, and causality comes from the rows alone.
    """
    q, k, v = checks.autocast(q, k, v)
    tensors = (q, k, v, indices) if cu_seqlens is None else (q, k, v, indices, cu_seqlens)
    repeat = look_up(tensors, "qsa_attn", block_size, scale, deterministic, backend, return_lse)
    if repeat is None or (options := repeat.options) is None:
        checks.settings(backend, deterministic=deterministic, return_lse=return_lse)
        _check_rows(q, k, v, indices)
        _check_grid(block_size, cu_seqlens, q)
        scale, sign = checks.split_scale(scale, q.shape[2])
        if sign != 1:
            q, repeat = q * sign, None
        options = GatherOptions(backend, scale, deterministic=deterministic)
    size = _queries_per_group(q, k, backend)
    uniting = GatherOptions("auto" if backend == "ck" else backend, 1.0)  # CK only attends
    listed = qsa.Listed(UnionProblem(indices, k.shape[0], size, uniting), cu_seqlens)
    keys, groups, query_bits = (qsa.union if repeat is None else qsa.unobserved_union)(listed)
    index = KeyIndex(keys.unsqueeze(1), groups, query_bits.unsqueeze(1), group_size=size)
    out, lse = gather.attend_packed(q, k, v, index, options, repeat)
    return (out, lse.float()) if return_lse else out


def _check_rows(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, indices: torch.Tensor) -> None:
    checks.tensor("v", v)
    checks.operands(q, k, v, "thd")
    checks.positions("indices", indices, q)
    if indices.dim() != 2 or indices.shape[0] != q.shape[0]:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it must be [{q.shape[0]}, n], "
            "one row for each query"
        )


def _queries_per_group(q: torch.Tensor, k: torch.Tensor, backend: str) -> int:
    """Kernels wait for gathers, so masked cells are free. In PyTorch every cell costs."""
    for_kernels = backend in ("ck", "triton") or (
        backend == "auto" and q.is_cuda and q.itemsize == 2
    )
    if not for_kernels or q.shape[1] == 0:
        return 1
    return max(1, min(WORD, _ROWS * k.shape[1] // q.shape[1]))


def _check_grid(block_size: int, cu_seqlens: torch.Tensor | None, q: torch.Tensor) -> None:
    """Everything but the values in `cu_seqlens`, which only an op may read."""
    checks.count("block_size", block_size, 1)
    if cu_seqlens is None:
        return
    checks.tensor("cu_seqlens", cu_seqlens)
    checks.positions("cu_seqlens", cu_seqlens, cu_seqlens if cu_seqlens.is_cpu else q)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be [documents + 1]"
        )
