"""Attention over streams of keys. Streams of about one length are gathered as a batch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from sparge_rocm._streams import StreamCall
from sparge_rocm._tiles import within_limits
from sparge_rocm.backends.torch._tokens import add_rows, refuse_capture

_CPU_NUMBERS, _GPU_NUMBERS = 2**20, 2**26  # in a batch's scores, keys and values


class _Batch(NamedTuple):
    """n streams, each of one batch item, KV head and group, padded to Q queries and L keys."""

    items: torch.Tensor  # [n, 1]
    heads: torch.Tensor  # [n, 1]
    queries: torch.Tensor  # [n, Q]; 0 where not `real`
    real: torch.Tensor  # [n, Q]
    keys: torch.Tensor  # [n, L]; 0 in a slot that nobody sees
    dead: torch.Tensor  # those slots, as positions in the flattened `keys`
    seen: torch.Tensor  # [n, Q, L]


def forward(call: StreamCall, out: torch.Tensor, lse: torch.Tensor) -> None:
    call = _with_dense_keys(call)
    with torch.autocast(call.q.device.type, enabled=False):
        for batch in _batches(call):
            q, k, v = _operands(call, batch)
            weights, row_lse = _softmax(_scores(call, q, k), batch)
            _store_rows(call, batch, out, weights @ v)
            _store_rows(call, batch, lse[..., None], row_lse)


def backward(
    call: StreamCall,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    gradients: Sequence[torch.Tensor],
    deterministic: bool,
) -> None:
    """Always deterministic. The softmax is taken afresh, since `out` and `lse` are rounded."""
    call, (d_q, d_k, d_v, *d_extra) = _with_dense_keys(call), gradients
    dim = d_q.shape[3]
    widths = sum(x.shape[3] for x in gradients[::3]), d_v.shape[3]
    k_sums, v_sums = (d_q.new_zeros(*call.k.shape[:3], n, dtype=_precise(d_q)) for n in widths)
    with torch.autocast(call.q.device.type, enabled=False):
        for batch in _batches(call):
            q, k, v = _operands(call, batch)
            scores, d_rows = _scores(call, q, k), _load_rows(call, batch, d_out)
            weights, row_lse = _softmax(scores, batch)
            d_scores = d_rows @ v.mT
            d_scores -= (weights * d_scores).sum(-1, keepdim=True)
            if d_lse is not None:
                d_scores += _load_rows(call, batch, d_lse[..., None]).where(row_lse > -math.inf, 0)
            d_scores *= weights * call.scale
            if call.softcap:
                d_scores *= 1 - (scores / call.softcap).square()
            parts = (d_scores @ k).tensor_split([dim], 2)
            for target, part in zip(gradients[::3], parts, strict=False):
                _store_rows(call, batch, target, part)
            _scatter_add(k_sums, batch, d_scores.mT @ q)
            _scatter_add(v_sums, batch, weights.mT @ d_rows)
    d_k.copy_(k_sums[..., :dim])
    d_v.copy_(v_sums)
    if d_extra:
        d_extra[1].copy_(k_sums[..., dim:].sum_to_size(d_extra[1].shape))


def _precise(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _spans(call: StreamCall) -> torch.Tensor:
    streams = call.streams
    if streams.spans is not None:
        return streams.spans.long()
    first = torch.arange(0, call.q.shape[2], streams.queries, device=call.q.device)
    zero = torch.zeros_like(first)
    return torch.stack(
        [first, first + streams.queries, zero, zero, zero + streams.starts.shape[3]], 1
    )


def _batches(call: StreamCall) -> Iterator[_Batch]:
    refuse_capture(call.q)
    spans, (items, heads, _, dim) = _spans(call), call.k.shape
    lengths, order = (spans[:, 4] - spans[:, 2]).clamp(min=1).sort(descending=True, stable=True)
    longest, flat_heads = lengths.tolist(), items * heads
    budget = _CPU_NUMBERS if call.q.is_cpu else _GPU_NUMBERS
    rows, channels = call.streams.queries * call.group, dim + call.v.shape[3]
    done, total = 0, len(longest) * flat_heads
    while done < total:
        entries = longest[done // flat_heads]
        keys = entries * call.streams.run
        count = max(1, budget // (keys * rows + (keys + rows) * channels))
        units = torch.arange(done, min(done + count, total), device=spans.device)
        groups = order[units // flat_heads]
        yield _batch(call, units // heads % items, units % heads, groups, spans[groups], entries)
        done += count


def _batch(
    call: StreamCall,
    items: torch.Tensor,
    heads: torch.Tensor,
    groups: torch.Tensor,
    spans: torch.Tensor,
    entries: int,
) -> _Batch:
    streams, seq_k = call.streams, call.k.shape[2]
    first, stop, begin, full, end = spans[..., None].unbind(1)
    within = torch.arange(streams.queries, device=spans.device)
    queries = first + within
    real = queries < stop.clamp(max=call.q.shape[2])
    slots = torch.arange(entries * streams.run, device=spans.device)
    places = begin + slots // streams.run
    listed = places < end
    where = (items[:, None], groups[:, None], heads[:, None], places * listed)
    starts = streams.starts[where].long().clamp(-1, seq_k)
    keys = starts + slots % streams.run
    live = listed & (starts >= 0) & (keys < seq_k)
    if streams.diagonal is not None:
        live &= keys <= first + streams.diagonal
    seen = real[:, :, None] & live[:, None]
    if streams.cuts is not None:
        is_cut = live & (places >= full)
        cuts = (streams.cuts[where] * is_cut)[:, None]
        if streams.records is None:
            seen &= ~is_cut[:, None] | (cuts >> within[:, None] & 1).bool()
        elif len(streams.records):
            allowed = within_limits(streams.records[cuts], queries[:, :, None], keys[:, None])
            seen &= ~is_cut[:, None] | allowed
        live = seen.any(1)
    dead = (~live).flatten().nonzero()[:, 0]
    return _Batch(items[:, None], heads[:, None], queries * real, real, keys * live, dead, seen)


def _by_query(call: StreamCall, x: torch.Tensor) -> torch.Tensor:
    """[B, Hq, S, D] as [B, Hkv, S, G, D]."""
    return x.unflatten(1, (-1, call.group)).transpose(2, 3)


def _load_rows(call: StreamCall, batch: _Batch, x: torch.Tensor) -> torch.Tensor:
    """[n, Q * G, D]."""
    rows = _by_query(call, x)[batch.items, batch.heads, batch.queries]
    return rows.masked_fill_(~batch.real[..., None, None], 0).flatten(1, 2).to(_precise(call.q))


def _store_rows(call: StreamCall, batch: _Batch, x: torch.Tensor, rows: torch.Tensor) -> None:
    where = (i.expand_as(batch.real)[batch.real] for i in (batch.items, batch.heads, batch.queries))
    _by_query(call, x)[tuple(where)] = rows.unflatten(1, (-1, call.group))[batch.real].to(x.dtype)


def _with_dense_keys(call: StreamCall) -> StreamCall:
    """Only a matrix is gathered from at the speed of a copy. Either usual layout is one already."""

    def dense(x: torch.Tensor) -> torch.Tensor:
        return x if x.transpose(1, 2).is_contiguous() else x.contiguous()

    k, k_extra = dense(call.k), None if call.k_extra is None else dense(call.k_extra)
    v = k[..., : call.v.shape[3]] if call.v_is_k else dense(call.v)
    return call._replace(k=k, v=v, k_extra=k_extra)


def _as_matrix(batch: _Batch, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A dense [B, H, S, D] tensor as rows of D, and the row of each of the batch's slots."""
    dim = x.shape[3]
    offsets = batch.items * x.stride(0) + batch.heads * x.stride(1) + batch.keys * x.stride(2)
    return x.as_strided((x.numel() // dim, dim), (dim, 1)), offsets.flatten() // dim


def _load_keys(batch: _Batch, x: torch.Tensor) -> torch.Tensor:
    """[n, L, D]. A dead slot is zeroed, because the key that stands in for it may hold NaN."""
    matrix, rows = _as_matrix(batch, x)
    keys = matrix.index_select(0, rows).index_fill_(0, batch.dead, 0)
    return keys.unflatten(0, batch.keys.shape).to(_precise(x))


def _operands(call: StreamCall, batch: _Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k = _load_rows(call, batch, call.q), _load_keys(batch, call.k)
    v = k[..., : call.v.shape[3]] if call.v_is_k else _load_keys(batch, call.v)
    if call.q_extra is not None and call.k_extra is not None:
        q = torch.cat([q, _load_rows(call, batch, call.q_extra)], -1)
        k = torch.cat([k, _load_keys(batch, call.k_extra)], -1)
    return q, k, v


def _scores(call: StreamCall, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    scores = (q @ k.mT).mul_(call.scale)
    return scores.div_(call.softcap).tanh_().mul_(call.softcap) if call.softcap else scores


def _softmax(scores: torch.Tensor, batch: _Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, and lse as [n, Q * G, 1]."""
    by_query = scores.unflatten(1, (batch.seen.shape[1], -1))
    scores = by_query.where(batch.seen[:, :, None], -math.inf).flatten(1, 2)
    top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    return weights.div_(total.clamp(min=1)), top + total.log()


def _scatter_add(sums: torch.Tensor, batch: _Batch, terms: torch.Tensor) -> None:
    matrix, rows = _as_matrix(batch, sums)
    add_rows(matrix, rows, terms.flatten(0, 1).index_fill_(0, batch.dead, 0))
