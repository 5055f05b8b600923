"""Find the heads that attend by position, which no sorting by content would improve."""

import triton
import triton.language as tl

from sparge_rocm._core import regrouping
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.regroup.samples import SAMPLES, load_sample, sample_addresses
from sparge_rocm.backends.triton.tiles import stepped_products

_ROWS = tl.constexpr(64)
TILES = tl.constexpr(regrouping.SKETCH_SAMPLES // _ROWS.value)
_BAND, _SHARE = tl.constexpr(regrouping.LOCAL_BAND), tl.constexpr(regrouping.LOCAL_SHARE)


def run(recorder: BlockRecorder) -> None:
    """Write the buffer "band_masses"."""
    problem = recorder.problem
    recorder.launch(
        measure_bands,
        problem.batch * problem.heads_k * TILES.value,
        *(recorder.buffers["samples"], recorder.buffers["band_masses"], problem.options.scale),
        recorder.buffers["counts"],
        *(problem.batch * problem.heads_q, problem.heads_q // problem.heads_k),
        DIM=recorder.dim,
        DEPTH=recorder.device.depth(recorder.dim),
        num_warps=8 if recorder.device.is_radeon else 4,
        num_stages=1,
    )


@triton.jit
def is_local(band_masses: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """`kv_head` counts over the whole batch."""
    masses = tl.load(band_masses + kv_head.to(tl.int64) * TILES + tl.arange(0, TILES))
    return tl.sum(masses) >= _SHARE * SAMPLES


@triton.jit(do_not_specialize=("first_keys", "group"))
def measure_bands(
    samples: tl.tensor,
    band_masses: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,
    first_keys: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The mass that a tile of sampled queries gives to the sampled keys near them."""
    kv_head = (tl.program_id(0) // TILES).to(tl.int64)
    rows = tl.program_id(0) % TILES * _ROWS + tl.arange(0, _ROWS)
    own = samples + kv_head * group * SAMPLES * DIM
    if DEPTH:
        queries = sample_addresses(own, group, rows, DIM, DEPTH)
    else:
        queries = load_sample(own, group, rows, DIM)
    # Each sampled key stands for so many, but for the one at the query's own place.
    stands_for = tl.maximum(tl.load(counts + first_keys + kv_head) / SAMPLES, 1.0)
    row_max = tl.full([_ROWS], softmax.LOWEST, tl.float32)
    near, whole = tl.zeros([_ROWS], tl.float32), tl.zeros([_ROWS], tl.float32)
    for start in range(0, SAMPLES, _ROWS):
        columns = start + tl.arange(0, _ROWS)
        other = samples + (first_keys + kv_head) * SAMPLES * DIM
        if DEPTH:
            keys = sample_addresses(other, 1, columns, DIM, DEPTH)
            scores = stepped_products(queries, None, keys, None, DIM)
        else:
            scores = tl.dot(queries, load_sample(other, 1, columns, DIM).T)
        weights, rescale, row_max = softmax.online_softmax(
            scores, softmax.max_of(scores), scale * softmax.LOG2_E, row_max, 0
        )
        apart = tl.abs(rows[:, None] - columns[None, :])
        weights = tl.where(apart == 0, weights / stands_for, weights)
        near = near * rescale + tl.sum(tl.where(apart <= _BAND, weights, 0.0), 1)
        whole = whole * rescale + tl.sum(weights, 1)
    tl.store(band_masses + tl.program_id(0), tl.sum(near / whole))
