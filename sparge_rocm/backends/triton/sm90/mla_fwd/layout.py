"""How the work and shared memory are divided."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.gather.common import Job
from sparge_rocm.backends.triton.sm90 import ring_buffer

TILE = gl.constexpr(64)
"""Rows in a job, keys in a tile, and extra channels."""

STRIP = gl.constexpr(128)
"""Output channels in one accumulator."""

MAX_STRIPS = gl.constexpr(3)
"""As many as one warpgroup's registers hold. A fourth falls to the warpgroup that has Q."""


@gluon.constexpr_function
def is_wide(channels: int) -> bool:
    return bool(channels > MAX_STRIPS.value * STRIP.value)


class Work(NamedTuple):
    params: Any
    jobs: Any  # counting each split of a split list
    num_splits: Any


class Slots(NamedTuple):
    """The ring's memory. A job passes its Q through it first, and then its tiles of keys."""

    k: Any
    v: Any  # may be `k`
    strips: Any  # `v` again, cut every STRIP channels
    pe: Any  # the extra channels until the scores are known, and then the weights
    masks: Any  # for each key, its query bits; or without any, 0.0, and -inf if it is skipped
    rescales: Any  # for each row, the factor for the output so far


@gluon.jit
def split_at(index: gl.tensor, work: Work) -> tuple[Job, gl.tensor]:
    """A job with only its split of the list, and the batch item of its results."""
    job, split = gather.job_at(index // work.num_splits, work.params, 1), index % work.num_splits
    share = gl.cdiv(job.slots, work.num_splits * TILE) * TILE
    before = split * share
    offset, slots = job.offset + before, gl.minimum(job.slots - before, share)
    own = Job(job.batch, job.kv_head, job.first, job.stop, job.top, offset, 0, slots, job.limit)
    return own, job.batch * work.num_splits + split


@gluon.jit
def after(ring: ring_buffer.Ring, n: gl.tensor) -> gl.tensor:
    """The next item. The ring has a power of two of barriers, and skips those without memory.

    Given a remainder by 3 instead, the compiler keeps a register for every address in a slot.
    """
    last = ring_buffer.slot_of(ring, n) == ring.data.k.shape[0] - 1
    return gl.where(last, n | (ring.filled.shape[0] - 1), n) + 1
