"""A ragged batch, on the kernels of block attention.

A schedule sorts the requests into long and short ones. The long ones go through prediction and
attention as the batch items of `attn` do, and the short ones attend over all that they see.
"""

from collections.abc import Callable, Mapping

from sparge_rocm._core.options import EXACT
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.block import fwd
from sparge_rocm.backends.triton.block import plan as block_plan
from sparge_rocm.backends.triton.block.tiling import tile_config
from sparge_rocm.backends.triton.device import MAX_POSITION, device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.varlen import schedule
from sparge_rocm.backends.triton.varlen.recorder import VarlenRecorder, heads_first, outline


def unsupported(problem: VarlenProblem) -> str | None:
    if reason := block_plan.unsupported(outline(problem)):
        return reason
    packed = problem[:3] if problem.block_table is None else problem[:1]
    if reason := block_plan.unsupported_strides(*map(heads_first, packed)):
        return reason
    if (rows := problem.tokens * problem.heads_q) > MAX_POSITION:
        return f"q has {rows} tokens times heads; it takes up to {MAX_POSITION}"
    return None


def plan(problem: VarlenProblem) -> Plan:
    return plan_with(problem, fwd.attend_listed, {})


def plan_with(
    problem: VarlenProblem,
    attend_long: Callable[[VarlenRecorder], None],
    own_buffers: Mapping[str, Buffer],
) -> Plan:
    """`attend_long` predicts and attends for the long requests, and needs `own_buffers` for it."""
    device, buffers = device_for(problem.q), schedule.buffers(problem)
    if problem.long_requests:
        buffers |= {**own_buffers, **block_plan.forward_buffers(outline(problem), device)}

    def describe(recorder: VarlenRecorder) -> None:
        given, options = recorder.given, recorder.problem.options
        exact = EXACT._replace(scale=options.scale, softcap=options.softcap)
        tile = tile_config(recorder, exact, listed=False)
        schedule.run(recorder, rows := tile.tile_m)
        if given.long_requests:
            attend_long(recorder)
        group, requests = given.heads_q // given.heads_k, min(given.batch, given.tokens)
        tiles = (given.tokens * group + requests * (rows - 1)) // rows
        fwd.attend_visible(recorder, given.heads_k * tiles, exact, tile, recorder.requests("short"))

    return Launches(device, buffers, describe, VarlenRecorder).plan
