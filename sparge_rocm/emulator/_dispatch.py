"""What the runtime and the hardware set up before a kernel's first instruction."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..codegen._code_object import Kernel
from ..codegen._lds import LDS_BYTES
from ._assembly import EXEC, MODE, SCALAR_REGISTERS, SCC
from ._counters import Counters
from ._findings import EmulationError, Report
from ._global_races import GlobalRaces
from ._memory import POISON, Array, GlobalMemory, Region, poisoned
from ._program import Program
from ._races import wave_set
from ._spaces import LANE, LANES, Listener, Spaces
from ._waves import Waves, pack_lanes

Shape = tuple[int, int, int]

_CACHE_LINE = 64  # The compiler may widen a load of the last arguments.
_PRELOAD_HEADER_BYTES = 256  # Skipped by firmware that preloads the arguments itself.
_KEEPS_DENORMALS = 3 << 16  # In rsrc1
_USES_WORKGROUP_INFO = 1 << 10  # In rsrc2
_USES_DYNAMIC_STACK = 1 << 11  # In the kernel code properties


@dataclass(frozen=True)
class Geometry:
    grid: Shape
    block: Shape
    shared_bytes: int

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def waves_per_group(self) -> int:
        return -(-self.threads // LANES)


def explicit_bytes(kernel: Kernel) -> int:
    return max((each.offset + each.size for each in kernel.arguments if not each.hidden), default=0)


def pack_arguments(kernel: Kernel, arguments: Sequence[bytes]) -> bytes:
    """Lay out the explicit arguments as the kernel's metadata says."""
    expected = [argument for argument in kernel.arguments if not argument.hidden]
    sizes, given = [argument.size for argument in expected], [len(value) for value in arguments]
    if sizes != given:
        raise ValueError(f"{kernel.name} takes arguments of {sizes} bytes, got {given}")
    packed = bytearray(explicit_bytes(kernel))
    for argument, value in zip(expected, arguments, strict=True):
        packed[argument.offset : argument.offset + argument.size] = value
    return bytes(packed)


class Dispatch:
    """One launch, from which the waves of any of its workgroups can be started."""

    def __init__(
        self, program: Program, geometry: Geometry, arguments: bytes, tensors: Sequence[Region]
    ) -> None:
        self._program = program
        self._geometry = geometry
        self._descriptor = program.kernel.descriptor
        self._lds_bytes = self._descriptor.lds_bytes + geometry.shared_bytes
        self._check(arguments)
        self._kernarg = self._kernarg_segment(arguments)
        self._packet = self._dispatch_packet()
        own = [Region.of_array(self._kernarg), Region.of_array(self._packet), program.image]
        self.regions = [*tensors, *own]
        self._memory = GlobalMemory(self.regions)
        self.races = GlobalRaces(self._memory, geometry.waves_per_group)

    def start(self, workgroups: Sequence[int], report: Report, listener: Listener | None) -> Waves:
        """Workgroups are numbered with x fastest."""
        per_group = self._geometry.waves_per_group
        self.races.start_batch(workgroups)
        spaces = Spaces(
            self._memory,
            self.races,
            report,
            listener,
            groups=len(workgroups),
            waves_per_group=per_group,
            lds_bytes=self._lds_bytes,
            scratch_bytes=self._descriptor.scratch_bytes,
        )
        slots = np.arange(len(workgroups) * per_group)
        threads = slots[:, None] % per_group * LANES + LANE
        sgpr = self._scalar_registers(np.repeat(workgroups, per_group))
        sgpr[:, EXEC : EXEC + 2] = pack_lanes(threads < self._geometry.threads).view(np.uint32)
        vgpr = poisoned(self._program.registers.count, len(slots), LANES)
        x, y, z = _coordinates(threads, self._geometry.block)
        vgpr[0] = x | y << 10 | z << 20
        entry = self._program.kernel.entry + (_PRELOAD_HEADER_BYTES if self._preloaded() else 0)
        counters = Counters(wave_set(slots.tolist()))
        return Waves(spaces, self._program.image.start, entry, slots, sgpr, vgpr, counters)

    @contextmanager
    def float_mode(self) -> Iterator[None]:
        """Have the host's processor treat fp32 denormals as the kernel asks, and stay silent."""
        was_flushing = not np.ones(1, np.uint32).view(np.float32).astype(np.float64).item()
        torch.set_flush_denormal(not self._descriptor.rsrc1 & _KEEPS_DENORMALS)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            torch.set_flush_denormal(was_flushing)

    def _check(self, arguments: bytes) -> None:
        kernel, geometry = self._program.kernel, self._geometry
        problem = ""
        if min(*geometry.grid, *geometry.block) < 1:
            problem = f"an empty grid {geometry.grid} or workgroup {geometry.block}"
        elif max(g * b for g, b in zip(geometry.grid, geometry.block, strict=True)) >= 1 << 32:
            problem = f"the grid {geometry.grid}, which has 2^32 threads or more in one dimension"
        elif geometry.threads > kernel.max_threads:
            problem = f"{geometry.threads} threads; it was compiled for {kernel.max_threads}"
        elif self._lds_bytes > LDS_BYTES[kernel.arch]:
            problem = (
                f"{self._lds_bytes} bytes of LDS; a workgroup can have {LDS_BYTES[kernel.arch]}"
            )
        elif len(arguments) < explicit_bytes(kernel):
            problem = f"{len(arguments)} bytes of arguments; it takes {explicit_bytes(kernel)}"
        if problem:
            raise EmulationError(f"cannot launch {kernel.name} with {problem}")
        if self._descriptor.rsrc2 & _USES_WORKGROUP_INFO:
            raise NotImplementedError(f"{kernel.name} asks for the workgroup-info SGPR")
        if self._descriptor.properties & _USES_DYNAMIC_STACK:
            raise NotImplementedError(f"{kernel.name} needs a stack of unknown size")

    def _kernarg_segment(self, arguments: bytes) -> Array:
        kernel, geometry = self._program.kernel, self._geometry
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": geometry.shared_bytes}
        for axis, count, size in zip("xyz", geometry.grid, geometry.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        size = max(kernel.metadata[".kernarg_segment_size"], len(arguments), 1)
        segment = bytearray(arguments.ljust(size + -size % _CACHE_LINE, b"\0"))
        for offset, size, kind in kernel.arguments:
            if kind.startswith("hidden_"):
                segment[offset : offset + size] = hidden.get(kind, 0).to_bytes(size, "little")
        return np.frombuffer(segment, np.uint32)

    def _dispatch_packet(self) -> Array:
        grid, block = self._geometry.grid, self._geometry.block
        threads = (count * size for count, size in zip(grid, block, strict=True))
        segments = (self._descriptor.scratch_bytes, self._lds_bytes)
        fields = (3, *block, *threads, *segments, self._kernarg.ctypes.data)
        return np.frombuffer(struct.pack("<2x4H2x5I8xQ16x", *fields), np.uint8)

    def _preloaded(self) -> list[int]:
        first, count = divmod(self._descriptor.kernarg_preload, 128)
        return [int(word) for word in self._kernarg[first : first + count]]

    def _user_registers(self) -> list[int]:
        """Each bit of the kernel code properties, from the lowest, asks for one of these."""
        unmodelled = [POISON] * 2
        choices = (
            unmodelled * 2,  # Scratch's buffer descriptor
            _halves(self._packet.ctypes.data),
            unmodelled,  # The queue's address
            _halves(self._kernarg.ctypes.data),
            unmodelled,  # The dispatch's number
            unmodelled,  # Scratch's flat address
            [self._descriptor.scratch_bytes],
        )
        wanted = (
            each for bit, each in enumerate(choices) if self._descriptor.properties >> bit & 1
        )
        return [word for words in wanted for word in words] + self._preloaded()

    def _scalar_registers(self, workgroups: Array) -> Array:
        user = self._user_registers()
        sgpr = poisoned(len(workgroups), SCALAR_REGISTERS)
        sgpr[:, : len(user)] = user
        sgpr[:, [SCC, MODE]] = 0
        position = self._descriptor.rsrc2 >> 1 & 31
        for axis, index in enumerate(_coordinates(workgroups, self._geometry.grid)):
            if self._descriptor.rsrc2 >> 7 + axis & 1:
                sgpr[:, position] = index
                position += 1
        return sgpr


def _halves(address: int) -> list[int]:
    return [address & 0xFFFFFFFF, address >> 32]


def _coordinates(index: Array, shape: Shape) -> tuple[Array, Array, Array]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])
