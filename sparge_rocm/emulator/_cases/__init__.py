"""Tests of single instructions, which can run on a GPU as well as on the emulator.

The test suite holds the emulator to each case's expected values, and `doctor --quick` holds it to a
GPU. So no case faults, or reads what it has not written.
"""

from collections.abc import Callable, Iterable

from . import _arithmetic, _expressions, _gfx950, _memory
from ._case import Case

SUITES: dict[str, Callable[[str], Iterable[Case]]] = {
    "arithmetic": _arithmetic.cases,
    "memory": _memory.cases,
    "gfx950": _gfx950.cases,
    "expressions": _expressions.cases,
}
"""Each gives its cases for an architecture, which may be none."""
