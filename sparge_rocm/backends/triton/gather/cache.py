"""How the forward kernel reads K and V, which may be an fp8 cache with scales.

`listed` is (batch, KV head, keys, live). A scale that the cache does not have is None.
"""

import triton
import triton.language as tl

from sparge_rocm._core.problem import SCALE_GROUP, GatherProblem
from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.gather import common
from sparge_rocm.backends.triton.gather.common import Shape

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
    batch, kv_head, keys, live = listed
    parts: tl.tuple = ()
    for i in tl.static_range(len(PARTS)):
        if token_scales is None:
            parts += (fp8.widen(stored[i], dtype),)
        else:
            source = token_pointer(token_scales, batch, kv_head, keys) + PARTS[i].start // _GROUP
            factors = tl.load(source, live, 0)[:, None]
            parts += ((fp8.widen(stored[i], tl.float32) * factors).to(dtype),)
    return parts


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
