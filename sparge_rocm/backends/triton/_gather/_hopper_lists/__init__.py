"""Token-level selection on Hopper: a persistent Gluon kernel for wide heads, 64 rows at a time.

One program runs on each multiprocessor, in three roles of one warpgroup each. The first gathers
rows into a ring. The second holds Q and turns each tile of keys into weights. The third
multiplies the weights by the values.
"""

import torch

from sparge_rocm._call import count_blocks
from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather import _walk
from sparge_rocm.backends.triton._hopper._host import HAS_GLUON
from sparge_rocm.backends.triton._plan import Operand

if HAS_GLUON:
    from sparge_rocm.backends.triton._gather._hopper_lists._kernel import attend_lists

_TILE = Tile(rows=64, keys=64, splits=1)
_WIDTHS = (128, 256, 512)
_EXTRA = 64
_RING_CHANNELS = 1728  # 216 KiB, which leaves room for Q's extra channels and the small arrays
_MIN_SLOTS, _MAX_SLOTS = 3, 5
_MIN_STEPS = 2


def serves(call: StreamCall, device: Device) -> bool:
    streams = call.streams
    if not (HAS_GLUON and device.is_hopper) or call.tile != Tile() or call.softcap:
        return False
    if streams.run != 1 or streams.records is not None or not _is_faster(call):
        return False
    extra = call.q.shape[3] - _width(call) + (0 if call.q_extra is None else call.q_extra.shape[3])
    if _width(call) not in _WIDTHS or call.v.shape[3] not in _WIDTHS or extra not in (0, _EXTRA):
        return False
    return _slots(call) >= _MIN_SLOTS and all(map(_walk.is_aligned, call[:5]))


def tiling(call: StreamCall, device: Device) -> Tile:
    """Streams are split only as far as there are idle processors."""
    if call.streams.spans is not None:
        return _TILE
    steps = count_blocks(call.streams.starts.shape[3], _TILE.keys)
    most = max(1, device.processors // _walk.count_programs(call, _TILE))
    return _TILE._replace(splits=count_blocks(steps, max(count_blocks(steps, most), _MIN_STEPS)))


def attend(
    call: StreamCall, device: Device, tile: Tile, out: torch.Tensor, lse: torch.Tensor
) -> None:
    jobs = _walk.count_programs(call, tile) * tile.splits
    device.launch(
        attend_lists,
        min(jobs, device.processors),
        *_walk.arguments(call, tile, lse.stride()),
        tile.splits,
        Operand.of(out),
        lse,
        jobs,
        DIM=_width(call),
        V_DIM=call.v.shape[3],
        TAIL=call.q.shape[3] != _width(call),
        V_IS_K=_shares(call),
        SLOTS=_slots(call),
        num_warps=4,
        maxnreg=168,
    )


def _is_faster(call: StreamCall) -> bool:
    """Here 16 rows cost as much as 64, so at narrow heads the portable kernel keeps up."""
    streams = call.streams
    is_sparse_load = streams.spans is not None and streams.cuts is None
    return not is_sparse_load and (call.widest > 256 or streams.queries * call.group > 16)


def _width(call: StreamCall) -> int:
    """Of q and k, without the 64 channels that may follow a power of two, as in 576."""
    return call.q.shape[3] & ~_EXTRA


def _shares(call: StreamCall) -> bool:
    return call.v_is_k and call.v.shape[3] == _width(call)


def _slots(call: StreamCall) -> int:
    channels = _width(call) + _EXTRA + (0 if _shares(call) else call.v.shape[3])
    return min(_RING_CHANNELS // channels, _MAX_SLOTS)
