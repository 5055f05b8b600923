"""`autotune=True`: time the other forward kernels' tiles once, and keep the fastest."""

import contextlib
import functools
from collections.abc import Hashable, Sequence

import torch

from sparge_rocm._core.device import device_milliseconds, require_no_capture
from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.gather import common
from sparge_rocm.backends.triton.gather.common import padded_rows

_TRIALS = 5

_winners: dict[Hashable, TileConfig] = {}
"""The number of keys is not part of a key here, so a growing cache is tuned for only once."""


def unsupported(problem: GatherProblem) -> str | None:
    if not (problem.options.autotune and problem.q.is_cuda):
        return "there is nothing to time"
    return common.unsupported(problem)


def plan(problem: GatherProblem) -> Plan:
    q = problem.q
    key = (
        q.shape,
        q.dtype,
        problem.k.dtype,
        q.device,
        problem.index_shape,
        problem.widest,
        problem.v.shape[3],
        problem.v_is_k,
    )

    def run(problem: GatherProblem, results: Sequence[torch.Tensor], _: torch.Tensor) -> None:
        if key not in _winners:
            _winners[key] = _fastest(problem, results)
        _run_with(_winners[key], problem, results)

    return Plan(0, run)


def _run_with(tile: TileConfig, problem: GatherProblem, results: Sequence[torch.Tensor]) -> None:
    options = problem.options._replace(autotune=False, tile=tile)
    dispatch.run("gather_fwd", problem._replace(options=options), results)


def _fastest(problem: GatherProblem, results: Sequence[torch.Tensor]) -> TileConfig:
    require_no_capture(problem.q.device, "autotune")
    times = {}
    for tile in (TileConfig(), *candidates(problem)):
        with contextlib.suppress(ValueError):  # it does not fit
            run = functools.partial(_run_with, tile, problem, results)
            times[tile] = device_milliseconds(run, _TRIALS)
    return min(times, key=times.__getitem__)


def candidates(problem: GatherProblem) -> list[TileConfig]:
    """Fewer than 16 rows cost as much as 16, so smaller tiles of heads are not tried."""
    longest = padded_rows(problem.index_shape[3])
    heads = sorted({min(problem.group, rows) for rows in (16, 32, 64)})
    return [
        TileConfig(rows, keys) for rows in heads for keys in (16, 32, 64, 128) if keys <= longest
    ]
