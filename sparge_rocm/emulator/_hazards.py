"""Wait states: dependencies that the hardware does not check.

Between certain pairs of instructions, software must put enough other instructions or `s_nop`s. The
compiler sees to that, but not inside inline assembly. The counts are those of LLVM's
GCNHazardRecognizer, and are checked along the paths that waves really take.

AMD's assembly kernels take liberties that LLVM does not. They wait neither between a write of M0
and a buffer load to LDS, nor between a comparison and the use of its lane mask. They use what a
swap of lanes gives one wait state early, and they count on a barrier or a taken branch to last long
enough. Such hazards are marked, so that they can be left out.
"""

import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._assembly import EXEC, M0, SCALAR_REGISTERS, VCC, Category, Instruction
from ._findings import describe
from ._isa import Step, passes

History = tuple[Step, ...]

_LONGEST_WAIT = 20
_LONGEST_OTHER_WAIT = 5  # After anything but an MFMA
_SGPRS = (1 << SCALAR_REGISTERS) - 1
_VGPRS = ~_SGPRS
_EXEC, _VCC, _M0 = 3 << EXEC, 3 << VCC, 1 << M0
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rcp_iflag|rsq|sqrt|sin|cos)_f\d+")
_WIDE_STORE = re.compile(r"(buffer|global|flat|scratch)_(store_dwordx[34]|atomic_cmpswap_x2)")
_WRITES_PART = re.compile(r"dst_sel:[BW]|^v_(?!pk_|fma_mix|dot).* op_sel:\[[01,]*1\]")
_LANE_READS = ("v_readlane_b32", "v_readfirstlane_b32")
_WIDE_SHIFTS = ("v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64")
_SELECTS_LANE = ("v_readlane_b32", "v_writelane_b32")


class Hazard(NamedTuple):
    instruction: Instruction
    detail: str
    is_amd_practice: bool


class _Rule(NamedTuple):
    applies: int | bool
    wait_states: int
    cause: str
    is_amd_practice: bool = False


def hazards_within(steps: Sequence[Step], arch: str) -> list[Hazard]:
    hazards: list[Hazard] = []
    last_mfma = -_LONGEST_WAIT - 1
    for index, step in enumerate(steps):
        reach = _LONGEST_WAIT if index - last_mfma <= _LONGEST_WAIT else _LONGEST_OTHER_WAIT
        hazards += _hazards(steps[max(0, index - reach) : index], (), step, arch)
        if step.instruction.category is Category.MFMA:
            last_mfma = index
    return hazards


def hazards_across(history: History, steps: History, arch: str) -> list[Hazard]:
    """The hazards from what a wave has just executed to what it executes next."""
    return [
        hazard
        for index, step in enumerate(steps[:_LONGEST_WAIT])
        for hazard in _hazards(history, steps[:index], step, arch)
    ]


def unsafe_shifts(steps: Sequence[Step], last_vgpr: int | None) -> list[Hazard]:
    """No wait mends these: see codegen/_errata.py."""
    detail = "a 64-bit shift fails if its amount is in the last allocated VGPR"
    return [
        Hazard(step.instruction, detail, False)
        for step in steps
        if step.instruction.mnemonic in _WIDE_SHIFTS
        and step.instruction.arguments()[0][1].text == f"v{last_vgpr}"
    ]


def still_relevant(steps: History) -> History:
    return steps[-_LONGEST_WAIT:]


def _wait_states(step: Step) -> int:
    if step.instruction.mnemonic != "s_nop":
        return 1
    return int(step.instruction.text.split()[1], 0) % 16 + 1


def _hazards(
    history: Sequence[Step], between: Sequence[Step], later: Step, arch: str
) -> Iterator[Hazard]:
    if later.instruction.category in (Category.SCALAR, Category.BARRIER):
        return
    elapsed = sum(map(_wait_states, between))
    following, stalled = (between[0] if between else later).instruction, False
    replaced = functools.reduce(operator.or_, map(_mfma_result, between), 0)
    for earlier in reversed(history):
        if elapsed >= _LONGEST_WAIT:
            return
        is_near = elapsed < _LONGEST_OTHER_WAIT or earlier.instruction.category is Category.MFMA
        if is_near and (earlier.writes & (later.touches | _EXEC) or earlier.reads & later.writes):
            for applies, needed, cause, is_amd_practice in _rules(earlier, later, arch, replaced):
                if applies and elapsed < needed:
                    detail = (
                        f"{cause} needs {needed} wait states after "
                        f"{describe(earlier.instruction)}, and has {elapsed}"
                    )
                    yield Hazard(later.instruction, detail, is_amd_practice or stalled)
        jumped = earlier.instruction.end != following.address
        stalled |= jumped or earlier.instruction.category is Category.BARRIER
        following = earlier.instruction
        replaced |= _mfma_result(earlier)
        # LLVM also counts the s_branch that may follow a conditional branch, though it is skipped.
        elapsed += _wait_states(earlier) + jumped


def _mfma_result(step: Step) -> int:
    return step.writes if step.instruction.category is Category.MFMA else 0


def _rules(earlier: Step, later: Step, arch: str, replaced: int) -> Iterator[_Rule]:
    """`replaced` has the registers that the MFMAs between the two write."""
    category = earlier.instruction.category
    if category is Category.MFMA:
        yield from _after_mfma(earlier, later, arch, replaced)
    elif earlier.instruction.mnemonic.startswith("v_dot"):
        yield from _after_dot(earlier, later)
    elif category is Category.VECTOR:
        yield from _after_vector_writes_vgpr(earlier, later)
        yield from _after_vector_writes_sgpr(earlier, later)
    elif category is Category.SCALAR and later.instruction.category is Category.MEMORY:
        is_buffer = later.instruction.mnemonic.startswith("buffer")
        yield _Rule(earlier.writes & later.reads & _M0, 1, "a load to LDS at M0", is_buffer)
    elif _WIDE_STORE.fullmatch(earlier.instruction.mnemonic):
        yield from _after_wide_store(earlier, later)


def _is_vector(step: Step) -> bool:
    return step.instruction.category in (Category.VECTOR, Category.MFMA)


def _is_xdl(mfma: Step) -> bool:
    return not mfma.instruction.mnemonic.endswith("_f32")


def _after_mfma(earlier: Step, later: Step, arch: str, replaced: int) -> Iterator[_Rule]:
    length, is_xdl = passes(earlier.instruction), _is_xdl(earlier)
    result, drain = earlier.writes, is_xdl * (2 if arch == "gfx950" else 1)
    if later.instruction.category is not Category.MFMA:
        yield _Rule(result & later.touches, length + drain + 2, "using an MFMA's result")
        addend = earlier.operands[3] if is_xdl else 0
        yield _Rule(addend & later.writes, length - 1, "overwriting an MFMA's addend")
        return
    _, a, b, c, *scales = later.operands
    factors = a | b | (scales[0] | scales[1] if scales else 0)
    yield _Rule(result & factors, length + drain + 2, "multiplying an MFMA's result")
    is_chained = c == result and later.instruction.mnemonic == earlier.instruction.mnemonic
    if not is_chained and (is_xdl or not _is_xdl(later)):
        # MFMAs finish in order, so the addend comes from the last that wrote it.
        yield _Rule(
            result & c & ~replaced, length + drain, "adding to another kind of MFMA's result"
        )


def _after_dot(earlier: Step, later: Step) -> Iterator[_Rule]:
    if later.instruction.mnemonic == earlier.instruction.mnemonic:
        used = later.operands[1] | later.operands[2]  # It may go on accumulating at once.
    else:
        used = 0 if later.instruction.category is Category.MFMA else later.touches
    yield _Rule(earlier.writes & used, 3, "using a dot product")


def _after_vector_writes_vgpr(earlier: Step, later: Step) -> Iterator[_Rule]:
    if not earlier.writes & later.reads & _VGPRS or not _is_vector(later):
        return
    writer, reader = earlier.instruction, later.instruction
    swapped = writer.mnemonic.startswith("v_permlane")
    yield _Rule(reader.category is Category.MFMA, 2, "an MFMA's read of a VGPR", swapped)
    yield _Rule(reader.encoding == "dpp", 2, "a DPP read of a VGPR")
    yield _Rule(reader.mnemonic.startswith("v_permlane"), 2, "swapping lanes of a VGPR", swapped)
    yield _Rule(reader.mnemonic in _LANE_READS, 1, "reading a lane of a VGPR")
    yield _Rule(bool(_WRITES_PART.search(writer.text)), 1, "reading a partly written VGPR")
    if _TRANSCENDENTAL.fullmatch(writer.mnemonic):
        is_forwarded = _TRANSCENDENTAL.fullmatch(reader.mnemonic)
        yield _Rule(not is_forwarded, 1, "reading a transcendental's result")


def _after_vector_writes_sgpr(earlier: Step, later: Step) -> Iterator[_Rule]:
    written, reader = earlier.writes & _SGPRS, later.instruction
    if reader.category is Category.MEMORY:
        yield _Rule(written & later.reads, 5, "a memory instruction's read of an SGPR")
    if not _is_vector(later):
        return
    yield _Rule(written & later.lane_masks, 2, "a read of a lane mask", is_amd_practice=True)
    yield _Rule(written & later.reads & ~later.lane_masks, 2, "a vector read of an SGPR")
    if reader.mnemonic in _SELECTS_LANE:
        yield _Rule(written & later.operands[2], 4, "selecting a lane by an SGPR")
    if reader.mnemonic.startswith("v_div_fmas"):
        yield _Rule(written & _VCC, 4, "its read of VCC")
    if written & _EXEC:
        yield _Rule(reader.encoding == "dpp", 5, "DPP under a new EXEC")
        yield _Rule(reader.category is Category.MFMA, 4, "an MFMA under a new EXEC")
        uses_lanes = reader.mnemonic in (*_LANE_READS, *_SELECTS_LANE)
        uses_lanes |= reader.mnemonic.startswith("v_permlane")
        yield _Rule(uses_lanes, 4, "a lane access under a new EXEC")


def _after_wide_store(earlier: Step, later: Step) -> Iterator[_Rule]:
    space = earlier.instruction.mnemonic.split("_")[0]
    data = earlier.operands[{"buffer": 0, "flat": -1}.get(space, -2)]
    # With an SGPR offset, clang 20 does not wait at all. Later LLVM found one wait state needed.
    wait_states = 1 if space == "buffer" and earlier.operands[3] else 2
    overwrites = _is_vector(later) and data & later.writes
    yield _Rule(overwrites, wait_states, "overwriting a wide store's data")
