"""Ranges that are checked and lowered once, for any number of calls."""

import contextlib
import copy
from typing import Any, NamedTuple, TypeVar

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.device import require_no_capture
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._patterns import range_arguments
from sparge_rocm._patterns.coverage import Coverage
from sparge_rocm._patterns.fusing import join, join_diagonals, stack
from sparge_rocm._patterns.lowering import TILE_COSTS, Grouping, Tiling
from sparge_rocm._patterns.overlap import require_no_overlap
from sparge_rocm._patterns.range_arguments import MaskTypes, Ranges
from sparge_rocm._patterns.slices import MAX_ENTRIES, Slices, TooLargeError

_FEW_SLICES = 4096  # up to here, launches and waits make a GPU slower at planning than the host
_PACKINGS = (1, 2, 4, 8, 16, 32, 64, 128)  # query heads for each KV head, as they are priced

_Table = TypeVar("_Table", BlockLut, KeyIndex, Coverage)


class Tables(NamedTuple):
    """A plan's tensors on one device. Those of a loop order that it never takes are None."""

    q_to_kv: BlockLut | None
    kv_to_q: BlockLut | None
    key_index: KeyIndex | None
    coverage: Coverage | None = None  # of the two LUTs

    def copy_to(self, device: torch.device) -> "Tables":
        q_to_kv, kv_to_q, index, coverage = self
        luts = _copy(q_to_kv, device), _copy(kv_to_q, device)
        return Tables(*luts, _copy(index, device), _copy(coverage, device))


class RangePlan:
    """Slices of the attention matrix, checked and laid out for `range_attn`.

    A plan is immutable and owns its memory. It serves any heads, dtype and device, and any
    lengths that hold its ranges. Building one waits for the device of the ranges.

    Args:
        q_ranges: [N, 2] half-open ranges of queries, in any order: integer tensors or lists.
        k_ranges: [N, 2] ranges of keys. Slice n is `q_ranges[n]` by `k_ranges[n]`.
        mask_types: One type, or one for each slice: 0 or "full" (the default), 1 or "causal"
            (aligned bottom-right), 2 or "inverse_causal" (top-left), 3 or "bi_causal" (both).
        loop: "q" walks tiles, which suits long key ranges. "k" gathers keys (sparse load), which
            suits short ones. "auto" takes the one that is estimated to be faster: see `loop_for`.
        check_overlap: Raise if two slices share a cell. Otherwise such a cell counts twice.
    """

    def __init__(
        self,
        q_ranges: Ranges,
        k_ranges: Ranges,
        mask_types: MaskTypes | None = None,
        *,
        loop: str = "auto",
        check_overlap: bool = False,
    ) -> None:
        checks.choice("loop", loop, ("auto", "q", "k"))
        checks.flag("check_overlap", check_overlap)
        build = self._build
        if torch.compiler.is_compiling():  # one graph break, in place of dozens
            build = torch.compiler.disable(build)
        build(q_ranges, k_ranges, mask_types, loop, check_overlap)

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens: torch.Tensor | list[int],
        cu_seqlens_k: torch.Tensor | list[int] | None = None,
        *,
        is_causal: bool = False,
        loop: str = "auto",
    ) -> "RangePlan":
        """For a packed batch whose sequence n holds tokens `cu_seqlens[n]:cu_seqlens[n + 1]`.

        Keys are divided alike unless `cu_seqlens_k` is given. A causal mask is aligned
        bottom-right, so a sequence's last query sees all its keys.
        """
        checks.flag("is_causal", is_causal)
        queries = keys = range_arguments.documents("cu_seqlens", cu_seqlens)
        if cu_seqlens_k is not None:
            keys = range_arguments.documents("cu_seqlens_k", cu_seqlens_k)
        if len(keys) != len(queries):
            raise ValueError(
                f"cu_seqlens_k has {len(keys) + 1} entries but cu_seqlens has {len(queries) + 1}; "
                "they must match"
            )
        return cls(queries, keys, int(is_causal), loop=loop)

    def loop_for(self, heads_per_kv_head: int = 1) -> str:
        """The order, "q" or "k", of a call with this many query heads for each KV head.

        Those heads share each gather, so with more of them "k" pays for longer key ranges.
        """
        if not checks.is_integer(heads_per_kv_head) or heads_per_kv_head < 1:
            raise ValueError(f"heads_per_kv_head={heads_per_kv_head!r} must be a positive integer")
        return "k" if self._gathers(heads_per_kv_head) else "q"

    def to(self, device: torch.device | str | int) -> "RangePlan":
        """The same plan, ready on that device. A call outside `torch.compile` does this itself."""
        moved = copy.copy(self)
        device = torch.empty(0, device=device).device  # with its index
        moved._tables = {device: self._on(device)}
        return moved

    def __repr__(self) -> str:
        return f"RangePlan(slices={self._size}, lengths={self._lengths})"

    def _build(
        self,
        q_ranges: Ranges,
        k_ranges: Ranges,
        mask_types: MaskTypes | None,
        loop: str = "auto",
        check_overlap: bool = False,
        tokens: tuple[int, int] | None = None,
    ) -> None:
        """With `tokens`, ranges past them are refused before any memory is spent on them."""
        tables = range_arguments.tables(q_ranges, k_ranges, mask_types)
        home, self._size = tables[0].device, len(tables[0])
        place = home if self._size > _FEW_SLICES else torch.device("cpu")
        given = range_arguments.slices(*(x.to(place) for x in tables))
        # The ranges that reach furthest, as (slice, start, stop).
        self._furthest = _furthest(*given[:2]), _furthest(*given[2:4])
        self._lengths = self._furthest[0][2], self._furthest[1][2]
        if tokens is not None:
            self._check_lengths(*tokens)
        slices = join_diagonals(join(given.pick(given.live).tight()))
        TooLargeError.check(slices.cells // max(TILE_COSTS) ** 2, MAX_ENTRIES, "entries")
        if check_overlap:
            require_no_overlap(given, slices)
        self._tables = {home: _kept_copy(self._lower(slices, loop), home)}

    def _lower(self, slices: Slices, loop: str) -> Tables:
        """Under "auto", a loop order whose tables would be too large gives way to the other."""
        stacked, tiling, index = stack(slices), None, None
        if loop != "k":
            with contextlib.suppress(*[TooLargeError] * (loop == "auto")):
                tiling = Tiling.best(stacked or slices, self._lengths)
        self._block = 0 if tiling is None else tiling.block
        self._gathers_from = None
        if loop != "q":
            grouping = Grouping.best(*filter(None, (slices, stacked)))
            cheaper = (n for n in _PACKINGS if tiling is None or grouping.cost(n) < tiling.cost)
            if packed := next(cheaper, None):
                with contextlib.suppress(*[TooLargeError] * (tiling is not None)):
                    index, self._gathers_from = grouping.lower(), packed
        if tiling is None or self._gathers(1):
            return Tables(None, None, index)
        luts = tiling.lower()
        return Tables(*luts, index, Coverage.of(*luts, tiling.block))

    def _gathers(self, packed: int) -> bool:
        return self._gathers_from is not None and packed >= self._gathers_from

    def _check_lengths(self, seq_q: int, seq_k: int) -> None:
        for side, tokens in enumerate((seq_q, seq_k)):
            if tokens < self._lengths[side]:
                name, (index, start, stop) = "qk"[side], self._furthest[side]
                raise ValueError(
                    f"{name}_ranges[{index}] = [{start}, {stop}] ends past the {tokens} tokens of "
                    f"{name}; ranges must lie within their tensor"
                )

    def _on(self, device: torch.device) -> Tables:
        if device in self._tables:
            return self._tables[device]
        first = next(iter(self._tables.values()))
        if torch.compiler.is_compiling():  # what a graph returns may not outlive its next run
            return first.copy_to(device)
        require_no_capture(device, "copy its plan to the device")
        return self._tables.setdefault(device, _kept_copy(first, device))


def _furthest(starts: torch.Tensor, stops: torch.Tensor) -> tuple[int, int, int]:
    if not len(stops):
        return 0, 0, 0
    index = int(stops.argmax())
    return index, int(starts[index]), int(stops[index])


def _copy(table: _Table | None, device: torch.device) -> _Table | None:
    if table is None:
        return None
    fields: list[Any] = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in table]
    return type(table)(*fields)


def _kept_copy(tables: Tables, device: torch.device) -> Tables:
    """A copy that any HIP stream may read, and that autograd may save even after inference mode."""
    with torch.inference_mode(False):
        tables = tables.copy_to(device)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return tables
