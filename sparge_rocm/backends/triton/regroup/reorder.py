"""Copy Q, K, V and the key mask into their regrouped order."""

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.device import device_for, unsupported_device
from sparge_rocm.backends.triton.launch import Launches, Recorder
from sparge_rocm.backends.triton.regroup.copying import copy


def unsupported(problem: BlockProblem) -> str | None:
    return unsupported_device(problem.q)


def plan(problem: BlockProblem) -> Plan:
    return Launches(device_for(problem.q), {}, _reorder, Recorder).plan


def _reorder(recorder: Recorder[BlockProblem]) -> None:
    problem, results = recorder.problem, recorder.results
    assert problem.orders is not None
    copy(recorder, problem.q, results[0], problem.orders.q)
    if (mask := problem.key_mask) is None:
        copy(recorder, problem.k, results[1], problem.orders.k)
    else:
        masks = mask, recorder.stride(mask, 0), 0, results[-1]
        copy(recorder, problem.k, results[1], problem.orders.k, masks)
    if problem.v is not None:
        copy(recorder, problem.v, results[2], problem.orders.k)
