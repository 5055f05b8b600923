"""The HIP runtime that is already in the process. None is ever loaded from here."""

import ctypes
import os
from pathlib import Path

_ENTRY_POINTS = (
    "hipModuleLoadData",
    "hipModuleGetFunction",
    "hipModuleLaunchKernel",
    "hipModuleUnload",
    "hipGetErrorString",
    "hipGetLastError",
)

# A look-up in torch's own library searches its dependencies, and so finds the runtime that made
# torch's streams even if another package has loaded a second one.
_LIBRARIES = ("libc10_hip.so", "libamdhip64")

_NUMBER_OF_XCCS = 10018  # hipDeviceAttributeNumberOfXccs, from HIP 7.0 on


def entry_points() -> dict[str, int]:
    runtime = _required_runtime()
    return {name: ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in _ENTRY_POINTS}


def xcds(device: int) -> int:
    """The XCDs of a device, which may be a partition of a GPU."""
    count = ctypes.c_int(0)
    ask = _required_runtime()["hipDeviceGetAttribute"]
    if status := ask(ctypes.byref(count), _NUMBER_OF_XCCS, device):
        _required_runtime()["hipGetLastError"]()  # or torch's next launch would raise it
        raise RuntimeError(f"HIP could not count the XCDs of device {device} (error {status})")
    return max(count.value, 1)


def missing_device() -> str | None:
    """Why the process has no AMD GPU, or None if it has one. This starts the runtime."""
    runtime = _loaded_runtime()
    if runtime is None:
        return "no HIP runtime is loaded, so this is not a ROCm build of torch"
    count = ctypes.c_int(0)
    status = runtime["hipGetDeviceCount"](ctypes.byref(count))
    if status == 0 and count.value > 0:
        return None
    describe = runtime["hipGetErrorString"]
    describe.restype = ctypes.c_char_p
    detail = f" ({describe(status).decode()})" if status else ""
    return (
        f"the HIP runtime finds no device{detail}; "
        "check access to /dev/kfd and /dev/dri, and HIP_VISIBLE_DEVICES"
    )


def _required_runtime() -> ctypes.CDLL:
    if (runtime := _loaded_runtime()) is None:
        raise RuntimeError(
            "No HIP runtime (libamdhip64) is loaded in this process; install a ROCm build of torch"
        )
    return runtime


def _loaded_runtime() -> ctypes.CDLL | None:
    mapped = _mapped_files()
    for name in _LIBRARIES:
        for path in mapped:
            if os.path.basename(path).startswith(name):
                return ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
    return None


def _mapped_files() -> list[str]:
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return []
    rows = (line.split(maxsplit=5) for line in os.fsdecode(maps.read_bytes()).splitlines())
    # A library that was replaced on disk still answers to the name under which it was loaded.
    return [row[5].removesuffix(" (deleted)") for row in rows if len(row) == 6]
