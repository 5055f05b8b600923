"""Run a few instructions in the emulator, and keep its findings."""

import functools
from typing import NamedTuple

import numpy as np

from sparge_rocm.emulator._cases._case import in_emulator, pointer
from sparge_rocm.emulator._cases._snippet import LDS_BYTES, assemble, descriptor, execute
from sparge_rocm.emulator._device import Controls, emulate_with

__all__ = ["LDS_BYTES", "assemble", "descriptor", "pointer", "run", "run_clean", "with_gap"]


class Result(NamedTuple):
    v: np.ndarray  # uint32 [register, thread]
    findings: list

    @property
    def kinds(self):
        return [finding.kind for finding in self.findings]


def run(body, *, controls=None, **arguments):
    """Takes the arguments of `execute`."""
    with emulate_with(controls or Controls()) as gpu:
        v = execute(body, gpu.arch, functools.partial(in_emulator, gpu), **arguments)
    return Result(v, gpu.findings)


def run_clean(body, **arguments):
    """The registers after a snippet in which the emulator must find no fault."""
    result = run(body, **arguments)
    assert result.findings == []
    return result.v


def with_gap(first, gap, second):
    """Two instructions with that many wait states between them."""
    nops = [f"s_nop {min(16, gap - done) - 1}" for done in range(0, gap, 16)]
    return ";".join([first, *nops, second])
