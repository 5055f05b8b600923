"""Timing that is fair between methods while clocks drift."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

_Name = TypeVar("_Name")

_TURN_MS = 30
_QUEUED = 32  # calls, whose launches a device's queue holds without making the host wait
_HOST_TURNS = 8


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


def host_times(
    methods: Mapping[_Name, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[_Name, float]:
    """Each method's median time in ms until it returns, which a GPU's work does not delay."""
    repeats = _QUEUED if device.type == "cuda" else 1
    times = [
        {name: _milliseconds(x, repeats, device, waits=False) for name, x in methods.items()}
        for _ in range(rounds * _HOST_TURNS)
    ]
    return {name: statistics.median(turns[name] for turns in times) for name in methods}


def _milliseconds(
    method: Callable[[], object], repeats: int, device: torch.device, waits: bool = True
) -> float:
    """Wall-clock time of one call, so that launch overhead counts too."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        method()
    if waits:
        _wait(device)
    return (time.perf_counter() - start) * 1e3 / repeats


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
