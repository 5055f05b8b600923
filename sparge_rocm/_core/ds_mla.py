"""`fp8_ds_mla` rows: 512 fp8 latent channels, an fp32 scale for each 128, and 64 bf16 positions."""

import torch

from sparge_rocm._core.problem import GatherProblem

LATENT, POSITIONAL = 512, 64
_PARTS = (LATENT, 16, 2 * POSITIONAL)  # in bytes
ROW_BYTES = sum(_PARTS)


def has_rows(q: torch.Tensor, k: torch.Tensor) -> bool:
    return k.itemsize == 1 and k.shape[-1:] == (ROW_BYTES,) and q.shape[-1:] != (ROW_BYTES,)


def with_rows_split(problem: GatherProblem) -> GatherProblem:
    """If k and v are such rows, with views of their parts, which are what kernels take."""
    q, q_pe = problem.q, problem.q_pe
    if not has_rows(q, problem.k):
        return problem
    if q_pe is None:
        q, q_pe = q.split([LATENT, POSITIONAL], 3)
    k, k_scale, k_pe = _split(problem.k)
    v, v_scale, _ = (k, k_scale, None) if problem.v is problem.k else _split(problem.v)
    return problem._replace(q=q, k=k, v=v, q_pe=q_pe, k_pe=k_pe, k_scale=k_scale, v_scale=v_scale)


def _split(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    latent, scales, positional = rows.split(list(_PARTS), 3)
    return latent, scales.view(torch.float32), positional.view(torch.bfloat16)
