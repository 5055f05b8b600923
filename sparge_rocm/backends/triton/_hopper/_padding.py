"""Padded keys may hold NaN, which a weight of zero does not keep out of a product."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from sparge_rocm.backends.triton._common import real_keys
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._hopper._feed import BLOCK
from sparge_rocm.backends.triton._hopper._rings import Ring

_ROWS = gl.constexpr(32)


@gluon.jit
def clear_padding(
    ring: Ring,
    n: gl.tensor,
    first: gl.tensor,
    seq_k: gl.tensor,
    key_mask: gl.tensor,
    batch: gl.tensor,
    mask_stride: gl.tensor,
) -> None:
    """Zero the padded rows of tile n, whose keys start at `first`.

    Both warpgroups write the same values, so neither has to wait for the other.
    """
    IN_EACH_WARP: gl.constexpr = gl.SliceLayout(
        0, gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    )
    real = real_keys(first + gl.arange(0, BLOCK, IN_EACH_WARP), seq_k, key_mask, batch, mask_stride)
    if gl.min(real.to(gl.int32), 0) == 0:
        _rings.wait_for_item(ring, n)
        # A tile is strips of columns, one after another, and the swizzle stays within their rows.
        tile = ring.data.index(_rings.slot_of(ring, n))
        WORDS: gl.constexpr = tile.layout.swizzle_byte_width // 4
        PARTS: gl.constexpr = tile.numel // (2 * WORDS * _ROWS)
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        parts = tile._reinterpret(gl.int32, [PARTS, _ROWS, WORDS], plain)
        layout: gl.constexpr = gl.BlockedLayout([1, 4], [128 // WORDS, WORDS // 4], [4, 1], [1, 0])
        for i in range(PARTS):
            keys = first + i * _ROWS % BLOCK + gl.arange(0, _ROWS, gl.SliceLayout(1, layout))
            keep = real_keys(keys, seq_k, key_mask, batch, mask_stride)[:, None]
            parts.index(i).store(gl.where(keep, parts.index(i).load(layout), 0))
        fence_async_shared()
        gl.thread_barrier()
