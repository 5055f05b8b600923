"""Ask the HIP runtime for its devices, without torch, which may be what is broken.

That happens in a child process. It may open another copy of the runtime than torch's, and two in
one process reject each other's streams. A driver that hangs or crashes then takes only the child.
"""

import ctypes
import ctypes.util
import importlib.util
import os
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sparge_rocm._core.isolation import ChildError, run_isolated

_LIBRARY = "libamdhip64.so"
_PACKAGES = ("torch", "_rocm_sdk_core")  # that bundle one, on which torch then runs
_TIMEOUT_SECONDS = 60

# The function's suffix names the layout of hipDeviceProp_t, which is the same from HIP 6.0 on.
_GET_PROPERTIES = "hipGetDevicePropertiesR0600"
# name, totalGlobalMem, clockRate, multiProcessorCount and gcnArchName
_PROPERTIES = struct.Struct("<256s32xQ52xi36xi768x256s56x")


class Device(NamedTuple):
    name: str
    arch: str
    compute_units: int
    memory_bytes: int
    peak_kilohertz: int


class Survey(NamedTuple):
    runtime: str | None  # its version and path
    devices: list[Device]
    problem: str | None  # why there are no devices


def survey() -> Survey:
    library = next(_libraries(), None)
    if library is None:
        return Survey(None, [], f"no {_LIBRARY} found; install a ROCm torch, or set ROCM_PATH")
    try:
        return run_isolated(partial(_ask_runtime, library), _TIMEOUT_SECONDS)
    except ChildError as error:
        return Survey(None, [], f"asking the HIP runtime failed: {error}")


def native_arch() -> str:
    found = survey()
    if not found.devices:
        raise ValueError(f"native finds no AMD GPU: {found.problem}")
    return found.devices[0].arch


def rocm_root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def _libraries() -> Iterator[str]:
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    bundles = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    for root in (*bundles, rocm_root()):
        yield from map(str, sorted(root.glob(f"lib/{_LIBRARY}*")))
    yield from filter(None, [ctypes.util.find_library("amdhip64")])


def _ask_runtime(library: str) -> Survey:
    hip = ctypes.CDLL(library)

    def call(function: str, *arguments: object) -> None:
        if status := hip[function](*arguments):
            hip.hipGetErrorString.restype = ctypes.c_char_p
            raise RuntimeError(f"the HIP runtime says: {hip.hipGetErrorString(status).decode()}")

    def integer(function: str) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value))
        return value.value

    def device(index: int) -> Device:
        call(_GET_PROPERTIES, properties := ctypes.create_string_buffer(_PROPERTIES.size), index)
        name, memory, clock, units, target = _PROPERTIES.unpack(properties.raw)
        name, target = (x.partition(b"\0")[0].decode(errors="replace") for x in (name, target))
        return Device(name, target.partition(":")[0], units, memory, clock)  # gfx942:sramecc+

    version = integer("hipRuntimeGetVersion")
    runtime = f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}, {library}"
    try:
        devices = [device(index) for index in range(integer("hipGetDeviceCount"))]
    except RuntimeError as error:
        return Survey(runtime, [], str(error))
    return Survey(runtime, devices, None if devices else "the HIP runtime lists none")
