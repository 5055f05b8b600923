"""Attention over gathered blocks. Query blocks with equally long lists run as one batch."""

import math
from collections.abc import Iterator

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import Call
from sparge_rocm.backends import _constants
from sparge_rocm.backends.torch import _tokens
from sparge_rocm.backends.torch._fill import fill_in


def attend_blocks(call: Call, keep: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """`keep` holds visible blocks only. A "row" below is one (batch, head, query block)."""
    options = call.options
    q, k, v = (x.flatten(0, 2) for x in _operands(call))
    real_keys = _tokens.real_tokens(call.k, options.block_n, call.key_mask)[:, 0, :, :, 0]
    full = torch.cat([_blocks.classify(call, rows)[1] for rows in _blocks.row_chunks(call)], 2)
    full = (keep & full).flatten(0, 2)
    keep = keep.flatten(0, 2)
    row_out = q.new_zeros(len(q), options.block_m, v.shape[-1])
    row_lse = lse.new_full(
        row_out.shape[:2], -math.inf, dtype=torch.promote_types(q.dtype, lse.dtype)
    )

    for rows, unmasked, listed in _batches(call, full.sum(-1), keep.sum(-1)):
        groups = (full[rows], keep[rows] & ~full[rows])
        tiles = torch.cat([group.nonzero()[:, 1].view(len(rows), -1) for group in groups], 1)
        kv_head = rows // (call.blocks_q * (call.heads_q // call.heads_k))
        source = (kv_head[:, None] * call.blocks_k + tiles).flatten()
        keys, values = (x.index_select(0, source).view(len(rows), -1, x.shape[-1]) for x in (k, v))
        seen = _seen(call, real_keys, rows, tiles[:, unmasked:]) if listed > unmasked else None
        if q.is_cpu and options.pv_skip == "none" and q.shape[-1] == v.shape[-1]:
            part, part_lse = _fused(call, q[rows], keys, values, seen)
        else:
            part, part_lse = _explicit(call, rows, q[rows], keys, values, seen)
        if seen is not None and not unmasked:
            empty = ~seen.any(-1)
            part, part_lse = (
                part.masked_fill(empty[..., None], 0),
                part_lse.where(~empty, -math.inf),
            )
        row_out[rows], row_lse[rows] = part.to(row_out.dtype), part_lse

    if options.fill:
        tables = (q, keep, row_out, row_lse)
        fill_in(call, *(x.unflatten(0, call.map_shape[:3]) for x in tables))
    out.copy_(row_out.view(call.batch, call.heads_q, -1, v.shape[-1])[:, :, : call.seq_q])
    lse.copy_(row_lse.view(call.batch, call.heads_q, -1)[:, :, : call.seq_q])


def _operands(call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Q, K and V in blocks. 8-bit modes round as the GPU kernels do, and gain no speed."""
    options = call.options
    assert call.v is not None
    q = _tokens.in_blocks(call.q, options.block_m)
    v = _tokens.in_blocks(call.v, options.block_n, call.key_mask)
    if options.quant == "none":
        return q, _tokens.in_blocks(call.k, options.block_n, call.key_mask), v
    k, mean = _tokens.centred_keys(call, torch.float32)
    v = _tokens.through_fp8(v.float()) if options.quant == "int8_fp8" else v.float()
    return _tokens.through_int8(q.float(), (4,)), _tokens.through_int8(k, (3, 4)) + mean, v


def _batches(
    call: Call, unmasked: torch.Tensor, listed: torch.Tensor
) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Rows that agree in their numbers of unmasked and of listed tiles, with those numbers."""
    kinds, order = (listed * (call.blocks_k + 1) + unmasked).sort(stable=True)
    distinct, sizes = kinds.unique_consecutive(return_counts=True)
    cells = _tokens.cells_at_once(call)
    for kind, rows in zip(distinct.tolist(), order.split(sizes.tolist()), strict=True):
        tiles, full = divmod(kind, call.blocks_k + 1)
        if tiles:
            step = max(1, cells // (tiles * call.options.block_m * call.options.block_n))
            yield from ((batch, full, tiles) for batch in rows.split(step))


def _queries(call: Call, rows: torch.Tensor) -> torch.Tensor:
    """Token positions, [rows, block_m, 1]."""
    block = call.options.block_m
    within = torch.arange(block, device=rows.device)
    return ((rows % call.blocks_q)[:, None] * block + within)[..., None]


def _seen(
    call: Call, real_keys: torch.Tensor, rows: torch.Tensor, tiles: torch.Tensor
) -> torch.Tensor:
    """bool [rows, block_m, keys of `tiles`]."""
    block = call.options.block_n
    keys = (tiles[..., None] * block + torch.arange(block, device=rows.device)).flatten(1)
    real = real_keys[rows[:, None] // (call.heads_q * call.blocks_q), tiles].flatten(1)
    return _blocks.in_band(_queries(call, rows), keys[:, None], call.band) & real[:, None]


def _hide(scores: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    scores[..., -seen.shape[-1] :].masked_fill_(~seen, -math.inf)
    return scores


def _fused(
    call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel behind SDPA on a CPU, which also gives lse.

    The masked tiles run apart, because writing and reading a bias for every tile is slow.
    """

    def attend(keys: slice, bias: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[None], k[None, :, keys], v[None, :, keys], attn_mask=bias, scale=call.options.scale
        )
        return out[0], lse[0]

    if seen is None:
        return attend(slice(None))
    unmasked = k.shape[1] - seen.shape[-1]
    out, lse = attend(slice(unmasked, None), q.new_zeros(()).where(seen, -math.inf)[None])
    if not unmasked:
        return out, lse
    lse = lse.where(seen.any(-1), -math.inf)
    rest, rest_lse = attend(slice(unmasked))
    share = (lse - rest_lse).sigmoid()[..., None]
    return rest.to(lse.dtype).lerp(out.to(lse.dtype), share), lse.logaddexp(rest_lse)


def _explicit(
    call: Call,
    rows: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(dtype) @ k.to(dtype).mT * call.options.scale
    if seen is not None:
        _hide(scores, seen)
    if call.options.pv_skip != "none":
        _skip_tiles(call, rows, scores.unflatten(-1, (-1, call.options.block_n)))
    return scores.softmax(-1) @ v.to(dtype), scores.logsumexp(-1)


def _skip_tiles(call: Call, rows: torch.Tensor, scores: torch.Tensor) -> None:
    """PV-skip on scores [rows, block_m, tiles, block_n], in place."""
    options = call.options
    thresholds = _constants.table(tuple(options.pv_threshold), torch.float32, rows.device)
    threshold = thresholds.expand(call.heads_q)[rows // call.blocks_q % call.heads_q, None, None]
    top = scores.amax(-1) * math.log2(math.e)
    before = torch.nn.functional.pad(top.cummax(-1).values, (1, -1), value=-math.inf)
    agrees = (top == -math.inf) | (top - before + threshold <= 0)
    agrees |= _queries(call, rows) >= call.seq_q
    group = 32 if options.pv_skip == "warp" else options.block_m
    votes = agrees.unflatten(1, (-1, group)).all(2).repeat_interleave(group, 1)
    scores.masked_fill_(votes[..., None], -math.inf)
