"""C functions that stand in for the HIP runtime's module API.

Their addresses, and the handles that they give out, last for the whole process, as a real runtime's
do. Launches go to the emulator that is current in the caller's context.

As from HIP 7 on, an error is sticky: it stays the thread's last one, whatever succeeds after it,
until hipGetLastError fetches it. torch asks after each of its own launches.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import MappingProxyType
from typing import Any, TypeVar

from .._core.device import simulated_device
from ..codegen._code_object import Kernel
from ._dispatch import Geometry, pack_arguments
from ._findings import EmulationError
from ._program import Function, Module, load_module

Run = Callable[[Function, Geometry, bytes], None]
_Handled = TypeVar("_Handled", Module, Function)

_SUCCESS, _INVALID_IMAGE, _INVALID_HANDLE, _NOT_FOUND, _LAUNCH_FAILURE = 0, 200, 400, 500, 719
_ERROR_STRINGS = {
    _SUCCESS: ctypes.create_string_buffer(b"no error"),
    _INVALID_IMAGE: ctypes.create_string_buffer(b"device kernel image is invalid"),
    _INVALID_HANDLE: ctypes.create_string_buffer(b"invalid resource handle"),
    _NOT_FOUND: ctypes.create_string_buffer(b"named symbol not found"),
    _LAUNCH_FAILURE: ctypes.create_string_buffer(b"unspecified launch failure"),
}
_UNKNOWN_ERROR = ctypes.create_string_buffer(b"unknown error")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*

_run: ContextVar[Run | None] = ContextVar("run", default=None)
_failures: ContextVar[list[BaseException] | None] = ContextVar("failures", default=None)
_handles: dict[int, Module | Function] = {}


class _LastError(threading.local):
    code = _SUCCESS

    def fetch(self) -> int:
        code, self.code = self.code, _SUCCESS
        return code


_last_error = _LastError()


@contextmanager
def launching_on(run: Run) -> Iterator[None]:
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)


@contextmanager
def raising_failures() -> Iterator[None]:
    """On leaving, raise what made an entry point return an error within this block."""
    failures: list[BaseException] = []
    token = _failures.set(failures)
    try:
        yield
    finally:
        _failures.reset(token)
        if failures:
            raise failures[0]


def _handle_for(target: Module | Function) -> int:
    _handles[id(target)] = target
    return id(target)


def _resolve(handle: int, kind: type[_Handled]) -> _Handled:
    target = _handles.get(handle)
    if not isinstance(target, kind):
        raise EmulationError(f"{handle} is not the handle of a {kind.__name__.lower()}")
    return target


def _load_data(module: Any, image: int) -> None:
    """HIP is not told the image's size. The linker ends it with the section headers."""
    if not image or ctypes.string_at(image, 4) != b"\x7fELF":
        raise ValueError("hipModuleLoadData was given something other than an ELF code object")
    offset, entry_size, entries = struct.unpack("<40xQ10xHH2x", ctypes.string_at(image, 64))
    loaded = load_module(ctypes.string_at(image, offset + entry_size * entries))
    if device := simulated_device.get():
        loaded.require(device.arch)
    module[0] = _handle_for(loaded)


def _get_function(function: Any, module: int, name: bytes) -> None:
    function[0] = _handle_for(_resolve(module, Module).function(name.decode()))


def _unload(module: int) -> None:
    """The module stays loaded, for whoever loads the same bytes next."""
    _resolve(module, Module)


def _launch(handle: int, *arguments: Any) -> None:
    *sizes, shared_bytes, _stream, parameters, extra = arguments
    function, run = _resolve(handle, Function), _run.get()
    if run is None:
        raise EmulationError("a kernel was launched outside `with emulate(...)`")
    if parameters and extra:
        raise EmulationError("hipModuleLaunchKernel takes kernelParams or extra, not both")
    geometry = Geometry(tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes)
    packed = _read_extra(extra) if extra else _read_parameters(function.kernel, parameters)
    run(function, geometry, packed)


def _read_parameters(kernel: Kernel, parameters: Any) -> bytes:
    sizes = [each.size for each in kernel.arguments if parameters and not each.hidden]
    values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
    return pack_arguments(kernel, values)


def _read_extra(extra: Any) -> bytes:
    if extra[0] != _BUFFER_POINTER or extra[2] != _BUFFER_SIZE or extra[4] != _END:
        raise EmulationError("extra must be {BUFFER_POINTER, buffer, BUFFER_SIZE, &size, END}")
    return ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value)


def _error_string(code: int) -> int:
    return ctypes.addressof(_ERROR_STRINGS.get(code, _UNKNOWN_ERROR))


def _entry_point(function: Callable[..., None], error: int, *argument_types: Any) -> Any:
    def guarded(*arguments: Any) -> int:
        try:
            function(*arguments)
        except BaseException as failure:  # ctypes would print even an interrupt, and carry on.
            if (failures := _failures.get()) is not None:
                failures.append(failure)
            _last_error.code = error
            return error
        return _SUCCESS

    return ctypes.CFUNCTYPE(c_int, *argument_types)(guarded)


_POINTERS = POINTER(c_void_p)
_CALLBACKS = {
    "hipModuleLoadData": _entry_point(_load_data, _INVALID_IMAGE, _POINTERS, c_void_p),
    "hipModuleGetFunction": _entry_point(_get_function, _NOT_FOUND, _POINTERS, c_void_p, c_char_p),
    "hipModuleUnload": _entry_point(_unload, _INVALID_HANDLE, c_void_p),
    "hipModuleLaunchKernel": _entry_point(
        _launch, _LAUNCH_FAILURE, c_void_p, *[c_uint] * 7, c_void_p, _POINTERS, _POINTERS
    ),
    "hipGetErrorString": ctypes.CFUNCTYPE(c_void_p, c_int)(_error_string),
    "hipGetLastError": ctypes.CFUNCTYPE(c_int)(_last_error.fetch),
    "hipPeekAtLastError": ctypes.CFUNCTYPE(c_int)(lambda: _last_error.code),
}
ENTRY_POINTS = MappingProxyType(
    {name: ctypes.cast(callback, c_void_p).value or 0 for name, callback in _CALLBACKS.items()}
)
