"""dK and dV, as sums to which every tile of rows scatter-adds its terms.

Float additions depend on their order, so a deterministic call makes two passes. The first finds
the largest term that each key receives. The second adds the terms as integers, in units of 2^-30
of that one, rounded up to a power of two. An int64 holds 2^33 such terms.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.workspace import Buffer, Carver, total_bytes
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.gather.common import GatherRecorder, Part, offsets_of
from sparge_rocm.backends.triton.launch import Launches, Recorder

FLOATS, AMAX, INTEGERS = map(tl.constexpr, range(3))
"""The modes of a pass."""

Targets = tuple[tuple[Operand, torch.Tensor], ...]
"""The (sums, largest terms) of k, v and any k_pe."""

Pass = Callable[[GatherRecorder, Targets, int], None]
"""Launches a pass in a mode."""

_UNIT_BITS = tl.constexpr(29)  # a unit's exponent lies this far below that of the largest term
_NOT_FINITE = 255  # as an fp32 exponent


def plan(
    problem: GatherProblem, launch_pass: Pass, scratch: Mapping[str, Buffer] | None = None
) -> Plan:
    """The sums, and in a deterministic call their largest terms, are laid out as the gradients."""
    deterministic, buffers = problem.options.deterministic, {}
    for name, x in (("k", problem.k), ("v", problem.v), ("k_pe", problem.k_pe)):
        if x is not None:
            shape = tuple(problem.heads_first(x).shape)
            buffers[name] = Buffer(shape, torch.int64 if deterministic else torch.float32)
    names = list(buffers)
    if deterministic:
        buffers |= {f"{name}_amax": Buffer(buffers[name].shape[:3], torch.int32) for name in names}
    describe = functools.partial(_describe, names=names, launch_pass=launch_pass)
    everything = {**buffers, **(scratch or {})}
    launches = Launches(device_for(problem.q), everything, describe, Recorder).plan
    carver, zeroed = Carver(buffers), total_bytes(buffers)

    def run(
        problem: GatherProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        workspace[:zeroed].zero_()
        launches.run(problem, results, workspace)
        views = carver.carve(workspace)
        for name, target in zip(names, (*results[1:3], *results[4:]), strict=True):
            if deterministic:
                torch.mul(views[name], _units(views[f"{name}_amax"])[..., None], out=target)
            else:
                target.copy_(views[name])

    return launches._replace(run=run)


def _describe(recorder: GatherRecorder, names: list[str], launch_pass: Pass) -> None:
    problem, buffers = recorder.problem, recorder.buffers
    targets = tuple(  # the largest terms are unused without a first pass
        (Operand.of(problem.heads_first(buffers[name])), buffers.get(f"{name}_amax", buffers[name]))
        for name in names
    )
    for mode in (AMAX, INTEGERS) if problem.options.deterministic else (FLOATS,):
        launch_pass(recorder, targets, mode.value)


def _units(amaxes: torch.Tensor) -> torch.Tensor:
    exponents = amaxes >> 23
    units = ((exponents - _UNIT_BITS.value).clamp_(min=1) << 23).view(torch.float32)
    return units.masked_fill_(exponents == _NOT_FINITE, torch.nan)


@triton.jit
def scatter_add(
    target: tl.tuple,
    listed: tl.tuple,
    terms: tl.tensor,
    first: tl.tensor,
    PART: Part,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
    ON_AMD: tl.constexpr,
) -> None:
    """Add [channels, keys] `terms` to the sums of the live keys, from channel `first` on."""
    sums, amaxes = target
    batch, kv_head, keys, live = listed
    offsets = offsets_of(sums, batch, kv_head, keys, PART.step)
    if MODE == AMAX:  # as integers, magnitudes keep their order and NaN is the largest
        amax = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        tl.atomic_max(amaxes + offsets // CHANNELS, amax, live, sem="relaxed")
    else:
        if MODE == INTEGERS:
            exponents = tl.load(amaxes + offsets // CHANNELS, live, 0) >> 23
            inverse = (254 - tl.maximum(exponents - _UNIT_BITS, 1)) << 23
            terms = (terms * inverse.to(tl.float32, bitcast=True)[None, :]).to(tl.int32)
        channels, inside = tl.arange(0, terms.shape[0]), live[None, :]
        if ON_AMD:  # an atomic takes one number a lane, so adjacent lanes need adjacent channels
            channels = tl.multiple_of(channels, 1)
        channels = first + channels[:, None]
        if (PART.stop - PART.start) % PART.width:
            inside &= channels < PART.stop
        tl.atomic_add((sums.data + offsets)[None, :] + channels, terms, inside, sem="relaxed")
