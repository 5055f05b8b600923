"""Where a Triton kernel runs: a GPU, the emulator or Triton's interpreter."""

import contextlib
import functools
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparge_rocm.backends import _constants
from sparge_rocm.backends._simulation import SimulatedDevice, simulated_device

MAX_POSITION = 2**30 - 2**13  # kernels add two positions, or one and a band limit, in 32 bits

_SCALAR_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}
_LDS_BYTES = 64 * 1024  # of gfx942, the one architecture that is emulated

_hook_lock = threading.RLock()  # Triton has one hook for all threads


class Device:
    """A real GPU."""

    def __init__(self, target: GPUTarget, processors: int = 1) -> None:
        self.target, self.processors = target, processors
        self.is_amd = target.backend == "hip"
        self.is_hopper = target.backend == "cuda" and target.arch == 90
        self.name = f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)
        nvidia = target.arch if target.backend == "cuda" else 0
        has_bf16 = self.is_amd or nvidia >= 80
        self.dtypes = (torch.float16, torch.bfloat16) if has_bf16 else (torch.float16,)
        self.fp8: torch.dtype | None = None
        if target.arch == "gfx942":
            self.fp8 = torch.float8_e4m3fnuz
        elif target.arch == "gfx950" or nvidia >= 89:
            self.fp8 = torch.float8_e4m3fn

    def memory(self, writes: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        """The block within which kernels that write these tensors, at least one, are launched."""
        where = next(iter(writes)).device
        if where.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _without_compiling(where)
        return contextlib.nullcontext()

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        kernel[(programs,)](*arguments, **options)


class _Simulated(Device):
    def __init__(self, gpu: SimulatedDevice) -> None:
        super().__init__(GPUTarget("hip", gpu.arch, 64))
        self._gpu = gpu
        self._writes: list[torch.Tensor] = []

    def memory(self, writes: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        self._writes = list(writes)
        return contextlib.nullcontext()

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        compiled, values = compile_for(self.target, kernel, *arguments, **options)
        if compiled.metadata.shared > _LDS_BYTES:  # as a driver does
            raise triton.OutOfResources(compiled.metadata.shared, _LDS_BYTES, "shared memory")
        packed = [
            struct.pack("<Q", value.data_ptr())
            if kind.startswith("*")
            else struct.pack(_SCALAR_FORMATS[kind], value)
            for kind, value in values
        ]
        scratch_pointers = [bytes(8)] * 2  # Triton appends two, which these kernels never use
        with self._gpu.memory((x for _, x in values if torch.is_tensor(x)), self._writes):
            self._gpu.launch(
                compiled.asm["hsaco"],
                compiled.name,
                (programs, 1, 1),
                compiled.metadata.num_warps * self.target.warp_size,
                compiled.metadata.shared,
                packed + scratch_pointers,
            )


class _Interpreter(Device):
    def __init__(self) -> None:
        super().__init__(GPUTarget("cpu", "Triton's interpreter", 32))

    def memory(self, writes: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
        """Triton 3.6 reads a loop bound with int(array), which NumPy 2.4 refuses."""
        from unittest import mock

        from triton.runtime import interpreter

        def patch_tensor(tensor: type, scope: Any) -> None:
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        original = interpreter._patch_lang_tensor
        return mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor)


def device_for(q: torch.Tensor) -> Device:
    """For a tensor that `device_refusal` accepts."""
    device = _find(q)
    assert device is not None
    return device


def device_refusal(q: torch.Tensor) -> str | None:
    """Why no Triton kernel can take a tensor of this device and dtype."""
    device = _find(q)
    if device is None:
        return f"q is on {q.device}; use a GPU, sparge_rocm.emulator or TRITON_INTERPRET=1"
    if q.dtype not in device.dtypes:
        usable = " or ".join(map(str, device.dtypes))
        return f"q has dtype {q.dtype}; on {device.name} it takes {usable}"
    return None


def scale_refusal(scale: float) -> str | None:
    if not 1e-20 <= scale <= 1e20:
        return f"scale has magnitude {scale:g}; it takes 0, or 1e-20 to 1e20"
    return None


def _find(q: torch.Tensor) -> Device | None:
    if triton.knobs.runtime.interpret:
        return _Interpreter()
    if q.is_cuda:
        return _gpu(q.device)
    gpu = simulated_device.get()
    return _Simulated(gpu) if gpu and q.is_cpu else None


@functools.cache
def _gpu(device: torch.device) -> Device:
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return Device(target, torch.cuda.get_device_properties(device).multi_processor_count)


@contextlib.contextmanager
def _without_compiling(device: torch.device) -> Iterator[None]:
    def on_cache_miss(**details: object) -> object:
        _constants.require_no_capture(device, "compile a kernel")
        return previous(**details) if previous else None  # for a thread that is not capturing

    knobs = triton.knobs.runtime
    with _hook_lock:
        previous, knobs.jit_cache_hook = knobs.jit_cache_hook, on_cache_miss
        try:
            yield
        finally:
            knobs.jit_cache_hook = previous


def compile_for(
    target: GPUTarget, kernel: Any, *arguments: Any, **options: Any
) -> tuple[Any, list[tuple[str, Any]]]:
    """What a launch on `target` would compile, and the (type, value) pairs that it would pass.

    Triton has no public way to specialise a kernel without the GPU, so this calls its binder.
    """
    backend = triton.compiler.make_backend(target)
    bind = triton.runtime.jit.create_function_from_signature(
        kernel.signature, kernel.params, backend
    )
    bound, specialisation, extra = bind(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(
        backend, options, bound, specialisation, extra
    )
    source = triton.compiler.ASTSource
    if kernel.is_gluon():
        source = triton.experimental.gluon._runtime.GluonASTSource
    compiled = triton.compile(
        source(kernel, signature, constants, attributes), target=target, options=parsed.__dict__
    )
    return compiled, list(_run_time_values(tuple(signature.values()), tuple(bound.values())))


def _run_time_values(kinds: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _run_time_values(kind, value)
        elif kind != "constexpr":
            yield kind, value
