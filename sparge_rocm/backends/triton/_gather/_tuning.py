"""Forward tiles that do not come from the table: the caller's own, and the fastest by trial."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from triton.runtime.errors import OutOfResources

from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends._constants import require_no_capture
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather._walk import padded_rows

_Result = TypeVar("_Result")

_MIN_KEYS = 16  # the matrix instructions take no fewer
_MAX_SCORES = 128 * 256
_MAX_GATHERED = 128 * 1024
_TRIALS = 5
_HEAD_START_CYCLES = 5_000_000

_winners: dict[Hashable, Tile] = {}


def run_fitted(call: StreamCall, device: Device, run: Callable[[StreamCall], _Result]) -> _Result:
    """Run with the rows and keys that the call asks for, or say why they do not fit."""
    rows, keys = call.tile.rows, max(call.tile.keys, _MIN_KEYS)
    reason = "registers"  # compiling a tile so large would take minutes, and be of no use
    if padded_rows(rows) * keys <= _MAX_SCORES and keys * call.widest <= _MAX_GATHERED:
        try:
            return run(call._replace(tile=call.tile._replace(keys=keys)))
        except OutOfResources as error:
            reason = f"{error.name} ({error.required} bytes, where the limit is {error.limit})"
    raise ValueError(
        f"kernel_configs with TILE_H={rows} and TILE_N={call.tile.keys} needs more {reason} than "
        f"{device.name} has at a head size of {call.widest}; use smaller tiles, or None"
    )


def fastest(call: StreamCall, device: Device, run: Callable[[StreamCall], object]) -> Tile:
    """The number of keys is not part of a kind, so a growing cache is tuned for only once."""
    q, starts = call.q, call.streams.starts
    if not q.is_cuda:
        return Tile()  # the emulator and the interpreter say nothing about speed
    kind = (q.shape, q.dtype, q.device, starts.shape, call.widest, call.v.shape[3], call.v_is_k)
    if kind not in _winners:
        require_no_capture(q.device, "autotune")
        times = {Tile(): _milliseconds(lambda: run(call._replace(tile=Tile())))}
        for tile in candidates(call):
            with contextlib.suppress(ValueError):  # it does not fit
                trial = call._replace(tile=tile)
                times[tile] = _milliseconds(functools.partial(run_fitted, trial, device, run))
        _winners[kind] = min(times, key=times.__getitem__)
    return _winners[kind]


def candidates(call: StreamCall) -> list[Tile]:
    """Fewer than 16 rows cost as much as 16, so smaller tiles of heads are not tried."""
    longest = padded_rows(call.streams.starts.shape[3])
    heads = sorted({min(call.group, rows) for rows in (16, 32, 64)})
    return [Tile(rows, keys) for rows in heads for keys in (16, 32, 64, 128) if keys <= longest]


def _milliseconds(run: Callable[[], object]) -> float:
    """The device's time alone: it idles until the host has queued every trial."""
    run()
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_TRIALS):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)
