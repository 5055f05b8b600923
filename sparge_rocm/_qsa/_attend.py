"""`qsa_attn`: neighbouring queries walk the union of their keys, each under its own mask."""

import torch

from sparge_rocm import _packed
from sparge_rocm._ops import library, on_device, readable
from sparge_rocm._qsa._documents import check_boundaries, check_grid
from sparge_rocm._stream_ops import attend_streams, kernels
from sparge_rocm._streams import Streams
from sparge_rocm._tiles import WORD
from sparge_rocm._typing import Result, attention

_ROWS = 64
"""(Query, head) pairs that share a stream on a GPU. docs/qsa.md has the measurement behind it."""

library.define(
    "qsa_unite(Tensor indices, Tensor? cu_seqlens, SymInt seq_k, SymInt queries, str backend)"
    " -> (Tensor, Tensor, Tensor)"
)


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
    q, k, v = _packed.check_packed(
        q, k, v, backend=backend, deterministic=deterministic, return_lse=return_lse
    )
    _packed.check_positions("indices", indices, q)
    if indices.dim() != 2 or indices.shape[0] != q.shape[0]:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it must be [{q.shape[0]}, n], "
            "one row for each query"
        )
    check_grid(block_size, cu_seqlens, q)
    queries = _queries_per_group(q, k, backend)
    keys, spans, seen_by = torch.ops.sparge_rocm.qsa_unite.default(
        indices, cu_seqlens, k.shape[0], queries, backend
    )
    streams = Streams(keys[:, None], spans, seen_by[:, None], queries=queries)
    out, lse = attend_streams(
        q, k, v, streams, scale=scale, deterministic=deterministic, backend=backend
    )
    return (out, lse.float()) if return_lse else out


def _queries_per_group(q: torch.Tensor, k: torch.Tensor, backend: str) -> int:
    """Kernels wait for gathers, so masked cells are free. In PyTorch every cell costs."""
    for_kernels = backend == "triton" or (backend == "auto" and q.is_cuda and q.itemsize == 2)
    if not for_kernels or q.shape[1] == 0:
        return 1
    return max(1, min(WORD, _ROWS * k.shape[1] // q.shape[1]))


def _unions(
    indices: torch.Tensor, cu_seqlens: torch.Tensor | None, seq_k: int, queries: int, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    groups = (indices.shape[0] + queries - 1) // queries
    width = torch.sym_min(queries * indices.shape[1], seq_k)
    keys, spans, seen_by = (
        indices.new_empty(groups, columns, dtype=torch.int32) for columns in (width, 5, width)
    )
    return keys, spans, seen_by


def _unite(
    indices: torch.Tensor, cu_seqlens: torch.Tensor | None, seq_k: int, queries: int, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The `starts`, `spans` and `cuts` of streams that hold each group's keys once, in order."""
    if cu_seqlens is not None and cu_seqlens.is_cpu:  # no value of it can change the result
        check_boundaries(cu_seqlens, seq_k)
    keys, spans, seen_by = _unions(indices, cu_seqlens, seq_k, queries, backend)
    if keys.numel() == 0:
        return keys, spans.zero_(), seen_by
    with on_device(indices.device):
        module = kernels(backend, "_unite", indices, indices)
        module.unite(readable(indices), seq_k, queries, keys, seen_by, spans)
    return keys, spans, seen_by


library.impl("qsa_unite", _unite, "CompositeExplicitAutograd")
torch.library.register_fake("sparge_rocm::qsa_unite", _unions, lib=library)
