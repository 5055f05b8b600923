"""What back ends need around a device: the emulator's seam, a capture guard, constant tables."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch

from sparge_rocm._core.torch_internals import keep_gpu_busy

_HEAD_START_CYCLES = 5_000_000


class Chip(NamedTuple):
    """An AMD GPU, or one partition of it."""

    xcds: int  # chiplets, to which workgroups are dealt in turn
    compute_units: int  # of all of them


class SimulatedDevice(Protocol):
    """An AMD GPU whose memory is host memory. Back ends never import the emulator itself."""

    @property
    def arch(self) -> str: ...

    @property
    def chip(self) -> Chip: ...

    @property
    def lds_bytes(self) -> int: ...

    @property
    def entry_points(self) -> Mapping[str, int]:
        """Addresses of C functions with the names and signatures of the HIP runtime's."""

    def memory(
        self, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Within this block, kernels may read all these tensors and write the second group.

        An exception inside an entry point cannot cross the C boundary: the entry point returns an
        error code, and the exception is raised on leaving the block.
        """

    def launch(
        self,
        code_object: bytes,
        kernel: str,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[bytes],
    ) -> None:
        """Run a kernel without the entry points. `arguments` are its explicit ones, in order."""


simulated_device: ContextVar[SimulatedDevice | None] = ContextVar("simulated_device", default=None)


# Never evicted or replaced: a captured graph or another stream may still read an entry.
_tables: dict[Hashable, torch.Tensor] = {}


def simulator_of(memory: torch.device) -> SimulatedDevice | None:
    return simulated_device.get() if memory.type == "cpu" else None


def require_no_capture(device: torch.device, work: str) -> None:
    """Guard first-call work that a graph cannot record."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"This call needs to {work}, which cannot be done under graph capture. "
            "Before capturing, call sparge_rocm.warmup with the same arguments; for a backward "
            "pass or a function other than attn, make the same call once."
        )


def device_milliseconds(run: Callable[[], object], repeats: int) -> float:
    """The current GPU's time alone: it idles until the host has queued every repeat."""
    run()
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    keep_gpu_busy(_HEAD_START_CYCLES)
    start.record()
    for _ in range(repeats):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def constant_table(
    values: tuple[Any, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    key = (values, dtype, device)
    if (found := _tables.get(key)) is not None:
        return found
    require_no_capture(device, "copy a table to the device")
    # While torch.compile warms a graph up, what this thread allocates lands in that graph's pool.
    with ThreadPoolExecutor(1) as other:
        made = other.submit(torch.tensor, values, dtype=dtype, device=device).result()
    return _tables.setdefault(key, made)


def is_constant_table(x: torch.Tensor) -> bool:
    return any(x is table for table in tuple(_tables.values()))


def per_head(values: Sequence[float], device: torch.device) -> float | torch.Tensor:
    """A threshold as kernels take it: a number for all heads, or an fp32 [Hq] table."""
    return values[0] if len(values) == 1 else constant_table(tuple(values), torch.float32, device)


def token_spans(bounds: Sequence[int], device: torch.device) -> torch.Tensor | None:
    """`Options.dense_tokens` as an int32 table. Kernels resolve the bounds against each length."""
    return constant_table(tuple(bounds), torch.int32, device) if bounds else None


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The +-1 Walsh-Hadamard matrix. Rotating Q and K by it spreads outliers over all channels."""
    signs = (tuple((-1) ** (i & j).bit_count() for j in range(size)) for i in range(size))
    return constant_table(tuple(signs), dtype, device)
