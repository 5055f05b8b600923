"""Every private part of Triton that the portable back end calls.

Each falls back on public calls, bar `compile_for`: Triton has no public way to compile for a GPU
that is not there. Without it, the emulator leaves Triton's calls to another back end.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from sparge_rocm._core.isolation import run_isolated
from sparge_rocm.backends.triton.late import STREAM, Late

_COMPILE_SECONDS = 600

_knob_lock = threading.RLock()  # Triton has one set of knobs for all threads


class LateDescriptor(NamedTuple):
    """A tensor descriptor, whose address, shape and strides may be `Late`."""

    address: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


class _Descriptor(NamedTuple):
    """As much of a tensor descriptor as a launch reads."""

    base: _Address
    shape: Sequence[int]
    strides: Sequence[int]
    padding: str = "zero"


def is_watched() -> bool:
    """Whether a hook, such as that of Triton's profiler, wants to hear of every launch."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def launch_step(compiled: Any, programs: int, arguments: Sequence[Any], layers: int = 1) -> Late:
    """A launch of a compiled kernel on `STREAM`, with addresses for its tensors."""
    runner = compiled[programs, layers, 1]  # this loads it, or raises OutOfResources
    try:
        return _direct_step(compiled, (programs, layers, 1), arguments)
    except (AttributeError, ImportError, KeyError, TypeError):
        described = [
            Late(_Descriptor, Late(_Address, x.address), *x[1:])
            if isinstance(x, LateDescriptor)
            else x
            for x in arguments
        ]
        return Late(functools.partial(_run_on, runner), STREAM, *described)


def _run_on(runner: Callable[..., None], stream: int, *arguments: Any) -> None:
    runner(*arguments, stream=stream)


def _direct_step(compiled: Any, grid: Sequence[int], arguments: Sequence[Any]) -> Late:
    """The call into C that Triton's launcher would make, found by letting a copy of it make one."""
    metadata, launcher, seen = compiled.metadata, copy.copy(compiled.run), []
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise TypeError("the launcher allocates for each launch")
    launch, launcher.launch = launcher.launch, lambda *values: seen.append(values)
    if any(isinstance(x, LateDescriptor) for x in arguments):
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
        arguments = list(_encode_descriptors(arguments, iter(metadata.tensordesc_meta)))
    target = (STREAM, compiled.function, compiled.packed_metadata)
    launcher(*grid, *target, None, None, None, *arguments)
    return Late(launch, *seen[0])


def _encode_descriptors(arguments: Sequence[Any], formats: Iterator[Any]) -> Iterator[Any]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode = triton.runtime.driver.active.utils.fill_tma_descriptor
    for x in arguments:
        if isinstance(x, LateDescriptor):
            tile = next(formats)
            element = tile["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[tile["elem_type"]]
            yield Late(encode, x.address, tile["swizzle"], *element, tile["block_size"], *x[1:], 0)
            yield from (*x.shape, *x.strides)
        else:
            yield x


@contextlib.contextmanager
def avoiding_amd_miscompiles() -> Iterator[None]:
    """Kernels compiled in this block use no buffer descriptors, if Triton's LLVM may lose one.

    That of Triton 3.8 and 3.9 can spill one descriptor over another (llvm/llvm-project#225054),
    and a loop then reads the wrong tensor without any fault.
    """
    if triton.__version__.startswith(("3.6.", "3.7.")):
        yield
        return
    with _knob_lock, triton.knobs.amd.scope():
        triton.knobs.amd.use_buffer_ops = False
        yield


def can_compile_offline() -> bool:
    return hasattr(triton.JITFunction, "_pack_args")


def compile_for(target: GPUTarget, kernel: Any, *arguments: Any, **options: Any) -> Any:
    """What a launch on `target` would compile. Its `src.signature` has the arguments' types."""
    backend = triton.compiler.make_backend(target)
    bind = triton.runtime.jit.create_function_from_signature(
        kernel.signature, kernel.params, backend
    )
    parsed, signature, constants, attributes = kernel._pack_args(
        backend, options, *bind(*arguments, **options)
    )
    source, described = triton.compiler.ASTSource, (signature, constants, attributes)
    if kernel.is_gluon():
        source = triton.experimental.gluon._runtime.GluonASTSource
    # Triton converts fp8 for every AMD chip as it did for a process's first. Here that is gfx942.
    if target.backend == "hip" and target.arch != "gfx942" and "*fp8" in repr(signature):
        name = kernel.__module__, kernel.__name__
        apart = functools.partial(_compile_to_files, name, described, target, parsed.__dict__)
        files, key = run_isolated(apart, _COMPILE_SECONDS)
        return triton.compiler.CompiledKernel(source(kernel, *described), files, key)
    return triton.compile(source(kernel, *described), target=target, options=parsed.__dict__)


def _compile_to_files(
    name: tuple[str, str], described: Sequence[Any], target: GPUTarget, options: dict[str, Any]
) -> tuple[dict[str, str], str]:
    kernel = getattr(importlib.import_module(name[0]), name[1])
    source = triton.compiler.ASTSource(kernel, *described)
    compiled = triton.compile(source, target=target, options=options)
    return compiled.metadata_group, compiled.hash


def interpreting() -> AbstractContextManager[Any]:
    """Mends the interpreter.

    Triton 3.6's reads a loop bound with int(array), which NumPy 2.4 refuses. Triton 3.9's leaves
    the result of `constant - tensor` wrapped as a constant.
    """
    from unittest import mock

    from triton.runtime import interpreter

    def patch_tensor(tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def to_tensor(x: Any, *arguments: Any, **options: Any) -> Any:
        unwrapped = x.value if isinstance(x, triton.language.constexpr) else x
        return original(unwrapped, *arguments, **options)

    if triton.__version__.startswith("3.6."):
        original = interpreter._patch_lang_tensor
        return mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor)
    semantic = getattr(interpreter, "interpreter_semantic", None)
    if (original := getattr(semantic, "to_tensor", None)) is None:
        return contextlib.nullcontext()
    return mock.patch.object(semantic, "to_tensor", to_tensor)
