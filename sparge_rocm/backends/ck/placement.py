"""Whether a call's rows are sorted by length before they are dealt to the XCDs."""

from sparge_rocm._core.problem import BlockProblem, Stages
from sparge_rocm.backends.ck.device import device_of

_MIN_KEYS = 2048  # shorter rows would not repay a launch


def orders_rows(problem: BlockProblem) -> bool:
    device = device_of(problem.q.device)
    if device is None or problem.v is None:
        return False
    # With a compute unit for each row, the longest decides the time in any order.
    crowded = problem.batch * problem.heads_q * problem.blocks_q > device.chip.compute_units
    long = problem.blocks_k * problem.options.block_n >= _MIN_KEYS
    return crowded and long and _lengths_may_differ(problem)


def _lengths_may_differ(problem: BlockProblem) -> bool:
    """By more than a few forced blocks."""
    options, stages = problem.options, Stages.of(problem)
    if problem.masked or problem.block_mask is not None or problem.q_to_kv is not None:
        return True
    one_topk = options.rule == "topk" and len(set(options.threshold)) == 1
    return stages.selects and (
        not one_topk or stages.tests_similarity or bool(options.dense_tokens)
    )
