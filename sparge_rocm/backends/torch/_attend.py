"""Attention over gathered blocks. Query blocks with equally long lists run as one batch."""

import math

import torch

from sparge_rocm._call import Call
from sparge_rocm._tiles import Lists
from sparge_rocm.backends import _constants
from sparge_rocm.backends.torch import _tokens, _walk
from sparge_rocm.backends.torch._fill import fill_in


def attend_blocks(
    call: Call, lists: Lists, keep: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor
) -> None:
    """`keep` is the table that `lists` came from, which fill needs."""
    options = call.options
    q, k, v = (x.flatten(0, 2) for x in _operands(call))
    row_out = q.new_zeros(len(q), options.block_m, v.shape[-1])
    row_lse = lse.new_full(
        row_out.shape[:2], -math.inf, dtype=torch.promote_types(q.dtype, lse.dtype)
    )
    plain = options.pv_skip == "none" and not options.softcap and q.shape[-1] == v.shape[-1]
    for step in _walk.steps(call, lists):
        rows, _, seen = step
        keys, values = step.gather(k), step.gather(v)
        fused = q.is_cpu and plain
        if fused:
            part, part_lse = _fused(call, q[rows], keys, values, seen)
        # Its bias cannot hide a score that has overflowed.
        if not fused or (seen is not None and part.sum(dtype=row_lse.dtype).isnan()):
            part, part_lse = _explicit(call, step, q[rows], keys, values)
        if seen is not None and seen.shape[-1] == keys.shape[1]:
            empty = ~seen.any(-1)
            part, part_lse = (
                part.masked_fill(empty[..., None], 0),
                part_lse.where(~empty, -math.inf),
            )
        row_out[rows], row_lse[rows] = part.to(row_out.dtype), part_lse

    if options.fill and keep is not None:
        q, results, sums = (x.unflatten(0, call.map_shape[:3]) for x in (q, row_out, row_lse))
        fill_in(call, q, keep, results, sums)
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
    call: Call, step: _walk.Step, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(q.dtype, torch.float32)
    scores, _ = _walk.scores_of(call, step, q.to(dtype), k.to(dtype))
    if call.options.pv_skip != "none":
        _skip_tiles(call, step.rows, scores.unflatten(-1, (-1, call.options.block_n)))
    return scores.softmax(-1) @ v.to(dtype), scores.logsumexp(-1)


def _skip_tiles(call: Call, rows: torch.Tensor, scores: torch.Tensor) -> None:
    """PV-skip on scores [rows, block_m, tiles, block_n], in place."""
    options = call.options
    thresholds = _constants.table(tuple(options.pv_threshold), torch.float32, rows.device)
    threshold = thresholds.expand(call.heads_q)[rows // call.blocks_q % call.heads_q, None, None]
    top = scores.amax(-1) * math.log2(math.e)
    before = torch.nn.functional.pad(top.cummax(-1).values, (1, -1), value=-math.inf)
    agrees = (top == -math.inf) | (top - before + threshold <= 0)
    agrees |= _walk.queries_of(call, rows) >= call.seq_q
    group = 32 if options.pv_skip == "warp" else options.block_m
    votes = agrees.unflatten(1, (-1, group)).all(2).repeat_interleave(group, 1)
    scores.masked_fill_(votes[..., None], -math.inf)
