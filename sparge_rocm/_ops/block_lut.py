"""A request's blocks and masks as LUTs, built on the device and kept with the pattern."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import BlockLut, lut_from_table
from sparge_rocm._core.block_mask import classify_all
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.torch_internals import current_stream
from sparge_rocm._ops.library import define_op
from sparge_rocm._patterns.element_masks import ABSENT, WHOLE
from sparge_rocm._validate import Request

_CACHED = 4  # one for each set of masks and HIP stream that a pattern is used with


class _Table(NamedTuple):
    table: torch.Tensor  # [B|1, H|1, Nq|1, layers, Nk|1]: mask ids, or bool for whole blocks
    problem: BlockProblem


def luts_of(request: Request) -> tuple[BlockLut, BlockLut]:
    """q_to_kv and kv_to_q."""
    key = _cache_key(request.problem)
    if key is None or request.pattern is None:
        return _build(request)
    cache = request.pattern._luts
    if (luts := cache.get(key)) is None:
        if len(cache) >= _CACHED:
            cache.clear()
        with torch.inference_mode(False):  # or a later call could not save them for its backward
            luts = cache[key] = _build(request)
    return luts


def _cache_key(problem: BlockProblem) -> Hashable | None:
    """None where the LUTs depend on a tensor's values, or where a graph must rebuild them."""
    q, options = problem.q, problem.options
    if torch.compiler.is_compiling() or problem.key_mask is not None:
        return None
    if type(q) not in (torch.Tensor, torch.nn.Parameter):  # such as a fake tensor
        return None
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    stream = current_stream(q.get_device()) if q.is_cuda else None
    window = options.left, options.right, options.bottom_right, options.shift
    return q.shape[:3], problem.k.shape[2], options.block_m, window, stream


def _build(request: Request) -> tuple[BlockLut, BlockLut]:
    problem, masks = request.problem, request.element_masks
    q, k = problem.q.detach(), problem.k.detach()
    if masks is not None:
        table = masks.mask_ids
    elif request.pattern is not None:
        tile = problem.options.block_m, problem.options.block_n
        table = request.pattern._tiles_for(q, k, tile)[..., None, :]
    elif problem.block_mask is not None:
        table = problem.block_mask[..., None, :]
    else:
        table = q.new_ones(1, 1, 1, 1, 1, dtype=torch.bool)
    x = _build_luts(
        _Table(table, BlockProblem(q, k, None, problem.key_mask, None, problem.options))
    )
    if masks is None:
        return BlockLut(x[0], x[1]), BlockLut(x[2], x[3])
    q_to_kv = BlockLut(x[0], x[1], x[2], bitmasks=masks.by_query)
    return q_to_kv, BlockLut(x[3], x[4], x[5], bitmasks=masks.by_key)


def _empty_tables(given: _Table) -> list[torch.Tensor]:
    table, problem = given
    batch, _, blocks_q, blocks_k = problem.map_shape
    leading = (table.shape[0] if problem.key_mask is None else batch, table.shape[1])
    tables = []
    for owners, others in ((blocks_q, blocks_k), (blocks_k, blocks_q)):
        width = table.shape[3] * others
        widths = (width, 3) if table.dtype == torch.bool else (width, 3, width)
        tables += [problem.q.new_empty(*leading, owners, n, dtype=torch.int32) for n in widths]
    return tables


def _fill_tables(given: _Table) -> list[torch.Tensor]:
    table, problem = given
    if problem.is_empty:
        return [x.zero_() for x in _empty_tables(given)]
    visible, full = (x[..., None, :] for x in classify_all(problem))
    mask_ids = None
    if table.dtype != torch.bool:
        table, full, mask_ids = table != ABSENT, full & (table == WHOLE), table.clamp(min=WHOLE)
    listed = table & visible
    q_to_kv = lut_from_table(listed, full, mask_ids)
    full[:, :, problem.seq_q // problem.options.block_m :] = False
    kv_to_q = lut_from_table(
        *(x.transpose(2, 4) for x in (listed, full, mask_ids) if x is not None)
    )
    return [x for x in (*q_to_kv, *kv_to_q) if x is not None]


_build_luts = define_op("build_luts", _Table, "Tensor[]", _fill_tables, _empty_tables)
