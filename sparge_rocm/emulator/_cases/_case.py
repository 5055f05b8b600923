"""What a case is, and the two ways to launch its kernel."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._device import Emulator

Array = NDArray[Any]


class Job(NamedTuple):
    """A launch of `kernel(pointer, pointer)` on contiguous CPU tensors, which it may change."""

    code: bytes
    kernel: str
    groups: int
    threads: int
    tensors: tuple[torch.Tensor, torch.Tensor | None]
    writable: tuple[bool, bool]

    def having(self, writable: bool) -> list[torch.Tensor]:
        pairs = zip(self.tensors, self.writable, strict=True)
        return [x for x, may_write in pairs if x is not None and may_write == writable]


Launcher = Callable[[Job], None]


class Case(NamedTuple):
    name: str
    observe: Callable[[str, Launcher], Array]  # on an architecture: what the ISA defines of a run
    expected: ArrayLike | None  # None where that takes the host's compiler
    exact: bool = True  # False for a sum, whose order of rounding the ISA leaves open

    def difference(self, found: Array, wanted: ArrayLike) -> str | None:
        """The first place where they differ. Any NaN equals any other."""
        wanted = np.broadcast_to(wanted, found.shape)
        same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        if not self.exact:
            same |= np.isclose(found, wanted, atol=1e-4, rtol=1e-5)
        if same.all():
            return None
        place = tuple(np.argwhere(~same)[0].tolist())
        one, other = (hex(x[place]) if x.dtype.kind == "u" else x[place] for x in (found, wanted))
        return f"{one} for {other} at {list(place)}; {(~same).sum()} of {same.size} values differ"


def pointer(tensor: torch.Tensor | None) -> bytes:
    return struct.pack("<Q", 0 if tensor is None else tensor.data_ptr())


def in_emulator(gpu: Emulator, job: Job) -> None:
    with gpu.memory(job.having(writable=False), job.having(writable=True)):
        arguments = list(map(pointer, job.tensors))
        gpu.launch(job.code, job.kernel, (job.groups, 1, 1), job.threads, 0, arguments)


class Runtime:
    """Launches through HIP's entry points, on copies in a device's memory, and waits for them."""

    def __init__(self, entry_points: Mapping[str, int], memory: torch.device) -> None:
        def bind(name: str, *types: Any) -> Callable[..., None]:
            return partial(self._call, name, ctypes.CFUNCTYPE(c_int, *types)(entry_points[name]))

        handle = POINTER(c_void_p)
        self._load = bind("hipModuleLoadData", handle, c_char_p)
        self._find = bind("hipModuleGetFunction", handle, c_void_p, c_char_p)
        self._launch = bind(
            "hipModuleLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, handle, handle
        )
        self._describe = ctypes.CFUNCTYPE(c_char_p, c_int)(entry_points["hipGetErrorString"])
        self._take_last_error = ctypes.CFUNCTYPE(c_int)(entry_points["hipGetLastError"])
        self._module = cache(self._loaded)  # which also keeps the code, since HIP may read it later
        self._memory = memory

    def __call__(self, job: Job) -> None:
        function = c_void_p()
        self._find(byref(function), self._module(job.code), job.kernel.encode())
        copies = [None if x is None else x.to(self._memory) for x in job.tensors]
        values = [ctypes.create_string_buffer(pointer(x)) for x in copies]
        parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
        # The null stream is torch's default one, so the copies wait for it.
        self._launch(function, job.groups, 1, 1, job.threads, 1, 1, 0, None, parameters, None)
        for original, copy in zip(job.tensors, copies, strict=True):
            if original is not None and copy is not None:
                original.copy_(copy)

    def _loaded(self, code: bytes) -> c_void_p:
        module = c_void_p()
        self._load(byref(module), code)
        return module

    def _call(self, name: str, function: Callable[..., int], *arguments: object) -> None:
        if status := function(*arguments):
            self._take_last_error()  # or torch's next launch would raise it
            raise RuntimeError(f"{name}: {self._describe(status).decode()} (error {status})")
