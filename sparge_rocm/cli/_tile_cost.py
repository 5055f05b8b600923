"""Count, in the emulator, what an attention kernel executes for each further tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm.cli import _stock_dense
from sparge_rocm.cli._row_timing import TILE, attend_as, dtype_of, random_operands
from sparge_rocm.codegen._attention import AttentionSpec, StockDenseSpec
from sparge_rocm.emulator import _trace
from sparge_rocm.emulator._assembly import Category
from sparge_rocm.emulator._device import Controls, Emulator, Launch, emulate_with

_KEPT = (True, False, False, True, False)  # 40%, repeated along the row
_JENGA_REPEATS = 13  # enough to include one more 64-entry read of the map
_NEVER_FIRES = 1e6


class TileCost(NamedTuple):
    instructions: dict[Category, float]  # of all waves, for each 128 x 128 cells
    least_overlap: int  # the fewest MFMAs between a K or V load and the wait for it

    @property
    def total(self) -> float:
        return sum(self.instructions.values())


def measure(spec: AttentionSpec | StockDenseSpec) -> TileCost:
    """The difference between a short row of full tiles and a longer one, which cancels the work
    before and after the loop. PV-skip is on if the instance has it, but never fires."""
    if isinstance(spec, StockDenseSpec):
        return _difference(spec, lambda gpu, repeats: _run_stock(gpu, spec, repeats), 1)
    more = _JENGA_REPEATS if spec.pipeline == "jenga" else 1
    return _difference(spec, lambda _, repeats: _run_sparse(spec, repeats), more)


def _difference(
    spec: AttentionSpec | StockDenseSpec, run: Callable[[Emulator, int], None], more: int
) -> TileCost:
    with emulate_with(Controls(trace=True)) as gpu:
        run(gpu, 1)
        run(gpu, 1 + more)
    short, long = (launch for launch in gpu.launches if launch.kernel == spec.name)
    before, after = (_trace.by_category(launch.instructions) for launch in (short, long))
    tiles = more * sum(_KEPT) * spec.block_m * getattr(spec, "block_n", TILE) / TILE**2
    instructions = {kind: (after[kind] - before[kind]) / tiles for kind in Category}
    return TileCost(instructions, _least_overlap(long))


def _least_overlap(launch: Launch) -> int:
    """Loads before the first MFMA have nothing to hide behind, and are left out."""
    trace = _trace.trace_of(launch)
    start = next(i for i, step in enumerate(trace) if step.category is Category.MFMA)
    overlaps = _trace.load_overlaps(trace[start:])
    return min(mfmas for load, mfmas in overlaps if load.mnemonic.startswith("buffer_load_dword"))


def _run_stock(gpu: Emulator, spec: StockDenseSpec, repeats: int) -> None:
    operands = random_operands(spec.block_m, repeats * sum(_KEPT), 128, torch.float16)
    _stock_dense.attend(gpu, spec, *operands)


def _run_sparse(spec: AttentionSpec, repeats: int) -> None:
    kept = torch.tensor(_KEPT * repeats)
    names = ("block_m", "block_n", "pipeline", "pv_skip", "quant", "fill")
    choices = {name: getattr(spec, name) for name in names}
    # A pattern is never filled in. Instead, padding drops the blocks, and leaves nothing to fill.
    if spec.fill:
        choices |= {"topk": 0.0, "predictor": "mean", "dense_tokens": [(0, None)]}
    pattern = BlockPattern.from_mask(kept[None, None, None], (spec.block_m, spec.block_n))
    attend_as(
        spec,
        *random_operands(spec.block_m, len(kept), spec.head_dim, dtype_of(spec), spec.block_n),
        pattern=None if spec.fill else pattern,
        config=SpargeConfig(pv_threshold=_NEVER_FIRES, **choices),
        # Key padding selects the masked instance, and leaves the kept tiles full.
        attn_mask=kept.repeat_interleave(spec.block_n)[None, None, None] if spec.masked else None,
        backend="ck",
    )
