"""The backward pass over a problem's LUTs: what the CK kernels can serve."""

from collections.abc import Iterator

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.ck import limits, self_check
from sparge_rocm.backends.ck.backward_launch import BackwardLaunches
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.backends.ck.trials.block_bwd import BackwardTrial
from sparge_rocm.backends.kernel import Plan

_TILES_EACH = 4  # of 128 keys; with fewer for each compute unit, the longest list decides the time

# At d = 128, adding to a query's dQ takes 184 modelled cycles however many keys share it, and seven
# products take one for each key. Five draw less power, so they run unless they are 10% behind.
_LEAST_KEYS = 168
# On gfx950 seven take 0.53 for each key, so not even 256 keys are enough; soft-capped, 0.81.
_LEAST_CAPPED_KEYS_ON_GFX950 = 208


def unsupported(problem: BlockProblem) -> str | None:
    if reason := next(_limits_exceeded(problem), None):
        return reason
    if problem.options.backend != "auto":
        return None
    may_fuse = _least_keys(problem) is not None
    return self_check.fault(BackwardTrial.like(problem, may_fuse), problem.q.device)


def plan(problem: BlockProblem) -> Plan:
    launches = BackwardLaunches(problem, _head_splits(problem), _least_keys(problem))
    return Plan(launches.workspace_bytes, launches.run)


def _least_keys(problem: BlockProblem) -> int | None:
    """That must share each addition to dQ for the fused kernel to run. None is never."""
    lut, options, device = problem.kv_to_q, problem.options, device_of(problem.q.device)
    assert lut is not None and device is not None
    if options.deterministic or lut.indices.numel() >= 2**31 or problem.seq_k <= options.block_n:
        return None
    if device.arch == "gfx950":
        return _LEAST_CAPPED_KEYS_ON_GFX950 if options.softcap else None
    return _LEAST_KEYS


def _head_splits(problem: BlockProblem) -> int:
    device, group = device_of(problem.q.device), problem.heads_q // problem.heads_k
    assert device is not None
    keys = problem.batch * problem.heads_k * problem.seq_k
    wanted = _TILES_EACH * 128 * device.chip.compute_units
    return next((n for n in range(1, group) if group % n == 0 and n * keys >= wanted), group)


def _limits_exceeded(problem: BlockProblem) -> Iterator[str]:
    q, k, v, grads = *problem[:3], problem.grads
    assert v is not None and grads is not None
    yield from limits.of_query(q)
    yield from (f"in a backward pass, {reason}" for reason in limits.of_head_sizes(q, v))
    yield from limits.of_scale(problem.options.scale)
    out, d_out = map(problem.heads_first, (grads.out, grads.d_out))
    for name, x in (("q", q), ("k", k), ("v", v), ("out", out), ("out.grad", d_out)):
        # No kernel has more than eight threads for each token of a query head.
        threads = 8 * problem.batch * problem.heads_q * (x.shape[2] + 64)
        yield from limits.of_layout(name, x, threads)
