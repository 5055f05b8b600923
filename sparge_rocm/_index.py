"""Attention over the keys that each query lists."""

import torch

from sparge_rocm._packed import check_packed, check_positions
from sparge_rocm._stream_ops import attend_streams
from sparge_rocm._streams import Streams
from sparge_rocm._typing import Result, attention


@attention
def index_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    deterministic: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention in which each query sees exactly the keys that it lists. It is differentiable.

    Args:
        q: [T, Hq, D], where Hq is a multiple of Hkv.
        k: [Tk, Hkv, D]. Keys that nobody lists are never read.
        v: [Tk, Hkv, Dv]. If it is `k[..., :Dv]`, each key is loaded once.
        indices: int32 or int64 [T, Hkv, n], or [T, 1, n] for all heads, in any order. Entries
            outside range(Tk) are skipped. A key that is listed twice counts twice.
        scale: The factor on the scores; by default D ** -0.5.
        deterministic: Make the gradients of k and v the same in every run, at some cost in time.
            `torch.use_deterministic_algorithms(True)` does so too.
        backend: "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [T, Hq].

    Returns:
        A contiguous [T, Hq, Dv] tensor. A row that sees no key is 0, with lse = -inf.
    """
    q, k, v = check_packed(
        q, k, v, deterministic=deterministic, backend=backend, return_lse=return_lse
    )
    check_positions("indices", indices, q)
    shape, tokens, heads = indices.shape, q.shape[0], k.shape[1]
    if len(shape) != 3 or shape[0] != tokens or (shape[1] != 1 and shape[1] != heads):
        raise ValueError(
            f"indices has shape {tuple(shape)}; it must be [T, Hkv, n] or [T, 1, n], "
            f"with q's T = {tokens} and k's Hkv = {heads}"
        )
    out, lse = attend_streams(
        q, k, v, Streams(indices), scale=scale, deterministic=deterministic, backend=backend
    )
    return (out, lse.float()) if return_lse else out
