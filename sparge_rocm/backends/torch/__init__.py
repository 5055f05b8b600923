"""Plain PyTorch: any device, float dtype and head size. It gathers the kept blocks only.

It allocates temporaries and reads the block counts on the host, so a graph cannot capture it.
"""

import torch

from sparge_rocm import _blocks, _tiles
from sparge_rocm._call import Backward, Call
from sparge_rocm.backends._workspace import Buffer, carve, total_bytes
from sparge_rocm.backends.torch._attend import attend_blocks
from sparge_rocm.backends.torch._backward import differentiate_blocks
from sparge_rocm.backends.torch._predict import block_stats, select_blocks
from sparge_rocm.backends.torch._tokens import refuse_capture

__all__: list[str] = []


def refusal(call: Call) -> str | None:
    return None


def workspace_bytes(call: Call) -> int:
    return total_bytes(_buffers(call))


def predict(call: Call, workspace: torch.Tensor) -> torch.Tensor:
    return _choose(call, workspace).clone()


def attend(call: Call, workspace: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    refuse_capture(call.q)
    lists, keep = call.rows, None
    if lists is None:
        keep = _choose(call, workspace)
        lists = _tiles.from_table(keep[..., None, :], _blocks.classify_all(call)[1][..., None, :])
    with torch.autocast(call.q.device.type, enabled=False):
        attend_blocks(call, lists, keep, out, lse)


def backward(problem: Backward) -> None:
    with torch.autocast(problem.out.device.type, enabled=False):
        differentiate_blocks(problem)


def _buffers(call: Call) -> dict[str, Buffer]:
    return {} if call.rows else {"keep": Buffer(call.map_shape, torch.bool)}


def _choose(call: Call, workspace: torch.Tensor) -> torch.Tensor:
    keep = carve(workspace, _buffers(call))["keep"]
    if call.keep is not None:
        for rows in _blocks.row_chunks(call):
            keep[:, :, rows] = call.keep[:, :, rows] & _blocks.classify(call, rows)[0]
        return keep
    with torch.autocast(call.q.device.type, enabled=False):
        select_blocks(call, block_stats(call), keep)
    return keep
