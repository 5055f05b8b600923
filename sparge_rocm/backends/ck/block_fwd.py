"""Prediction and the forward pass over blocks: what the CK kernels can serve."""

from collections.abc import Iterator

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.ck import limits, self_check, wave_shape
from sparge_rocm.backends.ck.launch import Launches, lut_spec
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.backends.ck.trials.lut_fwd import LutTrial
from sparge_rocm.backends.kernel import OutOfScope, Plan
from sparge_rocm.codegen._attention import lut_instances
from sparge_rocm.codegen._prediction import TILES, WIDE_HEAD_DIM


def unsupported(problem: BlockProblem) -> str | None:
    if reason := next(_limits_exceeded(problem), None):
        return reason
    if problem.options.backend != "auto":
        return None
    if problem.q_to_kv is not None:
        return self_check.fault(LutTrial.like(problem), problem.q.device)
    trial = BlockTrial.like(problem, wave_shape.prefers_mfma16(problem))
    return self_check.fault(trial, problem.q.device)


def plan(problem: BlockProblem) -> Plan:
    launches = Launches(problem, mfma16=wave_shape.prefers_mfma16(problem))
    return Plan(launches.workspace_bytes, launches.run)


def _limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    options = problem.options
    yield from limits.of_query(problem.q)
    yield from limits.of_head_sizes(problem.q, problem.v, wide=problem.q_to_kv is None)
    tile = options.block_m, options.block_n
    if problem.q_to_kv is not None:
        yield from _lut_limits_exceeded(problem)
    elif problem.head_dim == WIDE_HEAD_DIM:
        yield from _wide_limits_exceeded(problem)
    elif tile not in TILES.items():
        yield f"(block_m, block_n) is {tile}; use {' or '.join(map(str, TILES.items()))}"
    yield from limits.of_scale(options.scale)
    for name, tensor in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if tensor is not None:
            # No kernel has more than two threads for each token of a block.
            batch, heads, tokens, _ = tensor.shape
            yield from limits.of_layout(name, tensor, 2 * batch * heads * (tokens + max(tile)))


def _wide_limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    options, attends = problem.options, problem.v is not None
    for name, value, served, matters in (
        ("(block_m, block_n)", (options.block_m, options.block_n), (128, 128), True),
        ("pv_skip", options.pv_skip, "none", attends and options.skips),
        ("quant", options.quant, "none", attends),
        ("pipeline", options.pipeline, "vsa", attends),
    ):
        if matters and value != served:
            yield f"q has head size {WIDE_HEAD_DIM}, and {name} is {value!r}; use {served!r}"


def _lut_limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    lut, options = problem.q_to_kv, problem.options
    assert lut is not None
    if options.skips:
        yield f"it has a mask_mod and pv_skip={options.pv_skip!r}; use pv_skip='none'"
    if options.quant != "none":
        yield f"it has a mask_mod and quant={options.quant!r}; use quant='none'"
    if lut.mask_ids is None or lut_spec(problem) not in lut_instances():
        yield OutOfScope("its LUT is not one of ranges or of a mask_mod; use backend='triton'")
