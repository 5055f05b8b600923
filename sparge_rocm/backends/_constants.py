"""Small tables that kernels read, copied to a device once."""

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Never evicted or replaced: a captured graph or another stream may still read an entry.
_tables: dict[Hashable, torch.Tensor] = {}


def require_no_capture(device: torch.device, work: str) -> None:
    """Guard first-call work that a graph cannot record."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"This call needs to {work}, which cannot be done under graph capture. "
            "Before capturing, call sparge_rocm.warmup with the same arguments; for a backward "
            "pass or a function other than attn, make the same call once."
        )


def table(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    key = (values, dtype, device)
    if (found := _tables.get(key)) is not None:
        return found
    require_no_capture(device, "copy a table to the device")
    # While torch.compile warms a graph up, what this thread allocates lands in that graph's pool.
    with ThreadPoolExecutor(1) as other:
        made = other.submit(torch.tensor, values, dtype=dtype, device=device).result()
    return _tables.setdefault(key, made)


def per_head(values: Sequence[float], device: torch.device) -> float | torch.Tensor:
    """A threshold as kernels take it: a number for all heads, or an fp32 [Hq] table."""
    return values[0] if len(values) == 1 else table(tuple(values), torch.float32, device)


def token_spans(bounds: Sequence[int], device: torch.device) -> torch.Tensor | None:
    """`Options.dense_tokens` as an int32 table. Kernels resolve the bounds against each length."""
    return table(tuple(bounds), torch.int32, device) if bounds else None


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The +-1 Walsh-Hadamard matrix. Rotating Q and K by it spreads outliers over all channels."""
    signs = (tuple((-1) ** (i & j).bit_count() for j in range(size)) for i in range(size))
    return table(tuple(signs), dtype, device)
