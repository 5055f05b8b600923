"""Run one row of blocks through an attention kernel, in the emulator's timing model."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch

from sparge_rocm import BlockPattern, SpargeConfig, attn, attn_varlen
from sparge_rocm.backends.ck import wave_shape
from sparge_rocm.backends.ck.limits import CACHE_NAMES, DTYPES
from sparge_rocm.cli import _amd_assembly, _stock_dense
from sparge_rocm.codegen._attention import AttentionSpec, StockDenseSpec, VarlenSpec
from sparge_rocm.codegen._prediction import value_dim
from sparge_rocm.emulator._device import Controls, Emulator, Launch, emulate_with
from sparge_rocm.emulator._findings import Finding
from sparge_rocm.emulator._timing import Timing

TILE = 128

RowSpec = AttentionSpec | VarlenSpec  # our instances that can run such a row

# One channel of Q and K sets each block's level of scores, and so which are kept and skipped.
_QUERY_LEVEL = 8.0
_WEAK_LEVEL = -40.0  # 40 in log2 units at d = 128
_DROPPED_STEP = -2.0  # below the weakest kept block
_PV_THRESHOLD = 20.0

_PAGE = 16
_SOFTCAP = 50.0
_FP8 = {name: dtype for dtype, name in CACHE_NAMES.items()}


@dataclass(frozen=True)
class Row:
    """`tiles` blocks of 128 keys are kept. An instance ignores what it has no means to do."""

    tiles: int = 64
    kept: float = 1.0  # their share of all blocks; an instance with fill stands in for the others
    masked: float = 0.0  # the share of them that have a padded key
    skipped: float = 0.0  # the share of them that PV-skip finds negligible

    def __post_init__(self) -> None:
        if not 0.01 <= self.kept <= 1:
            raise ValueError(f"kept={self.kept} must be a share from 0.01 to 1")
        for name in ("masked", "skipped"):
            if not 0 <= (share := getattr(self, name)) <= 1:
                raise ValueError(f"{name}={share} must be a share from 0 to 1")


class RowTiming(NamedTuple):
    launch: Launch
    timing: Timing
    tile_cycles: float  # of a compute unit for each 128 x 128 kept cells, everything included
    findings: list[Finding]


def time_instance(spec: RowSpec | StockDenseSpec, row: Row, backend: str = "ck") -> RowTiming:
    """With `backend="triton"`, the kernel that serves the call which `spec` would."""
    if isinstance(spec, StockDenseSpec):
        operands = random_operands(spec.block_m, row.tiles, 128, torch.float16)
        return time_run(lambda gpu: _stock_dense.attend(gpu, spec, *operands), spec.block_m, row)
    kernel = spec.name if backend == "ck" else "block_fwd"
    if isinstance(spec, VarlenSpec):
        result = time_run(lambda _: _attend_paged(spec, row, backend), TILE, row, kernel)
        return result._replace(tile_cycles=result.timing.cycles / row.tiles)  # of one workgroup
    return time_run(lambda _: _attend(spec, row, backend), spec.block_m, row, kernel)


def time_assembly(row: Row, variant: str = "rtna") -> RowTiming:
    """AMD's dense bf16 kernel at d = 128. `variant` is how it rounds: rtna, rtne or rtz."""
    rows, name = _amd_assembly.BLOCK_M, f"fwd_hd128_bf16_{variant}"
    operands = random_operands(rows, row.tiles, _amd_assembly.HEAD_DIM, torch.bfloat16)
    run = lambda gpu: _amd_assembly.amd_assembly(gpu, name, *operands)  # noqa: E731
    return time_run(run, rows, row, allow_amd_practice=True)


def time_prediction(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, config: SpargeConfig, backend: str = "ck"
) -> list[tuple[str, float]]:
    """The kernel and the total cycles of each launch but attention's."""

    def workgroups(kernel: str, grid: Sequence[int]) -> range:
        attends = kernel.startswith(("sparge_attention", "block_fwd"))
        return range(0 if attends else math.prod(grid))

    with emulate_with(Controls(workgroups=workgroups, timed=lambda kernel: True)) as gpu:
        attn(q, k, v, config=config, backend=backend)
    if gpu.findings:
        raise RuntimeError(f"The emulator found a fault in prediction: {gpu.findings[0]}")
    return [(each.kernel, each.timing.total_cycles) for each in gpu.launches if each.timing]


def time_run(
    run: Callable[[Emulator], object],
    rows: int,
    row: Row,
    kernel: str | None = None,
    allow_amd_practice: bool = False,
) -> RowTiming:
    """Time the longest launch that `run` makes for `rows` queries, or the longest of that name."""
    controls = Controls(
        timed=lambda name: kernel in (None, name), allow_amd_practice=allow_amd_practice
    )
    with emulate_with(controls) as gpu:
        run(gpu)
    timed = ((each, each.timing) for each in gpu.launches if each.timing)
    launch, timing = max(timed, key=lambda pair: pair[1].cycles)
    tiles = rows / TILE * row.tiles / math.prod(launch.grid)  # of one workgroup
    return RowTiming(launch, timing, timing.cycles / tiles, gpu.findings)


def random_operands(
    rows: int, blocks: int, head_dim: int, dtype: torch.dtype, block_n: int = TILE
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    keys = blocks * block_n
    q, k, v = (
        torch.randn(1, 1, *shape, generator=generator).to(dtype)
        for shape in ((rows, head_dim), (keys, head_dim), (keys, value_dim(head_dim)))
    )
    return q, k, v


def dtype_of(spec: RowSpec) -> torch.dtype:
    return DTYPES[spec.dtype]


def _spread(count: int, among: int) -> torch.Tensor:
    """bool [among], with `count` evenly spaced and the last one true."""
    return (torch.arange(among + 1) * count // among).diff() > 0


def _levelled(spec: AttentionSpec, row: Row) -> tuple[torch.Tensor, ...]:
    """Q, K and V, and which blocks their scores keep."""
    tiles = row.tiles * TILE // spec.block_n
    blocks = round(tiles / row.kept)
    kept = _spread(tiles, blocks)
    weak = kept.nonzero()[:, 0][_spread(round(row.skipped * tiles), tiles)]
    levels = torch.zeros(blocks)
    levels[weak] = _WEAK_LEVEL
    levels[~kept] = levels.min() + _DROPPED_STEP
    q, k, v = random_operands(spec.block_m, blocks, spec.head_dim, dtype_of(spec), spec.block_n)
    q[..., 0], k[..., 0] = _QUERY_LEVEL, levels.repeat_interleave(spec.block_n)
    return q, k, v, kept


def _selecting(kept: torch.Tensor) -> dict[str, Any]:
    """Settings that predict those blocks. A pattern is never filled in, and nor is topk=1."""
    rule: dict[str, Any] = {"topk": (int(kept.sum()) + 0.5) / len(kept)}
    if kept.all():
        rule = {"topk": 0.0, "dense_tokens": [(0, None)]}
    return {"attention_sink": False, "keep_diagonal": False, **rule}


def _attend_paged(spec: VarlenSpec, row: Row, backend: str) -> None:
    """On shuffled pages. The row is there twice, since a request of one Q block is never sparse."""
    *operands, kept = _levelled(AttentionSpec(dtype=spec.dtype, head_dim=spec.head_dim), row)
    q, k, v = (x[0].transpose(0, 1) for x in operands)
    pages = torch.randperm(len(k) // _PAGE, generator=torch.Generator().manual_seed(0))
    stored = _FP8.get(spec.cache, q.dtype)
    attn_varlen(
        q.repeat(2, 1, 1),
        *(x.unflatten(0, (-1, _PAGE))[pages.argsort()].to(stored) for x in (k, v)),
        torch.tensor([0, 2 * TILE], dtype=torch.int32),
        max_seqlen_q=2 * TILE,
        max_seqlen_k=len(k),
        seqused_k=torch.tensor([len(k)], dtype=torch.int32),
        block_table=pages.int()[None],
        softcap=_SOFTCAP if spec.softcap else 0.0,
        config=SpargeConfig(min_tokens=0, **_selecting(kept)),
        backend=backend,
    )


def _attend(spec: AttentionSpec, row: Row, backend: str) -> None:
    q, k, v, kept = _levelled(spec, row)
    positions = kept.nonzero()[:, 0]
    tiles, blocks = len(positions), len(kept)

    # Key padding selects the masked instance. Fill and 8 bits do so by themselves.
    real = torch.ones(blocks, spec.block_n, dtype=torch.bool)
    real[positions[tiles - round(row.masked * tiles) :], -1] = False
    pads = spec.masked and (row.masked > 0 or not (spec.fill or spec.quant != "none"))

    names = ("block_m", "block_n", "pipeline", "pv_skip", "quant", "fill")
    choices = {name: getattr(spec, name) for name in names}
    if spec.fill:
        choices |= {"predictor": "mean", **_selecting(kept)}
    pattern = BlockPattern.from_mask(kept[None, None, None], (spec.block_m, spec.block_n))
    attend_as(
        spec,
        q,
        k,
        v,
        pattern=None if spec.fill else pattern,
        config=SpargeConfig(pv_threshold=_PV_THRESHOLD, **choices),
        attn_mask=real.view(1, 1, 1, -1) if pads else None,
        backend=backend,
    )


def attend_as(spec: AttentionSpec, *operands: torch.Tensor, **arguments: Any) -> Any:
    """`attn` with the instance's wave shape, on an emulator that has not yet planned the call."""
    with mock.patch.dict(os.environ, {wave_shape.VARIABLE: "16" if spec.mfma16 else "32"}):
        return attn(*operands, **arguments)
