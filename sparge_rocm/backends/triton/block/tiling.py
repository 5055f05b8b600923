"""How the portable kernels divide their work, on each kind of GPU."""

import triton

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.options import Options, TileConfig
from sparge_rocm.backends.triton.block.plan import BlockRecorder, padded
from sparge_rocm.backends.triton.common import is_aligned
from sparge_rocm.backends.triton.device import SPILLS_SOONER, Device

_SCHEDULES_FOR_ILP = triton.__version__.startswith("3.9.")
"""There LLVM's iterative scheduler fits 128 x 64 again, and saves a sixth of modelled cycles."""


def tile_config(recorder: BlockRecorder, options: Options, listed: bool) -> TileConfig:
    """Compute tiles subdivide the pattern's blocks. A tile's rows vote on PV-skip together.

    A tile that is not `listed` may hold a single query's heads, and is better short.
    """
    device, rows, widest = recorder.device, min(options.block_m, 128), _widest(recorder)
    if device.is_radeon:
        return _radeon_tile(recorder, options, rows)
    if listed and _takes_whole_blocks(recorder, options):
        return TileConfig(rows, options.block_n, 1, 4, 1)
    if device.is_amd:
        return TileConfig(*_amd_tile(recorder, options, rows, listed), 1, 4, 1)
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


def narrow_tiles(recorder: BlockRecorder, options: Options, tile: TileConfig) -> tuple[int, int]:
    """The keys of a masked tile and of a pooled one. Paired waves would need scratch for more."""
    if not pairs_waves(recorder, options):
        return tile.tile_n, tile.tile_n
    return 32, 32 if recorder.device.is_gfx950 and options.quant == "int8" else tile.tile_n


def launch_options(recorder: BlockRecorder, options: Options) -> dict[str, object]:
    """What Triton is told of the forward kernel, beside its tile."""
    if not pairs_waves(recorder, options):
        return {}
    told: dict[str, object] = {"waves_per_eu": 2}
    if _SCHEDULES_FOR_ILP:
        told["llvm_fn_attrs"] = "amdgpu-sched-strategy=iterative-ilp"
    if recorder.device.is_gfx942:  # gfx950 warns of it
        told["kpack"] = 2
    return told


def depth_of(recorder: BlockRecorder, options: Options) -> int:
    """`Device.depth`. A call that is not plain has less room for Q, and PV-skip has none."""
    burden = 1 if _is_plain(recorder, options) else 2
    return recorder.device.depth(padded(_widest(recorder)) * (8 if options.skips else burden))


def pairs_backward_waves(recorder: BlockRecorder, lut: BlockLut) -> bool:
    """Whether each SIMD of a gfx950 can run two waves, which load full tiles one step ahead.

    With a Triton that spills sooner, the tiles that fit are slower in the timing model.
    """
    is_lean = max(recorder.dim, recorder.channels_v) <= 128 and not recorder.softcap
    is_lean &= lut.bitmasks is None and not SPILLS_SOONER
    operands = (*recorder.inputs, recorder.grads.d_out)
    return recorder.device.is_gfx950 and is_lean and all(map(is_aligned, operands))


def backward_tile_config(
    device: Device, dim: int, block: int, by_key: bool, paired: bool
) -> TileConfig:
    """`tile_m` tokens of the owner's block meet `tile_n` of the other side's in each step."""
    block = min(block, 128)
    if device.is_radeon:
        return TileConfig(4096 // dim if by_key else min(block, 8192 // dim), 16, 1, 8, 1)
    if paired and by_key and dim > 64:
        return TileConfig(64, 16, 1, 4, 2)
    if paired:
        return TileConfig(block, 32, 1, 4, 2)
    if device.is_amd and by_key and dim > 128 and SPILLS_SOONER:
        return TileConfig(32, 16, 1, 4, 1)
    if device.is_amd:
        return TileConfig(block if dim <= 128 else 32 if by_key else 64, 32, 1, 4, 1)
    if not device.is_hopper:  # other cards may have under 100 KiB of shared memory
        return TileConfig(32 if dim > 128 else 64, 32, 1, 4, 2)
    if dim > 128:
        return TileConfig(64, 32, 1, 8 if by_key else 4, 2)
    return TileConfig(128, 64, 1, 8, 3) if by_key and block == 128 else TileConfig(64, 64, 1, 4, 2)


def _takes_whole_blocks(recorder: BlockRecorder, options: Options) -> bool:
    """On gfx950, where 128 keys of K take as few registers as 64 do at head size 128."""
    is_light = _widest(recorder) <= 64 or options.quant == "int8"
    is_plain = is_light and _is_plain(recorder, options) and not SPILLS_SOONER
    return recorder.device.is_gfx950 and is_plain and pairs_waves(recorder, options)


def _is_plain(recorder: BlockRecorder, options: Options) -> bool:
    """With no soft cap, no fp8 cache and no narrow loads."""
    is_wide = recorder.inputs[1].itemsize == 2 and all(map(is_aligned, recorder.inputs))
    return is_wide and not options.softcap


def _amd_tile(
    recorder: BlockRecorder, options: Options, rows: int, listed: bool
) -> tuple[int, int]:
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
    has_room = not SPILLS_SOONER or (_SCHEDULES_FOR_ILP and listed and recorder.ragged is None)
    is_tight = burdens > 0 or (not has_room and _widest(recorder) > 64)
    return rows if burdens < 2 else 64, 32 if is_tight else 64


def _radeon_tile(recorder: BlockRecorder, options: Options, rows: int) -> TileConfig:
    """A wave has room for 16 rows of 128 channels, or of a few if it takes a block's keys."""
    widest = _widest(recorder)
    if options.skips and widest > 128:
        return TileConfig(16, options.block_n, 1, 8, 1)
    if options.skips:
        return TileConfig(*_amd_tile(recorder, options, rows, True), 1, 32, 1)
    if depth_of(recorder, options):  # Q is loaded again for each tile of keys
        return TileConfig(64, 64 if widest <= 128 else 32, 1, 16, 1)
    return TileConfig(rows if widest <= 128 else 64, 32 if widest <= 64 else 16, 1, 8, 1)


def _widest(recorder: BlockRecorder) -> int:
    return max(recorder.problem.head_dim, recorder.channels_v)


def _pads_to_256(recorder: BlockRecorder) -> bool:
    """Either product. That of Q and K takes up to 192 channels as 128 + 64."""
    return recorder.problem.head_dim > 192 or recorder.channels_v > 128
