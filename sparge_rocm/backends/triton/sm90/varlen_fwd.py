"""A ragged batch on Hopper, whose long requests attend in the warp-specialised kernel."""

from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import varlen
from sparge_rocm.backends.triton.sm90 import block_fwd
from sparge_rocm.backends.triton.sm90.common import unsupported_tiles
from sparge_rocm.backends.triton.varlen.recorder import VarlenRecorder, heads_first, outline


def unsupported(problem: VarlenProblem) -> str | None:
    if reason := varlen.unsupported(problem):
        return reason
    if problem.k.dtype != problem.q.dtype:
        return "the copy engine cannot widen an fp8 cache"
    return unsupported_tiles(outline(problem), list(map(heads_first, problem[:3])))


def plan(problem: VarlenProblem) -> Plan:
    return varlen.plan_with(problem, _attend_long, block_fwd.OWN_BUFFERS)


def _attend_long(recorder: VarlenRecorder) -> None:
    block_fwd.attend_listed(recorder, recorder.page)
