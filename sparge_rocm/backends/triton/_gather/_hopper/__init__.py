"""Sparse load on Hopper: a persistent Gluon kernel for groups of more than 64 rows.

It is the block-sparse kernel with another loader. The copy engine cannot gather, so a whole
warpgroup copies rows into the rings, from which two others attend.
"""

import torch

from sparge_rocm._streams import StreamCall, Tile
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._gather import _walk
from sparge_rocm.backends.triton._hopper._host import HAS_GLUON
from sparge_rocm.backends.triton._plan import Operand

if HAS_GLUON:
    from sparge_rocm.backends.triton._gather._hopper._kernel import attend_groups


def serves(call: StreamCall, device: Device) -> bool:
    streams, dim = call.streams, call.q.shape[3]
    if not (HAS_GLUON and device.is_hopper) or call.tile != Tile() or call.q_extra is not None:
        return False
    if streams.spans is None or streams.queries * call.group <= 64:
        return False
    if streams.cuts is not None and streams.records is None:
        return False
    return dim == call.v.shape[3] <= 128 and all(_walk.is_aligned(x, 8) for x in call[:3])


def tiling(call: StreamCall, device: Device) -> Tile:
    return Tile(rows=128, keys=128, splits=1)


def attend(
    call: StreamCall, device: Device, tile: Tile, out: torch.Tensor, lse: torch.Tensor
) -> None:
    jobs = _walk.count_programs(call, tile)
    device.launch(
        attend_groups,
        min(jobs, device.processors),
        *_walk.arguments(call, tile, lse.stride()),
        jobs,
        Operand.of(out),
        lse,
        RUN=call.streams.run,
        CHANNELS=call.q.shape[3],
        num_warps=4,
        maxnreg=168,
    )
