"""A request's blocks and masks as lists of tiles, built on the device and kept with the pattern."""

from collections.abc import Hashable
from typing import Any

import torch

from sparge_rocm import _blocks, _tiles
from sparge_rocm._call import Call, Options
from sparge_rocm._cells import ABSENT, WHOLE
from sparge_rocm._ops import OPTIONS_SCHEMA, library
from sparge_rocm._request import Request
from sparge_rocm._tiles import Lists

_CACHED = 4  # one for each set of masks and stream that a pattern is used with

library.define(
    f"list_tiles(Tensor q, Tensor k, Tensor? key_mask, Tensor table, {OPTIONS_SCHEMA}) -> Tensor[]"
)


def lists_of(request: Request) -> tuple[Lists, Lists]:
    """The rows and the columns."""
    key = _cache_key(request)
    if key is None or request.pattern is None:
        return _build(request)
    cache = request.pattern._lists
    if (lists := cache.get(key)) is None:
        if len(cache) >= _CACHED:
            cache.clear()
        with torch.inference_mode(False):  # or a later call could not save them for its backward
            lists = cache[key] = _build(request)
    return lists


def _cache_key(request: Request) -> Hashable | None:
    """None where the lists depend on a tensor's values, or where a graph must rebuild them."""
    q = request.q
    if torch.compiler.is_compiling() or request.key_mask is not None:
        return None
    if type(q) not in (torch.Tensor, torch.nn.Parameter):  # such as a fake tensor
        return None
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    stream = torch.cuda.current_stream(q.device).cuda_stream if q.is_cuda else None
    return q.shape[:3], request.k.shape[2], request.call.band, stream


def _build(request: Request) -> tuple[Lists, Lists]:
    q, k, cells = request.q.detach(), request.k.detach(), request.cells
    if cells is not None:
        table = cells.cuts
    elif request.pattern is not None:
        table = request.pattern._tiles_for(q, k)[..., None, :]
    elif request.keep is not None:
        table = request.keep[..., None, :]
    else:
        table = q.new_ones(1, 1, 1, 1, 1, dtype=torch.bool)
    tables = torch.ops.sparge_rocm.list_tiles(q, k, request.key_mask, table, *request.options)
    if cells is None:
        return Lists(*tables[:2]), Lists(*tables[2:])
    return Lists(*tables[:3], cells.by_query), Lists(*tables[3:], cells.by_key)  # type: ignore[call-arg]


def _empty_tables(
    q: torch.Tensor,
    k: torch.Tensor,
    key_mask: torch.Tensor | None,
    table: torch.Tensor,
    *options: Any,
) -> list[torch.Tensor]:
    *_, blocks_q, blocks_k = Call(q, k, None, None, None, Options(*options)).map_shape
    leading = (table.shape[0] if key_mask is None else q.shape[0], table.shape[1])
    tables = []
    for owners, others in ((blocks_q, blocks_k), (blocks_k, blocks_q)):
        width = table.shape[3] * others
        widths = (width, 3) if table.dtype == torch.bool else (width, 3, width)
        tables += [q.new_empty(*leading, owners, n, dtype=torch.int32) for n in widths]
    return tables


def _list_tiles(
    q: torch.Tensor,
    k: torch.Tensor,
    key_mask: torch.Tensor | None,
    table: torch.Tensor,
    *options: Any,
) -> list[torch.Tensor]:
    """`table` is [B|1, H|1, Nq|1, layers, Nk|1]: `Cells.cuts`, or bool for whole tiles."""
    call = Call(q, k, None, key_mask, None, Options(*options))
    if call.is_empty:
        return [x.zero_() for x in _empty_tables(q, k, key_mask, table, *options)]
    visible, full = (x[..., None, :] for x in _blocks.classify_all(call))
    cuts = None
    if table.dtype != torch.bool:
        table, full, cuts = table != ABSENT, full & (table == WHOLE), table.clamp(min=WHOLE)
    listed = table & visible
    rows = _tiles.from_table(listed, full, cuts)
    full[:, :, call.seq_q // call.options.block_m :] = False
    columns = _tiles.from_table(*(x.transpose(2, 4) for x in (listed, full, cuts) if x is not None))
    return [x for x in (*rows, *columns) if x is not None]


library.impl("list_tiles", _list_tiles, "CompositeExplicitAutograd")
torch.library.register_fake("sparge_rocm::list_tiles", _empty_tables, lib=library)
