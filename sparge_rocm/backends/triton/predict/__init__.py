"""The passes ahead of attention: pooling, quantisation, block scores, selection and the LUT."""

from typing import Any

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.block.plan import BlockRecorder, forward_buffers
from sparge_rocm.backends.triton.block.plan import unsupported as unsupported
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.predict import lut, pool, select


def plan(problem: BlockProblem) -> Plan:
    device = device_for(problem.q)
    return Launches(device, forward_buffers(problem, device), _predict, BlockRecorder).plan


def prepare(recorder: BlockRecorder, key_order: Any = None) -> None:
    """All that a forward kernel reads. `key_order` permutes the keys of each block of an fp8 V."""
    pool.run(recorder, key_order)
    if recorder.stages.selects:
        select.select_blocks(recorder, recorder.buffers["block_mask"])
    elif recorder.problem.q_to_kv is None:
        lut.list_given_blocks(recorder)


def _predict(recorder: BlockRecorder) -> None:
    pool.run(recorder, None)
    select.select_blocks(recorder, recorder.results[0])
