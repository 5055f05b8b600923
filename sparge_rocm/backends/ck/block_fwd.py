"""Prediction and the forward pass over whole blocks: what the CK kernels can serve."""

from collections.abc import Iterator

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.ck import limits, self_check, wave_shape
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.backends.kernel import OutOfScope, Plan
from sparge_rocm.codegen._prediction import HEAD_DIMS, TILES


def unsupported(problem: BlockProblem) -> str | None:
    if problem.q_to_kv is not None:
        return OutOfScope(
            "it has ranges or a mask_mod, and CK takes whole blocks; use backend='triton'"
        )
    if reason := next(_limits_exceeded(problem), None):
        return reason
    if problem.options.backend != "auto":
        return None
    return self_check.fault(BlockTrial.like(problem), problem.q.device)


def plan(problem: BlockProblem) -> Plan:
    launches = Launches(problem, prefers_mfma16=wave_shape.prefers_mfma16)
    return Plan(launches.workspace_bytes, launches.run)


def _limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    options = problem.options
    yield from limits.of_query(problem.q)
    if problem.head_dim not in HEAD_DIMS:
        yield f"q has head size {problem.head_dim}; use {' or '.join(map(str, HEAD_DIMS))}"
    if problem.v is not None and problem.v.shape[3] != problem.head_dim:
        yield f"v has head size {problem.v.shape[3]}; it must equal q's, {problem.head_dim}"
    if (tile := (options.block_m, options.block_n)) not in TILES.items():
        yield f"(block_m, block_n) is {tile}; use {' or '.join(map(str, TILES.items()))}"
    yield from limits.of_scale(options.scale)
    for name, tensor in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if tensor is not None:
            # No kernel has more than two threads for each token of a block.
            batch, heads, tokens, _ = tensor.shape
            yield from limits.of_layout(name, tensor, 2 * batch * heads * (tokens + max(tile)))
