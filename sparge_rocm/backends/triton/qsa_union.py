"""The union of the keys that a group of queries lists, sorted and without duplicates.

A program marks each listed key in a bitmap. A key's place in the union is then the number of marks
before it, so nothing is sorted. The bitmap is reused for group after group.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import UnionProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.device import device_for, unsupported_device
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.backends.triton.launch import Launches, Recorder

_STEP = 1024
_PROGRAMS_PER_PROCESSOR = 4
_MAX_LISTED = 2**25  # a group's entries are counted in 32 bits


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    x = words.to(tl.uint32)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _entries(group: tl.tuple, cells: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys at these places of a group's rows, with -1 for any to skip, and their rows."""
    rows, row_stride, members, listed, seq_k = group
    member = (cells.to(tl.uint32) // listed.to(tl.uint32)).to(tl.int32)
    given = tl.load(
        rows + cells + member.to(tl.int64) * (row_stride - listed), member < members, -1
    )
    return tl.where((given >= 0) & (given < seq_k), given.to(tl.int32), -1), member


@triton.jit(do_not_specialize=["row_stride", "seq_q", "seq_k", "listed", "width"])
def qsa_union(
    indices: tl.tensor,
    bitmaps: tl.tensor,
    tallies: tl.tensor,
    keys: tl.tensor,
    query_bits: tl.tensor,
    groups: tl.tensor,
    row_stride: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    listed: tl.tensor,
    width: tl.tensor,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * tl.cdiv(seq_k, 32 * STEP) * STEP
    bitmap, tally, lanes = bitmaps + own, tallies + own, tl.arange(0, STEP)
    for index in range(tl.program_id(0), tl.cdiv(seq_q, QUERIES), tl.num_programs(0)):
        first, row = index * QUERIES, tl.cast(index, tl.int64)
        stop = tl.minimum(first + QUERIES, seq_q)
        group = (indices + row * QUERIES * row_stride, row_stride, stop - first, listed, seq_k)

        lowest, highest = tl.zeros([STEP], tl.int32) + seq_k, tl.full([STEP], -1, tl.int32)
        for start in range(0, (stop - first) * listed, STEP):
            key, _ = _entries(group, start + lanes)
            tl.atomic_or(bitmap + (key >> 5), 1 << (key & 31), key >= 0, "relaxed", "cta")
            lowest = tl.minimum(lowest, tl.where(key >= 0, key, seq_k))
            highest = tl.maximum(highest, key)
        tl.debug_barrier()

        # Each word moves to the tally, with the number of marks before it in the upper half.
        length = 0
        for start in range(tl.min(lowest) // (32 * STEP), (tl.max(highest) >> 5) // STEP + 1):
            marks = tl.load(bitmap + start * STEP + lanes, cache_modifier=".cg")  # past a stale L1
            counts = _count_bits(marks)
            before = (length + tl.cumsum(counts) - counts).to(tl.int64)
            tl.store(tally + start * STEP + lanes, before << 32 | marks.to(tl.uint32).to(tl.int64))
            tl.store(bitmap + start * STEP + lanes, 0)
            length += tl.sum(counts)
        for start in range(0, length, STEP):
            tl.store(query_bits + row * width + start + lanes, 0, start + lanes < length)
        tl.debug_barrier()

        for start in range(0, (stop - first) * listed, STEP):
            key, member = _entries(group, start + lanes)
            word = tl.load(tally + (key >> 5), key >= 0, 0)
            slot = (word >> 32).to(tl.int32) + _count_bits(word.to(tl.int32) & ~(-1 << (key & 31)))
            tl.store(keys + row * width + slot, key, key >= 0)
            tl.atomic_or(query_bits + row * width + slot, 1 << member, key >= 0, "relaxed", "cta")

        field = tl.arange(0, 8)
        fields = tl.where(field == 0, first, tl.where(field == 1, stop, length * (field == 4)))
        tl.store(groups + row * 5 + field, fields, field < 5)


def unsupported(problem: UnionProblem) -> str | None:
    indices = problem.indices
    if indices.shape[1] > _MAX_LISTED:
        return f"indices has {indices.shape[1]} columns; it takes up to {_MAX_LISTED}"
    return unsupported_device(indices.new_empty(0, dtype=torch.float16))  # only the device matters


def plan(problem: UnionProblem) -> Plan:
    device, groups = device_for(problem.indices), cdiv(len(problem.indices), problem.group_size)
    programs = min(groups, device.processors * _PROGRAMS_PER_PROCESSOR)
    bitmaps = Buffer((programs, cdiv(problem.seq_k, 32 * _STEP) * _STEP), torch.int32)
    buffers = {"bitmaps": bitmaps, "tallies": bitmaps._replace(dtype=torch.int64)}
    launches = Launches(device, buffers, _describe, Recorder).plan

    def run(
        problem: UnionProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        workspace[: bitmaps.nbytes].zero_()
        launches.run(problem, results, workspace)

    return launches._replace(run=run)


def _describe(recorder: Recorder[UnionProblem]) -> None:
    (indices, _, size, _), (keys, groups, query_bits) = recorder.problem, recorder.results
    (seq_q, listed), seq_k = indices.shape, recorder.late("seq_k")
    recorder.launch(
        qsa_union,
        len(recorder.buffers["bitmaps"]),
        *(indices, *recorder.buffers.values(), keys, query_bits, groups, indices.stride(0)),
        *(seq_q, seq_k, listed, Late(min, size * listed, seq_k)),
        QUERIES=size,
        STEP=_STEP,
    )
