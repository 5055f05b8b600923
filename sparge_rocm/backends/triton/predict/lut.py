"""From a row of the block mask to its list in the LUT."""

import torch
import triton
import triton.language as tl

from sparge_rocm.backends.triton.block.plan import GEOMETRY, BlockRecorder
from sparge_rocm.backends.triton.common import split_index
from sparge_rocm.backends.triton.predict.topk import CHUNK
from sparge_rocm.backends.triton.predict.visible import Reach, classify, in_window, reach_of
from sparge_rocm.backends.triton.request import Request, request_at

_MAP_STRIDES = ("map_batch", "map_head", "map_row")


def lut_buffers(recorder: BlockRecorder) -> tuple[torch.Tensor | None, ...]:
    """What `write_list` writes. They are None where a problem only predicts."""
    names = ("indices", "counts", "filled", "work_counter")
    return tuple(None if recorder.problem.v is None else recorder.buffers.get(x) for x in names)


def list_given_blocks(recorder: BlockRecorder) -> None:
    problem = recorder.problem
    recorder.launch(
        build_lut,
        recorder.rows,
        problem.block_mask,
        *((0, 0, 0) if problem.block_mask is None else problem.block_mask.stride()[:3]),
        *lut_buffers(recorder),
        problem.key_mask,
        recorder.buffers.get("key_counts"),
        *recorder.geometry,
        BLOCK_M=problem.options.block_m,
        BLOCK_N=problem.options.block_n,
        num_warps=1,
    )


@triton.jit(do_not_specialize=(*GEOMETRY, *_MAP_STRIDES))
def build_lut(
    block_mask: tl.tensor,
    map_batch: tl.int64,
    map_head: tl.int64,
    map_row: tl.int64,
    indices: tl.tensor,
    counts: tl.tensor,
    filled: tl.tensor,
    work_counter: tl.tensor,
    key_mask: tl.tensor,
    key_counts: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, BLOCK_M))
    request = request_at(None, batch, seq_q, seq_k, min_offset, max_offset)
    reach = reach_of(
        request, block * BLOCK_M, (block + 1) * BLOCK_M, key_mask, mask_stride, BLOCK_N
    )
    if block_mask is not None:
        block_mask += batch * map_batch + head * map_head + block * map_row
    write_list(
        *(tl.program_id(0).to(tl.int64), block_mask, indices, counts, filled, work_counter),
        *(reach, key_counts, request, tl.cdiv(seq_k, BLOCK_N)),
        BLOCK_N,
    )


@triton.jit
def write_list(
    index: tl.tensor,
    row: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    filled: tl.tensor,
    work_counter: tl.tensor,
    reach: Reach,
    key_counts: tl.tensor,
    request: Request,
    blocks_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row's full tiles, its masked ones, then pooled ones. `row=None` keeps all."""
    entries, listed, batch = indices + index * blocks_k, 0, request.batch
    for masked in range(2):
        for start in range(reach.start, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, full = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            wanted = visible & (full != (masked == 1))
            if row is not None:
                wanted = tl.load(row + columns, wanted, 0) != 0
            listed = _append(entries, listed, columns, wanted)
        tl.store(counts + 3 * index + masked, listed)
    if filled is not None:
        # A listed pooled tile holds a dropped block, so the row has room for it.
        for start in range(reach.start // 32 * 32, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            wanted = (
                visible & (columns >= reach.start) & in_window(reach, columns, request, BLOCK_N)
            )
            dropped = (tl.load(row + columns, wanted, 1) == 0).to(tl.int32)
            words = tl.sum((dropped << columns % 32).reshape(CHUNK // 32, 32), 1)
            pooled = start // 32 + tl.arange(0, CHUNK // 32)
            tl.store(filled + index * tl.cdiv(blocks_k, 32) + pooled, words, words != 0)
            listed = _append(entries, listed, pooled, words != 0)
    tl.store(counts + 3 * index + 2, listed)
    if work_counter is not None:  # of a persistent forward kernel, which saves it a launch
        tl.store(work_counter, 0, index == 0)


@triton.jit
def _append(
    entries: tl.tensor, length: tl.tensor, items: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    tl.store(entries + length + tl.cumsum(wanted.to(tl.int32)) - 1, items, wanted)
    return length + tl.sum(wanted.to(tl.int32))
