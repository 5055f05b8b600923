"""Ring buffers in shared memory, through which producers hand consumers their work.

The copy engine fills them with tiles. It cannot gather, so for scattered rows threads do.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)


class Ring(NamedTuple):
    """Item n lives in slot n % slots. One writer fills it, and every reader releases it."""

    data: Any
    filled: Any
    released: Any


class GatheredRing(NamedTuple):
    """A `Ring` whose data threads write, so the tensor cores see it only after a fence."""

    data: Any
    filled: Any
    released: Any
    marker: Any  # a kernel tells tuples apart only by their length


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(made.index(slot), count=ARRIVALS)
    return made


@gluon.jit
def allocate_tiles(
    descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr, TIMES: gl.constexpr = 1
) -> gl.shared_memory_descriptor:
    """Each has TIMES the rows of the descriptor's."""
    ROWS: gl.constexpr = descriptor.block_shape[2] * TIMES
    COLUMNS: gl.constexpr = descriptor.block_shape[3]
    return gl.allocate_shared_memory(
        descriptor.dtype, [SLOTS, 1, 1, ROWS, COLUMNS], descriptor.layout
    )


@gluon.jit
def make_ring(
    data: gl.shared_memory_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr
) -> Ring:
    return Ring(data, barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def slot_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // ring.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_for_room(ring: Ring, n: gl.tensor) -> None:
    mbarrier.wait(ring.released.index(slot_of(ring, n)), _lap(ring, n) ^ 1)


@gluon.jit
def wait_for_item(ring: Ring, n: gl.tensor) -> None:
    mbarrier.wait(ring.filled.index(slot_of(ring, n)), _lap(ring, n))


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    gl.thread_barrier()  # one thread arrives for all of the role's warps
    mbarrier.arrive(ring.released.index(slot_of(ring, n)))


@gluon.jit
def pass_over(ring: Ring, n: gl.tensor) -> None:
    wait_for_item(ring, n)  # or this release could count towards the slot's previous item
    release(ring, n)


@gluon.jit
def as_matrix(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def put_tile(
    ring: Ring,
    n: gl.tensor,
    descriptor: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    block: gl.tensor,
) -> None:
    wait_for_room(ring, n)
    slot = slot_of(ring, n)
    mbarrier.expect(ring.filled.index(slot), descriptor.block_type.nbytes)
    corner = [batch, head, block * descriptor.block_shape[2], 0]
    tma.async_copy_global_to_shared(
        descriptor, corner, ring.filled.index(slot), ring.data.index(slot)
    )


@gluon.jit
def get_tile(ring: Ring, n: gl.tensor) -> gl.shared_memory_descriptor:
    wait_for_item(ring, n)
    if len(ring) == 4:  # a GatheredRing
        fence_async_shared()
    return as_matrix(ring.data.index(slot_of(ring, n)))


@gluon.jit
def allocate_words(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for the integers that go with a ring's items."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_words(words: gl.shared_memory_descriptor, slot: gl.tensor, fields: gl.tuple) -> None:
    """One warp writes a slot's tuple of integers, ahead of its arrival on `filled`."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    for i in gl.static_range(len(fields)):
        words.index(slot * len(fields) + i).store(gl.full([1], fields[i], gl.int32, layout))
    gl.thread_barrier()


@gluon.jit
def read_word(words: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return words.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()


@gluon.jit
def stage(staging: gl.shared_memory_descriptor, x: gl.tensor) -> None:
    """Leave a matrix where the copy engine can take it, once the last one has gone."""
    tma.store_wait(0)
    gl.thread_barrier()
    as_matrix(staging).store(x.to(staging.dtype))
    fence_async_shared()
    gl.thread_barrier()


COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""Eight threads move 128 bytes of a row."""

ROWS = gl.constexpr(gl.SliceLayout(1, COPY.value))


@gluon.jit
def cells(
    rows: gl.tensor, real: gl.tensor, DIM: gl.constexpr, CHANNELS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """From the address of each row, the addresses of DIM channels and their mask."""
    channels, inside = gl.arange(0, DIM, gl.SliceLayout(0, COPY))[None, :], real[:, None]
    if CHANNELS < DIM:
        inside &= channels < CHANNELS
    return rows[:, None] + channels, inside


@gluon.jit
def copy(
    tile: gl.shared_memory_descriptor, rows: gl.tensor, real: gl.tensor, CHANNELS: gl.constexpr
) -> None:
    """Rows that are not real are not read, and arrive as zeros."""
    sources, inside = cells(rows, real, tile.shape[1], CHANNELS)
    async_copy.async_copy_global_to_shared(tile, sources, inside, ".cg")


@gluon.jit
def make_gathered_ring(
    data: gl.shared_memory_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr
) -> GatheredRing:
    """Every arrival is counted in advance, so that no slot can be full while a copy is queued."""
    filled, released = barriers(SLOTS, 128 + 1), barriers(SLOTS, READERS)
    return GatheredRing(data, filled, released, True)


@gluon.jit
def publish(ring: Ring, n: gl.tensor) -> None:
    """The slot counts as filled once every thread's stores and copies have landed."""
    filled = ring.filled.index(slot_of(ring, n))
    async_copy.mbarrier_arrive(filled, increment_count=False)
    gl.thread_barrier()
    mbarrier.arrive(filled)


@gluon.jit
def drain() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)
