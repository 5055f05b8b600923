"""Attention over a `KeyIndex`: what the CK kernels can serve."""

import math
from collections.abc import Iterator

from sparge_rocm import _C
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.ck import limits, self_check
from sparge_rocm.backends.ck.gather_launch import GatherLaunches, spec_of
from sparge_rocm.backends.ck.trials.gather_fwd import GatherTrial
from sparge_rocm.backends.kernel import OutOfScope, Plan

_CHANNEL_STEP = 8  # a lane loads 16 bytes

# In a call with so many entries, Triton lets neighbouring queries with few heads scan all keys
# together. That wins from this share of the keys in a list, by the instance's `head_dim`.
_SCANNED_ENTRIES = 2**19
_SCANNED_SHARE = {128: 0.9, 192: 0.5}


def unsupported(problem: GatherProblem) -> str | None:
    if reason := next(_limits_exceeded(problem), None):
        return reason
    if problem.options.backend != "auto":
        return None
    if _is_behind_triton(problem):
        return OutOfScope("Triton's kernels take fewer cycles for it")
    return self_check.fault(GatherTrial.like(problem), problem.q.device)


def plan(problem: GatherProblem) -> Plan:
    launches = GatherLaunches(problem)
    return Plan(launches.workspace_bytes, launches.run)


def _is_behind_triton(problem: GatherProblem) -> bool:
    """By the timing model. Everywhere else that was tried, CK takes fewer cycles."""
    spec = spec_of(problem)
    assert spec is not None
    loaded = sum(x.shape[3] for x in (problem.k, problem.v, problem.k_pe) if x is not None)
    if spec.head_dim == 576:  # narrow heads would multiply mostly padding
        return loaded < 512
    return (
        problem.key_index.groups is None
        and not problem.is_fp8
        and (problem.group in (4, 8) or (problem.group == 16 and loaded < spec.head_dim))
        and math.prod(problem.index_shape) >= _SCANNED_ENTRIES
        and problem.index_shape[3]
        >= _SCANNED_SHARE.get(spec.head_dim, math.inf) * problem.max_seq_k
    )


def _limits_exceeded(problem: GatherProblem) -> Iterator[str]:
    """Each check relies on those before it."""
    options = problem.options
    if options.tile.tile_m or options.tile.tile_n or options.autotune:
        given = "autotune=True" if options.autotune else "kernel_configs"
        yield OutOfScope(f"{given} chooses among Triton's tiles; omit it, or use backend='triton'")
    yield from limits.of_query(problem.q)
    yield from limits.of_scale(options.scale)
    tensors = zip(("q", "k", "v", "qpe", "kpe"), problem[:5], strict=True)
    operands = {name: x for name, x in tensors if x is not None}
    for name, x in operands.items():
        if x.shape[3] % _CHANNEL_STEP or not x.shape[3]:
            yield f"{name} has head size {x.shape[3]}; use a multiple of {_CHANNEL_STEP}"
        yield from limits.of_layout(name, x)
    if problem.scales_by_token and not problem.v_is_k:
        yield "v has other fp8_ds_mla rows than k; pass the same as both"
    if spec_of(problem) is None:
        sizes = ", ".join(f"{x.shape[3]} for {name}" for name, x in operands.items())
        yield f"the head sizes are {sizes}; use at most 512, with at most 64 more for positions"
    if (keys := problem.index_shape[3] * problem.key_index.run_length) > _C.MAX_LIST_KEYS:
        yield f"a row of indices lists {keys} keys; use at most {_C.MAX_LIST_KEYS}"
    yield from limits.of_layout("q", problem.q, GatherLaunches(problem).threads)
