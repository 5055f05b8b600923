"""Where a Triton kernel runs: a GPU, the emulator or Triton's interpreter."""

import contextlib
import functools
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparge_rocm._core.device import SimulatedDevice, require_no_capture, simulator_of
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import internals
from sparge_rocm.backends.triton.late import STREAM, Late

MAX_POSITION = 2**30 - 2**13  # kernels add two positions, or one and a window's offset, in 32 bits

MAX_HIP_THREADS = 2**32 - 1
"""In each dimension of a launch."""

SPILLS_SOONER = not triton.__version__.startswith("3.6.")
"""Triton 3.7 cannot keep 128 x 64 in 256 registers. In the timing model 128 x 32 is as fast."""

_MAX_LAYERS = 2**16 - 1
_SCALAR_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}

_hook_lock = threading.RLock()  # Triton has one hook for all threads


class Device:
    """A real GPU."""

    compiles = True
    launches_directly = True  # through `kernel[grid]`

    def __init__(self, target: GPUTarget, processors: int = 1) -> None:
        self.target, self.processors = target, processors
        self.is_amd = target.backend == "hip"
        self.is_gfx942 = target.arch == "gfx942"
        self.is_gfx950 = target.arch == "gfx950"
        self.is_radeon = self.is_amd and target.warp_size == 32  # with a quarter of the registers
        self.is_rdna4 = str(target.arch).startswith("gfx12")
        self.is_instinct = self.is_gfx942 or self.is_gfx950
        self.is_hopper = target.backend == "cuda" and target.arch == 90
        self.name = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
        nvidia = target.arch if target.backend == "cuda" else 0
        has_bf16 = self.is_amd or nvidia >= 80
        self.dtypes = (torch.float16, torch.bfloat16) if has_bf16 else (torch.float16,)
        self.fp8: torch.dtype | None = None
        if self.is_gfx942:
            self.fp8 = torch.float8_e4m3fnuz
        elif self.is_gfx950 or self.is_rdna4 or nvidia >= 89:
            self.fp8 = torch.float8_e4m3fn

    def depth(self, channels: int) -> int:
        """How many channels a product takes at a step, or 0 if a wave can hold rows so wide.

        Before RDNA 4, a wave holds every operand twice.
        """
        return 32 if self.is_radeon and channels > (256 if self.is_rdna4 else 128) else 0

    def hoists(self, listed: bool) -> bool:
        """Whether a loop over tiles may keep the addresses that it reuses in registers.

        After Triton 3.6 they spill on a Radeon, and on gfx950 in the loop that has no list.
        """
        return not (SPILLS_SOONER and (self.is_radeon or (self.is_gfx950 and not listed)))

    def planning(self, where: torch.device) -> AbstractContextManager[Any]:
        """The block within which kernels are compiled, or launched directly."""
        with contextlib.ExitStack() as stack:
            if self.is_amd:
                stack.enter_context(internals.avoiding_amd_miscompiles())
            if where.type == "cuda" and torch.cuda.is_current_stream_capturing():
                stack.enter_context(_without_compiling(where))
            return stack.pop_all()

    def compile(self, kernel: Any, *arguments: Any, **options: Any) -> Any:
        return kernel.warmup(*arguments, grid=(1,), **options)

    def grid(self, programs: int, num_warps: int, folds: bool) -> tuple[int, int]:
        """Exactly so many programs. Only a kernel that `folds` can have a second dimension."""
        most = MAX_HIP_THREADS // (num_warps * self.target.warp_size)
        if programs <= most or not self.is_amd:
            return programs, 1
        for layers in range(cdiv(programs, most), _MAX_LAYERS + 1) if folds else ():
            if programs % layers == 0:
                return programs // layers, layers
        raise NotImplementedError(
            f"the call needs {programs} workgroups, and HIP launches up to {most}; "
            "pass fewer queries at a time"
        )

    def launch_step(self, compiled: Any, grid: tuple[int, int], arguments: Sequence[Any]) -> Late:
        """`arguments` are all of the kernel's, with addresses for its tensors."""
        return internals.launch_step(compiled, grid[0], arguments, grid[1])


class _Simulated(Device):
    """The emulator, which takes the place of the stream in a run."""

    launches_directly = False

    def __init__(self, gpu: SimulatedDevice) -> None:
        super().__init__(GPUTarget("hip", gpu.arch, 64))
        self._lds_bytes = gpu.lds_bytes

    def compile(self, kernel: Any, *arguments: Any, **options: Any) -> Any:
        compiled = internals.compile_for(self.target, kernel, *arguments, **options)
        if compiled.metadata.shared > self._lds_bytes:  # as a driver does
            raise triton.OutOfResources(compiled.metadata.shared, self._lds_bytes, "shared memory")
        return compiled

    def launch_step(self, compiled: Any, grid: tuple[int, int], arguments: Sequence[Any]) -> Late:
        scratch_pointers = [bytes(8)] * 2  # Triton appends two, which these kernels never use
        return Late(
            Late(getattr, STREAM, "launch"),
            compiled.asm["hsaco"],
            compiled.name,
            (*grid, 1),
            compiled.metadata.num_warps * self.target.warp_size,
            compiled.metadata.shared,
            (*_packed(compiled.src.signature.values(), arguments), *scratch_pointers),
        )


class _Interpreter(Device):
    compiles = False

    def planning(self, where: torch.device) -> AbstractContextManager[Any]:
        return internals.interpreting()


def device_for(q: torch.Tensor) -> Device:
    """For a tensor that `unsupported_device` accepts."""
    device = find_device(q)
    assert device is not None
    return device


def unsupported_device(q: torch.Tensor) -> str | None:
    """Why no Triton kernel can take a tensor of this device and dtype."""
    device = find_device(q)
    if device is None:
        return f"q is on {q.device}; use a GPU, sparge_rocm.emulator or TRITON_INTERPRET=1"
    if isinstance(device, _Simulated) and not internals.can_compile_offline():
        return f"Triton {triton.__version__} cannot compile for the emulator; use Triton 3.6"
    if q.dtype not in device.dtypes:
        usable = " or ".join(map(str, device.dtypes))
        return f"q has dtype {q.dtype}; on {device.name} it takes {usable}"
    return None


def unsupported_scale(scale: float) -> str | None:
    if not 1e-20 <= scale <= 1e20:
        return f"scale has magnitude {scale:g}; it takes 0, or 1e-20 to 1e20"
    return None


def find_device(q: torch.Tensor) -> Device | None:
    if triton.knobs.runtime.interpret:
        return _Interpreter(GPUTarget("cpu", "Triton's interpreter", 32))
    if q.is_cuda:
        return _gpu(q.device)
    gpu = simulator_of(q.device)
    return None if gpu is None else _Simulated(gpu)


@functools.cache
def _gpu(device: torch.device) -> Device:
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return Device(target, torch.cuda.get_device_properties(device).multi_processor_count)


@contextlib.contextmanager
def _without_compiling(device: torch.device) -> Iterator[None]:
    def on_cache_miss(**details: object) -> object:
        require_no_capture(device, "compile a kernel")
        return previous(**details) if previous else None  # for a thread that is not capturing

    knobs = triton.knobs.runtime
    with _hook_lock:
        previous, knobs.jit_cache_hook = knobs.jit_cache_hook, on_cache_miss
        try:
            yield
        finally:
            knobs.jit_cache_hook = previous


def _packed(kinds: Iterable[Any], values: Iterable[Any]) -> Iterator[Late]:
    """The bytes of each run-time argument."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _packed(kind, value)
        elif kind != "constexpr":
            yield Late(struct.pack, "<Q" if kind.startswith("*") else _SCALAR_FORMATS[kind], value)
