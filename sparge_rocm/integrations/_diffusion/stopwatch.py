"""Time many calls without making the host wait for the device."""

import time
from collections.abc import Callable, Hashable

import torch

Attend = Callable[[], torch.Tensor]


class Stopwatch:
    def __init__(self, warms: bool = False) -> None:
        """One that `warms` also runs the dense kernel once for each shape, to have it built."""
        self._warmed: set[Hashable] | None = set() if warms else None
        self._host = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def time(self, attend: Attend, dense: Attend, query: torch.Tensor) -> torch.Tensor:
        if self._warmed is not None and (kind := (query.shape, query.device)) not in self._warmed:
            self._warmed.add(kind)
            dense()
        if not query.is_cuda:
            started = time.perf_counter()
            out = attend()
            self._host += time.perf_counter() - started
            return out
        stream = torch.cuda.current_stream(query.device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        out = attend()
        self._events.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
        return out

    def seconds(self) -> float:
        for _, stop in self._events:
            stop.synchronize()
        return self._host + sum(start.elapsed_time(stop) for start, stop in self._events) / 1e3
