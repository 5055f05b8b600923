"""The tiles of the portable gather kernels. Only those for Hopper have been timed."""

from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather._walk import count_programs, padded_rows


def tiling(call: StreamCall, device: Device) -> Tile:
    """The forward tile: `call.tile`, with each 0 filled in."""
    given, widest = call.tile, call.widest
    roomy = device.is_hopper or device.is_amd  # in registers or in shared memory
    most = 128 if widest <= 128 else 64 if widest <= 256 or roomy else 16
    rows = given.rows or min(call.streams.queries * call.group, most)
    padded = padded_rows(rows)
    if device.is_amd:  # 64 KiB of LDS; more than four waves would halve each one's registers
        keys, warps, stages = 64 if widest <= 128 else 32, 4, 1
    elif not device.is_hopper:  # other cards may have under 100 KiB
        keys = 64 if widest <= 128 else 32 if widest <= 256 else 16
        warps, stages = 8 if padded > 64 else 4, 2
    elif widest > 256:
        keys, warps, stages = 64 if call.v_is_k else 32, 8 if padded >= 64 else 4, 3
    elif padded > 64:
        keys, warps, stages = 128 if call.streams.cuts is None else 64, 8, 5
    else:
        keys, warps, stages = 64 if widest <= 192 or padded == 16 else 32, 4, 3
    tile = Tile(rows, given.keys or keys, 1, given.warps or warps, given.stages or stages)
    if call.streams.spans is not None:
        return tile
    return tile._replace(splits=given.splits or _splits(call, device, tile))


def _splits(call: StreamCall, device: Device, tile: Tile) -> int:
    """Enough to give each processor two programs, of at least four steps."""
    steps = call.streams.starts.shape[3] * call.streams.run // tile.keys
    return max(1, min(2 * device.processors // count_programs(call, tile), steps // 4))


def backward_tiling(call: StreamCall, device: Device) -> Tile:
    """Atomics bound the backward pass, and each tile of rows adds to every key of its stream."""
    rows, widest = call.streams.queries * call.group, call.widest
    if device.is_hopper:
        rows = min(rows, 128 if widest <= 128 else 64 if widest <= 256 else 32)
        warps = 8 if padded_rows(rows) * widest > 64 * 128 else 4
        return Tile(rows, 64 if widest <= 256 else 32, 1, warps, 5 if rows > 64 else 3)
    rows = min(rows, 64 if widest <= 128 else 32 if widest <= 256 else 16)
    return Tile(rows, 32 if widest <= 256 else 16, 1, 4, 1)
