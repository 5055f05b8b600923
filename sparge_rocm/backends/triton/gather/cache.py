"""How kernels read K and V, which in a forward pass may be an fp8 cache with scales.

`listed` is (batch, KV head, keys, live). A scale that the cache does not have is None.
"""

import triton
import triton.language as tl

from sparge_rocm._core.problem import SCALE_GROUP, GatherProblem
from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.common import Operand, rolled, token_pointer
from sparge_rocm.backends.triton.gather import common
from sparge_rocm.backends.triton.gather.common import Part, Shape

_GROUP = tl.constexpr(SCALE_GROUP)


def scales(problem: GatherProblem) -> tuple[Operand | None, ...]:
    """Those of K and V by head, and then those by token."""
    given = [None if x is None else Operand.of(x) for x in (problem.k_scale, problem.v_scale)]
    return (None, None, *given) if problem.scales_by_token else (*given, None, None)


@triton.jit
def head_scale(scale: Operand, kv_head: tl.tensor) -> tl.tensor:
    return tl.load(scale.data + kv_head.to(tl.int64) * scale.head_stride)


@triton.jit
def load(
    x: Operand, token_scales: Operand, listed: tl.tuple, dtype: tl.constexpr, PARTS: tl.tuple
) -> tl.tuple:
    """`common.load_parts`, widened. No part spans two groups of channels."""
    stored = common.load_parts(x, *listed, PARTS)
    parts: tl.tuple = ()
    for i in tl.static_range(len(PARTS)):
        parts += (_widened(stored[i], token_scales, listed, PARTS[i].start, dtype, 0),)
    return parts


@triton.jit
def _widened(
    stored: tl.tensor,
    token_scales: Operand,
    listed: tl.tuple,
    first: tl.tensor,
    dtype: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """Channels from `first` on, of keys that lie along AXIS."""
    if token_scales is None:
        values = fp8.widen(stored, dtype)
    else:
        batch, kv_head, keys, live = listed
        source = token_pointer(token_scales, batch, kv_head, keys) + first // _GROUP
        factors = tl.expand_dims(tl.load(source, live, 0), 1 - AXIS)
        values = (fp8.widen(stored, tl.float32) * factors).to(dtype)
    return values


@triton.jit
def multiply(
    total: tl.tensor,
    left: Operand,
    own: tl.tuple,
    right: Operand,
    listed: tl.tuple,
    PART: Part,
    token_scales: Operand | None = None,
    ROLLED: tl.constexpr = True,
) -> tl.tensor:
    """Add left @ right.T, loading both a few channels at a time. `own` is as `listed`, for rows."""
    for first in range(0, rolled(PART.stop) if ROLLED else PART.stop, PART.width):
        rows = common.load_channels(left, own, first, PART, 0)
        stored = common.load_channels(right, listed, first, PART, 1)
        total = tl.dot(rows, _widened(stored, token_scales, listed, first, rows.dtype, 1), total)
    return total


@triton.jit
def stepped_scores(
    q: Operand,
    q_pe: Operand,
    own: tl.tuple,
    k: Operand,
    k_pe: Operand,
    listed: tl.tuple,
    S: Shape,
    k_scale: Operand | None = None,
    token_scales: Operand | None = None,
) -> tl.tensor:
    """`scores`, where a wave has no room for the parts."""
    total = tl.zeros([S.tile_m, S.tile_n], tl.float32)
    total = multiply(total, q, own, k, listed, S.stepped[0], token_scales)
    if k_pe is not None and k_pe.data.dtype == k.data.dtype:
        total = multiply(total, q_pe, own, k_pe, listed, S.stepped[2])
    if k_scale is not None:
        total *= head_scale(k_scale, listed[1])
    if k_pe is not None and k_pe.data.dtype != k.data.dtype:
        total = multiply(total, q_pe, own, k_pe, listed, S.stepped[2])
    return total


@triton.jit
def scores(
    q_parts: tl.tuple,
    k_parts: tl.tuple,
    k: Operand,
    k_pe: Operand,
    k_scale: Operand,
    listed: tl.tuple,
    S: Shape,
) -> tl.tensor:
    """q.k + q_pe.k_pe, before the call's scale."""
    pe_parts: tl.tuple = ()
    if k_pe is not None:
        pe_parts = load(k_pe, None, listed, q_parts[0].dtype, S.pe_parts)
    if k_scale is None:
        total = common.products(q_parts, k_parts + pe_parts)
    elif k_pe is None or k_pe.data.dtype == k.data.dtype:
        total = common.products(q_parts, k_parts + pe_parts) * head_scale(k_scale, listed[1])
    else:
        total = common.products(q_parts[: len(k_parts)], k_parts) * head_scale(k_scale, listed[1])
        total += common.products(q_parts[len(k_parts) :], pe_parts)
    return total
