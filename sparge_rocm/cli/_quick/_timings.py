"""Long calls beside SDPA and aiter, and what the timing model expects of their attention kernel."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import torch

from sparge_rocm import SpargeConfig
from sparge_rocm.cli import _devices, _row_timing
from sparge_rocm.cli._bench import _aiter, _cases, _measure, _serving
from sparge_rocm.cli._bench._contest import Referee
from sparge_rocm.cli._quick._calls import HEAD_DIM
from sparge_rocm.cli._quick._steps import Result, State
from sparge_rocm.cli._row_timing import TILE
from sparge_rocm.cli._table import table
from sparge_rocm.codegen._attention import AttentionSpec, VarlenSpec
from sparge_rocm.emulator import emulate

NOTE = """\
The inputs are bf16 noise, on which the default keeps every block. So topk fixes the density, and
all else is default. Our times include prediction; aiter's sparse ones, in 8 bits, do not."""

_ROUNDS = 3
_STAGES = ("regroup", "pool", "select", "attend")


class Workload(NamedTuple):
    heads: int
    queries: int
    keys: int
    topk: float
    causal: bool = True
    paged: bool = False

    def __str__(self) -> str:
        kind = "causal, " * self.causal + "paged, " * self.paged
        size = f"{self.heads} heads, {self.queries} queries on {self.keys} keys"
        return f"{size}, {kind}topk={self.topk}"

    @property
    def mean_row(self) -> float:
        """The tiles that a block of queries sees."""
        return (self.keys - self.causal * (self.queries - TILE) / 2) / TILE

    @property
    def case(self) -> _cases.Case:
        shape, configs = (1, self.heads, self.keys, HEAD_DIM), [SpargeConfig(topk=self.topk)]
        return _cases.Case("doctor", shape, configs, "bf16", "bshd", self.causal)


WORKLOADS = {
    "Wan": Workload(40, 32760, 32760, 0.3, causal=False),  # 14B, 81 frames at 480p
    "prefill": Workload(32, 32768, 32768, 0.3),
    "paged prefill": Workload(32, 8192, 65536, 0.15, paged=True),
}


class Modelled(NamedTuple):
    tile_cycles: float  # of a compute unit, for each kept tile
    mfma_busy: float


def model(work: Workload, backend: str, arch: str) -> Result:
    """One row of the mean length, with its prologue, fill and epilogue."""
    spec: _row_timing.RowSpec = VarlenSpec(dtype="bf16", head_dim=HEAD_DIM)
    if not work.paged:
        spec = AttentionSpec(dtype="bf16", head_dim=HEAD_DIM, masked=True, fill=True)
    row = _row_timing.Row(round(work.topk * work.mean_row), work.topk)
    with emulate(arch):
        timed = _row_timing.time_instance(spec, row, backend)
    if timed.findings:
        return Result(State.FAILED, "the emulator found faults", list(map(str, timed.findings)))
    value = Modelled(timed.tile_cycles, timed.timing.mfma_busy)
    cycles = f"{value.tile_cycles:.0f} modelled cycles for each of a row's {row.tiles} kept tiles"
    return Result(State.PASSED, f"{cycles}, matrix pipes {value.mfma_busy:.0%} busy", value=value)


def time(
    work: Workload, backend: str, with_aiter: bool, modelled: Modelled | None, device: torch.device
) -> Result:
    """A wrong method is not timed. aiter compiles at length on first use, so it is optional."""
    referee = Referee()
    without_aiter = mock.patch.object(_aiter, "serves", return_value=False)
    with contextlib.nullcontext() if with_aiter else without_aiter:
        if work.paged:
            batch = [_serving.Requests(1, work.queries, work.keys)]
            case = _serving.Case(batch, [work.topk], heads=(work.heads, work.heads // 4))
            rows = _serving.measure(case, device, backend, _ROUNDS, referee)
        else:
            rows = _measure.measure(work.case, device, backend, _ROUNDS, referee)
    details = _table(rows).splitlines()
    ours = next((row for row in rows if row.method == "sparge"), None)
    if ours and ours.ms_attend is not None:
        stages = (f"{name} {getattr(ours, f'ms_{name}'):.2f}" for name in _STAGES)
        details.append(f"our kernels, in ms: {', '.join(stages)}")
        if modelled and (gpus := _devices.survey().devices):
            details.append(beside_model(work, ours.density, ours.ms_attend, modelled, gpus[0]))
    if with_aiter and not any("aiter" in (row.method, row.backend) for row in rows):
        return Result(State.FAILED, "no kernel of aiter's could be timed", details + referee.wrong)
    if referee.wrong:
        return Result(State.FAILED, f"wrong, and not timed: {'; '.join(referee.wrong)}", details)
    return Result(State.PASSED, str(work), details)


def beside_model(
    work: Workload, density: float, ms: float, modelled: Modelled, gpu: _devices.Device
) -> str:
    """The clock is the peak that the device reports. Under load it runs lower."""
    if not (ms and gpu.peak_kilohertz):
        return "no comparison with the model: the profiler saw no kernel, or HIP reports no clock"
    tiles = density * work.heads * work.queries / TILE * work.mean_row / gpu.compute_units
    expected = tiles * modelled.tile_cycles / gpu.peak_kilohertz
    return (
        f"attend: modelled {expected:.2f} ms on {gpu.compute_units} units at the reported "
        f"{gpu.peak_kilohertz / 1000:.0f} MHz; measured {ms:.2f} ms, {ms / expected:.2f}x that"
    )


def _table(rows: Sequence[_measure.Row]) -> str:
    cells = [
        [
            f"{row.method} {row.backend}",
            f"{row.density:.3f}",
            f"{row.ms:.2f}",
            f"{row.speedup:.2f}x",
            f"{row.kernel_error:.4f}",
        ]
        for row in rows
    ]
    return table([["method", "density", "ms", "over dense", "L1 to float64"], *cells])
