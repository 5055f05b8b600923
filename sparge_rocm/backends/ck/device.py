"""An AMD GPU, real or simulated, and the kernels loaded on it."""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeGuard, cast

import torch

from sparge_rocm import _C
from sparge_rocm._core.device import (
    Chip,
    SimulatedDevice,
    require_no_capture,
    simulated_device,
    simulator_of,
)
from sparge_rocm._core.torch_internals import current_stream
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.ck import hip
from sparge_rocm.codegen import _build
from sparge_rocm.codegen._spec import KernelSpec

_MI300_XCD_UNITS = 38

Tensors = Iterable[torch.Tensor | None]
_is_given = cast(Callable[[object], TypeGuard[torch.Tensor]], partial(operator.is_not, None))


class Device:
    def __init__(
        self, memory: torch.device, arch: str, chip: Chip, entry_points: Mapping[str, int]
    ) -> None:
        self.memory = memory
        self.arch = arch
        self.chip = chip
        self._index = memory.index if memory.type == "cuda" else None
        # For each trial that the self-check has run: what was wrong, or None.
        self.verdicts: dict[Hashable, str | None] = {}
        self.lock = threading.RLock()
        self._runtime = _C.Runtime(entry_points)
        self._kernels: dict[KernelSpec, _C.Kernel] = {}

    @property
    def stream(self) -> int:
        return current_stream(self._index) if self._index is not None else 0

    def kernels(self, specs: Sequence[KernelSpec]) -> list[_C.Kernel]:
        """Builds and loads those that are new. This must be the current device."""
        try:
            return [self._kernels[spec] for spec in specs]
        except KeyError:
            pass
        require_no_capture(self.memory, "build and load its kernels")
        with self.lock:
            new = [spec for spec in dict.fromkeys(specs) if spec not in self._kernels]
            for spec, code_object in zip(new, _build.build_all(new, self.arch), strict=True):
                self._kernels[spec] = _C.Kernel(self._runtime, code_object, spec.name)
        return self.kernels(specs)

    def launch(
        self,
        queue: Callable[..., None],
        arguments: Sequence[object],
        tensors: Callable[[], tuple[Tensors, Tensors]],
    ) -> None:
        """Call `queue(*arguments)`, a function of the extension that launches kernels.

        `tensors` gives those that they read, and those that they also write. Only a simulator
        asks. It finds an overrun only of what is listed, so list each buffer of a workspace.
        """
        if self._index is not None or (simulator := simulated_device.get()) is None:
            queue(*arguments)
            return
        reads, writes = tensors()
        with simulator.memory(filter(_is_given, reads), filter(_is_given, writes)):
            queue(*arguments)


_lock = threading.Lock()
_real: dict[torch.device, Device] = {}
_simulated: weakref.WeakKeyDictionary[SimulatedDevice, Device] = weakref.WeakKeyDictionary()


def device_of(memory: torch.device) -> Device | None:
    """The AMD GPU that runs kernels on tensors in this memory, if there is one."""
    if (simulator := simulator_of(memory)) is not None:
        with _lock:
            if simulator not in _simulated:
                _simulated[simulator] = Device(
                    memory, simulator.arch, simulator.chip, simulator.entry_points
                )
            return _simulated[simulator]
    if memory.type != "cuda" or not torch.version.hip:
        return None
    with _lock:
        if memory not in _real:
            properties = torch.cuda.get_device_properties(memory)
            arch = properties.gcnArchName.partition(":")[0]  # gfx942:sramecc+:xnack-
            units = properties.multi_processor_count
            chip = Chip(_count_xcds(memory, units), units)
            _real[memory] = Device(memory, arch, chip, hip.entry_points())
        return _real[memory]


def _count_xcds(memory: torch.device, compute_units: int) -> int:
    """Only speed depends on it."""
    if not str(torch.version.hip).startswith("6."):
        return hip.xcds(memory.index)
    # HIP 6 has no such attribute, and torch would raise the error that asking leaves behind.
    return cdiv(compute_units, _MI300_XCD_UNITS)
