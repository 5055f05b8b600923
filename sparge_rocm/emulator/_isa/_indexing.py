"""Vector registers chosen at run time, between s_set_gpr_idx_on and s_set_gpr_idx_off."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._assembly import parse_operand
from .._findings import describe
from .._waves import Waves
from ._decoder import Decoder, Execute, Registers, Step, handles
from ._numbers import U32

_M0 = parse_operand("m0")
_INDEX, _MODES = 0xFF, 0xF000  # In M0
_FIRST_SOURCE = 0x1000


@handles("s_set_gpr_idx_on")
def _switch_on(decoder: Decoder) -> Execute:
    if decoder.modifiers.pop("gpr_idx", None) != "SRC0":
        raise NotImplementedError("only the first source may be indexed")
    index, old = (decoder.source(operand, U32) for operand in (decoder.operands[0], _M0))
    write, kept = decoder.destination(_M0), ~U32.type(_INDEX | _MODES)
    return lambda waves: write(waves, old(waves) & kept | index(waves) & _INDEX | _FIRST_SOURCE)


@handles("s_set_gpr_idx_off")
def _switch_off(decoder: Decoder) -> Execute:
    return lambda waves: None


def with_indexing(block: Sequence[Step], registers: Registers) -> tuple[Step, ...]:
    """Waits and hazards are checked as if the index were zero."""
    steps, is_on = [], False
    for step in block:
        if step.instruction.mnemonic.startswith("s_set_gpr_idx"):
            is_on = step.instruction.mnemonic.endswith("on")
        elif is_on:
            step = _indexed(step, registers)
        steps.append(step)
    return tuple(steps)


def _indexed(step: Step, registers: Registers) -> Step:
    operands, _ = step.instruction.arguments()
    is_plain = step.instruction.mnemonic in ("v_mov_b32", "v_add_u32") and operands[1].is_vector
    if not is_plain or step.operands.count(step.operands[1]) > 1:
        raise NotImplementedError(f"the emulator cannot index {describe(step.instruction)}")
    base = registers.span(operands[1]).start

    def execute(waves: Waves) -> None:
        own, chosen = waves.vgpr[base].copy(), base + (waves.sgpr[:, _M0.first] & _INDEX)
        waves.vgpr[base] = waves.vgpr[chosen, np.arange(len(waves))]
        step.execute(waves)
        waves.vgpr[base] = own

    return replace(step, execute=execute)
