"""An fp8 cache and the scales that go with it."""

import torch

from sparge_rocm._core import checks

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

Scale = float | torch.Tensor
"""What the stored numbers are multiplied by."""


def head_scales(name: str, scale: Scale | None, cache: torch.Tensor) -> torch.Tensor | None:
    """For an fp8 cache of [..., Hkv, D], fp32 [Hkv], whose stride may be 0. None means 1."""
    if cache.dtype not in FP8:
        if scale is not None:
            raise ValueError(
                f"{name} is for an fp8 cache, but {name[0]} has dtype {cache.dtype}; leave it out"
            )
        return None
    heads = cache.shape[-2]
    if not isinstance(scale, torch.Tensor):
        value = 1.0 if scale is None else checks.number(name, scale, 1e-30, 1e30)
        return torch.full((1,), value, dtype=torch.float32, device=cache.device).expand(heads)
    checks.tensor(name, scale)
    if not scale.is_floating_point():
        raise TypeError(f"{name} has dtype {scale.dtype}; use float32")
    checks.beside_q(name, scale, cache)
    if scale.numel() != 1 and tuple(scale.shape) != (heads,):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; give one number, or one for each of the "
            f"{heads} KV heads"
        )
    return scale.detach().reshape(-1).float().expand(heads)
