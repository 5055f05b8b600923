"""How the portable forward kernel divides its work, on each kind of GPU."""

import triton

from sparge_rocm._core.options import Options, TileConfig
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import is_aligned

_SPILLS_SOONER = not triton.__version__.startswith("3.6.")
"""Triton 3.7 cannot keep 128 x 64 in 256 registers. In the timing model 128 x 32 is as fast."""


def tile_config(recorder: BlockRecorder, options: Options, listed: bool) -> TileConfig:
    """Compute tiles subdivide the pattern's blocks. A tile's rows vote on PV-skip together.

    A tile that is not `listed` may hold a single query's heads, and is better short.
    """
    device, rows, widest = recorder.device, min(options.block_m, 128), _widest(recorder)
    if device.is_radeon:
        return TileConfig(*_radeon_tile(recorder, options, rows), 1, 8, 1)
    if device.is_amd:
        return TileConfig(*_amd_tile(recorder, options, rows), 1, 4, 1)
    if options.skips:
        stages = 2 if device.is_hopper and widest <= 128 else 1
        return TileConfig(rows, options.block_n, 1, rows // 16, stages)
    if widest > 128 and device.is_hopper and not _pads_to_256(recorder):
        return TileConfig(rows, options.block_n, 1, rows // 16, 2)
    if widest > 128:
        return TileConfig(64, 32, 1, 4, 2)
    if listed and (widest <= 64 or recorder.stages.int8_qk):
        return TileConfig(rows, 64, 1, 4, 2)
    if listed and device.is_hopper and rows == 128:
        return TileConfig(128, options.block_n, 1, 8, 3)
    return TileConfig(64, 64, 1, 4, 2 + device.is_hopper)  # other cards may have under 100 KiB


def pairs_waves(recorder: BlockRecorder, options: Options) -> bool:
    """Whether a wave can do with 256 registers, so that each SIMD of an Instinct runs two."""
    is_lean = not (_pads_to_256(recorder) or options.skips)
    return recorder.device.is_instinct and is_lean and all(map(is_aligned, recorder.inputs))


def _amd_tile(recorder: BlockRecorder, options: Options, rows: int) -> tuple[int, int]:
    """For 64 KiB of LDS and four waves, since more would halve each one's registers."""
    if _pads_to_256(recorder):
        return (32, options.block_n) if options.skips else (64, 32)
    if options.skips:
        return rows if _widest(recorder) <= 64 else 64, options.block_n
    # Each of these takes registers, which a smaller tile gives back. So does widening fp8, and
    # twice over in a format that the device lacks.
    burdens = (_widest(recorder) > 128) + bool(options.softcap)
    if (k := recorder.inputs[1]).itemsize == 1:
        burdens += 1 if k.dtype == recorder.device.fp8 else 2
    is_tight = burdens > 0 or (_SPILLS_SOONER and _widest(recorder) > 64)
    return rows if burdens < 2 else 64, 32 if is_tight else 64


def _radeon_tile(recorder: BlockRecorder, options: Options, rows: int) -> tuple[int, int]:
    """For eight waves, each with room for 16 rows. RDNA 3 holds every operand twice."""
    widest = _widest(recorder)
    if options.skips:
        return rows if widest <= 64 else 64, options.block_n
    if widest > 128:
        rows = 16 if recorder.device.name.startswith("gfx11") else 64
    return rows, 32 if widest <= 64 else 16


def _widest(recorder: BlockRecorder) -> int:
    return max(recorder.problem.head_dim, recorder.channels_v)


def _pads_to_256(recorder: BlockRecorder) -> bool:
    """Either product. That of Q and K takes up to 192 channels as 128 + 64."""
    return recorder.problem.head_dim > 192 or recorder.channels_v > 128
