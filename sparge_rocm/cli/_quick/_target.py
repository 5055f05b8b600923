"""The GPU, real or emulated, that is being examined."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sparge_rocm import emulator
from sparge_rocm.backends.ck import hip
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.cli._quick._steps import Result, State, apart
from sparge_rocm.codegen import _compiler

_GPU_SECONDS, _EMULATOR_SECONDS = 240, 1800  # after which a step is taken to hang


class Target(NamedTuple):
    name: str
    arch: str
    memory: torch.device
    is_amd: bool = True

    @property
    def is_emulated(self) -> bool:
        return self.memory.type == "cpu"

    @property
    def patience(self) -> float:
        return _EMULATOR_SECONDS if self.is_emulated else _GPU_SECONDS

    @property
    def lacks_ck(self) -> str | None:
        """Why nothing applies that needs CK's kernels or the emulator's instruction set."""
        if self.arch in _compiler.ARCHITECTURES:
            return None
        return f"it is for {' and '.join(_compiler.ARCHITECTURES)}, and this GPU is {self.arch}"

    def isolated(self, function: Callable[[torch.device], Result]) -> Result:
        """Call it with this GPU's memory, in a process of its own."""
        return apart(partial(self._run, function), self.patience)

    def _run(self, function: Callable[[torch.device], Result]) -> Result:
        if not self.is_emulated:
            return function(self.memory)
        with emulator.emulate(self.arch) as gpu:
            result = function(self.memory)
        if gpu.findings:
            return Result(State.FAILED, "the emulator found faults", list(map(str, gpu.findings)))
        return result


def emulated(arch: str) -> Target:
    emulator.emulate(arch)  # refuses an unknown one
    return Target(f"the {arch} emulator", arch, torch.device("cpu"))


def find_gpu() -> Result:
    """Its value is the first GPU that torch sees. The caller's process never opens it."""
    return apart(_ask_torch, _GPU_SECONDS)


def _ask_torch() -> Result:
    build = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        reason = hip.missing_device() or "torch cannot use the one that HIP lists"
        return Result(State.FAILED, f"torch finds none: {reason}. --emulate needs no GPU")
    memory = torch.device("cuda", 0)
    properties = torch.cuda.get_device_properties(memory)
    size = f"{properties.multi_processor_count} units"
    if amd := device_of(memory):
        size += f" in {amd.chip.xcds} XCDs"
    arch = amd.arch if amd else f"sm{properties.major}{properties.minor}"
    summary = f"{properties.name}, {arch}, {size}; torch {torch.__version__} for {build}"
    return Result(State.PASSED, summary, value=Target(properties.name, arch, memory, bool(amd)))
