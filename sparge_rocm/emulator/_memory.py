"""Global memory: the host's own, reachable only where a tensor was declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

# A NaN as fp32, as two fp16 and as two bf16, and far out of range as an index.
POISON = 0x7FF77FF7


def poisoned(*shape: int) -> Array:
    return np.full(shape, POISON, np.uint32)


class Shared(NamedTuple):
    """The `lanes` (all, if None) reach writable global memory, within [low, high)."""

    low: int
    high: int
    lanes: Array | None


@dataclass(slots=True)
class Cells:
    """The bytes that one instruction reaches: `size` for each of its lanes.

    `addresses` is int64 [waves, lanes] and holds host addresses. Only the lanes in `valid` (all, if
    it is None) are touched, and whoever builds this has checked that those are in bounds.
    """

    addresses: Array
    size: int
    valid: Array | None
    shared: Shared | None = None

    @staticmethod
    def merge(parts: Sequence["Cells"]) -> "Cells":
        """Combine cells that are each valid for other lanes."""
        masks = [np.asarray(part.valid) for part in parts]
        addresses = np.select(masks, [part.addresses for part in parts])
        shared = next((part.shared for part in parts if part.shared), None)
        return Cells(addresses, parts[0].size, np.logical_or.reduce(masks), shared)

    def load(self) -> Array:
        """uint8 [waves, lanes, size]; zeros for the lanes that are not valid."""
        window, index = self._window()
        values = window[index]
        if self.valid is not None:
            values, found = np.zeros(self.addresses.shape, window.dtype), values
            values[self.valid] = found
        return values[..., None].view(np.uint8)

    def store(self, data: Array) -> None:
        window, index = self._window()
        window[index] = self._select(data.view(window.dtype)[..., 0])

    def update(self, function: Callable[..., Array], operands: Sequence[Array]) -> Array:
        """Atomically replace each cell by `function(cell, *operands)`; return the old values."""
        window, index = self._window()
        window, index = window.view(operands[0].dtype), index.ravel()
        operands = [self._select(operand).ravel() for operand in operands]
        old = np.empty(len(index), window.dtype)
        for lanes in _turns(index):
            old[lanes] = window[index[lanes]]
            window[index[lanes]] = function(old[lanes], *(each[lanes] for each in operands))
        result = np.zeros(self.addresses.shape, window.dtype)
        result[np.ones(result.shape, bool) if self.valid is None else self.valid] = old
        return result

    def _select(self, values: Array) -> Array:
        return values if self.valid is None else values[self.valid]

    def _window(self) -> tuple[Array, Array]:
        """An array with a cell at every byte address, and the valid lanes' indices in it."""
        return _address_space(self.size), self._select(self.addresses) - _LOWEST_ADDRESS


_LOWEST_ADDRESS = 4096  # numpy takes a null pointer to mean "allocate".


@cache
def _address_space(size: int) -> Array:
    """Never pass this on or print it: most of it is not mapped."""
    interface = {
        "version": 3,
        "data": (_LOWEST_ADDRESS, False),
        "typestr": f"|V{size}",
        "shape": (1 << 56,),
        "strides": (1,),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _turns(index: Array) -> list[Array]:
    """Split positions into as few groups as possible within which no index repeats."""
    order = np.argsort(index, kind="stable")
    ranks = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    by_rank = order[np.argsort(ranks, kind="stable")]
    return np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])


@dataclass(frozen=True)
class Region:
    """Runs of `run` bytes from `start`, repeated by each (stride, count), largest stride first."""

    start: int
    run: int
    repeats: tuple[tuple[int, int], ...]
    end: int
    writable: bool
    owner: object

    @classmethod
    def of_array(cls, array: Array) -> "Region":
        start = array.ctypes.data
        return cls(start, array.nbytes, (), start + array.nbytes, False, array)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor, writable: bool) -> "Region":
        if tensor.device.type != "cpu":
            raise ValueError(f"the emulator needs CPU tensors, got one on {tensor.device}")
        item = tensor.element_size()
        run = span = item if tensor.numel() else 0
        repeats: list[tuple[int, int]] = []
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride == 0 or count == 1 or span == 0:
                continue
            # Dimensions that interleave have no simple test for gaps: allow their whole span.
            solid = stride * item < span or (stride * item == span and not repeats)
            span += stride * item * (count - 1)
            run, repeats = (span, []) if solid else (run, [(stride * item, count), *repeats])
        start = tensor.data_ptr()
        return cls(start, run, tuple(repeats), start + span, writable, tensor)

    def holds(self, addresses: Array, size: int) -> Array:
        offsets = addresses - self.start
        inside = offsets >= 0
        for stride, count in self.repeats:
            offsets = offsets - np.minimum(offsets // stride, count - 1) * stride
        return inside & (offsets <= self.run - size)


class GlobalMemory:
    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._writable = [(region.start, region.end) for region in regions if region.writable]

    def may_change(self, low: int, high: int) -> bool:
        return any(start < high and low < end for start, end in self._writable)

    def allowed(
        self, addresses: Array, size: int, low: int, high: int, writing: bool
    ) -> Array | None:
        """Which of these accesses, which span [low, high), lie within a region; None if all do."""
        allowed = np.zeros(addresses.shape, bool)
        for region in self._regions:
            if region.end <= low or high <= region.start or (writing and not region.writable):
                continue
            if not region.repeats and region.start <= low and high <= region.end:
                return None
            allowed |= region.holds(addresses, size)
        return None if allowed.all() else allowed

    def place(self, address: int) -> str:
        """Say where an address lies, relative to the nearest tensor."""
        tensors = [(r, r.owner) for r in self._regions if isinstance(r.owner, torch.Tensor)]
        if not tensors:
            return f"{address:#x}, and no tensor is declared"
        region, tensor = min(
            tensors, key=lambda t: max(t[0].start - address, address - t[0].end + 1)
        )
        return (
            f"{address:#x}: offset {address - region.start} from a "
            f"{'writable' if region.writable else 'read-only'} {tensor.dtype} tensor of shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()}, which spans "
            f"{region.end - region.start} bytes"
        )
