"""The tiles of the portable gather kernels. Hopper's are timed, and AMD's modelled."""

from typing import NamedTuple

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.triton.device import Device
from sparge_rocm.backends.triton.gather.common import count_programs, has_wide_loads, padded_rows


def forward_config(problem: GatherProblem, device: Device, given: TileConfig) -> TileConfig:
    """`given`, with each 0 filled in."""
    widest = problem.widest
    roomy = device.is_hopper or device.is_amd  # in registers or in shared memory
    most = 128 if widest <= 128 else 64 if widest <= 256 or roomy else 16
    if device.is_amd and problem.scales_by_token:  # more would spill
        most = 32
    if device.is_radeon:
        most = 64 if widest <= 128 else 32
    rows = given.tile_m or min(problem.key_index.group_size * problem.group, most)
    padded = padded_rows(rows)
    masked = problem.key_index.query_bits is not None or problem.key_index.boxes is not None
    if device.is_radeon:
        keys, warps, stages = (32, 8, 1) if widest <= 256 else (16, 16 if padded > 16 else 8, 1)
    elif device.is_amd:  # 64 KiB of LDS; more than four waves would halve each one's registers
        keys, warps, stages = 64 if widest <= 128 else 32, 4, 1
        if problem.is_fp8 and widest > 256 and padded > 16:  # widening takes registers
            keys = 16
    elif not device.is_hopper:  # other cards may have under 100 KiB
        keys = 64 if widest <= 128 else 32 if widest <= 256 else 16
        warps, stages = 8 if padded > 64 else 4, 2
    elif widest > 256:
        light = problem.v_is_k and not problem.is_fp8  # 64 widened keys would spill
        keys, warps, stages = 64 if light else 32, 8 if padded >= 64 else 4, 3
    elif padded > 64:
        keys, warps, stages = 64 if masked else 128, 8, 5
    else:
        keys, warps, stages = 64 if widest <= 192 or padded == 16 else 32, 4, 3
    tile = TileConfig(
        rows, given.tile_n or keys, 1, given.num_warps or warps, given.num_stages or stages
    )
    if problem.key_index.groups is not None:
        return tile
    return tile._replace(num_splits=given.num_splits or _splits(problem, device, tile))


def _splits(problem: GatherProblem, device: Device, tile: TileConfig) -> int:
    """Enough to give each processor two programs, of at least four steps."""
    steps = problem.index_shape[3] * problem.key_index.run_length // tile.tile_n
    return max(1, min(2 * device.processors // count_programs(problem, tile), steps // 4))


def backward_config(problem: GatherProblem, device: Device) -> TileConfig:
    """Atomics bound the backward pass, and each tile of rows adds to every key of its list."""
    rows, widest = problem.key_index.group_size * problem.group, problem.widest
    if device.is_hopper:
        rows = min(rows, 128 if widest <= 128 else 64 if widest <= 256 else 32)
        warps = 8 if padded_rows(rows) * widest > 64 * 128 else 4
        return TileConfig(rows, 64 if widest <= 256 else 32, 1, warps, 5 if rows > 64 else 3)
    if device.is_radeon:
        return TileConfig(min(rows, 16), 16, 1, 8, 1)
    index, options = problem.key_index, problem.options
    assert problem.grads is not None
    if device.is_amd and has_wide_loads(problem, problem.grads.out, problem.grads.d_out):
        # A wave has 512 registers, which leave room for a second stage in the plainest loop alone.
        runs = index.run_length > 1 and index.boxes is None and index.query_bits is None
        plain = runs and widest <= 128 and not (options.softcap or options.deterministic)
        rows = min(rows, 128 if widest <= 128 else 64 if widest <= 256 else 32)
        return TileConfig(rows, 32 if widest <= 256 else 16, 1, 4, 2 if plain else 1)
    rows = min(rows, 64 if widest <= 128 else 32 if widest <= 256 else 16)
    return TileConfig(rows, 32 if widest <= 256 else 16, 1, 4, 1)


class Stages(NamedTuple):
    """The tiles of the staged backward pass, which all have the same rows."""

    cells: TileConfig
    depth: int  # the channels of a step towards the cells
    values: TileConfig  # of dV
    keys: TileConfig  # of dQ and dK


def staged_config(problem: GatherProblem, device: Device) -> Stages:
    rows = min(problem.key_index.group_size * problem.group, 128)

    def tile(keys: int, stages: int, warps: int = 4 if rows <= 64 else 8) -> TileConfig:
        return TileConfig(rows, keys, 1, warps, stages)

    if device.is_hopper:  # with a gather in the loop, each buffer takes two stages
        return Stages(tile(128, 5), 32, tile(64, 3), tile(64, 5))
    if device.is_radeon:
        part = tile(32, 1, warps=8 if rows <= 32 else 16)
        return Stages(tile(64, 1, warps=8), 32, part, part)
    if device.is_amd:
        return Stages(tile(128, 2), 32, tile(32, 2, warps=4), tile(32, 1, warps=4))
    return Stages(tile(64, 2), 32, tile(32, 2), tile(32, 2))
