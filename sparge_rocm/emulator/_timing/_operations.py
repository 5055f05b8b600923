"""What each instruction asks of a compute unit, as far as its text tells."""

import re
from enum import IntEnum
from typing import NamedTuple

from .._assembly import Instruction
from .._findings import describe
from .._isa import is_wide, passes
from .._isa._arithmetic import OPERATIONS
from . import _parameters as p


class Kind(IntEnum):
    """As in trace.hpp, which also says what `first` and `second` mean for each."""

    MFMA = 0
    VECTOR = 1
    TRANSCENDENTAL = 2
    PACKED = 3
    SCALAR = 4
    SCALAR_LOAD = 5
    BRANCH = 6
    NOP = 7
    WAIT = 8
    BARRIER = 9
    PRIORITY = 10
    LDS = 11
    MEMORY = 12


class Operation(NamedTuple):
    kind: Kind
    first: int = 0
    second: int = 0

    @property
    def is_atomic(self) -> bool:
        """On global memory."""
        return self.kind == Kind.MEMORY and bool(self.second)


_NO_LIMIT = 64
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rcp_iflag|rsq|sqrt|sin|cos)_f(16|32|64)")
# Only packed fp32 and dot products were measured. The 16-bit forms are assumed to be no better.
_PACKED = re.compile(r"v_(pk|dot\dc?)_\w+")
_VECTOR = re.compile(
    r"v_(cmpx?_\w+|\w+_co_u32|mad_[ui]64_[ui]32|fma_mix\w+|cvt_\w+|bitop3_\w+|div_scale_f32"
    r"|(cndmask|readlane|readfirstlane|writelane)_b32|nop)"
)
_SCALAR = re.compile(r"s_(\w+_[biu](8|16|32|64)|endpgm|set_gpr_idx_on|set_gpr_idx_off)")
_LANE_EXCHANGE = re.compile(r"ds_(b?permute|swizzle)_b32")
_LDS = re.compile(r"ds_([a-z_]+?)(2|2st64)?(_rtn)?_b?[buif](\d+)(_d16|_d16_hi|_tr_b\d+)?")
_MEMORY = re.compile(r"(buffer|global|flat|scratch)_(load|store|atomic)_\w+")


def classify(instruction: Instruction, chip: p.Architecture) -> Operation:
    """Raises NotImplementedError for an instruction whose cost is not known."""
    name = instruction.mnemonic
    unit = {"v": _vector, "s": _scalar, "ds": _lds}.get(name.partition("_")[0], _memory)
    if operation := unit(instruction, chip):
        return operation
    raise NotImplementedError(f"the timing model has no cost for {describe(instruction)}")


def _vector(instruction: Instruction, chip: p.Architecture) -> Operation | None:
    name = instruction.mnemonic
    if name.startswith("v_mfma"):
        longer_issue = p.WIDE_MFMA_ISSUE if is_wide(instruction) else 0
        return Operation(Kind.MFMA, p.PASS_CYCLES * passes(instruction), longer_issue)
    if name.startswith("v_permlane"):
        return Operation(Kind.VECTOR, p.LANE_SWAP_CYCLES)
    if _TRANSCENDENTAL.fullmatch(name):
        return Operation(Kind.TRANSCENDENTAL, chip.transcendental_cycles)
    if _PACKED.fullmatch(name):
        return Operation(Kind.PACKED, p.VECTOR_CYCLES)
    if name.removeprefix("v_") in OPERATIONS or _VECTOR.fullmatch(name):
        return Operation(Kind.VECTOR, p.VECTOR_CYCLES)
    return None


def _scalar(instruction: Instruction, chip: p.Architecture) -> Operation | None:
    name = instruction.mnemonic
    operands, modifiers = instruction.arguments()
    if name == "s_waitcnt":
        limits = (int(modifiers.get(counter, _NO_LIMIT)) for counter in ("vmcnt", "lgkmcnt"))
        return Operation(Kind.WAIT, *limits)
    if name == "s_nop":
        return Operation(Kind.NOP, p.TURN * (int(operands[0].value) + 1))
    if name == "s_setprio":
        return Operation(Kind.PRIORITY, int(operands[0].value))
    if name == "s_barrier":
        return Operation(Kind.BARRIER)
    if "branch" in name or name == "s_setpc_b64":
        return Operation(Kind.BRANCH)
    if "_load_" in name:
        return Operation(Kind.SCALAR_LOAD)
    return Operation(Kind.SCALAR) if _SCALAR.fullmatch(name) else None


def _lds(instruction: Instruction, chip: p.Architecture) -> Operation | None:
    address, dword = chip.lds_address_cycles, chip.lds_dword_cycles
    if _LANE_EXCHANGE.fullmatch(instruction.mnemonic):
        return Operation(Kind.LDS, address + dword, dword)
    if not (match := _LDS.fullmatch(instruction.mnemonic)):
        return None
    action, pair, returns, bits, _ = match.groups()
    data = dword * max(int(bits) // 32, 1) * (2 if pair else 1)
    if action == "read":
        return Operation(Kind.LDS, address, data)
    return Operation(Kind.LDS, address + data, data if returns else 0)


def _memory(instruction: Instruction, chip: p.Architecture) -> Operation | None:
    if not (match := _MEMORY.fullmatch(instruction.mnemonic)):
        return None
    return Operation(Kind.MEMORY, match[1] == "flat", match[2] == "atomic")
