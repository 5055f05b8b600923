"""Benchmarks whose methods are given as plain functions: check them, then time them together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli import _outputs
from sparge_rocm.cli._bench._machine import describe_machine
from sparge_rocm.cli._timing import alternate, host_times

ERROR_LIMIT = 0.01
"""Relative L1 against float64 over the same cells, beyond which an exact method is not timed."""

PASSES = {"forward": 1.0, "backward": 2.5, "both": 3.5}
"""Operations, in forward passes."""

Attend = Callable[..., torch.Tensor]


class Entrant(NamedTuple):
    method: str  # "sparge" or a peer, with any setting that tells it from the others
    run: Callable[[], object]
    operations: float  # on kept cells only
    error: float  # relative L1 against float64, on a sample; the worst of its results


class Contest(NamedTuple):
    case: str  # the shape and the pattern, in a few words
    passes: str  # one of PASSES, or "host" for the time that queueing a forward pass takes
    density: float
    entrants: Sequence[Entrant]


@dataclass
class Result:
    """A line of the CSV file."""

    suite: str
    case: str
    passes: str
    density: float
    method: str
    ms: float
    tflops: float
    error: float
    device: str
    torch: str
    triton: str


class Referee:
    """Keeps wrong results from being timed, and remembers their names."""

    def __init__(self) -> None:
        self.wrong: list[str] = []

    def admits(self, name: str, error: float, limit: float = ERROR_LIMIT) -> bool:
        if error <= limit:
            return True
        self.wrong.append(name)
        _outputs.warn(
            f"{name} is wrong, so it was not timed: "
            f"relative L1 {error:.3g} against float64, where {limit} is allowed"
        )
        return False


def worst_error(results: Iterable[torch.Tensor], exact: Iterable[torch.Tensor]) -> float:
    """NaN if any is, which `max` would pass over."""
    return float(np.max(list(map(relative_l1, results, exact))))


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def passes_of(
    attend: Attend, inputs: Sequence[torch.Tensor], d_out: torch.Tensor, passes: str
) -> Callable[[], Sequence[torch.Tensor]]:
    """A function that runs these passes. It returns the output alone, or the inputs' gradients."""
    if passes == "forward":
        return lambda: (attend(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs]
    if passes == "both":
        return lambda: torch.autograd.grad(attend(*leaves), leaves, d_out)
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)


def hold(
    suite: str, contest: Contest, device: torch.device, rounds: int, referee: Referee
) -> list[Result]:
    case = f"{contest.case}, {contest.passes}"
    entrants = [x for x in contest.entrants if referee.admits(f"{x.method} on {case}", x.error)]
    on_host = contest.passes == "host"
    methods = {x.method: x.run for x in entrants}
    times = (host_times if on_host else alternate)(methods, device, rounds)
    return [
        Result(
            suite,
            contest.case,
            contest.passes,
            contest.density,
            method=entrant.method,
            ms=ms,
            tflops=0.0 if on_host else entrant.operations / ms / 1e9,
            error=entrant.error,
            **describe_machine(device),
        )
        for entrant, ms in zip(entrants, times.values(), strict=True)
    ]


def table(results: Sequence[Result]) -> str:
    first = results[0]
    title = f"\n{first.suite}: {first.case}, {first.passes}, density {first.density:.3f}"
    lines = [
        f"  {x.method:40} {x.ms:9.3f} ms {x.tflops:7.1f} TFLOP/s  L1 {x.error:.4f}" for x in results
    ]
    return "\n".join([f"{title}, {first.device}", *lines])
