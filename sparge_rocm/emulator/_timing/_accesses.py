"""What an access costs, given its lanes' addresses. Arrays are [waves, lanes]."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._memory import Array
from .._races import IDLE, AccessKind
from .._spaces import LANE, LANES
from . import _parameters as p


class Lookup(NamedTuple):
    """Wave w needs the L1 for `cycles[w]`, and the lines `lines[starts[w] : starts[w + 1]]`.

    If the access is atomic, the wave makes `requests[w]` of them.
    """

    cycles: Array
    starts: Array
    lines: Array
    requests: Array


def bank_cycles(offsets: Array, size: int, kind: AccessKind, arch: str) -> Array:
    """For each wave, the cycles that LDS's banks take. `offsets` is int32."""
    return _of_waves(offsets.tobytes(), size, kind, arch)


@lru_cache(maxsize=1024)
def _of_waves(offsets: bytes, size: int, kind: AccessKind, arch: str) -> Array:
    rows = np.frombuffer(offsets, f"V{4 * LANES}").tolist()
    return np.array([_of_wave(row, size, kind, arch) for row in rows])


@lru_cache(maxsize=8192)
def _of_wave(offsets: bytes, size: int, kind: AccessKind, arch: str) -> int:
    """Lanes are served in phases, each as long as its busiest bank. Those that name the same
    dword share a cycle, unless they are atomic."""
    chip = p.ARCHITECTURES[arch]
    count = chip.lds_read_banks if kind == "read" else chip.lds_write_banks
    dwords = 1 << (max(size, 4) // 4 - 1).bit_length()
    phases = LANE.reshape(-1, count // dwords)
    if kind == "read" and dwords == 4:
        lower = (np.array(chip.lds_read_128_quads)[..., None] + np.arange(4)).ravel()
        phases = np.concatenate([lower, lower + LANES // 2]).reshape(phases.shape)
    starts = np.frombuffer(offsets, np.int32)[phases, None]
    words = np.where(starts == IDLE, IDLE, starts // 4 + np.arange(max(size // 4, 1)))
    words = np.sort(words.reshape(len(phases), -1))
    served = words != IDLE if kind == "atomic" else _firsts(words)
    banks = words % count + count * np.arange(len(phases))[:, None]
    loads = np.bincount(banks[served], minlength=len(phases) * count)
    return int(loads.reshape(len(phases), -1).max(axis=1, initial=1).sum())


def look_up(addresses: Array, size: int) -> Lookup:
    """`addresses` may hold several pieces of an access side by side, each of `size` bytes."""
    active = addresses != IDLE
    last_bytes = np.where(active, addresses + (size - 1), IDLE)
    touched = np.sort(np.concatenate([addresses, last_bytes], axis=1))
    cycles = np.full(len(addresses), p.L1_SCATTERED_CYCLES)
    if size <= 4 and addresses.shape[1] == LANES:
        quads = addresses.reshape(len(addresses), -1, 4)
        highest = quads.max(axis=2, keepdims=True)
        adjacent = ((highest - quads < 16) | (quads == IDLE)).all(axis=(1, 2))
        cycles[adjacent] = p.L1_ADJACENT_CYCLES
    cycles = np.maximum(cycles, _firsts(touched // p.L1_BYTES_PER_CYCLE).sum(axis=1))
    lines = touched // p.LINE_BYTES
    distinct = _firsts(lines)
    starts = np.concatenate([[0], distinct.sum(axis=1).cumsum()])
    requests = _firsts(touched // p.ATOMIC_REQUEST_BYTES).sum(axis=1)
    return Lookup(cycles, starts, lines[distinct], requests)


def _firsts(rows: Array) -> Array:
    """Marks the first of each value in sorted rows, other than IDLE."""
    firsts: Array = rows != IDLE
    firsts[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return firsts
