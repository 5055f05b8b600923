"""`attn`, and the functions that take its arguments."""

import dataclasses
from typing import Any

import torch

from sparge_rocm._api import dense, varlen
from sparge_rocm._api.tune import tune_once
from sparge_rocm._core import checks, regrouping
from sparge_rocm._core.checks import Threshold
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import Result, attention
from sparge_rocm._ops import block
from sparge_rocm._ops.block_lut import luts_of
from sparge_rocm._ops.repeat import look_up
from sparge_rocm._ops.varlen import kernel_problem as ragged_problem
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import Request, WindowSize, parse
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.kernel import Problem


@attention
def attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = True,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    pattern: BlockPattern | None = None,
    window: WindowSize | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
    workspace: torch.Tensor | None = None,
    return_lse: bool = False,
    fill: bool = False,
) -> Result:
    """Attention that skips the blocks predicted not to matter.

    The arguments up to `enable_gqa` mean what they mean in `scaled_dot_product_attention`. A bool
    [B, 1, 1, Sk] `attn_mask` (key padding) stays sparse. Other masks, dropout, head sizes above
    256 and fp32 on a GPU run dense, and say so once.

    Args:
        topk: Keep this fraction of each row's visible blocks. Replaces the config's rule.
        cdf: Keep the fewest blocks whose predicted mass reaches this. Replaces the config's rule.
        config: All other settings.
        pattern: Attend over these blocks, within the call's masks, and predict nothing.
        window: (left, right) keys that a query sees around its diagonal; -1 or None is no limit.
        align: The diagonal starts at the "top_left" or ends at the "bottom_right".
        layout: "bhsd" or "bshd", for q, k, v and the output.
        backend: "ck", "triton", "torch", or "auto" for the first that supports the call.
        workspace: A uint8 vector of `workspace_size(...)` bytes, to use in place of allocating.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [B, Hq, Sq].
        fill: Let pooled keys and values stand in for the blocks that `pattern` drops.

    Returns:
        A contiguous tensor in q's dtype and layout. A row that sees no key is 0, with lse = -inf.
    """
    plain = attn_mask is None and window is None and pattern is None and workspace is None
    plain = plain and fill is False
    if plain and topk is None and cdf is None and config is None:
        settings = (dropout_p, enable_gqa, align, backend, return_lse)
        if settings == (0, True, "top_left", "auto", False):
            out = dense.shortcut(q, k, v, is_causal, scale, layout)
            if out is not None:
                return out
    repeat = None
    if plain:
        q, k, v = checks.autocast(q, k, v)
        rule = "attn", scale, topk, cdf, config, is_causal, align
        repeat = look_up((q, k, v), *rule, dropout_p, enable_gqa, layout, backend, return_lse)
    if repeat is not None and repeat.options is not None:
        if bshd := layout == "bshd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        problem = BlockProblem(q, k, v, None, None, repeat.options, bshd)
        out, lse = block.attend_plainly(problem, repeat)
        return (out, lse.float()) if return_lse else out
    request = prepare(
        q,
        k,
        v,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        topk=topk,
        cdf=cdf,
        config=config,
        pattern=pattern,
        window=window,
        align=align,
        layout=layout,
        backend=backend,
        workspace=workspace,
        return_lse=return_lse,
        fill=fill,
    )
    if request.by_sdpa:
        out = dense.attend(request)
        return (out.transpose(1, 2) if layout == "bshd" else out).contiguous()
    problem = request.problem
    if repeat is None or problem.options.keeps_all or problem.q.data_ptr() != q.data_ptr():
        out, lse = execute(request, workspace)  # it may have run dense, or changed q's sign
    else:
        out, lse = block.attend_plainly(problem, repeat)
    return (out, lse.float()) if return_lse else out


def predict(
    q: torch.Tensor,
    k: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    topk: Threshold | None = None,
    cdf: Threshold | None = None,
    config: SpargeConfig | None = None,
    window: WindowSize | None = None,
    align: str = "top_left",
    layout: str = "bhsd",
    backend: str = "auto",
) -> BlockPattern:
    """The blocks that `attn` keeps with the same arguments, but `regroup=None` counts as False.

    To attend over them, give `attn` the pattern together with the same masks.
    """
    checks.tensor("q", q)
    checks.tensor("k", k)
    q, k = checks.autocast(q, k)
    request = parse(
        q.detach(),
        k.detach(),
        None,
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        topk=topk,
        cdf=cdf,
        config=config,
        window=window,
        align=align,
        layout=layout,
        backend=backend,
    )
    if request.general_mask is not None:
        raise NotImplementedError(
            f"attn_mask is {request.general_mask.dtype} {tuple(request.general_mask.shape)}; "
            "predict takes only key padding, a bool [B, 1, 1, Sk] mask"
        )
    return pattern_of(request.problem)


def used_pattern(*arguments: Any, **options: Any) -> BlockPattern:
    """The blocks that `attn` predicts for these arguments, regrouped wherever it regroups."""
    problem = prepare(*arguments, **options).problem
    return pattern_of(problem._replace(q=problem.q.detach(), k=problem.k.detach(), v=None))


def pattern_of(problem: BlockProblem) -> BlockPattern:
    problem, options = block.with_orders(problem), problem.options
    block_mask, visible = block.predict(problem)
    lengths = problem.seq_q, problem.seq_k
    predicted_under = problem.window if options.has_window else None
    block_size = options.block_m, options.block_n
    return BlockPattern(block_mask, block_size, lengths, visible, predicted_under, problem.orders)


def workspace_size(*arguments: Any, **options: Any) -> int:
    """Bytes of the uint8 vector to pass as `workspace=`.

    Like `backend_for` and `warmup`, it takes the arguments of `attn` or of `attn_varlen`.
    """
    operation, problem = _forward_pass(arguments, options)
    return 0 if problem is None else dispatch.workspace_size(operation, problem)


def backend_for(*arguments: Any, **options: Any) -> str:
    """Which of "ck", "triton", "torch" and "sdpa" would serve a call with these arguments."""
    operation, problem = _forward_pass(arguments, options)
    if problem is None:
        return "sdpa" if operation == "block_fwd" else "torch"
    return dispatch.backend_for(operation, problem)


def warmup(*arguments: Any, tune: bool = False, **options: Any) -> None:
    """Compile and load what a call needs for these arguments, by running it once.

    With `tune`, first time the kernels and dense attention for this kind of call, unless the cache
    has the outcome. Calls of that kind then follow it, in every process on such a device.
    """
    checks.flag("tune", tune)
    with torch.no_grad():
        if tune:
            tune_once(_kind_of_call(arguments, options))
        (varlen.attn_varlen if _is_varlen(options) else attn)(*arguments, **options)


def _kind_of_call(arguments: Any, options: dict[str, Any]) -> BlockProblem:
    """With the options that it would have if it were long."""
    if _is_varlen(options):
        ragged = varlen.parse_arguments(*arguments, **options)
        q = ragged.q[None].transpose(1, 2)
        k = q[:, : ragged.heads_k]
        return BlockProblem(q, k, k, None, None, ragged.options._replace(softcap=0.0))
    config = dataclasses.replace(options.get("config") or SpargeConfig(), min_tokens=0)
    options = {**options, "config": config}
    request = prepare(*arguments, **options)
    if request.by_sdpa or request.pattern is not None or request.problem.options.keeps_all:
        raise ValueError(
            "tune=True times predicted sparsity, but this call has a pattern or keeps every block"
        )
    return request.problem


def _is_varlen(options: dict[str, Any]) -> bool:
    return "max_seqlen_q" in options or "max_seqlen_k" in options


def _forward_pass(arguments: Any, options: dict[str, Any]) -> tuple[str, Problem | None]:
    if _is_varlen(options):
        return "varlen_fwd", ragged_problem(varlen.parse_arguments(*arguments, **options))
    return "block_fwd", kernel_problem(prepare(*arguments, **options))


def prepare(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *arguments: Any,
    **options: Any,
) -> Request:
    """The first half of `attn`, whose arguments it takes: check the call, and route it."""
    if v is None:  # to `parse`, that is a call that only predicts
        checks.tensor("v", v)
    q, k, v, attn_mask = checks.autocast(q, k, v, attn_mask)
    request = parse(q, k, v, attn_mask, *arguments, **options)
    if request.pattern is not None and request.pattern._window is not None:
        request.pattern._check_window(request.problem.window)
    return dense.route(request)


def execute(
    request: Request, workspace: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The second half, for a request that does not go to SDPA: (out, lse) from our kernels."""
    problem = request.problem
    q, k, v = problem[:3]
    assert v is not None
    records = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    trains = records and not problem.options.approximations
    if trains and problem.options.regroup:
        return _train_regrouped(request)
    if request.element_masks is not None or trains:
        problem = with_luts(request)
    if workspace is None or records:
        return block.attn(problem)
    return block.attn_with_workspace(block.WithWorkspace(workspace, problem))


def _train_regrouped(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """With copies that autograd follows. It takes the orders as given."""
    problem = block.with_orders(request.problem)
    if (orders := problem.orders) is None:  # the call is empty
        return execute(request.with_problem(options=regrouping.within_blocks(problem.options)))
    results = execute(request._replace(problem=regrouping.regrouped(problem), pattern=None))
    out, lse = (
        regrouping.put_back(x.reshape(*orders.q.shape, *x.shape[3:]), orders.q) for x in results
    )
    return problem.heads_first(out).contiguous(), lse


def with_luts(request: Request) -> BlockProblem:
    """The problem with the LUTs that a backward pass or a `mask_mod` needs."""
    q, k, v, key_mask, block_mask, options, bshd = request.problem[:7]
    if block_mask is None and not options.keeps_all:
        block_mask, _ = block.predict(
            BlockProblem(q.detach(), k.detach(), None, key_mask, None, options)
        )
        request = request.with_problem(block_mask=block_mask)
    q_to_kv, kv_to_q = luts_of(request)
    if request.element_masks is not None:
        problem = BlockProblem(q, k, v, key_mask, None, options, bshd, q_to_kv, kv_to_q)
        return request.element_masks.hide_unseen(problem)
    if block_mask is None:  # every back end takes a block mask, but not every one takes a LUT
        ones = q.new_ones(q_to_kv.counts.shape[2], kv_to_q.counts.shape[2], dtype=torch.bool)
        block_mask, options = ones.expand(*q.shape[:2], -1, -1), options._replace(fill=False)
    return BlockProblem(q, k, v, key_mask, block_mask, options, bshd, q_to_kv, kv_to_q)


def kernel_problem(request: Request) -> BlockProblem | None:
    """What the forward kernel would get, or None if none would run."""
    if request.by_sdpa or request.problem.is_empty:
        return None
    problem = request.problem if request.element_masks is None else with_luts(request)
    return block.forward_problem(problem)
