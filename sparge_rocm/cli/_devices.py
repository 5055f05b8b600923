"""Ask the HIP runtime for its devices, through hip-python.

That happens in a child process, which runs this file. hip-python may open another copy of the
runtime than torch's, and two in one process reject each other's streams. A driver that hangs or
crashes then takes only the child with it.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

_LIBRARY = "libamdhip64.so"
_TIMEOUT_SECONDS = 60


class Device(NamedTuple):
    name: str
    arch: str
    compute_units: int
    memory_bytes: int


class Survey(NamedTuple):
    runtime: str | None  # its version and path
    devices: list[Device]
    problem: str | None  # why there are no devices


def survey() -> Survey:
    if importlib.util.find_spec("hip") is None:
        return Survey(None, [], "looking for them needs `pip install hip-python`")
    try:
        child = subprocess.run(
            [sys.executable, __file__],
            env={**os.environ, **_prefer_runtime_of_torch()},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Survey(None, [], f"the HIP runtime did not answer in {_TIMEOUT_SECONDS} s")
    # With AMD_LOG_LEVEL set, the runtime prints lines of its own.
    answers = [line for line in child.stdout.splitlines() if line.startswith('{"survey"')]
    if not answers:
        reason = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
        return Survey(None, [], f"asking the HIP runtime failed ({reason})")
    runtime, devices, problem = json.loads(answers[0])["survey"]
    return Survey(runtime, [Device(*device) for device in devices], problem)


def native_arch() -> str:
    found = survey()
    if not found.devices:
        raise ValueError(f"native finds no AMD GPU: {found.problem}")
    return found.devices[0].arch


def _prefer_runtime_of_torch() -> dict[str, str]:
    """The kernels will run on the runtime that a ROCm wheel of torch bundles, if it has one."""
    torch = importlib.util.find_spec("torch")
    root = Path(torch.origin).parent if torch and torch.origin else None
    return {"ROCM_PATH": str(root)} if root and (root / "lib" / _LIBRARY).exists() else {}


def _ask_runtime() -> Survey:
    from hip import hip

    def call(function: str, *arguments: int) -> Any:
        status, value = getattr(hip, function)(*arguments)
        if status != hip.hipError_t.hipSuccess:
            raise RuntimeError(f"the HIP runtime says: {hip.hipGetErrorString(status)[1]}")
        return value

    try:
        version = call("hipRuntimeGetVersion")
    except RuntimeError as error:
        if "dlopen" not in str(error):
            raise
        return Survey(None, [], f"{_LIBRARY} cannot be loaded; install ROCm or set ROCM_PATH")
    mappings = Path("/proc/self/maps").read_text().splitlines()
    path = next(line.split(maxsplit=5)[-1] for line in mappings if _LIBRARY in line)
    runtime = f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}, {path}"
    try:
        count = call("hipGetDeviceCount")
        devices = [_describe(call("hipGetDeviceProperties", index)) for index in range(count)]
    except RuntimeError as error:
        return Survey(runtime, [], str(error))
    return Survey(runtime, devices, None if devices else "the HIP runtime lists none")


def _describe(properties: Any) -> Device:
    def text(value: Any) -> str:
        return (value.decode() if isinstance(value, bytes) else str(value)).partition("\0")[0]

    arch = text(properties.gcnArchName).partition(":")[0]  # as in gfx942:sramecc+:xnack-
    return Device(
        text(properties.name), arch, properties.multiProcessorCount, properties.totalGlobalMem
    )


if __name__ == "__main__":
    print("\n" + json.dumps({"survey": _ask_runtime()}), flush=True)
