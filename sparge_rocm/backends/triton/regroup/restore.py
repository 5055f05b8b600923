"""Copy a regrouped call's out and lse back into the caller's order."""

from sparge_rocm._core.problem import RestoreProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.device import device_for, unsupported_device
from sparge_rocm.backends.triton.launch import Launches, Recorder
from sparge_rocm.backends.triton.regroup.copying import copy


def unsupported(problem: RestoreProblem) -> str | None:
    return unsupported_device(problem.out)


def plan(problem: RestoreProblem) -> Plan:
    return Launches(device_for(problem.out), {}, _restore, Recorder).plan


def _restore(recorder: Recorder[RestoreProblem]) -> None:
    problem, (out, lse) = recorder.problem, recorder.results
    out = out.transpose(1, 2) if problem.bshd else out
    numbers = lse, *lse.stride()[:2], problem.lse
    copy(recorder, out, problem.out, problem.order, numbers, back=True)
