"""Where a Triton kernel runs: a GPU, the emulator or Triton's interpreter."""

import contextlib
import functools
import struct
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparge_rocm._call import Call
from sparge_rocm.backends import _constants
from sparge_rocm.backends._simulation import SimulatedDevice, simulated_device

_SCALAR_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}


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

    def memory(self, call: Call, writes: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        """The block within which a call's kernels are launched."""
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            return _without_compiling(call.q.device)
        return contextlib.nullcontext()

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        kernel[(programs,)](*arguments, **options)


class _Simulated(Device):
    def __init__(self, gpu: SimulatedDevice) -> None:
        super().__init__(GPUTarget("hip", gpu.arch, 64))
        self._gpu = gpu
        self._writes: list[torch.Tensor] = []

    def memory(self, call: Call, writes: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        self._writes = list(writes)
        return contextlib.nullcontext()

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        compiled, values = compile_for(self.target, kernel, *arguments, **options)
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

    def memory(self, call: Call, writes: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
        """Triton 3.6 reads a loop bound with int(array), which NumPy 2.4 refuses."""
        from unittest import mock

        from triton.runtime import interpreter

        def patch_tensor(tensor: type, scope: Any) -> None:
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        original = interpreter._patch_lang_tensor
        return mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor)


def device_for(call: Call) -> Device | None:
    if triton.knobs.runtime.interpret:
        return _Interpreter()
    if call.q.is_cuda:
        return _gpu(call.q.device)
    gpu = simulated_device.get()
    return _Simulated(gpu) if gpu and call.q.is_cpu else None


@functools.cache
def _gpu(device: torch.device) -> Device:
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return Device(target, torch.cuda.get_device_properties(device).multi_processor_count)


@contextlib.contextmanager
def _without_compiling(device: torch.device) -> Iterator[None]:
    def on_cache_miss(**_: object) -> None:
        _constants.require_no_capture(device, "compile a kernel")

    knobs = triton.knobs.runtime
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
