"""The forward pass over blocks on 16 x 16 MFMAs. Only a timing chooses this module."""

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.ck import block_fwd, self_check, wave_shape
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.backends.kernel import Plan


def unsupported(problem: BlockProblem) -> str | None:
    if not wave_shape.has_mfma16(problem) or wave_shape.required_size():
        return "the call has one wave shape"
    reason = block_fwd.unsupported(problem)
    if reason or problem.options.backend != "auto":
        return reason
    return self_check.fault(BlockTrial.like(problem, mfma16=True), problem.q.device)


def plan(problem: BlockProblem) -> Plan:
    launches = Launches(problem, mfma16=True)
    return Plan(launches.workspace_bytes, launches.run)
