"""Which calls run dense, and how they go to PyTorch's attention."""

import math

import torch

from sparge_rocm._core.block_mask import hide_unseen_keys
from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.options import UNBOUNDED
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.torch_internals import can_skip_dispatcher
from sparge_rocm._core.util import warn_once
from sparge_rocm._validate import Request
from sparge_rocm._validate.settings import default_options, keeping_all
from sparge_rocm.backends import dispatch

_SHORT = "calls shorter than min_tokens run dense; pass topk=, cdf= or min_tokens=0 to skip blocks"
_HALF = (torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 256


def route(request: Request) -> Request:
    """The request as it will be served. One that runs dense says so once.

    Where SDPA has no lse or would need Sq x Sk memory, a back end runs it with every block kept.
    """
    options, return_lse = request.problem.options, request.return_lse
    if cause := only_sdpa_serves(request):
        _refuse_conflicts(request, cause)
        by_sdpa = True
    elif cause := _lacks_a_kernel(request):
        by_sdpa = not return_lse and _sdpa_is_lean(request)
    elif request.too_short:
        warn_once(_SHORT)
        plain = options.backend == "auto" and not return_lse and _is_plain(request)
        return request._replace(by_sdpa=plain)
    else:
        return request
    warn_once(f"calls with {cause} run dense")
    return request.with_problem(options=keeping_all(options))._replace(by_sdpa=by_sdpa)


def only_sdpa_serves(request: Request) -> str | None:
    """What no back end takes, if anything."""
    if request.general_mask is not None:
        return "attn_mask other than key padding"
    return "dropout_p > 0" if request.dropout_p else None


def _refuse_conflicts(request: Request, cause: str) -> None:
    backend = request.problem.options.backend
    remedy = "dropout_p=0" if request.general_mask is None else "a bool [B, 1, 1, Sk] attn_mask"
    for conflict, argument in (
        (backend not in ("auto", "torch"), f"backend={backend!r}"),
        (request.pattern is not None, "pattern="),
        (request.return_lse, "return_lse=True"),
    ):
        if conflict:
            raise NotImplementedError(
                f"{cause} runs on dense SDPA, which cannot honour {argument}; "
                f"leave that out, or use {remedy}"
            )


def _lacks_a_kernel(request: Request) -> str | None:
    """A pattern or a named back end is an instruction, which the torch back end can carry out."""
    q = request.problem.q
    if request.problem.options.backend != "auto" or request.pattern is not None:
        return None
    if q.shape[3] > _MAX_HEAD_SIZE:
        return f"a head size above {_MAX_HEAD_SIZE}"
    return f"{q.dtype} on a GPU" if q.is_cuda and q.dtype not in _HALF else None


def _sdpa_is_lean(request: Request) -> bool:
    """Whether SDPA has a fused kernel for the request, and its mask is at most a row of keys."""
    q, v = request.problem.q, request.problem.v
    assert v is not None
    fused = q.shape[3] == v.shape[3] and (
        q.is_cpu or (q.dtype != torch.float64 and q.shape[3] % 8 == 0)
    )
    return fused and (_is_plain(request) or not request.problem.options.has_window)


def shortcut(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_causal: bool,
    scale: float | None,
    layout: str,
) -> torch.Tensor | None:
    """SDPA for a short call with default settings, or None if it needs full validation.

    Validation can take longer than such a call, so this leaves to SDPA the checks that it makes.
    """
    if torch.compiler.is_compiling() or not type(q) is type(k) is type(v) is torch.Tensor:
        return None
    if type(is_causal) is not bool or layout not in ("bhsd", "bshd"):
        return None
    if scale is not None and not (type(scale) is float and 0 < scale < 1e30):
        return None
    try:
        if layout == "bshd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        (batch, heads_q, seq_q, dim), (batch_k, heads_k, seq_k, _) = q.shape, k.shape
        fits = batch == batch_k and k.shape == v.shape and dim and heads_q % heads_k == 0
        if not (fits and seq_q and seq_k):
            return None
        if _default_break_even(q, is_causal).is_reached(seq_q, seq_k):
            return None
        out = _unmasked(q, k, v, 0.0, is_causal, scale)
    except (ArithmeticError, IndexError, RuntimeError, ValueError):
        return None
    warn_once(_SHORT)
    return (out.transpose(1, 2) if layout == "bshd" else out).contiguous()


def _default_break_even(q: torch.Tensor, is_causal: bool) -> BreakEven:
    """It is kept among the plans, which a new timing clears."""
    slot = dispatch.plan_slot(("break-even", q.device, q.dtype, q.shape[3], is_causal))
    if not slot:
        slot.append(BreakEven.of_device(q, default_options(is_causal)))
    return slot[0]


def plain_sdpa(problem: BlockProblem) -> torch.Tensor:
    """As a short call with no mask but a causal one runs."""
    assert problem.v is not None
    return _unmasked(problem.q, problem.k, problem.v, 0.0, problem.causal, problem.options.scale)


def attend(request: Request) -> torch.Tensor:
    q, k, v, _, _, options = request.problem[:6]
    assert v is not None
    if _is_plain(request):
        return _unmasked(q, k, v, request.dropout_p, options.right == 0, options.scale)
    return _masked(request._replace(problem=hide_unseen_keys(request.problem)))


def _unmasked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    if is_causal and k.shape[2] > q.shape[2]:  # no query sees the rest
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    # On a GPU, the further launches would take longer than a short call.
    function = _guarded_sdpa if q.is_cpu else _sdpa
    return function(q, k, v, None, dropout_p, is_causal, scale)


def _masked(request: Request) -> torch.Tensor:
    """SDPA multiplies what it hides by 0, so all that is hidden, which may be NaN, becomes 0."""
    q, k, v, key_mask, _, options = request.problem[:6]
    assert v is not None
    mask = _mask(request)
    additive = mask.dtype != torch.bool
    cells = _cells(mask)
    readable = _is_readable(q, k, v, mask)
    seen = None if key_mask is None else key_mask[:, None]
    if request.general_mask is not None:
        seen = cells.any(2)
        if seen.shape[1] > 1:  # a key is seen if any head of its group sees it
            seen = seen.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])).any(2)
    if seen is not None and not (readable and seen.all()):
        k, v = (x.where(seen[..., None], 0) for x in (k, v))
    # SDPA's kernels differ on rows that see nothing, so none is shown one.
    empty = ~cells.any(3, keepdim=True)
    may_be_empty = not readable or bool(empty.any())
    if may_be_empty:
        q, mask = q.masked_fill(empty, 0), mask.masked_fill(empty, 0 if additive else True)
    # SDPA accepts an fp32 mask beside any operands, but misreads it beside float64, and in cuDNN.
    if additive and q.dtype != mask.dtype and (q.is_cuda or q.dtype == torch.float64):
        wide = torch.promote_types(q.dtype, mask.dtype)
        q, k, v, mask = (x.to(wide) for x in (q, k, v, mask))
    out = _guarded_sdpa(q, k, v, mask, request.dropout_p, False, options.scale)
    out = out.to(request.problem.q.dtype)
    return out.masked_fill(empty, 0) if may_be_empty else out


def _guarded_sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """A bad score shows in its row. Where values are readable, a bad key shows in no other row."""
    arguments = mask, dropout_p, is_causal, scale
    out = _show_lost_rows(_sdpa(q, k, v, *arguments), q, k, mask)
    rows = out.detach()
    if not (is_causal or mask is not None) or not _is_readable(rows) or not math.isnan(rows.sum()):
        return out
    bad = ~(k.isfinite().all(3) & v.isfinite().all(3))
    if not bad.any():
        return out
    k, v = (x.masked_fill(bad[..., None], 0) for x in (k, v))
    clean = _show_lost_rows(_sdpa(q, k, v, *arguments), q, k, mask)
    return out.where(_rows_that_see(bad, q, mask), clean)


def _rows_that_see(keys: torch.Tensor, q: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """bool [B, Hq, Sq, 1], for bool [B, Hk, Sk] `keys`. Without a mask, the call is causal."""
    keys = keys.repeat_interleave(q.shape[1] // keys.shape[1], 1)
    if mask is None:
        last_seen = torch.arange(q.shape[2], device=q.device).clamp(max=keys.shape[2] - 1)
        return keys.cumsum(2)[:, :, last_seen, None] > 0
    # Unlike `&`, this does not repeat a shared mask for every head.
    return torch.einsum("bhqk,bhk->bhq", _cells(mask).float(), keys.float())[..., None] > 0


def _cells(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask != -math.inf


def _show_lost_rows(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """NaN for the zeros of a row that SDPA took for empty because of a NaN or infinite score."""
    rows = out.detach()
    if k.numel() == 0 or (_is_readable(rows) and rows.select(3, 0).all()):
        return out
    largest_k = k.detach().abs().amax((2, 3)).repeat_interleave(q.shape[1] // k.shape[1], 1)
    size_q = q.detach().abs().sum(3, dtype=torch.promote_types(q.dtype, torch.float32))
    finite = (size_q * largest_k[..., None]).isfinite()  # a bound: finite operands can overflow
    if mask is not None and mask.dtype != torch.bool:
        finite = finite & (mask.amax(3) < math.inf)
    # A sum saves nothing for the backward pass, so a checkpoint may rerun either branch.
    return out + rows.new_zeros(()).where(finite | rows.any(3), math.nan)[..., None]


def _is_readable(*tensors: torch.Tensor) -> bool:
    """Whether their values may choose a branch: that neither waits for a device nor is traced."""
    return tensors[0].is_cpu and not torch.compiler.is_compiling() and can_skip_dispatcher(tensors)


def _sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    if k.shape[1] == 0:  # as on an idle rank; torch 2.11's CPU kernel would kill the process
        return q @ k.mT @ v
    grouped = False  # set by a branch, since under torch.compile a comparison is symbolic
    if q.shape[1] != k.shape[1]:
        flash = mask is None and q.dtype in _HALF and q.shape[3] <= _MAX_HEAD_SIZE
        if flash or not q.is_cuda:
            grouped = True
        else:  # the one other fused kernel that every GPU has takes no groups
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # `redirect_sdpa`, a torch function mode, would catch the function. The op takes longer to call.
    function = torch.nn.functional.scaled_dot_product_attention
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(q):
        function = torch.ops.aten.scaled_dot_product_attention.default
    return function(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


def _is_plain(request: Request) -> bool:
    """Whether SDPA's `is_causal` expresses all of the request's masks."""
    problem = request.problem
    options, seq_q, seq_k = problem.options, problem.seq_q, problem.seq_k
    if problem.key_mask is not None or request.general_mask is not None or seq_k == 0:
        return False
    top_left = not options.bottom_right or seq_q == seq_k
    causal = options.right == 0 and top_left
    return options.left == UNBOUNDED and (options.right == UNBOUNDED or causal)


def _mask(request: Request) -> torch.Tensor:
    problem, mask = request.problem, request.general_mask
    seen = torch.ones(1, 1, 1, problem.seq_k, dtype=torch.bool, device=problem.q.device)
    if problem.key_mask is not None:
        seen = problem.key_mask[:, None, None]
    if problem.options.has_window:
        queries, keys = (
            torch.arange(n, device=seen.device) for n in (problem.seq_q, problem.seq_k)
        )
        seen = seen & problem.window.holds(queries[:, None], keys)
    if mask is None:
        return seen
    return mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
