"""How a Gluon warpgroup gathers rows into a ring. Hopper's copy engine cannot, so threads do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from sparge_rocm.backends.triton._hopper import _rings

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
def make_ring(
    data: gl.shared_memory_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr
) -> _rings.GatheredRing:
    """Every arrival is counted in advance, so that no slot can be full while a copy is queued."""
    filled, released = _rings.barriers(SLOTS, 128 + 1), _rings.barriers(SLOTS, READERS)
    return _rings.GatheredRing(data, filled, released, True)


@gluon.jit
def publish(ring: _rings.Ring, n: gl.tensor) -> None:
    """The slot counts as filled once every thread's stores and copies have landed."""
    filled = ring.filled.index(_rings.slot_of(ring, n))
    async_copy.mbarrier_arrive(filled, increment_count=False)
    gl.thread_barrier()
    mbarrier.arrive(filled)


@gluon.jit
def drain() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)
