"""Branches and waits."""

import numpy as np

from .._assembly import parse_operand
from .._counters import CounterName
from .._findings import EmulationError, describe
from .._memory import Array
from .._waves import Waves
from ._decoder import Decoder, Execute, any_of, handles
from ._numbers import I64, U32, U64

# Condition: the register tested, and whether the branch is taken when it is non-zero.
_CONDITIONS = {
    "scc0": ("src_scc", False),
    "scc1": ("src_scc", True),
    "vccz": ("vcc", False),
    "vccnz": ("vcc", True),
    "execz": ("exec", False),
    "execnz": ("exec", True),
}


def _nothing(waves: Waves) -> None:
    pass


@handles("s_nop|v_nop|s_setprio|s_sleep|s_icache_inv|s_dcache_inv|s_dcache_wb")
def _no_effect(decoder: Decoder) -> Execute:
    return _nothing


@handles("s_barrier|s_endpgm")
def _stop(decoder: Decoder) -> Execute:
    """The scheduler knows these two by name."""
    decoder.jump = lambda waves: decoder.instruction.end
    return _nothing


@handles("s_trap")
def _trap(decoder: Decoder) -> Execute:
    def execute(waves: Waves) -> None:
        raise EmulationError(f"the kernel aborted: {describe(decoder.instruction)}")

    return execute


@handles("s_waitcnt")
def _wait(decoder: Decoder) -> Execute:
    if decoder.operands:
        raise NotImplementedError("counts must be named, as in vmcnt(0)")
    decoder.flag("expcnt")
    names: tuple[CounterName, ...] = ("vmcnt", "lgkmcnt")
    limits = [(name, decoder.number(name)) for name in names if name in decoder.modifiers]
    # With nothing to wait for, objdump prints every counter at its largest value.
    limits = [limit for limit in limits if limit != ("lgkmcnt", 15)]

    def execute(waves: Waves) -> None:
        for counter, limit in limits:
            waves.counters.wait(counter, limit)

    return execute


def _target(decoder: Decoder) -> int:
    distance = (decoder.instruction.words[0] & 0xFFFF ^ 0x8000) - 0x8000
    return decoder.instruction.end + 4 * distance


@handles("s_branch")
def _branch(decoder: Decoder) -> Execute:
    target = _target(decoder)
    decoder.jump = lambda waves: target
    return _nothing


@handles("s_cbranch_" + any_of(_CONDITIONS))
def _conditional_branch(decoder: Decoder, condition: str) -> Execute:
    name, when_set = _CONDITIONS[condition]
    register = parse_operand(name)
    read = decoder.source(register, U64 if register.count == 2 else U32)
    target, following = _target(decoder), decoder.instruction.end
    if_set, if_clear = (target, following) if when_set else (following, target)

    def jump(waves: Waves) -> int | Array:
        tested = read(waves)
        count = np.count_nonzero(tested)
        if count in (0, len(tested)):
            return if_set if count else if_clear
        return np.where(tested[:, 0], if_set, if_clear)

    decoder.jump = jump
    return _nothing


@handles("s_getpc_b64")
def _get_pc(decoder: Decoder) -> Execute:
    write, following = decoder.destination(decoder.operands[0]), decoder.instruction.end
    return lambda waves: write(waves, np.full((1, 1), waves.code_base + following, U64))


@handles("s_setpc_b64")
def _set_pc(decoder: Decoder) -> Execute:
    read = decoder.source(decoder.operands[0], I64)
    decoder.jump = lambda waves: read(waves)[:, 0] - waves.code_base
    return _nothing
