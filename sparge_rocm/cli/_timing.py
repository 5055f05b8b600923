"""Timing that is fair between methods while clocks drift."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

_Name = TypeVar("_Name")

_TURN_MS = 30


def alternate(
    methods: Mapping[_Name, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[_Name, float]:
    """Each method's median time in ms. In every round, each runs for about 30 ms in turn."""
    repeats = {}
    for name, method in methods.items():
        method()
        repeats[name] = max(1, round(_TURN_MS / _milliseconds(method, 1, device)))
    times = [
        {name: _milliseconds(method, repeats[name], device) for name, method in methods.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turns[name] for turns in times) for name in methods}


def _milliseconds(method: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Wall-clock time of one call, so that launch overhead counts too."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        method()
    _wait(device)
    return (time.perf_counter() - start) * 1e3 / repeats


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
