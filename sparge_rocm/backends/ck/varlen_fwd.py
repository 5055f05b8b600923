"""A ragged batch on packed or paged keys: what the CK kernels can serve."""

from collections.abc import Iterator

from sparge_rocm import _C
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm.backends.ck import limits, self_check
from sparge_rocm.backends.ck.trials.varlen_fwd import VarlenTrial
from sparge_rocm.backends.ck.varlen_launch import VarlenLaunches
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.codegen._prediction import RAGGED_BLOCK

_MAX_ENTRIES = 2**31 - 1  # pages or packed keys, which int32 tables name


def unsupported(problem: VarlenProblem) -> str | None:
    if reason := next(_limits_exceeded(problem), None):
        return reason
    if problem.options.backend != "auto":
        return None
    return self_check.fault(VarlenTrial.like(problem), problem.q.device)


def plan(problem: VarlenProblem) -> Plan:
    launches = VarlenLaunches(problem)
    return Plan(launches.workspace_bytes, launches.run)


def _limits_exceeded(problem: VarlenProblem) -> Iterator[str]:
    q, options = problem.q, problem.options
    yield from limits.of_query(q)
    yield from limits.of_head_sizes(q, problem.v, wide=True)
    yield from limits.of_scale(options.scale)
    if (tile := (options.block_m, options.block_n)) != (RAGGED_BLOCK, RAGGED_BLOCK):
        yield f"(block_m, block_n) is {tile}; for a ragged batch, use {RAGGED_BLOCK} for both"
    if options.skips:
        yield f"pv_skip={options.pv_skip!r}; for a ragged batch, use pv_skip='none'"
    if options.softcap and options.predictor != "probe" and not options.keeps_all:
        yield f"it has softcap and predictor={options.predictor!r}; use predictor='probe'"
    # A Q block has at most four workgroups for each head, with two threads for each query.
    if 8 * RAGGED_BLOCK * problem.heads_q * problem.blocks_q > _C.MAX_THREADS:
        yield f"q has shape {tuple(q.shape)}, too large for one grid; split the batch"
    yield from limits.of_tokens("q", q.shape[0])
    for name, x in zip("qkv", problem[:3], strict=True):
        yield from limits.of_strides(name, x, token_dim=-3)
    if problem.k.shape[0] > _MAX_ENTRIES:
        yield f"k has shape {tuple(problem.k.shape)}; its first size must be below 2^31"
    if problem.block_table is not None:
        yield from limits.of_tokens("a page of k", problem.k.shape[1])
