"""Read an AMDGPU code object: its memory image, kernel descriptors and metadata."""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ._lds import workgroups_that_fit

WAVE_SIZE = 64

_MACHINES = {0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950"}  # EF_AMDGPU_MACH, in e_flags
_SIMDS_PER_CU = 4
_MAX_WAVES_PER_SIMD = 8
_VECTOR_REGISTERS_PER_SIMD = 512  # VGPRs and AGPRs share one file
_VECTOR_REGISTER_GRANULE = 8
_DESCRIPTOR = struct.Struct("<III4xq20xIIIHH4x")


class Descriptor(NamedTuple):
    """The 64 bytes from which the hardware sets up a kernel's waves."""

    lds_bytes: int
    scratch_bytes: int  # per lane
    kernarg_bytes: int
    entry_offset: int  # from the descriptor's own address
    rsrc3: int
    rsrc1: int
    rsrc2: int
    properties: int  # which user SGPRs are enabled
    kernarg_preload: int


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # "by_value", "global_buffer", "hidden_block_count_x", ...

    @property
    def hidden(self) -> bool:
        return self.kind.startswith("hidden_")


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    entry: int  # address of the first instruction in the image
    descriptor: Descriptor
    metadata: Mapping[str, Any]  # the kernel's entry in the msgpack note

    @property
    def arguments(self) -> list[Argument]:
        entries = self.metadata.get(".args", ())
        return [Argument(arg[".offset"], arg[".size"], arg[".value_kind"]) for arg in entries]

    @property
    def max_threads(self) -> int:
        return int(self.metadata[".max_flat_workgroup_size"])

    @property
    def vgprs(self) -> int:
        """Vector registers, AGPRs included."""
        return int(self.metadata[".vgpr_count"])

    @property
    def sgprs(self) -> int:
        return int(self.metadata[".sgpr_count"])

    @property
    def lds_bytes(self) -> int:
        return self.descriptor.lds_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.descriptor.scratch_bytes

    def occupancy(self, dynamic_lds_bytes: int = 0) -> float:
        """Resident waves per SIMD, as vector registers and LDS allow, at `max_threads`."""
        waves_per_group = -(-self.max_threads // WAVE_SIZE)
        groups = self.resident_workgroups(waves_per_group, dynamic_lds_bytes)
        return groups * waves_per_group / _SIMDS_PER_CU

    def resident_workgroups(self, waves_per_group: int, dynamic_lds_bytes: int = 0) -> int:
        """How many a compute unit holds at a time."""
        registers = ((self.descriptor.rsrc1 & 0x3F) + 1) * _VECTOR_REGISTER_GRANULE
        waves_per_simd = min(_MAX_WAVES_PER_SIMD, _VECTOR_REGISTERS_PER_SIMD // registers)
        groups = waves_per_simd * _SIMDS_PER_CU // waves_per_group
        if lds_bytes := self.lds_bytes + dynamic_lds_bytes:
            groups = min(groups, workgroups_that_fit(self.arch, lds_bytes))
        return groups


@dataclass(frozen=True)
class CodeObject:
    arch: str
    image: bytes  # the loadable segments, each at its address
    kernels: Mapping[str, Kernel]

    @classmethod
    def parse(cls, data: bytes) -> "CodeObject":
        try:
            elf = ELFFile(io.BytesIO(data))
            arch, image = _read_arch(elf), _load_segments(elf)
            symbols = _read_symbols(elf)
            kernels = [_read_kernel(arch, image, symbols, entry) for entry in _read_metadata(elf)]
        except (ELFError, KeyError, struct.error) as error:
            raise ValueError(f"Not an AMDGPU code object: {error}") from error
        return cls(arch, image, {kernel.name: kernel for kernel in kernels})

    def kernel(self, name: str | None = None) -> Kernel:
        """The kernel of that name, or the only one."""
        if name is None and len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        if name is None or name not in self.kernels:
            raise LookupError(f"No kernel {name!r} in this code object: it has {[*self.kernels]}")
        return self.kernels[name]


def _read_arch(elf: Any) -> str:
    machine = elf["e_flags"] & 0xFF
    if elf["e_machine"] != "EM_AMDGPU" or machine not in _MACHINES:
        raise ELFError(f"its target is none of {', '.join(_MACHINES.values())}")
    return _MACHINES[machine]


def _load_segments(elf: Any) -> bytes:
    segments = list(elf.iter_segments("PT_LOAD"))
    if not segments:
        raise ELFError("it has not been linked")
    image = bytearray(max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
    for segment in segments:
        image[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
    return bytes(image)


def _read_metadata(elf: Any) -> list[dict[str, Any]]:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU":
                return list(msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"])
    raise ELFError("it has no metadata note")


def _read_symbols(elf: Any) -> dict[str, int]:
    tables = elf.iter_sections("SHT_DYNSYM")
    return {symbol.name: symbol["st_value"] for table in tables for symbol in table.iter_symbols()}


def _read_kernel(
    arch: str, image: bytes, symbols: Mapping[str, int], metadata: dict[str, Any]
) -> Kernel:
    address = symbols[metadata[".symbol"]]
    descriptor = Descriptor(*_DESCRIPTOR.unpack_from(image, address))
    return Kernel(metadata[".name"], arch, address + descriptor.entry_offset, descriptor, metadata)
