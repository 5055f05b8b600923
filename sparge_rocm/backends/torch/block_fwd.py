"""Attention over gathered blocks. Query blocks with equally long lists run as one batch."""

import math

import torch

from sparge_rocm._core.block_lut import BlockLut, lut_from_table
from sparge_rocm._core.block_mask import classify, classify_all, row_chunks
from sparge_rocm._core.device import constant_table
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.torch_internals import cpu_flash_attention
from sparge_rocm._core.util import finite_or_zero
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import block_batches, common
from sparge_rocm.backends.torch.common import unsupported as unsupported
from sparge_rocm.backends.torch.fill import fill_in
from sparge_rocm.backends.torch.predict import block_stats, select_blocks


def plan(problem: BlockProblem) -> Plan:
    given = problem.q_to_kv is not None
    return common.plan_of(
        run, {} if given else {"block_mask": Buffer(problem.map_shape, torch.bool)}
    )


def run(
    problem: BlockProblem,
    out: torch.Tensor,
    lse: torch.Tensor,
    block_mask: torch.Tensor | None = None,
) -> None:
    common.refuse_capture(problem.q)
    lut = problem.q_to_kv
    if lut is None:
        assert block_mask is not None
        _select(problem, block_mask)
        lut = lut_from_table(block_mask[..., None, :], classify_all(problem)[1][..., None, :])
    _attend(problem, lut, block_mask, problem.heads_first(out), lse)


def _select(problem: BlockProblem, block_mask: torch.Tensor) -> None:
    if problem.block_mask is None:
        select_blocks(problem, block_stats(problem), block_mask)
        return
    for rows in row_chunks(problem):
        block_mask[:, :, rows] = problem.block_mask[:, :, rows] & classify(problem, rows)[0]


def _attend(
    problem: BlockProblem,
    lut: BlockLut,
    block_mask: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    """`block_mask` is the table that `lut` came from, which fill needs."""
    options = problem.options
    q, k, v = (x.flatten(0, 2) for x in _operands(problem))
    row_out = q.new_zeros(len(q), options.block_m, v.shape[-1])
    row_lse = lse.new_full(
        row_out.shape[:2], -math.inf, dtype=torch.promote_types(q.dtype, lse.dtype)
    )
    plain = options.pv_skip == "none" and not options.softcap and q.shape[-1] == v.shape[-1]
    fuses = plain and q.is_cpu and options.quant != "int8_fp8" and cpu_flash_attention is not None
    finite = bool((q.sum(dtype=row_lse.dtype) + k.sum(dtype=row_lse.dtype)).isfinite())
    if not finite:  # such tokens must show in the rows that see them, and touch no other
        bad_q, bad_k = ~q.isfinite().all(-1), ~k.isfinite().all(-1, keepdim=True)
        q, k = finite_or_zero(q), finite_or_zero(k)
    for step in block_batches.steps(problem, lut):
        rows, _, seen = step
        keys, values = step.gather(k), step.gather(v)
        part, part_lse = (_fused_or_explicit if fuses else _explicit)(
            problem, step, q[rows], keys, values
        )
        if not finite:
            meets = step.gather(bad_k).mT.repeat(1, options.block_m, 1)
            spoilt = bad_q[rows] | block_batches.apply_mask(step, meets, False).any(-1)
            part, part_lse = (
                part.masked_fill(spoilt[..., None], math.nan),
                part_lse.masked_fill(spoilt, math.nan),
            )
        if seen is not None and seen.shape[-1] == keys.shape[1]:
            empty = ~seen.any(-1)
            part, part_lse = (
                part.masked_fill(empty[..., None], 0),
                part_lse.where(~empty, -math.inf),
            )
        row_out[rows], row_lse[rows] = part.to(row_out.dtype), part_lse.to(row_lse.dtype)

    if options.fill and block_mask is not None:
        q, results, sums = (x.unflatten(0, problem.map_shape[:3]) for x in (q, row_out, row_lse))
        fill_in(problem, q, block_mask, results, sums)
    out.copy_(row_out.view(problem.batch, problem.heads_q, -1, v.shape[-1])[:, :, : problem.seq_q])
    lse.copy_(row_lse.view(problem.batch, problem.heads_q, -1)[:, :, : problem.seq_q])


def _operands(problem: BlockProblem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Q, K and V in blocks. 8-bit modes round as the GPU kernels do, and gain no speed."""
    options = problem.options
    assert problem.v is not None
    q = common.in_blocks(problem.q, options.block_m)
    v = common.in_blocks(problem.v, options.block_n, problem.key_mask)
    if options.quant == "none":
        return q, common.in_blocks(problem.k, options.block_n, problem.key_mask), v
    k, mean = common.centred_keys(problem, torch.float32)
    v = common.through_fp8(v.float(), v) if options.quant == "int8_fp8" else v.float()
    return common.through_int8(q.float(), (4,)), common.through_int8(k, (3, 4)) + mean, v


def _fused_or_explicit(
    problem: BlockProblem,
    step: block_batches.Step,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fused kernel's bias cannot hide a score that has overflowed, so such rows run again."""
    out, lse = _fused(problem, q, k, v, step.seen)
    if step.seen is None or not out.sum(dtype=lse.dtype).isnan():
        return out, lse
    again, (exact, exact_lse) = out.isnan().any(-1), _explicit(problem, step, q, k, v)
    return exact.where(again[..., None], out), exact_lse.where(again, lse)


def _fused(
    problem: BlockProblem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel behind SDPA on a CPU, which also gives lse.

    The masked tiles run apart, because writing and reading a bias for every tile is slow.
    """

    def attend(keys: slice, bias: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        assert cpu_flash_attention is not None
        out, lse = cpu_flash_attention(
            q[None], k[None, :, keys], v[None, :, keys], attn_mask=bias, scale=problem.options.scale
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
    problem: BlockProblem,
    step: block_batches.Step,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(q.dtype, torch.float32)
    scores, _ = block_batches.scores_of(problem, step, q.to(dtype), k.to(dtype))
    if problem.options.pv_skip != "none":
        _skip_tiles(problem, step.rows, scores.unflatten(-1, (-1, problem.options.block_n)))
    weights = scores.softmax(-1)
    if problem.options.quant == "int8_fp8":
        weights = common.weights_through_fp8(weights, problem.options.block_n)
    return weights @ v.to(dtype), scores.logsumexp(-1)


def _skip_tiles(problem: BlockProblem, rows: torch.Tensor, scores: torch.Tensor) -> None:
    """PV-skip on scores [rows, block_m, tiles, block_n], in place."""
    options = problem.options
    thresholds = constant_table(tuple(options.pv_threshold), torch.float32, rows.device)
    threshold = thresholds.expand(problem.heads_q)[
        rows // problem.blocks_q % problem.heads_q, None, None
    ]
    tile_max = scores.amax(-1) * math.log2(math.e)
    before = torch.nn.functional.pad(tile_max.cummax(-1).values, (1, -1), value=-math.inf)
    agrees = (tile_max == -math.inf) | (tile_max - before + threshold <= 0)
    agrees |= block_batches.queries_of(problem, rows) >= problem.seq_q
    group = 32 if options.pv_skip == "warp" else options.block_m
    votes = agrees.unflatten(1, (-1, group)).all(2).repeat_interleave(group, 1)
    scores.masked_fill_(votes[..., None], -math.inf)
