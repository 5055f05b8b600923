"""Whether a call's rows are sorted by length before they are dealt to the XCDs."""

import torch

from sparge_rocm._core.problem import BlockProblem, Stages
from sparge_rocm.backends.ck.device import device_of

_MIN_KEYS = 2048  # shorter rows would not repay a launch


def orders_rows(problem: BlockProblem) -> bool:
    rows = problem.batch * problem.heads_q * problem.blocks_q
    crowded = is_crowded(problem.q.device, rows, problem.blocks_k * problem.options.block_n)
    return problem.v is not None and crowded and _lengths_may_differ(problem)


def is_crowded(memory: torch.device, rows: int, keys: int) -> bool:
    """With a compute unit for each row, the longest decides the time in any order."""
    device = device_of(memory)
    return device is not None and rows > device.chip.compute_units and keys >= _MIN_KEYS


def _lengths_may_differ(problem: BlockProblem) -> bool:
    """By more than a few forced blocks."""
    options, stages = problem.options, Stages.of(problem)
    if problem.masked or problem.block_mask is not None or problem.q_to_kv is not None:
        return True
    one_topk = options.rule == "topk" and len(set(options.threshold)) == 1
    return stages.selects and (
        not one_topk or stages.tests_similarity or bool(options.dense_tokens)
    )
