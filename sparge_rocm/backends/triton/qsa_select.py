"""Score the blocks of QSA's indexer, and find each query's best without sorting them all."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import MAX_SCORES, NOT_FINITE, IndexerProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.device import device_for, unsupported_device
from sparge_rocm.backends.triton.launch import Launches, Recorder
from sparge_rocm.backends.triton.tiles import stepped_products

_INFINITY = tl.constexpr(NOT_FINITE)
_STEP = 1024
_PROGRAMS_PER_PROCESSOR = 4


@triton.jit(do_not_specialize=["rows", "blocks"])
def score_blocks(
    q: tl.tensor,
    keys: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, BLOCK_M)
    top, left = tl.program_id(0) % row_tiles * BLOCK_M, tl.program_id(0) // row_tiles * BLOCK_N
    bottom = tl.minimum(top + BLOCK_M, rows) - 1
    if (left >= tl.load(stops + bottom)) | (left + BLOCK_N <= tl.load(firsts + top)):
        return
    row, block = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    bits = _score(q, keys, row, block, rows, blocks, HEADS, CHANNELS, DIM, DEPTH)
    pitch = tl.cdiv(blocks, BLOCK_N) * BLOCK_N
    tl.store(scores + row * pitch + block, bits, row < rows)


@triton.jit
def _score(
    q: tl.tensor,
    keys: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile of scores as their bits, which have the same order, since none is negative."""
    channel = tl.arange(0, DEPTH if DEPTH else DIM)
    if DEPTH:
        sources = keys + block.T.to(tl.int64) * CHANNELS + channel[None, :]
    else:
        sources = keys + block.to(tl.int64) * CHANNELS + channel[:, None]
        pooled = tl.load(sources, (block < blocks) & (channel[:, None] < CHANNELS), 0)
    total = tl.zeros([row.shape[0], block.shape[1]], tl.float32)
    for head in range(HEADS):
        query = q + (row * HEADS + head) * CHANNELS + channel[None, :]
        if DEPTH:
            real_rows, real_blocks = (row < rows).ravel(), (block < blocks).ravel()
            products = stepped_products(query, real_rows, sources, real_blocks, CHANNELS)
        else:
            inside = (row < rows) & (channel[None, :] < CHANNELS)
            products = tl.dot(tl.load(query, inside, 0), pooled)
        total += tl.maximum(products, 0.0, tl.PropagateNan.ALL)
    return tl.minimum(total.to(tl.int32, bitcast=True) & 0x7FFFFFFF, _INFINITY)


@triton.jit
def _load_scores(
    scores: tl.tensor, block: tl.tensor, first: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    return tl.load(scores + block, (block >= first) & (block < stop), -1)


@triton.jit(do_not_specialize=["pitch", "kept"])
def pick_blocks(
    scores: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    ranks: tl.tensor,
    pitch: tl.tensor,
    kept: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    _pick(scores + row * pitch, 0, firsts, stops, ranks, row, kept, STEP)


@triton.jit(do_not_specialize=["rows", "room", "kept"])
def rank_blocks(
    q: tl.tensor,
    keys: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    scores: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    room: tl.tensor,
    kept: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Both steps, for ranges among many more blocks, which only the device knows.

    A program has `room` for at least one row's scores, and takes as many rows at a time as fit.
    """
    scores += tl.program_id(0).to(tl.int64) * room
    for start in range(tl.program_id(0) * BLOCK_M, rows, tl.num_programs(0) * BLOCK_M):
        end = tl.minimum(start + BLOCK_M, rows)
        first, stop = tl.load(firsts + start).to(tl.int32), tl.load(stops + end - 1).to(tl.int32)
        pitch = tl.maximum(stop - first, 1)
        for top in range(start, end, room // pitch):
            bottom, row = tl.minimum(top + room // pitch, end), top + tl.arange(0, BLOCK_M)[:, None]
            for left in tl.range(first, stop, BLOCK_N, num_stages=1):
                block = left + tl.arange(0, BLOCK_N)[None, :]
                bits = _score(q, keys, row, block, bottom, stop, HEADS, CHANNELS, DIM, DEPTH)
                places = (row - top) * pitch + (block - first)
                tl.store(scores + places, bits, (row < bottom) & (block < stop))
            tl.debug_barrier()
            for i in range(top, bottom):
                own = scores + (i - top) * pitch
                _pick(own, first, firsts, stops, ranks, i, kept, STEP)
            tl.debug_barrier()


@triton.jit
def _pick(
    scores: tl.tensor,
    origin: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    ranks: tl.tensor,
    row: tl.tensor,
    kept: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Write the ranks of a row, whose `scores` start at block `origin`."""
    first = tl.load(firsts + row).to(tl.int32) - origin
    stop = tl.load(stops + row).to(tl.int32) - origin

    # Raise a bar, two bits a pass, while at least `kept` scores still reach it.
    bar, reaching, above, shift = 0, stop - first, 0, 29
    while (reaching > kept) & (shift > -2):
        rung = 1 << tl.maximum(shift, 0)
        low = tl.zeros([STEP], tl.int32)
        middle, high = low, low
        for start in range(first, stop, STEP):
            excess = _load_scores(scores, start + tl.arange(0, STEP), first, stop) - bar
            low += excess >= rung
            middle += excess >= 2 * rung
            high += excess >= 3 * rung
        for index in tl.static_range(3):
            count = tl.sum((low, middle, high)[index])
            bar += tl.where(count >= kept, rung, 0)
            reaching = tl.where(count >= kept, count, reaching)
            above = tl.where(count < kept, tl.maximum(above, count), above)
        shift -= 2

    taken, ties_left = 0, kept - above
    for start in range(first, stop, STEP):
        block = start + tl.arange(0, STEP)
        bits = _load_scores(scores, block, first, stop)
        tied = (bits == bar).to(tl.int32)
        take = ((bits > bar) | ((bits == bar) & (tl.cumsum(tied) <= ties_left))).to(tl.int32)
        rank = (bits.to(tl.int64) << 32) + (0x7FFFFFFF - origin - block)
        tl.store(ranks + row.to(tl.int64) * kept + taken + tl.cumsum(take) - 1, rank, take != 0)
        taken += tl.sum(take)
        ties_left -= tl.sum(tied)


def unsupported(problem: IndexerProblem) -> str | None:
    if problem.q.shape[2] > 256:
        return f"the head size is {problem.q.shape[2]}; it takes up to 256"
    return unsupported_device(problem.q)


def plan(problem: IndexerProblem) -> Plan:
    """Each chunk of a sequence sees more blocks than the last, so it sizes its own scores."""
    device, dim = device_for(problem.q), max(16, triton.next_power_of_2(problem.q.shape[2]))
    block_m, block_n = (64, 128) if dim <= 128 else (32, 64)
    depth = device.depth(4 * dim)  # a wave has several tiles of both operands
    settings = {"num_warps": 4, "num_stages": 2}
    if device.is_radeon:
        settings = {"num_warps": 8, "num_stages": 1}

    def in_two_steps(recorder: Recorder[IndexerProblem]) -> None:
        (q, keys, firsts, stops, _), (ranks,) = recorder.problem, recorder.results
        scores = recorder.buffers["scores"]
        (rows, heads, channels), pitch = q.shape, scores.shape[1]
        recorder.launch(
            score_blocks,
            cdiv(rows, block_m) * (pitch // block_n),
            *(q, keys, firsts, stops, scores, rows, len(keys)),
            *(heads, channels, dim, depth, block_m, block_n),
            **settings,
        )
        recorder.launch(
            pick_blocks, rows, scores, firsts, stops, ranks, pitch, ranks.shape[1], _STEP
        )

    def in_one_step(recorder: Recorder[IndexerProblem]) -> None:
        (q, keys, firsts, stops, _), (ranks,) = recorder.problem, recorder.results
        scores = recorder.buffers["scores"]
        recorder.launch(
            rank_blocks,
            len(scores),
            *(q, keys, firsts, stops, scores, ranks, len(q), scores.shape[1], ranks.shape[1]),
            *(*q.shape[1:], dim, depth, block_m, block_n, _STEP),
            **settings,
        )

    def run(problem: IndexerProblem, results: Sequence[torch.Tensor], _: torch.Tensor) -> None:
        rows, blocks = len(problem.q), len(problem.keys)
        describe, shape = in_two_steps, (rows, cdiv(blocks, block_n) * block_n)
        if rows * blocks > MAX_SCORES:
            most = min(cdiv(rows, block_m), device.processors * _PROGRAMS_PER_PROCESSOR)
            programs = min(most, max(device.processors, MAX_SCORES // blocks))
            describe, shape = in_one_step, (programs, max(blocks, MAX_SCORES // programs))
        scores = Buffer(shape, torch.int32)
        workspace = problem.q.new_empty(scores.nbytes, dtype=torch.uint8)
        results[0].fill_(-1)
        Launches(device, {"scores": scores}, describe, Recorder).run_once(
            problem, results, workspace
        )

    return Plan(0, run)
